"""The voxel grid of a stack of slices: its affine, a gantry tilt, and unequal slice distances.

The third axis of the grid follows the slice positions, so a tilted gantry gives a sheared affine.
Unequally spaced slices get a regular grid from the first to the last slice, whose spacing does not
exceed the smallest distance.
"""

from math import ceil

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import LPS_TO_RAS
from voxgrove._imaging.io.dicom.frames import Frame

SLICE_TOLERANCE = 0.1  # relative to the slice spacing; headers round the positions
_MAX_GAP_RATIO = 20  # of the largest to the smallest slice distance


def create_affine(first: Frame, step: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
    """Return the affine (4, 4) from (column, row, slice) to RAS+.

    `step` is the LPS displacement (3,) per slice in mm; by default, one slice along the normal.
    """
    if step is None:
        spacing = first.get_length("SpacingBetweenSlices") or first.get_length("SliceThickness")
        step = first.normal * (spacing or 1)
    matrix = np.column_stack((first.directions.T * first.spacing, step))
    return LPS_TO_RAS @ from_matvec(matrix, first.position)


def measure_offsets(slices: list[list[Frame]]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Check that two or more sorted slices are on a line.

    Returns
    -------
    offsets : ndarray of shape (n_slices,)
        The distance of each slice from the first along that line, in mm.
    direction : ndarray of shape (3,)
        The unit vector of the line.
    """
    first, counts = slices[0][0], list(map(len, slices))
    positions = np.array([frame.position for frames in slices for frame in frames])
    positions -= positions[0].copy()
    first_indices = np.cumsum(counts) - counts
    direction = positions[first_indices[-1]] / np.linalg.norm(positions[first_indices[-1]])
    offsets = positions @ first.normal / (direction @ first.normal)
    error = np.linalg.norm(positions - np.outer(offsets, direction), axis=1).max()
    if error > max(first.spacing.min() / 2, SLICE_TOLERANCE * offsets[-1] / len(slices)):
        raise ValueError(
            f"the slice positions deviate from a line by up to {error:.3g} mm; expected one stack"
        )
    return offsets[first_indices], direction


def fit_grid(
    slices: list[list[Frame]], check_gaps: bool = True
) -> tuple[NDArray[np.float64], NDArray[np.float64] | None]:
    """Return the grid of sorted slices. With `check_gaps`, raise ValueError if any are missing.

    Returns
    -------
    affine : ndarray of shape (4, 4)
    coordinates : ndarray of shape (n_slices,) or None
        The coordinate of each slice along the third axis, if the slices are unequally spaced.
    """
    first, n_steps = slices[0][0], len(slices) - 1
    if not n_steps:
        return create_affine(first), None
    offsets, direction = measure_offsets(slices)
    fractions, gaps, coordinates = offsets / offsets[-1], np.diff(offsets), None
    if np.abs(fractions * n_steps - np.arange(len(slices))).max() >= SLICE_TOLERANCE:
        if check_gaps:
            _check_gaps([frames[0] for frames in slices], gaps)
        n_steps = ceil(offsets[-1] / gaps.min() - 0.01)
        coordinates = fractions * n_steps
    return create_affine(first, direction * offsets[-1] / n_steps), coordinates


def _check_gaps(frames: list[Frame], gaps: NDArray[np.float64]) -> None:
    """Raise ValueError if the unequal `gaps` (n_slices - 1,) in mm result from missing slices."""
    previous, following = np.r_[np.nan, gaps[:-1]], np.r_[gaps[1:], np.nan]
    # A change of protocol changes the distance for several slices; a missing slice, only once.
    ratios = gaps / np.maximum(previous, following)
    is_multiple = (ratios > 1.5) & (np.abs(ratios - np.rint(ratios)) < SLICE_TOLERANCE)
    is_missing = (is_multiple & np.isclose(previous, following, SLICE_TOLERANCE)) | (ratios > 3)

    number_steps = np.diff([_get_slice_number(frame) for frame in frames])
    if (number_steps > 0).all() or (number_steps < 0).all():
        is_unexplained = np.abs(number_steps) > np.abs(number_steps).min()
    else:
        thicknesses = np.array([frame.get_length("SliceThickness") for frame in frames])
        is_unexplained = gaps > 1.25 * np.maximum(thicknesses[:-1], thicknesses[1:])
    is_missing |= is_unexplained & (gaps > 1.5 * np.fmin(previous, following))

    summary = f"the slice spacing ranges from {gaps.min():.3g} to {gaps.max():.3g} mm"
    if is_missing.any():
        index = int(is_missing.argmax())
        raise ValueError(
            f"{summary}. Slices are missing between {frames[index].file_name} and "
            f"{frames[index + 1].file_name}"
        )
    if gaps.max() > _MAX_GAP_RATIO * gaps.min():
        raise ValueError(f"{summary}. The series may contain several volumes or stacks")


def _get_slice_number(frame: Frame) -> int:
    number = frame.get_value("InStackPositionNumber", "FrameContentSequence")
    return int(number or (frame.get_value("InstanceNumber") or 0) + frame.index)
