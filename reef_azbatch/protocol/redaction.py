"""Keeps passwords, keys, tokens and the signatures of links out of messages."""

import re

CREDENTIAL = re.compile(  # To match the whole of a variable's name.
    r"(.*_)?(TOKEN|SECRET|SAS|CREDENTIALS?|CONNECTION_STRING|(API|ACCESS|ACCOUNT|SECRET|STORAGE)_KEY(_ID)?)"
    r"|.*PASSWORD",
    re.IGNORECASE,
)
SIGNED = re.compile(r"\b(sig|AccountKey|SharedAccessSignature)=([^\s;&'\"]+)", re.IGNORECASE)
# No pattern reads the same stretch again from each start in it, which would take quadratic time.
_HIDDEN = (
    (re.compile(r"(?<!\S)((?:(?!://)\S)*://)\S*@(?=[^\s@/]+/)"), r"\1***@"),
    (re.compile(r"://[^\s/]*@"), "://***@"),
    (re.compile(r"(://(?:(?!://)[^\s?])*)\?[^\s`'\")]+"), r"\1?***"),
    (re.compile(r"\?[\w-]+=[^\s'\"]*"), "?***"),  # A query that is quoted with only its path.
    (SIGNED, r"\1=***"),
    (re.compile(r"\beyJ(?:(?!-eyJ)[\w-])+\.eyJ[\w-]+\.[\w-]*"), "***"),  # A web token.
)


def redact(text: str) -> str:
    for pattern, replacement in _HIDDEN:
        text = pattern.sub(replacement, text)
    return text
