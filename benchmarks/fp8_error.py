"""Attention's error against float64, in bf16 and in FP8: `python -m benchmarks.fp8_error [--device D] [KEYS ...]`.

Each figure is the output's RMS error over its RMS. "all" is against the inputs before they were rounded to their
type, and "kernel" against the inputs as the kernel was given them.
"""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda.dtypes import BF16, E4M3, DType

Floats = NDArray[np.float64]

_QUERIES, _HEADS, _DIM = 32, 4, 128
_E4M3_MAX = 448
# The types of q, and of k and v.
_TYPES = {"bf16": (BF16, BF16), "FP8 k, v": (BF16, E4M3), "FP8 q, k, v": (E4M3, E4M3)}


def draw(rng: np.random.Generator, shape: tuple[int, ...], outliers: bool) -> Floats:
    """With `outliers`, one element in a thousand has a normal term of size 10 added."""
    values = rng.standard_normal(shape)
    if outliers:
        chosen = rng.random(shape) < 1e-3
        values[chosen] += 10 * rng.standard_normal(chosen.sum())
    return values


def exact(q: Floats, k: Floats, v: Floats) -> Floats:
    scores = q.reshape(-1, _DIM) @ k[:, 0].T / np.sqrt(_DIM)
    probs = np.exp(scores - scores.max(1, keepdims=True))
    return np.reshape(probs @ v[:, 0] / probs.sum(1, keepdims=True), q.shape)


def rounded(values: Floats, dtype: DType) -> tuple[NDArray[Any], float]:
    """Stored values, and the one scale that they share."""
    scale = float(np.abs(values).max()) / _E4M3_MAX if dtype == E4M3 else 1.0
    return (values / scale).astype(dtype), scale


def attend(device: Any, stored: list[tuple[NDArray[Any], float]]) -> Floats:
    (q, q_scale), (k, k_scale), (v, v_scale) = stored
    # So many copies of the queries fill the device, so that one block sums over all the keys.
    copies = device.limits.multiprocessors if device.backend == "cuda" else 1
    q, k, v = (device.array(x[None]) for x in (np.tile(q, (copies, 1, 1)), k, v))
    out = bc.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    return np.asarray(out.numpy()[0, :_QUERIES], np.float64)


def table_row(device: Any, keys: int, outliers: bool) -> str:
    rng, cells = np.random.default_rng(0), ["outliers" if outliers else "normal", f"{keys:,}"]
    inputs = [draw(rng, shape, outliers) for shape in [(_QUERIES, _HEADS, _DIM), (keys, 1, _DIM), (keys, 1, _DIM)]]
    unrounded, by_type = exact(*inputs), {dtype: [rounded(x, dtype) for x in inputs] for dtype in (BF16, E4M3)}
    for q_dtype, kv_dtype in _TYPES.values():
        stored = by_type[q_dtype][:1] + by_type[kv_dtype][1:]
        got = attend(device, stored)
        for wanted in (unrounded, exact(*(x.astype(np.float64) * scale for x, scale in stored))):
            cells.append(f"{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.2%}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", type=int, nargs="*", default=[1024, 16384, 131072])
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = bc.device(arguments.device)
    print("| inputs | keys |", " | ".join(f"{name}: all | kernel" for name in _TYPES), "|")
    for outliers in (False, True):
        for keys in arguments.keys:
            print(table_row(device, keys, outliers), flush=True)


if __name__ == "__main__":
    main()
