"""How quantised weights lie on a device, and packing and decoding that in NumPy.

    value = scale * factor * (level(code) - zero) + bias * bias_factor

A row of the matrix is a row of u32 words that holds all it needs, so weights are joined, split and looked up by rows.
K is padded to chunks of 32 values. A row is these planes in turn, each starting on a word; one not used is empty.

    low      the codes' low 2, 4 or 8 bits
    high     their other 1 or 2 bits, for codes of 3, 5 and 6 bits
    scales   a scale for each `scale_span` values, followed by its bias if there are biases
    factors  for each group: an i8 factor, followed by a u8 bias factor if there are biases; or, with 4 `factor_bits`,
             one byte that has the factor in its low half and the bias factor in its high half
    zeros    a u8 for each group

In a plane of b bits a chunk is b words. Its values 4q to 4q + 3 are the bytes of
`words[q * b / 8] >> q * b % 8 & mask`, where the mask has the low b bits of each byte.
"""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..arithmetic import ceil_div, round_up
from ..dtypes import E4M3, F32, I8, U8, U32, DType, HostArray

CHUNK = 32
# Where groups have factors, this many values share a scale.
SUPER_BLOCK = 256
# Rows are padded to 16 bytes where that adds no more than this; those of FP8, which TMA reads, to a cache line.
_MAX_PADDING = 0.1
_LEVELS = {
    # Twice the FP4 values, so that they are integers. The scale makes up for it.
    "e2m1": np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], F32),
    "e4m3": np.arange(256, dtype=U8).view(E4M3).astype(F32),
}
_POWERS_OF_TWO = np.exp2(np.arange(256.0) - 128).astype(F32)


class Planes(NamedTuple):
    """The words of a row at which its planes start, after the low one, and the row's length."""

    high_at: int
    scales_at: int
    factors_at: int
    zeros_at: int
    words: int


class Fields(NamedTuple):
    """Some rows, unpacked: u8 codes [rows, K], and the rest [rows, spans or groups]."""

    codes: HostArray
    scales: HostArray
    biases: HostArray | None = None
    zeros: HostArray | None = None
    factors: HostArray | None = None
    bias_factors: HostArray | None = None


@dataclass(frozen=True)
class Encoding:
    """All that a kernel is specialised for to decode weights."""

    bits: int
    # 16, a multiple of 32, or 0 for the whole row. The last group may be short.
    group: int
    # Of scales and biases. A u8 scale e stands for 2 ** (e - 128).
    scale_type: DType
    levels: Literal["int", "e2m1", "e4m3"] = "int"
    # The zero of every group, unless they have their own.
    zero: int = 0
    has_zeros: bool = False
    has_biases: bool = False
    factor_bits: int = 0

    @functools.cached_property
    def key(self) -> str:
        """Stands for it in a call's signature."""
        return repr(self)

    @property
    def low_bits(self) -> int:
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def scale_span(self) -> int:
        return SUPER_BLOCK if self.factor_bits else self.group

    @property
    def scale_bytes(self) -> int:
        """With its bias."""
        return self.scale_type.itemsize * (1 + self.has_biases)

    @property
    def factor_bytes(self) -> int:
        """With its bias factor."""
        return self.factor_bits * (1 + self.has_biases) // 8

    def planes(self, k: int) -> Planes:
        return _planes(self, k)

    def pack(self, fields: Fields, rows: HostArray) -> None:
        """Write the fields into `rows`, which are zeroed words."""
        codes, k = fields.codes, fields.codes.shape[1]
        at = self.planes(k)
        codes = np.pad(codes, ((0, 0), (0, -k % CHUNK))) if k % CHUNK else codes
        quads = np.ascontiguousarray(codes).view(U32)
        if self.high_bits:
            _pack_plane(quads >> self.low_bits & _mask(self.high_bits), rows[:, at.high_at : at.scales_at])
            quads = quads & _mask(self.low_bits)
        _pack_plane(quads, rows[:, : at.high_at])
        _interleave(rows[:, at.scales_at :].view(self.scale_type), fields.scales, fields.biases)
        if fields.factors is not None:
            factors, bias_factors = fields.factors.view(U8), fields.bias_factors
            if self.factor_bits == 4 and bias_factors is not None:
                factors, bias_factors = factors | bias_factors << 4, None
            _interleave(rows[:, at.factors_at :].view(U8), factors, bias_factors)
        if fields.zeros is not None:
            _interleave(rows[:, at.zeros_at :].view(U8), fields.zeros, None)

    @np.errstate(over="ignore", invalid="ignore")
    def decode(self, rows: HostArray, k: int) -> HostArray:
        """The f32 values [rows, K] of rows of words."""
        at, groups = self.planes(k), count_groups(k, self.group)
        quads = _unpack_plane(rows[:, : at.high_at], self.low_bits)
        if self.high_bits:
            quads |= _unpack_plane(rows[:, at.high_at : at.scales_at], self.high_bits) << self.low_bits
        codes = quads.view(U8)
        width = min(self.group or codes.shape[1], codes.shape[1])
        if groups * width > codes.shape[1]:
            codes = np.pad(codes, ((0, 0), (0, groups * width - codes.shape[1])))
        codes = codes[:, : groups * width].reshape(len(rows), groups, width)
        values = codes.astype(F32) if self.levels == "int" else _LEVELS[self.levels].take(codes)
        if self.has_zeros:
            values -= rows[:, at.zeros_at :].view(U8)[:, :groups, None].astype(F32)
        elif self.zero:
            values -= self.zero
        scales, biases = self._scales_and_biases(rows, k)
        values *= scales[:, :, None]
        if self.has_biases:
            values += biases[:, :, None]
        return values.reshape(len(rows), groups * width)[:, :k]

    def _scales_and_biases(self, rows: HostArray, k: int) -> tuple[HostArray, HostArray]:
        """Each group's, times their factors. Without biases the second means nothing."""
        at, spans, groups = self.planes(k), count_groups(k, self.scale_span), count_groups(k, self.group)
        stored = rows[:, at.scales_at :].view(U8)[:, : spans * self.scale_bytes].view(self.scale_type)
        wide = _POWERS_OF_TWO[stored] if self.scale_type == U8 else stored.astype(F32)
        scales, biases = (wide[:, ::2], wide[:, 1::2]) if self.has_biases else (wide, wide)
        if not self.factor_bits:
            return scales, biases
        stored = rows[:, at.factors_at :].view(U8)[:, : groups * self.factor_bytes]
        if self.factor_bits == 4:
            factors, bias_factors = stored & 15, stored >> 4
        else:
            factors, bias_factors = (stored[:, ::2], stored[:, 1::2]) if self.has_biases else (stored, stored)
        sharing = SUPER_BLOCK // self.group
        return scales.repeat(sharing, 1) * factors.view(I8), biases.repeat(sharing, 1) * bias_factors


def count_groups(k: int, group: int) -> int:
    return ceil_div(k, group) if group else 1


@functools.lru_cache(maxsize=256)
def _planes(encoding: Encoding, k: int) -> Planes:
    chunks, groups = ceil_div(k, CHUNK), count_groups(k, encoding.group)
    scales_at = chunks * encoding.bits
    factors_at = scales_at + ceil_div(count_groups(k, encoding.scale_span) * encoding.scale_bytes, 4)
    zeros_at = factors_at + ceil_div(groups * encoding.factor_bytes, 4)
    end = zeros_at + ceil_div(groups * encoding.has_zeros, 4)
    multiples = (32, 4, 1) if encoding.levels == "e4m3" else (4, 1)
    words = next(round_up(end, multiple) for multiple in multiples if -end % multiple <= _MAX_PADDING * end)
    return Planes(chunks * encoding.low_bits, scales_at, factors_at, zeros_at, words)


def _mask(bits: int) -> np.uint32:
    return np.uint32(((1 << bits) - 1) * 0x01010101)


def _pack_plane(quads: HostArray, plane: HostArray) -> None:
    sharing = quads.shape[1] // plane.shape[1]
    for i in range(sharing):
        plane |= quads[:, i::sharing] << i * 8 // sharing


def _unpack_plane(plane: HostArray, bits: int) -> HostArray:
    if bits == 8:
        return plane
    sharing = 8 // bits
    quads = np.empty((len(plane), plane.shape[1] * sharing), U32)
    for i in range(sharing):
        np.bitwise_and(plane >> i * bits, _mask(bits), out=quads[:, i::sharing])
    return quads


def _interleave(plane: HostArray, first: HostArray, second: HostArray | None) -> None:
    count = first.shape[1]
    if second is None:
        plane[:, :count] = first
    else:
        plane[:, : 2 * count : 2], plane[:, 1 : 2 * count : 2] = first, second
