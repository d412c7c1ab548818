import pickle
from itertools import product

import numpy as np
from numpy.testing import assert_array_equal
from scipy.stats import kstest

from voxgrove._tree import derive_seed
from voxgrove._tree.hash_rng import draw_uniform
from voxgrove._utils.seeding import draw_seeds


def test_draw_seeds_prefix_is_independent_of_n_seeds():
    assert_array_equal(draw_seeds(3, 9)[:4], draw_seeds(np.random.RandomState(3), 4))
    assert len({*draw_seeds(3, 9), *draw_seeds(4, 9)}) == 18


def test_draw_seeds_without_seed_preserves_global_state():
    initial_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert draw_seeds(None, 1) != draw_seeds(None, 1)
    assert pickle.dumps(np.random.get_state()) == initial_state  # noqa: NPY002


def test_derive_seed_matches_splitmix64_without_last_bit():
    outputs_of_seed_0 = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [derive_seed(0, key) for key in range(3)] == [bits >> 1 for bits in outputs_of_seed_0]


def test_derive_seed_is_unique_per_path():
    paths = [path for depth in range(1, 6) for path in product(range(3), repeat=depth)]
    assert len({derive_seed(seed, *path) for seed in range(4) for path in paths}) == 4 * len(paths)
    assert derive_seed(7, 1, 2) == derive_seed(derive_seed(7, 1), 2)


def test_draw_uniform_is_uniform_over_keys_and_seeds():
    over_keys = [draw_uniform(np.uint64(1), key) for key in range(3000)]
    over_seeds = [draw_uniform(np.uint64(seed), 1) for seed in range(3000)]
    assert kstest(over_keys, "uniform").pvalue > 0.01
    assert kstest(over_seeds, "uniform").pvalue > 0.01
