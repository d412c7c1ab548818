"""The position of an array within a grid that has the same lattice of voxel centers.

grid    |  0  |  1  |  2  |  3  |  4  |
array               |  0  |  1  |  2  |  3  |      start = 2; its voxel 3 must be 0
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid


@dataclass(frozen=True, eq=False)
class Placement:
    """How to reorient, pad and crop a stored array to a target grid.

    Attributes
    ----------
    source_grid : CanonicalGrid
        The grid of the array, with the axis order and the directions of the target grid.
    start : int ndarray of shape (3,)
        The index in the target grid of the first voxel of `source_grid`.
    shape : tuple of 3 ints
        The shape of the target grid.
    outside_message : str
        The error message for nonzero voxels outside the target grid.
    may_have_background : bool
        Whether a value other than 0 may be the background, which padding with 0 would make a class.
    """

    source_grid: CanonicalGrid
    start: NDArray[np.intp]
    shape: tuple[int, ...]
    outside_message: str = ""
    may_have_background: bool = False

    @classmethod
    def from_grid(cls, grid: CanonicalGrid) -> Self:
        """Create the placement of an array on its own `grid`."""
        return cls(grid, np.zeros(3, np.intp), grid.shape)

    @classmethod
    def from_affine(
        cls, shape: tuple[int, ...], affine: NDArray[np.float64], target: CanonicalGrid
    ) -> Self | None:
        """Locate a stored grid of 2 or 3 axes in `target`. Return None for another lattice."""
        in_indices = CanonicalGrid.from_affine(
            (*shape, 1)[:3], np.linalg.inv(target.affine) @ affine
        )
        start = np.rint(in_indices.affine[:3, 3])
        source_grid = replace(in_indices, affine=target.affine @ in_indices.affine)
        expected = replace(in_indices, affine=target.affine @ from_matvec(np.eye(3), start))
        is_match = expected.matches(source_grid)
        return cls(source_grid, start.astype(np.intp), target.shape) if is_match else None

    @property
    def stop(self) -> NDArray[np.intp]:
        """The exclusive upper corner of the array, as an index in the target grid."""
        return self.start + self.source_grid.shape

    @property
    def is_same_grid(self) -> bool:
        """Whether the array has exactly the voxels of the target grid."""
        return self.source_grid.shape == self.shape and not self.start.any()

    def orient(self, stored: NDArray) -> NDArray:
        """Return an array (x, y, z) on the target grid: a view, or a copy padded with zeros."""
        oriented = self.source_grid.orient(stored)
        if self.is_same_grid:
            return oriented
        low, high = (np.clip(corner, 0, self.shape) for corner in (self.start, self.stop))
        inside = oriented[tuple(map(slice, low - self.start, high - self.start))]
        if inside.size < oriented.size and np.count_nonzero(inside) < np.count_nonzero(oriented):
            raise ValueError(self.outside_message)
        if self.may_have_background and _has_nonzero_background(oriented):
            raise ValueError(
                f"A cropped label map has the background value {oriented.min()}, but is padded "
                "with 0. Set its background to 0, or save it without cropping."
            )
        placed = np.zeros(self.shape, stored.dtype, order="F")
        placed[tuple(map(slice, low, high))] = inside
        return placed


def _has_nonzero_background(labels: NDArray) -> bool:
    """Return True if the lowest of several values, which is not 0, covers the whole surface."""
    if not 0 < (low := labels.min()) < labels.max():
        return False
    axes = np.flatnonzero(np.array(labels.shape) > 1)
    return all((labels.take([0, -1], axis) == low).all() for axis in axes)
