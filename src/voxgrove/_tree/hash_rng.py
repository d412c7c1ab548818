"""Random numbers as pure functions of a seed and a key.

A node's seed is a hash of its tree's seed and its path. No generator is shared, so a model does
not depend on the order in which threads or workers process its nodes.
"""

import numpy as np

from voxgrove._utils.jit import kernel


def derive_seed(seed: int | np.uint64, *keys: int) -> int:
    """Return the seed of an independent stream, identified by a path of non-negative `keys`."""
    for key in keys:
        seed = hash_seed(np.uint64(seed), key)
    return int(seed)


@kernel
def hash_seed(seed: np.uint64, key: int) -> np.uint64:
    """Hash a seed and a key into 63 bits, with the SplitMix64 finalizer (Steele et al. 2014)."""
    bits = seed + np.uint64(0x9E3779B97F4A7C15) * np.uint64(key + 1)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))) >> np.uint64(1)


@kernel
def draw_uniform(seed: np.uint64, key: int) -> float:
    """Return the `key`-th number in [0, 1) of the stream of `seed`."""
    return np.int64(hash_seed(seed, key) >> np.uint64(10)) * 2.0**-53
