"""On an H100 the large cases give a kernel more tiles than blocks, or more blocks than the card holds at once."""

import re

import pytest
from stand_in import H100, reached

from baracuda.arithmetic import ceil_div
from baracuda.conformance.cases import large

SMS = H100.multiprocessors
HOPPER = "hopper|sm90"
# The kernel that a case is for, and the tiles that its blocks take on average. Hopper's ring of work tiles has 4 slots.
ATTENTION = {
    "prefill": (HOPPER, 5),
    "prefill-plan": (HOPPER, 8),
    "prefill-ragged": (HOPPER, 5),
    "prefill-page1": (HOPPER, 5),
    "prefill-d256": (HOPPER, 5),
    "prefill-masks": (HOPPER, 5),
    "prefill-positions": (HOPPER, 5),
    "prefill-int8-plan": (HOPPER, 5),
    "prefill-fp8": (HOPPER, 5),
    "prefill-fp8-queries": (HOPPER, 5),
    "decode-int8-plan": ("mma", 1.2),
    "latent-plan": ("hopper_mla", 3),
    "latent-fp8": ("hopper_mla", 3),
    "decode-plan": ("mma", 1.2),
    "verify-f32-plan": ("plain|simt", 1.2),
    "mixed-plan": (HOPPER, 5),
    "merge-cascade": ("merge", 5),
    "merge-splits": ("merge", 1.2),
}


def launches(case, kernel=""):
    found = [launch for launch in reached(H100).launches[case] if re.search(kernel, launch.source.name)]
    assert found, f"{case} launches no {kernel}"
    return found


def named(pattern):
    return [case.name for case in large.CASES if re.search(pattern, case.name)]


def constant(launch, name):
    return int(re.search(rf"\b{name} = (\d+)", launch.source.text)[1])


@pytest.mark.parametrize("name", large.LOOPING_ATTENTION)
def test_attention_blocks_take_several_tiles(name):
    (kernel, turns), problem = ATTENTION[name], large.LOOPING_ATTENTION[name][0](SMS)
    tiles = sum(problem.q_lens) * problem.heads if kernel == "merge" else len(problem.lens) * problem.kv_heads
    assert tiles >= turns * min(launch.blocks for launch in launches(f"attention/looping-{name}", kernel))


@pytest.mark.parametrize("case", named("moe/looping"))
def test_product_blocks_take_several_tiles_and_wrap_their_ring(case):
    for launch in launches(case, "wgmma"):
        rows, n, k = (launch.scalars[name] for name in ("rows", "n", "k"))
        # Nearly every expert has a token.
        down = max(ceil_div(rows, constant(launch, "TOKENS")), 0.9 * launch.scalars.get("experts", 1))
        turns = down * ceil_div(n, constant(launch, "COLUMNS")) / launch.blocks
        assert turns > 2 and turns * ceil_div(k, 64) > constant(launch, "STAGES")


@pytest.mark.parametrize("case", named("weights/looping-fp8"))
def test_fp8_blocks_take_several_of_the_widest_tiles(case):
    (launch,) = launches(case, "fp8_wgmma")
    down = max(ceil_div(launch.scalars["rows"], constant(launch, "TOKENS")), 0.9 * launch.scalars.get("experts", 1))
    assert constant(launch, "COLUMNS") == 256 and down > 1.9 * launch.blocks
    assert ceil_div(launch.scalars["k"], 128) % constant(launch, "STAGES")


@pytest.mark.parametrize("case", named("weights/looping-decoded"))
def test_decoding_blocks_take_several_tiles_that_start_at_different_stages(case):
    (launch,) = launches(case, "quantized_wgmma")
    down = max(ceil_div(launch.scalars["rows"], constant(launch, "TOKENS")), 0.9 * launch.scalars.get("experts", 1))
    assert down > 1.9 * launch.blocks and ceil_div(launch.scalars["k"], 128) % constant(launch, "STAGES")


def test_the_ring_wraps_in_each_block_of_a_cluster():
    (launch, *_) = launches("moe/linear-bf16-50x72x9224-bias-residual", "wgmma")
    split = constant(launch, "SPLIT_K")
    assert split > 1 and launch.scalars["k"] // 64 // split > constant(launch, "STAGES")


@pytest.mark.parametrize("case", named("looping-chunks"))
def test_the_widest_chunked_blocks_wrap_their_ring(case):
    (records,), (walk,) = launches(case, "chunk_records"), launches(case, "chunk_walk")
    assert walk.source.threads >= 8 * 32 and records.blocks / walk.blocks > constant(walk, "STAGES")


@pytest.mark.parametrize("case", named("/waves-"))
def test_grids_are_larger_than_the_card(case):
    for source, blocks, _ in launches(case, "^(?!copy)(?!sampling_emit)"):
        resident = min(32, 2048 // source.threads, (228 << 10) // (source.shared_bytes + 1024))
        assert blocks > resident * SMS, source.name
