"""Block-sparse attention. As in FlashInfer, a row of blocks is a sequence, and its blocks are that sequence's pages.

So `causal` counts only the keys that a row lists, and takes the row's queries for the last of them.
"""

from typing import Any

import numpy as np
from torch import Tensor

import baracuda as bc

from ...layouts import integer_array, whole_number
from ._conventions import all_scales, custom_masks, fp8_scales, lengths, on_host, output_dtype, refuse, score_options
from ._deprecated import Forward


class _SparseWrapper(Forward):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer, "NHD", backend, False)

    def _check_rows(self, name: str, x: Tensor, expected: tuple[int, ...]) -> None:
        """`expected` is the shape less its last axis."""
        if self._plan is None:
            raise bc.InvalidInput(f"{self._op}: expected plan() before run()")
        if x.shape[:-1] != expected:
            shape = ", ".join(map(str, expected))
            raise bc.InvalidInput(f"{self._op}: expected {name} of shape [{shape}, head_dim], got {list(x.shape)}")


class BlockSparseAttentionWrapper(_SparseWrapper):
    """M queries over N keys, in blocks of R x C that are listed as compressed sparse rows."""

    M = N = R = C = 0

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
    ) -> None:
        """`mask`, booleans [blocks, R, C], hides elements within the listed blocks, and replaces `causal`."""
        op = self._op
        refuse(op, block_mask=block_mask)
        M, N = whole_number(op, "M", M), whole_number(op, "N", N)
        R, C = whole_number(op, "R", R, 1), whole_number(op, "C", C, 1)
        offsets = on_host(indptr)
        blocks, q_lens = lengths(op, "indptr", offsets), np.minimum(R, M - np.arange(0, M, R))
        if len(blocks) != len(q_lens):
            raise bc.InvalidInput(f"{op}: expected indptr for {len(q_lens)} rows of blocks, got {len(blocks)}")
        if N % C:
            raise bc.InvalidInput(f"{op}: expected N to be a multiple of C={C}, got {N}")
        table = bc.PageTable.from_csr(offsets, on_host(indices), np.full(len(blocks), C), C)
        if table.max_page >= N // C:
            raise bc.InvalidInput(f"{op}: expected indices below N / C = {N // C}, got {table.max_page}")
        flat = None if mask is None else self._row_major(mask, offsets, q_lens, (len(indices), R, C))
        masks = custom_masks(op, flat, packed_mask, q_lens, blocks * C)
        causal = causal and masks is None
        self._adopt(
            table,
            q_lens,
            masks,
            output_dtype(op, "o_data_type", o_data_type),
            num_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=q_data_type,
            kv_dtype=kv_data_type,
            **score_options(op, num_qo_heads, causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale),
        )
        self.M, self.N, self.R, self.C = M, N, R, C

    def _row_major(self, mask: Tensor, offsets: Any, q_lens: Any, shape: tuple[int, int, int]) -> Any:
        """Each row of blocks as [queries, its keys], end to end."""
        if tuple(mask.shape) != shape:
            raise bc.InvalidInput(f"{self._op}: expected mask of shape {list(shape)}, got {list(mask.shape)}")
        rows = zip(np.split(on_host(mask), offsets[1:]), [*q_lens, 0], strict=True)
        return np.concatenate([blocks[:, :queries].swapaxes(0, 1).ravel() for blocks, queries in rows])

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """q is [M, heads, D], and k and v are [N, kv heads, D]. The output, or (output, base-2 lse)."""
        scales = all_scales(self._op, q, fp8_scales(self._op, q, scale_q, scale_k, scale_v), None, None, None)
        for name, x in (("k", k), ("v", v)):
            self._check_rows(name, x, (self.N, self._configuration.get("num_kv_heads", 0)))
        k, v = (x.unflatten(0, (self.N // self.C, self.C)) for x in (k, v))
        return self._run(q, k, v, out, lse, return_lse, **scales)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        with self._scoring(self._configuration.get("causal", False), pos_encoding_mode, -1, logits_soft_cap, sm_scale):
            return self.run(q, k, v, scale_q, scale_k, scale_v, return_lse=return_lse)


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """Blocks of any sizes, and a pattern for each KV head. The heads are laid end to end, as if they were one."""

    _q_rows = _kv_rows = (0, 0)

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
    ) -> None:
        """Booleans [kv heads, rows, columns], with the blocks' heights [kv heads, rows] and their widths."""
        op = self._op
        if pos_encoding_mode != "NONE":
            raise bc.Unsupported(f"{op}: pos_encoding_mode={pos_encoding_mode!r} is not supported")
        kv_heads = whole_number(op, "num_kv_heads", num_kv_heads, 1)
        if whole_number(op, "num_qo_heads", num_qo_heads, 1) % kv_heads:
            raise bc.InvalidInput(f"{op}: expected num_qo_heads to be a multiple of {kv_heads}, got {num_qo_heads}")
        heights = self._sizes("block_row_sz", block_row_sz, kv_heads)
        widths = self._sizes("block_col_sz", block_col_sz, kv_heads)
        listed, shape = np.asarray(on_host(block_mask_map)) != 0, (*heights.shape, widths.shape[1])
        if listed.shape != shape:
            raise bc.InvalidInput(f"{op}: expected block_mask_map of shape {list(shape)}, got {list(listed.shape)}")
        self._adopt(
            _table_of_blocks(listed, widths),
            heights.ravel(),
            None,
            None,
            num_heads=num_qo_heads // kv_heads,
            num_kv_heads=1,
            head_dim=head_dim,
            dtype=q_data_type,
            kv_dtype=kv_data_type,
            **score_options(op, num_qo_heads, causal, "NONE", -1, logits_soft_cap, sm_scale),
        )
        self._q_rows, self._kv_rows = (num_qo_heads, int(heights[0].sum())), (kv_heads, int(widths[0].sum()))

    def _sizes(self, name: str, given: Tensor, kv_heads: int) -> Any:
        sizes = integer_array(self._op, name, on_host(given), 2).astype(np.int64)
        if len(sizes) != kv_heads or sizes.min(initial=0) < 0 or np.ptp(sizes.sum(1)):
            expected = f"{kv_heads} rows of sizes, none negative, with one sum"
            raise bc.InvalidInput(f"{self._op}: expected {name} to be {expected}, got {sizes}")
        return sizes

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """q is [heads, queries, D], and k and v are [kv heads, keys, D]. The output, or (output, base-2 lse)."""
        for name, x, rows in (("q", q, self._q_rows), ("k", k, self._kv_rows), ("v", v, self._kv_rows)):
            self._check_rows(name, x, rows)
        for name, given, shape in (("out", out, q.shape), ("lse", lse, q.shape[:2])):
            if given is not None and given.shape != shape:
                raise bc.InvalidInput(f"{self._op}: expected {name} of shape {list(shape)}, got {list(given.shape)}")
        (kv_heads, keys), page_size = self._kv_rows, self._configuration["page_size"]
        grouped = q.unflatten(0, (kv_heads, len(q) // kv_heads)).transpose(1, 2)
        k, v = (x.reshape(kv_heads * keys // page_size, page_size, 1, x.shape[-1]) for x in (k, v))

        def heads_first(x: Tensor, given: Tensor | None) -> Tensor:
            x = x.unflatten(0, grouped.shape[:2]).transpose(1, 2).flatten(0, 1)
            return x.contiguous() if given is None else given.copy_(x)

        state = self._run(grouped.flatten(0, 1), k, v, None, None, True)
        out, lse = heads_first(state[0], out), heads_first(state[1], lse)
        return (out, lse) if return_lse else out

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        refuse(self._op, pos_encoding_mode=pos_encoding_mode != "NONE")
        with self._scoring(self._configuration.get("causal", False), "NONE", -1, logits_soft_cap, sm_scale):
            return self.run(q, k, v, return_lse=return_lse)


def _table_of_blocks(listed: Any, widths: Any) -> bc.PageTable:
    """A sequence for each head's each row, on the largest pages that every block is made of."""
    page_size = max(int(np.gcd.reduce(widths, axis=None)), 1)
    pages = widths // page_size
    firsts = pages.cumsum().reshape(pages.shape) - pages
    heads, _, columns = listed.nonzero()
    counts = pages[heads, columns]
    ids = np.repeat(firsts[heads, columns] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    indptr = np.append(0, (listed * pages[:, None]).sum(-1).cumsum())
    return bc.PageTable.from_csr(indptr, ids, np.full(len(indptr) - 1, page_size), page_size)
