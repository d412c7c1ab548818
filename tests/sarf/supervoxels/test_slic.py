"""SLIC, compared with a reference implementation."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxgrove._tree.hash_rng import draw_uniform, hash_seed
from voxgrove.sarf._supervoxels.slic import run_slic


def reference_slic(points, weights, spacing, width, compactness, n_iterations, seed):
    """Cluster in mm: a point's candidates are the two nearest cells along each is_merged axis."""
    is_merged = width > spacing
    shift = np.array([draw_uniform(np.uint64(seed), axis) for axis in range(3)])
    coordinates = np.where(
        is_merged, (points[:, :3] + 0.5) * spacing / width + shift, points[:, :3]
    )
    cells = [tuple(cell) for cell in np.floor(coordinates)]
    keys = [hash_seed(np.uint64(seed), 3 + i) % 2**32 for i in range(len(points))]
    centroids = {cells[i]: points[i] for i in np.argsort(keys)}  # the highest key of a cell is last

    def compute_distance(point, cell):
        offset, contrast = np.split(point - centroids[cell], [3])
        return np.sum((offset * spacing / width) ** 2) + np.mean(contrast**2) / compactness**2

    for _ in range(n_iterations):
        for i, (point, coordinate) in enumerate(zip(points, coordinates, strict=True)):
            neighbors = np.floor([coordinate - 0.5 * is_merged, coordinate + 0.5 * is_merged]).T
            cells[i] = min(
                (compute_distance(point, c), c) for c in product(*neighbors) if c in centroids
            )[1]
        occupied, parents = np.unique(cells, axis=0, return_inverse=True)
        parents = parents.ravel()  # numpy 2.0.0 adds an axis
        centroids = {
            tuple(cell): np.average(points, 0, weights * (parents == k))
            for k, cell in enumerate(occupied)
        }
    return parents, list(centroids.values()), np.bincount(parents, weights)


@pytest.mark.parametrize("spacing", [(1, 1.25, 1.5), (1, 5, 1.5)])
@pytest.mark.parametrize("n_iterations", [1, 3])
def test_run_slic_matches_reference(spacing, n_iterations):
    rng, shape, spacing = np.random.default_rng(0), (11, 8, 6), np.array(spacing)
    positions = np.argwhere(rng.random(shape) < 0.5)
    points = np.c_[positions, rng.normal(size=(len(positions), 2))].astype(np.float32)
    weights = rng.integers(1, 9, len(points)).astype(np.float32)
    settings = spacing, 4.0, 0.8, n_iterations, 7
    actual, expected = (
        run_slic(points, weights, shape, *settings),
        reference_slic(points, weights, *settings),
    )
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-5)
