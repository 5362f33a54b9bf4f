"""The gated delta rule, Mamba-2's scan and the causal convolution. Each run updates its state in place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc

from ..data import Random, default_dtype, to_numpy
from ..peers import flashinfer_gdn
from ..timing import copy_us, device_us, torch_us
from ..workload import Case, Ratio, Workload, expect_close, spread

_CHECKED_TOKENS = 128


def gdn_case(device_name: str, seqs: int, tokens: int, heads: int = 32, dim: int = 128) -> Case:
    device = bc.device(device_name)
    dtype, shape, scale = default_dtype(device), (seqs, tokens, heads, dim), dim**-0.5
    q, k = (Random(device, shape, dtype, seed, lambda x: x * scale) for seed in (1, 2))
    g = Random(device, shape[:3], "float32", 4, lambda x: -np.logaddexp(0, -x))
    beta = Random(device, shape[:3], dtype, 5, lambda x: 1 / (1 + np.exp(-x)))
    inputs = q, k, Random(device, shape, dtype, 3), g, beta
    new_state = partial(Random, device, (seqs, heads, dim, dim), "float32", 6)

    def check(start: Random, out: Any, state: Any) -> None:
        """Both ends of two heads. The decay wipes a state out well within half of the checked stretch."""
        out, state = to_numpy(out), to_numpy(state)
        for seq, head in ((0, heads - 1), (seqs - 1, 0)):
            for first in {0, max(tokens - _CHECKED_TOKENS, 0)}:
                span = np.arange(first, min(first + _CHECKED_TOKENS, tokens))
                q1, k1, v1, g1, beta1 = (x.rows(seq, span, head)[None, :, None] for x in inputs)
                state1 = start.rows(seq, head)[None, None]
                want, last = bc.reference.gated_delta_rule(q1, k1, v1, g1, beta1, state1, scale)
                settled = _CHECKED_TOKENS // 2 if first else 0
                expect_close(out[seq, span[settled:], head], want[0, settled:, 0], 0.02)
                if span[-1] == tokens - 1:
                    expect_close(state[seq, head], last[0, 0], 0.02)

    def ours() -> float:
        state = new_state()
        run = _bound(bc.gated_delta_rule, inputs, state, scale=scale)
        check(state, *run())
        return device_us(device, run)

    def fla() -> float:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

        rule, state = fused_recurrent_gated_delta_rule if tokens == 1 else chunk_gated_delta_rule, new_state()
        tensors = dict(zip(("q", "k", "v", "g", "beta"), (x.torch() for x in inputs), strict=True))
        run = partial(rule, **tensors, scale=scale, initial_state=state.torch(), output_final_state=True)
        check(state, *run())
        return torch_us(run)

    def flashinfer(build: Callable[..., Callable[[], Any]]) -> float:
        state = new_state()
        run = build(*(x.torch() for x in (*inputs, state)), scale)
        check(state, *run())
        return torch_us(run)

    peers = {"fla": fla} | {name: partial(flashinfer, build) for name, build in flashinfer_gdn.variants(tokens).items()}
    nbytes = sum(x.nbytes for x in inputs) + q.nbytes + 2 * 4 * seqs * heads * dim * dim
    return Case(ours, peers if device.backend == "cuda" else {}, nbytes=nbytes)


def scan_case(device_name: str, seqs: int, tokens: int, heads: int = 64, dim: int = 64, width: int = 128) -> Case:
    device = bc.device(device_name)
    dtype = default_dtype(device)
    x, dt = Random(device, (seqs, tokens, heads, dim), dtype, 1), Random(device, (seqs, tokens, heads), dtype, 2)
    b, c = (Random(device, (seqs, tokens, 1, width), dtype, seed) for seed in (3, 4))
    a = Random(device, (heads,), "float32", 5, lambda x: -np.exp(x))
    d, dt_bias = (Random(device, (heads,), "float32", seed) for seed in (6, 7))
    state = Random(device, (seqs, heads, dim, width), "float32", 8)

    def check(y: Any, _state: Any) -> None:
        y, span, head = to_numpy(y), np.arange(min(tokens, _CHECKED_TOKENS)), heads - 1
        for seq in spread(seqs):
            x1, dt1 = (value.rows(seq, span, head)[None, :, None] for value in (x, dt))
            b1, c1 = (value.rows(seq, span)[None] for value in (b, c))
            a1, d1, bias1 = (value.rows([head]) for value in (a, d, dt_bias))
            want, _ = bc.reference.selective_scan(x1, dt1, a1, b1, c1, d1, bias1, state.rows(seq, head)[None, None])
            expect_close(y[seq, span, head], want[0, :, 0], 0.02)

    run = _bound(bc.selective_scan, (x, dt, a, b, c, d, dt_bias), state)
    return _against_copy(device, run, check, 2 * (state.nbytes + x.nbytes) + dt.nbytes + b.nbytes + c.nbytes)


def conv_case(
    device_name: str, seqs: int, tokens: int, channels: int = 8192, taps: int = 4, transposed: bool = False
) -> Case:
    """With `transposed`, x and y lie in memory as [B, T, C], as they do between a model's projections."""
    device = bc.device(device_name)
    dtype = default_dtype(device)
    x = Random(device, (seqs, tokens, channels) if transposed else (seqs, channels, tokens), dtype, 1)
    weight, state = Random(device, (channels, taps), dtype, 2), Random(device, (seqs, channels, taps), dtype, 3)
    source, out = (a.transpose(0, 2, 1) if transposed else a for a in (x.array, device.empty(x.shape, dtype)))

    def check(y: Any, updated: Any) -> None:
        seq, some = seqs - 1, spread(channels, 16)
        inputs = x.rows(seq, np.arange(tokens)[:, None], some).T if transposed else x.rows(seq, some)
        history = np.concatenate([state.rows(seq, some), inputs], axis=1)
        total = sum(weight.rows(some)[:, [tap]] * history[:, tap + 1 : tap + 1 + tokens] for tap in range(taps))
        got = to_numpy(y[seq].transpose()).T if transposed else to_numpy(y[seq])
        expect_close(got[some], total / (1 + np.exp(-total)), 0.01)
        expect_close(to_numpy(updated[seq])[some], history[:, -taps:], 0)

    run = partial(bc.causal_conv1d, source, weight.array, state.array, out=(out, None))
    return _against_copy(device, run, check, 2 * (x.nbytes + state.nbytes))


def _bound(op: Callable[..., Any], inputs: tuple[Random, ...], state: Random, **options: Any) -> Callable[[], Any]:
    """The op on fixed inputs, into an output shaped like the first of them."""
    out = state.array.device.empty(inputs[0].shape, inputs[0].dtype), state.array
    return partial(op, *(x.array for x in inputs), state.array, out=out, **options)


def _against_copy(device: Any, run: Callable[[], Any], check: Callable[[Any, Any], None], nbytes: int) -> Case:
    def ours() -> float:
        check(*run())
        return device_us(device, run)

    return Case(ours, controls={"copy": partial(copy_us, nbytes)} if device.backend == "cuda" else {}, nbytes=nbytes)


def _workloads() -> Iterator[Workload]:
    near_copy = Ratio(0.7, against="copy")
    for name, build, seqs, tokens, bar, group in (
        ("gdn-decode-64", gdn_case, 64, 1, Ratio(1.0, 1.06, set_at=97.0), "standard"),
        ("gdn-prefill-1x8k", gdn_case, 1, 8192, Ratio(1.7, 2.5, set_at=530), "standard"),
        ("scan-decode-64", scan_case, 64, 1, near_copy, "extra"),
        ("scan-prefill-1x8k", scan_case, 1, 8192, None, "extra"),
        ("conv-decode-1024", conv_case, 1024, 1, near_copy, "extra"),
        ("conv-prefill-1x8k", conv_case, 1, 8192, near_copy, "extra"),
        ("conv-prefill-1x8k-transposed", partial(conv_case, transposed=True), 1, 8192, near_copy, "extra"),
    ):
        yield Workload(name, partial(build, "cuda", seqs, tokens), bar, group)
        yield Workload(f"wgpu-{name}", partial(build, "wgpu", seqs, tokens), group="wgpu-ops")


WORKLOADS = list(_workloads())
