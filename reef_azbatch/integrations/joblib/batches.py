"""Sends one loop's batches. A large array that they share goes once, as a file that workers map."""

import copy
import functools
import io
import os
import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from reef_azbatch.protocol.warning_filters import Filter, with_classes, with_names

if TYPE_CHECKING:  # Workers import this module too, and need none of the driver.
    from reef_azbatch import Call, Executor

FOLDER = ".joblib-arrays"
# The executor knows best how these travel, so they go beside the batch and not in it.
_HANDED_OVER = (FunctionType, type(functools.cache(int)), type, ModuleType, BaseException, random.Random)


class Packer:
    def __init__(self, executor: "Executor", max_nbytes: int | None) -> None:
        self._executor = executor
        self._max_nbytes = max_nbytes
        self._seen: set[Hashable] = set()
        self._files: dict[Hashable, Path] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._submitters: dict[frozenset[Path], Any] = {frozenset(): executor}

    def submit(self, batch: Callable[[], Any]) -> "Call[Any]":
        pickled = io.BytesIO()
        pickler = _Pickler(pickled, self._file_for)
        pickler.dump(batch)
        needed = frozenset(pickler.files)
        if needed not in self._submitters:
            files = {f"{FOLDER}/{path.name}": path for path in sorted(needed)}
            self._submitters[needed] = self._executor.options(files=files)
        call: Call[Any] = self._submitters[needed].submit(run, pickled.getvalue(), pickler.handed_over)
        return call

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _file_for(self, value: Any) -> Path | None:
        numpy = sys.modules.get("numpy")
        if numpy is None or self._max_nbytes is None or type(value) not in (numpy.ndarray, numpy.memmap):
            return None
        if value.nbytes <= self._max_nbytes or value.dtype.hasobject:
            return None
        # By content, since the loop may change an array between two tasks.
        key = _content_of(value)
        if key not in self._seen:
            # An array that only one batch uses is cheaper on the stream than through storage.
            self._seen.add(key)
            return None
        if key not in self._files:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="reef-joblib-")
            path = Path(self._folder.name, f"{len(self._files)}.npy")
            numpy.save(path, value)
            self._files[key] = path
        return self._files[key]


def _content_of(array: Any) -> Hashable:
    import xxhash  # Which workers lack.

    return array.dtype, array.shape, array.strides, xxhash.xxh3_128_digest(array.ravel("K").view("u1"))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, file_for: Callable[[Any], Path | None]) -> None:
        super().__init__(file)
        self.files: list[Path] = []
        self.handed_over: list[Any] = []
        self._file_for = file_for

    def reducer_override(self, value: Any) -> Any:
        if path := self._file_for(value):
            self.files.append(path)
            return load_array, (path.name,)
        if type(value).__module__ == "sklearn.utils.parallel" and getattr(value, "warning_filters", None):
            # Each task has the driver's filters, which name classes of packages that a node may lack.
            task = copy.copy(value)
            task.warning_filters = None
            return with_filters, (task, with_names(value.warning_filters))
        legacy_generator = getattr(sys.modules.get("numpy.random"), "RandomState", ())
        if isinstance(value, (*_HANDED_OVER, legacy_generator)) and value is not handed_over:
            self.handed_over.append(value)
            return handed_over, (len(self.handed_over) - 1,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    handed_over: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, values=self.handed_over) if found is handed_over else found


def handed_over(index: int, *, values: list[Any]) -> Any:
    return values[index]


def with_filters(task: Any, filters: list[Filter]) -> Any:
    task.warning_filters = with_classes(filters)
    return task


def run(batch: bytes, values: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(batch))
    unpickler.handed_over = values
    return unpickler.load()()


def load_array(name: str) -> Any:
    """Copy on write: a node's workers share the pages, and a task may still change its own."""
    numpy = __import__("numpy")
    return numpy.asarray(numpy.load(os.path.join(FOLDER, name), mmap_mode="c"))
