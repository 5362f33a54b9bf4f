"""What attention costs the host: an eager run, planning a step, and the first call with nothing compiled."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import baracuda as bc

from ..attention_problem import Inputs, Problem, batch
from ..data import to_numpy
from ..peers.flashinfer_attention import decode_calls
from ..timing import host_us, wall_us
from ..workload import Case, Limit, Workload
from .attention import SKEWED

_SMALL = batch(8, 1, 1024)


def run_case(problem: Problem, torch_tensors: bool = False) -> Case:
    inputs = Inputs(problem)
    synchronize = inputs.device.synchronize

    def ours() -> float:
        plan = inputs.plan()
        if torch_tensors:
            q, k, v = inputs.q.torch(), inputs.k.torch(), inputs.v.torch()
            run = partial(plan.run, q, k, v, out=q.new_zeros(q.shape))
        else:
            run = partial(inputs.bind(plan))
        inputs.check(to_numpy(run()))
        return host_us(run, synchronize)

    return Case(ours, {"flashinfer fa2": lambda: host_us(decode_calls(inputs)[1], synchronize)})


def plan_case(problem: Problem) -> Case:
    """Validating the page table counts, since FlashInfer's `plan` takes the same three arrays."""
    inputs = Inputs(problem)
    synchronize, page_size = inputs.device.synchronize, problem.page_size
    assert page_size

    def ours() -> float:
        plan = inputs.plan()
        us = host_us(lambda: plan.update(bc.PageTable.from_csr(*problem.csr, page_size)), synchronize, 10)
        inputs.check(to_numpy(inputs.bind(plan)()))
        return us

    return Case(ours, {"flashinfer fa2": lambda: host_us(decode_calls(inputs)[0], synchronize, 10)})


def first_call_case(device: str, q_len: int) -> Case:
    def ours() -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("BARACUDA_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            command = [
                sys.executable,
                "-c",
                f"import {__name__} as host; print(host._first_call_us({device!r}, {q_len}))",
            ]
            root = Path(__file__).parents[2]
            child = subprocess.run(command, env=os.environ | caches, cwd=root, capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(child.stderr[-300:])
        return float(child.stdout)

    return Case(ours)


def _first_call_us(device: str, q_len: int) -> float:
    """From inputs on an open device to the result on the host."""
    inputs = Inputs(batch(8, q_len, 1024, device=device))
    assert inputs.problem.page_size
    table, results = bc.PageTable.from_csr(*inputs.problem.csr, inputs.problem.page_size), []
    arguments = inputs.q.array, inputs.k.array, inputs.v.array, table, inputs.problem.q_lens
    us = wall_us(lambda: results.append(bc.paged_attention(*arguments, causal=True).numpy()))
    inputs.check(results[0])
    return us


WORKLOADS = [
    Workload("host-run", partial(run_case, _SMALL), Limit(15)),
    Workload("host-run-torch", partial(run_case, _SMALL, torch_tensors=True), Limit(28), needs="torch"),
    Workload("host-plan-skewed", partial(plan_case, SKEWED), Limit(400)),
    Workload("host-first-call", partial(first_call_case, "cuda", 1), Limit(5e6)),
    Workload("host-first-call-prefill", partial(first_call_case, "cuda", 1024), Limit(5e6), "extra"),
]
