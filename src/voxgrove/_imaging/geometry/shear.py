"""Lossless conversion between a sheared grid, as from a tilted CT gantry, and an orthogonal one.

Each slice is shifted by whole voxels, so no value changes, and no voxel center moves by more than
half a voxel along an axis. With a shear of 0.7 voxels per slice:

slice 0    | a | b | c |   |
slice 1    |   | d | e | f |      shifted by round(0.7)
slice 2    |   | g | h | i |      shifted by round(1.4)
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from numpy.typing import ArrayLike, NDArray

_SHEAR_TOLERANCE = 0.05  # voxels, over the whole grid; headers round their directions


@dataclass(frozen=True, eq=False)
class Shear:
    """The factorization ``affine = orthogonal_affine @ matrix`` of a grid.

    Attributes
    ----------
    shape : tuple of 3 ints
    orthogonal_affine : ndarray of shape (4, 4)
        It has the same origin and voxel volume as the affine.
    matrix : ndarray of shape (3, 3)
        Maps indices to orthogonal coordinates. It is triangular up to a permutation of the axes,
        with a diagonal of 1, so rounded coordinates are distinct.
    """

    shape: tuple[int, ...]
    orthogonal_affine: NDArray[np.float64]
    matrix: NDArray[np.float64]

    @classmethod
    def from_affine(cls, shape: tuple[int, ...], affine: NDArray[np.float64]) -> Self:
        """Orthogonalize the axes in order of voxel size, so that slices shift in their plane."""
        order = np.lexsort((voxel_sizes(affine).round(3), np.equal(shape, 1)))
        directions, triangle = np.linalg.qr(affine[:3, order])
        axes = (directions * np.diag(triangle))[:, np.argsort(order)]
        return cls(shape, from_matvec(axes, affine[:3, 3]), np.linalg.solve(axes, affine[:3, :3]))

    @property
    def is_negligible(self) -> bool:
        """Whether the grid is orthogonal, apart from rounding."""
        offsets = np.abs(self.matrix - np.eye(3)) @ (np.array(self.shape) - 1)
        return bool(offsets.max() <= _SHEAR_TOLERANCE)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape of the orthogonal grid that contains all voxels."""
        low, high = self._compute_bounds()
        return tuple((high - low + 1).tolist())

    @property
    def padded_affine(self) -> NDArray[np.float64]:
        """The affine (4, 4) of the orthogonal grid that contains all voxels."""
        return self.orthogonal_affine @ from_matvec(np.eye(3), self._compute_bounds()[0])

    def remove_shear(self, array: NDArray, fill: ArrayLike) -> NDArray:
        """Move an array (x, y, z, ...) to the padded orthogonal grid."""
        padded = np.full((*self.padded_shape, *array.shape[3:]), fill, array.dtype, order="F")
        for z in range(self.shape[2]):
            padded[self._compute_indices(z)] = array[:, :, z]
        return padded

    def restore_shear(self, padded: NDArray) -> NDArray:
        """Invert `remove_shear`."""
        return np.stack([padded[self._compute_indices(z)] for z in range(self.shape[2])], axis=2)

    def _compute_bounds(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        extents = self.matrix * (np.array(self.shape) - 1)
        return _round(extents.clip(max=0).sum(axis=1)), _round(extents.clip(min=0).sum(axis=1))

    def _compute_indices(self, z: int) -> tuple[NDArray[np.intp], ...]:
        """Return the three index arrays (x, y) in the padded grid of the voxels of slice `z`."""
        x, y = np.ogrid[: self.shape[0], : self.shape[1]]
        rows = zip(self.matrix, self._compute_bounds()[0], strict=True)
        return tuple(_round(a * x + (b * y + c * z)) - low for (a, b, c), low in rows)


def _round(coordinates: NDArray[np.float64]) -> NDArray[np.intp]:
    """Round halves up, even if floating-point error makes them slightly smaller."""
    return np.floor(coordinates + 0.500123).astype(np.intp)
