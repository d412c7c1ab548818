"""Selection of the files and frames that form one image."""

from collections import Counter
from pathlib import Path

import numpy as np
from pydicom import FileDataset

from voxgrove._imaging.io.dicom.detection import iter_dicom_files
from voxgrove._imaging.io.dicom.files import read_header
from voxgrove._imaging.io.dicom.frames import Frame, as_list, list_frames

_MAX_LOCALIZERS = 3  # one per anatomical plane
_MAX_LOCALIZER_COSINE = np.cos(np.radians(30))  # between its normal and that of the slices
_PLANE_TOLERANCE = 1e-3  # of direction cosines, and of the pixel spacing in mm


def is_segmentation(header: FileDataset) -> bool:
    """Return True for a DICOM SEG."""
    return "SegmentationType" in header


def select_frames(path: Path, as_labels: bool) -> list[Frame]:
    """Return the parallel frames of the file, or of the only series in the directory, at `path`.

    Objects without pixels and localizers are skipped. A directory with a series and a segmentation
    yields the segmentation if `as_labels` is True, and otherwise the series.
    """
    files = sorted(iter_dicom_files(path)) if path.is_dir() else [path]
    headers = [header for header in map(read_header, files) if header is not None]
    if not headers and not path.is_dir():
        raise ValueError(
            "the DICOM file has no pixels; expected an image or a SEG. Convert contours (RTSTRUCT) "
            "to a label map"
        )
    headers = [h for h in headers if is_segmentation(h) == as_labels] or headers
    headers = [h for h in headers if not _is_auxiliary(h)] or headers
    if (n_series := len({header.get("SeriesInstanceUID") for header in headers})) != 1:
        raise ValueError(
            f"the directory directly contains {n_series} DICOM series; expected 1. Pass the "
            "directory of a single series, or a file for any other format"
        )
    frames = [frame for header in headers for frame in list_frames(header)]
    if len(headers) > 1 and (unplaced := [frame for frame in frames if frame.position is None]):
        raise ValueError(
            f"{unplaced[0].file_name} has no ImagePositionPatient, so it is not a slice of a "
            "volume. Pass each 2D image as a file"
        )
    return _select_parallel_frames(frames)


def _is_auxiliary(header: FileDataset) -> bool:
    """Return True for a declared localizer, or a screen capture such as a dose report."""
    is_capture = str(header.get("SOPClassUID")) == "1.2.840.10008.5.1.4.1.1.7"
    is_localizer = "LOCALIZER" in as_list(header.get("ImageType"))
    return is_localizer or (is_capture and not header.get("ImagePositionPatient"))


def _select_parallel_frames(frames: list[Frame]) -> list[Frame]:
    """Return the frames with the most common geometry, if all others are undeclared localizers."""
    planes = np.array([[*f.directions.flat, *f.spacing, *f.shape] for f in frames])
    [(most_common, _)] = Counter(map(tuple, planes.tolist())).most_common(1)
    is_slice = np.abs(planes - most_common).max(axis=1) <= _PLANE_TOLERANCE
    slices = [frames[index] for index in np.flatnonzero(is_slice)]
    others = [frames[index] for index in np.flatnonzero(~is_slice)]
    has_few_others = len(others) <= _MAX_LOCALIZERS and len(others) < len(slices) / 2
    for other in others:
        if not has_few_others or abs(other.normal @ slices[0].normal) > _MAX_LOCALIZER_COSINE:
            raise ValueError(
                f"{len(others)} of {len(frames)} frames differ in size or orientation: "
                f"{_format_plane(other)}, but {_format_plane(slices[0])}. Pass a directory with "
                "one stack of parallel slices"
            )
    return slices


def _format_plane(frame: Frame) -> str:
    return (
        f"{frame.file_name} has {frame.shape} pixels of {frame.spacing[::-1].tolist()} mm with "
        f"orientation {frame.directions.ravel().round(3).tolist()}"
    )
