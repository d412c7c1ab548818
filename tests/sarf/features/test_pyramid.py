"""Downsampled feature maps, compared with SciPy and scikit-image."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.measure import block_reduce

from voxgrove.sarf._features.pyramid import FeatureGrid, compute_downsampling_factors


@pytest.fixture(params=[(7, 5, 6), (7, 5, 1)], ids=["3D", "2D"])
def grid(request):
    values = np.random.default_rng(0).random((*request.param, 3), dtype=np.float32)
    return FeatureGrid(values, np.array([4, 2, 1]))


@pytest.fixture
def positions():
    """Positions in voxels, some of them outside the grid."""
    return np.random.default_rng(1).uniform(-3, [31, 13, 9], (200, 3)).astype(np.float32)


def reference_interpolate(grid, index, positions, order):
    cells = (positions + 0.5) / grid.factors - 0.5
    return ndimage.map_coordinates(grid.values[..., index], cells.T, order=order, mode="nearest")


def test_interpolate_matches_scipy(grid, positions):
    expected = [reference_interpolate(grid, index, positions, order=1) for index in range(3)]
    assert_allclose(grid.interpolate(positions).T, expected, atol=1e-5)
    mask = grid.values[..., 0] > 0.5
    centers = ((np.argwhere(mask) + 0.5) * grid.factors - 0.5).astype(np.float32, order="C")
    assert_allclose(grid.interpolate(centers), grid.values[mask], atol=1e-6)


def test_interpolate_selects_maps_and_applies_shift(grid, positions):
    shift = np.array([1.5, -2, 0.5], dtype=np.float32)
    expected = grid.interpolate(positions + shift)[:, 1:2]
    assert_allclose(grid.interpolate(positions, 1, 1, shift), expected, atol=1e-5)


def test_sample_at_offsets_reads_nearest_cell(grid, positions):
    offsets = np.random.default_rng(2).normal(0, 3, (11, 3)).astype(np.float32)
    maps = np.arange(11) % 3
    expected = [
        reference_interpolate(grid, m, positions + o, order=0)
        for m, o in zip(maps, offsets, strict=True)
    ]
    assert_array_equal(grid.sample_at_offsets(positions, offsets, maps).T, expected)


def test_blur_is_binomial_and_skips_singleton_axis(grid):
    expected = grid.values
    for axis in np.flatnonzero(np.array(expected.shape[:3]) > 1):
        expected = ndimage.correlate1d(expected, [0.25, 0.5, 0.25], axis, mode="constant")
    assert_allclose(grid.blur().values, expected, atol=1e-6)


def test_downsample_matches_block_reduce(grid):
    coarse = grid.downsample(np.array([8, 2, 4]))
    assert coarse.factors.tolist() == [8, 2, 4]
    assert_allclose(coarse.values, block_reduce(grid.values, (2, 1, 4, 1), np.mean), atol=1e-6)


def test_compute_downsampling_factors_gives_nearly_isotropic_cells():
    assert compute_downsampling_factors(4, np.array([0.5, 1.1, 9]), (30, 20, 10)).tolist() == [
        8,
        4,
        1,
    ]
    assert compute_downsampling_factors(4, np.ones(3), (30, 20, 1)).tolist() == [4, 4, 1]
