"""The command line: choose workloads, run them, print the table."""

import argparse
import shutil
import subprocess
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from . import report, results, runner
from .workload import Workload
from .workloads import WORKLOADS


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that the patterns name, in the patterns' order. A glob prefers the standard group."""
    chosen: dict[str, Workload] = {}
    for pattern in patterns:
        matches = [workload for workload in WORKLOADS if pattern in ("all", workload.group)]
        if not matches:
            matches = [workload for workload in WORKLOADS if fnmatchcase(workload.name, pattern)]
            matches = [workload for workload in matches if workload.group == "standard"] or matches
        if not matches:
            raise ValueError(f"no workload or group matches {pattern!r}; --list shows them")
        chosen.update((workload.name, workload) for workload in matches)
    return list(chosen.values())


def recorded_times() -> dict[str, list[results.Result]]:
    """The published results, if this machine has the card that they are from."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    cards = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    return results.load(results.PUBLISHED) if set(cards.splitlines()) == {results.PUBLISHED_CARD} else {}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time baracuda beside its peers, checking their results. "
        "Exits with 1 if baracuda fails a row; a missed bar is only reported.",
    )
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="WORKLOAD",
        help="a name, a group, 'all', or a glob (which takes standard rows if it matches any); default: standard",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the times here, after each row")
    parser.add_argument(
        "--peers",
        type=lambda names: names.split(","),
        metavar="NAME,...",
        help="time only these peers or variants, such as 'fa3,flashinfer xqa'; the others' times are the recorded ones",
    )
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=[], help="time no peer")
    parser.add_argument("--timeout", type=float, default=900, metavar="S", help="give a row up after S silent seconds")
    parser.add_argument("--list", action="store_true", help="print names and groups, and run nothing")
    args = parser.parse_intermixed_args(argv)
    rows: list[report.Row] = []
    try:
        workloads = select(args.patterns or ["all" if args.list else "standard"])
        if args.json and not args.list:
            args.json.touch()
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(f"{workload.name:32} {workload.group}" for workload in workloads))
        return 0

    runnable = [workload for workload in workloads if not workload.needs or find_spec(workload.needs)]
    for workload in workloads:
        if workload not in runnable:
            print(f"{workload.name:28} skipped: it needs {workload.needs}")
    recorded, measured = recorded_times(), {}
    for workload, times in runner.run(runnable, args.peers, args.timeout):
        measured[workload.name] = times
        if args.json:
            results.save(measured, args.json)
        row = workload, results.with_recorded(times, recorded.get(workload.name, []))
        rows.append(row)
        print("\n".join(report.lines(*row)), flush=True)
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(report.table(rows))
    return int(any(report.judge(*row).status == "FAILED" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
