"""Keeps passwords, keys, tokens and the signatures of links out of messages."""

import re

SIGNED = re.compile(r"\b(sig|AccountKey|SharedAccessSignature)=([^\s;&'\"]+)", re.IGNORECASE)
_HIDDEN = (
    (re.compile(r"://\S*@(?=[^\s@/]+/)|://[^\s/]*@"), "://***@"),
    (re.compile(r"(://[^\s?]*)\?[^\s`'\")]+"), r"\1?***"),
    (re.compile(r"\?[\w-]+=[^\s'\"]*"), "?***"),  # A query that is quoted with only its path.
    (SIGNED, r"\1=***"),
    (re.compile(r"\beyJ[\w-]+\.eyJ[\w-]+\.[\w-]*"), "***"),  # A web token.
)


def redact(text: str) -> str:
    for pattern, replacement in _HIDDEN:
        text = pattern.sub(replacement, text)
    return text
