"""A traced expression as a straight-line program, and what each step means in NumPy, CUDA and WGSL."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InvalidInput

ARGUMENTS = {"score": "float", "head": "int", "q_pos": "int", "kv_pos": "int"}
# WGSL has no dependable infinity, so the largest f32 stands for it; kernels treat its negative as masked.
_WGSL_INF = "3.4028234e38f"


class Step(NamedTuple):
    """One value: an argument, a constant, or an operation on earlier steps."""

    op: str
    kind: str  # "bool", "int" or "float"
    args: tuple[int, ...] = ()
    value: float = 0


class _Meaning(NamedTuple):
    numpy: Callable[..., Any]
    cuda: str
    wgsl: str


def _infix(function: Callable[..., Any], symbol: str) -> _Meaning:
    return _Meaning(function, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}")


def _wrapping(function: Callable[..., Any], symbol: str) -> _Meaning:
    """Signed overflow is undefined in CUDA; through unsigned it wraps, as it does on the other backends."""
    return _Meaning(function, f"int(unsigned({{0}}) {symbol} unsigned({{1}}))", f"{{0}} {symbol} {{1}}")


# Looked up as "kind op" first, then as "op".
_MEANINGS = {
    "add": _infix(np.add, "+"),
    "sub": _infix(np.subtract, "-"),
    "mul": _infix(np.multiply, "*"),
    "div": _infix(np.divide, "/"),
    "int add": _wrapping(np.add, "+"),
    "int sub": _wrapping(np.subtract, "-"),
    "int mul": _wrapping(np.multiply, "*"),
    "lt": _infix(np.less, "<"),
    "le": _infix(np.less_equal, "<="),
    "eq": _infix(np.equal, "=="),
    "and": _infix(np.bitwise_and, "&"),
    "or": _infix(np.bitwise_or, "|"),
    "xor": _infix(np.bitwise_xor, "^"),
    "bool xor": _infix(np.bitwise_xor, "!="),
    "bool not": _Meaning(np.invert, "!{0}", "!{0}"),
    "int not": _Meaning(np.invert, "~{0}", "~{0}"),
    "neg": _Meaning(np.negative, "-{0}", "-{0}"),
    "where": _Meaning(np.where, "{0} ? {1} : {2}", "select({2}, {1}, {0})"),
    "abs": _Meaning(np.abs, "fabsf({0})", "abs({0})"),
    "min": _Meaning(np.minimum, "fminf({0}, {1})", "min({0}, {1})"),
    "max": _Meaning(np.maximum, "fmaxf({0}, {1})", "max({0}, {1})"),
    "int abs": _Meaning(np.abs, "{0} < 0 ? -{0} : {0}", "abs({0})"),
    "int min": _Meaning(np.minimum, "{0} < {1} ? {0} : {1}", "min({0}, {1})"),
    "int max": _Meaning(np.maximum, "{0} < {1} ? {1} : {0}", "max({0}, {1})"),
    "floordiv": _Meaning(
        np.floor_divide,
        "{1} == 0 ? 0 : {0} / {1} - int({0} / {1} * {1} != {0} && ({0} ^ {1}) < 0)",
        "select({0} / {1} - i32({0} / {1} * {1} != {0} && ({0} ^ {1}) < 0), 0, {1} == 0)",
    ),
    "floor": _Meaning(np.floor, "floorf({0})", "floor({0})"),
    "sqrt": _Meaning(np.sqrt, "sqrtf({0})", "sqrt({0})"),
    "exp": _Meaning(np.exp, "expf({0})", f"select(exp(max({{0}}, -200.0)), {_WGSL_INF}, {{0}} > 88.72)"),
    "log": _Meaning(np.log, "logf({0})", f"select(log({{0}}), -{_WGSL_INF}, {{0}} == 0.0)"),
    # Some drivers form tanh from exponentials: NaN for large arguments, and coarse near 0, where the series is exact.
    "tanh": _Meaning(
        np.tanh,
        "tanhf({0})",
        "select(tanh(clamp({0}, -10.0, 10.0)), {0} * (1.0 + {0} * {0} * (-0.33333333 + {0} * {0} * "
        "(0.13333333 + {0} * {0} * (-0.05396825 + {0} * {0} * 0.02186949)))), abs({0}) < 0.25)",
    ),
    # WGSL's pow is undefined unless the base is positive.
    "pow": _Meaning(
        np.power,
        "powf({0}, {1})",
        "select(pow(abs({0}), {1}) * select(1.0, -1.0, ({0} < 0.0) && fract({1} * 0.5) == 0.5), "
        f"select(f32({{1}} == 0.0), {_WGSL_INF}, {{1}} < 0.0), {{0}} == 0.0)",
    ),
}
_TYPES = {
    "cuda": {"bool": "bool", "int": "int", "float": "float"},
    "wgsl": {"bool": "bool", "int": "i32", "float": "f32"},
}


def _meaning(step: Step) -> _Meaning:
    return _MEANINGS.get(f"{step.kind} {step.op}") or _MEANINGS[step.op]


def _literal(step: Step, language: str) -> str:
    if step.kind != "float":
        return str(step.value).lower()
    if math.isfinite(step.value):
        return f"{step.value!r}f"
    infinity = _WGSL_INF if language == "wgsl" else "__int_as_float(0x7f800000)"
    return infinity if step.value > 0 else f"-{infinity}"


@dataclass(frozen=True)
class Expr:
    """A function of (score, head, q_pos, kv_pos) whose result is its last step. Equal structure means equal Expr."""

    steps: tuple[Step, ...]

    def evaluate(self, score: ArrayLike, head: ArrayLike, q_pos: ArrayLike, kv_pos: ArrayLike) -> NDArray[Any]:
        """The value on arrays that broadcast together, in the float type of `score`."""
        float_type = np.result_type(np.asarray(score), np.float32)
        types: dict[str, Any] = {"bool": np.bool_, "int": np.int32, "float": float_type}
        given = dict(zip(ARGUMENTS, (score, head, q_pos, kv_pos), strict=True))
        values: list[Any] = []
        with np.errstate(all="ignore"):  # both sides of a `where` are computed
            for step in self.steps:
                args = [values[i] for i in step.args]
                if step.op in ("const", "cast", *given):
                    value = args[0] if args else given.get(step.op, step.value)
                else:
                    value = _meaning(step).numpy(*args)
                values.append(np.asarray(value).astype(types[step.kind], copy=False))
        shape = np.broadcast_shapes(*(np.shape(x) for x in given.values()))
        result: NDArray[Any] = values[-1]
        return result if result.shape == shape else np.broadcast_to(result, shape).copy()

    def source(self, language: str) -> str:
        """The body of a function `(score: f32, head: i32, q_pos: i32, kv_pos: i32) -> f32` in "cuda" or "wgsl"."""
        if language not in _TYPES:
            raise InvalidInput(f"Expr.source: expected language 'cuda' or 'wgsl', got {language!r}")
        lines = []
        unbounded: set[int] = set()  # the steps that may hold the stand-in for infinity
        for i, step in enumerate(self.steps):
            type_name, args = _TYPES[language][step.kind], [f"t{arg}" for arg in step.args]
            if step.op in ARGUMENTS:
                text = step.op
            elif step.op == "const":
                text = _literal(step, language)
            elif step.op == "cast":
                text = f"{type_name}({args[0]})"
            else:
                text = getattr(_meaning(step), language).format(*args)
            inherited = [arg for arg in step.args if arg in unbounded]
            if step.kind == "float" and (inherited or step.op == "log" or math.isinf(step.value)):
                unbounded.add(i)
            if language == "cuda":
                lines.append(f"const {type_name} t{i} = {text};")
                continue
            # Scaling must not turn the stand-in into an ordinary, visible score.
            scaled = {"mul": step.args, "div": step.args[:1]}.get(step.op, ())
            for arg in (arg for arg in scaled if arg in unbounded):
                text = f"select({text}, sign({args[0]}) * sign({args[1]}) * {_WGSL_INF}, abs(t{arg}) >= {_WGSL_INF})"
            lines.append(f"let t{i}: {type_name} = {text};")
        last = f"t{len(self.steps) - 1}"
        lines.append(f"return {last};" if language == "cuda" else f"return max({last}, -{_WGSL_INF});")
        return "\n".join(lines)
