"""Block-sparse attention masks: the `BlockMask` type, builders for common patterns, and speculation trees."""

from .block_mask import BlockMask
from .builders import causal, dense, global_local, sliding, tree
from .sparsity import MemoryEstimate, causal_sparsity, estimate_memory, sliding_sparsity
from .trees import binary_tree, chain_tree, medusa_tree, tree_depths, validate_tree, wide_tree

__all__ = [
    "BlockMask",
    "MemoryEstimate",
    "binary_tree",
    "causal",
    "causal_sparsity",
    "chain_tree",
    "dense",
    "estimate_memory",
    "global_local",
    "medusa_tree",
    "sliding",
    "sliding_sparsity",
    "tree",
    "tree_depths",
    "validate_tree",
    "wide_tree",
]
