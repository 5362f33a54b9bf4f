"""How the tensor-core kernels lay a stretch of quantised rows out in shared memory."""

import math
from typing import NamedTuple

from ....arithmetic import ceil_div
from ....quantized.encoding import CHUNK, Encoding


class _Plane(NamedTuple):
    """It has `entry_bytes` for each `span` values. A staged row has `words` of it, from word `at`."""

    span: int
    entry_bytes: int
    at: int
    words: int


class StagedRows:
    """`block_k` values of each row. The pitch, `row_words`, puts the rows of a warp's load in different banks.

    A `run` is the values of K that are summed before they are scaled. Their codes are held in registers.
    """

    def __init__(self, encoding: Encoding, block_k: int, max_run: int) -> None:
        self.run = math.gcd(encoding.group, max_run)
        self.planes: dict[str, _Plane] = {}
        at = block_k // CHUNK * encoding.low_bits
        for name, span, entry_bytes in (
            ("high", CHUNK, 4 * encoding.high_bits),
            ("scales", encoding.scale_span, encoding.scale_bytes),
            ("factors", encoding.group, encoding.factor_bytes),
            ("zeros", encoding.group, int(encoding.has_zeros)),
        ):
            self.planes[name] = _Plane(span, entry_bytes, at, _staged_words(span, entry_bytes, block_k))
            at += self.planes[name].words
        self.row_words = at + (4 - at) % 8


def _staged_words(span: int, entry_bytes: int, block_k: int) -> int:
    if span % block_k == 0 or block_k % span == 0:
        return ceil_div(ceil_div(block_k, span or block_k) * entry_bytes, 4)
    # The stage may begin within a span, and that span's entry within a word.
    return entry_bytes and ceil_div((block_k // span + 2) * entry_bytes + 3, 4)
