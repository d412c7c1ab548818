"""Smooth random fields for the phantoms."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def sample_field(rng: np.random.Generator, shape: tuple[int, ...], sigma: ArrayLike) -> NDArray:
    """Sample a float32 Gaussian random field with variance 1 and smoothness `sigma` in voxels.

    It is a sum of Gaussian basis functions on a coarse grid, so a larger `sigma` is faster.
    """
    sigmas = np.broadcast_to(sigma, len(shape))
    centers = [np.arange(-2 * s, n + 2 * s, 1.5 * s) for n, s in zip(shape, sigmas, strict=True)]
    field = rng.standard_normal([len(axis_centers) for axis_centers in centers], dtype=np.float32)
    for length, width, axis_centers in zip(shape, sigmas, centers, strict=True):
        basis = np.exp(-0.5 * ((np.arange(length) - axis_centers[:, None]) / width) ** 2)
        basis[basis < 1e-6] = 0  # subnormal numbers are slow
        basis /= np.linalg.norm(basis, axis=0)
        # einsum is single-threaded. Each pass appends its axis, which restores the axis order.
        field = np.einsum("i...,ij->...j", field, basis.astype(np.float32), order="C")
    return field


def apply_ramp(x: NDArray, width: float) -> NDArray:
    """Map `x` linearly from [-width / 2, width / 2] to [0, 1], and clip."""
    return np.clip(x / width + 0.5, 0, 1)
