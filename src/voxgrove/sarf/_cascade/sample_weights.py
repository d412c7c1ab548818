"""Weights and contrast augmentation of training samples."""

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging import Preprocessor
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.pyramid import average_pool
from voxgrove.sarf._prediction.connected_components import find_components

_MAX_SIZE_RATIO = 30  # caps the weight, because the smallest components can be label noise
_MAX_STD_SAMPLES = 20_000


def compute_component_size_weights(y_true: NDArray[np.int16]) -> NDArray[np.float32]:
    """Weight foreground voxels by the inverse square root of their component's size: (x, y, z, 1).

    Unweighted, one large lesion would outweigh a hundred small ones, and a small one would be a
    minority in its supervoxel. The largest component and the background have the weight 1.
    """
    foreground, weights = y_true > 0, np.ones((*y_true.shape, 1), dtype=np.float32)
    if foreground.any():
        box, components, relative_sizes = find_components(foreground)
        mask = foreground[box]
        weights[box][mask, 0] = relative_sizes.clip(1 / _MAX_SIZE_RATIO)[components[mask]] ** -0.5
    return weights


def compute_label_density_weights(
    batch: ElementBatch, y_true: NDArray[np.int16]
) -> NDArray[np.float32]:
    """Weight each element by the inverse of the local density of labeled voxels.

    Scribbles are densest on the target, so unweighted ones would overestimate its frequency.
    """
    mask = batch.case.image.mask
    maps = np.stack((mask, mask & (y_true >= 0)), axis=3).astype(np.float32)
    grid = average_pool(maps, batch.case.pyramid.grids[8].factors).blur()
    mask_density, label_density = grid.interpolate(batch.positions).T
    return mask_density / label_density.clip(1e-6) * (maps[..., 1].sum() / maps[..., 0].sum())


def compute_case_class_weights(class_counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the voxel weight per case and class, from `class_counts` (n_cases, n_classes).

    Dice is averaged over cases, so every case gets the same total weight, and a class is upweighted
    in cases where its fraction is below the median.
    """
    totals = class_counts.sum(axis=1, keepdims=True).clip(1)
    fractions = class_counts / totals
    medians = np.array([np.median(f[f > 0]) if f.any() else 1 for f in fractions.T])
    return np.sqrt((medians / fractions.clip(1e-12)).clip(0.1, 10)) / totals


def compute_within_class_std(intensities: NDArray[np.float32], y_true: NDArray[np.int16]) -> float:
    """Return the RMS deviation of `intensities` (x, y, z, n_channels) from their class mean.

    It bounds the contrast jitter, which would otherwise mix classes that intensity separates.
    """
    step = 1 + 2 * (y_true.size // _MAX_STD_SAMPLES // 2)  # odd, unlike most row lengths
    classes, values = y_true.ravel()[::step], intensities.reshape(y_true.size, -1)[::step]
    is_valid = (classes >= 0) & values.any(axis=1)  # all channels are 0 outside the mask
    classes, values = classes[is_valid], values[is_valid]
    counts = np.bincount(classes).clip(1)
    if len(classes) <= 2 * len(counts):
        return np.inf
    means = np.transpose([np.bincount(classes, channel) / counts for channel in values.T])
    return float(np.sqrt(np.mean((values - means[classes]) ** 2)))


def apply_contrast_jitter(
    features: NDArray[np.float32],
    feature_names: list[str],
    preprocessor: Preprocessor,
    log_gain_std: float,
    rng: np.random.Generator,
) -> None:
    """Multiply each row by a log-normal gain per channel that is normalized per case, in place.

    Contrast varies more between scanners and patients than within a small training set.
    """
    channels = np.full(len(feature_names), preprocessor.n_channels)
    for channel, channel_name in enumerate(preprocessor.channel_names):
        if preprocessor.scalings[channel] is None:
            channels[[name.startswith(f"{channel_name}: ") for name in feature_names]] = channel
    shape = len(features), preprocessor.n_channels + 1
    gains = np.exp(log_gain_std * rng.standard_normal(shape, dtype=np.float32))
    gains[:, -1] = 1
    features *= gains.take(channels, axis=1)
