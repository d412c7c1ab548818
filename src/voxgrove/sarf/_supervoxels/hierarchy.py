"""Nested supervoxels of one image.

Scale 1 is the voxels. An *element* is a voxel or a supervoxel. Elements are indexed depth first, so
that both the children and the voxels of a supervoxel form a contiguous range:

    scale 3   [      0      |    1    ]      child_offsets[3] = 0 2 4
    scale 2   [  0  |   1   | 2 |  3  ]      child_offsets[2] = 0 3 7 9 12
    scale 1    0 1 2 3 4 5 6 7 8 9 . .       voxel_offsets[3] = 0 7 12
"""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_scalar

from voxgrove._imaging import PreprocessedImage, Preprocessor
from voxgrove._tree import derive_seed, expand_ranges
from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel
from voxgrove.sarf._supervoxels.slic import run_slic

_BATCH_SIZE = 2**18
MAX_SCALE = 7  # as in the paper, where it is the whole image

# (voxels, starts, stops): element i consists of the flat indices voxels[starts[i] : stops[i]].
VoxelRanges = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]


def get_min_spacing(preprocessor: Preprocessor) -> float:
    """Return the unit of supervoxel widths and radii in mm: the scaled minimum spacing."""
    return preprocessor.feature_scale * float(min(preprocessor.spacing[: preprocessor.n_dims]))


def compute_extent(image: PreprocessedImage) -> float:
    """Return the length of the image's longest edge, in mm."""
    return float(((np.array(image.mask.shape) - 1) * image.spacing).max())


def compute_supervoxel_widths(preprocessor: Preprocessor, extent: float) -> tuple[float, ...]:
    """Return the widths in mm from scale 2. They double up to `extent`; ``inf`` is the image."""
    widths = [get_min_spacing(preprocessor) * 2**level for level in range(1, MAX_SCALE - 1)]
    return (*(width for width in widths if width <= extent), np.inf)


def check_compactness(compactness: float) -> None:
    """Raise an error unless `compactness` is a number of at least 0.001; ``inf`` is allowed."""
    check_scalar(compactness, "compactness", Real)
    if not compactness >= 1e-3:
        raise ValueError(f"compactness must be at least 0.001; got {compactness}.")


class HierarchyConfig(NamedTuple):
    """The supervoxel widths in mm from scale 2, and the other arguments of `run_slic`."""

    widths: tuple[float, ...]
    compactness: float
    seed: int
    # On voxels, then on supervoxels. More iterations do not improve the forests.
    n_iterations: tuple[int, int] = (1, 2)


@dataclass(frozen=True)
class Hierarchy:
    """Supervoxels of scale 2 and above, each an exact union of finer ones.

    Attributes
    ----------
    shape : tuple of int
        The spatial shape of the image.
    voxels : ndarray of shape (n_voxels,)
        The flat index in the image of each element of scale 1.
    child_offsets, voxel_offsets : dict of scale to ndarray of shape (n_supervoxels + 1,)
    points : dict of scale to ndarray of shape (n_supervoxels, 3 + n_channels)
        The centroid in voxels, then the mean intensities.
    """

    shape: tuple[int, ...]
    voxels: NDArray[np.int32]
    child_offsets: dict[int, NDArray[np.int32]]
    voxel_offsets: dict[int, NDArray[np.int32]]
    points: dict[int, NDArray[np.float32]]

    @classmethod
    def build(cls, image: PreprocessedImage, config: HierarchyConfig, n_threads: int = 1) -> Self:
        """Partition the voxels in the image's mask."""
        n_scales = len(config.widths) + 1
        voxels = np.flatnonzero(image.mask).astype(np.int32)
        points = {1: gather_voxel_points(image, voxels, n_threads)}
        weights = np.ones(1, dtype=np.float32)
        parents = {}
        for scale, width in enumerate(config.widths, 2):
            parents[scale - 1], points[scale], weights = run_slic(
                points[scale - 1],
                weights,
                image.mask.shape,
                image.spacing,
                width,
                config.compactness if width < np.inf else np.inf,
                config.n_iterations[scale > 2],
                derive_seed(config.seed, scale),
                n_threads,
            )
            points.pop(1, None)

        # Reindex from the coarsest scale: `order` lists a scale's SLIC indices depth first.
        order = np.arange(len(points[n_scales]), dtype=np.int32)
        child_offsets = {}
        for scale in range(n_scales, 1, -1):
            points[scale] = points[scale].take(order, axis=0)
            order, child_offsets[scale] = _sort_by_parent(parents[scale - 1], order)
        voxel_offsets = {2: child_offsets[2]}
        for scale in range(3, n_scales + 1):
            voxel_offsets[scale] = voxel_offsets[scale - 1][child_offsets[scale]]
        return cls(image.mask.shape, voxels.take(order), child_offsets, voxel_offsets, points)

    def count_elements(self, scale: int) -> int:
        """Return the number of elements at `scale`."""
        return len(self.voxels if scale == 1 else self.points[scale])

    def list_elements(self, scale: int) -> NDArray[np.int32]:
        """Return the indices of all elements at `scale`."""
        return np.arange(self.count_elements(scale), dtype=np.int32)

    def get_children(
        self, scale: int, elements: NDArray[np.int32]
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return the concatenated children of `elements`, and the number of children of each."""
        offsets = self.child_offsets[scale]
        n_children = offsets[elements + 1] - offsets[elements]
        return expand_ranges(offsets[elements], n_children), n_children

    def get_voxel_ranges(self, scale: int, elements: NDArray[np.int32]) -> VoxelRanges:
        """Return `voxels`, and the start and the stop of each element's range in it."""
        if scale == 1:
            return self.voxels, elements, elements + 1
        offsets = self.voxel_offsets[scale]
        return self.voxels, offsets[elements], offsets[elements + 1]

    def compute_histograms(
        self, scale: int, elements: NDArray[np.int32], y_true: NDArray[np.int16], n_classes: int
    ) -> NDArray[np.int32]:
        """Count each element's voxels by class: shape (n_elements, n_classes).

        `y_true` holds the class index of each voxel of the image, or -1 if it is unlabeled.
        """
        return _count_classes(y_true.ravel(), self.get_voxel_ranges(scale, elements), n_classes)


def gather_voxel_points(
    image: PreprocessedImage, voxels: NDArray[np.int32], n_threads: int = 1
) -> NDArray[np.float32]:
    """Return the position and the intensities of `voxels`, which are flat indices."""
    points = np.empty((len(voxels), 3 + image.intensities.shape[3]), dtype=np.float32)
    batches = split_into_slices(len(voxels), _BATCH_SIZE)
    map_threads(lambda s: _fill_points(image.intensities, voxels[s], points[s]), batches, n_threads)
    return points


@kernel
def _fill_points(
    intensities: NDArray[np.float32], voxels: NDArray[np.int32], points: NDArray[np.float32]
) -> None:
    ny, nz = np.uint32(intensities.shape[1]), np.uint32(intensities.shape[2])
    for i in range(len(voxels)):
        line = np.uint32(np.uint32(voxels[i]) // nz)
        x = np.uint32(line // ny)
        y, z = np.uint32(line - x * ny), np.uint32(np.uint32(voxels[i]) - line * nz)
        points[i, 0], points[i, 1], points[i, 2] = x, y, z
        for channel in range(intensities.shape[3]):
            points[i, 3 + channel] = intensities[x, y, z, channel]


@kernel
def _sort_by_parent(
    parents: NDArray[np.int32], parent_order: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the children grouped by parent in `parent_order`, and each group's offset."""
    cursors = np.zeros(len(parent_order), dtype=np.int32)
    for parent in parents:
        cursors[parent] += 1
    offsets = np.zeros(len(parent_order) + 1, dtype=np.int32)
    for rank in range(len(parent_order)):
        offsets[rank + 1] = offsets[rank] + cursors[parent_order[rank]]
        cursors[parent_order[rank]] = offsets[rank]
    order = np.empty(len(parents), dtype=np.int32)
    for child in range(len(parents)):
        order[cursors[parents[child]]] = child
        cursors[parents[child]] += 1
    return order, offsets


@kernel
def _count_classes(
    y_true: NDArray[np.int16], ranges: VoxelRanges, n_classes: int
) -> NDArray[np.int32]:
    voxels, starts, stops = ranges
    histograms = np.zeros((len(starts), n_classes), dtype=np.int32)
    for i in range(len(starts)):
        for position in range(starts[i], stops[i]):
            class_index = y_true[voxels[position]]
            if class_index >= 0:
                histograms[i, class_index] += 1
    return histograms
