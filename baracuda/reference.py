"""Each op in plain float64 NumPy, under the op's own name."""

import importlib
from pathlib import Path

for _path in sorted((Path(__file__).parent / "ops").glob("*/reference.py")):
    _module = importlib.import_module(f"baracuda.ops.{_path.parent.name}.reference")
    globals().update({name: getattr(_module, name) for name in getattr(_module, "__all__", [])})
