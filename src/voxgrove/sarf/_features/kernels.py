"""Kernels for the features that read individual voxels."""

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.jit import kernel
from voxgrove.sarf._features.symmetry import Plane
from voxgrove.sarf._supervoxels.hierarchy import VoxelRanges


@kernel
def compute_medians(maps: NDArray[np.float32], ranges: VoxelRanges) -> NDArray[np.float32]:
    """Return the median of `maps` (x, y, z, n_maps) over each range: shape (n_ranges, n_maps)."""
    flat, (voxels, starts, stops) = maps.reshape(-1, maps.shape[3]), ranges
    medians = np.empty((len(starts), flat.shape[1]), dtype=np.float32)
    values = np.empty(len(voxels), dtype=np.float32)
    for i in range(len(starts)):
        size = stops[i] - starts[i]
        for m in range(flat.shape[1]):
            for j in range(size):
                values[j] = flat[voxels[starts[i] + j], m]
            medians[i, m] = values[0] if size == 1 else np.median(values[:size])
    return medians


@kernel
def compute_min_max(maps: NDArray[np.float32], ranges: VoxelRanges) -> NDArray[np.float32]:
    """Return the minima, then the maxima, of `maps` over each range: (n_ranges, 2 * n_maps)."""
    n_maps, (voxels, starts, stops) = maps.shape[3], ranges
    flat = maps.reshape(-1, n_maps)
    result = np.empty((len(starts), 2 * n_maps), dtype=np.float32)
    for i in range(len(starts)):
        for m in range(n_maps):
            minimum, maximum = np.float32(np.inf), np.float32(-np.inf)
            for position in range(starts[i], stops[i]):
                value = flat[np.uint32(voxels[np.uint32(position)]), m]
                minimum, maximum = min(minimum, value), max(maximum, value)
            result[i, m], result[i, n_maps + m] = minimum, maximum
    return result


@kernel
def compute_mirrored_maxima(
    intensities: NDArray[np.float32], plane: Plane, ranges: VoxelRanges
) -> NDArray[np.float32]:
    """Return each channel's maximum over the reflection of each range in `plane`."""
    (nx, ny, nz, n_channels), (voxels, starts, stops) = intensities.shape, ranges
    normal, offset, spacing = plane
    gradient, step = normal * spacing, 2 * normal / spacing
    maxima = np.full((len(starts), n_channels), -np.inf, dtype=np.float32)
    for i in range(len(starts)):
        for voxel in voxels[starts[i] : stops[i]]:
            x, y, z = voxel // (ny * nz), voxel // nz % ny, voxel % nz
            distance = x * gradient[0] + y * gradient[1] + z * gradient[2] - offset
            x = _round_to_index(x - distance * step[0], nx)
            y = _round_to_index(y - distance * step[1], ny)
            z = _round_to_index(z - distance * step[2], nz)
            for channel in range(n_channels):
                maxima[i, channel] = max(maxima[i, channel], intensities[x, y, z, channel])
    return maxima


@kernel
def _round_to_index(position: float, length: int) -> int:
    return min(max(int(position + 0.5), 0), length - 1)


@kernel
def compute_neighbor_statistics(
    intensities: NDArray[np.float32], positions: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the mean, minimum, maximum and squared gradient of each position's 6-neighborhood.

    The result has shape (n_positions, 4 * n_channels).
    """
    nx, ny, nz, n_channels = intensities.shape
    result = np.empty((len(positions), 4, n_channels), dtype=np.float32)
    for i in range(len(positions)):
        x = _round_to_index(positions[i, 0], nx)
        y = _round_to_index(positions[i, 1], ny)
        z = _round_to_index(positions[i, 2], nz)
        left, right = intensities[max(x - 1, 0), y, z], intensities[min(x + 1, nx - 1), y, z]
        back, front = intensities[x, max(y - 1, 0), z], intensities[x, min(y + 1, ny - 1), z]
        down, up = intensities[x, y, max(z - 1, 0)], intensities[x, y, min(z + 1, nz - 1)]
        for m in range(n_channels):
            a, b, c, d, e, f = left[m], right[m], back[m], front[m], down[m], up[m]
            result[i, 0, m] = (a + b + c + d + e + f) / np.float32(6)
            result[i, 1, m] = min(a, b, c, d, e, f)
            result[i, 2, m] = max(a, b, c, d, e, f)
            result[i, 3, m] = (b - a) * (b - a) + (d - c) * (d - c) + (f - e) * (f - e)
    return result.reshape(len(positions), 4 * n_channels)


@kernel
def compute_log_odds(
    values: NDArray[np.float32], means: NDArray[np.float32], whitening: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return each class's log-likelihood of `values` (n, n_channels) minus the highest other one.

    Each class is a Gaussian, given by its mean and a lower triangular whitening matrix.
    """
    # Samples are on the last axis, so that the loops over them vectorize.
    (n_classes, n_channels), n = means.shape, len(values)
    channels = np.empty((n_channels, n), dtype=np.float32)
    for channel in range(n_channels):
        for i in range(n):
            channels[channel, i] = values[i, channel]
    scores, whitened = np.zeros((n_classes, n), dtype=np.float32), np.empty(n, dtype=np.float32)
    best, second = np.full(n, -np.inf, dtype=np.float32), np.full(n, -np.inf, dtype=np.float32)
    for k in range(n_classes):
        log_likelihood = scores[k]
        for column in range(n_channels):
            whitened[:] = 0
            for channel in range(column, n_channels):
                source = channels[channel]
                mean, weight = means[k, channel], whitening[k, channel, column]
                for i in range(n):
                    whitened[i] += (source[i] - mean) * weight
            log_normalizer = np.log(whitening[k, column, column])
            for i in range(n):
                log_likelihood[i] += log_normalizer - np.float32(0.5) * whitened[i] * whitened[i]
        for i in range(n):
            second[i] = max(second[i], min(best[i], log_likelihood[i]))
            best[i] = max(best[i], log_likelihood[i])

    log_odds = np.empty((n, n_classes), dtype=np.float32)
    for k in range(n_classes):
        for i in range(n):
            log_odds[i, k] = scores[k, i] - (second[i] if scores[k, i] == best[i] else best[i])
    return log_odds
