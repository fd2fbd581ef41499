"""Keeps secrets out of the few texts that a journal takes from elsewhere."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from reef_azbatch.protocol.contract import STDERR_TAIL_BYTES
from reef_azbatch.protocol.redaction import SIGNED, redact
from reef_azbatch.settings import Settings

MAX_CHARACTERS = 4000
# Shorter values, such as "1" or "true", would blot out ordinary words.
MIN_SECRET_LENGTH = 8
# Room for what is left of a signed link whose start was cut off.
CUT_CHARACTERS = 512


def program_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1][:80]


def without_arguments(command: str, error: str) -> tuple[str, str]:
    """The name and the error of a program that could not start, which may be a whole command line."""
    word = re.findall(r"\w+(?==)|\S*", command.strip())[0]  # NAME=VALUE keeps only NAME.
    name = program_name(word)
    if word != command.strip():
        error = error.replace(command, f"{name} ***").replace(repr(command)[1:-1], f"{name} ***")
    return name, error


class Redactor:
    def __init__(self, settings: Settings, env: Mapping[bytes, bytes]) -> None:
        keys = (settings.access_key, settings.storage_connection_string, settings.docker_password)
        self._secrets = _spellings([*filter(None, keys), *map(os.fsdecode, env.values())])

    def __call__(self, text: str, env: Mapping[bytes, bytes] | None = None) -> str:
        """`text` without keys, tokens, the signatures of links, or the values of variables that were set.

        `env` is that of the process whose text it is.
        """
        secrets = self._secrets
        # A full tail of stderr may begin inside a secret, which then matches nothing.
        cut = env is not None and len(text.encode(errors="replace")) >= STDERR_TAIL_BYTES
        if env:
            secrets = secrets | _spellings(map(os.fsdecode, env.values()))
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        text = redact(text)
        if cut:
            longest = max([CUT_CHARACTERS, *map(len, secrets)])
            text = "[...]" + text[len(text[:longest].partition("\n")[0]) :]
        if len(text) > MAX_CHARACTERS:
            return f"{text[: MAX_CHARACTERS // 8]}\n[...]\n{text[-MAX_CHARACTERS * 7 // 8 :]}"
        return text


def _spellings(values: Iterable[str]) -> set[str]:
    """Programs also print one line of a value, or a connection string's key, and they escape it."""
    parts = {
        part.strip()
        for value in values
        for part in (value, *value.splitlines(), *(key for _, key in SIGNED.findall(value)))
    }
    return {
        spelling
        for part in parts
        if len(part) >= MIN_SECRET_LENGTH
        for spelling in (part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part, "", errors="replace"))
    }
