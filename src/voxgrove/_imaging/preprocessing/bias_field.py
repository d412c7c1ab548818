"""Estimation and removal of a smooth multiplicative bias field, as MRI receive coils cause.

The logarithm of the field is linear in the position. It is fitted to the most frequent tissue,
so that a lesion does not tilt it. A higher order would absorb part of a large lesion.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.executors import ThreadExecutor

_SAMPLE_SIZE = 20_000  # voxels of the bounding box
_MIN_SAMPLES = 200
_MIN_LOW_QUANTILE_RATIO = 0.45  # of the first decile to the median; air makes it much lower
_N_ITERATIONS = 20
_TUKEY_CUTOFF = 3.0  # in median absolute residuals


def can_estimate_bias_field(samples: Sequence[tuple[NDArray[np.float64], float]]) -> bool:
    """Return True if a channel shows fairly uniform tissue on a background of 0, as a brain does.

    `samples` contains the foreground sample and the background value of several cases. In other
    images, a fitted field would depend on which anatomy is in view.
    """
    if not all(background == 0 and len(sample) for sample, background in samples):
        return False
    low, median = np.array([np.quantile(sample, [0.1, 0.5]) for sample, _ in samples]).T
    return bool((median > 0).all() and np.median(low / median) > _MIN_LOW_QUANTILE_RATIO)


def remove_bias_field(
    channels: Sequence[NDArray],
    backgrounds: NDArray[np.float64],
    mask: NDArray[np.bool_],
    n_threads: int = 1,
) -> list[NDArray]:
    """Divide each channel (x, y, z) by its field, which is fitted to the voxels in `mask`.

    Intensities are relative to each channel's value in `backgrounds`, or to 0 if that is NaN.
    """
    origins = np.nan_to_num(backgrounds, posinf=0, neginf=0)
    n_axes = max(1, sum(length > 1 for length in mask.shape))
    step = max(1, round((mask.size / _SAMPLE_SIZE) ** (1 / n_axes)))
    slices = (slice(None, None, step),) * 3
    values = np.stack([channel[slices] for channel in channels], axis=3) - origins
    is_valid = mask[slices] & (np.isfinite(values) & (values > 0)).all(axis=3)
    if is_valid.sum() < _MIN_SAMPLES:
        return list(channels)
    positions = np.argwhere(is_valid) * step
    center = positions.mean(axis=0)
    slopes = _fit_slopes(positions - center, np.log(values[is_valid]))
    offsets = np.ix_(*(np.arange(n) - c for n, c in zip(mask.shape, center, strict=True)))

    def correct_channel(channel: NDArray, origin: float, slope: NDArray[np.float64]) -> NDArray:
        x, y, z = (np.exp(-s * d) for s, d in zip(slope, offsets, strict=True))
        corrected = np.subtract(channel, origin, dtype=np.float64)
        corrected *= x * y
        corrected *= z
        corrected += origin
        return corrected

    return ThreadExecutor(n_threads).map(correct_channel, channels, origins, slopes)


def _fit_slopes(positions: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray:
    """Regress `values` (n, n_channels) on `positions` (n, 3); return slopes (n_channels, 3).

    The channels share Tukey's weights, so a voxel that is an outlier in one is ignored in all.
    """
    design = np.column_stack((np.ones(len(positions)), positions))
    weighted = design
    for _ in range(_N_ITERATIONS):
        coefficients = np.linalg.lstsq(weighted.T @ design, weighted.T @ values, rcond=None)[0]
        residuals = np.abs(values - design @ coefficients)
        scales = _TUKEY_CUTOFF * np.median(residuals, axis=0) + 1e-9
        weights = (1 - ((residuals / scales) ** 2).mean(axis=1)).clip(0) ** 2
        weighted = design * weights[:, None]
    return coefficients[1:].T.round(10)  # exactly 0 for a constant channel
