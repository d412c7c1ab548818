"""An in-memory array with an affine."""

from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging.geometry.canonical_grid import LPS_TO_RAS, check_affine
from voxgrove._imaging.io.embedded_segments import read_segment_values


class Volume:
    """An image or a label map in memory, with its geometry.

    Parameters
    ----------
    array : array-like of shape (x, y[, z][, n_channels])
        The voxels. They are not copied or modified.
    spacing : float or sequence of 2 or 3 floats, optional
        The voxel size along each axis, in mm; 1 by default. Without an `affine`, the axes are
        assumed to point right, anterior and superior.
    affine : array-like of shape (4, 4), optional
        Maps voxel indices to RAS+ world coordinates in mm, as in nibabel. It implies the spacing.

    Attributes
    ----------
    array : ndarray
    affine : ndarray of shape (4, 4)

    Examples
    --------
    >>> Volume(np.zeros((64, 48, 12)), spacing=(1, 1, 5))
    Volume(shape=(64, 48, 12), dtype=float64, spacing=(1.0, 1.0, 5.0))
    """

    def __init__(
        self, array: ArrayLike, spacing: ArrayLike | None = None, affine: ArrayLike | None = None
    ) -> None:
        has_names = isinstance(array, np.ndarray) and read_segment_values(array)  # a prediction
        self.array: NDArray = np.asanyarray(array) if has_names else np.asarray(array)
        if self.array.ndim < 2:
            raise ValueError(f"array must have at least 2 axes; got shape {self.array.shape}.")
        sizes = np.asarray(1 if spacing is None else spacing, dtype=np.float64)
        if sizes.shape not in ((), (2,), (3,)) or not np.all(np.isfinite(sizes) & (sizes > 0)):
            raise ValueError(f"spacing must be 1, 2 or 3 positive sizes in mm; got {spacing!r}.")
        axes = slice(sizes.size if sizes.ndim else min(self.array.ndim, 3))
        if affine is None:
            diagonal = np.ones(4)
            diagonal[axes] = sizes
            affine = np.diag(diagonal)
        self.affine = check_affine(affine, "a Volume")
        if spacing is not None and not np.allclose(self.spacing[axes], sizes, rtol=1e-3):
            raise ValueError(f"spacing={spacing!r}, but affine has {self.spacing}. Pass only one.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.array.shape

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size along the three spatial axes, in mm."""
        return tuple(voxel_sizes(self.affine).tolist())

    def __repr__(self) -> str:
        return f"Volume(shape={self.shape}, dtype={self.array.dtype}, spacing={self.spacing})"


def is_meta_tensor(item: Any) -> bool:
    """Return True for a MONAI ``MetaTensor``, without importing MONAI."""
    return all(hasattr(item, name) for name in ("as_tensor", "meta", "affine"))


def convert_meta_tensor(tensor: Any) -> Volume:
    """Convert a MONAI ``MetaTensor`` to a `Volume`, with its channels last."""
    array, matrix = tensor.as_tensor().numpy(force=True), np.asarray(tensor.affine)
    n_axes = len(matrix) - 1
    affine = np.eye(4)
    affine[:n_axes, :n_axes], affine[:n_axes, 3] = matrix[:-1, :-1], matrix[:-1, -1]
    if tensor.meta.get("space") == "LPS":
        affine = LPS_TO_RAS @ affine
    # LoadImage returns the channels last, and EnsureChannelFirst moves them without a record of it.
    n_dims = len(tensor.meta.get("spatial_shape", range(n_axes)))
    if len(array) == 1 and array.ndim > 2:
        array = array[0]
    elif array.ndim > n_dims and len(array) <= array.shape[-1]:
        array = np.moveaxis(array, 0, -1)
    return Volume(array, affine=affine)
