"""A GPU device in a forked child, where its driver's threads are gone and any use would hang or fail."""

import ctypes
from typing import Any

from baracuda.errors import Unsupported

from .base import Device


def fork_message(backend: str) -> str:
    return (
        f"{backend} was started before this process was forked, and its driver does not survive that; "
        "fork before the first use of a device, or start processes with the 'spawn' method"
    )


class _Inherited(Device):
    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in ("name", "description", "limits", "backend"):
            return super().__getattribute__(name)
        raise Unsupported(f"{self.name}: {fork_message(self.backend)}")


def disable(device: Device) -> None:
    """Make every use of the device raise, which costs nothing in a process that never forks."""
    # Destroying its driver objects would hang too, even at exit, so it gets a reference that is never dropped.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    device.__class__ = _Inherited  # type: ignore[type-abstract]
