"""A DICOM SEG as a label map whose values are the segment numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.geometry.stored_slices import find_nearest_planes, find_nearest_slices
from voxgrove._imaging.io.dicom.channels import group_by_position
from voxgrove._imaging.io.dicom.files import iter_stored_frames
from voxgrove._imaging.io.dicom.frames import Frame
from voxgrove._imaging.io.dicom.slice_geometry import (
    SLICE_TOLERANCE,
    create_affine,
    fit_grid,
    measure_offsets,
)
from voxgrove._imaging.io.source_grid import StackImage

MANUFACTURER = "voxgrove"


@dataclass(frozen=True, eq=False, repr=False)
class _SegmentationProxy:
    """A lazily loaded array (columns, rows, slices), like nibabel's `ArrayProxy`.

    Attributes
    ----------
    slices : list of list of Frame
        The frames at each stored position.
    coordinates : ndarray of shape (n_positions,)
        The coordinate of each position along the third axis.
    extents : ndarray of shape (n_positions - 1,) or None
        If the positions are unequally spaced, the part of each gap that the two frames cover.
    names : dict
        The name of each segment, by its number.
    selected_number : int or None
        If given, the binary and fractional frames of other segments are skipped.
    """

    slices: list[list[Frame]]
    coordinates: NDArray[np.float64]
    extents: NDArray[np.float64] | None
    names: dict[int, str]
    selected_number: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.slices[0][0].shape[::-1], round(self.coordinates[-1]) + 1

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(max(self.names, default=0))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        labels = np.zeros(self.shape[::-1], self.dtype)
        indices = find_nearest_planes(self.coordinates)
        targets = {
            frame.index: (frame, labels[index])
            for frames, index in zip(self.slices, indices, strict=True)
            for frame in frames
        }
        for index, stored in enumerate(iter_stored_frames(self.slices[0][0].header)):
            if index in targets:
                self._merge_frame(stored, *targets[index])
        if self.extents is not None:  # the other planes repeat the nearest frame that covers them
            planes = np.arange(len(labels))
            nearest = find_nearest_slices(self.coordinates)
            extents = self.extents[np.searchsorted(self.coordinates[1:-1], planes)]
            is_covered = np.abs(planes - self.coordinates[nearest]) <= extents / 2 + 1e-6
            labels = labels[np.where(is_covered, indices[nearest], planes)]
        return np.asarray(labels.T, dtype)

    def read_segment(self, number: int) -> NDArray[np.bool_]:
        """Return the mask (columns, rows, slices) of one segment, which may overlap others."""
        return np.asarray(replace(self, selected_number=number)) == number

    def _merge_frame(self, stored: NDArray, frame: Frame, plane: NDArray) -> None:
        """Write the segments of a frame into the labels (rows, columns) of its `plane`."""
        header = frame.header
        if header.SegmentationType == "LABELMAP":
            is_inside = (stored != 0) & (stored != header.get("PixelPaddingValue"))
            values = stored[is_inside]
        else:
            if self.selected_number not in (None, _get_segment_number(frame, self.names)):
                return
            is_fractional = header.SegmentationType == "FRACTIONAL"
            maximum = (header.get("MaximumFractionalValue") or 255) if is_fractional else 1
            is_inside = stored > maximum // 2
            values = np.full(np.count_nonzero(is_inside), _get_segment_number(frame, self.names))
        if unknown := set(np.unique(values).tolist()) - set(self.names):
            raise ValueError(f"segment {min(unknown)} is not described in SegmentSequence")
        existing = plane[is_inside]
        if (is_conflict := (existing != 0) & (existing != values)).any():
            first, second = (int(array[is_conflict.argmax()]) for array in (existing, values))
            raise ValueError(
                f"segments {first} ({self.names[first]!r}) and {second} ({self.names[second]!r}) "
                "overlap, but a label map has one value per voxel. Export disjoint segments"
            )
        plane[is_inside] = values


def load_segmentation(frames: list[Frame]) -> SpatialImage:
    """Return the label map on a grid from the first to the last frame. Omitted frames are 0."""
    header = frames[0].header
    if (n_files := len({id(frame.header) for frame in frames})) > 1:
        raise ValueError(f"the directory contains {n_files} DICOM SEG files. Pass one of them")
    if header.SegmentationType not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        raise ValueError(f"SegmentationType {header.SegmentationType!r} is not supported")
    names = {
        number: str(item.get("SegmentLabel") or format_default_name(number))
        for item in header.get("SegmentSequence") or ()
        if (number := item.SegmentNumber) not in (0, header.get("PixelPaddingValue"))
    }
    slices = group_by_position(frames)
    # voxgrove omits no frames, and writes placeholders if the labels of a model have no names.
    is_own_file = header.get("Manufacturer") == MANUFACTURER
    is_unnamed = is_own_file and all(name == format_default_name(n) for n, name in names.items())
    if not is_own_file and (lattice := _fit_lattice(slices)):
        (affine, coordinates), slice_coordinates = lattice, None
    else:
        affine, slice_coordinates = fit_grid(slices, check_gaps=False)
        coordinates = (
            np.arange(len(slices), dtype=np.float64)
            if slice_coordinates is None
            else slice_coordinates
        )
    gaps = np.diff(coordinates)
    extents = (
        None if slice_coordinates is None else gaps if is_own_file else _estimate_extents(gaps)
    )
    proxy: Any = _SegmentationProxy(slices, coordinates, extents, names)
    image = StackImage(proxy, affine, extra={"segment_names": {} if is_unnamed else names})
    image.header.frame_coordinates = np.zeros(0) if frames[0].position is None else coordinates
    image.header.slice_coordinates = slice_coordinates if is_own_file else None
    return image


def format_default_name(number: int) -> str:
    """Return the name of a segment that has none."""
    return f"Segment {number}"


def _get_segment_number(frame: Frame, names: dict[int, str]) -> int:
    number = frame.get_value("ReferencedSegmentNumber", "SegmentIdentificationSequence")
    if number is None and len(names) != 1:
        raise ValueError(f"frame {frame.index + 1} has no ReferencedSegmentNumber")
    return next(iter(names)) if number is None else int(number)


def _fit_lattice(
    slices: list[list[Frame]],
) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
    """Return the affine (4, 4) and the index (n_slices,) of each slice, or None if irregular.

    Frames may be omitted, so the distance between two of them may be a multiple of the spacing.
    """
    first = slices[0][0]
    if len(slices) == 1:
        return None
    offsets, direction = measure_offsets(slices)
    gaps, cosine = np.diff(offsets), direction @ first.normal
    # With a tilted gantry, scanners state these lengths along either the normal or the table.
    spacing, thickness = map(first.get_length, ("SpacingBetweenSlices", "SliceThickness"))
    candidates: list[Any] = [spacing, spacing / cosine, thickness, thickness / cosine]
    is_regular = len(gaps) > 1 and np.ptp(gaps) < SLICE_TOLERANCE * gaps.min()
    candidates.insert(2 if is_regular else 4, gaps.min())  # slices may be thinner than their gaps
    for candidate in filter(None, candidates):
        counts = np.rint(gaps / candidate)
        if counts.min() >= 1 and np.allclose(gaps / counts, candidate, rtol=0.02):
            coordinates, step = np.r_[0, counts.cumsum()], offsets[-1] / counts.sum()
            if np.abs(offsets / step - coordinates).max() < SLICE_TOLERANCE:
                return create_affine(first, direction * step), coordinates
    return None


def _estimate_extents(gaps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the part of each gap between unequally spaced frames that these frames cover."""
    # Omitted frames at least double a gap, relative to the gaps on both sides of it.
    neighbors = np.fmax(np.r_[np.nan, gaps[:-1]], np.r_[gaps[1:], np.nan])
    return np.where(gaps > 1.9 * neighbors, neighbors, gaps)
