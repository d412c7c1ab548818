"""A label map as a DICOM SEG that refers to its source series, written by highdicom."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

import highdicom as hd
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike, NDArray
from pydicom import Dataset, uid
from pydicom.filereader import read_partial
from pydicom.sr.codedict import codes
from pydicom.tag import Tag
from pydicom.valuerep import DSfloat

from voxgrove._imaging.geometry.stored_slices import find_nearest_planes
from voxgrove._imaging.io.dicom.files import count_frames, iter_stored_frames, read_header
from voxgrove._imaging.io.dicom.frames import Frame
from voxgrove._imaging.io.dicom.segmentation_reader import MANUFACTURER, format_default_name
from voxgrove._imaging.io.dicom.series import SeriesProxy
from voxgrove._imaging.io.source_grid import get_slice_coordinates

_MAX_BINARY_SEGMENTS = 8  # with more, one bit per segment needs more space than a byte per voxel
_MAX_SEGMENT_NUMBER = 2**16 - 1
_REQUIRED_UIDS = "StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID"
_SERIES_NUMBER = 9000  # after the acquired series, in a viewer's list
_SLICE_TAGS = set(map(Tag, (*_REQUIRED_UIDS, "Rows", "Columns")))


def check_label_range(classes: Sequence[int]) -> None:
    """Raise ValueError if a label value is not a valid segment number, or 0."""
    if min(classes) < 0 or max(classes) > _MAX_SEGMENT_NUMBER:
        raise ValueError(
            f"A DICOM SEG stores labels from 0 to {_MAX_SEGMENT_NUMBER}; the model has labels from "
            f'{min(classes)} to {max(classes)}. Use file_format="nifti".'
        )


def get_source_frames(source: SpatialImage | None, name: str) -> list[Frame]:
    """Return one frame per stored slice, or raise ValueError if no SEG can refer to `source`."""
    proxy, cause = getattr(source, "dataobj", None), None
    frames = [row[0].frame for row in proxy.transforms] if isinstance(proxy, SeriesProxy) else []
    if not frames:
        cause = "is not a DICOM image"
    elif frames[0].tile:
        cause = "is a mosaic"
    elif not _is_single_file(frames) and (frames[0].groups or count_frames(frames[0].header) > 1):
        cause = "has a volume that spans several multi-frame files"
    elif absent := [key for key in _REQUIRED_UIDS if not all(f.header.get(key) for f in frames)]:
        cause = f"has no {absent[0]}"
    elif not frames[0].header.SOPClassUID.startswith("1.2.840.10008."):
        cause = "has a private SOP class"
    if cause:
        raise ValueError(
            f"A DICOM SEG refers to a DICOM series or multi-frame file, but {name} {cause}. Use "
            'file_format="nifti".'
        )
    return frames


def encode_segmentation(
    labels: NDArray[np.integer],
    source: SpatialImage,
    classes: Sequence[int],
    names: Mapping[int, str],
    description: str,
) -> bytes:
    """Return the file content of a SEG with one frame per source slice, and segment if BINARY.

    Parameters
    ----------
    labels : integer ndarray of shape (columns, rows[, slices])
        On the grid of `source`. Each value other than 0 is the number of its segment.
    source : nibabel image
        A result of `load_dicom`. Its patient and study attributes are copied.
    classes : sequence of int
        All label values, in ascending order.
    names : dict
        The names of label values, if they have any.
    description : str
        Stored as DerivationDescription.
    """
    frames, numbers = get_source_frames(source, "the image"), [c for c in classes if c]
    coordinates = get_slice_coordinates(source.header)
    planes = slice(None) if coordinates is None else find_nearest_planes(coordinates)
    pixels = np.atleast_3d(labels).T[planes].astype(np.min_scalar_type(numbers[-1]), order="C")
    # BINARY is what most viewers read, but its segments must be numbered consecutively from 1.
    is_binary = numbers[-1] == len(numbers) <= _MAX_BINARY_SEGMENTS
    algorithm = hd.AlgorithmIdentificationSequence(
        "voxgrove", codes.DCM.ArtificialIntelligence, version("voxgrove")
    )
    # SegmentLabel has at most 64 characters, and a backslash would separate values.
    segment_labels = [names.get(n, format_default_name(n))[:64].replace("\\", "/") for n in numbers]
    tissue = codes.SCT.Tissue
    segments = [
        hd.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
        for number, name in zip(numbers, segment_labels, strict=True)
    ]
    # Equal results get equal UIDs, so that an archive does not store a repeated run twice.
    entropy = [
        description,
        frames[0].header.SOPInstanceUID,
        hashlib.sha256(pixels.data).hexdigest(),
    ]
    segmentation = hd.seg.Segmentation(
        _create_source_datasets(frames),
        pixels,
        "BINARY" if is_binary else "LABELMAP",
        segments,
        series_instance_uid=uid.generate_uid(entropy_srcs=["series", *entropy]),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=uid.generate_uid(entropy_srcs=["instance", *entropy]),
        instance_number=1,
        manufacturer=MANUFACTURER,
        manufacturer_model_name="voxgrove",
        software_versions=version("voxgrove"),
        device_serial_number="0",
        series_description="voxgrove segmentation",
        content_label="SEGMENTATION",
        omit_empty_frames=False,  # the file then has the extent and the slice distances of the scan
    )
    segmentation.SpecificCharacterSet = "ISO_IR 192"  # UTF-8
    segmentation.DerivationDescription = description
    if _is_single_file(frames):  # highdicom numbered the frames by their index in `frames`
        items = {  # the frames of several segments may share an item
            id(item): item
            for group in segmentation.PerFrameFunctionalGroupsSequence
            for item in group.DerivationImageSequence[0].SourceImageSequence
        }
        for item in items.values():
            if number := item.get("ReferencedFrameNumber"):
                item.ReferencedFrameNumber = frames[number - 1].index + 1
    buffer = io.BytesIO()
    segmentation.save_as(buffer)
    return buffer.getvalue()


def read_description(path: Path) -> str:
    """Return the DerivationDescription of a file, or "" if it has none or cannot be read."""
    try:
        with path.open("rb") as file:  # the element is near the start; the rest may be truncated
            header = read_partial(file, stop_when=lambda tag, *_: tag > 0x00082111)
        return str(header.get("DerivationDescription", ""))
    except Exception:  # pydicom raises many exception types for a corrupt file
        return ""


def has_all_frames(path: Path) -> bool:
    """Return True if all frames of a file can be decoded."""
    try:
        header = read_header(path)
        return header is not None and count_frames(header) == sum(
            1 for _ in iter_stored_frames(header)
        )
    except Exception:
        return False


def _is_single_file(frames: list[Frame]) -> bool:
    return all(frame.header is frames[0].header for frame in frames)


def _create_source_datasets(frames: list[Frame]) -> list[Dataset]:
    """Return copies of the headers of `frames`, with the geometry where highdicom requires it.

    It requires identical orientations, and the shared functional groups of a multi-frame file.
    """
    first = frames[0]
    spacing, orientation = _to_decimals(first.spacing[::-1]), _to_decimals(first.directions.ravel())
    thickness = first.get_length("SliceThickness") or first.get_length("SpacingBetweenSlices") or 1
    datasets = []
    for frame in frames[:1] if _is_single_file(frames) else frames:
        header, dataset = frame.header, Dataset()
        # The groups up to 0040 have the patient, the study, and the description of the pixels.
        for tag in header.keys():  # noqa: SIM118  # iterating over the dataset would load its pixels
            if tag.group <= 0x40 and not tag.is_private and (frame is first or tag in _SLICE_TAGS):
                dataset.add(deepcopy(header[tag]))
        dataset.file_meta = header.file_meta
        dataset.PixelSpacing, dataset.SliceThickness = spacing, _to_decimals([thickness])[0]
        dataset.pop("SpacingBetweenSlices", None)  # highdicom computes it from the positions
        dataset.pop("FrameOfReferenceUID", None)
        if frame.position is not None:
            dataset.FrameOfReferenceUID = first.header.get(
                "FrameOfReferenceUID"
            ) or uid.generate_uid(entropy_srcs=[header.SeriesInstanceUID])
            dataset.ImageOrientationPatient = orientation
            dataset.ImagePositionPatient = _to_decimals(frame.position)
        datasets.append(dataset)
    if _is_single_file(frames):
        (dataset,), shared = datasets, Dataset()
        shared.PixelMeasuresSequence = hd.PixelMeasuresSequence(spacing, dataset.SliceThickness)
        shared.PlaneOrientationSequence = hd.PlaneOrientationSequence("PATIENT", orientation)
        dataset.SharedFunctionalGroupsSequence, dataset.NumberOfFrames = [shared], len(frames)
        dataset.PerFrameFunctionalGroupsSequence = [Dataset() for _ in frames]
        for group, frame in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True):
            if frame.position is not None:
                position = _to_decimals(frame.position)
                group.PlanePositionSequence = hd.PlanePositionSequence("PATIENT", position)
    return datasets


def _to_decimals(values: ArrayLike) -> list[DSfloat]:
    """Round numbers to the 16 characters of a DICOM decimal string."""
    return [DSfloat(value, auto_format=True) for value in np.asarray(values, float).tolist()]
