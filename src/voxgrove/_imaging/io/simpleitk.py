"""MetaImage and NRRD files, read by SimpleITK and wrapped as nibabel images."""

from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import LPS_TO_RAS
from voxgrove._imaging.io.lazy_array import LazyArray
from voxgrove._imaging.io.slicer import parse_segmentation_fields
from voxgrove._utils.validation import require_extra

_META_IO, _NRRD_IO = "MetaImageIO", "NrrdImageIO"
ITK_READERS = {".mha": _META_IO, ".mhd": _META_IO, ".nrrd": _NRRD_IO, ".nhdr": _NRRD_IO}


def load_itk(path: Path) -> SpatialImage:
    """Open a file, and read only its header. The segments of a Slicer file are in `extra`."""
    require_extra("SimpleITK", "itk", "This format")
    header = _read_header(path)
    shape, n_axes = header.GetSize(), header.GetDimension()
    matrix = np.reshape(header.GetDirection(), (n_axes, n_axes)) * header.GetSpacing()
    affine, axes = np.eye(4), slice(min(n_axes, 3))
    affine[axes, axes], affine[axes, 3] = matrix[axes, axes], header.GetOrigin()[axes]
    if (n_components := header.GetNumberOfComponents()) > 1:
        shape = (*shape, n_components)
    extra = {}
    if header.GetImageIO() == _NRRD_IO:
        fields = {key: header.GetMetaData(key) for key in header.GetMetaDataKeys()}
        extra = parse_segmentation_fields(fields, path, prod(shape[min(n_axes, 3) :]))
    # The dtype is a placeholder: only the voxels have the actual one.
    voxels: Any = LazyArray(shape, np.dtype(np.float32), partial(_read_voxels, path))
    return SpatialImage(voxels, LPS_TO_RAS @ affine, extra=extra)


def _read_header(path: Path) -> Any:
    from SimpleITK import ImageFileReader

    reader = ImageFileReader()
    reader.SetFileName(str(path))
    # ITK does not recognize uppercase suffixes.
    reader.SetImageIO(ITK_READERS.get(path.suffix.lower(), ""))
    reader.ReadImageInformation()
    return reader


def _read_voxels(path: Path) -> NDArray:
    from SimpleITK import GetArrayFromImage

    image = _read_header(path).Execute()
    # ITK arrays have the spatial axes in reverse order, followed by the channel axis.
    voxels, n_axes = GetArrayFromImage(image), image.GetDimension()
    return voxels.transpose(*reversed(range(n_axes)), *range(n_axes, voxels.ndim))
