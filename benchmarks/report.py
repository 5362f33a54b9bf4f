"""Judges results against their bars, and prints them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.table import Table

from .results import Result
from .workload import OURS, Limit, Ratio, Workload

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


def label(result: Result) -> str:
    return result.impl + " (recorded)" * result.recorded


def fastest(results: Iterable[Result]) -> Result | None:
    """Of those that have a time and are not baracuda's."""
    timed = [result for result in results if result.us and result.impl != OURS]
    return min(timed, key=lambda result: result.us or 0, default=None)


def baseline(workload: Workload, results: Sequence[Result]) -> Result | None:
    bar = workload.bar
    if not isinstance(bar, Ratio):
        return None
    if bar.against:
        return fastest(result for result in results if result.impl == bar.against)
    return fastest(result for result in results if result.impl not in bar.aside)


def judge(workload: Workload, results: Sequence[Result]) -> Verdict:
    own = next((result for result in results if result.impl == OURS), None)
    if own is None or own.us is None:
        return Verdict(status="FAILED")
    ours, bar = (f"{own.us:.1f}", own.rate), workload.bar
    if bar is None:
        return Verdict(*ours)
    if isinstance(bar, Limit):
        return Verdict(*ours, must=f"{bar.us:.0f} us", status="met" if own.us <= bar.us else "MISSED")
    other = baseline(workload, results)
    if other is None or other.us is None:
        return Verdict(*ours, must=f"{bar.must:.3g}", status="no baseline")
    judged = (bar.set_at or other.us) / own.us
    status = "MISSED" if judged < bar.must else "goal met" if bar.goal and judged >= bar.goal else "met"
    must, goal = (
        f"{bar.must:.3g}" + (f" on {bar.set_at:g} us" if bar.set_at else ""),
        f"{bar.goal:.3g}" if bar.goal else "",
    )
    return Verdict(*ours, label(other), f"{other.us:.1f}", f"{other.us / own.us:.3f}", must, goal, status)


def lines(workload: Workload, results: Sequence[Result]) -> list[str]:
    """One line for each implementation, to print while the run goes on."""
    verdict, printed = judge(workload, results), []
    for result in results:
        if result.recorded:
            continue
        if result.us is None:
            text = f"{'FAILED' if result.impl == OURS else 'unavailable'}: {result.error}"
        else:
            text = f"{result.us:10.1f} us  {result.rate}"
            if result.impl == OURS and verdict.status:
                text += f"  {verdict.ratio + 'x, ' if verdict.ratio else ''}must {verdict.must}: {verdict.status}"
        printed.append(f"{workload.name:28} {result.impl:22} {text}".rstrip())
    return printed


def table(rows: Sequence[Row]) -> Table:
    cells = [(workload.name, *vars(judge(workload, results)).values()) for workload, results in rows]
    recorded = any("(recorded)" in cell for line in cells for cell in line)
    caption = "recorded: from an earlier run on the same kind of card" if recorded else None
    result = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for title in ("workload", "us", "rate", "baseline", "its us", "ratio", "must", "goal", ""):
        result.add_column(title, justify="left" if title in ("workload", "baseline", "") else "right")
    for line in cells:
        result.add_row(*line)
    return result
