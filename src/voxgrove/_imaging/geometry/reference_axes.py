"""The mean orientation of thick-slice stacks, to which a model reorients its cases.

Oblique stacks of one protocol, such as cardiac short-axis views, can be about equally close to two
anatomical planes. Relative to RAS+, their slice axis would then differ from case to case.
"""

from collections.abc import Sequence

import numpy as np

from voxgrove._imaging.geometry.canonical_grid import (
    MIN_NORMAL_COSINE,
    CanonicalGrid,
    ReferenceAxes,
    find_slice_axis,
)


def estimate_reference_axes(grids: Sequence[CanonicalGrid]) -> ReferenceAxes | None:
    """Average the orientations of the largest group of stacks with similar slice normals.

    Return None unless most of the 3D `grids` have thick slices.
    """
    stacks = [(grid, axis) for grid in grids if (axis := find_slice_axis(grid.spacing)) is not None]
    if 2 * len(stacks) <= len(grids):
        return None
    stacks.sort(key=lambda stack: stack[0].directions.tolist())  # ties must not depend on the order
    normals = np.array([grid.directions[:, axis] for grid, axis in stacks])
    cosines = np.abs(normals @ normals.T)
    medoid_index = int(cosines.sum(axis=1).argmax())
    medoid, slice_axis = stacks[medoid_index]
    initial = ReferenceAxes(tuple(medoid.directions.ravel().tolist()), slice_axis)
    total = sum(
        CanonicalGrid.from_affine(grid.shape, grid.affine, initial).directions
        for (grid, _), cosine in zip(stacks, cosines[medoid_index], strict=True)
        if cosine > MIN_NORMAL_COSINE
    )
    left, _, right = np.linalg.svd(total)  # left @ right is the nearest orthogonal matrix
    return ReferenceAxes(tuple((left @ right).round(4).ravel().tolist()), slice_axis)
