"""Auto-context: feature maps derived from the probabilities of earlier cascade stages."""

import operator
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from voxgrove._utils.executors import map_threads
from voxgrove._utils.jit import kernel
from voxgrove.sarf._features.intensity_pyramid import IntensityPyramid
from voxgrove.sarf._features.pyramid import FeatureGrid, build_pyramid
from voxgrove.sarf._prediction.probability_map import ProbabilityMap
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy

_MAX_GAUSSIAN_SAMPLES = 30_000  # supervoxels from which the class Gaussians are estimated
_COVARIANCE_RIDGE = 0.01  # added to their variances; the whole image has a variance of 1


class AutoContextMaps:
    """Statistics of `proba_map`, on the grids of `pyramid`. The foreground is all classes but 0.

    Attributes
    ----------
    grids : dict of radius to FeatureGrid
        The smoothed probability of the foreground, then of each foreground class.
    enclosure_maps : FeatureGrid
        See `compute_enclosure_maps`.
    centroids : ndarray of shape (n_classes, 3)
        In voxels.
    means : ndarray of shape (n_classes, n_channels)
        The mean intensities of each predicted class in this case.
    whitening : ndarray of shape (n_classes, n_channels, n_channels)
        Transforms a difference from a class mean to unit covariance.
    """

    def __init__(
        self,
        proba_map: ProbabilityMap,
        hierarchy: Hierarchy,
        pyramid: IntensityPyramid,
        n_threads: int = 1,
    ) -> None:
        factors = [grid.factors for grid in pyramid.grids.values()]
        levels = build_pyramid(proba_map.downsample(factors[0], n_threads), factors, n_threads)
        self.proba_map, self.grids = proba_map, dict(zip(pyramid.grids, levels, strict=True))
        tasks = (
            lambda: compute_enclosure_maps(self.grids[2].downsample(factors[1])),
            lambda: _fit_class_gaussians(proba_map, hierarchy),
        )
        self.enclosure_maps, gaussians = map_threads(operator.call, tasks, n_threads)
        self.centroids, self.means, self.whitening = gaussians


def compute_enclosure_maps(probabilities: FeatureGrid) -> FeatureGrid:
    """Compute how each cell is enclosed, from the probabilities of the foreground and its classes.

    The maps are: for the foreground and each class, the maximum probability along a ray to the
    border, averaged over the axis directions; the minimum over directions for the foreground,
    which is high only inside a closed shell; and the probability mass of the cell's connected
    component, relative to the largest.
    """
    maps, foreground = probabilities.values, probabilities.values[..., :1]
    sums, minima = np.zeros_like(maps), np.ones_like(maps)
    n_axes = 3 if maps.shape[2] > 1 else 2
    for axis in range(n_axes):
        shape = prod(maps.shape[:axis]), maps.shape[axis], -1
        _accumulate_axis_maxima(maps.reshape(shape), sums.reshape(shape), minima.reshape(shape))

    components = ndimage.label(foreground[..., 0] > 0.4 * foreground.max())[0]
    masses = np.bincount(components.ravel(), foreground.ravel())
    masses[0] = 0
    relative_masses = (masses / (masses.max() or 1)).astype(np.float32)[components]
    relative_masses = ndimage.maximum_filter(relative_masses, 3)[..., None]
    parts = sums / (2 * n_axes), minima[..., :1], relative_masses
    return FeatureGrid(np.concatenate(parts, axis=3), probabilities.factors)


@kernel
def _accumulate_axis_maxima(
    maps: NDArray[np.float32], sums: NDArray[np.float32], minima: NDArray[np.float32]
) -> None:
    """Update `sums` and `minima` with the cumulative maxima along axis 1, in both directions."""
    length = maps.shape[1]
    maxima = np.empty(maps.shape[2], dtype=np.float32)
    for line in range(len(maps)):
        for start, step in ((0, 1), (length - 1, -1)):
            maxima[:] = 0
            for position in range(start, start + step * length, step):
                for i in range(len(maxima)):
                    maxima[i] = max(maxima[i], maps[line, position, i])
                    sums[line, position, i] += maxima[i]
                    minima[line, position, i] = min(minima[line, position, i], maxima[i])


def _fit_class_gaussians(
    proba_map: ProbabilityMap, hierarchy: Hierarchy
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    """Return the centroid, the mean intensities and the whitening matrix of each class."""
    n_elements = hierarchy.count_elements(2)
    elements = np.arange(0, n_elements, -(-n_elements // _MAX_GAUSSIAN_SAMPLES), dtype=np.int32)
    _, starts, stops = hierarchy.get_voxel_ranges(2, elements)
    # Weight each supervoxel by its squared probability, so that confident ones dominate. 1e-9
    # prevents division by zero for a class that was not predicted.
    proba = proba_map.average_per_element(hierarchy, 2, elements)
    weights = (proba.T**2 + 1e-9) * (stops - starts)
    weights /= weights.sum(axis=1, keepdims=True)
    points = hierarchy.points[2][elements].astype(np.float64)
    centroids, means = np.split(weights @ points, [3], axis=1)
    intensities = np.ascontiguousarray(points[:, 3:].T)
    covariances = np.array([(intensities * row) @ intensities.T for row in weights])
    covariances += _COVARIANCE_RIDGE * np.eye(means.shape[1]) - means[:, :, None] * means[:, None]
    whitening = np.linalg.cholesky(np.linalg.inv(covariances))
    return centroids.astype(np.float32), means.astype(np.float32), whitening.astype(np.float32)
