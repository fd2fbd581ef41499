"""Finds a journal and reads it, making the most of one that is cut short or damaged."""

import codecs
import contextlib
import glob
import io
import json
import math
from pathlib import Path
from typing import Any, TextIO

from reef_azbatch.errors import BadInput
from reef_azbatch.journal.records import (
    FORMAT,
    MARK,
    SUBMITTED_FOLDER,
    SUFFIX,
    Loads,
    Record,
    journal_folder,
)
from reef_azbatch.journal.run import Failure, Run, Timeline, Wait
from reef_azbatch.settings import Settings

# More would only make the page slow: a screen has no room to show them.
MOST_STEPS = 150_000
LONGEST_HEADER = 65_536
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def find_journal(name: str | None, settings: Settings) -> Path:
    """The file that `name` is, or the latest journal of that folder, job or sweep, or of all."""
    try:
        return _find(name, settings)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from None


def other_journals(path: Path, job: str) -> list[Path]:
    """Each manager of a submitted driver writes its own, and so does each round of a sweep."""
    if path.parent.name == SUBMITTED_FOLDER:
        return sorted(other for other in path.parent.glob(f"*{SUFFIX}") if other != path)
    found = path.parent.glob(f"*{SUFFIX}") if path.name.startswith(f"{job}.") else ()
    return sorted(other for other in found if other.name.startswith(f"{job}.") and other != path)


def _find(name: str | None, settings: Settings) -> Path:
    folder = journal_folder(settings)
    if not name:
        found = list(folder.glob(f"*{SUFFIX}"))
        off = "" if settings.journal else " The setting journal is off."
        missing = f"There is no journal in {folder}.{off} Run a driver first, or name a journal's file."
    elif Path(name).is_dir():
        found = [*Path(name).glob(f"*{SUFFIX}"), *Path(name, SUBMITTED_FOLDER).glob(f"*{SUFFIX}")]
        missing = f"There is no journal (*{SUFFIX}) in {name}."
    elif Path(name).exists():
        return Path(name)
    else:
        fetched, found = settings.results_dir / name / SUBMITTED_FOLDER, []
        if Path(name).name == name:
            found = [*folder.glob(f"{glob.escape(name)}.*jsonl"), *fetched.glob(f"*{SUFFIX}")]
        missing = (
            f"{name} is neither a file nor a job or sweep with a journal in {folder} or {fetched}. The "
            "oldest journals are removed to make room. Those of a submitted job or a detached sweep come "
            "with `reef-azbatch fetch`; after `fetch --to DIR`, name that folder."
        )
    dated = []
    for path in found:
        with contextlib.suppress(FileNotFoundError):  # A driver that starts may have just removed it.
            dated.append((_date(path), path.name, path))
    if not dated:
        raise BadInput(missing)
    return max(dated)[-1]


def _date(path: Path) -> float:
    """When it was last written to. A fetched file does not keep that time, so there its start counts."""
    if path.parent.name == SUBMITTED_FOLDER:
        with contextlib.suppress(BadInput), path.open("rb") as raw, _as_text(raw) as file:
            return _read_header(path, file.readline(LONGEST_HEADER)).time
    return path.stat().st_mtime


def read_journal(path: Path) -> Run:
    """Raises BadInput if the file is no journal, or one of a newer format."""
    loads = Loads(MOST_STEPS)
    try:
        with path.open("rb") as raw, _as_text(raw) as file:
            lines = iter(lambda: file.readline(LONGEST_HEADER), "")
            run = _read_header(path, next(filter(str.strip, lines), ""))
            for line in filter(str.strip, file):
                try:
                    record = json.loads(line)
                    if record["event"] == "opened":
                        raise BadInput(f"{path} holds several journals. Give each a file of its own.")
                    _apply(run, loads, record)
                except BadInput:
                    raise
                except _DAMAGE:
                    # A crash may cut the last line short, and the page tells of the crash as such.
                    run.damaged_lines += line.endswith("\n")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    for id in loads.steps.keys() & run.containers.keys():
        run.containers[id].steps = loads.steps[id]
    run.resolution = max(run.resolution, loads.resolution)
    return run


def _as_text(raw: io.BufferedReader) -> TextIO:
    # Windows PowerShell's `>` writes UTF-16. Only a peek, since a pipe cannot be read twice.
    wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors="replace")


def _read_header(path: Path, line: str) -> Run:
    if not line:
        raise BadInput(f"{path} is empty. If it is a journal, its driver could not write to it.")
    header: Any = None
    with contextlib.suppress(*_DAMAGE):
        header = json.loads(line)
    if not isinstance(header, dict) or header.get("journal") != MARK or type(header.get("format")) is not int:
        raise BadInput(f"{path} is not a journal of reef-azbatch. Name a job, or a file *{SUFFIX}.")
    if header["format"] > FORMAT:
        raise BadInput(
            f"{path} is a journal of format {header['format']}, and this version reads up to format "
            f"{FORMAT}. Upgrade reef-azbatch."
        )
    try:
        return Run(
            job=str(header["job"]),
            time=_number(header["time"]),
            program=str(header["program"]),
            emulated=bool(header["emulated"]),
            pool=str(header["pool"] or ""),
            owned=bool(header["owned"]),
            vm_size=str(header["vm_size"]),
            slots=max(1, int(header["slots"])),
            head=str(header["head"] or ""),
        )
    except _DAMAGE:
        raise BadInput(f"The first line of the journal {path} is damaged.") from None


def _number(value: Any) -> float:
    if not math.isfinite(value) or abs(value) > 1e10:
        raise ValueError(value)
    return float(value)


def _apply(run: Run, loads: Loads, record: Record) -> None:
    """Kinds and fields that it does not know are passed over."""
    run.end = at = max(run.end, _number(record["t"]))
    match record["event"]:
        case "requested":
            for id in map(str, record["containers"]):
                run.containers[id] = Timeline(id, at, int(record["slots"]))
        case "renamed":
            container = run.containers.pop(record["was"])
            container.id = str(record["container"])
            run.containers[container.id] = container
        case "load":
            for id, steps in record["steps"].items():
                loads.add(id, [(max(0.0, _number(t)), min(1.0, max(0.0, share))) for t, share in steps])
        case "totals":
            run.totals = {
                name: int(record.get(name, 0)) for name in ("processes", "calls", "raised", "failures")
            }
            run.omitted = {name: int(count) for name, count in record.get("omitted", {}).items()}
        case "waiting":
            reason, message = str(record["reason"]), str(record["message"])
            run.waits.append(Wait(at, int(record["count"]), reason, bool(record["trouble"]), message))
        case "nodes":
            for node, spot in record["up"].items():
                run.spot[node] = bool(spot)
                if len(edges := run.node_edges.setdefault(node, [])) % 2 == 0:
                    edges.append(at)
            for node in record["down"]:
                if len(run.node_edges[node]) % 2:
                    run.node_edges[node].append(at)
        case "head":
            run.heads.append((at, str(record["node"])))
        case "failed":
            title, detail = f"{record['program']} {record['message']}", str(record["detail"])
            run.failures.append(Failure(at, str(record["container"]), title, detail, str(record["process"])))
        case "averaged":
            run.resolution = _number(record["seconds"])
        case "full":
            run.full_at = at
        case "ended":
            run.closed, run.error = True, str(record["error"] or "")
        case "starting" | "allocated" | "eviction_notice" | "released" | "lost" | "allocation_failed":
            _apply_to_container(run, run.containers[record["container"]], at, record)


def _apply_to_container(run: Run, container: Timeline, at: float, record: Record) -> None:
    match record["event"]:
        case "starting":
            container.starting = _number(record["since"])
        case "allocated":
            container.allocated, container.node = at, str(record["node"])
            run.spot[container.node] = bool(record["spot"])
        case "eviction_notice":
            container.notice = at
        case "released":
            container.ended, container.outcome = at, "released for idling" if record["idle"] else "released"
        case kind:
            container.ended, container.lost = at, True
            container.outcome = f"lost ({record['cause'] if kind == 'lost' else 'never allocated'})"
            run.failures.append(
                Failure(at, container.id, f"Container {container.outcome}", str(record["message"]))
            )
