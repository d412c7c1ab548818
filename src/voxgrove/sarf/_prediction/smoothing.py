"""Bilateral filtering of the probabilities of individual voxels."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging import PreprocessedImage
from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel
from voxgrove.sarf._prediction.probability_map import ProbabilityMap

_PLANES_PER_TASK = 16
_INTENSITY_SIGMA = 0.5  # in standard deviations; a neighbor that differs by this has weight 1/4


def smooth_probabilities(
    proba_map: ProbabilityMap, image: PreprocessedImage, n_threads: int = 1
) -> ProbabilityMap:
    """Average each voxel classified at scale 1 with its six neighbors, weighted by similarity.

    This removes the noise of a finite number of trees. A lesion of a few voxels is preserved,
    because its intensity differs from that of its neighbors.
    """
    rows, proba, smoothed = proba_map.rows, proba_map.proba, proba_map.proba.copy()
    is_voxel = (proba_map.scale > 0) & (proba_map.scale < 1.999)  # rows that belong to one voxel
    spatial_weights = ((image.spacing.min() / image.spacing) ** 2).astype(np.float32)
    precision = np.float32(1 / (_INTENSITY_SIGMA**2 * image.intensities.shape[3]))
    arguments = rows, proba, is_voxel, image.intensities, spatial_weights, precision, smoothed
    slabs = split_into_slices(len(rows), _PLANES_PER_TASK)
    map_threads(lambda slab: _smooth_slab(*arguments, slab.start, slab.stop), slabs, n_threads)
    return replace(proba_map, proba=smoothed)


@kernel
def _smooth_slab(
    rows: NDArray[np.int32],
    proba: NDArray[np.float32],
    is_voxel: NDArray[np.bool_],
    intensities: NDArray[np.float32],
    spatial_weights: NDArray[np.float32],
    precision: np.float32,
    smoothed: NDArray[np.float32],
    x_start: int,
    x_stop: int,
) -> None:
    _, ny, nz = rows.shape
    flat_rows, values = rows.ravel(), intensities.reshape(rows.size, -1)
    strides, one = (ny * nz, nz, 1), np.float32(1)
    for voxel in range(x_start * ny * nz, x_stop * ny * nz):
        row = np.uint32(flat_rows[np.uint64(voxel)])
        if not is_voxel[row]:
            continue
        total_weight = one
        for axis in range(3):
            coordinate = voxel // strides[axis] % rows.shape[axis]
            for step in (-1, 1):
                neighbor = np.uint64(voxel + step * strides[axis])
                if 0 <= coordinate + step < rows.shape[axis] and flat_rows[neighbor]:
                    distance = np.float32(0)
                    for channel in range(values.shape[1]):
                        distance += (values[neighbor, channel] - values[voxel, channel]) ** 2
                    weight = spatial_weights[axis] / (one + precision * distance) ** 2
                    total_weight += weight
                    for k in range(proba.shape[1]):
                        smoothed[row, k] += weight * proba[np.uint32(flat_rows[neighbor]), k]
        for k in range(proba.shape[1]):
            smoothed[row, k] /= total_weight
