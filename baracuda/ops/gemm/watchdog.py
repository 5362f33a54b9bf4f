"""On wgpu, a product counts toward the time that one submit may take, and a long one is cut into runs of work tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...arithmetic import ceil_div
from ...backends import Device
from ...dtypes import I32
from ...kernel import Kernel
from ..attention.watchdog import calibration
from ..attention.watchdog.cutting import DEFAULT_MAX_MS, FILL, check_count
from ..call import Call
from .kernels.base import Tiling

_PASS_MS = FILL * DEFAULT_MAX_MS
# A product that takes less of a submit than this, even on a slow adapter, is never measured.
_UNMEASURED_SHARE = 1 / 32
# Reading a weight takes about as long as its products with this many tokens.
_READ_TOKENS = 4
# A probe's K is cut to keep a block within these multiply-adds, and it gives a multiprocessor at most this many blocks.
_PROBE_PRODUCTS = 1 << 23
_PROBE_WAVES = 256

# The time of a block for each unit of K on a full device, by device, kernel and magnitude of K.
_paces: dict[tuple[Device, Kernel, int], float] = {}


def launch_in_passes(call: Call, kernel: Kernel, tiling: Tiling, blocks: int, values: dict[str, Any]) -> None:
    """K is not cut, so the result does not depend on the passes. Each has a block for every multiprocessor."""
    share = _block_ms(call.device, kernel, tiling, blocks, values) / _PASS_MS
    passes = ceil_div(blocks, max(int(1 / share), call.limits.multiprocessors))
    check_count(call.op, passes)
    step = ceil_div(blocks, passes)
    for first in range(0, blocks, step):
        count = min(step, blocks - first)
        call.launch(kernel, count, **values, first_block=first, end_block=first + count)
        call.launches[-1] = call.device.weighed(call.launches[-1], count * share)


def _block_ms(device: Device, kernel: Kernel, tiling: Tiling, blocks: int, values: dict[str, Any]) -> float:
    k: int = max(values["k"], 1)
    rate = calibration._SLOWEST_SOFTWARE_RATE if device.limits.software else calibration._SLOWEST_RATE
    slowest = 2 * max(tiling.tokens, _READ_TOKENS) * tiling.columns * k / rate
    if blocks * slowest <= _UNMEASURED_SHARE * _PASS_MS:
        return slowest
    key = (device, kernel, k.bit_length())
    if key not in _paces:
        _paces[key] = _measure_pace(device, kernel, tiling, values)
    return k * _paces[key]


def _measure_pace(device: Device, kernel: Kernel, tiling: Tiling, values: dict[str, Any]) -> float:
    """Runs the kernel on the call's own weights, with one row of x for all tokens and one spare row for all results."""
    k = min(values["k"], _PROBE_PRODUCTS // (tiling.tokens * tiling.columns))

    def probe(waves: int) -> tuple[Callable[[], None], int]:
        blocks = waves * device.limits.multiprocessors
        rows = tiling.tokens * ceil_div(blocks, ceil_div(values["n"], tiling.columns))
        out = device.empty(values["n"], values["out"].dtype)
        own = {"out": out, "rows": rows, "k": k, "x_stride": 0, "out_stride": 0, "residual_stride": 0}
        if values["residual"] is not None and values["residual"].key == values["out"].key:
            own["residual"] = out
        if values["row_scales"] is not None:
            own["row_scales"] = device.zeros(rows, values["row_scales"].dtype)
        if values["expert_ids"] is not None:
            own |= {"experts": 1, "first_expert": 0, "end_expert": 1, "expert_ids": device.zeros(rows, I32)}
            own |= {
                "pairs": device.upload(np.arange(rows, dtype=I32)),
                "offsets": device.upload(np.array([0, rows], I32)),
            }
        call = Call("calibration", device, None)
        call.launch(kernel, blocks, **values | own, first_block=0, end_block=blocks)

        def run() -> None:
            device.submit(call.launches, None, call.keep)
            device.synchronize()

        return run, blocks * max(k, 1)

    return calibration._unit_ms(device, probe, _PROBE_WAVES)
