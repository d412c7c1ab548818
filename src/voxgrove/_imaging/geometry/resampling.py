"""Cropping and resampling to the working grid, on which a model operates, and their inverses.

stored --orient--> canonical --crop--> box --resample--> working grid

Resampling preserves the center of the box. With a zoom factor of 2 box voxels per working voxel:

box      |  0  |  1  |  2  |  3  |  4  |  5  |
working  |     0     |     1     |     2     |      index j has box coordinate (j - 1) * 2 + 2.5
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging.geometry.bounding_box import Box
from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid

# An axis whose spacing is within this relative tolerance is not resampled, to avoid blurring.
SPACING_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class WorkingGrid:
    """A `box` of `source_grid`, resampled to the spacing of a model.

    `zoom_factors`, of shape (3,), is the size of a working voxel in source voxels.
    """

    source_grid: CanonicalGrid
    box: Box
    zoom_factors: NDArray[np.float64]

    @classmethod
    def from_spacing(cls, source_grid: CanonicalGrid, box: Box, spacing: ArrayLike) -> Self:
        """Create a grid with `spacing` in mm over `box`. An axis of length 1 is not resampled."""
        zoom_factors = np.asarray(spacing) / source_grid.spacing
        is_close = np.abs(1 / zoom_factors - 1) <= SPACING_TOLERANCE
        zoom_factors[is_close | (np.array(source_grid.shape) == 1)] = 1
        return cls(source_grid, box, zoom_factors)

    @property
    def is_resampled(self) -> bool:
        """Whether the spacing differs from that of `source_grid`."""
        return bool((self.zoom_factors != 1).any())

    @property
    def box_shape(self) -> tuple[int, ...]:
        """The shape of `box`, in source voxels."""
        return tuple(bounds.stop - bounds.start for bounds in self.box)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the working grid."""
        return tuple(max(1, round(n)) for n in (self.box_shape / self.zoom_factors).tolist())

    @property
    def affine(self) -> NDArray[np.float64]:
        """The transform from working voxel indices to world coordinates in mm."""
        center = np.array([bounds.start + bounds.stop - 1 for bounds in self.box]) / 2
        origin = center - self.zoom_factors * (np.array(self.shape) - 1) / 2
        return self.source_grid.affine @ from_matvec(np.diag(self.zoom_factors), origin)

    def resample_from_box(self, array: NDArray) -> NDArray:
        """Resample an array of shape (x, y, z, ...) from the box to the working grid."""
        return _resample_array(array, self.shape, self.zoom_factors)

    def resample_to_box(self, array: NDArray) -> NDArray:
        """Resample an array of shape (x, y, z, ...) from the working grid to the box."""
        if array.shape[:3] != self.shape:
            raise ValueError(f"array has shape {array.shape}; expected spatial shape {self.shape}.")
        return _resample_array(array, self.box_shape, 1 / self.zoom_factors)

    def find_nearest_voxels(self, box_indices: tuple[NDArray, ...]) -> tuple[NDArray, ...]:
        """Map voxel indices in the box, one array per axis, to the nearest working voxels."""
        axes = zip(box_indices, self.box_shape, self.shape, self.zoom_factors, strict=True)
        return tuple(
            np.rint((indices - (n_box - 1) / 2) / zoom + (n - 1) / 2).clip(0, n - 1).astype(np.intp)
            for indices, n_box, n, zoom in axes
        )

    def pad_to_original(self, cropped: NDArray, fill: ArrayLike) -> NDArray:
        """Pad an array (x, y, z, ...) from the box to the full grid, in storage order."""
        stored = np.zeros((*self.source_grid.stored_shape, *cropped.shape[3:]), cropped.dtype)
        if np.any(fill):
            stored[:] = np.full(stored.shape[1:], fill, stored.dtype)  # whole planes copy faster
        self.source_grid.orient(stored)[self.box] = cropped
        return stored


def _resample_array(array: NDArray, shape: tuple[int, ...], zoom_factors: NDArray) -> NDArray:
    """Resample one axis at a time: linear for floats, nearest neighbor for other dtypes."""
    for axis in np.argsort(-zoom_factors).tolist():  # downsampling first minimizes the work
        if zoom_factors[axis] == 1:
            continue
        max_index = array.shape[axis] - 1
        centered = np.arange(shape[axis]) - (shape[axis] - 1) / 2
        coordinates = np.clip(centered * zoom_factors[axis] + max_index / 2, 0, max_index)
        if array.dtype.kind != "f":
            array = array.take((coordinates + 0.5).astype(np.intp), axis)
            continue
        lower = coordinates.astype(np.intp)
        weights = (coordinates - lower).astype(array.dtype)
        array, delta = array.take(lower, axis), array.take(np.minimum(lower + 1, max_index), axis)
        delta -= array
        delta *= weights.reshape(-1, *[1] * (array.ndim - axis - 1))
        array += delta
    return np.ascontiguousarray(array)
