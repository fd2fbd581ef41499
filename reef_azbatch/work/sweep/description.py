"""What makes two sweeps the same, so that one may go on in the other's folder."""

import itertools
import secrets
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reef_azbatch.storage.file_scan import Piece
from reef_azbatch.storage.folder_contents import FORMAT_FILE, SWEEP_FOLDER, SWEEP_LOCK, is_left_out
from reef_azbatch.work.sweep import shipped, variables
from reef_azbatch.work.sweep.items import ItemList
from reef_azbatch.work.sweep.plan import Plan
from reef_azbatch.work.sweep.program import LOOSE, OWN_OUTPUT, Program, checksums


@dataclass(frozen=True)
class Description:
    """`sweep.json`. It leaves out the values of variables and SAS tokens, which may be secret."""

    count: int
    command: list[str] | None
    outputs: list[str]
    outputs_to: str | None
    files: dict[str, str]  # The checksum, or the URL, of each shipped file.
    each: dict[str, str]  # The checksum of each item's own file.
    id: str | None = None  # Of a detached sweep.
    # By setting, the checksums of what the command runs on. None where the sweep did not record them.
    program: Program | None = None
    env: dict[str, str] | None = None  # The hash of each variable. None where not recorded.
    salt: str | None = None


def describe(
    plan: Plan,
    items: ItemList,
    pieces: Sequence[Piece],
    id: str | None = None,
    program: Program | None = None,
    salt: str | None = None,
) -> Description:
    """To be compared with an earlier description, it needs that one's `salt`."""
    salt = salt or secrets.token_hex(16)
    own = (shipped.member_for(item.text, Path(item.text)) for item in items) if plan.each else ()
    return Description(
        count=items.count,
        command=plan.command,
        outputs=sorted(plan.outputs),
        outputs_to=plan.outputs_to and plan.outputs_to.partition("?")[0],
        files=checksums(shipped.members(pieces)) | shipped.urls(pieces, with_sas=False),
        each=shipped.checksums(itertools.chain.from_iterable(own)),
        id=id,
        program=program,
        env=variables.hashes(plan.env, salt),
        salt=salt,
    )


def differences(old: Description, old_items: ItemList, new: Description, items: ItemList) -> Iterator[str]:
    """A sentence for each."""
    if old.command != new.command:
        yield f"The command was {_words(old.command)}, and is now {_words(new.command)}."
    changed = next(((a, b) for a, b in zip(old_items, items, strict=False) if a != b), None)
    if old.count != new.count:
        yield f"The list had {old.count:,} items, and now has {new.count:,}."
    if changed:
        yield f"Item {changed[0].number} was {changed[0].text!r}, and is now {changed[1].text!r}."
    elif old.count == new.count:
        yield from file_differences(old.each, new.each, old.each.keys() | new.each.keys())
    yield from file_differences(
        old.files, new.files, _comparable(old.files, new.files, shipped_all=old.program is None)
    )
    if old.outputs != new.outputs:
        yield f"The output patterns were {_words(old.outputs)}, and are now {_words(new.outputs)}."
    if old.outputs_to != new.outputs_to:
        yield f"--outputs-to was {old.outputs_to or 'not given'}, and is now {new.outputs_to or 'not given'}."


def program_differences(old: Description, new: Description) -> Iterator[str]:
    """A sentence for each setting that would make the same command do something else."""
    if old.program is not None and new.program is not None:
        for setting in sorted(old.program.keys() | new.program.keys()):
            before, now = old.program.get(setting, {}), new.program.get(setting, {})
            # Logs, notes and output gather at the top of a project.
            names = (
                name for name in _comparable(before, now) if name in before or not name.startswith(LOOSE)
            )
            yield from file_differences(before, now, names, f"In {setting},")


def with_own_output(old: Description, new: Description) -> Description:
    """`old`, which also knows the files that the new run prints to, since a third may print elsewhere."""

    def merged(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
        return before | {name: value for name, value in now.items() if value == OWN_OUTPUT}

    program = old.program and {
        setting: merged(files, (new.program or {}).get(setting, {})) for setting, files in old.program.items()
    }
    return replace(old, files=merged(old.files, new.files), program=program)


def _comparable(old: dict[str, str], new: dict[str, str], *, shipped_all: bool = False) -> Iterator[str]:
    """The names that differ, but for results, a map's own output, and what shipped folders leave out."""
    names = old.keys() | new.keys()
    results = _folders_with(names, f"{SWEEP_FOLDER}/{SWEEP_LOCK}", FORMAT_FILE)
    environments = _folders_with(old, "pyvenv.cfg", "conda-meta/history")
    for name in names:
        if old.get(name) == new.get(name) or OWN_OUTPUT in (old.get(name), new.get(name)):
            continue
        # Version 0.1.0 shipped what is left out today, and so its sweeps list such files.
        left_out = shipped_all and name not in new and (name.startswith(environments) or is_left_out(name))
        if not left_out and not name.startswith(results):
            yield name


def _folders_with(names: Collection[str], *marks: str) -> tuple[str, ...]:
    return tuple(name.removesuffix(mark) for mark in marks for name in names if name.endswith(f"/{mark}"))


def file_differences(
    old: dict[str, str], new: dict[str, str], compared: Iterable[str], what: str = "The shipped file"
) -> Iterator[str]:
    if names := sorted(name for name in compared if old.get(name) != new.get(name)):
        first = names[0]
        how = "is new" if first not in old else "is gone" if first not in new else "has changed"
        more = f", and {len(names) - 1:,} more differ" if len(names) > 1 else ""
        yield f"{what} {first!r} {how}{more}."


def _words(words: list[str] | None) -> str:
    return f"`{shlex.join(words)}`" if words else "none"
