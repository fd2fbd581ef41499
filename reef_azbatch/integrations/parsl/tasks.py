"""How `BatchExecutor` carries a task to a worker, and its result back.

It is Parsl's own format, with three differences. A function is pickled again when its closure or defaults
may have changed. Global random generators and exceptions are pickled as under an `Executor`. And a result is
unpickled apart from Parsl's message, because one that fails to load there ends the thread that receives them.
"""

import contextlib
import io
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import dill  # type: ignore[import-untyped]
from parsl.app.errors import RemoteExceptionWrapper
from parsl.serialize import deserialize, facade, serialize
from parsl.serialize.errors import DeserializationError

from reef_azbatch.integrations.parsl.files import Copy, Stream
from reef_azbatch.integrations.parsl.node_files import AppFiles
from reef_azbatch.integrations.unpickling import explain
from reef_azbatch.protocol.exceptions import reduce_exception
from reef_azbatch.protocol.generators import reduce_generator


def _reduce(value: object) -> Any:
    return reduce_exception(value) if isinstance(value, BaseException) else reduce_generator(value)


def dump(value: object) -> bytes:
    """As Parsl's `serialize`, which still takes what dill cannot, and all if the user has replaced dill."""
    header, methods = (
        (b"C2", facade.methods_for_code) if callable(value) else (b"02", facade.methods_for_data)
    )
    if next(iter(methods), None) == header:
        file = io.BytesIO()
        file.write(header + b"\n")
        pickler = dill.Pickler(file, dill.settings["protocol"])
        pickler.reducer_override = _reduce  # dill would treat a subclass as a foreign pickler.
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return file.getvalue()
    return serialize(value)


def dump_function(function: object) -> bytes:
    """As `dump`, but quick for the usual app, which holds nothing but code and plain values."""
    try:
        return _dump_unchanged(function, _contents(function))
    except ValueError:
        return dump(function)


@lru_cache
def _dump_unchanged(function: object, contents: tuple[Any, ...]) -> bytes:
    data = dump(function)
    if _contents(function) != contents:
        raise ValueError("The script changed it meanwhile.")  # Parsl launches on a thread of its own.
    return data


def _contents(value: Any, depth: int = 12) -> tuple[Any, ...]:
    """All that dill would send. Raises ValueError if that is not plain to see."""
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes):
        return kind, value
    if kind is float:
        return kind, value.hex()
    if kind is dict and len(value) <= 16:
        parts = [*value, *value.values()]
    elif kind in (tuple, list) and len(value) <= 16:
        parts = list(value)
    elif kind is partial:
        parts = [value.func, value.args, value.keywords, vars(value)]
    elif kind is FunctionType and _has_module_globals(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        kind, parts = value.__code__, [*cells, value.__defaults__, value.__kwdefaults__, vars(value)]
    else:
        raise ValueError(kind)
    if not depth:
        raise ValueError("It may hold itself.")
    return kind, *(_contents(part, depth - 1) for part in parts)


def _has_module_globals(function: FunctionType) -> bool:
    """dill sends those by name."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return function.__globals__ is getattr(module, "__dict__", None)


def run(
    buffer: bytes, inputs: Sequence[Copy], outputs: Sequence[str], streams: Sequence[Stream]
) -> tuple[bytes, list[Copy], Exception | None]:
    """On the worker, in place of Parsl's `execute_task`."""
    try:
        function, args, kwargs = facade.unpack_apply_message(buffer)
    except (Exception, SystemExit) as error:
        raise explain(error) from error
    with AppFiles(outputs, streams) as files:
        files.prepare(inputs, kwargs)
        result = function(*args, **kwargs)
        return dump(result), *files.collect()


def load_result(data: bytes) -> Any:
    try:
        result = deserialize(data)
    except Exception as error:
        raise DeserializationError(
            f"The driver cannot load the app's result: {error!r}. Give it the packages that the app uses, at "
            "the workers' versions."
        ) from error
    if isinstance(result, RemoteExceptionWrapper) and (kind := type(result.e_value)).__module__ == "__main__":
        # dill has made a copy of the script's class, which no `except` clause would match.
        with contextlib.suppress(AttributeError, TypeError):
            result.e_value.__class__ = getattr(sys.modules["__main__"], kind.__name__)
    return result
