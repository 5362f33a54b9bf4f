"""BlockMask, its builders and its re-tiling, against dense arrays written out by hand."""

import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baracuda import masks
from baracuda.arithmetic import ceil_div
from baracuda.errors import InvalidInput
from baracuda.masks import BlockMask
from baracuda.masks.tiling import dense_window, tile_mask

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
sides = st.sampled_from([1, 2, 3, 7, 16, 31, 32, 33, 64, 100, 128, 300])
block_sizes = st.tuples(sides, sides)


@st.composite
def arrays(draw):
    """Patches that are empty, full or speckled, so that every kind of block occurs."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, patch = (draw(st.integers(0, 150)), draw(st.integers(0, 300))), draw(block_sizes)
    share = rng.choice([0, 0, 0.02, 0.5, 1, 1], (shape[0] // patch[0] + 1, shape[1] // patch[1] + 1))
    return rng.random(shape) < share.repeat(patch[0], 0).repeat(patch[1], 1)[: shape[0], : shape[1]]


def assert_holds(mask, visible):
    """The mask equals `visible`, stores no empty block, and has bits for partial blocks only."""
    assert mask.shape == visible.shape
    np.testing.assert_array_equal(mask.to_dense(), visible)
    if not visible.size:
        assert (mask.sparsity, mask.block_sparsity, len(mask.col_idx)) == (0, 0, 0)
        return
    assert mask.sparsity == pytest.approx(1 - visible.mean())
    rows, cols = (np.arange(0, n, step) for n, step in zip(visible.shape, mask.block_size, strict=True))
    some, every = (f.reduceat(f.reduceat(visible, rows, 0), cols, 1) for f in (np.logical_or, np.logical_and))
    np.testing.assert_array_equal(mask.col_idx, np.nonzero(some)[1])
    np.testing.assert_array_equal(mask.row_ptr, [0, *np.cumsum(some.sum(1))])
    assert mask.block_sparsity == pytest.approx(1 - some.mean())
    assert f"partial={(some & ~every).sum()}," in repr(mask)


@seeded
@given(arrays(), block_sizes)
def test_from_dense_and_from_function(visible, block):
    assert_holds(BlockMask.from_dense(visible, block), visible)
    assert_holds(BlockMask.from_function(lambda q, k: visible[q, k], visible.shape, block), visible)


def test_from_function_takes_an_offset_a_constant_and_many_strips():
    last_rows = BlockMask.from_function(lambda q, k: k <= q, (2, 4), q_offset=2)
    assert last_rows.to_dense().tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert BlockMask.from_function(lambda q, k: True, (3, 5)).sparsity == 0
    assert_holds(BlockMask.from_function(lambda q, k: k <= q, (2100, 2100)), np.tri(2100, dtype=bool))


@seeded
@given(st.integers(0, 2**32), block_sizes, st.booleans())
def test_from_csr_sorts_and_unites_entries(seed, block, with_bits):
    rng, (r, c) = np.random.default_rng(seed), block
    shape = int(rng.integers(1, 4 * r + 1)), int(rng.integers(1, 4 * c + 1))
    counts = rng.integers(0, 5, ceil_div(shape[0], r))
    cols = rng.integers(0, ceil_div(shape[1], c), counts.sum())
    bits = rng.random((len(cols), r, c)) < (rng.choice([0, 0.5, 1], (len(cols), 1, 1)) if with_bits else 1)
    visible = np.zeros((4 * r, 4 * c), bool)
    for row, col, entry in zip(np.repeat(range(len(counts)), counts), cols, bits, strict=True):
        visible[row * r : row * r + r, col * c : col * c + c] |= entry
    mask = BlockMask.from_csr([0, *np.cumsum(counts)], cols.tolist(), shape, block, bits=bits if with_bits else None)
    assert_holds(mask, visible[: shape[0], : shape[1]])


@seeded
@given(st.integers(0, 280), st.integers(0, 300), st.integers(0, 300), st.booleans(), block_sizes)
def test_builders(n, window, first, causal, block):
    i, j = np.ogrid[:n, :n]
    allowed = (j <= i) | (not causal)
    assert_holds(masks.dense(n, block_size=block), np.ones((n, n), bool))
    assert_holds(masks.causal(n, block_size=block), j <= i)
    band = masks.sliding(n, window, causal, block_size=block)
    assert_holds(band, (abs(i - j) <= window) & allowed)
    mixed = masks.global_local(n, first, window, causal, block_size=block)
    assert_holds(mixed, ((i < first) | (j < first) | (abs(i - j) <= window)) & allowed)
    assert masks.sliding_sparsity(n, window, causal) == pytest.approx(band.sparsity)
    assert masks.causal_sparsity(n) == pytest.approx(masks.causal(n).sparsity)


@seeded
@given(st.integers(0, 270), st.integers(0, 40), st.integers(0, 2**32), block_sizes)
def test_tree(prompt, nodes, seed, block):
    rng = np.random.default_rng(seed)
    parents = [int(rng.integers(-1, node)) for node in range(nodes)]
    visible = np.tri(prompt + nodes, dtype=bool)
    visible[prompt:, prompt:] = False
    for node in range(nodes):
        ancestor = node
        while ancestor >= 0:
            visible[prompt + node, prompt + ancestor] = True
            ancestor = parents[ancestor]
    assert_holds(masks.tree(prompt, parents, block_size=block), visible)
    assert_holds(masks.tree(prompt, parents, nodes_only=True, block_size=block), visible[prompt:])
    np.testing.assert_array_equal(masks.tree_depths(parents), visible[prompt:, prompt:].sum(1) - 1)


def test_tree_shapes():
    assert masks.chain_tree(3).tolist() == [-1, 0, 1]
    assert masks.wide_tree(3).tolist() == [-1, 0, 0, 0]
    assert masks.binary_tree(3).tolist() == [-1, 0, 0, 1, 1, 2, 2]
    assert masks.medusa_tree([2, 2]).tolist() == [-1, 0, 0, 1, 1, 2, 2]
    assert masks.medusa_tree([[0], [0, 0], [1], [1, 0], [0, 0, 0]]).tolist() == [-1, 0, 0, 1, 2, 3]


@settings(seeded, max_examples=200)
@given(arrays(), block_sizes, st.integers(1, 128), st.sampled_from([16, 32, 64, 128]), st.data())
def test_tiles_and_windows_match_the_dense_array(visible, block, tile_rows, tile_cols, data):
    mask, (height, width) = BlockMask.from_dense(visible, block), visible.shape
    top, bottom = sorted(data.draw(st.tuples(*[st.integers(0, height)] * 2)))
    left, right = sorted(data.draw(st.tuples(*[st.integers(0, width)] * 2)))
    np.testing.assert_array_equal(dense_window(mask, top, bottom, left, right), visible[top:bottom, left:right])

    tiles = tile_mask(mask, top, bottom - top, tile_rows, tile_cols)
    assert [array.dtype for array in tiles] == [np.int32, np.int32, np.int32, np.uint32]
    assert tiles.bits.shape[1:] == (tile_rows + 1, ceil_div(tile_cols, 32))
    entry = 0
    for row, y in enumerate(range(top, bottom, tile_rows)):
        assert tiles.row_ptr[row] == entry
        for col, x in enumerate(range(0, width, tile_cols)):
            tile = visible[y : min(y + tile_rows, bottom), x : x + tile_cols]
            if not tile.any():
                continue
            assert tiles.cols[entry] == col
            assert (tiles.pattern[entry] == -1) == tile.all()
            if not tile.all():
                found = np.unpackbits(tiles.bits[tiles.pattern[entry]].view(np.uint8), axis=1, bitorder="little")
                expected = np.zeros_like(found)
                expected[: tile.shape[0], : tile.shape[1]] = tile
                expected[-1] = expected.any(0)
                assert (found == expected).all()
            entry += 1
    assert tiles.row_ptr[-1] == entry == len(tiles.cols)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: masks.sliding(n, 4096),
        lambda n: masks.global_local(n, 100, 1000),
        lambda n: masks.tree(n, masks.binary_tree(5)),
    ],
)
def test_long_masks_are_built_tiled_and_drawn_in_little_memory(build):
    tracemalloc.start()
    try:
        mask = build(128 * 1024)
        tile_mask(mask, mask.shape[0] - 4096, 4096, 32, 128)
        assert "BlockMask" in str(mask)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize("block", [(2**30, 2**30), (2**31 - 1, 4), (4, 2**31 - 1)])
def test_a_block_larger_than_the_mask_costs_only_the_mask(block):
    visible = np.tri(40, dtype=bool)
    for mask in (
        masks.causal(40, block_size=block),
        masks.tree(30, masks.chain_tree(10), block_size=block),
        BlockMask.from_dense(visible, block),
        BlockMask.from_function(lambda q, k: k <= q, 40, block),
    ):
        assert_holds(mask, visible)
        assert mask.block_size == block
        assert mask.nbytes < 2000
        assert mask.picture() == masks.causal(40).picture()
        np.testing.assert_equal(tile_mask(mask, 3, 37, 16, 32), tile_mask(masks.causal(40), 3, 37, 16, 32))


def test_a_mask_is_a_snapshot():
    cols = np.array([0, 1], np.int32)
    mask = BlockMask.from_csr([0, 1, 2], cols, (4, 4), 2)
    cols[0] = 1
    assert mask.col_idx.tolist() == [0, 1]
    with pytest.raises(ValueError, match="read-only"):
        mask.col_idx[0] = 1


def test_pictures():
    assert masks.causal(3).picture() == "██· ·\n████·\n██████"
    assert masks.causal(1000).picture(2) == "▒▒·\n██▒▒"
    assert masks.dense(0).picture() == ""
    drawing = ElementTree.fromstring(masks.causal(4)._repr_svg_())
    assert len(drawing.findall("{*}g/{*}rect")) == 10


def test_memory_estimate():
    mask = masks.sliding(4096, 128)
    estimate = masks.estimate_memory(mask, num_heads=2)
    assert (estimate.dense_mask_bytes, estimate.dense_score_bytes) == (4096**2, 4096**2 * 8)
    assert (estimate.sparse_mask_bytes, estimate.sparse_score_bytes) == (mask.nbytes, 63 * 128 * 128 * 8)
    assert 0.9 < estimate.savings < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BlockMask.from_dense(np.ones(4, bool)), r"\[queries, keys\], got \(4,\)"),
        (lambda: BlockMask.from_dense([[0.0, -np.inf]]), "additive"),
        (lambda: BlockMask.from_dense([[0, -10000]]), "additive"),
        (lambda: BlockMask.from_dense([[1], [1, 0]]), "rectangular"),
        (lambda: BlockMask.from_dense([[1]], block_size=0), "block_size"),
        (lambda: BlockMask.from_csr([0, 1], [0], (4, 4), 2), "row_ptr to have 3 entries"),
        (lambda: BlockMask.from_csr([0, 1, 3], [0, 1], (4, 4), 2), "row_ptr to run from 0"),
        (lambda: BlockMask.from_csr([0, 2, 1], [0], (4, 4), 2), "never to decrease"),
        (lambda: BlockMask.from_csr([0, 1, 2], [0, 2], (4, 4), 2), r"col_idx\[1\] = 2"),
        (lambda: BlockMask.from_csr([0, 1, 2], [-1, 0], (4, 4), 2), r"col_idx\[0\] = -1"),
        (lambda: BlockMask.from_csr([0, 1], [0.5], (2, 2), 2), "integers"),
        (lambda: BlockMask.from_csr([0, 1], [0], (2, 2), 2, bits=np.ones((1, 2, 3), bool)), r"\(1, 2, 2\)"),
        (lambda: BlockMask.from_function(lambda q, k: q > k and k > 0, (4, 4)), "in place of and"),
        (lambda: BlockMask.from_function(lambda q, k: q - k, (4, 4)), "booleans"),
        (lambda: BlockMask.from_function(lambda q, k: q > k, (4, 4, 4)), "shape"),
        (lambda: masks.causal(-1), "masks.causal: expected n"),
        (lambda: masks.sliding(8, 2.5), "window"),
        (lambda: masks.global_local(8, -1, 2), "global_tokens"),
        (lambda: masks.tree(4, [-1, 2, 3, 1]), "cycle 1 -> 2 -> 3 -> 1"),
        (lambda: masks.validate_tree([0]), "cycle 0 -> 0"),
        (lambda: masks.validate_tree([1, -1]), "before their children, got parent 1 for node 0"),
        (lambda: masks.tree_depths([-1, 7]), "parent 7 for node 1"),
        (lambda: masks.tree(0, [-2]), "parent -2 for node 0"),
        (lambda: masks.medusa_tree([[0], [1, 0]]), r"prefix.*\[1, 0\]"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(InvalidInput, match=message):
        call()
