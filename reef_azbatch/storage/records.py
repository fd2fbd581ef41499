"""The JSON records of jobs and sweeps, on disk and in storage. Each carries its format's version."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, TypeVar

from reef_azbatch.errors import ReefError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

R = TypeVar("R", bound="DataclassInstance")

FORMAT = 1


class TooNew(ReefError):
    """A later version wrote the record."""


def encode(record: "DataclassInstance") -> bytes:
    return json.dumps({"format": FORMAT, **asdict(record)}, indent=1).encode() + b"\n"


def decode(kind: type[R], content: bytes, where: object) -> R:
    """Fields that this version does not know are ignored, and the others must have their declared types."""
    import msgspec  # Nodes may lack it.

    try:
        values = json.loads(content)  # msgspec's own parser refuses lone surrogates and infinities.
        if values["format"] > FORMAT:
            raise TooNew(
                f"{where} has format {values['format']}, and this version of reef-azbatch reads only up to "
                f"{FORMAT}. Upgrade reef-azbatch."
            )
        return msgspec.convert(values, kind)
    except (ValueError, TypeError, KeyError):
        raise ReefError(f"{where} is damaged, or is not ours. Restore it, or delete it.") from None
