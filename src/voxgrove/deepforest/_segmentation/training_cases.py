"""Conversion of a labeled case to the grid of the networks."""

import numpy as np
import torch
from numpy.typing import NDArray

from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.deepforest._segmentation.inputs import compute_inputs
from voxgrove.deepforest._segmentation.patches import DownsampledCase
from voxgrove.deepforest._segmentation.pseudo_labels import propagate_scribbles
from voxgrove.deepforest._training.threads import TorchThreadPool
from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._features.pyramid import average_pool
from voxgrove.sarf._prediction.probability_map import ElementPredictions, ProbabilityMap
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy

_MAX_SAMPLED_CELLS = 2000  # per case, as candidates for the centers of patches


def downsample_case(
    case: LoadedCase,
    hierarchy: Hierarchy,
    y_true: NDArray[np.int16],
    predictions: list[ElementPredictions],
    *,
    config: NetworkConfig,
    is_sparsely_labeled: bool,
) -> DownsampledCase:
    """Downsample a case, complete its scribbles, and locate the errors of `predictions`."""
    proba_map = ProbabilityMap.from_predictions(predictions, hierarchy)
    image, factors = compute_inputs(case.image, proba_map, config), np.array(config.factors)
    labels = downsample_labels(y_true, factors, config.n_classes)
    if is_sparsely_labeled:
        with TorchThreadPool(1) as pool:
            tensors = torch.from_numpy(image[:-1]), torch.from_numpy(labels)
            spacing = case.image.spacing * factors
            labels = pool.run_task(propagate_scribbles, *tensors, spacing, config.n_classes).numpy()
    rows = proba_map.rows[tuple(slice(None, None, factor) for factor in config.factors)]
    errors = sample_cells(labels, proba_map.proba.argmax(axis=1)[rows])
    return DownsampledCase(image.astype(np.float16, "C"), labels, sample_cells(labels, 0), errors)


def downsample_labels(
    y_true: NDArray[np.int16], factors: NDArray[np.int64], n_classes: int
) -> NDArray[np.int16]:
    """Return the most frequent class among the labeled voxels of each cell, or -1 without any."""
    if factors.prod() == 1:
        return y_true
    one_hot = np.eye(n_classes + 1, n_classes, -1, dtype=np.float32)  # row 0 is "unlabeled"
    fractions = average_pool(one_hot, factors, rows=np.add(y_true, 1, dtype=np.int32)).values
    # Ties alternate between the lower and the higher class, which keeps volumes unbiased.
    is_odd = np.indices(fractions.shape[:3], np.int16).sum(axis=0) % 2 == 1
    labels = np.where(is_odd, n_classes - 1 - fractions[..., ::-1].argmax(3), fractions.argmax(3))
    return np.where(fractions.any(axis=3), labels, -1).astype(np.int16)


def sample_cells(labels: NDArray[np.int16], other: NDArray[np.integer] | int) -> NDArray[np.intp]:
    """Return evenly spaced coordinates, (n, 3), of the labeled cells that differ from `other`."""
    cells = np.argwhere((labels >= 0) & (labels != other))
    return cells[:: 1 + len(cells) // _MAX_SAMPLED_CELLS].copy()
