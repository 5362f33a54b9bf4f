"""Draws docs/speed.svg and rewrites the tables in docs/performance.md from saved results."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Row, Verdict, judge
from .runner import Result
from .workloads import WORKLOADS

# The table for a group of workloads lies between `<!-- results: GROUP -->` and `<!-- end -->`.
_TABLE = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

_ROOT = Path(__file__).parents[1]
# The background is transparent, so each colour has a contrast of at least 4 with both white and near-black.
_INK, _FASTER, _SLOWER = "#737b85", "#2a7fd4", "#c9601a"


def read_rows(path: Path) -> list[Row]:
    """The rows for which the file has a time of baracuda's, in the benchmark's order."""
    results: dict[str, list[Result]] = {}
    for record in json.loads(path.read_text(encoding="utf-8")):
        results.setdefault(record["workload"], []).append(Result(record["impl"], float(record["us"])))
    return [(row, results[row.name]) for row in WORKLOADS if judge(row, results.get(row.name, [])).us]


def table(rows: Sequence[Row]) -> str:
    """Markdown, without the columns that no row fills."""
    lines = [["workload", "us", "baseline", "its us", "ratio", "cuDNN, us"]]
    for workload, results in rows:
        verdict = judge(workload, results)
        ratio = verdict.ratio and f"{float(verdict.ratio):.2f}"
        cudnn = "".join(f"{result.us:.1f}" for result in results if result.impl == "torch cudnn")
        lines.append([f"`{workload.name}`", verdict.us, verdict.baseline, verdict.baseline_us, ratio, cudnn])
    columns = [
        (title, "---" if title in ("workload", "baseline") else "--:", *cells)
        for title, *cells in zip(*lines, strict=True)
        if any(cells)
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in zip(*columns, strict=True))


def with_tables(page: str, rows: Sequence[Row]) -> str:
    page, count = _TABLE.subn(lambda m: m[1] + table([row for row in rows if row[0].group == m[2]]) + m[3], page)
    if not count:
        raise ValueError("expected the page to have lines such as <!-- results: standard --> and <!-- end -->")
    return page


def draw(verdicts: dict[str, Verdict], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so that half the speed is as long as twice the speed."""
    rated = {name: verdict for name, verdict in verdicts.items() if verdict.ratio}
    if not rated:
        raise ValueError("expected results for at least one standard workload that has a baseline")
    ratios = [float(verdict.ratio) for verdict in rated.values()]
    lengths = [math.log2(ratio) for ratio in ratios]
    ticks = range(math.floor(min(0, *lengths)), math.ceil(max(0, *lengths) + 0.4) + 1)

    figure = Figure(figsize=(8.5, 0.7 + 0.24 * len(rated)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(rated), lengths, 0.65, color=[_FASTER if length >= 0 else _SLOWER for length in lengths])
    for row, (ratio, length) in enumerate(zip(ratios, lengths, strict=True)):
        axes.text(max(length, 0) + 0.04, row, f"{ratio:.2f}x", color=_INK, va="center", weight="bold", size=9)
    axes.axvline(0, color=_INK, linewidth=1)
    axes.set(xlim=(min(0, *lengths) - 0.1, ticks[-1]), ylim=(len(rated) - 0.5, -0.5))
    shown = [tick for tick in ticks if tick >= axes.get_xlim()[0]]
    axes.set_xticks(shown, [f"{2.0**tick:g}x" for tick in shown])
    axes.set_xlabel("baracuda's speed over that of the baseline on the right", color=_INK)
    baselines = axes.secondary_yaxis("right")
    baselines.set_yticks(range(len(rated)), [verdict.baseline for verdict in rated.values()])
    for part in (axes, baselines):
        part.tick_params(colors=_INK, length=0, labelsize=9)
        part.spines[:].set_visible(False)
    # A fixed salt and no date make equal results give equal bytes.
    with matplotlib.rc_context({"svg.hashsalt": "baracuda"}):
        figure.savefig(path, transparent=True, metadata={"Date": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument(
        "results",
        nargs="?",
        type=Path,
        default=_ROOT / "benchmarks" / "results" / "h100.json",
        help="what `python -m benchmarks --json` wrote (default: benchmarks/results/h100.json)",
    )
    parser.add_argument("--docs", type=Path, default=_ROOT / "docs", help="the folder that holds performance.md")
    args = parser.parse_args(argv)
    page = args.docs / "performance.md"
    try:
        rows = read_rows(args.results)
        text = with_tables(page.read_text(encoding="utf-8"), rows)
        draw(
            {row.name: judge(row, results) for row, results in rows if row.group == "standard"}, args.docs / "speed.svg"
        )
        page.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError):
        parser.error(f"expected {args.results} to be a list of records with workload, impl and us")


if __name__ == "__main__":
    main()
