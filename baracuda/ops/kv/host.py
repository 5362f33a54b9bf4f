"""The cpu device's append and moves."""

from typing import Any

import numpy as np

from ... import dtypes
from ...dtypes import HostArray
from ...layouts import Int32s

_FP8_MAX = {dtypes.E4M3: 448, dtypes.E5M2: 57344}
_TILE_BYTES = 16 << 20


def append(rows: HostArray, pages: HostArray, slots: HostArray, scale: Any) -> None:
    """`pages` are NHD. `scale` receives INT8's scales, or holds FP8's divisors."""
    valid = (slots >= 0) & (slots < pages.shape[0] * pages.shape[1])
    if not valid.all():
        slots, rows = slots[valid], rows[valid]
    at = np.divmod(slots, pages.shape[1])
    if rows.dtype == pages.dtype and pages.dtype in dtypes.FLOATS:
        pages[at] = rows
        return
    values = rows.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        if pages.dtype == dtypes.I8:
            amax = np.abs(values).max(axis=-1)
            steps = np.where(np.isfinite(amax), np.maximum(amax, 1e-8) / 127, np.nan).astype(dtypes.BF16)
            scale[at] = steps
            values = np.nan_to_num(np.rint(values / steps.astype(np.float32)[..., None])).clip(-127, 127)
        elif pages.dtype in dtypes.QUANTIZED:
            limit = _FP8_MAX[pages.dtype]
            values = (values / np.asarray(scale, np.float32)[..., None]).clip(-limit, limit)
        pages[at] = values.astype(pages.dtype)


def move_rows(source: HostArray, dest: HostArray, sources: Int32s, targets: Int32s) -> None:
    tile = max(_TILE_BYTES // source[:, 0].nbytes, 1)
    for first in range(0, len(sources), tile):
        read, write = sources[first : first + tile], targets[first : first + tile]
        dest[:, write] = source[:, read]
