"""The kernels that read individual voxels, compared with reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

from voxgrove.sarf._features import kernels
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.symmetry import Plane


def select_elements(hierarchy, scale):
    """Return some elements of a scale, and their voxel ranges."""
    elements = hierarchy.list_elements(scale)[::-3][:40]
    return elements, hierarchy.get_voxel_ranges(scale, elements)


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_compute_medians_matches_numpy(context, get_element_voxels, scale):
    intensities = context.case.image.intensities
    elements, ranges = select_elements(context.hierarchy, scale)
    expected = [
        np.median(intensities[get_element_voxels(scale, element)], axis=0) for element in elements
    ]
    assert_allclose(kernels.compute_medians(intensities, ranges), expected, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_compute_mirrored_maxima_with_tilted_plane_matches_reference(
    context, get_element_voxels, scale
):
    image, normal, offset = context.case.image, np.array([12, 4, -3]) / 13, 8.123
    elements, ranges = select_elements(context.hierarchy, scale)
    expected = []
    for element in elements:
        positions_mm = np.transpose(get_element_voxels(scale, element)) * image.spacing
        mirrored = (
            positions_mm - 2 * np.outer(positions_mm @ normal - offset, normal)
        ) / image.spacing
        nearest = mirrored.round().astype(int).clip(0, np.array(image.mask.shape) - 1)
        expected.append(image.intensities[*nearest.T].max(axis=0))
    plane = Plane(normal, offset, image.spacing)
    assert_array_equal(kernels.compute_mirrored_maxima(image.intensities, plane, ranges), expected)


@pytest.mark.parametrize("shape", [(6, 5, 4), (6, 5, 1)])
def test_compute_neighbor_statistics_matches_reference(shape):
    rng = np.random.default_rng(0)
    image, voxels = rng.random((*shape, 2), dtype=np.float32), np.argwhere(np.ones(shape))
    steps = np.vstack((np.eye(3, dtype=int), -np.eye(3, dtype=int)))
    neighbors = np.array([image[*(voxels + step).clip(0, np.array(shape) - 1).T] for step in steps])
    expected = (
        neighbors.mean(0),
        neighbors.min(0),
        neighbors.max(0),
        ((neighbors[:3] - neighbors[3:]) ** 2).sum(0),
    )
    positions = (voxels + rng.uniform(-0.4, 0.4, voxels.shape)).astype(np.float32, order="C")
    assert_allclose(
        kernels.compute_neighbor_statistics(image, positions), np.hstack(expected), atol=1e-6
    )


def test_compute_log_odds_matches_scipy():
    rng = np.random.default_rng(0)
    values, means = np.split(rng.normal(size=(34, 3)).astype(np.float32), [30])
    covariances = np.array([np.cov(rng.normal(size=(3, 9))) for _ in means])
    whitening = np.linalg.cholesky(np.linalg.inv(covariances)).astype(np.float32)
    gaussians = map(multivariate_normal, means, covariances)
    log_likelihoods = np.array([gaussian.logpdf(values) for gaussian in gaussians])
    expected = [
        log_likelihoods[k] - np.delete(log_likelihoods, k, axis=0).max(axis=0) for k in range(4)
    ]
    assert_allclose(kernels.compute_log_odds(values, means, whitening).T, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 3])
def test_compute_min_max_matches_numpy(context, get_element_voxels, scale):
    batch = ElementBatch(context, scale, context.hierarchy.list_elements(scale))
    intensities = context.case.image.intensities
    values = [intensities[get_element_voxels(scale, element)] for element in batch.indices[::5]]
    expected = [np.r_[value.min(axis=0), value.max(axis=0)] for value in values]
    assert_array_equal(kernels.compute_min_max(intensities, batch.voxel_ranges)[::5], expected)
