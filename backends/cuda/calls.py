"""Checked calls into the CUDA driver."""

from typing import Any

from baracuda.errors import Error


def check(result: tuple[Any, ...]) -> Any:
    """The value that a cuda.bindings call returned after its status, if any."""
    if result[0]:
        raise Error(f"CUDA driver: {result[0].name}")
    return result[1] if len(result) > 1 else None
