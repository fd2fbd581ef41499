"""Carries a gang's checkpoint folder from one attempt to the next."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from reef_azbatch.driver.launch_spec import check_inner_folder
from reef_azbatch.errors import BadInput
from reef_azbatch.storage.file_scan import Piece, StrPath, scan


class Checkpoint:
    """It leaves the nodes as a declared output, and reaches the next ones as an input.

    Attributes:
        saved: The folder on this machine that holds its latest state, if it has one yet.
    """

    def __init__(self, name: str, resume_from: StrPath | None) -> None:
        self.name = check_inner_folder(name, "checkpoint")
        if resume_from is not None and not (
            isinstance(resume_from, str | os.PathLike) and os.path.isdir(resume_from)
        ):
            raise BadInput(f"There is no folder {resume_from} to resume from. Check the path.")
        self.saved = None if resume_from is None else Path(resume_from).absolute()
        self._is_ours = False

    def pieces(self, results_dir: Path) -> tuple[Piece, ...]:
        """What to ship to every rank. At first that is an empty folder."""
        with tempfile.TemporaryDirectory() as empty:
            return scan({self.name: self.saved or empty}, skip=results_dir)

    def gather(self, outputs: Iterable[Path], into: Path, saved: Iterable[Path] = ()) -> None:
        """Apply each rank's changes: all may write one file, or each its own. The first of `outputs` wins.

        What the nodes of lost ranks last `saved` comes after those. It deletes nothing, since it may lack
        files that were being written.
        """
        returned, partial = (
            [_contents(folder / self.name) for folder in folders if (folder / self.name).is_dir()]
            for folders in (outputs, saved)
        )
        if not returned and not partial:
            return
        before = _contents(self.saved) if self.saved else {}
        merged = {name: path for name, path in before.items() if all(name in files for files in returned)}
        for files in reversed(returned + partial):
            for name, path in files.items():
                if name not in before or not _same(path, before[name]):
                    merged[name] = path
        into.mkdir(parents=True)
        for name, path in merged.items():
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                (into / name).mkdir(exist_ok=True)
            else:
                shutil.copy(path, into / name)
        if self.saved and self._is_ours:
            shutil.rmtree(self.saved, ignore_errors=True)
        self.saved, self._is_ours = into, True


def _contents(folder: Path) -> dict[Path, Path]:
    return {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file() or path.is_dir()}


def _same(one: Path, other: Path) -> bool:
    return other.is_dir() if one.is_dir() else filecmp.cmp(one, other, shallow=False)
