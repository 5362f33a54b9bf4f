"""The references' inputs: any array that an op takes, as NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..quantized import Weight


def plain(x: Any) -> NDArray[Any]:
    """The values of `x` on the host. A list keeps its float64, which an op would round."""
    if isinstance(x, Weight):
        return x.numpy()
    return np.asarray(x) if isinstance(x, list | tuple | np.ndarray) else backends.view(x, "reference").numpy()


def wide(x: Any) -> NDArray[np.float64]:
    """A float64 copy."""
    return plain(x).astype(np.float64)
