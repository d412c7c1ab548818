"""Imputation of non-finite voxels, so that a missing slice does not split the foreground mask."""

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.preprocessing.foreground_mask import has_missing_background

_MAX_DISTANCE = 3  # in voxels, from a finite value; more distant voxels stay missing


def impute_missing_values(voxels: NDArray) -> tuple[NDArray, int]:
    """Replace non-finite `voxels` (x, y, z, n_channels) by the mean of their finite neighbors.

    If NaN is a channel's background, only whole slices between finite values are imputed. Return
    the voxels, which are copied only if they change, and the number of imputed values.
    """
    result, n_imputed = voxels, 0
    for index, channel in enumerate(np.moveaxis(voxels, 3, 0)):
        if channel.dtype.kind != "f" or (is_finite := np.isfinite(channel)).all():
            continue
        is_missing = ~is_finite
        if has_missing_background(channel):
            is_missing = _find_interior_missing_slices(is_finite)
        if is_missing.any():
            result = voxels.copy(order="K") if result is voxels else result
            n_imputed += _fill_from_neighbors(result[..., index], np.argwhere(is_missing))
    return result, n_imputed


def _find_interior_missing_slices(is_finite: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the non-finite slices whose two adjacent slices have finite values."""
    mask = np.zeros_like(is_finite)
    for axis in range(3):
        slices = np.moveaxis(is_finite, axis, 0)
        has_values = np.asarray(slices.any(axis=(1, 2)))
        for index in np.flatnonzero(has_values[:-2] & ~has_values[1:-1] & has_values[2:]):
            np.moveaxis(mask, axis, 0)[index + 1] = slices[index] & slices[index + 2]
    return mask


def _fill_from_neighbors(channel: NDArray, indices: NDArray[np.intp]) -> int:
    """Fill `channel` at `indices` (n, 3) in place, layer by layer. Return the number filled."""
    n_missing, max_index = len(indices), np.array(channel.shape) - 1
    steps = np.vstack((np.eye(3, dtype=np.intp), -np.eye(3, dtype=np.intp)))
    for _ in range(_MAX_DISTANCE):
        values = np.array([channel[tuple((indices + step).clip(0, max_index).T)] for step in steps])
        is_finite = np.isfinite(values)
        is_filled = is_finite.any(axis=0)
        values = np.where(is_finite, values, np.nan)[:, is_filled]
        # Relative to the minimum, so that a constant background is reproduced exactly.
        minima = np.fmin.reduce(values, axis=0)
        channel[tuple(indices[is_filled].T)] = minima + np.nanmean(values - minima, axis=0)
        indices = indices[~is_filled]
    return n_missing - len(indices)
