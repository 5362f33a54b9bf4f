import numpy as np
import pytest

import baracuda as bc
from baracuda import dtypes
from baracuda.ops.call import Call


def cast(x, dtype, out=None, device=None):
    call = Call("cast", device, None, x, out)
    source = call.input("x", x, layout="any")
    result = call.output("out", out, source.shape, dtypes.resolve(dtype))
    call.copy(source, result)
    return call.finish(result)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_round_to_nearest_even_and_decode_exactly(device, dtype):
    dtype = dtypes.resolve(dtype)
    with np.errstate(invalid="ignore"):
        every = np.arange(256**dtype.itemsize).astype(dtypes.bits(dtype)).view(dtype)
        every = every[np.isfinite(every.astype("f4"))]
    values = np.sort(every.astype("f4"))
    np.testing.assert_array_equal(cast(every, "f32", device=device), every.astype("f4"))
    ties = values[1:] / 2 + values[:-1] / 2
    probes = np.concatenate([values, ties, np.nextafter(ties, np.float32(0))])
    np.testing.assert_array_equal(cast(probes, dtype, device=device).astype("f4"), probes.astype(dtype).astype("f4"))


_X, _W = np.ones((1, 2, 2), "f4"), np.ones((2, 2), "f4")


@pytest.mark.parametrize(
    "mistake, name",
    [
        (lambda: bc.sample(_W, joint="no"), "joint"),
        (lambda: bc.argsort(_W, _W), "descending"),
        (lambda: bc.topk(_W, True), "k"),
        (lambda: bc.moe_gemm(_W, _X, [[0], [0]], None, _W), "transposed"),
        (lambda: bc.moe_gemm(_W, _X, [[True], [False]]), "expert_ids"),
        (lambda: bc.causal_conv1d(_X, _W, _X.copy(), update_state=[False]), "update_state"),
        (lambda: bc.causal_conv1d(_X, _W, _X.copy(), state_indices=[False]), "state_indices"),
    ],
)
def test_switches_and_indices_do_not_pass_for_each_other(mistake, name):
    with pytest.raises(bc.InvalidInput, match=f"expected {name} to"):
        mistake()


def test_strided_views_are_read_and_written_in_place(device):
    host = np.arange(5 * 7 * 3).reshape(5, 7, 3).astype("f2")
    target = device.zeros((9, 7), "f16")
    cast(device.array(host)[::-1, 1::2, 1].transpose(), "f16", out=target[1:7:2, 1:6])
    wanted = np.zeros((9, 7), "f2")
    wanted[1:7:2, 1:6] = host[::-1, 1::2, 1].T
    np.testing.assert_array_equal(target.numpy(), wanted)


def test_an_odd_sized_output_leaves_its_neighbour(device):
    target = device.array(np.full(4, 7, "f2"))
    cast(device.array(np.ones(3, "f4")), "f16", out=target[:3])
    assert target.numpy().tolist() == [1, 1, 1, 7]


def test_wide_indices_stay_out_of_range(device):
    call = Call("indices", device, None, None)
    narrowed = call.values("ids", device.array(np.array([3, -1, 2**32 + 3, -(2**40)])), dtypes.I32)
    call.finish()
    assert narrowed.numpy().tolist() == [3, -1, 2**31 - 1, -(2**31) + 1]


def test_float64_parameters_on_the_device_are_cast(device):
    values = np.array([0.0, 0.7, -3.25e10, np.inf, 1e-60])
    call = Call("values", device, None, None)
    narrowed = call.values("x", device.array(values), dtypes.F32)
    call.finish()
    np.testing.assert_array_equal(narrowed.numpy(), values.astype("f4"))


def test_input_and_output_may_share_one_buffer(device):
    both = device.array(np.arange(16, dtype="f4"))
    cast(both[:8], "f32", out=both[8:])
    assert both.numpy().tolist() == list(range(8)) * 2


def test_arrays_on_two_devices_are_refused(gpu):
    with pytest.raises(bc.InvalidInput, match="got it on cpu"):
        cast(gpu.zeros(4), "f32", out=bc.device("cpu").zeros(4))


def test_a_graph_replays_on_new_values(gpu):
    x = gpu.array(np.ones(4, "f4"))
    graph = gpu.capture(lambda: cast(x, "f16"))
    x.set([1, 2, 3, 4])
    graph.replay()
    assert graph.result.numpy().tolist() == [1, 2, 3, 4]


def test_a_graph_is_encoded_ahead_and_keeps_its_order_among_other_work(wgpu, monkeypatch):
    total, other = wgpu.array(np.ones((1, 4), np.float32)), wgpu.array(np.ones((3, 4), np.float32))
    x, weight = wgpu.array(np.ones((1, 4), np.float32)), wgpu.array(np.eye(4, dtype=np.float32))
    graph = wgpu.capture(lambda: bc.dense.linear(x, weight, residual=total, out=total))
    graph.replay()
    bc.dense.linear(other, weight)  # which puts other arguments in the uniforms
    x.set(np.full((1, 4), 10, np.float32))
    submits_at_encoding, encode, before = [], wgpu._queue._encode, wgpu.submits
    monkeypatch.setattr(wgpu._queue, "_encode", lambda work: submits_at_encoding.append(wgpu.submits) or encode(work))
    graph.replay()
    assert submits_at_encoding == [before + 1]
    with wgpu.batch():
        bc.dense.cast(total, "float32", out=x)
        graph.replay()
    graph.replay()
    assert total.numpy().tolist() == [[36] * 4]


def test_a_batch_is_one_submit_and_keeps_its_order(wgpu):
    x = wgpu.array(np.ones(4, "f4"))
    before = wgpu.submits
    with wgpu.batch():
        copies = [cast(x, "f16") for _ in range(20)]
    assert wgpu.submits == before + 1
    with wgpu.batch():
        old = cast(x, "f32")
        x.set(5)
        new = cast(x, "f32")
    assert [a.numpy()[0] for a in (copies[-1], old, new)] == [1, 1, 5]


def test_cpu_torch_tensors_come_back_as_tensors(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    assert torch.equal(cast(x, "bf16", device=device), x)
