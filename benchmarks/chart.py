"""Draws docs/speed.svg and rewrites the tables in docs/performance.md from saved results."""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from . import results
from .peers.llama_cpp import WITH_MATRIX_UNITS
from .report import Row, baseline, fastest, label
from .results import Result
from .workload import OURS, Ratio
from .workloads import WORKLOADS, families

# A table lies between `<!-- results: NAME -->` and `<!-- end -->`. NAME is a group of workloads, or `losses`.
_TABLE = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The rows of these groups are compared with baracuda itself or with a bound, and not with another library.
_NO_RIVALS = ("extra", "distributions")
# Nor are these libraries.
_CONTROLS = ("bf16", families.FLOOR)
# Its many small losses would bury the others, so the table of losses has only its worst.
_SWEPT = "linear"

_ROOT = Path(__file__).parents[1]
# The background is transparent, so each colour has a contrast of at least 4 with both white and near-black.
_INK, _FASTER, _SLOWER = "#737b85", "#2a7fd4", "#c9601a"


class Bar(NamedTuple):
    """A line of the chart: a workload against its baseline, or against the named peer."""

    title: str
    workload: str
    peer: str | None = None


_BARS = (
    Bar("Decode attention", "decode-64x4k"),
    Bar("Prefill attention", "prefill-4x4k"),
    Bar("Prefill and decode in one batch", "mixed-2k+128x4k"),
    Bar("Decode over a shared prefix", "cascade-128x(16k+256)"),
    Bar("Prefill over FP8 keys", "fp8kv-prefill-4x4k"),
    Bar("Top-k and top-p sampling", "sample-k50-p0.9-b64"),
    Bar("Expert products", "moe-4096tok"),
    Bar("WebGPU decode attention", "wgpu-decode-16x4k"),
    Bar("WebGPU prefill attention", "wgpu-prefill-1x4k", WITH_MATRIX_UNITS),
    Bar("8B model: decode step", "step-8b-b1"),
    Bar("8B model: first token", "first-512-8b"),
    Bar("8B model: 256 requests", "offline-8b"),
    Bar("The same in vLLM, with our backend", "vllm-offline"),
    Bar("4-bit 8B model: decode step", "int4-step-8b-b1"),
    Bar("The same from GGUF, on WebGPU", "wgpu-step-8b-q4k"),
)


def measured_rows(saved: Mapping[str, list[Result]]) -> list[Row]:
    """The rows that have a time of baracuda's, in the benchmark's order."""
    return [(row, saved[row.name]) for row in WORKLOADS if any(r.impl == OURS for r in saved.get(row.name, []))]


def group_table(rows: Sequence[Row]) -> str:
    lines = []
    for workload, times in rows:
        bar, ours = workload.bar, _our_us(times)
        shown = baseline(workload, times)
        if isinstance(bar, Ratio) and not bar.against:
            aside = fastest(result for result in times if result.impl in bar.aside)
        else:
            aside = fastest(result for result in times if result != shown)
        note = f"{label(aside)}: {_us(aside.us)}" if aside else ""
        lines.append([f"`{workload.name}`", _us(ours), *_comparison(ours, shown), note])
    return _markdown(["workload", "us", "baseline", "its us", "ratio", "also, us"], lines)


def loss_table(rows: Sequence[Row]) -> str:
    """Every row in which any other library is ahead, whether or not it counts as the baseline. The worst come first."""
    losses: list[tuple[float, list[str]]] = []
    swept: list[tuple[float, list[str]]] = []
    for workload, times in rows:
        ours, rival = _our_us(times), fastest(result for result in times if result.impl not in _CONTROLS)
        if workload.group not in _NO_RIVALS and rival and rival.us and round(rival.us / ours, 2) < 1:
            line = [f"`{workload.name}`", _us(ours), *_comparison(ours, rival)]
            (swept if workload.group == _SWEPT else losses).append((rival.us / ours, line))
    losses += sorted(swept)[:1]
    return _markdown(["workload", "us", "faster", "its us", "ratio"], [line for _, line in sorted(losses)])


def with_tables(page: str, rows: Sequence[Row]) -> str:
    def table(name: str) -> str:
        return loss_table(rows) if name == "losses" else group_table([row for row in rows if row[0].group == name])

    page, count = _TABLE.subn(lambda match: match[1] + table(match[2]) + match[3], page)
    if not count:
        raise ValueError("expected the page to have lines such as <!-- results: standard --> and <!-- end -->")
    return page


def _our_us(times: Sequence[Result]) -> float:
    return next(result.us for result in times if result.impl == OURS and result.us)


def _us(us: float | None) -> str:
    assert us is not None
    return f"{us:,.{int(us < 100)}f}"


def _comparison(ours: float, other: Result | None) -> list[str]:
    """The other's name, its time, and the ratio, which is bold for a loss."""
    if other is None or other.us is None:
        return ["", "", ""]
    ratio = round(other.us / ours, 2)
    return [label(other), _us(other.us), f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}"]


def _markdown(titles: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Without the columns that no line fills."""
    columns = [
        (title, "--:" if title in ("us", "its us", "ratio") else "---", *cells)
        for title, *cells in zip(titles, *lines, strict=True)
        if any(cells)
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in zip(*columns, strict=True))


def draw(rows: Sequence[Row], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so that half the speed is as long as twice the speed."""
    by_name, bars = {workload.name: (workload, times) for workload, times in rows}, []
    for bar in _BARS:
        if row := by_name.get(bar.workload):
            other = fastest(result for result in row[1] if result.impl == bar.peer) if bar.peer else baseline(*row)
            if other and other.us:
                bars.append((bar.title, round(other.us / _our_us(row[1]), 2), label(other)))
    if not bars:
        raise ValueError("expected results for at least one of the chart's workloads and its baseline")
    titles, ratios, peers = zip(*bars, strict=True)
    lengths = [math.log2(max(ratio, 0.01)) for ratio in ratios]
    colours = [_FASTER if length >= 0 else _SLOWER for length in lengths]
    reach = max(1, *map(abs, lengths)) + 0.3
    ticks = range(-int(reach), int(reach) + 1)

    figure = Figure(figsize=(9, 0.8 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.barh(titles, lengths, 0.65, color=colours)
    for line, (ratio, length, colour) in enumerate(zip(ratios, lengths, colours, strict=True)):
        axes.text(max(length, 0) + 0.05, line, f"{ratio:.2f}x", color=colour, va="center", weight="bold", size=10)
    axes.axvline(0, color=_INK, linewidth=1)
    axes.set(xlim=(-reach, reach + 0.2), ylim=(len(bars) - 0.5, -0.5))
    axes.set_xticks(ticks, [f"{2.0**tick:g}x" for tick in ticks])
    axes.set_xlabel("baracuda's speed over that of the fastest peer, named on the right", color=_INK)
    names = axes.secondary_yaxis("right")
    names.set_yticks(range(len(bars)), peers)
    for part in (axes, names):
        part.tick_params(colors=_INK, length=0, labelsize=10)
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
        default=results.PUBLISHED,
        help="what `python -m benchmarks --json` wrote (default: benchmarks/results/h100.json)",
    )
    parser.add_argument(
        "--merge", nargs="+", type=Path, default=[], metavar="RUN", help="first add these runs, in order, to that file"
    )
    parser.add_argument("--docs", type=Path, default=_ROOT / "docs", help="the folder that holds performance.md")
    args = parser.parse_args(argv)
    page = args.docs / "performance.md"
    try:
        saved = results.load(args.results)
        for run in args.merge:
            saved = results.merged(saved, results.load(run))
        rows = measured_rows(saved)
        text = with_tables(page.read_text(encoding="utf-8"), rows)
        draw(rows, args.docs / "speed.svg")
        page.write_text(text, encoding="utf-8")
        if args.merge:
            results.save(saved, args.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
