"""Voxels that are decoded on access, and their geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import LPS_TO_RAS


@dataclass(frozen=True)
class LazyArray:
    """An array proxy, like nibabel's. Each conversion to an array calls `read`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], NDArray]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.read()[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self.read(), dtype)


def create_stack_image(voxels: Any, spacing: Sequence[float]) -> SpatialImage:
    """Attach a `spacing` in mm to `voxels` of shape (columns, rows, slices[, channels]).

    The axes point left, posterior and superior, as ITK assumes for files without an orientation.
    That is the usual display of axial slices, and makes the first axis the left-right axis.
    """
    return SpatialImage(voxels, LPS_TO_RAS @ np.diag([*spacing, 1.0]))
