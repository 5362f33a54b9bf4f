"""A repeated call skips validation and planning, and still does just what a first call would."""

import gc
import inspect
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from fake_cuda import SPACING, Gpu
from hypothesis import given, settings
from hypothesis import strategies as st

import baracuda as bc
from baracuda import dtypes
from baracuda.backends import packed_strides
from baracuda.ops import repeat
from baracuda.ops.call import Call

dense = bc.dense
# Each op's arguments, made by `a(shape, dtype)`; `n` is a number that changes from call to call.
CALLS = {
    dense.embedding: lambda a, n: ([a(3, "i8"), a((8, 16))], {}),
    dense.rms_norm: lambda a, n: ([a((3, 16)), a(16)], {"residual": a((3, 16)), "out": a((3, 16))}),
    dense.rope: lambda a, n: ([a((3, 2, 8)), a(3, "i4"), a((8, 8), "f4")], {}),
    dense.silu_gate: lambda a, n: ([a((3, 16)), a((3, 16))], {}),
    dense.glu: lambda a, n: ([a((3, 16))], {"interleaved": True, "limit": 3.0}),
    dense.soft_cap: lambda a, n: ([a((3, 16)), 2.0], {}),
    dense.cast: lambda a, n: ([a((3, 16)), "f16"], {"out": a((3, 16))}),
    dense.linear: lambda a, n: ([a((64, 64)), a((64, 64))], {"residual": a((64, 64)), "out": a((64, 64))}),
    bc.append_kv: lambda a, n: ([a((1, 2, 8)), a((1, 2, 8)), a((2, 4, 2, 8)), a((2, 4, 2, 8)), a(1, "i4")], {}),
    bc.merge_state: lambda a, n: ([a((3, 8)), a(3, "f4"), a((3, 8)), a(3, "f4")], {}),
    bc.merge_states: lambda a, n: ([[a((3, 8)) for _ in range(3)], [a(3, "f4") for _ in range(3)]], {}),
    bc.argsort: lambda a, n: ([a((3, 16))], {"out": a((3, 16), "i4")}),
    bc.sort: lambda a, n: ([a((3, 16))], {"in_place": True}),
    bc.topk: lambda a, n: ([a((3, 16)), 2], {}),
    bc.topk_softmax: lambda a, n: ([a((3, 16)), 2], {}),
    bc.topk_sigmoid: lambda a, n: ([a((3, 16)), 2], {"bias": a(16), "groups": 4, "top_groups": 2}),
    bc.moe_route: lambda a, n: ([a((3, 2), "i4"), 4], {}),
    bc.moe_gemm: lambda a, n: ([a((3, 16)), a((4, 8, 16)), a((3, 2), "i4")], {}),
    bc.moe_sum: lambda a, n: ([a((3, 2, 8))], {"out": a((3, 8))}),
    bc.sample: lambda a, n: ([a((3, 16), "f4")], {"top_k": 2 + n, "top_p": 1 / (1 + n), "seed": n << 31, "step": n}),
    bc.sample_probs: lambda a, n: ([a((3, 16), "f4")], {"top_k": [1, 2, 3], "seed": a(3, "i8"), "step": n}),
    bc.filter_probs: lambda a, n: ([a((3, 16), "f4")], {"temperature": n / 2, "min_p": np.float32([0.1, 0.2, 0.3])}),
    bc.verify_chain: lambda a, n: ([a((3, 1, 16)), a((3, 1), "i4"), a((3, 2, 16))], {"seed": n}),
    bc.apply_penalties: lambda a, n: ([a((3, 16)), a((3, 16), "i4")], {"frequency": n / 4}),
    bc.apply_token_mask: lambda a, n: ([a((3, 16)), a((3, 1), "i4")], {}),
    bc.apply_logit_bias: lambda a, n: ([a((3, 16)), a((3, 1), "i4"), a((3, 1))], {}),
    bc.logprobs: lambda a, n: ([a((3, 16)), a(3, "i4"), 2], {}),
    bc.count_tokens: lambda a, n: ([a((3, 16), "i4"), a(3, "i4")], {}),
    bc.gdn_gating: lambda a, n: ([a((3, 2)), a((3, 2)), a(2), a(2)], {}),
    bc.causal_conv1d: lambda a, n: ([a((1, 3, 8)).transpose(0, 2, 1), a((8, 4)), a((1, 8, 4))], {}),
    bc.gated_delta_rule: lambda a, n: ([*(a((1, 2, 1, 8)) for _ in "qkv"), a((1, 2, 1)), a((1, 2, 1))], {}),
    bc.selective_scan: lambda a, n: (
        [a((1, 2, 1, 8)), a((1, 2, 1)), a(1), *(a((1, 2, 1, 8)) for _ in "bc"), None, None],
        {},
    ),
}
NAME = operator.attrgetter("__name__")
each_op = pytest.mark.parametrize("op", CALLS, ids=NAME)
UPLOADING = (bc.sample_probs, bc.filter_probs)
ARENA_BYTES = 1 << 18


def fresh(place, seed):
    rng = np.random.default_rng(seed)
    return lambda shape, dtype="f2": place((4 * rng.random(shape)).astype(dtype))


def values_in(x):
    if isinstance(x, bc.Routing):
        x = vars(x)
    if isinstance(x, dict | list | tuple):
        return [values_in(item) for item in (x.values() if isinstance(x, dict) else x)]
    return (type(x), x.shape, np.asarray(x).tobytes()) if hasattr(x, "shape") else x


def outcome(op, arguments, **more):
    return values_in([op(*arguments[0], **arguments[1], **more), arguments])


def planning_nothing():
    return mock.patch.object(Call, "__init__", side_effect=AssertionError("the call was not remembered"))


def test_every_op_but_attention_is_listed():
    functions = [getattr(module, name) for module in (bc, dense) for name in module.__all__]
    left = {f.__name__ for f in functions if inspect.isfunction(f) and f not in CALLS}
    assert {name for name in left if "attention" not in name} == {"device", "devices", "rope_table"}


@each_op
def test_new_arrays_and_numbers_are_served_with_no_planning(op, device):
    first = CALLS[op](fresh(device.array, 0), 0)
    op(*first[0], **first[1])
    wanted = outcome(op.__wrapped__, CALLS[op](fresh(device.array, 1), 1))
    second = CALLS[op](fresh(device.array, 1), 1)
    with planning_nothing():
        assert outcome(op, second) == wanted


@each_op
def test_numpy_arrays_on_cpu(op):
    for n in range(3):
        got, wanted = (outcome(f, CALLS[op](fresh(np.asarray, n), n), device="cpu") for f in (op, op.__wrapped__))
        assert got == wanted


def scattered(arenas, choices):
    """Makes views that differ from the usual ones as `choices` says, by their number: (kind of change, amount)."""
    made = []

    def place(shape, dtype="f2"):
        shape, dtype = (shape,) if isinstance(shape, int) else shape, np.dtype(dtype)
        change, amount = choices.get(len(made), ("", 0))
        arena, strides = arenas[len(made) % 2 if "apart" in choices else 0], packed_strides(shape)
        at = len(made) * (ARENA_BYTES // 8) + 16 * choices.get("moved", 0)
        if change == "shift":
            at += amount * dtype.itemsize
        elif change == "pad":
            strides = packed_strides((*shape[:-1], shape[-1] + amount))
        elif change == "transpose":
            strides = packed_strides(shape[::-1])[::-1]
        elif change in ("same", "overlap") and made:
            other = made[amount % len(made)]
            if change == "same" and (other.shape, other.dtype) == (shape, dtype):
                made.append(other)
                return other
            arena = next(x for x in arenas if x.owner is other.owner)
            at = (other.address - arena.address) // 16 * 16 + 16 * (amount % 3)
        made.append(arena[at:].view(dtype).strided(shape, strides))
        return made[-1]

    return place


CHANGES = st.tuples(st.sampled_from(["shift", "pad", "transpose", "same", "overlap"]), st.integers(0, 8))
LAYOUTS = st.lists(st.dictionaries(st.integers(0, 5), CHANGES, max_size=2), min_size=1, max_size=3)


def histories(layouts):
    """The usual layout and the others in turn, twice, and at other addresses the second time."""
    return enumerate({**layout, "moved": moved} for moved in (0, 5) for layout in ({}, *layouts))


def attempt(op, arguments):
    try:
        return op(*arguments[0], **arguments[1])
    except bc.InvalidInput as error:
        return str(error)


def launches_of(gpu, function, arguments):
    """What the driver is given, and then the results. Memory that the call allocates is numbered as it appears."""
    gpu.launches, first_new, numbers = [], gpu.next_address, {}
    gpu.device._spares.blocks.clear()
    gpu.free.clear()
    returned = attempt(function, arguments)

    def name(word):
        if first_new <= word < gpu.next_address:
            return numbers.setdefault(word // SPACING, len(numbers)), word % SPACING
        return word

    log = [(*rest, [name(word) for word in memoryview(packed).cast("Q")]) for packed, *rest in gpu.launches]
    results = vars(returned).values() if isinstance(returned, bc.Routing) else returned
    results = results if isinstance(returned, bc.Routing | tuple) else [returned]
    return log, [(name(x.address), x.shape, x.strides) if isinstance(x, bc.Array) else x for x in results]


# A remembered call keeps its uploads, so the two ops that are given host values here would differ in those.
@pytest.mark.parametrize("op", [op for op in CALLS if op not in UPLOADING], ids=NAME)
def test_cuda_launches_are_those_of_a_first_call(op, monkeypatch):
    gpu = Gpu(monkeypatch)
    arenas = [gpu.open().empty(ARENA_BYTES, "u8")]

    @settings(max_examples=8)
    @given(LAYOUTS)
    def check(layouts):
        for n, layout in histories(layouts):
            arguments = CALLS[op](scattered(arenas, layout), n)
            assert launches_of(gpu, op, arguments) == launches_of(gpu, op.__wrapped__, arguments)

    check()


def results_agree(op, device, layouts, apart=False):
    data = np.random.default_rng(0).integers(0, 4, ARENA_BYTES, np.uint8) * (np.arange(ARENA_BYTES) % 4 != 2)
    data[1::2] *= 15
    arenas = [device.empty(ARENA_BYTES, "u8") for _ in range(2)]
    for n, layout in histories(layouts):
        seen = []
        for function in op, op.__wrapped__:
            for arena in arenas:
                arena.set(data)
            place = scattered(arenas, layout | ({"apart": True} if apart and n % 3 == 0 else {}))
            seen.append(values_in([attempt(function, CALLS[op](place, n)), arenas]))
        assert seen[0] == seen[1]


@settings(max_examples=60)
@given(st.sampled_from(list(CALLS)), LAYOUTS)
@np.errstate(all="ignore")
def test_cpu_results_are_those_of_a_first_call(op, layouts):
    results_agree(op, bc.device("cpu"), layouts)


@pytest.mark.parametrize("op", [dense.cast, bc.moe_sum, bc.argsort], ids=NAME)
def test_gpu_results_are_those_of_a_first_call(op, gpu):
    """These ops allow any overlap. Arrays lie in one buffer or in two, which wgpu binds differently."""
    settings(max_examples=6)(given(LAYOUTS)(lambda layouts: results_agree(op, gpu, layouts, apart=True)))()


def test_views_of_a_buffer_beyond_the_binding_limit(with_binding_limit):
    device = with_binding_limit(4096)
    host = np.arange(4096, dtype="f4")
    whole = device.array(host)
    for start in 0, 2052, 3000:
        assert (
            dense.cast(whole[start : start + 99][::-1], "f32").numpy().tolist()
            == host[start : start + 99][::-1].tolist()
        )


@pytest.mark.parametrize("container", [list, np.array])
def test_host_values_are_validated_and_read_on_each_call(device, container):
    table, ids = device.array(np.arange(32, dtype="f4").reshape(4, 8)), container([1, 2])
    for first in 1, 1, 3, 1:
        ids[0] = first
        assert dense.embedding(ids, table).numpy()[:, 0].tolist() == [8 * first, 16]
    ids[0] = 4
    with pytest.raises(bc.InvalidInput, match="expected ids from 0 to 3"):
        dense.embedding(ids, table)
    for wrong in [True, True], [1.0, 2.0]:
        with pytest.raises(bc.InvalidInput, match="to hold integers"):
            dense.embedding(container(wrong), table)


def test_numbers_that_change_are_validated_and_fill_nothing(device):
    logits = device.zeros((64, 16))
    bc.sample.memo.clear()
    draws = {bc.sample(logits, seed=seed, top_p=0.9).numpy().tobytes() for seed in (1, np.int64(2), 2**63, None, None)}
    assert (len(draws), len(bc.sample.memo)) == (5, 1)
    for wrong in {"seed": 1, "top_p": 0}, {"seed": 2**64, "top_p": 0.9}, {"seed": 1.0, "top_p": 0.9}:
        with pytest.raises(bc.InvalidInput):
            bc.sample(logits, **wrong)


def test_each_layer_has_its_own_fp8_scale(device):
    k, slots = device.array(np.full((1, 1, 8), 8, "f4")), device.array([0], "i32")
    for scale in 1.0, 2.0, 4.0:
        pages = [device.zeros((1, 1, 1, 8), "fp8") for _ in "kv"]
        bc.append_kv(k, k, *pages, slots, k_scale=scale, v_scale=2 * scale)
        assert [float(x.numpy().flat[0]) for x in pages] == [8 / scale, 4 / scale]


def test_a_list_of_device_scalars_is_read_on_each_call(device):
    table, ids = device.array(np.arange(32, dtype="f4").reshape(4, 8)), [device.zeros(1, "i32") for _ in range(2)]
    for value in 1, 3:
        ids[0].set(value)
        assert dense.embedding(ids, table).numpy()[:, 0, 0].tolist() == [8 * value, 0]


def test_what_is_remembered_is_bounded_and_holds_no_array(device, monkeypatch):
    monkeypatch.setattr(repeat, "MAX_SIGNATURES", 5)
    dense.embedding.memo.clear()
    table = device.zeros((40, 8))
    for n in range(60):
        result = dense.embedding([n % 6] * (1 + n // 6), table)
    assert len(dense.embedding.memo) == 5 * repeat.MAX_VARIANTS
    references = [weakref.ref(table), weakref.ref(result)]
    del table, result
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_graph_keeps_the_addresses_of_its_own_call(gpu):
    x, other = gpu.array([[3.0, 1.0, 2.0]]), gpu.array([[1.0, 2.0, 3.0]])
    bc.argsort(other)
    graph = gpu.capture(lambda: bc.argsort(x))
    later = bc.argsort(other)
    graph.replay()
    assert (graph.result.numpy().tolist(), later.numpy().tolist()) == ([[1, 2, 0]], [[0, 1, 2]])


def test_threads_share_what_is_remembered(device):
    def work(value):
        x = device.array(np.full(8, value, "f4"))
        return {float(result.numpy()[0]) for result in [dense.cast(x, "f16") for _ in range(40)]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{value} for value in range(4)]


def test_a_plan_patches_its_tensor_maps_and_streams(monkeypatch):
    gpu = Gpu(monkeypatch)
    device = gpu.open()
    table = bc.PageTable([list(range(32))], [512], 16)
    plan = bc.AttentionPlan(table, [512], num_heads=8, num_kv_heads=8, head_dim=128, dtype="bf16", device=device)
    layers = [
        [device.empty(shape, dtypes.BF16) for shape in [(512, 8, 128)] * 2 + [(32, 16, 8, 128)] * 2] for _ in range(3)
    ]

    def launches(layer, stream):
        gpu.launches = []
        plan.run(*layer[1:], out=layer[0], stream=stream)
        return gpu.launches

    # A new thread has no context, which the driver needs for a tensor map.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launches, layers[0], 0).result()
        with planning_nothing():
            patched = [pool.submit(launches, layer, stream).result() for stream, layer in enumerate(layers * 2, 7)]
    assert any("__grid_constant__" in function[1] for _, function, *_ in patched[0])
    for stream, layer in enumerate(layers * 2, 7):
        plan._forget_launches()
        assert launches(layer, stream) == patched[stream - 7]


@each_op
def test_cuda_tensors_at_new_addresses(op, cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")

    def converted(x, convert):
        if isinstance(x, bc.Routing | dict):
            return {name: converted(item, convert) for name, item in (x if isinstance(x, dict) else vars(x)).items()}
        return [converted(item, convert) for item in x] if isinstance(x, list | tuple) else convert(x)

    def on_host(x):
        return values_in(converted(x, lambda item: item.cpu() if torch.is_tensor(item) else item))

    def as_tensors(x):
        return converted(x, lambda item: torch.from_dlpack(item) if isinstance(item, bc.Array) else item)

    first, second, same = (as_tensors(CALLS[op](fresh(cuda.array, n), n)) for n in (0, 1, 1))
    wanted, stream = on_host([op.__wrapped__(*same[0], **same[1]), same]), torch.cuda.Stream()
    # Uploaded host values are reused only on their own stream. The other ops may change streams.
    op(*first[0], **first[1], stream=stream if op in UPLOADING else None)
    torch.cuda.synchronize()
    with planning_nothing(), torch.cuda.stream(stream):
        assert on_host([op(*second[0], **second[1]), second]) == wanted


def test_a_cuda_tensor_that_stands_for_a_number_is_read_on_each_call(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    x = torch.arange(8.0, device="cuda")
    assert [len(bc.topk(x, torch.tensor(k, device="cuda"))[0]) for k in (1, 2, 3)] == [1, 2, 3]
