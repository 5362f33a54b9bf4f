"""Attention with its options combined, over dense, ragged and paged keys."""

from typing import Any

import numpy as np

import baracuda as bc

from .problem import FLOATS, Dice, Draw, Expected, HostArray, Planning, Problem, describe, near

_CHECKED_QUERIES = 24
# The reference takes a sequence and a head at a time.
_CHECKED_HEADS = 1024
_MASK_BLOCK = (48, 80)


def _ripple(score: Any, head: Any, q_pos: Any, kv_pos: Any) -> Any:
    return np.where((q_pos - kv_pos) % 5 == 3, -np.inf, score + (kv_pos + head) % 3 / 2)


def _options(form: Dice, heads: int) -> dict[str, Any]:
    offered = {
        "window_left": form.pick(0, 70, 1000),
        "soft_cap": 5.0,
        "alibi_slopes": np.geomspace(2**-4, 2**-10, heads, dtype=np.float32),
        "sinks": np.linspace(-1, 6, heads, dtype=np.float32),
        "score_mod": _ripple,
        "batch_invariant": True,
    }
    return {"causal": form.chance(0.7)} | {name: value for name, value in offered.items() if form.chance(0.2)}


def _mask(dice: Dice, queries: int, keys: int) -> HostArray:
    """Blocks that are empty, full or speckled."""
    rows, columns = _MASK_BLOCK
    kinds = dice.rng.choice(np.array([0, 0, 3, 7, 7], np.int8), (queries // rows + 1, keys // columns + 1))
    speckles = (np.arange(queries)[:, None] % 7).astype(np.int8) + (np.arange(keys) % 7).astype(np.int8)
    return np.asarray(speckles % 7 < kinds.repeat(rows, axis=0).repeat(columns, axis=1)[:queries, :keys])


class _Attention:
    def __init__(self, draw: Draw) -> None:
        form, shape, values, elements = draw
        self.keys = form.pick("dense", "ragged", "paged", "paged", "device-table", "cascade")
        self.dtype, self.kv_heads = form.pick(*FLOATS, "bfloat16"), form.pick(1, 2, 3, 8)
        self.heads = self.kv_heads * form.pick(1, 2, 4, 4, 7 if self.kv_heads < 8 else 8)
        self.dim, self.v_dim = form.pick(*[(dim, dim) for dim in (64, 64, 128, 128, 128, 40, 96, 256)], (192, 128))
        self.kv_dtype = form.pick(self.dtype, self.dtype, self.dtype, "float8_e4m3fn", "int8")
        self.page_size = 1 if self.keys in ("dense", "ragged") else form.pick(16, 16, 64, 1, 24)
        self.options = _options(form, self.heads)
        masked = form.chance(0.25) and self.keys != "device-table"

        self.max_seqs = shape.size(1, min(elements >> 12, 400))
        self.max_queries = shape.size(self.max_seqs, elements // (self.heads * self.dim))
        max_keys = min(elements // (self.kv_heads * self.dim), (1 << 24 if masked else 1 << 28) // self.max_queries)
        # Each sequence may end in a page that is partly used, and page 0 is in none.
        self.num_pages = shape.size(1, max_keys // self.page_size) + self.max_seqs + 1
        batch = shape if self.keys == "dense" else values
        self._draw_batch(batch)
        lens = list(zip(self.q_lens.tolist(), self.kv_lens.tolist(), strict=True))
        self.visible = None
        if masked:
            self.visible = (
                [_mask(batch, *lens[0])] * len(lens) if self.keys == "dense" else [_mask(batch, *n) for n in lens]
            )
        self.masks = self.visible and {"mask": [bc.BlockMask.from_dense(x, _MASK_BLOCK) for x in self.visible]}
        self.arrays = self._draw_arrays(values)

    def _draw_batch(self, dice: Dice) -> None:
        """Lengths, and the slots of each sequence's keys."""
        count, size = dice.size(1, self.max_seqs), self.page_size
        capacity = (self.num_pages - 1 - count) * size
        shared = dice.size(1, capacity // size) // 2 if self.keys == "cascade" else 0
        if self.keys == "dense":
            self.q_lens, self.kv_lens = np.full(count, self.max_queries // count), np.full(count, capacity // count + 1)
        else:
            prefills = dice.shares(dice.size(1, self.max_queries), count)
            short = np.minimum(prefills, dice.pick(1, 1, 5))
            self.q_lens = np.where(dice.rng.random(count) < dice.pick(0, 0.3, 1, 1), prefills, short)
            self.kv_lens = shared * size + dice.shares(dice.size(1, capacity - shared * size), count)
        ids = np.arange(self.num_pages)
        if self.keys not in ("dense", "ragged"):
            ids = dice.rng.permutation(ids[1:])
        own = np.split(ids[shared:], np.cumsum((self.kv_lens + size - 1) // size - shared))[:-1]
        self.pages = [np.concatenate([ids[:shared], pages]) for pages in own]
        self.slots = [
            (pages[:, None] * size + np.arange(size)).ravel()[:length]
            for pages, length in zip(self.pages, self.kv_lens, strict=True)
        ]
        self.max_pages = self.num_pages * (self.max_seqs if self.keys in ("cascade", "device-table") else 1)

    def _draw_arrays(self, dice: Dice) -> dict[str, HostArray]:
        """K and V are [slots, heads, D], with NaN wherever no sequence has a key."""
        arrays = {"q": dice.normal((self.max_queries, self.heads, self.dim), self.dtype, 2)}
        shape, used = (self.num_pages * self.page_size, self.kv_heads), np.unique(np.concatenate(self.slots))
        for name, dim in ("k", self.dim), ("v", self.v_dim):
            if self.kv_dtype == "int8":
                arrays[name] = dice.rng.integers(-127, 128, (*shape, dim), np.int8)
                arrays[f"{name}_scale"] = np.full(shape, np.nan, "bfloat16")
                arrays[f"{name}_scale"][used] = dice.rng.uniform(0.005, 0.02, (len(used), self.kv_heads))
            else:
                arrays[name] = np.full((*shape, dim), np.array(np.nan, self.kv_dtype))
                arrays[name][used] = dice.normal((len(used), self.kv_heads, dim), self.kv_dtype)
        if self.keys == "device-table":
            arrays["table"] = np.full((self.max_seqs, self.num_pages), 2**31 - 1, np.int32)
            for row, pages in zip(arrays["table"], self.pages, strict=False):
                row[: len(pages)] = pages
            arrays["lengths"] = np.pad(self.kv_lens, (0, self.max_seqs - len(self.kv_lens))).astype(np.int32)
        return arrays

    def _stored(self, arrays: dict[str, bc.Array], *leading: int) -> tuple[bc.Array, bc.Array, dict[str, bc.Array]]:
        """K, V and their scales, with the slots as these axes."""
        slots = int(np.prod(leading))
        stored = {name: x[:slots].reshape(*leading, *x.shape[1:]) for name, x in arrays.items() if name[0] in "kv"}
        return stored.pop("k"), stored.pop("v"), stored

    def _table(self, arrays: dict[str, bc.Array]) -> Any:
        if self.keys == "device-table":
            count = len(self.kv_lens)
            return bc.PageTable.from_block_table(arrays["table"][:count], arrays["lengths"][:count], self.page_size)
        return self.kv_lens if self.keys == "ragged" else bc.PageTable(self.pages, self.kv_lens, self.page_size)

    def call(self, arrays: dict[str, bc.Array], **where: Any) -> Any:
        q, options = arrays["q"][: self.q_lens.sum()], self.options | (self.masks or {}) | where | {"return_lse": True}
        if self.keys == "dense":
            k, v, scales = self._stored(arrays, len(self.kv_lens), self.kv_lens[0])
            out, lse = bc.attention(q.reshape(len(k), -1, *q.shape[1:]), k, v, **scales, **options)
            return out.reshape(-1, *out.shape[2:]), lse.reshape(-1, self.heads)
        if self.keys == "ragged":
            k, v, scales = self._stored(arrays, self.kv_lens.sum())
            return bc.ragged_attention(q, k, v, self.q_lens, self.kv_lens, **scales, **options)
        k, v, scales = self._stored(arrays, self.num_pages, self.page_size)
        op = bc.cascade_attention if self.keys == "cascade" else bc.paged_attention
        return op(q, k, v, self._table(arrays), self.q_lens, **scales, **options)

    def build(self, device: bc.Device) -> bc.AttentionPlan:
        """For a batch of one short sequence, so that only its capacities make room for the others."""
        first: Any = [1] if self.keys == "ragged" else bc.PageTable([[1]], [1], self.page_size)
        if self.keys == "device-table":
            first = bc.PageTable.from_block_table(
                device.zeros((1, 1), "int32"), device.zeros(1, "int32"), self.page_size
            )
        extras: dict[str, Any] = {} if self.keys == "ragged" else {"max_pages": self.max_pages}
        if self.masks:
            extras["mask"] = bc.masks.dense(1)
        if self.keys == "cascade":
            extras["cascade"] = True
        return bc.AttentionPlan(
            first,
            [1],
            num_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.dim,
            v_head_dim=self.v_dim,
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            max_seqs=self.max_seqs,
            max_q_tokens=self.max_queries,
            return_lse=True,
            device=device,
            **extras,
            **self.options,
        )

    def update(self, plan: bc.AttentionPlan, arrays: dict[str, bc.Array], **where: Any) -> None:
        plan.update(self._table(arrays), self.q_lens, **(self.masks or {}), **where)

    def run(self, plan: bc.AttentionPlan, arrays: dict[str, bc.Array], **where: Any) -> Any:
        k, v, scales = self._stored(arrays, self.num_pages, *([] if self.keys == "ragged" else [self.page_size]))
        return plan.run(arrays["q"], k, v, **scales, **where)

    def expected(self, dice: Dice) -> list[Expected]:
        """Some queries of some sequences. Their positions stand in for the rows that are left out."""
        starts, arrays = np.cumsum([0, *self.q_lens]), self.arrays
        options: dict[str, Any] = self.options | {
            "causal": False,
            "window_right": 0 if self.options["causal"] else None,
        }
        expected, asking = [Expected(0, slice(starts[-1], None), 0)], np.flatnonzero(self.q_lens)
        for seq in asking[dice.rows(len(asking), _CHECKED_HEADS // self.heads)]:
            rows = dice.rows(self.q_lens[seq], max(_CHECKED_QUERIES, 256 // len(asking)))
            own: dict[str, Any] = {name: x[self.slots[seq]] for name, x in arrays.items() if name[0] in "kv"}
            own["q_positions"] = self.kv_lens[seq] - self.q_lens[seq] + rows
            if self.visible:
                own["mask"] = bc.BlockMask.from_dense(self.visible[seq][rows], _MASK_BLOCK)
            at = starts[seq] + rows
            out, lse = bc.reference.attention(arrays["q"][at], return_lse=True, **own, **options)
            allowed = near(1, at, lse, "float32").allowed + 1e-2
            expected += [near(0, at, out, self.dtype, 2), Expected(1, at, lse, allowed)]
        return expected


def attention(draw: Draw) -> Problem:
    made = _Attention(draw)
    fields = ("keys", "dtype", "kv_dtype", "heads", "kv_heads", "dim", "v_dim", "page_size", "max_seqs", "max_queries")
    label = describe(
        "attention",
        **{name: getattr(made, name) for name in fields},
        options=",".join(name for name, value in (made.options | (made.masks or {})).items() if value is not False),
    )
    planning = None if made.keys == "dense" else Planning(made.build, made.update, made.run)
    return Problem(label, made.arrays, made.call, made.expected(draw.values), planning)
