import numpy as np
import pytest

import baracuda as bc
from baracuda import dtypes
from baracuda.backends import Limits
from baracuda.ops.gemm import kernels
from baracuda.ops.gemm.kernels.wgmma import Wgmma, linear_tilings
from baracuda.ops.gemm.spec import GemmDesc, GemmShape

EXPERTS, TOP, HIDDEN, INNER = 8, 3, 64, 24
SIZES = {"hidden_size": HIDDEN, "num_experts_per_tok": TOP, "experts_implementation": "eager"}


def normal(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) / shape[-1] ** 0.5).astype(dtype)


def layer_weights(dtype=np.float32):
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def expert_layer(ops, dense, x, router, gate_up, down, renormalize=True):
    weights, ids = ops.topk_softmax(dense.linear(x, router), TOP, renormalize)
    routing = ops.moe_route(ids, EXPERTS)
    both = ops.moe_gemm(x, gate_up, routing)
    hidden = dense.silu_gate(both[..., :INNER], both[..., INNER:])
    return ops.moe_sum(ops.moe_gemm(hidden, down, routing, weights))


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_reference_is_qwen3_moe(renormalize):
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP,
        norm_topk_prob=renormalize,
        experts_implementation="eager",
    )
    block, weights, x = qwen.Qwen3MoeSparseMoeBlock(config), layer_weights(), 8 * normal(20, HIDDEN)
    names = ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
    block.load_state_dict({name: torch.from_numpy(w) for name, w in zip(names, weights, strict=True)})
    wanted = block(torch.from_numpy(x)[None])[0].detach().numpy()
    np.testing.assert_allclose(expert_layer(bc.reference, bc.reference, x, *weights, renormalize), wanted, atol=2e-6)


def gpt_oss():
    module = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")

    def layer(ops, dense, x, w):
        weights, ids = ops.topk_softmax(dense.linear(x, w["router.weight"], bias=w["router.bias"]), TOP)
        both = ops.moe_gemm(x, w["experts.gate_up_proj"], ids, None, True, bias=w["experts.gate_up_proj_bias"])
        hidden = dense.glu(both, interleaved=True, limit=7, alpha=1.702, up_offset=1)
        parts = ops.moe_gemm(hidden, w["experts.down_proj"], ids, weights, True, bias=w["experts.down_proj_bias"])
        return ops.moe_sum(parts)

    return module.GptOssMLP(module.GptOssConfig(**SIZES, intermediate_size=INNER, num_local_experts=EXPERTS)), layer


def routed_and_shared(ops, dense, x, w, routed, shared, shared_gate=None):
    (weights, ids), linear = routed, lambda x, name: dense.linear(x, w[f"{shared}.{name}_proj.weight"])
    hidden = dense.glu(ops.moe_gemm(x, w["experts.gate_up_proj"], ids))
    parts = ops.moe_gemm(hidden, w["experts.down_proj"], ids, weights)
    shared_out = linear(dense.glu(linear(x, "gate"), linear(x, "up")), "down")
    return ops.moe_sum(parts, shared=shared_out, shared_gate=shared_gate)


def deepseek_v3():
    module = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

    def layer(ops, dense, x, w):
        logits, bias = dense.linear(x, w["gate.weight"]), w["gate.e_score_correction_bias"]
        routed = ops.topk_sigmoid(logits, TOP, bias=bias, groups=4, top_groups=2, scale=2.5)
        return routed_and_shared(ops, dense, x, w, routed, "shared_experts")

    routing = {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    return module.DeepseekV3MoE(module.DeepseekV3Config(**SIZES, moe_intermediate_size=INNER, **routing)), layer


def qwen3_next():
    module = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")

    def layer(ops, dense, x, w):
        routed = ops.topk_softmax(dense.linear(x, w["gate.weight"]), TOP)
        gate = dense.linear(x, w["shared_expert_gate.weight"])
        return routed_and_shared(ops, dense, x, w, routed, "shared_expert", gate)

    sizes = {"moe_intermediate_size": INNER, "shared_expert_intermediate_size": INNER, "num_experts": EXPERTS}
    return module.Qwen3NextSparseMoeBlock(module.Qwen3NextConfig(**SIZES, **sizes)), layer


@pytest.mark.parametrize("model", [gpt_oss, deepseek_v3, qwen3_next])
def test_a_layer_is_that_of_transformers(model):
    torch, (block, layer), rng = pytest.importorskip("torch"), model(), np.random.default_rng(0)
    w = {name: rng.standard_normal(tuple(t.shape), np.float32) / 4 for name, t in block.state_dict().items()}
    block.load_state_dict({name: torch.from_numpy(array) for name, array in w.items()})
    x = 16 * normal(20, HIDDEN)
    wanted = block.requires_grad_(False)(torch.from_numpy(x)[None])[0].numpy().reshape(x.shape)
    tolerance, on_cpu = 1e-5 * np.abs(wanted).max(), bc.device("cpu").array
    np.testing.assert_allclose(layer(bc.reference, bc.reference, x, w), wanted, atol=tolerance)
    np.testing.assert_allclose(layer(bc, bc.dense, on_cpu(x), w), wanted, atol=tolerance)


def test_a_captured_layer_with_a_sigmoid_router_biases_and_a_shared_expert(gpu):
    def layer(ops, dense, x, router, gate_up, down, correction, bias):
        logits = dense.linear(x, router)
        weights, ids = ops.topk_sigmoid(logits, TOP, bias=correction, groups=4, top_groups=2)
        parts = ops.moe_gemm(dense.glu(ops.moe_gemm(x, gate_up, ids)), down, ids, weights, bias=bias)
        return ops.moe_sum(parts, shared=x, shared_gate=logits[:, 1])

    weights, inputs = [*layer_weights(), normal(EXPERTS), normal(EXPERTS, HIDDEN)], 8 * normal(3, 1, HIDDEN)
    x, on_device = gpu.array(inputs[0]), [gpu.array(w) for w in weights]
    graph = gpu.capture(lambda: layer(bc, bc.dense, x, *on_device))
    for values in inputs[1:]:
        x.set(values)
        graph.replay()
        np.testing.assert_allclose(graph.result, layer(bc.reference, bc.reference, values, *weights), atol=5e-6)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_captured_layer_routes_afresh_on_each_replay(gpu, tokens):
    weights, inputs = layer_weights(), 8 * normal(3, tokens, HIDDEN)
    x, on_device = gpu.array(inputs[0]), [gpu.array(w) for w in weights]
    graph = gpu.capture(lambda: expert_layer(bc, bc.dense, x, *on_device))
    for values in inputs[1:]:
        x.set(values)
        graph.replay()
        np.testing.assert_allclose(graph.result, expert_layer(bc.reference, bc.reference, values, *weights), atol=5e-6)


def test_torch_captures_a_layer_on_tensor_cores(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    x, other = torch.from_numpy(8 * normal(2, 500, HIDDEN, dtype=np.float16)).cuda()
    weights = [torch.from_numpy(w).cuda() for w in layer_weights(np.float16)]
    wanted = expert_layer(bc, bc.dense, other, *weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = expert_layer(bc, bc.dense, x, *weights)
    x.copy_(other)
    graph.replay()
    assert torch.equal(result, wanted) and result.abs().max() > 0.1


def test_known_values(device):
    x, weights = np.float32([[1, 2], [3, 4]]), np.float32([[[1, 0]], [[0, 10]]])
    ids = [[1, 0], [-1, 1]]
    routing = bc.moe_route(ids, 2, device=device)
    assert routing.sorted_token_ids.tolist() == [1, 0, 3, 2]
    assert routing.expert_ids.tolist() == [0, 1, 1, -1] and routing.offsets.tolist() == [0, 1, 3]
    for given in (ids, routing):
        out = bc.moe_gemm(x, weights, given, [[1, 2], [3, 0.5]], device=device)
        assert out.tolist() == [[[20], [2]], [[0], [20]]]
    assert bc.moe_sum(out, device=device).tolist() == [[22], [20]]


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_device_id_out_of_range_gives_zeros(device, tokens):
    ids = device.array(np.tile(np.int64([2, -2, 2**32, 1]), (tokens, 1)))
    out = bc.moe_gemm(device.array(np.ones((tokens, 8), np.float16)), np.ones((2, 8, 8), np.float16), ids)
    assert (out.numpy() == np.reshape([0, 0, 0, 8], (4, 1))).all()


def test_sums_are_f32(device):
    x = np.float16([[60000] * 8 + [-60000] * 8 + [1] * 8] * 20)
    for rows in (x, x[:1]):
        assert (bc.dense.linear(rows, np.ones((8, 24), np.float16), device=device) == 8).all()


@pytest.mark.parametrize("sizes", [(0, 2, 8, 8), (3, 0, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0), (40, 2, 8, 0)])
def test_empty_axes(device, sizes):
    tokens, top, n, k = sizes
    x, weights = np.ones((tokens, k), np.float16), np.ones((2, n, k), np.float16)
    parts = bc.moe_gemm(x, weights, np.zeros((tokens, top), np.int64), device=device)
    assert parts.shape == (tokens, top, n) and not parts.any()
    np.testing.assert_array_equal(bc.moe_sum(parts, device=device), np.zeros((tokens, n)))


@pytest.mark.parametrize("tokens", [1, 30])
def test_views_are_read_and_written_with_their_strides(device, tokens):
    x, weight = normal(tokens, 2, 41), normal(40, 43)
    wide = device.array(np.full((tokens, 25), 7, np.float32))
    bc.dense.linear(device.array(x)[:, 1, 1:], device.array(weight)[::-2, 3:], out=wide[:, 3:23])
    wanted = np.full((tokens, 25), 7.0)
    wanted[:, 3:23] = bc.reference.linear(x[:, 1, 1:], weight[::-2, 3:])
    np.testing.assert_allclose(wide, wanted, atol=1e-6)


def test_the_output_may_be_the_input(device):
    host, weight = normal(30, 200), normal(200, 200)
    x = device.array(host.copy())
    np.testing.assert_allclose(bc.dense.linear(x, weight, out=x), bc.reference.linear(host, weight), atol=1e-6)


@pytest.mark.parametrize("tokens", [2, 12])
@pytest.mark.parametrize("binding_bytes", [40_000, 110_000])
def test_weights_beyond_a_binding_are_split(with_binding_limit, tokens, binding_bytes):
    x, weights = normal(tokens, 40), normal(5, 300, 40)
    ids = np.resize([4, -1, 0, 2, 3], (tokens, 2))
    got = bc.moe_gemm(x, weights, ids, device=with_binding_limit(binding_bytes))
    np.testing.assert_allclose(got, bc.reference.moe_gemm(x, weights, ids), atol=1e-6)


@pytest.mark.parametrize(("arch", "many"), [(75, "tiled"), (80, "mma"), (90, "wgmma"), (120, "mma")])
def test_the_choice_is_a_gemv_for_few_tokens_and_tensor_cores_for_many(arch, many):
    limits, desc = Limits("cuda", 100, 100_000, 1024, arch), GemmDesc(*[dtypes.BF16] * 3, grouped=True)
    chosen = [kernels.choose(desc, GemmShape(8 * tokens, 1536, 2048, 128), limits)[0].name for tokens in (1, 4096)]
    assert chosen == ["gemv", many]


def test_each_hopper_tiling_of_a_linear_layer(cuda, monkeypatch):
    if cuda.limits.arch != 90:
        pytest.skip("wgmma needs Hopper")
    x, weight, residual = (normal(*shape, dtype=np.float16) for shape in ((150, 1096), (264, 1096), (150, 264)))
    wanted = bc.reference.linear(x, weight, residual=residual)
    wgmma = Wgmma()
    for tiling in linear_tilings(8, cuda.limits) + linear_tilings(150, cuda.limits):
        monkeypatch.setattr(kernels, "choose", lambda *_, tiling=tiling: (wgmma, tiling))
        got = bc.dense.linear(x, weight, residual=residual, out_dtype="float32", device=cuda)
        np.testing.assert_allclose(got, wanted, atol=1e-6, err_msg=str(tiling))


X, W, IDS = np.ones((2, 4), np.float32), np.ones((3, 5, 4), np.float32), [[0], [1]]


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        (bc.moe_route, ([[0, 3]], 3), {}, "expert_ids from -1 to 2, got 3"),
        (bc.moe_route, ([0, 1], 3), {}, r"\[T, topk\]"),
        (bc.moe_route, (IDS, 0), {}, "num_experts"),
        (bc.moe_gemm, (X, W, [[0], [3]]), {}, "expert_ids from -1 to 2, got 3"),
        (bc.moe_gemm, (X, W, [[0], [-2]]), {}, "got -2"),
        (bc.moe_gemm, (X, W, [[0.5], [1]]), {}, "integers"),
        (bc.moe_gemm, (X, W, [[0]]), {}, r"x \[T, K\]"),
        (bc.moe_gemm, (X, W, IDS), {"transposed": True}, "K = 5"),
        (bc.moe_gemm, (X, W, IDS, [1, 1]), {}, r"topk_weights of shape \(2, 1\)"),
        (bc.moe_gemm, (X.astype(np.float16), W, IDS), {}, "got float16"),
        (bc.moe_gemm, (X, W, bc.reference.moe_route(IDS, 2)), {}, "3 experts, got one for 2"),
        (bc.moe_gemm, (X, W, IDS), {"kernel": "fast"}, "one of .*gemv"),
        (bc.moe_gemm, (X, W, IDS), {"bias": X}, r"bias of shape \(3, 5\)"),
        (bc.moe_sum, (W,), {"shared": X}, r"shared of shape \(3, 4\)"),
        (bc.moe_sum, (W,), {"shared_gate": [0, 0, 0]}, "shared for shared_gate"),
        (bc.moe_sum, (W,), {"shared": W[:, 0], "shared_gate": [0]}, r"shared_gate of shape \(3,\)"),
        (bc.moe_sum, (X,), {}, r"\[T, topk, N\]"),
        (bc.dense.linear, (X, W[0]), {"bias": X[0]}, r"bias of shape \(5,\)"),
    ],
)
def test_bad_input_is_refused(device, op, arguments, options, message):
    with pytest.raises(bc.InvalidInput, match=f"{op.__name__}: .*{message}"):
        op(*arguments, **options, device=device)


def test_a_kernel_that_cannot_serve_the_arrays_is_refused(device):
    with pytest.raises(bc.Unsupported, match="not 'wgmma'"):
        bc.moe_gemm(X, W, IDS, kernel="wgmma", device=device)
