"""The input of the networks: a downsampled image, and the location of the coarse prediction."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor

from voxgrove._imaging import PreprocessedImage
from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.sarf._features.pyramid import average_pool
from voxgrove.sarf._prediction.probability_map import ProbabilityMap

_LINEAR_RANGE = 2.0  # in standard deviations
_HIGH_PASS_SIGMA = 8.0  # in cells
_MIN_CONTRAST = 0.02  # in standard deviations
_LOCATION_SIGMA = 3.0  # in cells
_LOCATION_GAIN = 3.0


def compute_inputs(
    image: PreprocessedImage, coarse_proba: ProbabilityMap, config: NetworkConfig
) -> NDArray[np.float32]:
    """Return an array of shape (n_channels + 1, x, y, z), in cells.

    The last channel is the foreground probability from the coarse stages. It lets a small network
    reject distant tissue. It is blurred, or the network would copy it instead of learning shapes.
    """
    factors = np.array(config.factors)
    values = average_pool(image.intensities, factors).values
    for axis, (size, factor) in enumerate(zip(image.mask.shape, config.factors, strict=True)):
        np.moveaxis(values, axis, 0)[-1] *= factor / (size % factor or factor)  # a partial cell
    inputs = np.empty((config.n_channels + 1, *values.shape[:3]), dtype=np.float32)
    intensities, location = inputs[:-1], inputs[-1]
    # Compresses outliers, such as air and bone in CT, which would dominate the batch statistics.
    np.divide(np.moveaxis(values, 3, 0), _LINEAR_RANGE, out=intensities)
    np.arcsinh(intensities, out=intensities)
    intensities *= _LINEAR_RANGE
    del values
    if config.high_pass:
        sigma = _HIGH_PASS_SIGMA * (np.arange(3) != config.slice_axis)
        for channel in intensities:
            channel -= gaussian_filter(channel, sigma)
            channel[:] = np.arcsinh(channel / (3 * np.median(np.abs(channel)) + _MIN_CONTRAST))

    foreground = 1 - coarse_proba.proba[:, :1]
    pooled = average_pool(foreground, factors, rows=coarse_proba.rows).values[..., 0]
    cell_size = image.spacing * factors
    sigma = _LOCATION_SIGMA * cell_size.min() / cell_size
    gaussian_filter(pooled, sigma, output=location, mode="nearest", truncate=2.5)
    np.sqrt(location.clip(0, out=location), out=location)  # small lesions blur to small values
    location *= _LOCATION_GAIN
    return inputs


def stack_adjacent_slices(inputs: Tensor, indices: Tensor, config: NetworkConfig) -> Tensor:
    """Return the inputs of a 2D network for the slices `indices` of `inputs` (n, x, y, z).

    The result has shape (len(indices), n_slices * n, height, width).
    """
    slices = inputs.movedim(1 + (config.slice_axis or 0), 0)
    offsets = torch.arange(config.n_slices) - config.n_slices // 2
    return slices[(indices[:, None] + offsets).clamp(0, len(slices) - 1)].flatten(1, 2)
