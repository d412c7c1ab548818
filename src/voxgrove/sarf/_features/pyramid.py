"""Downsampled feature maps: average pooling, Gaussian pyramids and interpolation."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel

_PLANES_PER_TASK = 16
_ZERO_SHIFT = np.zeros(3, dtype=np.float32)


class FeatureGrid(NamedTuple):
    """Feature maps on a regular grid, each of whose cells covers a block of voxels.

    Attributes
    ----------
    values : float32 ndarray of shape (x, y, z, n_maps)
    factors : ndarray of shape (3,)
        The downsampling factor of each axis, in voxels per cell.
    """

    values: NDArray[np.float32]
    factors: NDArray[np.int64] = np.ones(3, dtype=np.int64)

    def interpolate(
        self,
        positions: NDArray[np.float32],
        first_map: int = 0,
        n_maps: int = 0,
        shift: NDArray[np.float32] = _ZERO_SHIFT,
    ) -> NDArray[np.float32]:
        """Interpolate all maps, or `n_maps` starting at `first_map`, at ``positions + shift``.

        `positions` has shape (n, 3), in voxels, and is clamped to the grid.
        """
        samples = np.empty((len(positions), n_maps or self.values.shape[3]), dtype=np.float32)
        density = (1 / self.factors).astype(np.float32)
        _interpolate_trilinear(self.values, first_map, density, positions, shift, samples)
        return samples

    def sample_at_offsets(
        self, positions: NDArray[np.float32], offsets: NDArray[np.float32], maps: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Return at [i, j] map ``maps[j]`` in the cell nearest to ``positions[i] + offsets[j]``."""
        samples = np.empty((len(positions), len(maps)), dtype=np.float32)
        density = (1 / self.factors).astype(np.float32)
        _sample_nearest(self.values, density, positions, offsets, maps, samples)
        return samples

    def blur(self, n_threads: int = 1) -> "FeatureGrid":
        """Convolve each axis with the weights 1/4, 1/2, 1/4, with zero padding."""
        blurred = np.empty_like(self.values)
        slabs = split_into_slices(len(blurred), _PLANES_PER_TASK)
        map_threads(lambda x: _blur_slab(self.values, x.start, x.stop, blurred), slabs, n_threads)
        return FeatureGrid(blurred, self.factors)

    def downsample(self, factors: NDArray[np.int64]) -> "FeatureGrid":
        """Average-pool to `factors`, which must be multiples of the current ones."""
        return FeatureGrid(average_pool(self.values, factors // self.factors).values, factors)


def compute_downsampling_factors(
    size_mm: float, spacing: NDArray[np.float64], shape: tuple[int, ...]
) -> NDArray[np.int64]:
    """Return the power of two per axis that gives the cell size nearest to `size_mm`."""
    exponents = np.maximum(np.round(np.log2(size_mm / spacing)), 0).astype(np.int64)
    return np.where(np.array(shape) > 1, 2**exponents, 1)


def build_pyramid(
    finest: FeatureGrid, factors_by_level: list[NDArray[np.int64]], n_threads: int = 1
) -> Iterator[FeatureGrid]:
    """Yield the levels of a Gaussian pyramid, each blurred over about one of its cells."""
    grid = finest.blur(n_threads)
    yield grid
    for factors in factors_by_level[1:]:
        grid = grid.downsample(factors).blur()
        yield grid


def average_pool(
    values: NDArray[np.float32],
    factors: NDArray[np.int64],
    n_threads: int = 1,
    rows: NDArray[np.int32] | None = None,
    mask: NDArray[np.bool_] | None = None,
) -> FeatureGrid:
    """Average `values` (x, y, z, n_maps) over blocks of `factors` voxels, with zero padding.

    `rows` and `mask`, of shape (x, y, z), each avoid a temporary array at full resolution. With
    `rows`, `values` has shape (n_rows, n_maps), its row 0 is zero, and ``values[rows]`` is pooled.
    With `mask`, the moments ``mask * [1, values, values**2]`` are pooled: 1 + 2 * n_maps maps.
    """
    shape = (values if rows is None else rows).shape[:3]
    table = values.reshape(-1, values.shape[-1])
    n_maps = table.shape[1] if mask is None else 1 + 2 * table.shape[1]
    pooled = np.zeros((*-(-np.array(shape) // factors), n_maps), dtype=np.float32)
    arguments = table, rows, mask, shape, factors, pooled
    slabs = split_into_slices(len(pooled), _PLANES_PER_TASK)
    map_threads(lambda slab: _pool_slab(*arguments, slab.start, slab.stop), slabs, n_threads)
    return FeatureGrid(pooled, factors)


@kernel
def _pool_slab(
    table: NDArray[np.float32],
    rows: NDArray[np.int32] | None,
    mask: NDArray[np.bool_] | None,
    shape: tuple[int, int, int],
    factors: NDArray[np.int64],
    pooled: NDArray[np.float32],
    x_start: int,
    x_stop: int,
) -> None:
    """Fill ``pooled[x_start:x_stop]``. numba resolves the tests for None at compile time."""
    (nx, ny, nz), n_maps = shape, table.shape[1]
    weight = np.float32(1 / (factors[0] * factors[1] * factors[2]))
    for x in range(x_start * factors[0], min(x_stop * factors[0], nx)):
        for y in range(ny):
            target = pooled[x // factors[0], y // factors[1]]
            means, squares = target[:, 0 if mask is None else 1 :], target[:, 1 + n_maps :]
            for z in range(nz):
                row = np.uint64((x * ny + y) * nz + z if rows is None else rows[x, y, z])
                if (rows is not None and row == 0) or (mask is not None and not mask[x, y, z]):
                    continue
                cell = np.uint32(z) // np.uint32(factors[2])
                if mask is not None:
                    target[cell, 0] += weight
                for m in range(n_maps):
                    value = table[row, m]
                    means[cell, m] += weight * value
                    if mask is not None:
                        squares[cell, m] += weight * value * value


@kernel
def _blur_slab(
    values: NDArray[np.float32], x_start: int, x_stop: int, blurred: NDArray[np.float32]
) -> None:
    """Fill ``blurred[x_start:x_stop]``. An axis of length 1, as in a 2D image, is not blurred."""
    nx, ny, nz, n_maps = values.shape
    padded = np.zeros((nz + 2) * n_maps, dtype=np.float32)
    line, next_line = padded[n_maps:-n_maps], padded[2 * n_maps :]
    sources, targets = values.reshape(nx, ny, -1), blurred.reshape(nx, ny, -1)
    edge_weight = np.float32(0.25 if nz > 1 else 0)
    center_weight = np.float32(1 - 2 * edge_weight)
    for x in range(x_start, x_stop):
        for y in range(ny):
            line[:] = 0
            for u in range(max(x - 1, 0), min(x + 2, nx)):
                for v in range(max(y - 1, 0), min(y + 2, ny)):
                    weight = np.float32(_get_blur_weight(u - x, nx) * _get_blur_weight(v - y, ny))
                    source = sources[u, v]
                    for i in range(len(line)):
                        line[i] += weight * source[i]
            target = targets[x, y]
            for i in range(len(target)):
                target[i] = center_weight * line[i] + edge_weight * (padded[i] + next_line[i])


@kernel
def _get_blur_weight(offset: int, length: int) -> float:
    return 1.0 if length == 1 else 0.25 if offset else 0.5


@kernel
def _interpolate_trilinear(
    values: NDArray[np.float32],
    first_map: int,
    density: NDArray[np.float32],
    positions: NDArray[np.float32],
    shift: NDArray[np.float32],
    samples: NDArray[np.float32],
) -> None:
    # First find the lowest of the eight cells around each position, then interpolate map by map.
    # Every inner loop runs over the positions, so it is long enough to vectorize.
    corners = np.full(len(positions), first_map, dtype=np.uint64)
    fractions = np.empty((3, len(positions)), dtype=np.float32)
    strides = np.empty(3, dtype=np.uint64)
    stride = values.shape[3]
    for axis in (2, 1, 0):
        length, column, fraction = values.shape[axis], positions.ravel()[axis:], fractions[axis]
        slope, origin = density[axis], np.float32((shift[axis] + 0.5) * density[axis] - 0.5)
        for i in range(len(positions)):
            index = min(max(column[3 * i] * slope + origin, np.float32(0)), np.float32(length - 1))
            lower_index = min(np.int32(index), np.int32(max(length - 2, 0)))
            fraction[i] = index - np.float32(lower_index)
            corners[i] += np.uint64(lower_index * stride)
        strides[axis] = stride * (length > 1)
        stride *= length

    flat, (dx, dy, dz) = values.ravel(), strides
    for m in range(samples.shape[1]):
        for i in range(len(positions)):
            u, v, w = fractions[0, i], fractions[1, i], fractions[2, i]
            a = corners[i] + np.uint64(m)
            b, c, d = a + dy, a + dx, a + dx + dy
            value_a = flat[a] + w * (flat[a + dz] - flat[a])
            value_b = flat[b] + w * (flat[b + dz] - flat[b])
            value_c = flat[c] + w * (flat[c + dz] - flat[c])
            value_d = flat[d] + w * (flat[d + dz] - flat[d])
            lower, upper = value_a + v * (value_b - value_a), value_c + v * (value_d - value_c)
            samples[i, m] = lower + u * (upper - lower)


@kernel
def _sample_nearest(
    values: NDArray[np.float32],
    density: NDArray[np.float32],
    positions: NDArray[np.float32],
    offsets: NDArray[np.float32],
    maps: NDArray[np.int64],
    samples: NDArray[np.float32],
) -> None:
    flat, zero = values.ravel(), np.float32(0)
    shifts = np.empty((3, len(maps)), dtype=np.float32)  # offsets last, so that the loops vectorize
    for axis in range(3):
        for j in range(len(maps)):
            shifts[axis, j] = (offsets[j, axis] + 0.5) * density[axis]
    nx, ny, nz, n_maps = values.shape
    max_x, max_y, max_z = np.float32(nx - 1), np.float32(ny - 1), np.float32(nz - 1)
    indices = np.empty(len(maps), dtype=np.uint64)
    for i in range(len(positions)):
        x = positions[i, 0] * density[0]
        y = positions[i, 1] * density[1]
        z = positions[i, 2] * density[2]
        for j in range(len(maps)):
            cell = np.int32(min(max(x + shifts[0, j], zero), max_x)) * ny
            cell = (cell + np.int32(min(max(y + shifts[1, j], zero), max_y))) * nz
            cell += np.int32(min(max(z + shifts[2, j], zero), max_z))
            indices[j] = cell * n_maps + maps[j]
        for j in range(len(maps)):
            samples[i, j] = flat[indices[j]]
