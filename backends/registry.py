"""Finding and opening devices by name. Nothing is opened before it is asked for."""

import copyreg
import functools
import importlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from .base import Device
from .fork import disable, fork_message
from .host import HOST

_MODULES = {"cuda": ".cuda.device", "wgpu": ".webgpu.device"}
_INSTALL = {
    "cuda": "install the extra that matches the driver: baracuda[cuda12] or baracuda[cuda13]",
    "wgpu": "install wgpu",
}
_NAMES = ("cuda", "cuda-sm75", "cuda-sm89", "wgpu", "wgpu-floor")

_lock = threading.RLock()
# For each backend that was looked for, its number of devices or why it has none.
_probed: dict[str, int | str] = {}
_opened: dict[tuple[str, int], Device] = {}
# The backends that a parent process started.
_inherited: set[str] = set()


def device(name: "str | Device | Any | None" = None) -> Device:
    """Open "cuda", "cuda:1", "wgpu", "wgpu:1" or "cpu".

    With no name: the variable BARACUDA_DEVICE, else CUDA, else a hardware wgpu adapter, else cpu.
    For tests, "wgpu-floor" is a wgpu adapter lowered to WebGPU's smallest limits, with no f16 and no subgroups, and
    "cuda-sm75" and "cuda-sm89" are an NVIDIA GPU lowered to the limits of those cards.
    """
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("BARACUDA_DEVICE")
        if not name:
            return _best()
    return _named(str(name))


def device_of_gpu(index: int) -> Device:
    """The device for another library's array on this NVIDIA GPU. BARACUDA_DEVICE may hold it to lower limits."""
    return _named(_gpu_name(index, os.environ.get("BARACUDA_DEVICE", "")))


@functools.cache
def _gpu_name(index: int, default: str) -> str:
    name, _, number = default.partition(":")
    is_held = name.startswith("cuda-") and (number or "0") == str(index)
    return f"{name if is_held else 'cuda'}:{index}"


def devices() -> list[Device]:
    """Every device that can be opened, CUDA first."""
    return [*(found for backend in _MODULES if backend not in _inherited for found in _usable(backend)), HOST]


def missing_backends() -> dict[str, str]:
    """The backends that have no usable device, each with the reason."""
    missing = {}
    for backend in _MODULES:
        try:
            _named(backend)
        except Unsupported as error:
            if backend in _inherited or not any(_usable(backend)):
                missing[backend] = str(error).partition("is not available: ")[2]
    return missing


@functools.cache
def _named(name: str) -> Device:
    if name == "cpu":
        return HOST
    match = re.fullmatch(rf"({'|'.join(_NAMES)})(?::(\d{{1,9}}))?", name)
    if not match:
        raise InvalidInput(f'device: expected "cpu", or one of {", ".join(_NAMES)} with an optional ":N", got {name!r}')
    backend, index = match[1].partition("-")[0], int(match[2] or 0)
    try:
        if isinstance(found := fork_message(backend) if backend in _inherited else _probe(backend), str):
            raise Unsupported(found)
        if index >= found:
            raise Unsupported(f"found {found} {backend} device(s)")
        return _open(match[1], index)
    except Unsupported as error:
        raise Unsupported(f"device: {name} is not available: {error}") from None


@functools.cache
def _best() -> Device:
    return next((found for backend in _MODULES for found in _usable(backend) if not found.limits.software), HOST)


def _usable(backend: str) -> Iterator[Device]:
    count = _probe(backend)
    for index in range(0 if isinstance(count, str) else count):
        try:
            yield _open(backend, index)
        except Unsupported:
            continue


def _module(backend: str) -> Any:
    return importlib.import_module(_MODULES[backend], __package__)


def _probe(backend: str) -> int | str:
    with _lock:
        if backend not in _probed:
            try:
                _probed[backend] = int(_module(backend).count())
            except ImportError as error:
                _probed[backend] = f"{str(error).strip().splitlines()[0]}; {_INSTALL[backend]}"
            except Unsupported as error:
                _probed[backend] = str(error)
        return _probed[backend]


def _open(name: str, index: int) -> Device:
    backend, _, held_to = name.partition("-")
    with _lock:
        if (name, index) not in _opened:
            if backend in _inherited:
                raise Unsupported(fork_message(backend))
            _opened[name, index] = _module(backend).open_device(index, held_to)
            copyreg.pickle(type(_opened[name, index]), _by_name)
        return _opened[name, index]


def _by_name(opened: Device) -> tuple[Any, tuple[str]]:
    """How a device is pickled and copied: a process has only one of each name."""
    return device, (opened.name,)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.update(backend for backend, found in _probed.items() if isinstance(found, int))
    _named.cache_clear()
    for opened in _opened.values():
        disable(opened)


copyreg.pickle(type(HOST), _by_name)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
