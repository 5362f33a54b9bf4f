"""The metadata that a GGUF file has under its architecture's name, each value checked as it is read."""

import math
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..files import DAMAGED
from .file import GGUFFile


class Hyperparameters:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self.name = file, file.value("general.architecture", str)

    @property
    def num_layers(self) -> int:
        """Those for multi-token prediction come last, and are not run."""
        blocks, predicting = self.positive("block_count", int), self.get("nextn_predict_layers", int, 0)
        if not 0 <= predicting < blocks <= len(self.file.entries):
            raise InvalidInput(f"model: the layers in the metadata of {self.file.name} do not fit its tensors")
        return int(blocks - predicting)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.file.value(f"{self.name}.{key}", kind, *default)

    def positive(self, key: str, kind: type, *default: float) -> Any:
        value = self.get(key, kind, *default)
        if not 0 < value < math.inf:
            raise InvalidInput(f"model: expected {self.name}.{key} in {self.file.name} to be positive, got {value}")
        return value

    def require(self, key: str, implemented: Any) -> None:
        """Refuse any other value, since it would change the arithmetic."""
        key = f"{self.name}.{key}"
        if (found := self.file.metadata.get(key, implemented)) != implemented:
            expected = f"no {key}" if implemented is None else f"{key}={implemented}"
            raise Unsupported(f"model: expected {expected} in {self.file.name}, got {found!r:.80}")

    def for_each_layer(self, key: str, period: int) -> list[bool]:
        """The key has a flag for each layer, or a period, in each of which the last layer's flag is off."""
        if isinstance(flags := self.file.metadata.get(f"{self.name}.{key}"), list):
            return list(map(bool, flags[: self.num_layers]))
        period = self.positive(key, int, period)
        return [(index + 1) % period != 0 for index in range(self.num_layers)]

    def rope_factors(self, key: str, count: int) -> list[float]:
        """A tensor that has a divisor for each frequency. It is read without downloading the file."""
        entry, name = self.file.entries.get(key), self.file.name
        if entry is None or (entry.type, entry.shape) != ("F32", (count,)):
            raise InvalidInput(f"model: expected {key} in {name} to be {count} of F32")
        raw = self.file.files.peek(entry.file_name, entry.offset, entry.nbytes)
        if len(raw) != entry.nbytes or not ((factors := np.frombuffer(raw, "<f4")) > 0).all():
            raise InvalidInput(f"model: expected {key} in {name} to be positive; {DAMAGED}")
        return list(factors.tolist())
