"""Finding and stating shared prefixes. The conformance cases hold the cascades with other options."""

import pytest
from test_attention_plan import SHAPE, K, Q, V, assert_attends

import baracuda as bc

COMMON, LEFT, RIGHT = list(range(40)), list(range(40, 60)), list(range(60, 80))
TWO_LEVELS = [[*COMMON, *half, 80 + i] for i, half in enumerate([LEFT, RIGHT] * 5)]
TABLES = {
    "two-levels-interleaved": (TWO_LEVELS, [961, 970, 976, 960, 965] * 2, 3),
    "identical": ([COMMON] * 3, [640] * 3, 1),
    "ends-inside-the-shared-pages": ([COMMON] * 3, [640, 631, 625], 1),
    "an-empty-sequence": ([COMMON, [], COMMON, COMMON], [640, 0, 640, 640], 1),
    "same-pages-in-other-places": ([COMMON[i:] + COMMON[:i] for i in range(4)], [640] * 4, 0),
    "only-the-tails-are-shared": ([[80 + i, *COMMON] for i in range(4)], [656] * 4, 0),
    "alone": ([COMMON], [640], 0),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("queries", [1, 5])
def test_prefixes_are_found_in_the_table(device, name, queries):
    pages, lengths, prefixes = TABLES[name]
    batch = bc.PageTable(pages, lengths, 16), [queries] * len(pages)
    plan = bc.AttentionPlan(*batch, **SHAPE, causal=True, cascade=True, device=device)
    assert plan.info.configuration["shared_prefixes"] == prefixes
    assert_attends(plan.run(Q[: sum(batch[1])], K, V), *batch, causal=True)


def test_batch_invariance_switches_sharing_off(device):
    table = bc.PageTable(TWO_LEVELS[:5], [970] * 5, 16)
    arguments, options = (Q[:5], K, V, table), {"batch_invariant": True, "device": device}
    assert bc.cascade_attention(*arguments, **options).tobytes() == bc.paged_attention(*arguments, **options).tobytes()


@pytest.mark.parametrize("levels", [[], [(range(5), 640)], [([0, 2, 4], 960), (range(5), 640), ([3, 1], 800)]])
def test_stated_levels(device, levels):
    table = bc.PageTable(TWO_LEVELS[:5], [970] * 5, 16)
    assert_attends(bc.cascade_attention(Q[:5], K, V, table, levels=levels, device=device), table, [1] * 5)


@pytest.mark.parametrize("levels", [[([0, 1], 960)], [([0, 5], 640)], [([0, 0], 640)], [([0, 2], 2000)], [640], 3])
def test_levels_that_the_table_contradicts_are_refused(device, levels):
    with pytest.raises(bc.InvalidInput, match="cascade_attention"):
        bc.cascade_attention(Q[:5], K, V, bc.PageTable(TWO_LEVELS[:5], [970] * 5, 16), levels=levels, device=device)
