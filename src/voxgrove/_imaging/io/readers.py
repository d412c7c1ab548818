"""Dispatch of image files to the reader of their format, with workarounds for nibabel."""

import copy
import gzip
import os
import re
from math import prod
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.io.dicom.detection import is_dicom, is_dicom_directory
from voxgrove._imaging.io.dicom.reader import load_dicom
from voxgrove._imaging.io.raster import Raster, read_raster
from voxgrove._imaging.io.simpleitk import ITK_READERS, load_itk
from voxgrove._imaging.io.tiff.detection import find_spacing_file, is_tiff

# An image with separate header and data files is identified by its header file.
IMAGE_SUFFIX = re.compile(r"\.((nii|hdr)(\.gz|\.bz2)?|mgz|mgh|mnc|mha|mhd|nrrd|nhdr)$", re.I)
RASTER_SUFFIX = re.compile(r"\.(png|jpe?g|bmp|tiff?)$", re.I)

_NIFTI_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.I)
_PAIR_SUFFIX = re.compile(r"\.(hdr|img|mat|par|rec|head|brik)(\.gz|\.bz2)?$", re.I)
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.M)
_MAX_DEFLATE_RATIO = 1032
_MAX_TRAILING_BYTES = 2**24  # after the voxel data


def load_file(path: Path, as_labels: bool, n_dims: int | None = None) -> SpatialImage | Raster:
    """Open an image and read its header. `n_dims` resolves the undeclared axes of a TIFF file."""
    path.stat()  # raises a concise FileNotFoundError, unlike the reader libraries
    if path.is_dir() and _has_raster_files(path) and not is_dicom_directory(path):
        raise ValueError(
            "the directory contains 2D files, which have no slice distance. To read numbered "
            "slices as volumes, use datasets.load_dataset(root, spacing=(x, y, z))"
        )
    if path.is_dir() or is_dicom(path):
        return load_dicom(path, as_labels)
    if path.suffix.lower() in ITK_READERS:
        return load_itk(path)
    if RASTER_SUFFIX.search(path.name):
        if not is_tiff(path):
            return read_raster(path, as_labels)
        from voxgrove._imaging.io.tiff.reader import open_tiff  # tifffile is slow to import

        return open_tiff(path, as_labels, n_dims)
    image: Any = _load_nifti(path) if _NIFTI_SUFFIX.search(path.name) else nib.load(path)
    if not isinstance(image, SpatialImage):
        raise ValueError(f"the file contains a {type(image).__name__}; expected a voxel grid")
    return image


def list_image_files(path: Path) -> list[Path]:
    """List the files that store the image at `path`; an empty list if there is no image."""
    if os.path.isdir(path):
        return sorted(filter(Path.is_file, path.iterdir())) if is_dicom_directory(path) else []
    if not os.path.isfile(path):
        return []
    if _PAIR_SUFFIX.search(path.name):
        stem = _PAIR_SUFFIX.sub("", path.name)
        return sorted(p for p in path.parent.iterdir() if _PAIR_SUFFIX.sub("", p.name) == stem)
    if path.suffix.lower() in (".mhd", ".nhdr"):
        data = [path.parent / os.fsdecode(name) for name in _DATA_FILE.findall(path.read_bytes())]
        # A slice list or a file name pattern may refer to any file in the header's directory.
        files = data if all(map(Path.is_file, data)) else sorted(path.parent.iterdir())
        return [path, *filter(Path.is_file, files)]
    spacing_file = find_spacing_file(path) if path.suffix.lower() in (".tif", ".tiff") else None
    return [path, spacing_file] if spacing_file else [path]


def read_voxels(data: Any) -> NDArray:
    """Convert an array or an array proxy to an ndarray, and verify the gzip checksum."""
    # By default, nibabel returns float64 for data with a scale factor.
    is_scaled = (getattr(data, "slope", 1), getattr(data, "inter", 0)) != (1, 0)
    dtype = np.float32 if is_scaled else None
    file = data.file_like if type(data) is ArrayProxy else None
    if not isinstance(file, str) or file.lower().endswith((".bz2", ".zst")):
        return np.asarray(data, dtype)

    with _open_stream(Path(file)) as stream:
        is_gzip = isinstance(stream, gzip.GzipFile)
        max_bytes = os.path.getsize(file) * (_MAX_DEFLATE_RATIO if is_gzip else 1)
        if data.offset + prod(map(int, data.shape)) * data.dtype.itemsize > max_bytes:
            raise EOFError("the file is smaller than its header specifies")
        data = copy.copy(data)
        data.file_like = stream
        voxels = np.asarray(data, dtype)
        if is_gzip:  # nibabel stops before the checksum, and so does not detect corrupt voxels
            stream.read(_MAX_TRAILING_BYTES)
    return voxels


def _has_raster_files(directory: Path) -> bool:
    return any(RASTER_SUFFIX.search(path.name) for path in directory.iterdir())


def _open_stream(path: Path) -> Any:
    """Detect gzip by its magic number: browsers may decompress a ``.nii.gz`` but keep its name."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")


def _load_nifti(path: Path) -> Any:
    with _open_stream(path) as stream:
        header_bytes = stream.read(nib.Nifti2Header.sizeof_hdr)
        stream.seek(0)
        for image_class in nib.Cifti2Image, nib.Nifti2Image, nib.Nifti1Image:
            if image_class.header_class.may_contain_header(header_bytes):
                image: Any = image_class.from_stream(stream)
                image.dataobj.file_like = str(path)
                return image
    raise OSError("the file has no NIfTI header")
