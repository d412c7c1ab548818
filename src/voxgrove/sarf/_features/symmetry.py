"""Estimation of the mid-sagittal plane, about which an image is most left-right symmetric."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove.sarf._features.pyramid import FeatureGrid

_N_POINTS, _N_SEARCH_POINTS = 800, 200  # compared with their reflections
_INITIAL_SLOPES = np.tan(np.radians([0, -12, 12, -24, 24, -36, 36]))
_MAX_ITERATIONS = 10
_MASK_WEIGHT = 8.0  # relative to a channel, which lesions and bias fields make less symmetric
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Plane(NamedTuple):
    """The plane ``(position * spacing) @ normal == offset``, for positions in voxels."""

    normal: NDArray[np.float64]
    offset: float
    spacing: NDArray[np.float64]

    def compute_distances(self, positions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the signed distances in mm of `positions` (n, 3); right is positive."""
        return positions @ (self.normal * self.spacing).astype(np.float32) - np.float32(self.offset)

    def reflect(self, positions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Reflect `positions` (n, 3)."""
        step = (2 * self.normal / self.spacing).astype(np.float32)
        return positions - self.compute_distances(positions)[:, None] * step


def fit_midsagittal_plane(
    grid: FeatureGrid, n_channels: int, spacing: NDArray[np.float64]
) -> Plane:
    """Fit the plane, starting from the centroid of the head and the image's left-right axis.

    A grid search over slopes is refined by robust Gauss-Newton steps, which downweight points that
    differ strongly from their reflection, such as those in a lesion. `grid` holds smoothed maps of
    the mask fraction, then of the `n_channels` intensities. `spacing` is in mm.
    """
    mask_fraction = np.ascontiguousarray(grid.values[..., 0])
    # A mask that includes the corners delimits the field of view, not the head. After blurring, a
    # corner inside the mask has the value 0.3.
    has_foreground_mask = mask_fraction[0, 0, 0] < 0.25 or mask_fraction.mean() < 0.6
    weights = mask_fraction
    if not has_foreground_mask:
        brightness = grid.values[..., 1 : 1 + n_channels].sum(axis=3)
        weights = mask_fraction * (brightness >= brightness.mean())
    positions, center = _sample_points(weights, grid.factors)

    def sample_maps(positions: NDArray[np.float32]) -> NDArray[np.float32]:
        samples = grid.interpolate(positions, 0, 1 + n_channels)
        fractions = samples[:, 0].copy()
        if has_foreground_mask:
            samples *= fractions[:, None]  # at the mask boundary, a mean represents few voxels
        samples[:, 0] = fractions * (has_foreground_mask * _MASK_WEIGHT * n_channels**0.5)
        return samples

    # Points are homogeneous, in mm from the center. A candidate plane is two slopes and a shift.
    points = np.c_[(positions - center) * spacing, np.ones(len(positions))]
    values = sample_maps(positions)

    def compute_residuals(candidates: NDArray[np.float64], n_points: int) -> NDArray[np.float32]:
        """Return reflected minus original values: shape (n_candidates, n_points * n_maps)."""
        planes = _compute_plane_equations(candidates)
        reflections = np.eye(4, 3) - 2 * planes[:, :, None] * planes[:, None, :3]
        reflections /= spacing
        reflections[:, 3] += center
        reflected = (points[:n_points] @ reflections).astype(np.float32).reshape(-1, 3)
        return sample_maps(reflected).reshape(len(candidates), -1) - values[:n_points].ravel()

    is_3d = grid.values.shape[2] > 1
    candidates = np.array(list(product(_INITIAL_SLOPES, _INITIAL_SLOPES if is_3d else [0], [0])))
    best = candidates[np.abs(compute_residuals(candidates, _N_SEARCH_POINTS)).sum(axis=1).argmin()]

    finite_difference_steps = np.diag([0.02, 0.02 * is_3d, grid.factors[0] * spacing[0] / 8])
    for _ in range(_MAX_ITERATIONS):
        residuals = compute_residuals(np.vstack([best, best + finite_difference_steps]), _N_POINTS)
        step = _solve_robust_step(residuals[0], residuals[1:] - residuals[0])
        best = best + step @ finite_difference_steps
        best[:2] = best[:2].clip(-1, 1)  # beyond 45 degrees, the normal is closer to another axis
        if np.abs(step).max() < 0.05:
            break
    plane = _compute_plane_equations(best[None])[0]
    return Plane(plane[:3], float(plane[:3] @ (center * spacing) - plane[3]), spacing)


def _sample_points(
    weights: NDArray[np.float32], factors: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return points (n, 3) with high `weights` (x, y, z), and the centroid (3,), in voxels.

    The points form a low-discrepancy sequence, so every prefix covers the region evenly.
    """
    indices = np.flatnonzero(weights >= weights.max() / 4)
    ranks = np.arange(_N_POINTS) * _GOLDEN_RATIO % 1 * len(indices)
    cells = np.column_stack(np.unravel_index(indices[ranks.astype(np.intp)], weights.shape))
    marginals = [weights.sum(axis=axes) + 1e-9 for axes in ((1, 2), (0, 2), (0, 1))]
    center = np.array([sums @ np.arange(len(sums)) / sums.sum() for sums in marginals])
    return ((cells + 0.5) * factors - 0.5).astype(np.float32), (center + 0.5) * factors - 0.5


def _compute_plane_equations(candidates: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert `candidates` (n, 3) to rows (n, 4) that give the signed distance of (x, y, z, 1)."""
    planes = np.ones((len(candidates), 4))
    planes[:, 1:] = candidates
    return planes / np.hypot(1, np.hypot(candidates[:, :1], candidates[:, 1:2]))


def _solve_robust_step(
    residuals: NDArray[np.float32], jacobian: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return a step (3,) on the Cauchy loss of `residuals` (n,), given their `jacobian` (3, n)."""
    scale = np.abs(residuals).mean() + np.float32(1e-4)
    weighted = jacobian / (1 + (residuals / scale) ** 2)
    step = np.linalg.solve(weighted @ jacobian.T + 1e-4 * np.eye(3), -weighted @ residuals)
    return np.clip(1.5 * step, -4, 4)  # over-relaxation: reweighted steps undershoot the minimum
