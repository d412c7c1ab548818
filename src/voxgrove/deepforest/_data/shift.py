"""The statistics of a deep forest's input that a `ShiftDetector` bounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.shift import FloatArray, Statistics, compute_magnitudes
from voxgrove.deepforest._data.validation import Standardizer

_BLANK_CONTRAST = 1e-6  # in standard deviations of the channel; keeps the logarithm finite


def compute_statistics(
    X: NDArray[Any], standardizer: Standardizer, covariates: dict[str, FloatArray]
) -> list[Statistics]:
    """Summarize each sample of the validated `X`, and its numeric `covariates`."""
    if X.ndim == 2:
        return [compute_magnitudes(covariates, X)]
    std, (means, ranges) = standardizer.std.ravel(), standardizer.summarize_channels(X)
    channels = [f"channel {index}" for index in range(len(std))]
    return [
        Statistics("mean", channels, means, std),
        Statistics("contrast", channels, np.log(ranges + _BLANK_CONTRAST * std)),
        compute_magnitudes(covariates, np.empty((len(X), 0))),
    ]
