"""Run the conformance cases on a device, against the float64 reference or another device."""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase

import numpy as np
from rich.table import Table

from .. import backends, conformance
from ..backends import Device
from ..conformance import Case, Comparison, Outcome
from ..errors import InvalidInput
from .terminal import add_device_option, positive, progress_bar, results_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument("--against", metavar="DEVICE", help="compare with this device's results, not the reference")
    parser.add_argument("--only", metavar="GLOB", action="append", help="such as 'attention/*'; may be repeated")
    parser.add_argument("--list", action="store_true", help="print the cases' names instead of running them")
    parser.add_argument("--jobs", metavar="N", type=positive, default=1, help="worker processes (default: 1)")
    parser.add_argument("--json", metavar="FILE", help="also write each case's outcome to this file")


def run(arguments: argparse.Namespace) -> int:
    names = [case.name for case in select_cases(arguments.only or ["*"])]
    if arguments.list:
        print(*names, sep="\n")
        return 0
    device = backends.device(arguments.device)
    other = arguments.against and backends.device(arguments.against).name
    title = f"{device.name} against {other}" if other else device.name
    # Opened first, so that a bad path does not cost a whole run.
    with open(arguments.json, "w", encoding="utf-8") if arguments.json else contextlib.nullcontext() as file:
        with progress_bar() as bar:
            running = _outcomes(names, device.name, other, arguments.jobs)
            by_name = {outcome.name: outcome for outcome in bar.track(running, len(names), description=title)}
        outcomes = [by_name[name] for name in names]
        if file:
            json.dump([_as_json(outcome) for outcome in outcomes], file, indent=1)
    _print_table(outcomes)
    passed = sum(outcome.passed for outcome in outcomes)
    print(f"{passed} of {len(outcomes)} cases passed on {title}: {device.description}")
    return int(passed < len(outcomes))


@functools.cache
def _cases() -> dict[str, Case]:
    return {case.name: case for case in conformance.all_cases()}


def select_cases(globs: list[str]) -> list[Case]:
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in _cases()):
            groups = ", ".join(dict.fromkeys(f"{_group(name)}/*" for name in _cases()))
            raise InvalidInput(f"no case matches {glob!r}; the cases are {groups}")
    return [case for name, case in _cases().items() if any(fnmatchcase(name, glob) for glob in globs)]


def _group(name: str) -> str:
    return name.partition("/")[0]


def _outcomes(names: list[str], device: str, other: str | None, jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        yield from (_check(name, device, other) for name in names)
        return
    # A forked child cannot use its parent's GPU context.
    pool = ProcessPoolExecutor(min(jobs, len(names)), multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_check, name, device, other): name for name in names}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenExecutor:
                yield _miss(futures[future], "a worker process died before this case had ended")
    finally:
        pool.shutdown(cancel_futures=True)


def _check(name: str, device: str, other: str | None) -> Outcome:
    case = _cases()[name]
    if other:
        case = Case(name, functools.partial(_agreements, case, backends.device(other)))
    try:
        return conformance.check(case, backends.device(device))
    except Exception as error:  # A driver's error in one case should not hide the others' results.
        return _miss(name, f"{type(error).__name__}: {error}")


def _miss(name: str, reason: str) -> Outcome:
    return Outcome(name, passed=False, error=math.inf, allowed=0.0, seconds=0.0, detail=reason)


@dataclass(frozen=True)
class _Agreement(Comparison):
    """Two devices' results, which may lie on opposite sides of the reference."""

    tolerance: float = 0.0

    def allowed(self) -> float:
        return self.tolerance


def _agreements(case: Case, other: Device, device: Device) -> Iterator[Comparison]:
    # A case may reuse its arrays, so results are copied as they come.
    theirs: dict[str, list[Comparison]] = {}
    for c in case.run(other):
        theirs.setdefault(c.label, []).append(
            _Agreement(c.label, np.array(c.got), np.array(c.exact), None, c.allowed())
        )
    for ours in case.run(device):
        twin = theirs[ours.label].pop(0) if theirs.get(ours.label) else None
        # Some comparisons exist on one backend only, or hold a device to its own earlier result.
        if twin is None or conformance.distance(ours.exact, twin.exact):
            yield ours
        else:
            yield _Agreement(ours.label, ours.got, twin.got, None, ours.allowed() + twin.allowed())


def _as_json(outcome: Outcome) -> dict[str, object]:
    """JSON has no infinity."""
    return {**asdict(outcome), "error": outcome.error if math.isfinite(outcome.error) else None}


def _print_table(outcomes: list[Outcome]) -> None:
    table = Table("cases", "passed", "worst error / allowed", "seconds", box=None, pad_edge=False)
    for group in dict.fromkeys(_group(outcome.name) for outcome in outcomes):
        members = [outcome for outcome in outcomes if _group(outcome.name) == group]
        passed = sum(outcome.passed for outcome in members)
        worst = max(o.error / o.allowed if o.allowed else math.inf if o.error else 0.0 for o in members)
        cells = f"{passed}/{len(members)}", f"{worst:.2f}", f"{sum(o.seconds for o in members):.1f}"
        table.add_row(f"{group}/*", *cells, style=None if passed == len(members) else "red")
    results_console().print(table)
    for outcome in outcomes:
        if not outcome.passed:
            print(f"MISS {outcome.name}: error {outcome.error:.3g}, allowed {outcome.allowed:.3g}: {outcome.detail}")
