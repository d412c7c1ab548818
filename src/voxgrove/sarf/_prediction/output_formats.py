"""The output files of batch prediction: their encoding, their fingerprint and their integrity."""

import gzip
import io
import os
import zlib
from math import prod
from pathlib import Path
from typing import Any, Literal, get_args

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError

from voxgrove._imaging import format_case_name
from voxgrove._imaging.io.embedded_segments import embed_segment_values, read_segment_values
from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.validation import require_extra
from voxgrove.sarf._prediction.prediction import Prediction, SegmentationModel

FileFormat = Literal["nifti", "dicom-seg"]
FILE_FORMATS = get_args(FileFormat)

# By the name of the subdirectory. Label maps are written to the output directory itself.
_OUTPUTS = {
    "": Prediction.compute_labels,
    "probabilities": Prediction.compute_probabilities,
    "scales": Prediction.compute_scales,
    "uncertainty": Prediction.compute_uncertainty,
}
OPTIONAL_OUTPUTS = tuple(_OUTPUTS)[1:]
_DICOM_SUFFIX = ".dcm"
_READ_ERRORS = OSError, EOFError, ImageFileError, zlib.error


def get_suffix(output: str, file_format: FileFormat) -> str:
    """Return the file suffix of an `output`. Only label maps have a choice of format."""
    return _DICOM_SUFFIX if file_format == "dicom-seg" and not output else ".nii.gz"


def check_dicom_sources(model: SegmentationModel, cases: list[Any], directory: PathLike) -> None:
    """Raise ValueError if a DICOM SEG cannot store the labels, or cannot refer to a case."""
    require_extra("highdicom", "dicom", 'file_format="dicom-seg"')
    from voxgrove._imaging.io.dicom.segmentation_writer import check_label_range, get_source_frames

    check_label_range(model.classes.tolist())
    for index, case in enumerate(cases):
        try:
            images = model.preprocessor.validate_case(case, format_case_name(case, index))
        except (OSError, TypeError, ValueError):
            continue  # reported after the other cases are written, as for NIfTI
        get_source_frames(images[0].source, images[0].name)
        sources = {Path(image.path).expanduser().resolve() for image in images if image.path}
        if Path(directory).expanduser().resolve() in sources:
            raise ValueError(f"{directory} is an input series. Use another output directory.")


def encode_output(
    prediction: Prediction, case: Any, output: str, path: Path, fingerprint: bytes
) -> bytes:
    """Return the content of the file `path` for one `output` of `case`."""
    result, model = _OUTPUTS[output](prediction), prediction.model
    if path.suffix == _DICOM_SUFFIX:
        from voxgrove._imaging.io.dicom.segmentation_writer import encode_segmentation

        source = model.preprocessor.validate_case(case, prediction.image.name)[0].source
        labels, names = np.asarray(result.dataobj), result.extra.get("segment_names", {})
        assert source is not None
        return encode_segmentation(
            labels, source, model.classes.tolist(), names, fingerprint.decode()
        )
    fills = {"": model.classes[0], "probabilities": prediction.proba_map.proba[0]}
    image = prediction.image.to_nifti(result, fills.get(output, 0))
    if image is not result:  # an array has no header from which its segment names are copied
        image = embed_segment_values(image, read_segment_values(result))
    image.header["descrip"] = fingerprint
    buffer = io.BytesIO()
    with gzip.GzipFile("", "wb", compresslevel=1, fileobj=buffer, mtime=0) as stream:
        image.to_stream(stream)
    return buffer.getvalue()


def read_fingerprint(path: Path) -> bytes:
    """Return the fingerprint in the header of an output, or b"" if that cannot be read."""
    if path.suffix == _DICOM_SUFFIX:
        from voxgrove._imaging.io.dicom.segmentation_writer import read_description

        return read_description(path).encode()
    try:
        image: Any = nib.load(path)
    except _READ_ERRORS:
        return b""
    return image.header["descrip"].item()


def is_complete(path: Path) -> bool:
    """Return True if an output exists and has all the voxels that its header declares."""
    if path.suffix == _DICOM_SUFFIX:
        from voxgrove._imaging.io.dicom.segmentation_writer import has_all_frames

        return has_all_frames(path)
    try:
        image: Any = nib.load(path)
        with gzip.open(path) as stream:
            size = stream.seek(0, os.SEEK_END)  # verifies the checksum
    except _READ_ERRORS:
        return False
    voxels = image.dataobj
    return size >= voxels.offset + prod(voxels.shape) * voxels.dtype.itemsize
