"""The arrays of one sort, and its limits."""

from dataclasses import dataclass, replace

from ... import dtypes
from ...backends import Array

KEY_TYPES = (*dtypes.FLOATS, dtypes.F64, *dtypes.INTEGERS)
# Positions are int32 in the kernels, and must not overflow when rounded up to a pair of runs.
MAX_WIDTH = 1 << 29
# Some software adapters stop an invocation after 65,535 loop iterations; a softmax this wide takes half of them.
MAX_SOFTMAX_WIDTH = 1 << 22


@dataclass(frozen=True)
class Ranking:
    """The first `keep` places of each row's order. x is [rows, width]; the results are [rows, keep] and packed.

    `weights` is the softmax of the kept values: among themselves if `renormalize`, else over the whole row.
    """

    x: Array
    indices: Array
    descending: bool
    values: Array | None = None
    weights: Array | None = None
    renormalize: bool = True

    @property
    def keep(self) -> int:
        return self.indices.shape[1]

    def __getitem__(self, rows: slice) -> "Ranking":
        values, weights = (None if a is None else a[rows] for a in (self.values, self.weights))
        return replace(self, x=self.x[rows], indices=self.indices[rows], values=values, weights=weights)
