"""Indexed probability maps, compared with dense arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import block_reduce

from voxgrove.sarf._prediction.probability_map import ElementPredictions, ProbabilityMap


@pytest.fixture(scope="module")
def make_random_map(context, get_element_voxels):
    """A factory of a map of random, overlapping predictions, and of its dense equivalent."""

    def make_random_map(seed):
        rng, shape, predictions = np.random.default_rng(seed), context.case.image.mask.shape, []
        dense = np.tile([1.0, 0, 0, 0], (*shape, 1))
        for scale, fraction in (4, 1), (1, 0.1), (2, 0.3):
            elements = np.flatnonzero(
                rng.random(context.hierarchy.count_elements(scale)) < fraction
            )
            values = np.c_[rng.dirichlet([1, 1, 1], len(elements)), np.full(len(elements), scale)]
            predictions.append(
                ElementPredictions(scale, elements.astype(np.int32), values.astype(np.float32))
            )
            for element, row in zip(elements, values, strict=True):
                dense[get_element_voxels(scale, element)] = row
        return ProbabilityMap.from_predictions(predictions, context.hierarchy), dense

    return make_random_map


def to_dense(proba_map):
    return np.c_[proba_map.proba, proba_map.scale][proba_map.rows]


def test_from_predictions_overwrites_earlier_stages(make_random_map, context):
    proba_map, dense = make_random_map(0)
    assert_allclose(to_dense(proba_map), dense, atol=1e-6)
    assert_array_equal(proba_map.rows > 0, context.case.image.mask)


def test_average_maps_matches_dense_mean(make_random_map):
    proba_maps, dense = zip(*map(make_random_map, range(3)), strict=True)
    assert_allclose(
        to_dense(ProbabilityMap.average_maps(iter(proba_maps), 3)), np.mean(dense, 0), atol=1e-6
    )


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_average_per_element_matches_dense_mean(
    make_random_map, context, get_element_voxels, scale
):
    proba_map, dense = make_random_map(0)
    elements = np.arange(0, context.hierarchy.count_elements(scale), 3, dtype=np.int32)
    expected = [dense[get_element_voxels(scale, element)].mean(axis=0)[:3] for element in elements]
    assert_allclose(
        proba_map.average_per_element(context.hierarchy, scale, elements), expected, atol=1e-5
    )


def test_downsample_matches_block_reduce(make_random_map):
    proba_map, dense = make_random_map(0)
    dense[..., 0] = dense[..., 1] + dense[..., 2]
    expected = block_reduce(dense[..., :3], (4, 2, 1, 1), np.mean)
    assert_allclose(proba_map.downsample(np.array([4, 2, 1])).values, expected, atol=1e-6)
