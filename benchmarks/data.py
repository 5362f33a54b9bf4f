"""Random inputs that cost little to make and nothing to read back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from baracuda.arithmetic import ceil_div

_PERIOD = 1_048_573  # A prime, so that rows of any usual width start at different places in it.


class Random:
    """Normal values, passed through `transform`, in `.array` on the device.

    A megasample drawn on the host repeats to fill the array, so the host knows every value without a read-back.
    """

    def __init__(
        self,
        device: Any,
        shape: Sequence[int],
        dtype: Any = "bfloat16",
        seed: int = 0,
        transform: Callable[[NDArray[np.float32]], ArrayLike] = np.asarray,
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(getattr(ml_dtypes, str(dtype), dtype))
        size = math.prod(shape)
        drawn = np.random.default_rng(seed).standard_normal(min(size, _PERIOD), np.float32)
        self._period = np.asarray(transform(drawn)).astype(self.dtype)
        self.nbytes = size * self.dtype.itemsize
        if device.backend == "cuda":
            self.array = device.empty(self.shape, self.dtype)
            _repeat_on_cuda(self._period, cuda_bytes(self.array))
        else:
            self.array = device.array(self.numpy())

    def numpy(self) -> NDArray[Any]:
        """The values as they were made, whatever has happened to `.array` since."""
        size = math.prod(self.shape)
        repeated = np.tile(self._period.view(np.uint8), ceil_div(size, len(self._period)))
        return np.reshape(repeated.view(self.dtype)[:size], self.shape)

    def rows(self, *index: ArrayLike) -> NDArray[np.float64]:
        """`self.numpy()[index]` in float64, for integer (array) indices on the leading axes."""
        leading, trailing = self.shape[: len(index)], self.shape[len(index) :]
        width, period = math.prod(trailing), len(self._period)
        starts = np.ravel_multi_index(tuple(map(np.asarray, index)), leading) * width % period
        windows = sliding_window_view(np.resize(self._period, period + width), width)
        return np.asarray(windows[starts]).astype(np.float64).reshape(np.shape(starts) + trailing)

    def torch(self) -> Any:
        """A CUDA tensor on the same memory."""
        import torch

        tensor = torch.as_tensor(cuda_bytes(self.array), device="cuda")
        return tensor.view(getattr(torch, self.dtype.name)).view(self.shape)


def cuda_bytes(array: Any) -> Any:
    """A contiguous CUDA `bc.Array` as CuPy bytes. DLPack would refuse FP8."""
    import cupy

    memory = cupy.cuda.UnownedMemory(array.address, array.nbytes, array, array.device.index)
    return cupy.ndarray(array.nbytes, cupy.uint8, cupy.cuda.MemoryPointer(memory, 0))


def cuda_ints(*arrays: Any) -> list[Any]:
    """Each as a contiguous int32 torch tensor."""
    import torch

    return [torch.tensor(np.ascontiguousarray(array), dtype=torch.int32, device="cuda") for array in arrays]


def to_numpy(result: Any) -> NDArray[Any]:
    """A `bc.Array` or a torch tensor on the host, in its own type."""
    if not hasattr(result, "cpu"):
        return np.asarray(result.numpy())
    import torch

    if result.dtype == torch.bfloat16:
        return np.asarray(result.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16))
    return np.asarray(result.cpu().numpy())


def default_dtype(device: Any) -> str:
    return "bfloat16" if device.backend == "cuda" else "float16"


def input_sets(device: Any, nbytes: int) -> int:
    """How many copies of its inputs a row rotates over. On CUDA the timer evicts L2 instead."""
    return 1 if device.backend == "cuda" or nbytes > 500e6 else 2 if nbytes > 100e6 else 4


def _repeat_on_cuda(period: NDArray[Any], target: Any) -> None:
    import cupy

    filled = period.nbytes
    target[:filled].set(period.view(np.uint8))
    while filled < target.size:
        step = min(filled, target.size - filled)
        (target.data + filled).copy_from_device_async(target.data, step)
        filled += step
    cupy.cuda.runtime.deviceSynchronize()
