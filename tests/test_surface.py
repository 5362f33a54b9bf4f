"""The public names and signatures, pinned in surface.txt. Lines may be added or gain optional parameters, but no more.

After such a change, `python tests/test_surface.py > tests/surface.txt` writes it anew.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import numpy as np

import baracuda as bc

MODULES = ("", ".dense", ".expr", ".masks", ".models", ".reference")
# The rest of these classes is for ops and backends.
ONLY = {
    bc.Array: {"shape", "dtype", "device", "ndim", "size", "nbytes", "numpy", "set", "reshape", "transpose", "view"},
    bc.Device: {"array", "backend", "batch", "capture", "empty", "synchronize", "zeros"},
}


def parameters(function):
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature(kept))


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = {name for base in cls.__mro__ if base.__module__.startswith("baracuda") for name in vars(base)}
    return sorted(name for name in ONLY.get(cls, {*own, *fields}) if not name.startswith("_"))


def lines(name, thing):
    if inspect.isclass(thing):
        is_built = inspect.isfunction(thing.__init__) and thing not in ONLY
        yield name + (parameters(thing.__init__) if is_built else "")
        for member in members(thing):
            yield from lines(f"{name}.{member}", getattr(thing, member, None))
    else:
        is_ours = inspect.isroutine(thing) and (thing.__module__ or "").startswith("baracuda")
        yield name + (parameters(thing) if is_ours else "")


def surface():
    for suffix in MODULES:
        module = bc.dense if suffix == ".dense" else importlib.import_module(f"baracuda{suffix}")
        for name in sorted(module.__all__):
            yield from lines(f"bc{suffix}.{name}", getattr(module, name))


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines(), __doc__


def test_seeds_keep_their_meaning(device):
    flat = np.zeros((3, 1000), np.float32)
    assert bc.sample(flat, seed=42, step=7, device=device).tolist() == [781, 157, 860]
    assert bc.sample(flat, seed=[1, 2, 2**40], step=2**33, device=device).tolist() == [659, 393, 604]


def test_each_op_has_a_reference():
    ops = {name for name in bc.__all__ if inspect.isfunction(getattr(bc, name))} - {"device", "devices"}
    assert ops | set(bc.dense.__all__) - {"rope_table"} == set(bc.reference.__all__)


def test_the_api_page_lists_each_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    assert set(bc.__all__) - set(re.findall(r"`(?:bc\.)?(\w+)", page)) == set()


if __name__ == "__main__":
    print(*surface(), sep="\n")
