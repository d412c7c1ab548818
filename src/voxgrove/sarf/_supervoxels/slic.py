"""One level of SLIC (Achanta et al. 2012), on voxels or on finer supervoxels.

Each element is a *point*: its position in voxels, then its mean in each channel. The image is
divided into a regular grid, and every non-empty cell initializes one cluster. A point is assigned
to one of the clusters of its 2 x 2 x 2 nearest cells. As in k-means, a cluster may be disconnected.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree.hash_rng import draw_uniform, hash_seed
from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel

_BATCH_SIZE = 2**16
_EMPTY_CLUSTER_SENTINEL = np.float32(1e15)  # every coordinate of an empty cluster's centroid


class _CellGrid(NamedTuple):
    """Per axis, a position in voxels is in the cell ``int(position * density + origin)``."""

    density: NDArray[np.float32]
    origin: NDArray[np.float32]
    shape: NDArray[np.int64]
    is_merged: NDArray[np.bool_]


def run_slic(
    points: NDArray[np.float32],
    weights: NDArray[np.float32],
    shape: tuple[int, ...],
    spacing: NDArray[np.float64],
    width: float,
    compactness: float,
    n_iterations: int,
    seed: int,
    n_threads: int = 1,
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
    """Cluster `points` into supervoxels.

    Parameters
    ----------
    points : ndarray of shape (n_points, 3 + n_channels)
    weights : ndarray of shape (n_points,), or (1,) if all are equal
        The number of voxels in each point.
    shape, spacing : of length 3
        Of the image, in voxels and in mm.
    width : float
        The nominal supervoxel width in mm. An axis with ``spacing >= width`` is not merged.
    compactness : float
        The root-mean-square intensity difference that is equivalent to a distance of `width`.
        With ``inf``, the supervoxels are the grid cells.
    seed : int
        Determines the grid offset and the initial centroids.

    Returns
    -------
    parents : ndarray of shape (n_points,)
        The supervoxel index of each point.
    points : ndarray of shape (n_supervoxels, 3 + n_channels)
    weights : ndarray of shape (n_supervoxels,)
    """
    is_merged = (width > spacing) & (np.array(shape) > 1)
    density = np.where(is_merged, spacing / width, 1.0)  # cells per voxel
    shift = is_merged * np.array([draw_uniform(np.uint64(seed), axis) for axis in range(3)])
    # With a margin of one cell, the neighboring cells of every point need no bounds check.
    origin = 0.5 * density + shift + is_merged
    n_cells = ((np.array(shape) - 1) * density + origin).astype(np.int64) + 1 + is_merged
    grid = _CellGrid(density.astype(np.float32), origin.astype(np.float32), n_cells, is_merged)

    n_channels = points.shape[1] - 3
    n_threads = n_threads if len(points) > _BATCH_SIZE else 1
    channel_weights = np.full(n_channels, 1 / (n_channels * compactness**2))
    metric = np.r_[(spacing / width) ** 2, channel_weights].astype(np.float32)
    parents = np.empty(len(points), dtype=np.int32)
    centroids = np.empty((n_cells.prod(), points.shape[1]), dtype=np.float32)
    totals = np.empty(len(centroids), dtype=np.float32)

    def map_points(function: Callable[[slice], object]) -> None:
        map_threads(function, split_into_slices(len(points), _BATCH_SIZE), n_threads)

    def map_cells(function: Callable[..., object], *arguments: Any) -> None:
        # Each thread scans all points for its range of cells, so no sum depends on n_threads.
        ranges = split_into_slices(len(centroids), -(-len(centroids) // n_threads))
        map_threads(lambda cells: function(*arguments, cells.start, cells.stop), ranges, n_threads)

    map_points(lambda s: _assign_cells(points[s], grid, parents[s]))
    map_cells(_initialize_centroids, points, np.uint64(seed), parents, centroids)
    for _ in range(n_iterations):
        if np.isfinite(compactness):
            map_points(lambda s: _assign_clusters(points[s], centroids, grid, metric, parents[s]))
        map_cells(_update_centroids, points, weights, parents, centroids, totals)
    is_nonempty = totals > 0
    indices = np.cumsum(is_nonempty, dtype=np.int32) - 1
    map_points(lambda s: indices.take(parents[s], out=parents[s]))  # in place: a CT has 1e8 points
    return parents, centroids.compress(is_nonempty, axis=0), totals[is_nonempty]


@kernel
def _assign_cells(points: NDArray[np.float32], grid: _CellGrid, cells: NDArray[np.int32]) -> None:
    density, origin, n_cells, _ = grid
    for i in range(len(points)):
        cell = 0
        for axis in range(3):
            cell = cell * n_cells[axis] + int(points[i, axis] * density[axis] + origin[axis])
        cells[i] = cell


@kernel
def _initialize_centroids(
    points: NDArray[np.float32],
    seed: np.uint64,
    cells: NDArray[np.int32],
    centroids: NDArray[np.float32],
    start: int,
    stop: int,
) -> None:
    """Set each of ``centroids[start:stop]`` to a uniformly drawn point of its cell."""
    # Take the maximum of keys with 32 random high bits and the point index + 1 in the low bits.
    keys = np.zeros(stop - start, dtype=np.uint64)
    for i in range(len(points)):
        if start <= cells[i] < stop:
            j = np.uint64(cells[i] - start)
            keys[j] = max(keys[j], hash_seed(seed, 3 + i) << np.uint64(32) | np.uint64(i + 1))
    for cell in range(start, stop):
        point = np.int64(keys[cell - start] & np.uint64(0xFFFFFFFF)) - 1
        for column in range(points.shape[1]):
            centroids[cell, column] = (
                points[point, column] if point >= 0 else _EMPTY_CLUSTER_SENTINEL
            )


@kernel
def _assign_clusters(
    points: NDArray[np.float32],
    centroids: NDArray[np.float32],
    grid: _CellGrid,
    metric: NDArray[np.float32],
    parents: NDArray[np.int32],
) -> None:
    """Assign each point to the nearest centroid among those of its eight nearest cells."""
    density, origin, n_cells, is_merged = grid
    dx = np.uint32(is_merged[0] * n_cells[1] * n_cells[2])
    dy, dz = np.uint32(is_merged[1] * n_cells[2]), np.uint32(is_merged[2])
    for i in range(len(points)):
        corner = 0
        for axis in range(3):
            coordinate = points[i, axis] * density[axis] + origin[axis]
            corner = corner * n_cells[axis] + int(coordinate - np.float32(0.5) * is_merged[axis])
        nearest, min_distance = np.uint64(0), np.float32(np.inf)
        for step in (np.uint64(0), np.uint64(dx)):
            # The four sums are independent, so the CPU pipelines them.
            a = np.uint64(corner) + step
            b, c, d = a + dz, a + dy, a + dy + dz
            sum_a = sum_b = sum_c = sum_d = np.float32(0)
            for column in range(points.shape[1]):
                value, weight = points[i, column], metric[column]
                sum_a += weight * (value - centroids[a, column]) ** 2
                sum_b += weight * (value - centroids[b, column]) ** 2
                sum_c += weight * (value - centroids[c, column]) ** 2
                sum_d += weight * (value - centroids[d, column]) ** 2
            for cell, distance in ((a, sum_a), (b, sum_b), (c, sum_c), (d, sum_d)):
                nearest = cell if distance < min_distance else nearest
                min_distance = min(min_distance, distance)
        parents[i] = nearest


@kernel
def _update_centroids(
    points: NDArray[np.float32],
    weights: NDArray[np.float32],
    parents: NDArray[np.int32],
    centroids: NDArray[np.float32],
    totals: NDArray[np.float32],
    start: int,
    stop: int,
) -> None:
    """Set ``centroids[start:stop]`` to weighted means, and `totals` to the sums of weights."""
    centroids[start:stop] = 0
    totals[start:stop] = 0
    weight_stride = int(len(weights) > 1)
    for i in range(len(points)):
        if start <= parents[i] < stop:
            parent, weight = np.uint32(parents[i]), weights[np.uint64(i * weight_stride)]
            totals[parent] += weight
            for column in range(points.shape[1]):
                centroids[parent, column] += weight * points[i, column]
    for cell in range(start, stop):
        for column in range(points.shape[1]):
            value, total = centroids[cell, column], totals[cell]
            centroids[cell, column] = value / total if total else _EMPTY_CLUSTER_SENTINEL
