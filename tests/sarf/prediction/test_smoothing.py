"""Bilateral filtering of probabilities."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose

from voxgrove.sarf._prediction import smoothing
from voxgrove.sarf._prediction.probability_map import ProbabilityMap
from voxgrove.sarf._prediction.smoothing import smooth_probabilities


def make_dense_map(proba, mask=True, scale=1):
    """Return a probability map with one row per voxel of the mask."""
    *shape, n_classes = proba.shape
    rows = np.arange(1, np.prod(shape) + 1).reshape(shape) * mask
    table = np.vstack((np.eye(1, n_classes), proba.reshape(-1, n_classes)))
    scales = np.r_[0, np.broadcast_to(scale, shape).ravel()]
    return ProbabilityMap(
        rows.astype(np.int32), table.astype(np.float32), scales.astype(np.float32)
    )


def test_smooth_probabilities_matches_reference(context):
    image, rng = context.case.image, np.random.default_rng(0)
    proba, scale = rng.dirichlet([1, 1, 1], image.mask.shape), rng.choice([1, 3], image.mask.shape)
    mask_voxels, expected = set(map(tuple, np.argwhere(image.mask))), proba.copy()
    steps = np.vstack((np.eye(3, dtype=int), -np.eye(3, dtype=int)))
    for voxel in map(tuple, np.argwhere(image.mask & (scale == 1))):
        weights = {voxel: 1}
        for neighbor in mask_voxels.intersection(map(tuple, voxel + steps)):
            distance = np.abs(np.subtract(neighbor, voxel)) @ image.spacing / image.spacing.min()
            contrast = np.mean((image.intensities[neighbor] - image.intensities[voxel]) ** 2)
            weights[neighbor] = (distance * (1 + contrast / smoothing._INTENSITY_SIGMA**2)) ** -2
        expected[voxel] = np.average([proba[v] for v in weights], 0, list(weights.values()))
    smoothed = smooth_probabilities(make_dense_map(proba, image.mask, scale), image)
    assert_allclose(smoothed.proba[smoothed.rows[image.mask]], expected[image.mask], atol=1e-5)


def test_smooth_probabilities_removes_noise_and_preserves_distinct_voxel(context):
    foreground = np.zeros(context.case.image.mask.shape)
    intensities = np.zeros_like(context.case.image.intensities)
    foreground[6, 7, 5] = foreground[12, 7, 5] = 0.9
    intensities[12, 7, 5] = 3
    proba_map = make_dense_map(np.stack((1 - foreground, foreground), axis=3))
    smoothed = smooth_probabilities(proba_map, replace(context.case.image, intensities=intensities))
    assert np.argwhere(smoothed.proba[smoothed.rows, 1] > 0.5).tolist() == [[12, 7, 5]]
