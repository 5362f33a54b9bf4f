"""What llama.cpp's converter does to a tensor's rows, columns and values, so that reading can undo it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config import ModelConfig
from ..families.qwen3_next import Qwen3Next
from .architectures import Architecture

Places = NDArray[np.int64]


class Conversion:
    """Tensors go by transformers' names."""

    def __init__(self, architecture: Architecture, config: ModelConfig) -> None:
        self._architecture, self._config = architecture, config
        self._delta = config.family.delta if isinstance(config.family, Qwen3Next) else None

    def rows(self, key: str, name: str, start: int, count: int) -> Places:
        """Where each of the tensor's `count` rows lies in `key`, of whose rows it has those from `start` on."""
        places, delta = np.arange(start, start + count), self._delta
        if self._architecture.interleaves_heads and (".q_proj." in name or ".k_proj." in name):
            return _transposed(places, self._config.head_dim // 2, 2, 1)
        if delta is None or ".linear_attn." not in name:
            return places
        if ".ssm_ba." in key:  # It has b and a of one key head, and then those of the next.
            return _transposed(np.arange(2 * count), delta.key_heads, 2, count // delta.key_heads)[places]
        if name.endswith((".norm.weight", ".out_proj.weight")):
            return places
        queries_and_keys = sum(delta.qkv_widths[:2]) if ".in_proj_qkv." in name or ".conv1d." in name else 0
        return np.concatenate([places[:queries_and_keys], self._untiled(places[queries_and_keys:])])

    def columns(self, name: str, count: int) -> Places | None:
        """Where each column lies, if any has moved."""
        if not name.endswith(".linear_attn.out_proj.weight"):
            return None
        places = self._untiled(np.arange(count))
        return None if (places == np.arange(count)).all() else places

    def values(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """The converter has added their offset to norms, and has turned `A_log` into the rate that it stands for."""
        offset = self._config.family.norm_offset
        if offset and name.endswith("norm.weight") and ".linear_attn." not in name:
            return stored.astype(np.float32) - np.float32(offset)
        if name.endswith(".A_log"):
            with np.errstate(divide="ignore"):
                logs: NDArray[Any] = np.log(-stored.astype(np.float32))
            return logs
        return stored

    def _untiled(self, places: Places) -> Places:
        if (delta := self._delta) is None or not self._architecture.tiles_value_heads:
            return places
        return _transposed(places, delta.heads // delta.key_heads, delta.key_heads, len(places) // delta.heads)


def _transposed(places: Places, outer: int, inner: int, run: int) -> Places:
    """Each `[outer, inner]` grid of runs, read as `[inner, outer]`."""
    return places.reshape(-1, outer, inner, run).swapaxes(1, 2).ravel()
