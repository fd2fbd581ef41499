"""Runs a real driver and real shims under random faults, and audits what happened.

Each seed has an emulator of its own. It fixes the faults and the workload's dice, but not the timing,
so a violation may take a few tries to come again. The journal of a seed with a violation is kept.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chaos_audit import Record, audit, nothing_is_left_in_the_account
from chaos_faults import FAULTS, PATIENCE, USUAL_SETTINGS, Scene, Strike, draw_faults, until
from chaos_journal import Journal

from reef_azbatch.emulator.common.account import EmulatorError
from reef_azbatch.testing import BatchEmulator

SEEDS_TO_COVER_EVERY_KIND = 100
# Shims ignore a TMPDIR with a long path, and the audit would then look in the wrong place.
SHORT_TEMPORARY_FOLDER = "/tmp"


@dataclass(frozen=True)
class Outcome:
    seed: int
    strikes: list[Strike]
    violations: list[str]
    events: Counter[str]
    seconds: float
    folder: Path


def run_seed(seed: int) -> Outcome:
    """Changes this process's environment, which is how the emulator and its nodes get their TMPDIR."""
    began = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=SHORT_TEMPORARY_FOLDER))
    for name in ("tmp", "inputs", "marks"):
        (folder / name).mkdir()
    for name in [name for name in os.environ if name.startswith(("AZURE_", "REEF_AZBATCH_"))]:
        del os.environ[name]
    os.environ["TMPDIR"] = str(folder / "tmp")
    strikes = [Strike(kind, FAULTS[kind].causes) for kind in draw_faults(seed)]

    with contextlib.closing(BatchEmulator(folder / "results")) as emulator:
        violations = _drive(seed, folder, emulator, strikes)
        record = Record(folder, Journal(folder).read(), strikes)
        # Batch takes a moment to end a job, and a dead driver's lasts until its lease is over.
        until(lambda: not any(nothing_is_left_in_the_account(record, emulator)), PATIENCE)
        violations += audit(record, emulator)
        if violations:
            evidence = {"strikes": list(map(repr, strikes)), "tasks": emulator.tasks()}
            evidence["requests"] = emulator.requests()
            (folder / "emulator.json").write_text(json.dumps(evidence, indent=1))
    if not violations:
        shutil.rmtree(folder)
    events = Counter(entry["what"] for entry in record.entries if entry["what"][0].isupper())
    return Outcome(seed, strikes, violations, events, time.monotonic() - began, folder)


def _drive(seed: int, folder: Path, emulator: BatchEmulator, strikes: list[Strike]) -> list[str]:
    """Run the driver through its faults and to its end. Returns what hung or crashed."""
    settings: dict[str, Any] = dict(USUAL_SETTINGS)
    for strike in strikes:
        settings |= FAULTS[strike.kind].settings
        emulator.configure(**FAULTS[strike.kind].quota)
    script, log = Path(__file__).resolve().with_name("chaos_driver.py"), folder / "driver.log"
    with log.open("wb") as output:
        driver = subprocess.Popen(
            [sys.executable, str(script), str(seed), str(folder), json.dumps(settings)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | emulator.environment,
        )
    try:
        scenes = [
            Scene(emulator, driver, Journal(folder), settings, random.Random(f"{seed} {strike.kind}"), strike)
            for strike in strikes
        ]
        with ThreadPoolExecutor(len(scenes)) as threads:
            violations = [hang for hang in threads.map(_inject, scenes) if hang]
        time.sleep(random.Random(seed).uniform(0, 0.5))
        scenes[0].order("finish")
        # Longer than the requests' own timeout, whose message says more than a stack would.
        if not until(lambda: driver.poll() is not None, 1.5 * PATIENCE):
            violations.append("the driver hung; driver.log has its stacks")
            driver.send_signal(signal.SIGUSR1)
            time.sleep(1)
    finally:
        driver.kill()
        driver.communicate()

    hits = emulator.faults_fired()
    for strike in strikes:
        if counter := FAULTS[strike.kind].counter:
            strike.fired = counter in hits
    if driver.returncode not in (0, -signal.SIGKILL) or "Traceback" in log.read_text():
        violations.append(f"the driver exited with {driver.returncode}, and said: {log.read_text()[:1000]}")
    return violations


def _inject(scene: Scene) -> str | None:
    """Returns what never happened, if the fault waited for something in vain."""
    fault = FAULTS[scene.strike.kind]
    try:
        if fault.quota or scene.aim():
            scene.strike.fired = bool(fault.inject(scene))
    except EmulatorError:
        scene.emulator.jobs()  # If the emulator still answers, the target had merely gone first.
    except TimeoutError as error:
        scene.strike.fired = True
        return str(error)
    return None


def _print_summary(outcomes: list[Outcome], fired: Counter[str]) -> None:
    drawn = Counter(strike.kind for outcome in outcomes for strike in outcome.strikes)
    width = max(map(len, FAULTS))
    print(f"{'Fault':{width}}  Drawn  Fired")
    for kind in FAULTS:
        print(f"{kind:{width}}  {drawn[kind]:5}  {fired[kind]:5}")
    events = sum((outcome.events for outcome in outcomes), Counter[str]())
    print("\nEvents:", ", ".join(f"{count} {name}" for name, count in events.most_common()))
    seconds = [outcome.seconds for outcome in outcomes]
    print(
        f"{len(outcomes)} seeds, {sum(len(outcome.violations) for outcome in outcomes)} violations. "
        f"A seed took {sum(seconds) / len(seconds):.1f} s on average, and at most {max(seconds):.1f} s."
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, not {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=_positive, default=200, help="how many seeds (default 200)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default 0)")
    parser.add_argument("--jobs", type=_positive, default=4, help="how many seeds at once (default 4)")
    arguments = parser.parse_args()

    outcomes = []
    with ProcessPoolExecutor(arguments.jobs) as workers:
        for outcome in workers.map(run_seed, range(arguments.first, arguments.first + arguments.seeds)):
            outcomes.append(outcome)
            for violation in outcome.violations:
                print(f"Seed {outcome.seed}: {violation}")
            if outcome.violations:
                kinds = "; ".join(strike.kind for strike in outcome.strikes)
                print(f"Seed {outcome.seed} drew: {kinds}. See {outcome.folder}\n", flush=True)

    fired = Counter(strike.kind for outcome in outcomes for strike in outcome.strikes if strike.fired)
    _print_summary(outcomes, fired)
    never_fired = [kind for kind in FAULTS if not fired[kind]]
    if never_fired and arguments.seeds >= SEEDS_TO_COVER_EVERY_KIND:
        print(f"Never fired: {'; '.join(never_fired)}")
        return 1
    return int(any(outcome.violations for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
