"""The frames of a DICOM file, each with its position in the patient coordinate system (LPS, mm).

Section numbers refer to part 3 of the DICOM standard.
"""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileDataset
from pydicom.multival import MultiValue

from voxgrove._imaging.io.dicom.files import count_frames, has_excess_pixels

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "The DICOM readers are highly experimental")
    from nibabel.nicom import dicomwrappers

_AXIAL = 1, 0, 0, 0, 1, 0
_DETECTOR_SPACINGS = "ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing"
_TIME_ATTRIBUTES = "FrameTime", "FrameTimeVector", "CineRate"
_CENTIMETERS, _REGION_2D = 3, 1  # codes of an ultrasound region (C.8.5.5.1)


@dataclass(frozen=True, eq=False)
class Frame:
    """One 2D image of a file.

    Attributes
    ----------
    header : pydicom.FileDataset
    index : int
        The index of the frame in its file.
    groups : tuple of pydicom.Dataset
        The per-frame and the shared functional groups (C.7.6.16), if the file has them.
    shape : tuple of 2 ints
        The number of rows and columns.
    directions : ndarray of shape (2, 3)
        The unit vectors of increasing column index and of increasing row index.
    spacing : ndarray of shape (2,)
        The pixel size along `directions`, in mm. DICOM stores these in the opposite order.
    position : ndarray of shape (3,) or None
        The center of the first pixel.
    tile : tuple of slices
        The region of the stored frame, if that is a mosaic; otherwise empty.
    """

    header: FileDataset
    index: int
    groups: tuple[Dataset, ...]
    shape: tuple[int, int]
    directions: NDArray[np.float64]
    spacing: NDArray[np.float64]
    position: NDArray[np.float64] | None
    tile: tuple[slice, ...] = ()

    @property
    def file_name(self) -> str:
        """The name of the file, for messages."""
        return Path(str(self.header.filename)).name

    @property
    def normal(self) -> NDArray[np.float64]:
        """The unit vector (3,) that completes `directions` to a right-handed system."""
        normal = np.cross(*self.directions)
        return normal / np.linalg.norm(normal)

    @property
    def image_type(self) -> list[str]:
        """The values of ImageType."""
        return as_list(self.header.get("ImageType"))

    def get_value(self, keyword: str, macro: str | None = None) -> Any:
        """Return an attribute from the functional group `macro` or the top level, or None."""
        return _get_value(self.header, self.groups, keyword, macro)

    def get_length(self, keyword: str) -> float:
        """Return SliceThickness or SpacingBetweenSlices in mm, or 0 if it is absent."""
        return abs(float(self.get_value(keyword, "PixelMeasuresSequence") or 0))


def as_list(value: Any) -> list[Any]:
    """Return the values of an attribute, which pydicom does not wrap if there is only one."""
    if isinstance(value, MultiValue | list):
        return list(value)
    return [] if value is None or value == "" else [value]


def list_frames(header: FileDataset) -> list[Frame]:
    """Return the frames of a file, without reading their pixels."""
    if "TotalPixelMatrixRows" in header:
        raise ValueError("tiled whole-slide images are not supported")
    n_frames = count_frames(header)
    shared = tuple(header.get("SharedFunctionalGroupsSequence") or ())
    if per_frame := header.get("PerFrameFunctionalGroupsSequence"):
        if len(per_frame) > n_frames and not has_excess_pixels(header):
            per_frame = per_frame[:n_frames]  # a tool has removed frames, but not their groups
        if len(per_frame) != n_frames:
            raise ValueError(
                f"NumberOfFrames is {n_frames}, but there are {len(per_frame)} functional groups"
            )
        frames = [_create_frame(header, i, (group, *shared)) for i, group in enumerate(per_frame)]
        if n_frames == 1 or all(frame.position is not None for frame in frames):
            return frames
        if "SegmentationType" in header:  # as for a radiograph: one frame per segment
            if len({_get_source_key(frame) for frame in frames}) > 1:
                raise ValueError("the SEG refers to several images, but has no positions")
            return [replace(frame, position=None) for frame in frames]
    else:
        first = _create_frame(header, 0, shared)
        if "MOSAIC" in first.image_type:
            return _split_mosaic(first)
        if n_frames == 1:
            return [first]
        frames = [replace(first, index=index) for index in range(n_frames)]
    origin = np.zeros(3) if frames[0].position is None else frames[0].position
    positions = origin + np.outer(_get_frame_offsets(frames[0], n_frames), frames[0].normal)
    return [replace(f, position=position) for f, position in zip(frames, positions, strict=True)]


def _get_value(
    header: Dataset, groups: tuple[Dataset, ...], keyword: str, macro: str | None
) -> Any:
    items = [item for group in groups for item in group.get(macro) or ()] if macro else groups
    for dataset in *items, header:
        if (value := dataset.get(keyword)) is not None and value != "":
            return value
    return None


def _get_source_key(frame: Frame) -> tuple[str, ...]:
    """Identify the images, and their frames, from which `frame` is derived."""
    items = frame.get_value("SourceImageSequence", "DerivationImageSequence") or ()
    keywords = "ReferencedSOPInstanceUID", "ReferencedFrameNumber"
    return tuple(str(item.get(keyword)) for item in items for keyword in keywords)


def _create_frame(header: FileDataset, index: int, groups: tuple[Dataset, ...]) -> Frame:
    def get_vector(keyword: str, macro: str, length: int) -> NDArray[np.float64] | None:
        # Nuclear medicine images store the plane in the detector's item (C.8.4.11).
        value = _get_value(header, groups, keyword, macro) or _get_value(
            header, (header,), keyword, "DetectorInformationSequence"
        )
        if value is None:
            return None
        vector = np.array(as_list(value), dtype=np.float64)
        if len(vector) != length or not np.isfinite(vector).all():
            raise ValueError(f"{keyword} is {value}; expected {length} finite numbers")
        return vector

    cosines = get_vector("ImageOrientationPatient", "PlaneOrientationSequence", 6)
    directions = np.reshape(_AXIAL if cosines is None else cosines, (2, 3)).astype(np.float64)
    if not np.abs(directions @ directions.T - np.eye(2)).max() < 0.05:
        raise ValueError(f"ImageOrientationPatient is {cosines}; expected orthogonal unit vectors")
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    position = get_vector("ImagePositionPatient", "PlanePositionSequence", 3)
    shape, spacing = (header.Rows, header.Columns), _get_pixel_spacing(header, groups)
    return Frame(header, index, groups, shape, directions, spacing, position)


def _get_pixel_spacing(header: Dataset, groups: tuple[Dataset, ...]) -> NDArray[np.float64]:
    """Return the distances between columns and between rows in mm; 1 if the header has none."""
    # PixelSpacing is calibrated to the patient, so it takes precedence over the detector's (10.7).
    candidates = [("PixelSpacing", "PixelMeasuresSequence")]
    candidates += [(key, "FramePixelDataPropertiesSequence") for key in _DETECTOR_SPACINGS]
    for keyword, macro in candidates:
        if any(values := as_list(_get_value(header, groups, keyword, macro))):
            spacing = np.array(values[::-1], dtype=np.float64)
            if len(spacing) > 2 or not (spacing > 0).all():
                raise ValueError(f"{keyword} is {values}; expected 2 positive numbers")
            return spacing * np.ones(2)
    deltas = [
        (abs(region.PhysicalDeltaX) * 10, abs(region.PhysicalDeltaY) * 10)
        for region in header.get("SequenceOfUltrasoundRegions") or ()
        if region.get("RegionSpatialFormat", _REGION_2D) == _REGION_2D
        and region.get("PhysicalUnitsXDirection") == _CENTIMETERS
        and region.get("PhysicalUnitsYDirection") == _CENTIMETERS
    ]
    if deltas:
        if not np.allclose(deltas, deltas[0], rtol=1e-3):
            raise ValueError(f"the ultrasound regions have different pixel sizes: {deltas} mm")
        return np.array(deltas[0])
    ratio = as_list(header.get("PixelAspectRatio"))
    return np.array([1.0, ratio[0] / ratio[1] if len(ratio) == 2 and all(ratio) else 1.0])


def _get_frame_offsets(first: Frame, n_frames: int) -> NDArray[np.float64]:
    """Return the distances (n_frames,) along the normal, for frames without their own positions."""
    header = first.header
    # The offsets of a dose grid start at 0, or at the z coordinate of the first frame (C.8.8.3.2).
    for keyword in "GridFrameOffsetVector", "SliceLocationVector":
        if len(offsets := as_list(header.get(keyword))) == n_frames:
            return np.array(offsets, dtype=np.float64) - float(offsets[0])
    slice_numbers = as_list(header.get("SliceVector"))
    is_planar_nm = header.get("Modality") == "NM" and "RECON" not in "".join(first.image_type)
    if len(slice_numbers) != n_frames:
        if is_planar_nm or any(header.get(keyword) for keyword in _TIME_ATTRIBUTES):
            return np.zeros(n_frames)
        slice_numbers = list(range(1, n_frames + 1))
    # A negative SpacingBetweenSlices stacks the slices against the normal (C.8.4.15).
    step = first.get_value("SpacingBetweenSlices", "PixelMeasuresSequence")
    if not (step := step or first.get_length("SliceThickness")):
        raise ValueError(
            f"the {n_frames} frames of {first.file_name} have no positions, SpacingBetweenSlices "
            "or FrameTime, so they may be slices or time points. Pass a voxgrove.Volume"
        )
    return (np.array(slice_numbers) - 1) * float(step)


def _split_mosaic(frame: Frame) -> list[Frame]:
    """Return the slices that a Siemens mosaic stores as tiles, in row-major order."""
    mosaic: Any = dicomwrappers.wrapper_from_data(frame.header)
    if not mosaic.is_mosaic or frame.position is None:
        raise ValueError(
            f"{frame.file_name} is a mosaic without a position or the Siemens CSA header, which "
            "has the number of slices. Anonymization may have removed it"
        )
    n_rows, n_columns, n_slices = mosaic.image_shape
    if np.any(np.remainder(frame.shape, mosaic.mosaic_size)):
        raise ValueError(f"{frame.shape} pixels do not divide into a mosaic of {n_slices} slices")
    spacing = frame.get_length("SpacingBetweenSlices") or frame.get_length("SliceThickness")
    origin, step, frames = mosaic.image_position, mosaic.slice_normal * spacing, []
    for index in range(n_slices):
        row, column = divmod(index, mosaic.mosaic_size)
        tile = np.s_[
            row * n_rows : (row + 1) * n_rows, column * n_columns : (column + 1) * n_columns
        ]
        position = origin + index * step
        frames.append(replace(frame, shape=(n_rows, n_columns), position=position, tile=tile))
    return frames
