"""An attention problem, random inputs for it, and the float64 check that every implementation must pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda.arithmetic import ceil_div

from .data import Random, default_dtype, input_sets, to_numpy
from .timing import Run, device_us, torch_us
from .workload import expect_close, spread

MASK_BLOCK = 128
# Steps with no more queries a sequence than this have a plan of their own in a server.
_MAX_DRAFT_TOKENS = 16
_SERVER_CONTEXT = 32_768  # Plans and device tables have table_width for this many tokens in each sequence.


@dataclass(frozen=True)
class Problem:
    """Shapes and options. With no `page_size`, the sequences' keys are packed one after another."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    device: str = "cuda"
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    latent_dim: int | None = None  # With this, V is that many leading lanes of K.
    page_size: int | None = 16
    kv_dtype: str | None = None
    fp8_queries: bool = False
    causal: bool = True
    window: int | None = None
    block_density: float | None = None  # Of one sequence's mask, besides its diagonal blocks.
    shared_prefix: int = 0  # Tokens, in whole pages, that all sequences start with; served by cascade.
    soft_cap: float | None = None
    kernel: str | None = None
    device_metadata: bool = False  # The block table and both kinds of lengths are device arrays.

    @cached_property
    def pages(self) -> list[NDArray[np.int32]]:
        """Each sequence's page ids, shuffled over the pool."""
        assert self.page_size
        shared = self.shared_prefix // self.page_size
        own = ceil_div(np.array(self.kv_lens), self.page_size) - shared
        ids = np.random.default_rng(0).permutation(shared + own.sum()).astype(np.int32)
        return [np.concatenate([ids[:shared], part]) for part in np.split(ids[shared:], np.cumsum(own)[:-1])]

    @cached_property
    def csr(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """The pages as (indptr, indices, last_page_len)."""
        assert self.page_size
        last = (np.array(self.kv_lens, np.int32) - 1) % self.page_size + 1
        return offsets([len(pages) for pages in self.pages]), np.concatenate(self.pages), last

    @property
    def table_width(self) -> int:
        """The pages that a server would allow a sequence."""
        assert self.page_size
        return ceil_div(max(_SERVER_CONTEXT, *self.kv_lens), self.page_size)

    @cached_property
    def block_table(self) -> NDArray[np.int32]:
        width = self.table_width if self.device_metadata else max(map(len, self.pages))
        return np.stack([np.pad(pages, (0, width - len(pages))) for pages in self.pages])

    @cached_property
    def kept_blocks(self) -> NDArray[np.bool_]:
        assert self.block_density is not None
        side = self.kv_lens[0] // MASK_BLOCK
        return (np.random.default_rng(0).random((side, side)) < self.block_density) | np.eye(side, dtype=bool)

    @property
    def v_head_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def kv_shape(self) -> tuple[int, ...]:
        tokens = (int(self.csr[1].max()) + 1, self.page_size) if self.page_size else (sum(self.kv_lens),)
        return (*tokens, self.kv_heads, self.head_dim)

    @property
    def kv_bytes(self) -> int:
        """What a run must read of K and V."""
        tokens = sum(self.kv_lens) - self.shared_prefix * (len(self.kv_lens) - 1)
        return (1 if self.latent_dim else 2) * tokens * self.kv_heads * self.head_dim * (1 if self.kv_dtype else 2)

    @property
    def flops(self) -> int:
        """Of the two products, over visible pairs only."""
        if self.block_density is not None:
            pairs = int(self.kept_blocks.sum()) * MASK_BLOCK**2
        else:
            ranges = [self._key_range(seq, np.arange(count)) for seq, count in enumerate(self.q_lens)]
            pairs = sum(int((stop - start).sum()) for start, stop in ranges)
        return 2 * self.heads * (self.head_dim + self.v_head_dim) * pairs

    def visible_keys(self, seq: int, query: int) -> NDArray[Any]:
        start, stop = self._key_range(seq, np.array(query))
        keys = np.arange(int(start), int(stop))
        return keys if self.block_density is None else keys[self.kept_blocks[query // MASK_BLOCK, keys // MASK_BLOCK]]

    def locate(self, seq: int, keys: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Indices of a sequence's keys on the leading axes of K and V."""
        if self.page_size:
            return self.pages[seq][keys // self.page_size], keys % self.page_size
        return (sum(self.kv_lens[:seq]) + keys,)

    def _key_range(self, seq: int, queries: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        position = queries + self.kv_lens[seq] - self.q_lens[seq]
        start = np.zeros_like(position) if self.window is None else np.maximum(position - self.window, 0)
        return start, position + 1 if self.causal else np.full_like(position, self.kv_lens[seq])


def batch(seqs: int, q_len: int, kv_len: int, **options: Any) -> Problem:
    return Problem((q_len,) * seqs, (kv_len,) * seqs, **options)


def offsets(counts: Any) -> NDArray[np.int32]:
    return np.cumsum([0, *counts]).astype(np.int32)


class Inputs:
    """q, k and v of a problem on its device."""

    def __init__(self, problem: Problem, seed: int = 0) -> None:
        self.problem, self.device = problem, bc.device(problem.device)
        device, dtype, shape = self.device, default_dtype(self.device), problem.kv_shape
        q_dtype = "float8_e4m3fn" if problem.fp8_queries else dtype
        self.q = Random(device, (sum(problem.q_lens), problem.heads, problem.head_dim), q_dtype, 5 * seed)
        self.out_shape = (*self.q.shape[:2], problem.v_head_dim)
        self.scales: dict[str, Random] = {}
        if problem.kv_dtype == "int8":
            self.k, self.v = (Random(device, shape, "int8", 5 * seed + n, _int8_codes) for n in (1, 2))
            for n, name in ((3, "k_scale"), (4, "v_scale")):
                self.scales[name] = Random(device, shape[:-1], "bfloat16", 5 * seed + n, _int8_scales)
        elif problem.latent_dim:
            self.k = self.v = Random(device, shape, problem.kv_dtype or dtype, 5 * seed + 1)
        else:
            self.k, self.v = (Random(device, shape, problem.kv_dtype or dtype, 5 * seed + n) for n in (1, 2))

    @cached_property
    def metadata(self) -> tuple[Any, Any]:
        """The table and the query lengths, as a plan takes them."""
        problem = self.problem
        if not problem.page_size:
            return problem.kv_lens, problem.q_lens
        if not problem.device_metadata:
            return bc.PageTable.from_csr(*problem.csr, problem.page_size), problem.q_lens
        arrays = problem.block_table, problem.kv_lens, problem.q_lens
        table, lengths, q_lens = (self.device.array(np.asarray(array, np.int32)) for array in arrays)
        return bc.PageTable.from_block_table(table, lengths, problem.page_size), q_lens

    def plan(self) -> Any:
        """With capacities, as a server's plans have."""
        problem = self.problem
        options: dict[str, Any] = {"max_seqs": len(problem.q_lens), "max_q_tokens": sum(problem.q_lens)}
        if max(problem.q_lens) <= _MAX_DRAFT_TOKENS:
            options["max_q_len"] = max(problem.q_lens)
        if problem.page_size:
            options["max_pages"] = len(problem.q_lens) * problem.table_width
        if problem.block_density is not None:
            kept, shape = problem.kept_blocks, (problem.q_lens[0], problem.kv_lens[0])
            options["mask"] = bc.BlockMask.from_csr(offsets(kept.sum(1)), kept.nonzero()[1], shape, MASK_BLOCK)
        if problem.shared_prefix:
            options["cascade"] = True
        return bc.AttentionPlan(
            *self.metadata,
            num_heads=problem.heads,
            num_kv_heads=problem.kv_heads,
            head_dim=problem.head_dim,
            v_head_dim=problem.v_head_dim,
            dtype=self.q.dtype,
            kv_dtype=problem.kv_dtype,
            kernel=problem.kernel,
            device=self.device,
            causal=problem.causal,
            window_left=problem.window,
            soft_cap=problem.soft_cap,
            **options,
        )

    def bind(self, plan: Any) -> Run:
        """`plan.run` on these inputs, into an output that starts as NaN."""
        q, k, v = self.q.array, self.k.array, self.v.array[..., : self.problem.v_head_dim]
        dtype = default_dtype(self.device)
        out = Random(self.device, self.out_shape, dtype, transform=lambda x: np.full_like(x, np.nan)).array
        scales = {name: scale.array for name, scale in self.scales.items()}
        return lambda: plan.run(q, k, v, out=out, **scales)

    def check(self, out: NDArray[Any], tolerance: float = 0.01) -> None:
        """Compare some rows of `out`, `[tokens, heads, v_head_dim]`, with float64."""
        for token, head, want in self._samples:
            expect_close(out[token, head], want, tolerance)

    def time(self) -> float:
        """Check and time baracuda."""
        plan = self.plan()
        run = self.bind(plan)
        self.check(to_numpy(run()))
        others = [Inputs(self.problem, seed) for seed in range(1, input_sets(self.device, self.problem.kv_bytes))]
        return device_us(self.device, run, *(inputs.bind(plan) for inputs in others))

    def time_peer(self, build: Callable[["Inputs"], Run]) -> float:
        """Check and time a call on torch tensors. One that returns a tuple gives the output's rows in parts."""
        run = build(self)
        out = run()
        parts = [to_numpy(part) for part in (out if isinstance(out, tuple) else (out,))]
        # With 8-bit KV, some kernels round queries and weights to 8 bits too.
        self.check(np.concatenate(parts).reshape(self.out_shape), 0.15 if self.problem.kv_dtype else 0.02)
        return torch_us(run)

    @cached_property
    def _samples(self) -> list[tuple[int, int, NDArray[np.float64]]]:
        problem, samples = self.problem, []
        starts = offsets(problem.q_lens)
        tokens = sorted({*spread(int(starts[-1]), 4), problem.q_lens[0] - 1})
        for n, token in enumerate(tokens * (4 if len(tokens) == 1 else 1)):
            seq, head = int(np.searchsorted(starts, token, "right")) - 1, (problem.heads - 1 - 11 * n) % problem.heads
            keys = problem.visible_keys(seq, token - starts[seq])
            where: tuple[Any, ...] = (*problem.locate(seq, keys), head // (problem.heads // problem.kv_heads))
            k, v = self.k.rows(*where), self.v.rows(*where)[:, : problem.v_head_dim]
            if self.scales:
                k *= self.scales["k_scale"].rows(*where)[:, None]
                v *= self.scales["v_scale"].rows(*where)[:, None]
            scores = k @ self.q.rows(token, head) / np.sqrt(problem.head_dim)
            if problem.soft_cap:
                scores = problem.soft_cap * np.tanh(scores / problem.soft_cap)
            weights = np.exp(scores - scores.max())
            samples.append((token, head, weights @ v / weights.sum()))
        return samples


def _int8_codes(normal: NDArray[np.float32]) -> NDArray[Any]:
    return np.asarray(np.clip(np.rint(40 * normal), -127, 127))


def _int8_scales(normal: NDArray[np.float32]) -> NDArray[Any]:
    return np.asarray(np.exp(0.2 * normal) / 40)
