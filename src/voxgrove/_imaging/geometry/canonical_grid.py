"""Voxel grids in canonical (RAS+) orientation, independent of the storage order of the axes."""

from dataclasses import dataclass
from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import affine_transform

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# Maximum offset between matching grids, in voxels. Headers round coordinates to float32.
_GRID_TOLERANCE = 0.05
_MIN_SLICE_ANISOTROPY = 2.0  # of a thick slice, relative to both in-plane spacings
MIN_NORMAL_COSINE = np.cos(np.radians(55))  # stacks at a larger angle show different planes


class ReferenceAxes(NamedTuple):
    """The orientation of a thick-slice stack, which replaces RAS+ as the canonical one.

    `directions` is a flattened 3 x 3 matrix, whose columns are the axes in world coordinates.
    """

    directions: tuple[float, ...]
    slice_axis: int


def find_slice_axis(spacing: NDArray[np.float64]) -> int | None:
    """Return the axis across thick slices, or None if the `spacing` (3,) is about isotropic."""
    _, second, largest = np.argsort(spacing).tolist()
    return largest if spacing[largest] >= _MIN_SLICE_ANISOTROPY * spacing[second] else None


def _match_axes(affine: NDArray[np.float64], reference: ReferenceAxes) -> NDArray[np.int64]:
    """Return, like `io_orientation`, the nearest reference axis and its sign per stored axis."""
    spacing, stored_axes = voxel_sizes(affine), np.arange(3)
    cosines = (affine[:3, :3] / spacing).T @ np.reshape(reference.directions, (3, 3))
    scores, slice_axis = np.abs(cosines), find_slice_axis(spacing)
    if slice_axis is not None and scores[slice_axis, reference.slice_axis] > MIN_NORMAL_COSINE:
        scores[slice_axis, reference.slice_axis] = 3  # outweighs both other axes
    candidates = np.array(list(permutations(range(3))))
    axes = candidates[scores[stored_axes, candidates].sum(axis=1).argmax()]
    return np.column_stack((axes, np.where(cosines[stored_axes, axes] < 0, -1, 1)))


def check_affine(affine: ArrayLike, name: str) -> NDArray[np.float64]:
    """Return a float64 copy of `affine`, which must be a finite, invertible 4 x 4 matrix."""
    matrix = np.array(affine, dtype=np.float64)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.linalg.det(matrix[:3, :3]):
        expected = "a finite, invertible 4 x 4 matrix"
        raise ValueError(f"The affine of {name} must be {expected}; got {matrix.tolist()}.")
    return matrix


@dataclass(frozen=True, eq=False)
class CanonicalGrid:
    """A 3D voxel grid whose axes are permuted and flipped to be closest to RAS+.

    Attributes
    ----------
    affine : ndarray of shape (4, 4)
        Maps canonical voxel indices to world coordinates in mm.
    axes : tuple of 3 ints
        The index of the stored axis for each canonical axis.
    axis_signs : tuple of 3 ints
        For each canonical axis, -1 if it is stored in reverse order, otherwise 1.
    reference_axes : ReferenceAxes or None
        If given, the axes are closest to these instead of RAS+.
    """

    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    axes: tuple[int, ...]
    axis_signs: tuple[int, ...]
    reference_axes: ReferenceAxes | None = None

    @classmethod
    def from_affine(
        cls,
        shape: tuple[int, ...],
        affine: NDArray[np.float64] | None,
        reference_axes: ReferenceAxes | None = None,
    ) -> Self:
        """Reorient a stored grid of 2 or 3 axes. A 2D grid gets a z axis of length 1."""
        n_dims, shape = len(shape), (*shape, 1)[:3]
        if affine is None:
            return cls(shape, np.eye(4), (0, 1, 2), (1, 1, 1))
        orientation = io_orientation(affine).astype(int)
        if n_dims == 2:
            # A 2D image is reoriented in-plane only, and its slice thickness must have no effect.
            orientation[:2, 0] = np.argsort(orientation[:2, 0])
            orientation[2] = 2, 1
            spacing = voxel_sizes(affine)
            affine = affine * [1, 1, spacing[:2].max() / spacing[2], 1]
        elif reference_axes:
            orientation = _match_axes(affine, reference_axes)
        axes = np.argsort(orientation[:, 0]).tolist()
        affine = affine @ inv_ornt_aff(orientation, shape)
        axis_signs = tuple(orientation[axes, 1].tolist())
        shape = tuple(shape[axis] for axis in axes)
        return cls(shape, affine, tuple(axes), axis_signs, reference_axes)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape in storage order."""
        return tuple(self.shape[axis] for axis in np.argsort(self.axes))

    @property
    def stored_affine(self) -> NDArray[np.float64]:
        """The transform (4, 4) from stored voxel indices to world coordinates in mm."""
        orientation = np.column_stack((self.axes, self.axis_signs))
        return self.affine @ inv_ornt_aff(orientation, self.shape)

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The voxel size along each canonical axis, in mm."""
        return voxel_sizes(self.affine)

    @property
    def directions(self) -> NDArray[np.float64]:
        """The unit vectors of the canonical axes in world coordinates, as columns (3, 3)."""
        return self.affine[:3, :3] / self.spacing

    @property
    def corners(self) -> NDArray[np.float64]:
        """The world coordinates of the corner voxels, of shape (8, 3), in mm."""
        return apply_affine(self.affine, list(product(*((0, n - 1) for n in self.shape))))

    def orient(self, stored: NDArray) -> NDArray:
        """Return a canonically oriented view of an array (x, y, z, ...) in storage order."""
        transposed = stored.transpose(*self.axes, *range(3, stored.ndim))
        return transposed[tuple(slice(None, None, sign) for sign in self.axis_signs)]

    def resample_from(self, voxels: NDArray, source_grid: "CanonicalGrid") -> NDArray:
        """Resample `voxels` of shape (x, y, z, n_channels) from `source_grid` to this grid.

        If the grids differ, interpolation is linear, with NaN outside the source's field of view.
        """
        if self.matches(source_grid):
            return voxels
        # Rounded, so that a shift by whole voxels does not blend foreground into the background.
        to_source = np.round(np.linalg.inv(source_grid.affine) @ self.affine, 9)
        resampled = np.empty((voxels.shape[3], *self.shape), dtype=np.float32)
        for channel, output in zip(np.moveaxis(voxels, 3, 0), resampled, strict=True):
            affine_transform(channel, to_source, output=output, order=1, mode="nearest")
        ones = np.ones(source_grid.shape, bool)
        is_covered = affine_transform(ones, to_source, 0, self.shape, order=0, mode="grid-constant")
        resampled[:, ~is_covered] = np.nan
        return np.moveaxis(resampled, 0, 3)

    def compute_offset(self, other: "CanonicalGrid") -> float:
        """Return the maximum distance between corresponding corners of two grids, in mm."""
        return float(np.linalg.norm(self.corners - other.corners, axis=1).max())

    def matches(self, other: "CanonicalGrid") -> bool:
        """Return True if both grids have the same voxel coordinates, within a tolerance."""
        return self.shape == other.shape and (
            np.array_equal(self.affine, other.affine)
            or self.compute_offset(other) <= _GRID_TOLERANCE * self.spacing.min()
        )

    def overlaps(self, other: "CanonicalGrid") -> bool:
        """Return True if the bounding box of `other` intersects this grid."""
        corners = apply_affine(np.linalg.inv(self.affine), other.corners)
        return bool(np.all((corners.max(axis=0) > -1) & (corners.min(axis=0) < self.shape)))
