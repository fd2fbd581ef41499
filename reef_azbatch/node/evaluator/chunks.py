"""A piece of a pickle, kept so that the driver need not send it again."""

import contextlib
import mmap
import weakref
from typing import IO

from reef_azbatch.protocol.calls import Body

_SET_ASIDE_BYTES = 16 << 20


class Chunk:
    """A large one moves to disk once it has been read, or each large global would be in memory twice."""

    def __init__(self, data: Body) -> None:
        self._data = data
        self._file: IO[bytes] | None = None

    def read(self) -> Body:
        if self._file:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        data = self._data
        if len(data) >= _SET_ASIDE_BYTES:
            import tempfile  # Slow to import, and seldom needed.

            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                file.write(data)
                file.flush()
                weakref.finalize(self, on_failure.pop_all().close)
                self._file, self._data = file, b""
        return data
