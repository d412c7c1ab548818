"""Merging of segments into one value per voxel, and the rules for voxels that they share."""

from collections.abc import Iterable
from math import prod

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.case import SegmentSelection


def find_nonzero_indices(values: NDArray) -> NDArray[np.intp]:
    """Return the flat indices, in Fortran order, of the nonzero voxels of `values`."""
    return np.flatnonzero(values.ravel("F") != 0)


def merge_segments(
    segments: Iterable[tuple[str, NDArray[np.intp]]],
    shape: tuple[int, ...],
    selection: SegmentSelection,
    allow_nested: bool,
) -> NDArray[np.unsignedinteger]:
    """Create a label map of `shape`. A shared voxel gets the value of the smaller segment.

    Parameters
    ----------
    segments : iterable of (str, ndarray)
        The name of each segment, and its result of `find_nonzero_indices`.
    shape : tuple of 3 ints
    selection : SegmentSelection
        Without its `allow_overlap`, segments of different values must not share voxels.
    allow_nested : bool
        Whether a segment may nevertheless be nested in larger ones.
    """
    names: dict[int, str] = {}
    voxels: dict[int, NDArray[np.intp]] = {}
    for name, indices in segments:
        if (value := selection.get_value(name)) and len(indices):
            voxels[value] = np.union1d(voxels[value], indices) if value in voxels else indices
            names.setdefault(value, name)
    merged = np.zeros(prod(shape), np.min_scalar_type(max(voxels, default=0)))
    for value in sorted(voxels, key=lambda value: (-len(voxels[value]), value)):
        previous = merged[voxels[value]]
        others, counts = np.unique(previous[previous != 0], return_counts=True)
        for other, n_shared in zip(others.tolist(), counts.tolist(), strict=True):
            is_nested = _is_nested(len(previous), len(voxels[other]), n_shared, counts.sum())
            if not (selection.allow_overlap or (allow_nested and is_nested)):
                raise ValueError(
                    f"the segments {names[other]!r} and {names[value]!r} overlap in {n_shared} "
                    "voxels, but a voxel has only one label. Choose the segments to read with "
                    f"voxgrove.select_segments(label_maps, {{{names[other]!r}: 1}}). Its "
                    "allow_overlap=True assigns shared voxels to the smaller segment"
                )
        merged[voxels[value]] = value
    return merged.reshape(shape, order="F")


def _is_nested(inner_size: int, outer_size: int, n_shared: int, n_covered: int) -> bool:
    """Return True if a segment is a part of another, unlike two raters' masks of one structure.

    It has `n_shared` voxels in that segment, and `n_covered` voxels in any larger one.
    """
    is_proper_subset = n_covered == inner_size and n_shared < outer_size
    return is_proper_subset or (2 * n_covered > inner_size and 2 * n_shared <= outer_size)
