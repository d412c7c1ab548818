"""Feature maps derived from the predictions of earlier stages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from voxgrove.sarf._features.auto_context import compute_enclosure_maps
from voxgrove.sarf._features.pyramid import FeatureGrid


def test_class_gaussians_match_class_statistics(context_with_predictions, y_true):
    image, auto_context = context_with_predictions.case.image, context_with_predictions.auto_context
    for k in range(3):
        mask = image.mask & (y_true == k)
        assert_allclose(auto_context.centroids[k], np.argwhere(mask).mean(axis=0), atol=0.5)
        assert_allclose(auto_context.means[k], image.intensities[mask].mean(axis=0), atol=0.25)


def test_compute_enclosure_maps_detects_shell_interior_and_component_size():
    maps = np.zeros((14, 9, 8, 2), dtype=np.float32)
    maps[1:6, 1:6, 1:6] = maps[11, 3, 3] = 1
    maps[2:5, 2:5, 2:5] = 0
    ray_means, _, enclosure, size = np.moveaxis(
        compute_enclosure_maps(FeatureGrid(maps, np.ones(3))).values, 3, 0
    )
    assert_array_equal(enclosure, ndimage.binary_fill_holes(maps[..., 0]))
    assert [ray_means[3, 3, 3], ray_means[8, 3, 3], ray_means[8, 8, 7]] == pytest.approx(
        [1, 2 / 6, 0]
    )
    assert [size[1, 1, 1], size[11, 3, 3], size[8, 8, 7]] == pytest.approx([1, 1 / 98, 0])
