"""The checker passes a right answer, and catches each kind of fault when it is planted in one."""

import numpy as np
import pytest

import baracuda as bc
from baracuda import conformance
from baracuda.conformance import Case, Comparison, attention_paths
from baracuda.conformance.attention_problem import Problem
from baracuda.conformance.cases.attention import MIXED
from baracuda.dtypes import BF16, F16, F32

CPU = bc.device("cpu")


def solver(before=None, after=None):
    """The reference, rounded as a kernel's result is, with a change to its arguments or its results."""

    def path(device, data):
        arrays = data.arranged("paged")
        given = {"q": data.q, "k_pages": arrays.pop("k"), "v_pages": arrays.pop("v"), "table": data.table}
        given |= {"q_lens": data.problem.q_lens, **arrays, **data.options}
        out, lse = bc.reference.paged_attention(**given | (before(given) if before else {}), return_lse=True)
        result = out.astype(data.q.dtype), lse.astype(F32)
        return after(*result) if after else result

    return path


def relisted(given, longer=0, reorder=lambda ids: ids):
    """The table with a change to its first sequence, the longest."""
    table = given["table"]
    pages, lengths = np.split(table.indices, table.indptr[1:-1]), table.lengths.copy()
    lengths[0] += longer
    return {"table": bc.PageTable([reorder(pages[0]), *pages[1:]], lengths, table.page_size)}


def replaced(array, index, value):
    array[index] = value
    return array


FAULTS = {
    "last-key-dropped": solver(lambda given: relisted(given, longer=-1)),
    "stale-slot-read": solver(lambda given: relisted(given, longer=1)),
    "page-read-twice": solver(lambda given: relisted(given, reorder=lambda ids: np.r_[ids[1], ids[1:]])),
    "causal-ignored": solver(lambda given: {"causal": False}),
    "causal-off-by-one": solver(lambda given: {"causal": False, "window_right": 1}),
    "scale-off-by-a-thousandth": solver(lambda given: {"scale": 1.001 / 8}),
    "v-scale-ignored": solver(lambda given: {"v_scale": 0.25}),
    "wrong-kv-head": solver(lambda given: {"v_pages": given["v_pages"][:, :, ::-1]}),
    "lse-in-base-2": solver(after=lambda out, lse: (out, lse / np.float32(np.log(2)))),
    "lse-in-16-bits": solver(after=lambda out, lse: (out, lse.astype(F16).astype(F32))),
    "finite-lse-for-no-key": solver(after=lambda out, lse: (out, np.maximum(lse, np.float32(-1e30)))),
    "element-never-written": solver(after=lambda out, lse: (replaced(out, (-1, -1, -1), np.nan), lse)),
    "empty-row-not-zero": solver(after=lambda out, lse: (replaced(out, np.isneginf(lse), 1e-4), lse)),
    "long-row-3-percent-off": solver(after=lambda out, lse: (replaced(out, 0, out[0] * 1.03), lse)),
    "wrong-dtype": solver(after=lambda out, lse: (out.astype(np.float64), lse)),
}


def outcome(path, dtype):
    return conformance.check(attention_paths.case("planted", Problem(MIXED, dtype, 4, 2, scales="head"), path), CPU)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_a_right_answer_passes(dtype):
    assert outcome(solver(), dtype).passed


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_planted_fault_is_caught(fault, dtype):
    result = outcome(FAULTS[fault], dtype)
    assert not result.passed and result.detail.startswith("default: ")


def test_lower_precision_is_caught():
    assert not outcome(solver(after=lambda out, lse: (out.astype(BF16).astype(F16), lse)), F16).passed
    assert not outcome(solver(lambda given: {"q": given["q"].astype(F16)}), F32).passed


def test_a_case_that_raises_or_compares_nothing_fails():
    def refuses(device):
        raise bc.Unsupported("no such kernel")

    assert "no such kernel" in conformance.check(Case("raises", refuses), CPU).detail
    wrong_shape = [Comparison("out", np.zeros(1), np.zeros(2), np.zeros(2))]
    plain_is_nan = [Comparison("out", np.ones(1), np.zeros(1), np.full(1, np.nan))]
    for run in (refuses, lambda device: [], lambda device: wrong_shape, lambda device: plain_is_nan):
        assert not conformance.check(Case("bad", run), CPU).passed


def test_case_names_are_distinct():
    names = [case.name for case in conformance.all_cases()]
    assert len(set(names)) == len(names)
