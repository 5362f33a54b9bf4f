"""Appending to pages, a token and a head at a time, in float64."""

from typing import Any

import ml_dtypes
import numpy as np

__all__ = ["append_kv"]


def append_kv(
    k: Any,
    v: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Updates the NumPy arrays of pages, and for INT8 those of scales, in place."""
    for rows, pages, scale in (k, k_pages, k_scale), (v, v_pages, v_scale):
        if rows is None and pages is None:
            continue
        page_size = pages.shape[1 if layout == "NHD" else 2]
        for token, slot in zip(np.asarray(rows).astype(np.float64), slots, strict=True):
            page, offset = divmod(int(slot), page_size)
            if not 0 <= page < len(pages):
                continue
            for head, row in enumerate(token):
                at = (page, offset, head) if layout == "NHD" else (page, head, offset)
                if pages.dtype == np.int8:
                    pages[at], scale[at] = _int8(row)
                elif pages.dtype.itemsize == 1:
                    divisor = np.broadcast_to(np.float32(1 if scale is None else scale), len(token))[head]
                    largest = 448 if pages.dtype == ml_dtypes.float8_e4m3fn else 57344
                    pages[at] = np.clip(row / divisor, -largest, largest).astype(np.float32)
                else:
                    pages[at] = row


def _int8(row: Any) -> tuple[Any, float]:
    if not np.isfinite(row).all():
        return 0, np.nan
    scale = float(ml_dtypes.bfloat16(max(np.abs(row).max(), 1e-8) / 127))
    return np.clip(np.rint(row / scale), -127, 127), scale
