"""Rounding up in integers, for Python's own and for NumPy arrays of a signed type."""

from typing import Any, overload

from numpy.typing import NDArray


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: NDArray[Any], b: int | NDArray[Any]) -> NDArray[Any]: ...
@overload
def ceil_div(a: int, b: NDArray[Any]) -> NDArray[Any]: ...
def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)  # (a + b - 1) // b could overflow an array's type


@overload
def round_up(a: int, b: int) -> int: ...
@overload
def round_up(a: NDArray[Any], b: int | NDArray[Any]) -> NDArray[Any]: ...
def round_up(a: Any, b: Any) -> Any:
    """The least multiple of `b` that is not below `a`."""
    return a + -a % b


def next_power_of_two(n: int) -> int:
    """The least that is not below `n`, which is positive."""
    return 1 << (n - 1).bit_length()
