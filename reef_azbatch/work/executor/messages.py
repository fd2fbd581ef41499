"""A call's messages, until the user reads them."""

import struct
import tempfile
import weakref

from reef_azbatch.errors import ReefError
from reef_azbatch.protocol.calls import Body
from reef_azbatch.units import MIB

_LENGTH = struct.Struct("<Q")


class Messages:
    """A queue that is on disk once it is long, since nobody may ever read it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * MIB, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._start = self._end = 0
        self._failure = ""

    def __bool__(self) -> bool:
        return self._start < self._end or bool(self._failure)

    def append(self, message: Body) -> None:
        if self._failure:
            return
        try:
            self._file.seek(self._end)
            rest = memoryview(_LENGTH.pack(len(message)) + message)
            while rest:
                rest = rest[self._file.write(rest) :]
            self._end = self._file.tell()
        except OSError as error:
            self._failure = str(error.strerror)

    def take(self) -> bytes:
        if self._start == self._end:
            raise ReefError(
                "The call's later messages were dropped, because the driver could not write to its "
                f"temporary folder ({self._failure}). Read messages as they come, or free some space."
            )
        self._file.seek(self._start)
        message = self._file.read(*_LENGTH.unpack(self._file.read(_LENGTH.size)))
        self._start = self._file.tell()
        if self._start == self._end:
            self._start = self._end = 0
            self._file.truncate(0)
        return message
