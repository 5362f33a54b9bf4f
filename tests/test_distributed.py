"""Each test starts this file once for each rank. The ranks meet through a file and talk on loopback."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from torch_helpers import assert_close, needs_cuda, reference, torch

import baracuda as bc
from baracuda.integrations import distributed

SINKS = [0.5, -1.0, 2.0, 0.0, 1.0, -2.0]
OPTIONS = [
    {},
    {"causal": True, "sinks": SINKS, "return_lse": True},
    {"causal": True, "window_left": 6},
    {"window_left": 3, "window_right": 2, "return_lse": True},
    {"alibi_slopes": [0.5, 0.25, 0.1, 0.05, 0.02, 0.01], "soft_cap": 3.0},
    {"causal": True, "score_mod": lambda score, head, q_pos, kv_pos: score + 0.01 * head * kv_pos},
]


def check_dense(rank, ranks, place, options):
    q, k, v = torch.randn(2, 9, 6, 16).to(place), *torch.randn(2, 2, 21, 3, 16).to(place)
    want = reference("attention", q, k, v, **options)
    for sizes in [[17, 4], [0, 21], [21, 0]] if ranks == 2 else [[21]]:
        own = [x.split(sizes, 1)[rank] for x in (k, v)]
        assert_close(distributed.attention(q, *own, **options), want)
    own = [x.transpose(1, 2) for x in own]
    assert_close(distributed.attention(q, *own, layout="HND", sizes=sizes, **options), want)
    own = [x.tensor_split(ranks, 2)[rank] for x in (k, v)]
    assert_close(distributed.attention(q, *own, shard="heads", **options), want)


def check_paged(rank, ranks, place, options):
    """With two ranks, the first holds each sequence's first two pages."""
    k, v = torch.randn(2, 12, 4, 3, 16).to(place)
    pages, lengths = np.arange(12)[::-1].reshape(3, 4), np.array([15, 3, 9])
    whole = table = bc.PageTable(pages, lengths, 4)
    if ranks == 2:
        table = bc.PageTable(pages[:, 2 * rank :], (lengths - 8 * rank).clip(0, 8), 4)
    for q_lens in (None, [9, 0, 4]):
        q = torch.randn(sum(q_lens or [3]), 6, 16).to(place)
        want = reference("paged_attention", q, k, v, whole, q_lens, **options)
        assert_close(distributed.paged_attention(q, k, v, table, q_lens, **options), want)
    own = [x.tensor_split(ranks, 2)[rank] for x in (k, v)]
    assert_close(distributed.paged_attention(q, *own, whole, q_lens, shard="heads", **options), want)


def check_rank(backend, place, store, rank, ranks, option_sets):
    dist = torch.distributed
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), ranks, rank)
    torch.manual_seed(0)
    for options in OPTIONS[:option_sets]:
        check_dense(rank, ranks, place, options)
        check_paged(rank, ranks, place, options)

    q, k = torch.randn(5, 2, 16).to(place, torch.bfloat16), torch.randn(ranks, 7, 2, 16).to(place, torch.bfloat16)
    out, _ = distributed.merge_across(*bc.attention(q, k[rank], k[rank], return_lse=True))
    assert_close(out, reference("attention", q, k.flatten(0, 1), k.flatten(0, 1)), 0.02)
    first = out.clone()
    dist.broadcast(first, 0)
    assert torch.equal(out, first)

    nothing = k.new_empty(0, 7, 2, 16), k.new_empty(0, 3, 2, 16), k.new_empty(0, 3, 2, 16)
    assert distributed.attention(*nothing, causal=True, window_left=2).shape == nothing[0].shape
    for name, value in {"shard": "batch", "sizes": [6] * ranks, "q_positions": [0] * 5, "casual": True}.items():
        with pytest.raises(bc.InvalidInput, match=name):
            distributed.attention(q, k[rank], k[rank], causal=True, **{name: value})
    dist.destroy_process_group()


def launch(folder, backend, device, ranks, option_sets):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    variables |= {"BARACUDA_DEVICE": device, "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(Path(bc.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, __file__, backend, "cuda" if device == "cuda" else "cpu", str(folder / "store")]
    workers = [
        subprocess.Popen([*command, str(rank), str(ranks), str(option_sets)], env=os.environ | variables)
        for rank in range(ranks)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()


def test_two_gloo_ranks(tmp_path):
    launch(tmp_path, "gloo", "cpu", 2, len(OPTIONS))


@needs_cuda
def test_one_nccl_rank(cuda, tmp_path):
    launch(tmp_path, "nccl", "cuda", 1, 3)


if __name__ == "__main__":
    check_rank(*sys.argv[1:4], *map(int, sys.argv[4:]))
