import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove._tree import draw_bootstrap, draw_subsets, encode_groups


def test_encode_groups_returns_indices_from_zero():
    assert encode_groups(["b", "a", "c", "a"], 4).tolist() == [1, 0, 2, 0]
    assert encode_groups(None, 3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("groups", [[0, 1], [[0], [1], [2]], [0, np.nan, 1]])
def test_encode_groups_rejects_invalid_groups(groups):
    with pytest.raises(ValueError, match="groups"):
        encode_groups(groups, 3)


def test_encode_groups_rejects_weights_but_accepts_float_ids():
    for weights in [0.5, 1, 2], np.array([0.5, 1, 2], dtype=object), np.ones(5), [1.0, 5.0] * 6:
        with pytest.raises(ValueError, match="sample_weight="):
            encode_groups(weights, len(weights))
    assert encode_groups([1001.0, 7.0, 1001.0], 3).tolist() == [1, 0, 1]
    assert encode_groups([101.0, 102.0] * 10, 20).tolist() == [0, 1] * 10


def test_draw_bootstrap_resamples_whole_groups_with_replacement():
    groups = encode_groups(np.random.default_rng(0).integers(1000, size=5000), 5000)
    counts = draw_bootstrap(groups, seed=1)
    per_group = counts[np.unique(groups, return_index=True)[1]]
    assert_array_equal(counts, per_group[groups])
    assert per_group.sum() == len(per_group)
    assert np.mean(per_group == 0) == pytest.approx(1 / np.e, abs=0.04)
    assert_array_equal(counts, draw_bootstrap(groups, seed=1))
    assert not np.array_equal(counts, draw_bootstrap(groups, seed=2))


@pytest.mark.parametrize(
    ("n_groups", "fraction", "n_in_bag"),
    [(10, 0.7, 7), (3, 0.7, 2), (13, 0.5, 7), (4, 0.01, 1), (5, 1, 5)],
)
def test_draw_subsets_balances_holdout_counts(n_groups, fraction, n_in_bag):
    in_bag = draw_subsets(n_groups, fraction, n_trees=11, seed=0)
    assert in_bag.sum(axis=1).tolist() == [n_in_bag] * 11
    assert np.ptp(in_bag.sum(axis=0)) <= 1


def test_draw_subsets_is_determined_by_seed():
    assert_array_equal(draw_subsets(10, 0.7, 5, seed=0), draw_subsets(10, 0.7, 5, seed=0))
    assert not np.array_equal(draw_subsets(10, 0.7, 5, seed=0), draw_subsets(10, 0.7, 5, seed=1))
