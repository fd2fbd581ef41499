"""The JSON records of a sweep, on disk and in storage. docs/map.md describes them."""

import json
from dataclasses import asdict, fields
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
    """Fields that this version does not know are ignored."""
    try:
        values = json.loads(content)
        if values["format"] > FORMAT:
            raise TooNew(
                f"{where} has format {values['format']}, and this version of reef-azbatch reads only up to "
                f"{FORMAT}. Upgrade reef-azbatch."
            )
        return kind(**{item.name: values[item.name] for item in fields(kind) if item.name in values})
    except (ValueError, TypeError, KeyError):
        raise ReefError(f"{where} is damaged, or is not a sweep's. Restore it, or start afresh.") from None
