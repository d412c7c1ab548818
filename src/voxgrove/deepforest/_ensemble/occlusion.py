"""Occlusion sensitivity: the change in a prediction when one window of the image is masked."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from voxgrove.deepforest._encoders.views import NetworkInputs

# Intervals per axis, by the number of spatial axes. A window spans two, with a stride of one.
_N_INTERVALS = {2: 10, 3: 6}
_MAX_BATCH_VALUES = 2**22


def compute_occlusion_map(
    sample: NetworkInputs, compute_scores: Callable[[NetworkInputs], NDArray[np.float64]]
) -> NDArray[np.float64]:
    """Replace each window of one standardized image by its median, and measure the score decrease.

    `compute_scores` returns one score per sample. The result has the spatial shape of the image,
    and contains the mean decrease over the windows that cover each pixel.
    """
    (image,), shape = sample.values, sample.values.shape[2:]
    slices_by_axis = [_get_window_slices(size, _N_INTERVALS[len(shape)]) for size in shape]
    windows = list(itertools.product(*slices_by_axis))
    median = image.flatten(1).median(dim=1).values.reshape(-1, *[1] * len(shape))
    (original_score,) = compute_scores(sample)
    score_drops, n_windows = np.zeros(shape), np.zeros(shape)
    batch_size = math.ceil(_MAX_BATCH_VALUES / image.numel())
    for start in range(0, len(windows), batch_size):
        batch = windows[start : start + batch_size]
        images = torch.stack([image] * len(batch))
        for occluded, window in zip(images, batch, strict=True):
            occluded[:, *window] = median
        scores = compute_scores(NetworkInputs(images, sample.covariates.expand(len(batch), -1)))
        for window, score in zip(batch, scores, strict=True):
            score_drops[window] += original_score - score
            n_windows[window] += 1
    return score_drops / n_windows


def _get_window_slices(size: int, n_intervals: int) -> list[slice]:
    bounds = np.unique(np.linspace(0, size, n_intervals + 1).round().astype(int))
    return list(map(slice, bounds, bounds[2:])) or [slice(0, size)]
