"""Placement of a mask on a scan slice by slice, if the two do not share a lattice.

The mask must have the scan's pixel size and slice orientation. This covers:

- A DICOM SEG, whose frames are at the positions of some of the scan's stored slices.
- For a tilted or unequally spaced scan, a mask with one slice per stored slice. Most programs load
  such a scan with a regular grid, so only the position of one end slice is correct.
- For such a scan, a mask on a corrected grid, such as dcm2niix's ``_Tilt`` and ``_Eq`` outputs.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.geometry.placement import Placement
from voxgrove._imaging.geometry.shear import Shear
from voxgrove._imaging.geometry.stored_slices import find_nearest_planes, find_nearest_slices

_TOLERANCE = 0.1  # voxels


class _Alignment(NamedTuple):
    """The axes of a mask and of a scan, each with its slice axis last, in corresponding order.

    `flips` (2,) is -1 for an in-plane axis that is reversed in the mask. After these flips, the
    first pixel of the mask's slice k has the scan coordinates ``origin + k * step``.
    """

    mask_axes: tuple[int, ...]
    scan_axes: tuple[int, ...]
    flips: NDArray[np.intp]
    origin: NDArray[np.float64]
    step: NDArray[np.float64]


@dataclass(frozen=True, eq=False, kw_only=True)
class SlicePlacement(Placement):
    """A placement that first copies slices of the mask to the scan's grid, its `source_grid`.

    Attributes
    ----------
    sources : int ndarray of shape (n_scan_slices,)
        The slice of the mask for each slice of the scan, or -1 for none.
    shifts : int ndarray of shape (n_mask_slices, 2)
        The in-plane index in the scan of the first pixel of each slice of the mask.
    """

    alignment: _Alignment
    sources: NDArray[np.intp]
    shifts: NDArray[np.intp]

    def orient(self, stored: NDArray) -> NDArray:
        """Return a copy of the mask (x, y, z) on the target grid."""
        mask = stored.transpose(self.alignment.mask_axes)
        mask = mask[:: self.alignment.flips[0], :: self.alignment.flips[1]]
        placed = np.zeros(self.source_grid.stored_shape, stored.dtype, order="F")
        planes = placed.transpose(self.alignment.scan_axes)
        for index in np.flatnonzero(self.sources >= 0):
            plane, shift = mask[..., self.sources[index]], self.shifts[self.sources[index]]
            low, high = (np.clip(c, 0, planes.shape[:2]) for c in (shift, shift + plane.shape))
            inside = plane[tuple(map(slice, low - shift, high - shift))]
            if inside.size < plane.size and np.count_nonzero(inside) < np.count_nonzero(plane):
                raise ValueError(self.outside_message)
            planes[low[0] : high[0], low[1] : high[1], index] = inside
        return super().orient(placed)


def place_slices(
    shape: tuple[int, ...],
    affine: NDArray[np.float64] | None,
    frame_coordinates: NDArray[np.float64] | None,
    scan: CanonicalGrid,
    slice_coordinates: NDArray[np.float64] | None,
) -> SlicePlacement | None:
    """Locate a mask by its slices. Return None if that is unnecessary or impossible.

    Parameters
    ----------
    shape, affine
        The stored grid of the mask. A plain array has no affine.
    frame_coordinates : ndarray of shape (n_positions,) or None
        If the mask is a DICOM SEG, the coordinates of its frames along its third axis, if any.
    scan : CanonicalGrid
    slice_coordinates : ndarray of shape (n_stored_slices,) or None
        If the scan was resampled, the coordinates of its stored slices along its third stored axis.
    """
    is_resampled = slice_coordinates is not None
    is_sheared = not Shear.from_affine(scan.shape, scan.affine).is_negligible
    if not (is_resampled or is_sheared or frame_coordinates is not None):
        return None
    shape = (*shape, 1)[:3]
    if frame_coordinates is not None and not len(frame_coordinates):  # pixels correspond by index
        affine = frame_coordinates = None
    is_on_lattice = affine is not None and Placement.from_affine(shape, affine, scan) is not None
    matrix = np.eye(4) if affine is None else np.linalg.inv(scan.stored_affine) @ affine
    if (is_on_lattice and not is_resampled) or (alignment := _align_axes(shape, matrix)) is None:
        return None
    if is_resampled and alignment.scan_axes[2] != 2:
        return None
    scan_shape = np.take(scan.stored_shape, alignment.scan_axes)
    mask_shape = np.take(shape, alignment.mask_axes)
    planes = np.arange(scan_shape[2])
    stored = planes if slice_coordinates is None else slice_coordinates
    nearest_stored = find_nearest_slices(stored)
    origins = alignment.origin + np.outer(range(mask_shape[2]), alignment.step)
    shifts = np.rint(origins[:, :2]).astype(np.intp)
    # Whether an end slice of the mask is in the plane of the same end slice of the scan.
    is_ascending = alignment.step[2] > 0
    ends = origins[[0, -1] if is_ascending else [-1, 0]] - [[0, 0, 0], [0, 0, planes[-1]]]
    is_at_end = np.abs(ends) < _TOLERANCE

    if frame_coordinates is not None:
        frames = alignment.origin + np.outer(frame_coordinates, alignment.step)
        targets = np.abs(frames[:, 2:] - stored).argmin(axis=1)
        expected = np.column_stack((np.rint(frames[:, :2]), stored[targets]))
        if alignment.mask_axes[2] != 2 or np.abs(frames - expected).max() >= _TOLERANCE:
            return None
        frame_planes = find_nearest_planes(frame_coordinates)
        sources = np.full(len(stored), -1)
        sources[targets], shifts[frame_planes] = frame_planes, expected[:, :2]
        sources = sources[nearest_stored]
    elif np.array_equal(mask_shape, [*scan_shape[:2], len(stored)]) and is_at_end.all(axis=1).any():
        sources = nearest_stored if is_ascending else len(stored) - 1 - nearest_stored
        shifts[:] = 0
    elif affine is not None and not is_on_lattice and is_at_end[:, 2].any():
        is_corrected = is_sheared and Shear.from_affine(shape, affine).is_negligible
        has_same_extent = np.abs(ends[:, 2]).max() < 2 * max(abs(alignment.step[2]), 1)
        has_same_pixels = np.abs(origins[:, :2] - shifts).max() < _TOLERANCE
        if not (has_same_extent and (is_corrected or has_same_pixels)):
            return None
        sources = np.rint((planes - alignment.origin[2]) / alignment.step[2]).astype(np.intp)
        sources[(sources < 0) | (sources >= mask_shape[2])] = -1
    else:
        return None
    start = np.zeros(3, np.intp)
    return SlicePlacement(
        scan, start, scan.shape, alignment=alignment, sources=sources, shifts=shifts
    )


def _align_axes(shape: tuple[int, ...], matrix: NDArray[np.float64]) -> _Alignment | None:
    """Find two axes of a mask that `matrix` (4, 4) maps to unit steps along two axes of a scan."""
    for mask_axes in (0, 1, 2), (0, 2, 1), (1, 2, 0):
        lengths = np.take(shape, mask_axes[:2]) - 1
        for scan_axes in sorted(permutations(range(3)), key=lambda axes: -axes[2]):
            steps = matrix[np.ix_(scan_axes, mask_axes)]
            flips = np.where(np.diag(steps)[:2] < 0, -1, 1)
            errors = np.abs(steps[:, :2] - np.eye(3, 2) * flips) * np.maximum(lengths, 1)
            if errors.max() < _TOLERANCE:
                origin = matrix[scan_axes, 3] + steps[:, :2] @ (lengths * (flips < 0))
                return _Alignment(mask_axes, scan_axes, flips, origin, steps[:, 2])
    return None
