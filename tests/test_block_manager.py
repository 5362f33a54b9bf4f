import pytest

import baracuda as bc


def make_cache(num_pages):
    return bc.PagedKVCache(num_layers=1, num_kv_heads=1, head_dim=8, num_pages=num_pages, page_size=2, device="cpu")


def with_holes(policy):
    """Pages 0, 2 to 4 and 6 to 7 are free."""
    manager = bc.BlockManager(make_cache(9), policy=policy)
    seqs = [manager.allocate(2 * pages)[0] for pages in (1, 1, 3, 1, 2, 1)]
    for seq in seqs[::2]:
        manager.free(seq)
    return manager


@pytest.mark.parametrize(
    ("policy", "pages"),
    [
        ("greedy", [0, 2]),
        ("first_fit", [2, 3]),
        ("best-fit", [6, 7]),
        ("first_fit", [0, 2, 3, 4]),
        ("best_fit", [0, 2, 3, 4]),
    ],
)
def test_placement(policy, pages):
    manager = with_holes(policy)
    seq, slots = manager.allocate(2 * len(pages))
    assert manager.cache.page_ids(seq) == pages
    assert slots.tolist() == [2 * page + offset for page in pages for offset in (0, 1)]


def test_a_fitting_policy_continues_a_run():
    manager = with_holes("first_fit")
    seq, _ = manager.allocate(4)
    manager.extend(seq, 1)
    assert manager.cache.page_ids(seq) == [2, 3, 4]


def test_reserved_pages_are_for_growth_only():
    manager = bc.BlockManager(make_cache(4), reserved_pages=1)
    assert manager.can_allocate(6)
    assert not manager.can_allocate(7)
    with pytest.raises(bc.OutOfPages, match="1 are reserved"):
        manager.allocate(7)
    assert manager.cache.sequences() == []
    seq, _ = manager.allocate(6)
    assert manager.utilization == 0.75
    manager.extend([seq], [2])
    assert manager.utilization == 1


def test_eviction_takes_the_lowest_priority_then_the_newest():
    manager = bc.BlockManager(make_cache(4))
    old, high, new, low = (manager.allocate(2, priority=priority)[0] for priority in (1, 5, 1, 3))
    manager.set_priority(low, 0)
    table = manager.cache.page_table([new])
    assert manager.evict(4) == [low, new]
    assert manager.evict(4) == []
    with pytest.raises(bc.InvalidInput, match="stale"):
        table.check_fresh("test")
    with pytest.raises(bc.OutOfPages):
        manager.evict(8, below_priority=5)
    assert manager.cache.sequences() == [old, high]


def test_eviction_counts_a_shared_page_once_all_its_holders_go():
    manager = bc.BlockManager(make_cache(2))
    parent, _ = manager.allocate(4)
    child = manager.cache.fork(parent)
    with pytest.raises(bc.OutOfPages):
        manager.evict(1)
    manager.set_priority(child, 0)
    assert manager.evict(1) == [child, parent]


@pytest.mark.parametrize("options", [{"policy": "worst_fit"}, {"reserved_pages": 4}, {"reserved_pages": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(bc.InvalidInput):
        bc.BlockManager(make_cache(4), **options)
