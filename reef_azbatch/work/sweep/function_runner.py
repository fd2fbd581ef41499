"""Calls a sweep's function for each missing input, on an Executor."""

import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from reef_azbatch.driver.manager import ResourceManager
from reef_azbatch.errors import ContainerLost, EvaluatorDied, PythonMismatch, ReefError
from reef_azbatch.settings import Settings
from reef_azbatch.storage.file_scan import Files
from reef_azbatch.units import MIB
from reef_azbatch.work.executor.executor import Executor
from reef_azbatch.work.follow import TICK_SECONDS
from reef_azbatch.work.retry import Blame, Failures, RetryPolicy
from reef_azbatch.work.snapshots import own_modules
from reef_azbatch.work.sweep import launch
from reef_azbatch.work.sweep.command_runner import Watcher
from reef_azbatch.work.sweep.items import Item, ItemList
from reef_azbatch.work.sweep.ledger import Ledger, TryKind
from reef_azbatch.work.sweep.plan import Plan
from reef_azbatch.work.sweep.recorder import Outcome, Recorder
from reef_azbatch.work.sweep.results import ERROR, TRACEBACK, VALUE

# Calls are submitted ahead, since the executor grows with its backlog; but not all, for memory's sake.
CALLS_AHEAD, BYTES_AHEAD = 256, 256 * MIB

# Whether it returned; the pickled value or exception; a message; and the traceback.
Reply = tuple[bool, bytes, str, str]


class _Call(NamedTuple):
    item: Item
    argument: bytes
    failures: Failures = Failures()


def call_each(
    settings: Settings,
    plan: Plan,
    files: Files,
    inputs: Path,
    items: ItemList,
    recorder: Recorder,
    watcher: Watcher,
    on_open: Callable[[ResourceManager], None],
) -> None:
    own_modules.SEARCHED_FIRST.append(str(inputs / launch.NEIGHBOURS))
    listing = inputs / launch.LEFT_BEHIND  # Version 0.1.0 wrote none.
    left_behind = listing.read_text("utf-8").split() if listing.exists() else []
    function = _remote((inputs / launch.FUNCTION).read_bytes(), left_behind)
    fresh = _missing(inputs, items, recorder.ledger)
    # A crash counts against the sweep's own retries, like any other failure of the function.
    with Executor(
        plan.containers, settings=settings, files=files, env=plan.env, retries=0, **plan.size
    ) as pool:
        try:
            on_open(pool.manager)
            workers = plan.containers or pool.manager.capacity(**plan.size) or 1
            _keep_busy(
                lambda data: pool.submit(function, data), workers, fresh, plan.retries, recorder, watcher
            )
        except Exception:
            pool.manager.close()  # Nobody would store what the running calls return.
            raise


def _keep_busy(
    submit: Callable[[bytes], Future[Reply]],
    workers: int,
    fresh: Iterator[_Call],
    retries: int,
    recorder: Recorder,
    watcher: Watcher,
) -> None:
    again: deque[_Call] = deque()
    running: dict[Future[Reply], _Call] = {}
    held = 0
    while True:
        while len(running) < 2 * workers or (len(running) < CALLS_AHEAD + workers and held < BYTES_AHEAD):
            if (call := again.popleft() if again else next(fresh, None)) is None:
                break
            running[submit(call.argument)] = call
            held += len(call.argument)
        if not running:
            return
        ended = wait(running, TICK_SECONDS, FIRST_COMPLETED).done
        # Replies first, so that they are kept even if the others bring the sweep's end.
        for future in sorted(ended, key=lambda future: future.exception() is not None):
            call = running.pop(future)
            held -= len(call.argument)
            call = call._replace(failures=call.failures.after(Blame.WORK))  # If it has failed.
            if _record(recorder, call, _reply(future), retries) is TryKind.TRIES:
                again.append(call)
        recorder.settle()
        watcher.tick(len(running))


def _missing(inputs: Path, items: ItemList, ledger: Ledger) -> Iterator[_Call]:
    with (inputs / launch.ARGUMENTS).open("rb") as file:
        for item in items:
            argument = pickle.load(file)
            if ledger.is_missing(item.number):
                yield _Call(item, argument)


def _reply(future: Future[Reply]) -> Reply:
    if (error := future.exception()) is None:
        return future.result()
    crashed = isinstance(error, EvaluatorDied | ContainerLost) and not isinstance(error, PythonMismatch)
    if isinstance(error, ReefError | BrokenExecutor) and not crashed:
        raise error  # No item is to blame, so the sweep stops and leaves them missing.
    return False, b"", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))


def _record(recorder: Recorder, call: _Call, reply: Reply, retries: int) -> TryKind:
    ok, pickled, message, trace = reply
    run = recorder.begin(call.item)
    if pickled:
        (run.folder / (VALUE if ok else ERROR)).write_bytes(pickled)
    if not ok:
        (run.folder / TRACEBACK).write_text(trace, encoding="utf-8", errors="backslashreplace")
    outcome = Outcome(
        number=call.item.number, item=call.item.text, attempt=run.attempt, ok=ok, message=message
    )
    kind = (
        TryKind.DONE
        if ok
        else TryKind.TRIES
        if RetryPolicy(retries).allows(call.failures)
        else TryKind.FAILED
    )
    recorder.finish(run, kind, outcome)
    return kind


def _remote(pickled: bytes, left_behind: list[str]) -> Callable[[bytes], Reply]:
    """A closure, which travels by value: an evaluator lacks what this module imports."""
    loaded: list[Callable[[Any], Any]] = []

    def refuse(name: str, *_: object) -> None:
        # Or else `find_spec` would say that there is none, and the code would go another way than at home.
        if name in left_behind:
            raise ModuleNotFoundError(f"Your module {name!r} was not sent with the sweep")

    last_finder = SimpleNamespace(find_spec=refuse)

    def call(argument: bytes) -> Reply:
        from reef_azbatch.node.evaluator.script import load_in_script
        from reef_azbatch.protocol import values

        try:
            if last_finder not in sys.meta_path:
                sys.meta_path.append(last_finder)
            if not loaded:
                loaded.append(load_in_script(pickled))
            return True, values.dump(loaded[0](load_in_script(argument))), "It returned.", ""
        except (Exception, SystemExit) as error:
            message, trace = "".join(traceback.format_exception_only(error)).strip(), traceback.format_exc()
            return False, values.dump_exception(error), message, trace

    return call
