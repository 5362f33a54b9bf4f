"""How each library stores a quantised matrix [N, K]. A layout gives None for a module that was left in floats."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda.arithmetic import ceil_div

from ..tensors import Shape, Tensor, check_shape
from .shards import FLOAT_TYPES, Stored

# The rows and columns that share a scale; -1 is all of them.
Span = tuple[int, int]
TENSOR: Span = (-1, -1)
CHANNEL: Span = (1, -1)
MLX_BITS, MLX_GROUPS = (4, 2, 3, 5, 6, 8), (64, 32, 128)

T = TypeVar("T")
_WORDS = ("I32", "U32")
# Where AWQ keeps each of eight neighbouring rows in their word.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class Module:
    """The stored tensors of one matrix. `used` collects those that a layout has taken."""

    def __init__(self, stored: Mapping[str, Stored], name: str, shape: Shape) -> None:
        self._stored, self.name, self.shape = stored, name, shape
        self.used: set[str] = set()

    def get(self, part: str) -> Stored | None:
        return self._stored.get(f"{self.name}.{part}")

    def type(self, part: str) -> str | None:
        stored = self.get(part)
        return stored.type if stored else None

    def take(self, part: str, types: Collection[str], *shapes: Shape) -> Stored:
        """It must have one of these types and one of these shapes."""
        name, stored = f"{self.name}.{part}", self.get(part)
        if stored is None:
            raise bc.InvalidInput(f"model: expected a tensor named {name}")
        if stored.type not in types:
            raise bc.Unsupported(f"model: expected {name} to be one of {', '.join(types)}, got {stored.type}")
        if stored.shape not in shapes:
            check_shape(name, shapes[0], stored.shape)
        self.used.add(name)
        return stored

    def take_among(self, part: str, types: Collection[str], meanings: Sequence[tuple[Shape, T]]) -> tuple[Stored, T]:
        """With what its shape means: the first of those listed for it."""
        stored = self.take(part, types, *(shape for shape, _ in meanings))
        return stored, next(meaning for shape, meaning in meanings if shape == stored.shape)

    def grid(self, span: Span) -> tuple[int, int]:
        height, width = (1 if step == -1 else ceil_div(n, step) for n, step in zip(self.shape, span, strict=True))
        return height, width

    def tensor(self, read: Callable[[slice], bc.Weight], *parts: Stored | None) -> Tensor:
        nbytes = sum(part.map().nbytes for part in parts if part)
        return Tensor(self.shape, read, 8 * nbytes / math.prod(self.shape))


Layout = Callable[[Module], Tensor | None]


def awq(module: Module, group: int) -> Tensor | None:
    """Transposed, with eight rows to a word."""
    if module.get("qweight") is None:
        return None
    (n, k), groups = module.shape, module.grid((1, group))[1]
    codes, zeros = module.take("qweight", _WORDS, (k, n // 8)), module.take("qzeros", _WORDS, (groups, n // 8))
    scales = module.take("scales", FLOAT_TYPES, (groups, n))

    def read(rows: slice) -> bc.Weight:
        def unpacked(stored: Stored) -> NDArray[np.uint8]:
            words = stored.map()[:, rows.start // 8 : ceil_div(rows.stop, 8)]
            places = np.arange(rows.stop - rows.start) + rows.start % 8
            order: NDArray[np.int64] = places // 8 * 8 + _AWQ_PLACES[places % 8]
            return _unpack(words, 4).T[order]

        own_scales = scales.map().T[rows]
        return bc.Weight.from_codes(
            unpacked(codes), own_scales, bits=4, group_size=group, zeros=unpacked(zeros), device="cpu"
        )

    return module.tensor(read, codes, zeros, scales)


def gptq(module: Module, widths: Sequence[int], groups: Sequence[int], is_first_version: bool) -> Tensor | None:
    """Transposed, with the codes packed along K and the zeros along N. The shapes tell a module's width and group."""
    if module.get("qweight") is None:
        return None
    n, k = module.shape
    codes, bits = module.take_among("qweight", _WORDS, [((_words(k, bits), n), bits) for bits in widths])
    scales, group = module.take_among("scales", FLOAT_TYPES, [(module.grid((1, size))[::-1], size) for size in groups])
    zeros = module.take("qzeros", _WORDS, (scales.shape[0], _words(n, bits)))
    options: dict[str, Any] = {"bits": bits, "group_size": group, "group_index": _group_index(module, "g_idx", group)}

    def read(rows: slice) -> bc.Weight:
        own_codes = _unpack(codes.map().T[rows], bits)[:, :k]
        all_zeros = _plus_one(zeros.map(), bits) if is_first_version else _unpack(zeros.map(), bits)
        return bc.Weight.from_codes(own_codes, scales.map().T[rows], zeros=all_zeros.T[rows], device="cpu", **options)

    return module.tensor(read, codes, zeros, scales)


def _plus_one(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """GPTQ's first version stores each zero less one.

    GPTQModel subtracts from whole words where codes fill them, so a zero of 0 has borrowed from its neighbour.
    """
    mask = (1 << bits) - 1
    if 32 % bits:
        return (_unpack(words, bits) + 1 & mask).astype(np.uint8)
    return _unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // mask), bits)


def fp8(module: Module, spans: Sequence[Span]) -> Tensor | None:
    """`weight_scale_inv` multiplies the values too, whatever its name says."""
    if module.type("weight") in (None, *FLOAT_TYPES):
        return None
    values = module.take("weight", ["F8_E4M3"], module.shape)
    scales = _Scales.of(module, "weight_scale_inv" if module.get("weight_scale_inv") else "weight_scale", spans)

    def read(rows: slice) -> bc.Weight:
        own_scales = scales.for_rows(scales.stored.map(), rows)
        return bc.Weight.from_fp8(values.map()[rows], own_scales, block=(1, scales.span[1]), device="cpu")

    return module.tensor(read, values, scales.stored)


def compressed_tensors(module: Module, widths: Sequence[int], spans: Sequence[Span], symmetric: bool) -> Tensor | None:
    """Its config may give a scheme for each of several groups of modules; the stored types and shapes tell which."""
    (n, k), packed = module.shape, module.get("weight_packed")
    if packed is not None and packed.type == "U8":
        return _mxfp4(module, module.take("weight_packed", ["U8"], (n, k // 2)), "weight_scale")
    if packed is None and module.type("weight") != "I8":
        return fp8(module, spans)
    if packed is None:
        codes, bits = module.take("weight", ["I8"], module.shape), 8
    else:
        shapes = [((n, _words(k, bits)), bits) for bits in widths or [4]]
        codes, bits = module.take_among("weight_packed", _WORDS, shapes)
    scales, zeros = _Scales.of(module, "weight_scale", spans), None
    index = _group_index(module, "weight_g_idx", scales.span[1])
    options: dict[str, Any] = {"bits": bits, "group_size": scales.span[1], "group_index": index}
    if module.type("weight_zero_point") == "I32":
        zeros = module.take("weight_zero_point", _WORDS, (_words(scales.grid[0], bits), scales.grid[1]))
    elif module.get("weight_zero_point") or not symmetric:
        zeros = module.take("weight_zero_point", ["I8"], scales.stored.shape)
    # Codes and zeros are signed, and packed ones are stored from zero up.
    middle = 1 << bits - 1

    def read(rows: slice) -> bc.Weight:
        own_codes = codes.map()[rows].view(np.uint8) ^ middle if packed is None else _unpack(codes.map()[rows], bits)
        own_zeros: Any = middle
        if zeros is not None and zeros.type == "I8":
            own_zeros = scales.for_rows(zeros.map(), rows).astype(np.int32) + middle
        elif zeros is not None:
            own_zeros = scales.for_rows(_unpack(zeros.map().T, bits).T[: scales.grid[0]], rows)
        own_scales = scales.for_rows(scales.stored.map(), rows)
        return bc.Weight.from_codes(own_codes[:, :k], own_scales, zeros=own_zeros, device="cpu", **options)

    return module.tensor(read, codes, scales.stored, zeros)


def mxfp4(module: Module) -> Tensor | None:
    """gpt-oss's experts, in blocks of 32 codes."""
    if module.get("blocks") is None:
        return None
    n, k = module.shape
    blocks = module.take("blocks", ["U8"], (n, k // 32, 16))
    return _mxfp4(module, blocks.view(lambda array: array.reshape(n, -1)), "scales")


def mlx(module: Module) -> Tensor | None:
    """The stored types and shapes tell a module's mode, as they do for MLX itself."""
    if module.get("scales") is None:
        return None
    n, k = module.shape
    if module.type("scales") == "U8":
        return _mxfp4(module, module.take("weight", _WORDS, (n, _words(k, 4))), "scales")
    codes, bits = module.take_among("weight", _WORDS, [((n, _words(k, bits)), bits) for bits in MLX_BITS])
    scales, group = module.take_among("scales", FLOAT_TYPES, [(module.grid((1, size)), size) for size in MLX_GROUPS])
    biases = module.take("biases", FLOAT_TYPES, scales.shape)

    def read(rows: slice) -> bc.Weight:
        own_codes = _unpack(codes.map()[rows], bits)[:, :k]
        return bc.Weight.from_codes(
            own_codes, scales.map()[rows], bits=bits, group_size=group, biases=biases.map()[rows], device="cpu"
        )

    return module.tensor(read, codes, scales, biases)


def _mxfp4(module: Module, codes: Stored, scales_part: str) -> Tensor:
    exponents = module.take(scales_part, ["U8"], module.grid((1, 32)))

    def read(rows: slice) -> bc.Weight:
        own_codes = _unpack(codes.map()[rows], 4)[:, : module.shape[1]]
        return bc.Weight.from_mxfp4(own_codes, exponents.map()[rows], device="cpu")

    return module.tensor(read, codes, exponents)


class _Scales(NamedTuple):
    stored: Stored
    span: Span
    grid: tuple[int, int]

    @classmethod
    def of(cls, module: Module, part: str, spans: Sequence[Span]) -> "_Scales":
        """The first of `spans` that explains their shape. Libraries leave out axes of one."""
        meanings: list[tuple[Shape, Span]] = []
        for span in spans:
            grid = module.grid(span)
            shapes = (grid, *([grid[:1]] if span[1] == -1 else []), *([()] if span == TENSOR else []))
            meanings += [(shape, span) for shape in shapes]
        stored, span = module.take_among(part, FLOAT_TYPES, meanings)
        return cls(stored, span, module.grid(span))

    def for_rows(self, values: NDArray[Any], rows: slice) -> NDArray[Any]:
        """[rows, groups], from values that are laid out as the scales are."""
        index = np.arange(rows.start, rows.stop)
        own: NDArray[Any] = values.reshape(self.grid)[0 * index if self.span[0] == -1 else index // self.span[0]]
        return own


def _group_index(module: Module, part: str, group: int) -> NDArray[Any] | None:
    """Each column's group, where activation order has mixed them. All -1 stands for not set."""
    if module.get(part) is None:
        return None
    k = module.shape[1]
    index, in_order = np.array(module.take(part, ["I32"], (k,)).map()), np.arange(k) // (k if group == -1 else group)
    if (index == in_order).all() or (index == -1).all():
        return None
    if (np.sort(index) != in_order).any():
        raise bc.InvalidInput(f"model: expected {module.name}.{part} to give each group its share of the columns")
    return index


def _words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row is one stream of codes, from the lowest bit of its first word up."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    # So many bytes hold a whole number of codes.
    width = math.lcm(bits, 8) // 8
    raw = np.pad(raw, ((0, 0), (0, -raw.shape[1] % width))).reshape(len(raw), -1, width)
    codes = np.empty((*raw.shape[:2], 8 * width // bits), np.uint8)
    for index in range(codes.shape[2]):
        byte, shift = divmod(index * bits, 8)
        code = raw[..., byte] >> shift
        if shift + bits > 8:
            code |= raw[..., byte + 1] << 8 - shift
        codes[..., index] = code & (1 << bits) - 1
    return codes.reshape(len(raw), -1)
