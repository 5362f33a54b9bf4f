"""Merging attention states."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...backends import Device
from ...dtypes import BF16, F16, F32, DType, HostArray
from ...ops.merge import MergePlan, merge_state, merge_states, reference
from ..checker import Case, Comparison, poisoned


def _states(shape: tuple[int, ...], dtype: DType, centre: float = 0) -> tuple[HostArray, HostArray]:
    """A third of the states are empty and hold NaN, and so are all the states of the first row."""
    rng = np.random.default_rng(shape)
    outs, lses = rng.standard_normal(shape), centre + 3 * rng.standard_normal(shape[:-1])
    lses[rng.random(lses.shape) < 1 / 3] = lses[:, 0, 0] = -np.inf
    outs[np.isneginf(lses)] = np.nan
    return outs.astype(dtype), lses.astype(F32)


def _compare(got: tuple[HostArray, ...], outs: HostArray, lses: HostArray) -> Iterator[Comparison]:
    top = lses.max(axis=0, initial=np.finfo(F32).min)
    weights = np.exp(lses - top)
    plain = np.where(weights[..., None] > 0, weights[..., None] * outs.astype(F32), 0).sum(axis=0)
    plain /= np.maximum(weights.sum(axis=0), 1)[..., None]
    exact_out, exact_lse = reference.merge_states(outs, lses)
    yield Comparison("out", np.asarray(got[0]), exact_out, plain.astype(outs.dtype))
    yield Comparison("lse", np.asarray(got[1]), exact_lse, np.logaddexp.reduce(lses, axis=0))


def _pair(shape: tuple[int, ...], dtype: DType, in_place: bool, device: Device) -> Iterator[Comparison]:
    outs, lses = _states((2, *shape), dtype)
    arrays = [device.array(x) for x in (outs[0], lses[0], outs[1], lses[1])]
    out = arrays[:2] if in_place else (poisoned(device, shape, dtype), poisoned(device, shape[:-1], F32))
    yield from _compare(merge_state(*arrays, out=out), outs, lses)


def many_states(shape: tuple[int, ...], dtype: DType, centre: float, device: Device) -> Iterator[Comparison]:
    outs, lses = _states(shape, dtype, centre)
    out = poisoned(device, shape[1:], dtype), poisoned(device, shape[1:-1], F32)
    yield from _compare(merge_states(device.array(outs), device.array(lses), out=out), outs, lses)


def _planned(device: Device) -> Iterator[Comparison]:
    outs, lses = _states((5, 9, 2, 64), BF16)
    arrays = device.array(outs), device.array(lses)
    with MergePlan(5, head_dim=64, dtype=BF16, device=device) as plan:
        for count in (5, 2, 0):
            plan.update(count)
            yield from _compare(plan.run(*arrays), outs[:count], lses[:count])


CASES = [
    Case("merge/pair-f16", partial(_pair, (37, 3, 128), F16, False)),
    Case("merge/pair-odd-width-bf16", partial(_pair, (5, 3, 7), BF16, False)),
    Case("merge/pair-in-place-wide-f32", partial(_pair, (33, 2, 512), F32, True)),
    Case("merge/many-bf16", partial(many_states, (33, 7, 4, 80), BF16, 0)),
    Case("merge/many-huge-lse-f32", partial(many_states, (4, 2, 6, 3, 24), F32, 1e5)),
    Case("merge/many-very-low-lse-f16", partial(many_states, (3, 7, 2, 6), F16, -1e30)),
    Case("merge/one-state", partial(many_states, (1, 7, 2, 128), F16, 0)),
    Case("merge/no-state", partial(many_states, (0, 7, 2, 128), F16, 0)),
    Case("merge/plan-updated", _planned),
]
