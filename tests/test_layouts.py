import numpy as np
import pytest

from baracuda.errors import InvalidInput
from baracuda.layouts import PageTable

HUGE = 2**40


class GpuArray:
    def __init__(self, *shape, dtype="int32"):
        self.shape, self.dtype = shape, dtype

    def __dlpack_device__(self):
        return (2, 0)


@pytest.mark.parametrize(
    "table",
    [
        lambda: PageTable([[7, 2, HUGE], [-1], (5,)], [6, 0, 4], 4),
        lambda: PageTable([np.array([7, 2]), [], np.array([5, -1])], (6, 0, 4), np.int64(4)),
        lambda: PageTable(np.array([[7, 2], [HUGE, -1], [5, -1]]), np.array([6, 0, 4]), 4),
        lambda: PageTable.from_block_table([[7, 2], [HUGE, -1], [5, -1]], [6, 0, 4], 4),
        lambda: PageTable.from_csr([0, 2, 2, 3], [7, 2, 5, HUGE], [2, 0, 4], 4),
        lambda: PageTable.from_csr([1, 3, 4, 6], [-1, 7, 2, -1, 5, -1], [2, 0, 0], 4),
    ],
)
def test_every_form_gives_the_same_table_without_surplus_pages(table):
    table = table()
    assert (len(table), table.page_size, table.max_page, table.on_device) == (3, 4, 7, False)
    assert table.lengths.tolist() == [6, 0, 4]
    assert table.indptr.tolist() == [0, 2, 2, 3]
    assert table.indices.tolist() == [7, 2, 5]
    assert table.lengths.dtype == table.indptr.dtype == table.indices.dtype == np.int32


def test_empty_tables():
    for table in PageTable([], [], 4), PageTable.from_csr([0], [], [], 4), PageTable([[]], [0], 4):
        assert (table.max_page, table.indices.size, table.indptr[-1]) == (-1, 0, 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PageTable([[0]], [5], 4), "2 pages of 4 for the 5 tokens of sequence 0, got 1"),
        (lambda: PageTable([[0]], [1, 1], 4), "each of 1 sequences, got 2"),
        (lambda: PageTable([[-1]], [1], 4), "page ids .* got -1"),
        (lambda: PageTable([[HUGE]], [1], 4), f"page ids .* got {HUGE}"),
        (lambda: PageTable([[0.5]], [1], 4), "integers, got float64"),
        (lambda: PageTable([[0]], [-1], 4), "lengths .* got -1"),
        (lambda: PageTable([[0]], [1], 0), "page_size"),
        (lambda: PageTable([0, 1], [1, 1], 4), "for each sequence"),
        (lambda: PageTable.from_csr([0, 2, 1], [0, 1], [1, 1], 4), "non-decreasing"),
        (lambda: PageTable.from_csr([0, 3], [0, 1], [1], 4), "into 2 indices"),
        (lambda: PageTable.from_csr([0, 1], [0], [5], 4), "last_page_len from 0 to 4"),
        (lambda: PageTable.from_csr(GpuArray(3), [0], [1], 4), "indptr"),
        (lambda: PageTable.from_block_table([[0], [1, 2]], [1, 1], 4), "rectangular"),
        (lambda: PageTable.from_block_table(GpuArray(2, 3), GpuArray(3), 4), "each of 2"),
        (lambda: PageTable.from_block_table(GpuArray(1, 3, dtype="float32"), [1], 4), "integers"),
    ],
)
def test_bad_tables_are_refused(build, message):
    with pytest.raises(InvalidInput, match=message):
        build()


def test_a_table_is_immutable_and_owns_its_arrays():
    indices = np.array([3], np.int32)
    table = PageTable.from_csr([0, 1], indices, [1], 4)
    indices[0] = 9
    assert table.indices[0] == 3
    with pytest.raises(ValueError, match="read-only"):
        table.indices[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        table.page_size = 8


def test_device_arrays_are_kept_as_given():
    block_table, lengths = GpuArray(2, 3), GpuArray(2)
    table = PageTable.from_block_table(block_table, lengths, 16)
    assert table.on_device
    assert table.block_table is block_table
    assert table.device_lengths is lengths
