"""Runs a Python function on symbolic values and records what it computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import InvalidInput
from .program import ARGUMENTS, Expr, Step

_KINDS = ("bool", "int", "float")
_HOW = (
    "write it with + - * / // % **, comparisons, & | ^ ~, abs() and np.where, np.minimum, np.maximum, np.clip, "
    "np.floor, np.exp, np.log, np.sqrt, np.tanh"
)


def _refuse(what: str, how: str = _HOW) -> NoReturn:
    raise InvalidInput(f"score_mod: {what}; {how}")


class Symbol(NDArrayOperatorsMixin):
    """A value being traced. Python's operators reach it as NumPy ufuncs."""

    def __init__(self, op: str, kind: str, *args: Symbol, value: float = 0) -> None:
        self.op, self.kind, self.args, self.value = op, kind, args, value
        # An integer product of two variables, such as a squared distance, soon leaves 32 bits.
        self.wide: bool = kind == "int" and (
            (op == "mul" and all(arg.op != "const" for arg in args))
            or (op in ("add", "sub", "mul", "neg", "abs") and any(arg.wide for arg in args))
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # `score += x` rebinds the name, as it does for a Python number
        if method != "__call__" or options or ufunc.__name__ not in _RULES:
            _refuse(f"np.{ufunc.__name__} cannot be traced")
        return _RULES[ufunc.__name__](*map(_symbol, inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in (np.where, np.clip) or len(args) != 3 or options:
            _refuse(f"this call of np.{function.__name__} cannot be traced")
        if function is np.where:
            condition, (a, b) = _cast(_symbol(args[0]), "bool"), _common(*map(_symbol, args[1:]), min_kind="bool")
            return Symbol("where", a.kind, condition, a, b)
        value, low, high = args
        value = value if low is None else np.maximum(value, low)
        return value if high is None else np.minimum(value, high)

    def __bool__(self) -> NoReturn:
        _refuse(
            "if, and, or, not, min(), max() and chained comparisons cannot be traced",
            "write np.where(condition, a, b), (a < b) & (b < c), |, ~, np.minimum or np.maximum",
        )

    def __float__(self) -> NoReturn:
        _refuse("float() and the math module cannot be traced", "write np.exp(x), np.tanh(x) and so on, or x * 1.0")

    def __index__(self) -> NoReturn:
        _refuse(
            "int() and indexing by an argument cannot be traced",
            "compute the value, as in 2.0 ** -head, choose with np.where(head == 0, a, b), or pass alibi_slopes",
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self.__index__()


def _symbol(x: Any) -> Symbol:
    if isinstance(x, Symbol):
        return x
    if isinstance(x, np.generic | np.ndarray) and x.ndim == 0:
        x = x.item()
    if not isinstance(x, int | float) or math.isnan(x):
        _refuse(f"expected a single number, got {x!r:.60}")
    if isinstance(x, int) and abs(x) < 2**31:
        return Symbol("const", "bool" if isinstance(x, bool) else "int", value=x)
    beyond_f32 = abs(x) > float(np.finfo(np.float32).max)
    return Symbol("const", "float", value=math.copysign(math.inf, x) if beyond_f32 else float(x))


def _cast(x: Symbol, kind: str) -> Symbol:
    if x.kind == kind:
        return x
    if x.op == "const":
        return Symbol("const", kind, value={"bool": bool, "int": int, "float": float}[kind](x.value))
    if x.wide and kind == "float":
        return Symbol(x.op, kind, *(_cast(arg, kind) for arg in x.args))
    return Symbol("cast", kind, x)


def _common(*xs: Symbol, min_kind: str) -> list[Symbol]:
    kind = max(min_kind, *(x.kind for x in xs), key=_KINDS.index)
    return [_cast(x, kind) for x in xs]


def _arithmetic(op: str, min_kind: str = "int") -> Callable[..., Symbol]:
    def rule(*xs: Symbol) -> Symbol:
        args = _common(*xs, min_kind=min_kind)
        return Symbol(op, args[0].kind, *args)

    return rule


def _bitwise(op: str) -> Callable[..., Symbol]:
    def rule(*xs: Symbol) -> Symbol:
        if any(x.kind == "float" for x in xs):
            _refuse("& | ^ ~ expect comparisons or integers, got a float", "bracket each side: (a < b) & (c < d)")
        return _arithmetic(op, "bool")(*xs)

    return rule


def _logical(op: str) -> Callable[..., Symbol]:
    return lambda *xs: Symbol(op, "bool", *(_cast(x, "bool") for x in xs))


def _compare(op: str, a: Symbol, b: Symbol) -> Symbol:
    return Symbol(op, "bool", *_common(a, b, min_kind="float" if op != "eq" and (a.wide or b.wide) else "int"))


def _floor_divide(a: Symbol, b: Symbol) -> Any:
    if b.op == "const" and b.value == 0:
        _refuse("// or % by zero", "give a divisor that is not 0")
    x, y = _common(a, b, min_kind="int")
    if x.kind == "int":
        return Symbol("floordiv", "int", x, y)
    guess = np.floor(x / y)  # a GPU's division may be a bit off, which would move an exact multiple down
    rest = x - guess * y
    return guess + (rest * y >= y * y) - (rest * y < 0)


def _power(base: Symbol, exponent: Symbol) -> Any:
    if exponent.op == "const" and abs(exponent.value) <= 64 and exponent.value == int(exponent.value):
        base, count = _common(base, exponent, min_kind="int")[0], abs(int(exponent.value))
        result: Any = base if count else _cast(_symbol(1), base.kind)
        for bit in bin(count)[3:]:
            result = result * result * base if bit == "1" else result * result
        return 1 / result if exponent.value < 0 else result
    result = _arithmetic("pow", "float")(base, exponent)
    if "float" in (base.kind, exponent.kind):
        return result
    whole = (exponent >= 0) & (abs(result) < 2**22)  # powers of integers are exact in Python
    return np.where(whole, np.floor(result + 0.5), result)


_RULES: dict[str, Callable[..., Any]] = {
    "add": _arithmetic("add"),
    "subtract": _arithmetic("sub"),
    "multiply": _arithmetic("mul"),
    "divide": _arithmetic("div", "float"),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - b * _floor_divide(a, b),
    "power": _power,
    "square": lambda x: x * x,
    "positive": lambda x: x,
    "negative": _arithmetic("neg"),
    "absolute": _arithmetic("abs"),
    "minimum": _arithmetic("min"),
    "maximum": _arithmetic("max"),
    **{name: _arithmetic(name, "float") for name in ("exp", "log", "sqrt", "tanh", "floor")},
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: np.log(x) / math.log(2),
    "log1p": lambda x: np.log(1.0 + x),
    "less": lambda a, b: _compare("lt", a, b),
    "less_equal": lambda a, b: _compare("le", a, b),
    "greater": lambda a, b: _compare("lt", b, a),
    "greater_equal": lambda a, b: _compare("le", b, a),
    "equal": lambda a, b: _compare("eq", a, b),
    "not_equal": lambda a, b: ~_compare("eq", a, b),
    "invert": _bitwise("not"),
    **{f"bitwise_{op}": _bitwise(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
}


def trace(function: Callable[..., Any] | Expr) -> Expr:
    """Record `function(score, head, q_pos, kv_pos)`. The numbers that it closes over become constants."""
    if isinstance(function, Expr):
        return function
    try:
        result = function(*(Symbol(name, kind) for name, kind in ARGUMENTS.items()))
    except (TypeError, AttributeError, IndexError) as error:
        raise InvalidInput(
            f"score_mod: expected a function of (score, head, q_pos, kv_pos) that can be traced ({error}); {_HOW}"
        ) from error
    steps: dict[Step, int] = {}
    numbers: dict[int, int] = {}

    def number(x: Symbol) -> int:
        if id(x) not in numbers:
            step = Step(x.op, x.kind, tuple(map(number, x.args)), x.value)
            numbers[id(x)] = steps.setdefault(step, len(steps))
        return numbers[id(x)]

    number(_cast(_symbol(result), "float"))
    return Expr(tuple(steps))
