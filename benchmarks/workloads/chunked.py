"""What it costs to keep each wgpu submit short enough for a desktop GPU's watchdog."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import baracuda as bc

from ..attention_problem import Inputs, Problem, batch
from ..data import to_numpy
from ..timing import wall_us
from ..workload import Case, Limit, Ratio, Workload

_MAX_MS = 100
_NEVER_SPLIT_MS = 1e9
_LONG = batch(1, 65_536, 65_536, device="wgpu", heads=8, kv_heads=2, page_size=None)


def total_case(problem: Problem, max_ms: float) -> Case:
    inputs = Inputs(problem)

    def total_us(max_ms: float) -> float:
        return wall_us(_checked(inputs, max_ms))

    return Case(
        partial(total_us, max_ms), controls={"unsplit": partial(total_us, _NEVER_SPLIT_MS)}, flops=problem.flops
    )


def longest_submit_case(problem: Problem, max_ms: float) -> Case:
    """Progress is reported when a submit has ended, so the longest gap between reports bounds them all."""

    def longest_us() -> float:
        run = _checked(Inputs(problem), max_ms)
        moments = [time.perf_counter()]
        run(lambda done, total: moments.append(time.perf_counter()))
        return float(np.diff([*moments, time.perf_counter()]).max()) * 1e6

    return Case(longest_us)


def _checked(inputs: Inputs, max_ms: float) -> Callable[..., None]:
    """A call that waits for its result. It has run once, which compiles and calibrates."""
    arrays, out = (inputs.q.array, inputs.k.array, inputs.v.array), inputs.device.empty(inputs.q.shape, inputs.q.dtype)

    def run(on_progress: Callable[[int, int], None] | None = None) -> None:
        bc.chunked_attention(*arrays, max_ms=max_ms, on_progress=on_progress, causal=True, out=out)
        inputs.device.synchronize()

    run()
    inputs.check(to_numpy(out))
    return run


WORKLOADS = [
    Workload("wgpu-chunked-64k", partial(total_case, _LONG, _MAX_MS), Ratio(1 / 1.15, against="unsplit"), "extra"),
    Workload("wgpu-chunked-64k-submit", partial(longest_submit_case, _LONG, _MAX_MS), Limit(2e3 * _MAX_MS), "extra"),
]
