"""Local intensity statistics."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage.measure import block_reduce


def test_intensity_pyramid_statistics_use_only_masked_voxels(context):
    image, grid = context.case.image, context.case.pyramid.grids[2]

    def pool_and_blur(values):
        pooled = block_reduce(values, (*grid.factors, 1), np.mean)
        for axis in range(3):
            pooled = ndimage.correlate1d(pooled, [0.25, 0.5, 0.25], axis, mode="constant")
        return pooled

    mask_fraction = pool_and_blur(image.mask[..., None].astype(float))
    means, squares = (
        pool_and_blur(image.intensities**p) / mask_fraction.clip(1e-9) for p in (1, 2)
    )
    expected = np.concatenate((mask_fraction, means, np.sqrt((squares - means**2).clip(0))), axis=3)
    assert_allclose(grid.values, expected, atol=2e-3)
