"""The cases that every backend must pass. `baracuda check` and the tests both run them."""

import importlib
import pkgutil

from . import cases as _modules
from .checker import Case, Comparison, Outcome, check, distance, poisoned

__all__ = ["Case", "Comparison", "Outcome", "all_cases", "check", "distance", "poisoned"]


def all_cases() -> list[Case]:
    """The `CASES` of every module in `cases/`."""
    names = [f"{_modules.__name__}.{module.name}" for module in pkgutil.iter_modules(_modules.__path__)]
    return [case for name in names for case in getattr(importlib.import_module(name), "CASES", ())]
