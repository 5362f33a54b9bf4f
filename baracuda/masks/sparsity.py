"""What a mask saves: sparsity in closed form, and memory."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import InvalidInput
from ..layouts import switch
from . import checks
from .block_mask import BlockMask


def causal_sparsity(n: int) -> float:
    """`causal(n).sparsity`, without building the mask."""
    n = checks.whole("masks.causal_sparsity", "n", n)
    return (n - 1) / (2 * n) if n else 0.0


def sliding_sparsity(n: int, window: int, causal: bool = True) -> float:
    """`sliding(n, window, causal).sparsity`, without building the mask."""
    n = checks.whole("masks.sliding_sparsity", "n", n)
    reach = min(checks.whole("masks.sliding_sparsity", "window", window), n - 1)
    sides = 1 if switch("masks.sliding_sparsity", "causal", causal) else 2
    below_diagonal = reach * n - reach * (reach + 1) // 2
    return 1 - (n + below_diagonal * sides) / (n * n) if n else 0.0


@dataclass(frozen=True)
class MemoryEstimate:
    """A mask and its f32 scores, dense against block-sparse, in bytes."""

    dense_mask_bytes: int  # one byte an element
    sparse_mask_bytes: int
    dense_score_bytes: int
    sparse_score_bytes: int  # the stored blocks only

    @property
    def savings(self) -> float:
        """The share of the dense total that the sparse form avoids; negative where it is the larger."""
        dense = self.dense_mask_bytes + self.dense_score_bytes
        return 1 - (self.sparse_mask_bytes + self.sparse_score_bytes) / dense if dense else 0.0


def estimate_memory(mask: BlockMask, *, num_heads: int = 1) -> MemoryEstimate:
    """Compare a mask with its dense form. The score sizes measure work: baracuda's kernels never store scores."""
    if not isinstance(mask, BlockMask):
        raise InvalidInput(f"masks.estimate_memory: expected a BlockMask, got {mask!r:.60}")
    score_bytes = 4 * checks.whole("masks.estimate_memory", "num_heads", num_heads, 1)
    elements = mask.shape[0] * mask.shape[1]
    stored = min(elements, len(mask.col_idx) * mask.block_size[0] * mask.block_size[1])
    return MemoryEstimate(elements, mask.nbytes, elements * score_bytes, stored * score_bytes)
