"""Random problems against the reference: repeated, in graphs, released early on busy streams, and from threads."""

import argparse
import os
import sys
import textwrap
from collections import Counter

import baracuda as bc

from .processes import run_trials
from .trials import Outcome, default_elements, run_trial

_SHOWN_FAILURES = 8


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="no trial starts after this (default: 60)")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="default: the cores, up to 16")
    parser.add_argument("--elements", type=int, help="about the most in an array (default: 2^23 on a GPU, else 2^15)")
    parser.add_argument("--trial", type=int, help="run only this one, in this process")
    arguments = parser.parse_args(argv)
    for name, least in {"seed": 0, "jobs": 1, "elements": 1, "trial": 0}.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"expected --{name} to be at least {least}, got {value}")
    try:
        device = bc.device(arguments.device)
    except bc.Error as error:
        parser.error(str(error))
    seed, elements = arguments.seed, arguments.elements or default_elements(device)
    if arguments.trial is None:
        outcomes = run_trials(device.name, seed, arguments.jobs, elements, arguments.seconds)
    else:
        outcomes = iter([run_trial(device, seed, arguments.trial, elements)])

    passed: list[Outcome] = []
    failed: list[Outcome] = []
    for outcome in outcomes:
        (failed if outcome.failure else passed).append(outcome)
        if outcome.failure and len(failed) <= _SHOWN_FAILURES:
            print(
                f"FAILED {outcome.number} ({outcome.way}): {textwrap.indent(outcome.failure, '  ').lstrip()}",
                flush=True,
            )
    for field in ("family", "way"):
        counts = Counter(getattr(outcome, field) for outcome in passed)
        print(f"passed by {field}:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    print(f"{len(passed)} of {len(passed) + len(failed)} trials passed on {device.name} with seed {seed}")
    if failed:
        print("failed:", ", ".join(f"{outcome.number} ({outcome.family}, {outcome.way})" for outcome in failed[:40]))
        print(f"replay: {parser.prog} --device {device.name} --seed {seed} --elements {elements} --trial N")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
