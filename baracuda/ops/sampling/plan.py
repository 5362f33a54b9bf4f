"""The sampling ops for a serving loop: compiled when built, with settings that a captured graph follows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...kernel import Kernel, compile_all
from ...layouts import INT32_MAX, switch, whole_number
from ..call import Call
from ..plan import Plan, PlanInfo
from . import draw, penalties, settings, verify
from .rows import MAX_VOCABULARY, in_quads, view
from .settings import FILTERS, PENALTIES, RANDOMNESS, RULES, Settings, seed_or_fresh, varying


class _RowPlan(Plan):
    """A plan for up to `max_rows` rows of one vocabulary and dtype, which keeps each row's settings on the device."""

    def __init__(self, op: str, max_rows: int, vocab_size: int, dtype: Any, device: Any, names: Sequence[str]) -> None:
        super().__init__(op, device)
        self._max_rows = whole_number(op, "max_rows", max_rows, 1)
        if self._max_rows > INT32_MAX:
            raise InvalidInput(f"{op}: expected max_rows below 2**31, got {max_rows}")
        self._vocabulary = whole_number(op, "vocab_size", vocab_size, 1)
        if self._vocabulary > MAX_VOCABULARY:
            raise InvalidInput(f"{op}: expected a vocabulary of at most {MAX_VOCABULARY} tokens, got {vocab_size}")
        self._dtype = self._float_type(dtype)
        self._configuration = {"max_rows": self._max_rows, "vocab_size": self._vocabulary, "dtype": self._dtype.name}
        self._kernels: Sequence[Kernel] = ()
        # For each setting, the leading rows that have a value.
        self._rows_set = dict.fromkeys(names, self._max_rows)
        self._own(
            *(self.device.array(np.broadcast_to(RULES[name].off, self._max_rows), RULES[name].dtype) for name in names)
        )

    @property
    def info(self) -> PlanInfo:
        return PlanInfo(dict(self._configuration), self.device.backend, tuple(kernel.name for kernel in self._kernels))

    def update(self, *, stream: Any = None, **values: Any) -> None:
        """Change the named settings and keep the others. Values are copied, and a captured graph follows."""
        self._check_open()
        call = Call(self._op, self.device, stream)
        owned = dict(zip(self._rows_set, self._memory.own, strict=True))
        rows_set, writes = dict(self._rows_set), []
        for name, value in values.items():
            if name not in owned:
                raise call.error(f"expected settings among {list(owned)}, got {name}")
            shape = () if value is None or type(value) is int else call.view(name, value).shape
            count = rows_set[name] = shape[0] if shape else self._max_rows
            if count > self._max_rows:
                raise call.error(f"expected {name} for at most {self._max_rows} rows, got {count}")
            setting = settings.validate(call, count, name, value)
            if isinstance(setting, Array) and not call.is_host_value(setting):
                call.copy(call.values(name, setting, RULES[name].dtype, (count,)), owned[name][:count])
            else:
                writes.append((owned[name][:count], setting.host if isinstance(setting, Array) else setting))
        call.finish()
        for array, host in writes:
            self.device.write(array, np.full(array.shape, host, array.dtype), call.stream)
        if any(rows_set[name] < count for name, count in self._rows_set.items()):
            self._forget_launches()
        self._rows_set = rows_set

    def _float_type(self, dtype: Any) -> dtypes.DType:
        resolved = dtypes.resolve(dtype, self._op)
        if resolved not in dtypes.FLOATS:
            raise InvalidInput(f"{self._op}: expected dtype to be {dtypes.names(dtypes.FLOATS)}, got {resolved}")
        return resolved

    def _prepare(self, kernels: Sequence[Kernel], *scratch_shapes: tuple[int, ...]) -> None:
        """Compile, and set aside the scratch words of the largest run."""
        self._kernels = kernels
        compile_all(self.device, kernels)
        for index, shape in enumerate(scratch_shapes):
            self._scratch(index, 4 * math.prod(shape), None)

    def _settings_for(self, call: Call, array: Array) -> Settings:
        """The settings of `array`'s rows, if the plan was built for it."""
        if len(array) > self._max_rows or (array.shape[-1], array.dtype) != (self._vocabulary, self._dtype):
            planned = f"up to {self._max_rows} rows of {self._vocabulary} {self._dtype.name} values"
            raise call.error(f"expected {planned}, got {array.shape} of {array.dtype.name}")
        for name, count in self._rows_set.items():
            if count < len(array):
                raise call.error(f"expected at most the {count} rows that have a {name}, got {len(array)}")
        return {name: own[: len(array)] for name, own in zip(self._rows_set, self._memory.own, strict=True)}


class SamplingPlan(_RowPlan):
    """`sample` (with `from_probs`, `sample_probs`) and `filter_probs`.

    The settings, given here or to `update`, are `temperature`, `top_k`, `top_p` and `min_p`.
    """

    def __init__(
        self,
        max_rows: int,
        vocab_size: int,
        *,
        dtype: Any = "float32",
        from_probs: bool = False,
        joint: bool = False,
        device: Any = None,
        **filters: Any,
    ) -> None:
        super().__init__("SamplingPlan", max_rows, vocab_size, dtype, device, FILTERS)
        self._from_probs, self._joint = switch(self._op, "from_probs", from_probs), switch(self._op, "joint", joint)
        self._configuration |= {"from_probs": self._from_probs, "joint": self._joint}
        self.update(**filters)
        if self.device.backend != "cpu":
            kernels = draw.kernels(self.device.backend, self._dtype, in_quads(self._vocabulary), self._from_probs)
            summary = draw.summary_shape(self._max_rows, self._vocabulary)
            self._prepare(kernels, summary, (self._max_rows, draw.CUT_WORDS))

    def can_implement(self, logits: Any) -> bool:
        return self._accepts((logits, 0, 0), (None,))

    def run(self, logits: Any, *, seed: Any = None, step: Any = 0, out: Any = None, stream: Any = None) -> Any:
        """One token a row. A captured graph follows a `seed` and `step` that are on the device."""
        return self._run((logits, varying("seed", seed_or_fresh(seed)), varying("step", step)), (out,), stream)

    def filter_probs(self, logits: Any, *, out: Any = None, stream: Any = None) -> Any:
        """The distribution that `run` draws from."""
        return self._run((logits,), (out,), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        logits, randomness = view(call, "logits", inputs[0], "rows", "vocabulary"), inputs[1:]
        chosen = self._settings_for(call, logits)
        if randomness:
            chosen |= settings.read(call, len(logits), RANDOMNESS, randomness)
        record = draw.record_sample if randomness else draw.record_filter
        return (record(call, logits, chosen, self._joint, self._from_probs, outs[0]),)


class VerifyPlan(_RowPlan):
    """`verify_chain`, for chains of any length. It has no settings to `update`."""

    def __init__(
        self, max_rows: int, vocab_size: int, *, dtype: Any = "float32", draft_dtype: Any = None, device: Any = None
    ) -> None:
        super().__init__("VerifyPlan", max_rows, vocab_size, dtype, device, ())
        self._draft_dtype = self._float_type(dtype if draft_dtype is None else draft_dtype)
        self._configuration["draft_dtype"] = self._draft_dtype.name
        if self.device.backend != "cpu":
            # Greedy drafts take the kernels of the target's dtype.
            kernels = [verify.residual_kernel(self._dtype, draft) for draft in {self._dtype, self._draft_dtype}]
            self._prepare([*kernels, verify.emit_kernel()], verify.partials_shape(self._max_rows, self._vocabulary))

    def can_implement(self, draft_probs: Any, draft_ids: Any, target_probs: Any) -> bool:
        return self._accepts(verify.Chain(target_probs, draft_probs, draft_ids, None, 0, 0), (None, None))

    def run(
        self,
        draft_probs: Any,
        draft_ids: Any,
        target_probs: Any,
        *,
        seed: Any = None,
        step: Any = 0,
        uniforms: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Returns (ids, accepted), which `out` may supply as a pair."""
        if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
            raise InvalidInput(f"{self._op}: expected out to be a tuple of 2 arrays, got {type(out).__name__}")
        chain = verify.Chain(
            target_probs, draft_probs, draft_ids, uniforms, varying("seed", seed_or_fresh(seed)), varying("step", step)
        )
        return self._run(chain, (None, None) if out is None else tuple(out), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        chain = verify.Chain(*inputs)
        target, draft = verify.view_probs(call, chain)
        self._settings_for(call, target)
        if draft is not None and draft.dtype != self._draft_dtype:
            raise call.error(f"expected draft_probs to be {self._draft_dtype.name}, got {draft.dtype.name}")
        return verify.record(call, chain._replace(target_probs=target, draft_probs=draft), *outs)


class PenaltyPlan(_RowPlan):
    """`apply_penalties` and `count_tokens`.

    The settings, given here or to `update`, are `repetition`, `frequency` and `presence`.
    """

    def __init__(
        self, max_rows: int, vocab_size: int, *, dtype: Any = "float32", device: Any = None, **strengths: Any
    ) -> None:
        super().__init__("PenaltyPlan", max_rows, vocab_size, dtype, device, PENALTIES)
        self.update(**strengths)
        if self.device.backend != "cpu":
            self._prepare([penalties.penalty_kernel(self._dtype), penalties.count_kernel()])

    def can_implement(self, logits: Any, counts: Any, *, prompt_mask: Any = None, rows: Any = None) -> bool:
        return self._accepts((logits, counts, prompt_mask, rows), (logits,))

    def run(self, logits: Any, counts: Any, *, prompt_mask: Any = None, rows: Any = None, stream: Any = None) -> Any:
        """Penalise the logits in place, and return them."""
        return self._run((logits, counts, prompt_mask, rows), (logits,), stream)

    def count_tokens(self, counts: Any, ids: Any, *, rows: Any = None, stream: Any = None) -> Any:
        """Add `ids` to the counts in place, and return them."""
        return self._run((counts, ids, rows), (counts,), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        match inputs:
            case (counts, ids, rows):
                return (penalties.record_count(call, counts, ids, rows),)
        logits, counts, prompt_mask, rows = inputs
        chosen = self._settings_for(call, penalties.view_logits(call, logits))
        return (penalties.record_penalties(call, logits, counts, prompt_mask, rows, chosen),)
