"""Finding and opening devices by name. Nothing is opened before it is asked for."""

import functools
import importlib
import os
import re
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from .base import Device
from .host import HOST

_MODULES = {"cuda": ".cuda.device", "wgpu": ".webgpu.device"}
_INSTALL = {
    "cuda": "install the extra that matches the driver: baracuda[cuda12] or baracuda[cuda13]",
    "wgpu": "install wgpu",
}


def device(name: "str | Device | Any | None" = None) -> Device:
    """Open "cuda", "cuda:1", "wgpu", "wgpu:1" or "cpu".

    With no name: the variable BARACUDA_DEVICE, else CUDA, else a hardware wgpu adapter, else cpu.
    "wgpu-floor" is a wgpu adapter lowered to WebGPU's smallest limits, with no f16 and no subgroups.
    """
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("BARACUDA_DEVICE")
        if not name:
            return _best()
    return _named(str(name))


def devices() -> list[Device]:
    """Every device that can be opened, CUDA first."""
    found = [_open(backend, i, False) for backend in _MODULES for i in range(_count(backend))]
    return [*found, HOST]


def missing_backends() -> dict[str, str]:
    """The backends that have no device, each with the reason."""
    return {backend: found for backend in _MODULES if isinstance(found := _probe(backend), str)}


@functools.cache
def _named(name: str) -> Device:
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"(cuda|wgpu|wgpu-floor)(?::(\d+))?", name)
    if not match:
        raise InvalidInput(f'device: expected "cuda", "cuda:N", "wgpu", "wgpu:N" or "cpu", got {name!r}')
    backend, index = match[1].removesuffix("-floor"), int(match[2] or 0)
    if isinstance(reason := _probe(backend), str):
        raise Unsupported(f"device: {name} is not available: {reason}")
    if index >= _count(backend):
        raise Unsupported(f"device: {name} is not available: found {_count(backend)} {backend} device(s)")
    return _open(backend, index, backend != match[1])


@functools.cache
def _best() -> Device:
    if _count("cuda"):
        return _named("cuda")
    if _count("wgpu") and not _named("wgpu").limits.software:
        return _named("wgpu")
    return HOST


def _module(backend: str) -> Any:
    return importlib.import_module(_MODULES[backend], __package__)


@functools.cache
def _probe(backend: str) -> int | str:
    """The number of devices, or why there is none."""
    try:
        return int(_module(backend).count())
    except ImportError as error:
        return f"{str(error).strip().splitlines()[0]}; {_INSTALL[backend]}"
    except Unsupported as error:
        return str(error)


def _count(backend: str) -> int:
    found = _probe(backend)
    return 0 if isinstance(found, str) else found


@functools.cache
def _open(backend: str, index: int, floor: bool) -> Device:
    module = _module(backend)
    opened: Device = module.CudaDevice(index) if backend == "cuda" else module.WebGpuDevice(index, floor)
    return opened
