"""LLM inference kernels for CUDA and WebGPU."""

import importlib.util
import importlib as _importlib
from pathlib import Path as _Path

# In a checkout, backends/, paged_kv/ and shaders/ lie beside this package; installed, they lie inside it.
if not (_Path(__file__).parent / "backends" / "__init__.py").exists():
    __path__.append(str(_Path(__file__).parent.parent))

from . import reference
from .backends import Array, Device, device, devices
from .errors import Error, InvalidInput, OutOfPages, Unsupported

__all__ = ["Array", "Device", "Error", "InvalidInput", "OutOfPages", "Unsupported", "device", "devices", "reference"]

for (
    _name
) in "layouts masks ops.attention ops.merge ops.kv ops.sampling ops.sort ops.moe ops.recurrent paged_kv".split():
    if _importlib.util.find_spec(f"baracuda.{_name}"):
        _module = _importlib.import_module(f"baracuda.{_name}")
        _names = {"layouts": ["PageTable"], "masks": ["BlockMask"]}.get(_name, getattr(_module, "__all__", []))
        globals().update({n: getattr(_module, n) for n in _names if hasattr(_module, n)})
for _name in ("expr", "ops.dense"):
    if _importlib.util.find_spec(f"baracuda.{_name}"):
        globals()[_name.rpartition(".")[2]] = _importlib.import_module(f"baracuda.{_name}")
