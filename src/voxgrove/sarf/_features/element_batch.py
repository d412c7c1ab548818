"""A batch of supervoxels or voxels, with the intermediate values that its features share."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from voxgrove.sarf._features.pyramid import FeatureGrid
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._supervoxels.hierarchy import VoxelRanges, gather_voxel_points


class ElementBatch:
    """The elements with the given `indices` at one `scale` of the hierarchy.

    Attributes
    ----------
    positions, mirrored_positions : ndarray of shape (n_elements, 3)
        The centroids in voxels, and their reflections in the mid-sagittal plane.
    means : ndarray of shape (n_elements, n_channels)
    voxel_grid : FeatureGrid
        The intensities at full resolution.
    axes : {"xy", "xyz"}
    """

    def __init__(self, context: StageContext, scale: int, indices: NDArray[np.int32]) -> None:
        self.context, self.case, self.scale, self.indices = context, context.case, scale, indices
        if scale == 1:
            points = gather_voxel_points(self.case.image, context.hierarchy.voxels[indices])
        else:
            points = context.hierarchy.points[scale].take(indices, axis=0)
        self.positions, self.means = points[:, :3].copy(), points[:, 3:].copy()
        self.mirrored_positions = self.case.pyramid.plane.reflect(self.positions)
        self.voxel_grid = FeatureGrid(self.case.image.intensities)
        self.axes = "xyz"[: self.case.preprocessor.n_dims]
        self._class_names = _format_names(("label {}",), tuple(context.classes.tolist()))
        self._local_means: dict[int, NDArray[np.float32]] = {}

    @property
    def voxel_ranges(self) -> VoxelRanges:
        """The voxels of each element."""
        return self.context.hierarchy.get_voxel_ranges(self.scale, self.indices)

    def get_local_means(self, radius: int) -> NDArray[np.float32]:
        """Return the smoothed intensities at the centroids: shape (n_elements, n_channels)."""
        if radius not in self._local_means:
            grid = self.case.pyramid.grids[radius]
            self._local_means[radius] = grid.interpolate(self.positions, 1, self.means.shape[1])
        return self._local_means[radius]

    def format_channel_names(self, *templates: str) -> tuple[str, ...]:
        """Return one feature name per template and channel."""
        return _format_names(templates, self.case.preprocessor.channel_names)

    def format_class_names(self, template: str) -> tuple[str, ...]:
        """Return one feature name per class."""
        return _format_names((template,), self._class_names)

    def format_map_names(self, template: str) -> tuple[str, ...]:
        """Return one feature name per auto-context map: the foreground, then its classes."""
        return _format_names((template,), ("foreground", *self._class_names[1:]))

    def format_length(self, multiple: float) -> str:
        """Format a `multiple` of the minimum spacing in mm."""
        return f"{multiple * self.case.min_spacing_mm:.3g} mm"


@lru_cache(1024)  # every batch formats the same names, while holding the GIL
def _format_names(templates: tuple[str, ...], values: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(template.format(value) for template in templates for value in values)
