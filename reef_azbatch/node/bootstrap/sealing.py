"""Hides a text from whoever reads only storage. The key travels in the job's tasks."""

import hashlib
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sealed:
    """Its repr is the same for the same text, so that a later job finds the environment built."""

    checksum: str  # Of the text itself.
    parcel: str = field(repr=False)
    key: str = field(repr=False)  # Random, and used for this one text.


def apply_key(key: str, data: bytes) -> bytes:
    """Seals, and also opens. A bare node has only the standard library, whose one stream is SHAKE."""
    stream = hashlib.shake_256(bytes.fromhex(key)).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")
