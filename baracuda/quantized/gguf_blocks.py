"""GGUF's block formats, taken apart. Each function gets blocks [count, bytes] and gives their fields by block."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..dtypes import F16, I8, U8, U32, HostArray
from .encoding import CHUNK, SUPER_BLOCK, Encoding, Fields


class BlockFormat(NamedTuple):
    block_bytes: int
    encoding: Encoding
    unpack: Callable[[HostArray], Fields]

    @property
    def block_values(self) -> int:
        return SUPER_BLOCK if self.encoding.factor_bits else CHUNK

    def fields(self, rows: HostArray) -> Fields:
        by_block = self.unpack(np.ascontiguousarray(rows).reshape(-1, self.block_bytes))
        return Fields._make(None if field is None else field.reshape(len(rows), -1) for field in by_block)


def _spread(packed: HostArray, bits: int, run: int) -> HostArray:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` values above those, and so on."""
    words = np.ascontiguousarray(packed).view(U32).reshape(-1)
    # A run moves as one element, since NumPy is slow over a short last axis.
    whole_run = np.dtype((np.void, run))
    spread = np.empty((words.nbytes // run, 8 // bits), whole_run)
    for i in range(8 // bits):
        spread[:, i] = (words >> i * bits & np.uint32(((1 << bits) - 1) * 0x01010101)).view(whole_run)
    return spread.view(U8).reshape(len(packed), -1)


def _half(blocks: HostArray, at: int) -> HostArray:
    return blocks[:, at : at + 2].view(F16)


def _five_bits(packed: HostArray) -> HostArray:
    codes: HostArray = _spread(packed[:, 4:], 4, 16) | np.unpackbits(packed[:, :4], axis=1, bitorder="little") * 16
    return codes


def _q2_k(blocks: HostArray) -> Fields:
    codes, both = _spread(blocks[:, 16:80], 2, 32), blocks[:, :16]
    return Fields(codes, _half(blocks, 80), -_half(blocks, 82), factors=both & 15, bias_factors=both >> 4)


def _q3_k(blocks: HostArray) -> Fields:
    codes = _spread(blocks[:, 32:96], 2, 32) | _spread(blocks[:, :32], 1, 32) * 4
    factors = _spread(blocks[:, 96:104], 4, 8) | _spread(blocks[:, 104:108], 2, 4) * 16
    return Fields(codes, _half(blocks, 108), factors=factors.view(I8) - 32)


def _with_six_bit_factors(blocks: HostArray, codes: HostArray) -> Fields:
    """Four factors and four bias factors have a byte each, whose top bits complete the nibbles of the other eight."""
    first, first_bias, nibbles = np.ascontiguousarray(blocks[:, 4:16]).view(U32).T
    factors, bias_factors = (
        np.stack([whole & 0x3F3F3F3F, low & 0x0F0F0F0F | whole >> 2 & 0x30303030], axis=1).view(U8)
        for whole, low in ((first, nibbles), (first_bias, nibbles >> 4))
    )
    return Fields(codes, _half(blocks, 0), -_half(blocks, 2), factors=factors, bias_factors=bias_factors)


def _q6_k(blocks: HostArray) -> Fields:
    codes = _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) * 16
    return Fields(codes, _half(blocks, 208), factors=blocks[:, 192:208])


MXFP4 = Encoding(4, 32, U8, "e2m1")
FORMATS = {
    "Q4_0": BlockFormat(18, Encoding(4, 32, F16, zero=8), lambda b: Fields(_spread(b[:, 2:], 4, 16), _half(b, 0))),
    "Q4_1": BlockFormat(
        20, Encoding(4, 32, F16, has_biases=True), lambda b: Fields(_spread(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))
    ),
    "Q5_0": BlockFormat(22, Encoding(5, 32, F16, zero=16), lambda b: Fields(_five_bits(b[:, 2:]), _half(b, 0))),
    "Q5_1": BlockFormat(
        24, Encoding(5, 32, F16, has_biases=True), lambda b: Fields(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))
    ),
    "Q8_0": BlockFormat(34, Encoding(8, 32, F16, zero=128), lambda b: Fields(b[:, 2:] ^ 128, _half(b, 0))),
    "Q2_K": BlockFormat(84, Encoding(2, 16, F16, has_biases=True, factor_bits=4), _q2_k),
    "Q3_K": BlockFormat(110, Encoding(3, 16, F16, zero=4, factor_bits=8), _q3_k),
    "Q4_K": BlockFormat(
        144,
        Encoding(4, 32, F16, has_biases=True, factor_bits=8),
        lambda b: _with_six_bit_factors(b, _spread(b[:, 16:], 4, 32)),
    ),
    "Q5_K": BlockFormat(
        176,
        Encoding(5, 32, F16, has_biases=True, factor_bits=8),
        lambda b: _with_six_bit_factors(b, _spread(b[:, 48:], 4, 32) | _spread(b[:, 16:48], 1, 32) * 16),
    ),
    "Q6_K": BlockFormat(210, Encoding(6, 16, F16, zero=32, factor_bits=8), _q6_k),
    "MXFP4": BlockFormat(17, MXFP4, lambda b: Fields(_spread(b[:, 1:], 4, 16), b[:, :1])),
}
