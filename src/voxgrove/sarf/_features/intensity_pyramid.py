"""Local intensity statistics of an image at several resolutions."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging import PreprocessedImage
from voxgrove._utils.jit import kernel
from voxgrove.sarf._features.pyramid import (
    FeatureGrid,
    average_pool,
    build_pyramid,
    compute_downsampling_factors,
)
from voxgrove.sarf._features.symmetry import Plane, fit_midsagittal_plane

PYRAMID_RADII = (2, 4, 8, 16)  # one per level, in multiples of the minimum spacing


class IntensityPyramid(NamedTuple):
    """The feature maps of an image that depend on neither labels nor predictions.

    Attributes
    ----------
    grids : dict of radius to FeatureGrid
        The fraction of the neighborhood that is in the mask, then the local mean of each channel
        within the mask, then the local standard deviation of each channel.
    plane : Plane
        The mid-sagittal plane.
    """

    grids: dict[int, FeatureGrid]
    plane: Plane

    @classmethod
    def from_image(cls, image: PreprocessedImage, min_spacing: float, n_threads: int = 1) -> Self:
        """Compute the maps. `min_spacing`, in mm, is the unit of `PYRAMID_RADII`."""
        n_channels, spacing, shape = image.intensities.shape[3], image.spacing, image.mask.shape
        sizes_mm = [radius * min_spacing for radius in PYRAMID_RADII]
        factors = [compute_downsampling_factors(size, spacing, shape) for size in sizes_mm]
        moments = average_pool(image.intensities, factors[0], n_threads, mask=image.mask)
        grids = dict(zip(PYRAMID_RADII, build_pyramid(moments, factors, n_threads), strict=True))
        for grid in grids.values():
            _normalize_moments(grid.values.reshape(-1, 1 + 2 * n_channels))
        return cls(grids, fit_midsagittal_plane(grids[4], n_channels, spacing))


@kernel
def _normalize_moments(moments: NDArray[np.float32]) -> None:
    """Convert each cell's moments to means and standard deviations within the mask, in place."""
    n_channels = moments.shape[1] // 2
    means, stds = moments[:, 1:], moments[:, 1 + n_channels :]
    for cell in range(len(moments)):
        if moments[cell, 0] > 0:
            factor = np.float32(1) / moments[cell, 0]
            for channel in range(n_channels):
                mean = means[cell, channel] * factor
                variance = stds[cell, channel] * factor - mean * mean
                means[cell, channel] = mean
                stds[cell, channel] = np.sqrt(max(variance, np.float32(0)))
