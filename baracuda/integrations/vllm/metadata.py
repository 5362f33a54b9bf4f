"""A step's batch, planned once for all the layers that share a block table."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

import baracuda as bc


class LayerConfig(NamedTuple):
    """`AttentionPlan`'s arguments that belong to a layer. Layers that agree in them share their plans."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    scale: float
    window_left: int | None
    window_right: int | None
    soft_cap: float | None
    alibi_slopes: tuple[float, ...] | None


Plans = dict[LayerConfig, bc.AttentionPlan]


@dataclass
class BaracudaMetadata:
    """Beside the plans, these have the names of vLLM's own backends, since parts of vLLM read them."""

    plans: Plans
    max_q_tokens: int
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor

    # To a layer of latent attention, all tokens are decodes.
    num_prefills = 0
    prefill = None

    @property
    def num_decodes(self) -> int:
        return len(self.query_start_loc) - 1

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens

    @property
    def decode(self) -> "BaracudaMetadata":
        return self


class Capacity(NamedTuple):
    """The batches that a plan takes."""

    max_seqs: int
    max_q_tokens: int
    max_q_len: int


def capacities(config: Any, is_paged: bool) -> list[Capacity]:
    """One for decode steps, whose plan launches fewer kernels, and then one for every batch.

    A graph holds the plan that its capture chose, so each batch that replays it must choose the same. That holds for
    vLLM's decode graphs, since the first takes all that they do. A graph for mixed batches may be captured on a batch
    that looks like a decode, so with such graphs there is no choice.
    """
    scheduler, speculation, compilation = config.scheduler_config, config.speculative_config, config.compilation_config
    seqs = scheduler.max_num_seqs
    tokens = max(scheduler.max_num_batched_tokens, compilation.max_cudagraph_capture_size or 0)
    decode_len = 1
    if speculation is not None:
        decode_len += speculation.num_speculative_tokens + speculation.max_num_new_slots_for_drafting
        # A drafter adds tokens of its own to a full batch.
        tokens += seqs * decode_len
    if chunk := config.model_config.attention_chunk_size:
        # Chunked local attention makes a sequence of each chunk that a request touches.
        seqs = 2 * seqs + tokens // chunk
    general = Capacity(seqs, tokens, tokens)
    if not is_paged or compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return [general]
    return [Capacity(seqs, seqs * decode_len, decode_len), general]


def _max_table_width(config: Any, page_size: int) -> int:
    """No sequence has more pages than this. vLLM pads its rows by up to 128."""
    model = config.model_config
    tokens = max(model.max_model_len, model.attention_chunk_size or 0)
    if model.is_encoder_decoder:
        encoder_tokens = config.scheduler_config.max_num_encoder_input_tokens
        tokens = max(tokens, encoder_tokens, getattr(model.hf_config, "max_source_positions", 0))
    return int(cdiv(tokens, page_size)) + 128


class BaracudaMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """Holds the plans of a group of layers. Everything is compiled here, while vLLM starts."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        # vLLM groups layers by their kind and by the shape of their cache, so one speaks for all in those.
        first = layers[0]
        self._configs = list(dict.fromkeys(layer.impl.config for layer in layers))
        self._v_head_dim, self._is_paged = first.impl.head_size_v(first), first.impl.is_paged
        self._capacities = capacities(vllm_config, self._is_paged)
        self._page_size = kv_cache_spec.block_size
        self._table_width = _max_table_width(vllm_config, self._page_size)
        self._q_lens = torch.zeros(self._capacities[-1].max_seqs, dtype=torch.int32, device=device)
        self._device = bc.device(str(self._q_lens.device))
        self._plans: dict[bool | None, list[Plans]] = {}
        self._plans_for(first.impl.is_causal)
        if self._is_paged:
            self._compile_append(*first.impl.appended_sizes(first))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> BaracudaMetadata:
        batch = common_attn_metadata
        causal = batch.causal if self._is_paged else False
        decode = self._capacities[0]
        is_decode = batch.max_query_len <= decode.max_q_len and batch.num_actual_tokens <= decode.max_q_tokens
        chosen = 0 if is_decode else -1
        metadata = BaracudaMetadata(
            self._plans_for(None if isinstance(causal, Tensor) else causal)[chosen],
            self._capacities[chosen].max_q_tokens,
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.query_start_loc[: batch.num_reqs + 1],
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            causal,
        )
        self._update(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: BaracudaMetadata) -> None:
        """A drafter has changed the lengths in place. Its graph captures this."""
        self._update(metadata)

    def _update(self, metadata: BaracudaMetadata) -> None:
        """Queues the planning kernel. The lengths are the device's, since the host knows only bounds for them."""
        starts = metadata.query_start_loc
        count = starts.shape[0] - 1
        q_lens = torch.sub(starts[1:], starts[:-1], out=self._q_lens[:count])
        keys = self._keys(metadata.block_table[:count, : self._table_width], metadata.seq_lens[:count], q_lens)
        options = {"causal": metadata.causal[:count].bool()} if isinstance(metadata.causal, Tensor) else {}
        stream = self._stream()
        for plan in metadata.plans.values():
            plan.update(keys, q_lens, stream=stream, **options)

    def _keys(self, block_table: Tensor, seq_lens: Tensor, q_lens: Tensor) -> Any:
        """An encoder has no cache: its keys are the step's own tokens."""
        return bc.PageTable.from_block_table(block_table, seq_lens, self._page_size) if self._is_paged else q_lens

    def _stream(self) -> Any:
        return torch.cuda.current_stream(self.device) if self._device.backend == "cuda" else None

    def _plans_for(self, causal: bool | None) -> list[Plans]:
        """The plans of each capacity. With None, each request says whether it is causal.

        Only a batch tells that a decoder is not causal. Its plans are then made at vLLM's first trial step.
        """
        if causal not in self._plans:
            self._plans[causal] = [
                {config: self._new_plan(config, capacity, causal) for config in self._configs}
                for capacity in self._capacities
            ]
        return self._plans[causal]

    def _new_plan(self, config: LayerConfig, capacity: Capacity, causal: bool | None) -> bc.AttentionPlan:
        empty = torch.zeros(1, dtype=torch.int32, device=self.device)
        return bc.AttentionPlan(
            self._keys(empty[None], empty, empty),
            empty,
            **config._asdict(),
            v_head_dim=self._v_head_dim,
            causal=empty.bool() if causal is None else causal,
            max_seqs=capacity.max_seqs,
            max_q_tokens=capacity.max_q_tokens,
            max_q_len=capacity.max_q_len,
            max_pages=capacity.max_seqs * self._table_width if self._is_paged else None,
            device=self._device,
            stream=self._stream(),
        )

    def _compile_append(self, k_size: int, v_size: int) -> None:
        """An append that stores nothing, since vLLM's trial steps need not reach one."""
        config = self._configs[0]
        k, v, k_pages, v_pages = (
            torch.empty((*outer, config.num_kv_heads, size), dtype=dtype, device=self.device) if size else None
            for outer, dtype in (((1,), config.dtype), ((1, 1), config.kv_dtype))
            for size in (k_size, v_size)
        )
        bc.append_kv(k, v, k_pages, v_pages, torch.full((1,), -1, device=self.device), device=self._device)
