"""What a `Weight` is made from: each constructor's arguments, validated, as rows that are unpacked on demand."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import backends, dtypes
from ..arithmetic import ceil_div
from ..dtypes import E4M3, F32, F64, FLOATS, I8, I32, INTEGERS, U8, DType, HostArray
from ..errors import InvalidInput
from . import gguf_blocks, rounding
from .encoding import CHUNK, Encoding, Fields, count_groups

# Some rows of one matrix: a slice, after the expert if there are experts.
Rows = tuple[Any, ...]
_CODE_BITS = (2, 3, 4, 5, 6, 8)


class Source(NamedTuple):
    format: str
    shape: tuple[int, ...]
    encoding: Encoding
    fields: Callable[[Rows], Fields]
    # The column that each stored one stands for, if they are not in turn.
    order: HostArray | None = None


def gguf(blocks: Any, format: Any) -> Source:
    op, name = "Weight.from_gguf", getattr(format, "name", format)
    if not isinstance(name, str):
        raise InvalidInput(f"{op}: expected the name of a format, such as 'Q4_K', got {format!r:.60}")
    if (known := gguf_blocks.FORMATS.get(name.upper())) is None:
        raise InvalidInput(f"{op}: expected one of the formats {', '.join(gguf_blocks.FORMATS)}, got {name!r:.60}")
    data = _matrices(op, "blocks", blocks, (U8,))
    count, rest = divmod(data.shape[-1], known.block_bytes)
    if rest:
        raise InvalidInput(f"{op}: expected rows of {name} blocks of {known.block_bytes} bytes, got {data.shape[-1]}")
    shape = (*data.shape[:-1], count * known.block_values)
    return Source(name.upper(), shape, known.encoding, lambda rows: known.fields(data[rows]))


def rounded(array: Any, format: Any, group_size: Any) -> Source:
    op = "Weight.quantize"
    if not isinstance(format, str) or format not in rounding.ENCODINGS:
        raise InvalidInput(f"{op}: expected one of the formats {', '.join(rounding.ENCODINGS)}, got {format!r:.60}")
    values, encoding = _matrices(op, "array", array, (*FLOATS, F64)), rounding.ENCODINGS[format]
    if group_size is not None:
        encoding = replace(encoding, group=_group(op, group_size, values.shape[-1]))
    return Source(format, values.shape, encoding, lambda rows: rounding.round_rows(values[rows], encoding))


def integers(codes: Any, scales: Any, bits: Any, group_size: Any, zeros: Any, biases: Any, group_index: Any) -> Source:
    op = "Weight.from_codes"
    if not _is_integer(bits) or bits not in _CODE_BITS:
        raise InvalidInput(f"{op}: expected bits to be one of {_CODE_BITS}, got {bits!r:.60}")
    bits, codes = int(bits), _matrices(op, "codes", codes, INTEGERS)
    group = 0 if group_size is None else _group(op, group_size, codes.shape[-1])
    shape = (*codes.shape[:-1], count_groups(codes.shape[-1], group))
    # Signed codes are stored from zero up, and their zeros move with them.
    shift = 1 << bits - 1 if codes.dtype == I8 else 0
    _check_range(op, "codes", codes, -shift, (1 << bits) - shift)
    zeros = _host(op, "zeros", 0 if zeros is None else zeros, INTEGERS)
    # GPTQ stores a zero less one, so it may lie just past the codes.
    _check_range(op, "zeros", zeros, -shift, min((1 << bits) + 1, 256) - shift)
    zero, zeros = (0, _broadcast(op, "zeros", zeros, shape)) if zeros.ndim else (int(zeros) + shift, None)
    scales = _broadcast(op, "scales", _host(op, "scales", scales, (*FLOATS, F64)), shape)
    if biases is not None:
        biases = _broadcast(op, "biases", _host(op, "biases", biases, (*FLOATS, F64)), shape)
    is_stored_type = scales.dtype in FLOATS and (biases is None or biases.dtype == scales.dtype)
    encoding = Encoding(
        bits, group, scales.dtype if is_stored_type else F32, "int", zero, zeros is not None, biases is not None
    )

    order = None if group_index is None else _order(op, group_index, codes.shape[-1], group)

    def fields(rows: Rows) -> Fields:
        own_codes = (codes[rows] if order is None else codes[rows].take(order, axis=1)).astype(U8) + shift
        own_zeros = None if zeros is None else zeros[rows].astype(U8) + shift
        return Fields(own_codes, scales[rows], None if biases is None else biases[rows], own_zeros)

    return Source(f"int{bits}", codes.shape, encoding, fields, order)


def fp8(values: Any, scales: Any, block: Any) -> Source:
    op = "Weight.from_fp8"
    values, scales = _matrices(op, "values", values, (E4M3,)), _host(op, "scales", scales, (*FLOATS, F64))
    *experts, n, k = values.shape
    if block is None:
        height, group = 1, 0
        scales = scales[..., None] if scales.shape == (*experts, n) else scales
    elif isinstance(block, tuple | list) and len(block) == 2 and _is_integer(block[0]) and block[0] > 0:
        height, group = int(block[0]), _group(op, block[1], k)
    else:
        raise InvalidInput(f"{op}: expected block to be (rows, columns), got {block!r:.60}")
    scales = _broadcast(op, "scales", scales, (*experts, ceil_div(n, height), count_groups(k, group)))

    def fields(rows: Rows) -> Fields:
        codes = values[rows].view(U8)
        if (codes & 0x7F).max() == 0x7F:
            raise InvalidInput(f"{op}: expected values that are numbers, got NaN")
        return Fields(codes, scales[rows[:-1]][np.arange(*rows[-1].indices(n)) // height])

    return Source("fp8", values.shape, Encoding(8, group, F32, "e4m3"), fields)


def mxfp4(codes: Any, exponents: Any) -> Source:
    op = "Weight.from_mxfp4"
    codes, exponents = _matrices(op, "codes", codes, INTEGERS), _host(op, "exponents", exponents, INTEGERS)
    _check_range(op, "codes", codes, 0, 16)
    # The exponent 255 stands for NaN.
    _check_range(op, "exponents", exponents, 0, 255)
    exponents = _broadcast(op, "exponents", exponents, (*codes.shape[:-1], ceil_div(codes.shape[-1], CHUNK)))
    return Source("MXFP4", codes.shape, gguf_blocks.MXFP4, lambda rows: Fields(codes[rows].astype(U8), exponents[rows]))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _host(op: str, name: str, x: Any, allowed: Collection[DType]) -> HostArray:
    if x is None:
        raise InvalidInput(f"{op}: expected an array for {name}, got None")
    array = backends.view(x, f"{op}: {name}")
    if array.dtype not in allowed:
        raise InvalidInput(f"{op}: expected {name} to be {dtypes.names(allowed)}, got {array.dtype.name}")
    return array.host if array.device is backends.HOST else array.numpy()


def _matrices(op: str, name: str, x: Any, allowed: Collection[DType]) -> HostArray:
    host = _host(op, name, x, allowed)
    if host.ndim not in (2, 3) or not host.shape[-1]:
        raise InvalidInput(f"{op}: expected {name} [N, row] or [E, N, row] with rows not empty, got shape {host.shape}")
    return host


def _broadcast(op: str, name: str, host: HostArray, shape: tuple[int, ...]) -> HostArray:
    """A missing axis is refused, since it could be the rows' or the groups'."""
    fits = host.ndim == len(shape) and all(n in (1, m) for n, m in zip(host.shape, shape, strict=True))
    if not fits and host.size != 1:
        raise InvalidInput(f"{op}: expected {name} of shape {shape}, got {host.shape}")
    return np.broadcast_to(host if fits else host.reshape(()), shape)


def _check_range(op: str, name: str, host: HostArray, low: int, end: int) -> None:
    if host.size and not low <= (least := int(host.min())) <= (most := int(host.max())) < end:
        raise InvalidInput(f"{op}: expected {name} from {low} to {end - 1}, got {least if least < low else most}")


def _order(op: str, group_index: Any, k: int, group: int) -> HostArray | None:
    """The columns, sorted by their groups; None if they already are."""
    index, in_turn = _host(op, "group_index", group_index, INTEGERS), np.arange(k) // (group or k)
    if index.shape != (k,) or (np.sort(index) != in_turn).any():
        raise InvalidInput(f"{op}: expected group_index [{k}] to name each group {group or k} times, got {index!r:.60}")
    return None if (index == in_turn).all() else np.argsort(index, kind="stable").astype(I32)


def _group(op: str, size: Any, k: int) -> int:
    if not _is_integer(size) or (size < 1 and size != -1):
        raise InvalidInput(f"{op}: expected a positive group size, or -1 for whole rows, got {size!r:.60}")
    if size == -1 or size >= k:
        return 0
    if size != CHUNK // 2 and size % CHUNK:
        raise InvalidInput(f"{op}: expected groups of 16 values, a multiple of {CHUNK} or a whole row, got {size}")
    return int(size)
