"""Dense training labels from scribbles, by the random walker algorithm (Grady 2006)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate, max_pool3d

_MIN_PROBABILITY = 0.7  # voxels with a less probable class remain unlabeled
_N_ITERATIONS = 16  # per level of the multigrid
_EDGE_CONTRAST = 0.15  # the intensity step, in standard deviations, that halves an edge's weight


def propagate_scribbles(
    image: Tensor, labels: Tensor, spacing: NDArray[np.float64], n_classes: int
) -> Tensor:
    """Label the voxels from which a random walk most likely reaches a scribble of one class first.

    Parameters
    ----------
    image : Tensor of shape (n_channels, x, y, z)
    labels : Tensor of shape (x, y, z)
        Class indices, and -1 for unlabeled voxels, as in the result.
    spacing : ndarray of shape (3,)
    n_classes : int
    """
    seeds = (labels == torch.arange(n_classes).view(-1, 1, 1, 1)).float()
    confidence, classes = _solve_laplace(image.float(), seeds, spacing).max(dim=0)
    return classes.masked_fill(confidence < _MIN_PROBABILITY, -1).to(labels.dtype)


def _solve_laplace(image: Tensor, seeds: Tensor, spacing: NDArray[np.float64]) -> Tensor:
    """Interpolate the one-hot `seeds` (n_classes, x, y, z) by Jacobi iterations, coarse to fine."""
    shape = np.array(seeds.shape[1:])
    axes = np.flatnonzero(shape > 1).tolist()
    if not axes:
        return seeds / seeds.sum()
    # Only the finest axes are halved, so that coarse levels are about isotropic.
    factors = np.where((shape > 1) & (spacing < 1.5 * spacing[axes].min()), 2, 1)
    coarse = _solve_laplace(
        avg_pool3d(image, np.minimum(factors, shape).tolist(), ceil_mode=True),
        max_pool3d(seeds, factors.tolist(), ceil_mode=True),
        spacing * factors,
    )
    proba = interpolate(coarse[None], shape.tolist(), mode="trilinear")[0]

    # A voxel is a neighbor of itself, which damps the checkerboard mode of the iteration.
    total_weight, edges = torch.full(seeds.shape[1:], 0.1), []
    for axis in axes:
        contrast = image.diff(dim=1 + axis).square().mean(dim=0) / _EDGE_CONTRAST**2
        weight = (spacing[axes].min() / spacing[axis]) ** 2 / (1 + contrast)
        for source, target in (0, 1), (1, 0):  # the offsets of both ends of an edge
            total_weight.narrow(axis, target, weight.shape[axis]).add_(weight)
            edges.append((axis, source, target, weight))
    n_seeds = seeds.sum(dim=0)
    fixed, gain = seeds / n_seeds.clamp_min(1), (n_seeds == 0) / total_weight
    for _ in range(_N_ITERATIONS):
        sums = 0.1 * proba
        for axis, source, target, weight in edges:
            neighbors = proba.narrow(1 + axis, source, weight.shape[axis])
            sums.narrow(1 + axis, target, weight.shape[axis]).addcmul_(neighbors, weight)
        proba = fixed.addcmul(sums, gain)
    return proba
