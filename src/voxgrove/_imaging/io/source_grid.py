"""Header metadata for sheared and unequally spaced grids, which an ITK image cannot have.

A result for a sheared or an unequally spaced scan describes the scan's grid in a NIfTI extension.
"""

from functools import partial
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialHeader, SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.geometry.shear import Shear
from voxgrove._imaging.io.lazy_array import LazyArray
from voxgrove._imaging.io.nifti_extensions import create_json_extension, read_json_extension
from voxgrove._imaging.io.readers import read_voxels

_PREFIX = b"voxgrove grid "


class StackHeader(SpatialHeader):
    """The header of a DICOM image.

    Attributes
    ----------
    slice_coordinates : ndarray of shape (n_stored_slices,) or None
        For an unequally spaced series, the coordinate of each stored slice along the third axis.
    frame_coordinates : ndarray of shape (n_positions,) or None
        For a DICOM SEG, those of its frames. It is 0 on all other slices of its scan. Empty if its
        only frame has no position, as for a radiograph.
    """

    slice_coordinates: NDArray[np.float64] | None = None
    frame_coordinates: NDArray[np.float64] | None = None


class StackImage(SpatialImage):
    """A DICOM image."""

    header_class = StackHeader
    header: StackHeader


class SourceGrid(NamedTuple):
    """The `shape` (3,), `affine` (4, 4) and `slice_coordinates` of a scan."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    slice_coordinates: NDArray[np.float64] | None

    def create_extension(self) -> nib.nifti1.Nifti1Extension:
        """Serialize the grid for a NIfTI header."""
        fields = [None if field is None else np.asarray(field).tolist() for field in self]
        return create_json_extension(_PREFIX, fields)


def get_slice_coordinates(header: Any) -> NDArray[np.float64] | None:
    """Return the `slice_coordinates` of a DICOM image, or of a result that is on its grid."""
    if isinstance(header, StackHeader):
        return header.slice_coordinates
    grid = _read_extension(header)
    return grid.slice_coordinates if grid and _has_grid(header, grid.shape, grid.affine) else None


def get_frame_coordinates(header: Any) -> NDArray[np.float64] | None:
    """Return the `frame_coordinates` of a DICOM SEG, and None for any other image."""
    return header.frame_coordinates if isinstance(header, StackHeader) else None


def restore_source_grid(image: SpatialImage) -> SpatialImage:
    """Return a saved result on the sheared grid of its scan, and any other `image` unchanged."""
    if (grid := _read_extension(image.header)) is None:
        return image
    shear = Shear.from_affine(grid.shape, grid.affine)
    if shear.is_negligible or not _has_grid(image.header, shear.padded_shape, shear.padded_affine):
        return image
    shape, padded = (*shear.shape, *image.shape[3:]), image.dataobj
    proxy: Any = LazyArray(shape, image.get_data_dtype(), partial(_restore_shear, padded, shear))
    restored = nib.Nifti1Image(proxy, grid.affine, image.header, image.extra)
    restored.set_sform(grid.affine, "scanner")
    restored.set_qform(None)
    return restored


def _restore_shear(padded: Any, shear: Shear) -> NDArray:
    return shear.restore_shear(read_voxels(padded))


def _read_extension(header: Any) -> SourceGrid | None:
    if (fields := read_json_extension(header, _PREFIX)) is None:
        return None
    shape, affine, coordinates = fields
    coordinates = None if coordinates is None else np.array(coordinates)
    return SourceGrid(tuple(shape), np.array(affine), coordinates)


def _has_grid(header: Any, shape: tuple[int, ...], affine: NDArray[np.float64]) -> bool:
    """Return False if a program has kept the extension, but cropped or reoriented the image."""
    return header.get_data_shape()[:3] == shape and np.allclose(header.get_best_affine(), affine)
