"""Runs the product beside its peers, the contenders taking turns in each round."""

import argparse
import os
import platform
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator

from bench.confinement import TrialFailed, measure
from bench.targets import FIGURES, TRIALS

# By figure, and then by contender.
Samples = dict[str, dict[str, list[float]]]


def show(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def report(samples: Samples) -> None:
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}. Median (range)."
    )
    for figure, (title, goals) in FIGURES.items():
        if runs := samples.get(figure):
            medians = {name: statistics.median(values) for name, values in runs.items()}
            print(f"\n{title}")
            for name, values in runs.items():
                spread = f"{show(min(values))} to {show(max(values))}, {len(values)} runs"
                print(f"  {name:<12} {show(medians[name]):>8}  ({spread if values[1:] else '1 run'})")
            for goal in goals if "reef" in medians else ():
                print(f"  -> {goal.judge(medians)}")


def turns(options: argparse.Namespace) -> Iterator[tuple[int, str, str]]:
    for number in range(1, options.rounds + 1):
        for trial in (trial for trial in options.trials if number <= TRIALS[trial].most_rounds):
            # Back and forth, so that a machine which warms up or slows down favours nobody.
            for contender in TRIALS[trial].contenders[:: 1 if number % 2 else -1]:
                if contender in (options.contenders or [contender]):
                    yield number, trial, contender


def main() -> None:
    everyone = sorted({name for trial in TRIALS.values() for name in trial.contenders})
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--contenders", nargs="+", choices=everyone, help="by default all")
    options = parser.parse_args()
    samples: Samples = defaultdict(lambda: defaultdict(list))
    failures = []
    try:
        for number, trial, contender in turns(options):
            turn = f"Round {number}, {trial}, {contender}"
            print(turn, end=": ", file=sys.stderr, flush=True)
            try:
                figures = measure(trial, contender)
            except TrialFailed as error:
                failures.append(turn)
                print(f"FAILED\n{error}", file=sys.stderr)
                continue
            print("; ".join(f"{name} {show(value)}" for name, value in figures.items()), file=sys.stderr)
            for figure, value in figures.items():
                samples[figure][contender].append(value)
    finally:
        report(samples)  # After Ctrl-C too.
    if failures:
        sys.exit("\n".join(["\nThese failed, and are left out:", *failures]))


if __name__ == "__main__":
    main()
