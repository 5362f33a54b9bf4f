"""Parameters that are a scalar or one value a row: their rules, and how they reach a kernel."""

import functools
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...backends import Argument, Array
from ...dtypes import F32, I32, I64, INTEGERS, U32, U64, DType, HostArray
from ...kernel import Buffer, Scalar
from ..call import Call
from ..signature import Varying

_TINY, _HUGE = float(np.finfo(F32).tiny), float(np.finfo(F32).max)


class Rule(NamedTuple):
    """`holds` takes a number or an array. The kernels test the same on what comes in device arrays."""

    dtype: DType
    off: float
    expected: str
    holds: Callable[[Any], Any]


RULES = {
    "temperature": Rule(F32, 1.0, "finite and not negative", lambda x: (x >= 0) & (x <= _HUGE)),
    "top_k": Rule(I32, 0, "a count, or 0 or -1 for all", lambda x: x >= -1),
    "top_p": Rule(F32, 1.0, "above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": Rule(F32, 0.0, "from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "seed": Rule(I64, 0, "an integer of 64 bits", lambda x: (x >= -(2**63)) & (x < 2**64)),
    "step": Rule(I64, 0, "from 0 to 2**63 - 1", lambda x: (x >= 0) & (x < 2**63)),
    "repetition": Rule(F32, 1.0, "finite and above 0", lambda x: (x > 0) & (x <= _HUGE)),
    "frequency": Rule(F32, 0.0, "finite", lambda x: abs(x) <= _HUGE),
    "presence": Rule(F32, 0.0, "finite", lambda x: abs(x) <= _HUGE),
}
FILTERS = ("temperature", "top_k", "top_p", "min_p")
RANDOMNESS = ("seed", "step")
_WORD_NAMES = {name: (f"{name}_high", f"{name}_low") for name in RANDOMNESS}
PENALTIES = ("repetition", "frequency", "presence")

# A number, or a packed array on the call's device with one element or one for each row.
Setting = float | Array
Settings = dict[str, Setting]


def seed_or_fresh(seed: Any) -> Any:
    return secrets.randbits(63) if seed is None else seed


def varying(name: str, value: Any) -> Any:
    """A valid number as a `Varying`, so that calls which differ in it share their launches. Anything else as it is."""
    cls = type(value)
    if name in _WORD_NAMES:
        if cls is int and RULES[name].holds(value):
            high, low = _WORD_NAMES[name]
            return Varying(value, {name: value, high: value >> 32 & 0xFFFFFFFF, low: value & 0xFFFFFFFF})
    elif cls is int or cls is float:
        return _varying_setting(name, value)
    return varying(name, value.item()) if isinstance(value, np.integer | np.float32 | np.float64) else value


@functools.lru_cache(maxsize=256, typed=True)
def _varying_setting(name: str, value: Any) -> Any:
    rule = RULES[name]
    if (type(value) is float and rule.dtype is not F32) or not rule.holds(value):
        return value
    number = _in_range(rule, value)
    return Varying(value, {name: number, f"{name}_value": number})


def mark_varying(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in RULES:
            options[name] = varying(name, value)


def mark_seeded(options: dict[str, Any]) -> None:
    if options.get("seed") is None:
        options["seed"] = seed_or_fresh(None)
    mark_varying(options)


def read(call: Call, rows: int, names: Iterable[str], values: Iterable[Any]) -> Settings:
    """Validate the caller's values, of which None is off, and bring them to the device."""
    return {
        name: _place(call, name, validate(call, rows, name, value)) for name, value in zip(names, values, strict=True)
    }


def _place(call: Call, name: str, setting: Setting) -> Setting:
    dtype = RULES[name].dtype
    if not isinstance(setting, Array):
        return setting
    if dtype == I64 and setting.dtype in (I32, U64):
        return call.input(name, setting if setting.dtype == I32 else setting.view(I64))
    return call.values(name, setting, dtype)


def validate(call: Call, rows: int, name: str, value: Any) -> Setting:
    """A number, or an array with one axis that still lies where the caller has it."""
    rule = RULES[name]
    if value is None:
        return rule.off
    if type(value) is int or (type(value) is float and rule.dtype == F32):
        return _checked_number(call, name, value)
    if name == "seed" and isinstance(value, list | tuple) and all(type(x) is int for x in value):
        # NumPy makes floats of a list with numbers on both sides of 2**63.
        value = np.array([_checked_number(call, name, x) % 2**64 for x in value], U64)
    array = call.view(name, value)
    if array.shape not in ((), (1,), (rows,)):
        raise call.error(f"expected {name} to be a scalar or one value for each of {rows} rows, got {array.shape}")
    if rule.dtype != F32 and array.size and array.dtype not in INTEGERS:
        raise call.error(f"expected {name} to hold integers, got {array.dtype.name}")
    if not call.is_host_value(array):
        return array if array.ndim else array[None]
    host = array.host.astype(np.float64) if rule.dtype == F32 else array.host
    if array.size == 1:
        return _checked_number(call, name, host.item())
    for wrong in host[~rule.holds(host)][:1]:
        _checked_number(call, name, wrong.item())
    if rule.dtype == F32:
        host = np.where(host > 0, host.clip(_TINY), host)
    return call.view(name, host.clip(max=2**31 - 1) if rule.dtype == I32 else host)


def _checked_number(call: Call, name: str, value: float) -> float:
    rule = RULES[name]
    if not rule.holds(value):
        raise call.error(f"expected {name} to be {rule.expected}, got {value}")
    return _in_range(rule, value)


def _in_range(rule: Rule, value: float) -> float:
    if rule.dtype is F32:
        return max(float(value), _TINY) if value > 0 else float(value)
    return min(value, 2**31 - 1) if rule.dtype == I32 else value


def on_host(settings: Settings, rows: int) -> tuple[dict[str, HostArray], HostArray]:
    """For the cpu device: a column for each setting, and which rows break no rule."""
    columns, valid = {}, np.ones(rows, bool)
    for name, setting in settings.items():
        rule = RULES[name]
        values = setting.host if isinstance(setting, Array) else np.asarray(setting, F32 if rule.dtype == F32 else None)
        columns[name] = values if name == "seed" else np.broadcast_to(values, rows)
        valid &= rule.holds(values)
    return columns, valid


def arguments(*names: str) -> list[Argument]:
    """A kernel's arguments for these settings. `sampling/settings` in each language reads them."""
    found: list[Argument] = []
    for name in names:
        dtype = RULES[name].dtype
        found += [Buffer(f"{name}_rows", U32 if dtype == I64 else dtype, packable=True), Scalar(f"{name}_stride")]
        if dtype == I64:
            found += [Scalar(f"{name}_{part}", "u32") for part in ("low", "high", "words")]
        else:
            found.append(Scalar(f"{name}_value", "f32" if dtype == F32 else "i32"))
    return found


def launch_values(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """The values of `arguments`. A stride is 1 or 0 rows, or -1 for a number."""
    values: dict[str, Any] = {}
    for name, setting in settings.items():
        array, number = (setting, 0) if isinstance(setting, Array) else (None, setting)
        values[f"{name}_stride"] = -1 if array is None else int(array.size > 1)
        if RULES[name].dtype == I64:
            words = 0 if array is None else array.dtype.itemsize // 4
            values[f"{name}_rows"] = None if array is None else array.strided((array.size,)).view(U32)
            values[f"{name}_high"], values[f"{name}_low"] = divmod(number % 2**64, 2**32)
            values[f"{name}_words"] = words
        else:
            values[f"{name}_rows"], values[f"{name}_value"] = array, number
    return values
