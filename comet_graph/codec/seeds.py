"""Seeds that share nothing with their neighbours."""

import functools


def spaced(seed: int, number: int) -> int:
    """One of many seeds for the dither, which mixes them itself. Their distances are irregular."""
    return (seed + number * 0x2545F4914F6CDD1D) % 2**63


def mix(*numbers: int) -> int:
    """A 63-bit seed that depends on every bit of `numbers`."""
    state = 0
    for number in numbers:
        low, high = dither_keys.__wrapped__(state + number)
        state = high << 32 | low
    return state >> 1


@functools.lru_cache(maxsize=16384)  # a code is decoded several times
def dither_keys(seed: int) -> tuple[int, int]:
    """The two 32-bit keys of the dither's hash: the halves of one round of SplitMix64."""
    state = (int(seed) + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    state ^= state >> 31
    return state % 2**32, state >> 32
