"""Judges results against their bars, and prints and saves them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Table

from .runner import Result
from .workload import OURS, Limit, Workload

Row = tuple[Workload, list[Result]]


@dataclass(frozen=True)
class Verdict:
    """The cells of one line of the table."""

    us: str = ""
    rate: str = ""
    baseline: str = ""
    baseline_us: str = ""
    ratio: str = ""
    must: str = ""
    goal: str = ""
    status: str = ""


def judge(workload: Workload, results: Sequence[Result]) -> Verdict:
    """Compare with the fastest variant of the baseline in this run, or else with its recorded time."""
    times = {result.impl: result.us for result in results if result.us is not None}
    if OURS not in times:
        return Verdict(status="FAILED")
    us, bar = times[OURS], workload.bar
    ours = f"{us:.1f}", next(result.rate for result in results if result.impl == OURS)
    if bar is None:
        return Verdict(*ours)
    if isinstance(bar, Limit):
        return Verdict(*ours, must=f"{bar.us:.0f} us", status="met" if us <= bar.us else "MISSED")
    variants = [(time, impl) for impl, time in times.items() if impl.startswith(bar.baseline)]
    if not variants and bar.recorded_us is not None:
        variants = [(bar.recorded_us, f"{bar.baseline} (recorded)")]
    if not variants:
        return Verdict(*ours, baseline=bar.baseline, status="no baseline")
    baseline_us, baseline = min(variants)
    ratio = baseline_us / us
    status = "MISSED" if ratio < bar.must else "goal met" if bar.goal and ratio >= bar.goal else "met"
    goal = f"{bar.goal:.3g}" if bar.goal else ""
    return Verdict(*ours, baseline, f"{baseline_us:.1f}", f"{ratio:.3f}", f"{bar.must:.3g}", goal, status)


def lines(workload: Workload, results: Sequence[Result]) -> list[str]:
    """One line for each implementation, to print while the run goes on."""
    verdict, printed = judge(workload, results), []
    for result in results:
        if result.us is None:
            text = f"{'FAILED' if result.impl == OURS else 'unavailable'}: {result.error}"
        else:
            text = f"{result.us:10.1f} us  {result.rate}"
            if result.impl == OURS and verdict.status:
                text += f"  {verdict.ratio + 'x, ' if verdict.ratio else ''}must {verdict.must}: {verdict.status}"
        printed.append(f"{workload.name:28} {result.impl:20} {text}".rstrip())
    return printed


def table(rows: Sequence[Row]) -> Table:
    cells = [(workload.name, *vars(judge(workload, results)).values()) for workload, results in rows]
    recorded = any("(recorded)" in cell for line in cells for cell in line)
    caption = "recorded: the baseline's time on an H100 80GB HBM3, not from this run" if recorded else None
    result = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for title in ("workload", "us", "rate", "baseline", "its us", "ratio", "must", "goal", ""):
        result.add_column(title, justify="left" if title in ("workload", "baseline", "") else "right")
    for line in cells:
        result.add_row(*line)
    return result


def save(rows: Sequence[Row], path: Path) -> None:
    """Write the times that passed their check. The rename leaves a whole file if the run is killed."""
    records = [
        {"workload": workload.name, "impl": result.impl, "us": round(result.us, 2)}
        for workload, results in rows
        for result in results
        if result.us is not None
    ]
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(records, indent=1) + "\n")
    draft.replace(path)
