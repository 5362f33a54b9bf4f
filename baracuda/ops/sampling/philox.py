"""The sampler's random numbers in NumPy. The templates in `shaders/*/sampling/random` give the same bits.

A draw is Gumbel-max, as a race: token i arrives at time E_i / p_i, with independent E_i ~ Exp(1), and the first to
arrive wins. The E_i are made a group at a time, the smallest first, so a kernel can rule a whole group out
from that one number and the group's largest probability.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...arithmetic import ceil_div
from ...dtypes import HostArray

GROUP = 32
"""Tokens in a group. Part of the definition of a draw: changing it changes every token."""

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF


class Purpose(IntEnum):
    """What a number is for: the top byte of the counter's first word. A race uses its value and the next one."""

    SAMPLE = 0
    RESIDUAL = 2
    ACCEPT = 4


def philox(counter: tuple[ArrayLike, ...], key: ArrayLike) -> NDArray[np.uint32]:
    """Philox4x32-10 of four counter words under a 64-bit key, all of which broadcast, as `[..., 4]`."""
    words: list[HostArray] = [np.asarray(word, np.uint64) for word in (*counter, key)]
    a, b, c, d, both = words
    key_low, key_high = both & _LOW, both >> 32
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ key_low, second & _LOW, first >> 32 ^ d ^ key_high, first & _LOW
        key_low, key_high = key_low + _KEY_STEPS[0] & _LOW, key_high + _KEY_STEPS[1] & _LOW
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


class Streams(NamedTuple):
    """The random numbers of some rows. `place` is a row's index under a shared seed, and 0 under its own."""

    seed: NDArray[np.uint64]
    step: NDArray[np.uint64]
    place: NDArray[np.uint64]

    @classmethod
    def of(cls, seed: ArrayLike, step: ArrayLike, rows: int) -> "Streams":
        seeds, steps = (np.broadcast_to(np.asarray(x).astype(np.uint64), rows) for x in (seed, step))
        return cls(seeds, steps, np.arange(rows, dtype=np.uint64) * np.uint64(np.size(seed) == 1))

    def take(self, rows: slice) -> "Streams":
        return Streams(self.seed[rows], self.step[rows], self.place[rows])

    def words(self, purpose: int, count: int) -> NDArray[np.uint32]:
        """The first `count` 32-bit words of each row; four neighbours share a counter."""
        seed, step, place = (column[:, None] for column in self)
        blocks = np.arange(ceil_div(count, 4))
        words = philox((blocks | purpose << 24, place, step & _LOW, step >> 32), seed)
        return words.reshape(len(seed), 4 * len(blocks))[:, :count]

    def uniforms(self, count: int) -> NDArray[np.float32]:
        """The accept draws of a chain: multiples of 2^-24 in [0, 1)."""
        return (self.words(Purpose.ACCEPT, count) >> 8).astype(np.float32) * np.float32(2.0**-24)

    def exponentials(self, purpose: Purpose, count: int) -> NDArray[np.float64]:
        """Each token's E. A group's smallest is Exp(1) / GROUP, at a uniform place; the rest follow it by Exp(1)."""
        groups, places = np.divmod(np.arange(count), GROUP)
        words = self.words(purpose, ceil_div(count, GROUP))
        leaders = words % GROUP
        earliest = _exponential(words - leaders + GROUP // 2) / GROUP
        delays = np.where(places == leaders[:, groups], 0.0, _exponential(self.words(purpose + 1, count)))
        return earliest[:, groups] + delays


def _exponential(words: NDArray[np.uint32]) -> NDArray[np.float64]:
    return -np.log1p(-(words + 0.5) * 2.0**-32)
