"""The values of a `config.json`, each checked as it is read, and named if it is wrong."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from baracuda.errors import InvalidInput, Unsupported
from baracuda.layouts import whole_number


class Options(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, other: Mapping[str, Any]) -> "Options":
        return Options({**self, **other})

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = default if self.get(key) is None else self[key]
        if isinstance(value, float) and value.is_integer():  # JSON has one type of number.
            value = int(value)
        return whole_number("model", f"{key} in config.json", value, minimum)

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        value = self.get(key, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not 0 <= value < math.inf or (value == 0 and not may_be_zero):
            raise bad_value(key, "a positive number", value)
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, False, True):
            raise bad_value(key, "true or false", self[key])
        return bool(self.get(key))

    def choice(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        value = default if self.get(key) is None else self[key]
        if not isinstance(value, str) or value not in allowed:
            raise Unsupported(f"model: expected {key} in config.json to be {' or '.join(allowed)}, got {value!r:.200}")
        return value

    def items_of(self, key: str, length: int, default: list[Any] | None = None) -> list[Any]:
        values = default if self.get(key) is None else self[key]
        if not isinstance(values, list | tuple) or len(values) != length:
            raise bad_value(key, f"a list of {length} values", values)
        return list(values)

    def section(self, key: str) -> "Options":
        """An object within this one; empty if there is none."""
        values = self.get(key) or {}
        if not isinstance(values, Mapping):
            raise bad_value(key, "an object", values)
        return Options(values)

    def require(self, **implemented: Any) -> None:
        """Refuse an option that is set to anything else, since it would change the arithmetic."""
        for key, value in implemented.items():
            if self.get(key) not in (None, value):
                raise Unsupported(f"model: expected {key}={value!r} in config.json, got {self[key]!r:.200}")


def bad_value(key: str, expectation: str, value: Any) -> InvalidInput:
    return InvalidInput(f"model: expected {key} in config.json to be {expectation}, got {value!r:.200}")
