"""`dense.linear` on Llama-3-8B's matrices, at the batch sizes of a server."""

from functools import partial
from typing import Any

import baracuda as bc

from ..data import Random, default_dtype, to_numpy
from ..timing import device_us, torch_us
from ..workload import Case, Workload, expect_close, spread

MATRICES = {"qkv": (6144, 4096), "output": (4096, 4096), "gate-up": (28672, 4096), "down": (4096, 14336)}
ROWS = (16, 32, 64, 128, 192, 256, 384, 512)


def linear_case(device_name: str, rows: int, n: int, k: int) -> Case:
    device = bc.device(device_name)
    dtype = default_dtype(device)
    x, weight = Random(device, (rows, k), dtype, 1), Random(device, (n, k), dtype, 2)

    def check(out: Any) -> None:
        tokens, columns = spread(rows), spread(n, 64)
        expect_close(to_numpy(out)[tokens][:, columns], x.rows(tokens) @ weight.rows(columns).T, 0.01)

    def ours() -> float:
        run = partial(bc.dense.linear, x.array, weight.array, out=device.empty((rows, n), dtype))
        check(run())
        return device_us(device, run)

    def cublas() -> float:
        import torch

        run = partial(torch.nn.functional.linear, x.torch(), weight.torch())
        check(run())
        return torch_us(run)

    return Case(ours, {"torch cublas": cublas} if device.backend == "cuda" else {})


WORKLOADS = [
    Workload(f"linear-{name}-{rows}", partial(linear_case, "cuda", rows, *shape), group="linear")
    for name, shape in MATRICES.items()
    for rows in ROWS
]
