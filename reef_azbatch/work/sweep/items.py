"""The list of items. It is kept on disk, so its length costs no memory."""

import glob
import heapq
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import IO

from reef_azbatch.driver.launch_spec import MAX_COMMAND_BYTES
from reef_azbatch.errors import BadInput
from reef_azbatch.storage.folder_contents import holds_a_sweep, is_left_out
from reef_azbatch.units import MIB, format_size
from reef_azbatch.work.sweep.own_output import is_own_output

MAX_NAMES_SAID = 5


@dataclass(frozen=True)
class Limits:
    """They end a list that has no end, before it fills the disk."""

    items: int = 1_000_000
    bytes: int = 512 * MIB
    line: int = MAX_COMMAND_BYTES

    def admitting(self, stored: "ItemList") -> "Limits":
        """A sweep that was accepted once can always be resumed."""
        size = os.path.getsize(stored.path)
        return Limits(max(self.items, stored.count), max(self.bytes, size), max(self.line, size))


LIMITS = Limits()


@dataclass(frozen=True)
class Item:
    number: int  # From 1, in the order of the input.
    text: str


@dataclass(frozen=True)
class ItemList:
    """A file with one JSON string a line."""

    path: Path
    count: int

    @classmethod
    def write(cls, path: Path, texts: Iterable[str], limits: Limits = LIMITS) -> "ItemList":
        """Raises BadInput as soon as `texts` passes a limit."""
        count, size, encode = 0, 0, json.JSONEncoder().encode
        with path.open("w", encoding="ascii", newline="\n") as file:
            for text in texts:
                size += file.write(f"{encode(text)}\n")
                count += 1
                if count > limits.items or size > limits.bytes:
                    limit = f"{limits.items:,} items" if count > limits.items else format_size(limits.bytes)
                    raise BadInput(
                        f"The list of items is past the limit of {limit}. Check that it has an end; then "
                        "split it into several sweeps, or let each item stand for more work."
                    )
        return cls(path, count)

    def __iter__(self) -> Iterator[Item]:
        with self.path.open(encoding="ascii") as file:
            for number, line in enumerate(file, start=1):
                yield Item(number, json.loads(line))


def read_lines(
    source: IO[bytes], name: str, warn: Callable[[str], object], limits: Limits = LIMITS
) -> Iterator[str]:
    """Each line that is not blank, as it stands but for its line ending."""
    found = warned = False
    text = io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
    blank = 0  # Characters since the last item.
    for number, line in enumerate(iter(partial(text.readline, limits.line + 1), ""), start=1):
        try:
            readable = b"\0" not in line.encode()
        except UnicodeEncodeError:
            readable = False
        if not readable:
            raise BadInput(
                f"Line {number} of {name} is not UTF-8 text. The list may be in UTF-16 (as PowerShell's > "
                "writes), in a Windows code page, or separated by NULs. Save it as UTF-8, one item a line."
            )
        if len(item := line.removesuffix("\n")) > limits.line:
            raise BadInput(
                f"Line {number} of {name} is past the limit of {limits.line:,} characters. Give one item "
                "a line, and ship large data as files."
            )
        if not item.strip():
            if (blank := blank + len(line)) > limits.line:
                raise BadInput(
                    f"The blank lines up to line {number} of {name} are past the limit of {limits.line:,} "
                    "characters in a row. Check that the list has an end."
                )
            continue
        found, blank = True, 0
        if item != item.strip() and not warned:
            warned = True
            warn(f"Line {number} of {name} begins or ends with a space. Such spaces are part of the item.")
        yield item
    if not found:
        raise BadInput(f"There are no items in {name}. Give one on each line.")


def matching_files(
    pattern: str, skip: Path, warn: Callable[[str], object], earlier: Container[str] = ()
) -> list[str]:
    """Sorted. Wildcards pass over results, this map's own output, and what a shipped folder leaves out.

    Args:
        skip: The results folder, or the one that holds it.
        earlier: The items of the sweep that is being resumed. They stay, or the others' numbers would change.
    """
    expanded = os.path.expanduser(pattern)
    parts = Path(expanded).parts
    named = {part for part in parts if not glob.has_magic(part)}
    start = Path(*itertools.takewhile(named.__contains__, parts)).resolve()
    wants_results = (skip.name in named or start.is_relative_to(skip)) and not holds_a_sweep(skip)
    suffix = re.search(r"\.env(\.\w+)?$", expanded)

    def is_unwanted_file(path: Path) -> bool:
        real = path.resolve()
        if is_own_output(path) or (real.is_relative_to(skip) and not wants_results):
            return True
        # `cases/*.env` asks for such files, but not for a link to `.env` itself.
        return not (suffix and fnmatch(real.name, f"[!.]*{suffix[0]}")) and is_unwanted(path)

    def is_unwanted(path: Path) -> bool:
        return path.name not in named and (is_left_out(path.name, path.parent) or holds_a_sweep(path))

    @cache
    def in_unwanted(folder: Path) -> bool:
        return folder != folder.parent and (in_unwanted(folder.parent) or is_unwanted(folder))

    found, passed = [], []
    for path in {Path(match) for match in glob.iglob(expanded, recursive=True) if os.path.isfile(match)}:
        text = path.as_posix()
        if text in earlier or not (in_unwanted(path.parent) or is_unwanted_file(path)):
            found.append(text)
        else:
            passed.append(text)
    if passed:
        names = ", ".join(map(repr, heapq.nsmallest(MAX_NAMES_SAID, passed)))
        more = f" and {len(passed) - MAX_NAMES_SAID:,} more" if len(passed) > MAX_NAMES_SAID else ""
        warn(
            f"--each passes over {names}{more}: secrets, version control, virtual environments, editors' "
            "files and results are no items. To ship one, spell out its name in the pattern."
        )
    if not found:
        what = "only files that are passed over" if passed else "no file"
        raise BadInput(
            f"--each {pattern!r} matches {what}. Check the pattern and the current folder; "
            "for the files in a folder, write 'FOLDER/*'."
        )
    return sorted(found)


def place_of(text: str) -> str:
    """Where an item's file lands in the working folder: as for any shipped file."""
    path = Path(text)
    return path.name if path.anchor or ".." in path.parts else path.as_posix()
