"""Attention over keys and values that are sharded among the ranks of a torch.distributed group.

Every rank calls with the same queries and options and with its own shard, and every rank gets the whole result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import baracuda as bc

from ..dtypes import HostArray
from ..layouts import checked_int32, integer_array
from ..ops.attention.spec import UNBOUNDED, Options

__all__ = ["attention", "merge_across", "paged_attention"]

Shard = Literal["sequence", "heads"]


def merge_across(out: Tensor, lse: Tensor, *, group: Any = None, device: Any = None) -> tuple[Tensor, Tensor]:
    """The (out, lse) over all ranks' keys, from each rank's own. All ranks merge in one order, to the same bits."""
    merged: tuple[Tensor, Tensor] = bc.merge_states(_stacked(out, group), _stacked(lse, group), device=device)
    return merged


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, shard: Shard = "sequence", sizes: Any = None, group: Any = None, **options: Any
) -> Any:
    """`baracuda.attention` over the ranks' k and v, joined in rank order along the tokens or the heads.

    `sizes` lists each rank's number of tokens or of KV heads. Without it they are exchanged, and the host waits.
    """
    op = "distributed.attention"
    _check(op, (q, k, v), shard, options)
    run = partial(bc.attention, k=k, v=v)
    tokens, heads = _tokens_and_heads(k, options)
    if shard == "heads":
        return _by_heads(op, run, q, _all_sizes(op, [heads], sizes, q, group)[:, 0], group, options)
    batch = len(q) if q.ndim == 4 else 1
    kv_lens = partial(_all_sizes, op, [tokens] * batch, sizes, q, group)
    return _by_sequence(op, run, q, np.full(batch, q.shape[-3]), kv_lens, group, options)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    table: bc.PageTable,
    q_lens: Any = None,
    *,
    shard: Shard = "sequence",
    sizes: Any = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """`baracuda.paged_attention` where each rank's pool and table hold a stretch of every sequence, or some heads.

    `sizes` is each rank's `table.lengths`, [ranks, seqs], or its number of KV heads.
    """
    op = "distributed.paged_attention"
    _check(op, (q, k_pages, v_pages), shard, options)
    if not isinstance(table, bc.PageTable):
        raise bc.InvalidInput(f"{op}: expected a PageTable, got {type(table).__name__}")
    run = partial(bc.paged_attention, k_pages=k_pages, v_pages=v_pages, table=table, q_lens=q_lens)
    if shard == "heads":
        heads = _tokens_and_heads(k_pages, options)[1]
        return _by_heads(op, run, q, _all_sizes(op, [heads], sizes, q, group)[:, 0], group, options)

    def kv_lens() -> HostArray:
        if table.on_device:
            raise bc.InvalidInput(f"{op}: expected a table on the host, since these options depend on positions")
        return _all_sizes(op, table.lengths.tolist(), sizes, q, group)

    queries = np.ones(len(table), np.int32) if q_lens is None else integer_array(op, "q_lens", q_lens)
    if len(queries) != len(table):
        raise bc.InvalidInput(f"{op}: expected q_lens for {len(table)} sequences, got {len(queries)}")
    return _by_sequence(op, run, q, checked_int32(op, "q_lens", queries), kv_lens, group, options)


def _check(op: str, arrays: tuple[Any, ...], shard: str, options: dict[str, Any]) -> None:
    if shard not in ("sequence", "heads"):
        raise bc.InvalidInput(f"{op}: expected shard to be 'sequence' or 'heads', got {shard!r}")
    for name, array in zip("qkv", arrays, strict=True):
        if not isinstance(array, Tensor) or array.ndim not in (3, 4):
            raise bc.InvalidInput(f"{op}: expected {name} to be a torch tensor with 3 or 4 axes, got {array!r:.60}")
    # Collectives follow torch's current stream, and make the result.
    refused = ("out", "stream", *(("q_positions", "kv_positions") if shard == "sequence" else ()))
    for name in refused:
        if options.get(name) is not None:
            raise bc.InvalidInput(f"{op}: expected no {name}; attend locally and call merge_across for full control")


def _tokens_and_heads(k: Tensor, options: dict[str, Any]) -> tuple[int, int]:
    first, second = k.shape[-3:-1]
    return (second, first) if options.get("layout") == "HND" else (first, second)


def _stacked(own: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, on a new first axis."""
    stack = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(stack.unbind()), own.contiguous(), group)
    return stack


def _all_sizes(op: str, own: list[int], stated: Any, like: Tensor, group: Any) -> HostArray:
    """Every rank's `own`, [ranks, len(own)]."""
    if stated is None:
        return np.asarray(_stacked(like.new_tensor(own, dtype=torch.int64), group).cpu())
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    table = checked_int32(op, "sizes", integer_array(op, "sizes", stated, 2 if np.ndim(stated) == 2 else 1))
    table = table if table.ndim == 2 else table[:, None].repeat(len(own), 1)
    if len(table) != ranks or table[rank].tolist() != own:
        raise bc.InvalidInput(f"{op}: expected sizes for {ranks} ranks with {own} for rank {rank}, got {stated}")
    return table


def _by_sequence(
    op: str,
    run: Callable[..., Any],
    q: Tensor,
    q_lens: HostArray,
    kv_lens: Callable[[], HostArray],
    group: Any,
    options: dict[str, Any],
) -> Any:
    rank = dist.get_rank(group)
    parsed = Options.parse(op, {name: options[name] for name in options.keys() - {"device", "kernel", "out", "stream"}})
    if not isinstance(parsed.causal, bool):
        raise bc.InvalidInput(f"{op}: expected one causal for all sequences, since their keys are sharded")
    # A lone query is the newest token, so causality hides nothing from it, and plain decode needs no lengths.
    right = UNBOUNDED if q_lens.max(initial=0) <= 1 else 0 if parsed.causal else parsed.reach[1]
    local = options | {"causal": False, "window_right": None, "return_lse": True}
    if rank:  # The sinks are to join the denominator once.
        local["sinks"] = None
    by_distance = parsed.window_left != UNBOUNDED or parsed.alibi_slopes is not None or parsed.score_mod is not None
    if by_distance or right != UNBOUNDED:
        local |= _placed(q_lens, kv_lens(), rank, right, by_distance)
    out, lse = merge_across(*run(q, **local), group=group, device=options.get("device"))
    return (out, lse) if parsed.return_lse else out


def _placed(q_lens: HostArray, kv_lens: HostArray, rank: int, right: int, by_distance: bool) -> dict[str, Any]:
    """The options that put this rank's keys where they lie in the whole sequences."""
    before, own, after = kv_lens[:rank].sum(0), kv_lens[rank], kv_lens[rank + 1 :].sum(0)
    # Locally the queries align with this shard's end, so they see further right by the keys that follow it.
    # One window for all sequences lets the planner skip tiles, which positions do not.
    reach = np.unique(np.minimum(after + right, q_lens.max(initial=0)))
    if not by_distance and len(reach) == 1:
        return {"window_right": int(reach[0])}
    return {
        "window_right": right,
        "q_positions": [np.arange(end - n, end) for end, n in zip(before + own + after, q_lens, strict=True)],
        "kv_positions": [np.arange(start, start + n) for start, n in zip(before, own, strict=True)],
    }


def _by_heads(
    op: str, run: Callable[..., Any], q: Tensor, kv_heads: HostArray, group: Any, options: dict[str, Any]
) -> Any:
    heads, rank = q.shape[-2], dist.get_rank(group)
    if kv_heads.min() < 1 or heads % kv_heads.sum():
        raise bc.InvalidInput(f"{op}: expected KV heads on each rank that in all divide {heads}, got {kv_heads}")
    counts = (kv_heads * (heads // kv_heads.sum())).tolist()
    first = sum(counts[:rank])
    own, local = slice(first, first + counts[rank]), dict(options)
    for name in ("sinks", "alibi_slopes"):
        if options.get(name) is not None:
            if len(options[name]) != heads:
                raise bc.InvalidInput(f"{op}: expected {name} for all {heads} heads, got {len(options[name])}")
            local[name] = options[name][own]
    if (q_scale := options.get("q_scale")) is not None and np.ndim(q_scale) and np.shape(q_scale)[-1] > 1:
        q_scale = torch.as_tensor(q_scale)
        if q_scale.shape[-1] not in (heads, kv_heads.sum()):
            raise bc.InvalidInput(f"{op}: expected q_scale for all {heads} heads, got shape {tuple(q_scale.shape)}")
        share = heads // q_scale.shape[-1]
        local["q_scale"] = q_scale[..., own.start // share : own.stop // share]
    if (score_mod := options.get("score_mod")) is not None:
        local["score_mod"] = lambda score, head, q_pos, kv_pos: score_mod(score, head + first, q_pos, kv_pos)

    def joined(part: Tensor) -> Tensor:
        # A collective takes tensors of one shape.
        padded = torch.nn.functional.pad(part, (0, 0, 0, max(counts) - counts[rank]))
        return torch.cat([x[..., :n, :] for x, n in zip(_stacked(padded, group), counts, strict=True)], -2)

    result = run(q[..., own, :], **local)
    return (joined(result[0]), joined(result[1][..., None])[..., 0]) if options.get("return_lse") else joined(result)
