"""Class probabilities of an image, stored per classified element instead of per voxel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel
from voxgrove.sarf._features.pyramid import FeatureGrid, average_pool
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy, VoxelRanges


class ElementPredictions(NamedTuple):
    """The output of a forest for `elements` of one `scale`.

    `values`, of shape (n_elements, n_classes + 1), holds the class probabilities and then the scale
    of the leaves, each averaged over the trees.
    """

    scale: int
    elements: NDArray[np.int32]
    values: NDArray[np.float32]


@dataclass(frozen=True)
class ProbabilityMap:
    """An indexed probability map: the probabilities of voxel ``v`` are ``proba[rows[v]]``.

    Attributes
    ----------
    rows : ndarray of shape (x, y, z)
        0 outside the mask. Row 0 has the background probability 1 and the scale 0.
    proba : ndarray of shape (n_rows, n_classes)
    scale : ndarray of shape (n_rows,)
    finest_scale : int
        Up to this scale, all voxels of an element have the same row.
    """

    rows: NDArray[np.int32]
    proba: NDArray[np.float32]
    scale: NDArray[np.float32]
    finest_scale: int = 1

    @classmethod
    def from_predictions(
        cls, predictions: Sequence[ElementPredictions], hierarchy: Hierarchy, n_threads: int = 1
    ) -> Self:
        """Merge `predictions`. Later ones overwrite earlier ones."""
        rows, n_voxels = np.zeros(hierarchy.shape, dtype=np.int32), hierarchy.count_elements(1)
        bounds = [hierarchy.get_voxel_ranges(p.scale, p.elements)[1:] for p in predictions]
        ranges = hierarchy.voxels, *np.hstack(bounds)
        parts = split_into_slices(n_voxels, -(-n_voxels // n_threads))
        map_threads(lambda s: _assign_rows(rows.ravel(), ranges, s.start, s.stop), parts, n_threads)
        background = np.eye(1, predictions[0].values.shape[1], dtype=np.float32)
        values = np.concatenate([background, *(p.values for p in predictions)])
        finest_scale = min(p.scale for p in predictions)
        return cls(rows, values[:, :-1].copy(), values[:, -1].copy(), finest_scale)

    @classmethod
    def create_background(cls, shape: tuple[int, ...], n_classes: int) -> Self:
        """Return the map of an image with an empty mask."""
        background = np.eye(1, n_classes, dtype=np.float32)
        return cls(np.zeros(shape, dtype=np.int32), background, np.zeros(1, dtype=np.float32))

    @classmethod
    def average_maps(cls, proba_maps: Iterable[Self], n_maps: int) -> Self:
        """Return the voxelwise mean of maps of one image from different hierarchies."""
        if n_maps == 1:
            return next(iter(proba_maps))
        proba = scale = np.zeros(1, dtype=np.float32)
        for proba_map in proba_maps:
            mask = proba_map.rows > 0
            rows = np.r_[0, proba_map.rows[mask]]
            proba = proba + proba_map.proba.take(rows, axis=0)
            scale = scale + proba_map.scale.take(rows)
        voxel_rows = np.zeros(mask.shape, dtype=np.int32)
        voxel_rows[mask] = np.arange(1, len(rows))
        return cls(voxel_rows, proba / np.float32(n_maps), scale / np.float32(n_maps))

    def average_per_element(
        self, hierarchy: Hierarchy, scale: int, elements: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """Return the mean probabilities of each element: shape (n_elements, n_classes)."""
        voxels, starts, stops = hierarchy.get_voxel_ranges(scale, elements)
        stops = stops if scale > self.finest_scale else starts + 1
        return _average_ranges(self.rows.ravel(), self.proba, (voxels, starts, stops))

    def downsample(self, factors: NDArray[np.int64], n_threads: int = 1) -> FeatureGrid:
        """Average-pool the probability of the foreground, then of each foreground class."""
        table = self.proba.copy()
        table[:, 0] = 1 - table[:, 0]  # so that all maps are 0 outside the mask
        return average_pool(table, factors, n_threads, rows=self.rows)


@kernel
def _assign_rows(rows: NDArray[np.int32], ranges: VoxelRanges, start: int, stop: int) -> None:
    """Set `rows` to i + 1 for the voxels of range i that are in ``voxels[start:stop]``."""
    voxels, starts, stops = ranges
    for i in range(len(starts)):
        for position in range(max(starts[i], start), min(stops[i], stop)):
            rows[np.uint32(voxels[np.uint32(position)])] = i + 1


@kernel
def _average_ranges(
    rows: NDArray[np.int32], proba: NDArray[np.float32], ranges: VoxelRanges
) -> NDArray[np.float32]:
    voxels, starts, stops = ranges
    means = np.zeros((len(starts), proba.shape[1]), dtype=np.float32)
    for i in range(len(starts)):
        position, stop = starts[i], stops[i]
        while position < stop:  # voxels that were classified as one element are contiguous
            row, start = rows[np.uint32(voxels[position])], position
            while position < stop and rows[np.uint32(voxels[position])] == row:
                position += 1
            fraction = np.float32((position - start) / (stop - starts[i]))
            for k in range(proba.shape[1]):
                means[i, k] += fraction * proba[row, k]
    return means
