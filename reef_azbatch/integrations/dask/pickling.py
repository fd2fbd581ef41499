# mypy: allow-untyped-calls
"""Corrects three things in how Dask pickles tasks.

- A worker unpickles a task as it reads the scheduler's stream, so one that it cannot load ends the worker.
- A task that names a global random generator gets a copy, so each such task draws the same numbers.
- A graph's arrays are sent some time after `submit` has returned, with whatever they hold by then.
"""

import contextlib
import io
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import cloudpickle
from dask import Expr  # type: ignore[attr-defined]
from dask.task_spec import Task
from dask.typing import Key
from distributed.protocol.serialize import pickle_dumps, pickle_loads, register_serialization_family

from reef_azbatch.integrations.unpickling import explain
from reef_azbatch.protocol.generators import reduce_generator

# A pickle that holds a generator of `random` or of `numpy.random` has one of these names in it.
_GENERATOR_NAMES = (b"Random", b"__randomstate_ctor")

_lock = threading.Lock()
_users = 0


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    found_generator = False

    def reducer_override(self, value: object) -> Any:
        if (reduced := reduce_generator(value)) is NotImplemented:
            return super().reducer_override(value)
        self.found_generator = True
        return reduced


def _dumps(value: object, context: dict[str, Any] | None = None) -> tuple[dict[str, Any], list[Any]]:
    """Dask's own pickle, but with global generators by name, and a graph's arrays as they are now."""
    header, frames = pickle_dumps(value, context)
    if any(name in frames[0] for name in _GENERATOR_NAMES):
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffers.append)
        with contextlib.suppress(Exception):  # Dask has reducers of its own, as for HDF5 files.
            pickler.dump(value)
            if pickler.found_generator:
                views = [memoryview(buffer) for buffer in buffers]
                header["writeable"] = tuple(not view.readonly for view in views)
                frames = [file.getvalue(), *views]
    if isinstance(value, Expr):
        frames[1:] = [memoryview(bytearray(pickle.PickleBuffer(view).raw())) for view in frames[1:]]
    return header, frames


@contextlib.contextmanager
def patched_pickling() -> Iterator[None]:
    """While any of these is open, Dask pickles with `_dumps`. `pickle` itself is untouched."""
    global _users
    with _lock:
        _users += 1
        register_serialization_family("pickle", _dumps, pickle_loads)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                register_serialization_family("pickle", pickle_dumps, pickle_loads)


class GuardedTask:
    """Unpickles as the task or, if the task cannot be loaded, as one that raises the reason."""

    def __init__(self, key: Key, task: object) -> None:
        self._key = key
        try:
            _, self._frames = _dumps(task)
        except Exception as error:
            _, self._frames = _dumps(Task(key, _raise, error))

    def __reduce__(self) -> tuple[Any, ...]:
        body, *buffers = self._frames
        return _load, (self._key, body, *map(pickle.PickleBuffer, buffers))


def _load(key: Key, body: bytes, *buffers: Any) -> Any:
    try:
        return pickle.loads(body, buffers=buffers)
    except (Exception, SystemExit) as error:  # A module may exit as it is imported.
        return Task(key, _raise, explain(error))


def _raise(error: Exception) -> NoReturn:
    raise error
