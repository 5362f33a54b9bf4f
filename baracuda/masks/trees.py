"""Trees of draft tokens, each given as its nodes' parents: the index of an earlier node, or -1 for a root."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InvalidInput
from . import checks
from .bits import Ints

_MAX_NODES = 1 << 24


def chain_tree(length: int) -> NDArray[np.int32]:
    """One draft of `length` tokens."""
    return np.arange(-1, checks.whole("masks.chain_tree", "length", length) - 1, dtype=np.int32)


def wide_tree(width: int) -> NDArray[np.int32]:
    """A root with `width` children."""
    return np.array([-1] + [0] * checks.whole("masks.wide_tree", "width", width), np.int32)


def binary_tree(levels: int) -> NDArray[np.int32]:
    """A complete binary tree of 2**levels - 1 nodes, a level at a time."""
    if checks.whole("masks.binary_tree", "levels", levels) > 24:
        raise InvalidInput(f"masks.binary_tree: expected at most 24 levels, got {levels}")
    return np.arange(-1, (1 << int(levels)) - 2, dtype=np.int32) // 2


def medusa_tree(choices: Sequence[int] | Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """A root and the candidates of Medusa's heads, ordered by depth and then by path.

    `choices` is the number of candidates that each head keeps, for their full product, or a list of paths such as
    [[0], [1], [0, 0]], in which a path names the rank of the candidate taken from each head.
    """
    op = "masks.medusa_tree"
    if not np.iterable(choices):
        raise InvalidInput(f"{op}: expected a list of widths or of paths, got {choices!r}")
    if all(np.ndim(choice) == 0 for choice in choices):
        widths = [checks.whole(op, "each head's number of candidates", choice, 1) for choice in choices]
        if np.prod(widths, dtype=float) > _MAX_NODES:
            raise InvalidInput(f"{op}: expected at most {_MAX_NODES} leaves, got the product of {widths}")
        paths = [path for depth in range(len(widths)) for path in product(*map(range, widths[: depth + 1]))]
    else:
        paths = [tuple(checks.integers(op, "each path", choice).tolist()) for choice in choices]
    index: dict[tuple[int, ...], int] = {(): 0}
    parents = [-1]
    for path in sorted(paths, key=lambda path: (len(path), path)):
        if path in index or path[:-1] not in index:
            raise InvalidInput(f"{op}: expected each path once, with its prefix among the choices, got {list(path)}")
        index[path] = len(parents)
        parents.append(index[path[:-1]])
    return np.array(parents, np.int32)


def tree_depths(parents: ArrayLike) -> NDArray[np.int32]:
    """Each node's depth, 0 for a root. Its position, for RoPE and `q_positions`, is the prompt's length plus this."""
    depths: list[int] = []
    for parent in checked_parents("masks.tree_depths", parents):
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return np.array(depths, np.int32)


def validate_tree(parents: ArrayLike) -> None:
    """Raise InvalidInput, naming the cycle or the bad parent, unless every parent is -1 or an earlier node."""
    checked_parents("masks.validate_tree", parents)


def checked_parents(op: str, given: ArrayLike) -> list[int]:
    parents: list[int] = checks.integers(op, "parents", given).tolist()
    for node, parent in enumerate(parents):
        if not -1 <= parent < len(parents):
            raise InvalidInput(
                f"{op}: expected parents from -1 to {len(parents) - 1}, got parent {parent} for node {node}"
            )
    for node, parent in enumerate(parents):
        if parent < node:
            continue
        path: dict[int, int] = {}
        ancestor = node
        while ancestor >= 0 and ancestor not in path:
            path[ancestor] = len(path)
            ancestor = parents[ancestor]
        if ancestor >= 0:
            cycle = " -> ".join(map(str, [*list(path)[path[ancestor] :], ancestor]))
            raise InvalidInput(f"{op}: expected parents to form a tree, got the cycle {cycle}")
        raise InvalidInput(f"{op}: expected parents before their children, got parent {parent} for node {node}")
    return parents


def subtree_spans(parents: list[int]) -> tuple[Ints, Ints]:
    """Depth-first numbers: a is b or an ancestor of b exactly when enter[a] <= enter[b] < leave[a]."""
    sizes = [1] * (len(parents) + 1)  # the extra entry, index -1, stands above the roots
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    enter, free = [], [0] * len(sizes)
    for node, parent in enumerate(parents):
        enter.append(free[parent])
        free[node] = free[parent] + 1
        free[parent] += sizes[node]
    start = np.array(enter, np.int64)
    return start, start + np.array(sizes[:-1], np.int64)
