"""Which sample stands at each place of the endless stream. Any place is computed directly, so a resume only seeks."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from launcher.data.arrays import Ints

_ROUNDS = 8
# On fewer bits a Feistel network is far from uniform.
_LEAST_HALF_BITS = 3


def shuffled(indices: Ints, epochs: Ints, size: int, seed: str) -> Ints:
    """Each index under its epoch's own permutation of `range(size)`."""
    key = np.frombuffer(hashlib.sha256(seed.encode()).digest()[:8], "<u8")
    keys = _scramble(_scramble(epochs.astype(np.uint64)) ^ key)
    half_bits = max(((size - 1).bit_length() + 1) // 2, _LEAST_HALF_BITS)
    # The Feistel network permutes range(4**half_bits). Applying it again to each value that is not below `size` gives
    # a permutation of range(size). This is known as cycle walking.
    values = _feistel(indices.astype(np.uint64), keys, half_bits)
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], keys[outside], half_bits)
    return values.astype(np.int64)


def blend(places: Ints, weights: Sequence[float]) -> tuple[Ints, Ints]:
    """For each place of a mixture, its source and its place in that source's own stream (Megatron calls this blending).

    The first source takes evenly spaced places, and the others share out the rest in the same way.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [(weight / sum(exact[number:])).as_integer_ratio() for number, weight in enumerate(exact)]
    sources, own_places = np.empty_like(places), np.empty_like(places)
    for slot, place in enumerate(places.tolist()):
        for source, (part, whole) in enumerate(shares):
            before, after = ((2 * count * part + whole) // (2 * whole) for count in (place, place + 1))
            if after > before:
                sources[slot], own_places[slot] = source, before
                break
            place -= before
    return sources, own_places


def _feistel(values: NDArray[np.uint64], keys: NDArray[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for round_ in range(_ROUNDS):
        left, right = right, left ^ (_scramble(keys ^ (right * _ROUNDS + round_)) & mask)
    return ((left << half_bits) | right).astype(np.uint64)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64. NumPy's generators may change between versions, and a resumed run's order may not."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return (values ^ (values >> 31)).astype(np.uint64)
