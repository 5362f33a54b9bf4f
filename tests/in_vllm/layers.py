"""vLLM's own attention layers on our backend, against plain torch. test_vllm.py runs this file under pytest."""

import gc
import pickle
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from vllm.config import AttentionConfig, CacheConfig, CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, CrossAttention, EncoderOnlyAttention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from baracuda.integrations.vllm import register

NAME = register()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADS, KV_HEADS, DIM, SCALE, MAX_LEN, MAX_SEQS = 4, 2, 32, 0.3, 96, 4
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def plain_attention(q, k, v, causal, per_layer_sliding_window=None, logits_soft_cap=None, alibi_slopes=None, **others):
    """One sequence, with vLLM's meaning of each option."""
    q, k, v = q.double(), *(x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
    q_pos, k_pos = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    behind, chunk = q_pos - k_pos, others.get("attention_chunk_size")
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    if alibi_slopes:
        scores -= torch.tensor(alibi_slopes)[:, None, None] * behind.abs()
    hidden = (behind.abs() >= (per_layer_sliding_window or MAX_LEN)) | ((behind < 0) & causal)
    if chunk:
        hidden |= q_pos // chunk != k_pos // chunk
    sinks = others.get("sinks", torch.full((HEADS,), -torch.inf)).cpu().double()
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v)


class Model:
    """Attention layers with one block table, and the part of vLLM's runner that feeds them."""

    def __init__(
        self, *options, kind=Attention, block_size=16, kv="auto", dtype=torch.float32, drafts=0, graphs="NONE"
    ):
        torch.manual_seed(0)
        self.config = VllmConfig(attention_config=AttentionConfig(backend=NAME))
        self.options, self.block_size, self.kv, self.dtype = options, block_size, kv, dtype
        self.names = [f"layers.{i}" for i in range(len(options))]
        with set_current_vllm_config(self.config), set_default_torch_dtype(dtype), DEVICE:
            pairs = zip(self.names, options, strict=True)
            self.layers = [
                self.new_layer(kind, prefix=name, cache_config=CacheConfig(cache_dtype=kv), **own)
                for name, own in pairs
            ]
        width = -(-MAX_LEN // block_size)
        self.table = torch.randperm(MAX_SEQS * width).view(MAX_SEQS, width).to(DEVICE, torch.int32)
        for layer in self.layers:
            layer.impl.process_weights_after_loading(dtype)
            cache = self.new_cache(layer, MAX_SEQS * width, dtype=torch.uint8 if kv in FP8 else dtype, device=DEVICE)
            target = getattr(layer, "kv_sharing_target_layer_name", None)
            layer.kv_cache = self.layers[self.names.index(target)].kv_cache if target else cache

        self.config.compilation_config.cudagraph_mode = CUDAGraphMode[graphs]
        speculation = SimpleNamespace(num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0)
        chunk = options[0].get("attention_chunk_size")
        config = SimpleNamespace(
            compilation_config=self.config.compilation_config,
            scheduler_config=SimpleNamespace(max_num_seqs=MAX_SEQS, max_num_batched_tokens=MAX_LEN),
            model_config=SimpleNamespace(max_model_len=MAX_LEN, attention_chunk_size=chunk, is_encoder_decoder=False),
            speculative_config=speculation if drafts else None,
        )
        builder = self.layers[0].get_attn_backend().get_builder_cls()
        self.builder = builder(SimpleNamespace(block_size=block_size), self.names, config, DEVICE)
        self.lengths = [0] * MAX_SEQS
        self.history = {name: torch.zeros(2, MAX_SEQS, MAX_LEN, KV_HEADS, DIM) for name in self.names}

    def new_layer(self, kind, **options):
        return kind(HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, **options)

    def new_cache(self, layer, pages, **placed):
        return torch.zeros(pages, self.block_size, KV_HEADS, DIM + layer.head_size_v, **placed).transpose(1, 2)

    def build(self, q_lens, causal=True, **fields):
        """Adds these tokens to the first requests."""
        self.spans = [(seq, self.lengths[seq], self.lengths[seq] + n) for seq, n in enumerate(q_lens)]
        table, size = self.table.tolist(), self.block_size
        slots = [table[seq][i // size] * size + i % size for seq, start, end in self.spans for i in range(start, end)]
        self.lengths[: len(q_lens)] = [end for _, _, end in self.spans]
        starts = ints([0, *q_lens]).cumsum(0, dtype=torch.int32)
        batch = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            seq_lens=ints(self.lengths[: len(q_lens)]),
            seq_lens_cpu_upper_bound=torch.tensor(self.lengths[: len(q_lens)], dtype=torch.int32),
            num_reqs=len(q_lens),
            num_actual_tokens=sum(q_lens),
            max_query_len=max(q_lens),
            max_seq_len=max(self.lengths),
            block_table_tensor=self.table[: len(q_lens)],
            slot_mapping=ints(slots, torch.int64),
            causal=causal if isinstance(causal, bool) else ints(causal, torch.bool),
            **fields,
        )
        return self.builder.build(0, batch)

    def check_step(self, q_lens, causal=True, padding=0, metadata=None):
        metadata = metadata or self.build(q_lens, causal)
        slots = dict.fromkeys(self.names, metadata.slot_mapping)
        for name, layer, options in zip(self.names, self.layers, self.options, strict=True):
            qkv = torch.randn(sum(q_lens) + padding, HEADS + 2 * KV_HEADS, DIM).to(DEVICE, self.dtype)
            q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
            v = v[..., : layer.head_size_v]
            with set_forward_context(dict.fromkeys(self.names, metadata), self.config, slot_mapping=slots):
                out = layer(q, k, v).view(len(q), HEADS, -1).cpu()
            history, row = self.history[layer.kv_sharing_target_layer_name or name], 0
            for seq, start, end in self.spans:
                rows, row = slice(row, row + end - start), row + end - start
                if not layer.kv_sharing_target_layer_name:
                    history[0, seq, start:end] = self.as_stored(k[rows], layer._k_scale)
                    history[1, seq, start:end, :, : v.shape[-1]] = self.as_stored(v[rows], layer._v_scale)
                keys, values = history[:, seq, :end]
                is_causal = causal if isinstance(causal, bool) else causal[seq]
                expected = plain_attention(q[rows].cpu(), keys, values[..., : v.shape[-1]], is_causal, **options)
                tolerance = 1e-4 if self.dtype == torch.float32 else 4 * torch.finfo(self.dtype).eps
                torch.testing.assert_close(out[rows].double(), expected, atol=tolerance, rtol=tolerance)

    def as_stored(self, rows, scale):
        scale = scale.view(-1, 1)
        return ((rows.float() / scale).to(FP8[self.kv]).float() * scale if self.kv in FP8 else rows).cpu()

    def check_serving(self):
        self.check_step([20, 3])
        self.check_step([1, 30, 7, 0], padding=10)
        self.check_step([1, 1, 1, 0], padding=5)


class LatentModel(Model):
    """One layer of latent attention, against the keys and values that its latents stand for."""

    def __init__(self, rank, rotary, **options):
        self.rank, self.rotary = rank, rotary
        super().__init__({}, kind=MLAAttention, **options)
        self.rows = torch.zeros(MAX_SEQS, MAX_LEN, rank + rotary)

    def new_layer(self, kind, **options):
        projection = torch.nn.Linear(self.rank, HEADS * 2 * DIM, bias=False).requires_grad_(False)
        layer = kind(HEADS, SCALE, DIM, self.rotary, DIM, None, self.rank, projection, **options)
        self.up = projection.weight.view(HEADS, 2, DIM, self.rank)
        layer.W_UK_T, layer.W_UV = self.up[:, 0], self.up[:, 1].transpose(1, 2)
        layer._k_scale.fill_(0.125 if self.kv in FP8 else 1)
        return layer

    def new_cache(self, layer, pages, **placed):
        return torch.zeros(pages, self.block_size, layer.head_size, **placed)

    def check_step(self, q_lens, padding=0):
        metadata, (name,), (layer,) = self.build(q_lens), self.names, self.layers
        count = sum(q_lens) + padding
        q = torch.randn(count, HEADS, DIM + self.rotary).to(DEVICE, self.dtype)
        new = torch.randn(count, 1, self.rank + self.rotary).to(DEVICE, self.dtype)
        with set_forward_context({name: metadata}, self.config, slot_mapping={name: metadata.slot_mapping}):
            out = layer(q, new[:, 0, : self.rank], new[..., self.rank :], (count, HEADS * DIM)).view(count, HEADS, DIM)
        parts = (x[: sum(q_lens)].split(q_lens) for x in (q.cpu(), new, out.cpu()))
        for (seq, start, end), queries, rows, got in zip(self.spans, *parts, strict=True):
            self.rows[seq, start:end] = self.as_stored(rows, layer._k_scale)[:, 0]
            latents, rotary = self.rows[seq, :end].double().split([self.rank, self.rotary], -1)
            k, v = torch.einsum("hsdr,tr->sthd", self.up.cpu().double(), latents)
            k = torch.cat([k, rotary[:, None].expand(-1, HEADS, -1)], -1)
            tolerance = 1e-4 if self.dtype == torch.float32 else 4 * torch.finfo(self.dtype).eps
            torch.testing.assert_close(
                got.double(), plain_attention(queries, k, v, True), atol=tolerance, rtol=tolerance
            )


@pytest.mark.parametrize(
    ("rotary", "kv", "dtype"),
    [(64, "auto", torch.bfloat16), (64, "fp8", torch.float16), (0, "fp8_e5m2", torch.float32)],
)
def test_latent_attention(rotary, kv, dtype):
    model = LatentModel(512, rotary, kv=kv, dtype=dtype, drafts=2)
    model.check_serving()
    model.check_step([3, 3, 1, 3])


def test_layers_that_share_a_table_keep_their_own_options():
    sinks = torch.tensor([0.5, -1.0, 3.0, 0.0], dtype=torch.bfloat16, device=DEVICE)
    model = Model(
        {},
        {"per_layer_sliding_window": 5},
        {"logits_soft_cap": 1.5},
        {"alibi_slopes": [0.5, 0.25, 0.125, 0.0625]},
        {"sinks": sinks},
        {"kv_sharing_target_layer_name": "layers.0"},
    )
    model.check_serving()
    assert len(model.build([1]).plans) == 4


@pytest.mark.parametrize("block_size", [1, 7, 48])
def test_any_block_size(block_size):
    Model({}, block_size=block_size, dtype=torch.bfloat16).check_serving()


def test_values_with_a_head_size_of_their_own():
    Model({"head_size_v": 16}).check_serving()


@pytest.mark.parametrize(("kv", "per_head"), [("fp8", False), ("fp8", True), ("fp8_e5m2", False)])
def test_fp8_with_scales(kv, per_head):
    model = Model({}, kv=kv, dtype=torch.float16)
    (layer,) = model.layers
    layer._k_scale_float, layer._v_scale_float = 0.125, 4.0
    layer._k_scale = torch.tensor([0.125, 2**-6] if per_head else 0.125, device=DEVICE)
    layer._v_scale = torch.tensor([0.5, 4.0] if per_head else 4.0, device=DEVICE)
    model.check_serving()


@pytest.mark.parametrize("causal", [False, [True, False, True]], ids=["all", "some"])
def test_requests_that_are_not_causal(causal):
    model = Model({}, {"per_layer_sliding_window": 4})
    model.check_step([9, 2])
    model.check_step([6, 12, 7], causal)


def test_encoder_layers():
    Model({}, {"per_layer_sliding_window": 4}, kind=EncoderOnlyAttention).check_step([9, 1, 20, 0], False, padding=2)


def test_chunked_local_attention_makes_more_sequences_than_there_are_requests():
    model = Model({"attention_chunk_size": 4}, kind=ChunkedLocalAttention, block_size=2)
    model.check_step([3, 3, 3, 3])
    model.check_step([22, 22, 22, 30])


def test_cross_attention_stores_the_encoders_keys_once():
    model = Model({}, kind=CrossAttention)
    k, v = torch.randn(2, 25, KV_HEADS, DIM).to(DEVICE)
    lengths = ints([20, 5])
    for q_lens, new in ([2, 7], (k, v)), ([1, 1], (None, None)):
        metadata = model.build(q_lens, encoder_seq_lens=lengths, encoder_seq_lens_cpu=lengths.cpu().numpy())
        q = torch.randn(sum(q_lens), HEADS, DIM)
        with set_forward_context(dict.fromkeys(model.names, metadata), model.config, slot_mapping={}):
            out = model.layers[0](q.to(DEVICE), *new).view(q.shape).cpu()
        sequences = zip(q.split(q_lens), k.cpu().split([20, 5]), v.cpu().split([20, 5]), strict=True)
        expected = torch.cat([plain_attention(*sequence, causal=False) for sequence in sequences])
        torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=1e-4)


def test_a_drafter_changes_the_lengths_in_place():
    model = Model({}, drafts=2)
    model.check_step([17, 5])
    captured = model.build([1, 1])
    model.check_step([1, 1], metadata=captured)
    later = model.build([1, 0])
    for name in "query_start_loc", "seq_lens":
        getattr(captured, name).copy_(getattr(later, name))
    captured.slot_mapping = later.slot_mapping
    model.builder.build(0, SimpleNamespace(**vars(captured), num_reqs=1, block_table_tensor=model.table[1:]))
    model.builder.update_draft_decode_metadata(captured)
    model.check_step([1, 0], metadata=captured)


@pytest.mark.parametrize(
    ("graphs", "drafts", "captured", "replayed"),
    [("FULL", 0, [1, 1, 1], [2, 1, 0]), ("FULL_AND_PIECEWISE", 2, [3, 3], [1, 1]), ("FULL", 2, [3, 3], [5, 1])],
)
def test_a_batch_updates_the_plan_of_the_graph_that_it_replays(graphs, drafts, captured, replayed):
    model = Model({}, graphs=graphs, drafts=drafts)
    assert model.build(captured).plans is model.build(replayed).plans


def test_decode_steps_have_a_plan_of_their_own():
    model = Model({}, graphs="FULL_AND_PIECEWISE")
    assert model.build([1, 1]).plans is not model.build([2, 1]).plans


def test_reloaded_sinks_keep_their_address():
    sinks = torch.zeros(HEADS, dtype=torch.bfloat16, device=DEVICE)
    model = Model({"sinks": sinks})
    impl = model.layers[0].impl
    address = impl.sinks.data_ptr()
    sinks += 2
    impl.process_weights_after_loading(torch.float32)
    assert impl.sinks.data_ptr() == address
    model.check_step([5])


def test_a_cache_that_vllm_drops_is_freed():
    model = Model({})
    model.check_step([5])
    (layer,) = model.layers
    storage = weakref.ref(layer.kv_cache.untyped_storage())
    layer.kv_cache = layer.kv_cache.clone()
    gc.collect()
    assert storage() is None
    model.check_step([5])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 100}, "head_size"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "float16 cache"),
        ({"use_mla": True, "use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_pcp": True}, "PCP"),
        ({"device_capability": (7, 0)}, "compute capability"),
    ],
)
def test_what_it_cannot_serve_is_declared(change, reason):
    served = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 5, "has_sink": True}
    served |= {"use_mla": False, "use_sparse": False, "use_mm_prefix": False, "use_per_head_quant_scales": True}
    served |= {"device_capability": (9, 0), "attn_type": "decoder", "has_sliding_window": True, "use_non_causal": True}
    backend = AttentionBackendEnum[NAME].get_class()
    assert backend.validate_configuration(**served) == []
    (given,) = backend.validate_configuration(**served | change)
    assert reason in given


def test_the_flag_chooses_us(tmp_path):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(tmp_path), "--attention-backend", NAME])
    chosen = AttentionConfig(backend=EngineArgs.from_cli_args(parsed).attention_backend).backend
    assert chosen.get_class().__name__ == "BaracudaBackend"


def test_a_spawned_engine_can_unpickle_the_choice():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(AttentionBackendEnum[NAME]))
    assert printed.split()[-1].decode() == NAME
