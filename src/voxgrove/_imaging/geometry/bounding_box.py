"""Axis-aligned boxes of voxels, represented as one slice per axis."""

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


def compute_bounding_box(mask: NDArray[np.bool_]) -> Box | None:
    """Return the bounding box of the True voxels of a 3D `mask`, or None if there are none."""
    outer, middle, inner = np.argsort(-np.abs(mask.strides), kind="stable").tolist()
    stored = mask.transpose(outer, middle, inner)
    plane = np.logical_or.reduce(stored)
    if not plane.any():
        return None
    profiles = {outer: stored.any(axis=(1, 2)), middle: plane.any(axis=1), inner: plane.any(axis=0)}
    indices_by_axis = [np.flatnonzero(profiles[axis]).tolist() for axis in range(3)]
    return tuple(slice(indices[0], indices[-1] + 1) for indices in indices_by_axis)
