"""What an evaluator and its driver say over their channel: packets, in order, each way."""

import mmap
import struct
from enum import IntEnum

# Kind, ticket, the body's length.
_HEADER = struct.Struct("<BQQ")
# At the start of a work packet's body: the function's number, the context's, and the time limit or 0.
WORK = struct.Struct("<QQd")
_MAPPED_BYTES = 4 << 20
PICKLE_PROTOCOL = 5
EXIT_PYTHON_MISMATCH = 78


class Kind(IntEnum):
    # To the evaluator. The first four are work, which begins only when the evaluator takes its ticket.
    CALL = 1
    INITIALIZE = 2  # A call whose globals later functions see.
    PUSH = 3  # Make a child of the context; the ticket becomes its number.
    POP = 4  # Close the context.
    FUNCTION = 5  # The ticket is the function's number.
    FORGET_FUNCTION = 6
    FOLDER = 7  # Like the next, it comes before the work that it is for.
    RESUME = 8
    DROP = 9  # The work's ticket was recalled.
    STOP = 10
    SUSPEND = 11
    MODULE = 12  # Answers FIND_MODULE.
    # Either way.
    MESSAGE = 13
    # To the driver.
    READY = 14
    RESULT = 15
    ERROR = 16
    STOPPED = 17
    SUSPENDED = 18
    CHECKPOINT = 19
    PROGRESS = 20
    FIND_MODULE = 21
    CLOSE_ERROR = 22  # A context failed to close as the evaluator ended.
    NO_CONTEXT = 23


Body = bytes | bytearray | memoryview
Packet = tuple[int, int, Body]
header = _HEADER.pack


def _room_for(length: int) -> memoryview:
    """A bytearray is cleared at once, which holds up the transfer. A map gets its pages as data comes."""
    if length < _MAPPED_BYTES:
        return memoryview(bytearray(length))
    return memoryview(mmap.mmap(-1, length, access=mmap.ACCESS_COPY))


class Decoder:
    def __init__(self) -> None:
        self._rest = b""
        self._partial: tuple[int, int, memoryview] | None = None
        self._filled = 0

    def feed(self, data: bytes) -> list[Packet]:
        packets: list[Packet] = []
        position = 0
        if self._partial:
            body = self._partial[2]
            position = min(len(data), len(body) - self._filled)
            body[self._filled : self._filled + position] = memoryview(data)[:position]
            self._filled += position
            if self._filled < len(body):
                return packets
            packets.append(self._partial)
            self._partial = None
        elif self._rest:
            data = self._rest + data
        while len(data) - position >= _HEADER.size:
            kind, ticket, length = _HEADER.unpack_from(data, position)
            start = position + _HEADER.size
            position = start + length
            if position > len(data):
                self._partial, self._filled = (kind, ticket, _room_for(length)), len(data) - start
                self._partial[2][: self._filled] = memoryview(data)[start:]
            else:
                packets.append((kind, ticket, data[start:position]))
        self._rest = data[position:]
        return packets
