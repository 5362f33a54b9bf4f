"""The kernel templates, and the jinja environment that renders them."""

import functools
import math
from pathlib import Path
from typing import Any

import jinja2

from baracuda import dtypes
from baracuda.arithmetic import ceil_div, round_up

__all__ = ["render"]

_FOLDERS = {"cuda": ("cuda", "cu"), "wgpu": ("wgsl", "wgsl")}


@functools.cache
def _environment(folder: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(min=min, max=max, zip=zip, gcd=math.gcd, ceil_div=ceil_div, round_up=round_up)
    environment.filters["type"] = dtypes.SHORT_NAMES.__getitem__
    return environment


def render(backend: str, stem: str, context: dict[str, Any]) -> str:
    """The whole source of the kernel `stem`, such as "attention/decode", in the backend's language."""
    folder, suffix = _FOLDERS[backend]
    frame = _environment(folder).get_template(f"lib/kernel.{suffix}.j2")
    return frame.render(context, template=f"{stem}.{suffix}.j2")
