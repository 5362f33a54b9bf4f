"""Checked calls into the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from baracuda.errors import Error


def check(result: tuple[Any, ...]) -> Any:
    """The value that a cuda.bindings call returned after its status, if any."""
    if result[0]:
        raise Error(f"CUDA driver: {result[0].name}")
    return result[1] if len(result) > 1 else None


@contextmanager
def current(context: Any) -> Iterator[None]:
    """A new thread has no context, and another library may have made another GPU's current."""
    check(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        check(driver.cuCtxPopCurrent())
