"""Cropping of replicated edges and of air from a field of view that is larger than in training.

Neither is a constant background, so both would change the normalization statistics and move the
center of the image.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.geometry.bounding_box import Box, compute_bounding_box
from voxgrove._imaging.preprocessing.normalization import sample_foreground

_AIR_FRACTION = 0.2  # of the mean tissue intensity, both relative to the minimum intensity
_OUTLIER_FRACTION = 0.002  # of the values in each tail, which may be artifacts
_N_ITERATIONS = 5


def crop_margins(
    channels: Sequence[NDArray], backgrounds: Sequence[float], box: Box, min_shape: Sequence[int]
) -> Box:
    """Shrink `box` by its replicated edges and its margins of air, but not below `min_shape`.

    `channels` each have the shape (x, y, z), and `backgrounds` contains their background values.
    A model that was trained with air around the body expects it, hence the lower bound.
    """
    if all(bounds.stop - bounds.start <= n for bounds, n in zip(box, min_shape, strict=True)):
        return box
    cropped = [channel[box] for channel in channels]
    tissue_box = _find_tissue_box(cropped, backgrounds)
    result = []
    for axis, (outer, tissue) in enumerate(zip(box, tissue_box, strict=True)):
        stacks = [np.moveaxis(channel, axis, 0) for channel in cropped]
        n_slices = len(stacks[0])
        start = max(tissue.start, _count_replicas(stacks))
        stop = min(tissue.stop, n_slices - _count_replicas([stack[::-1] for stack in stacks]))
        length = min(max(stop - start, min_shape[axis], 1), n_slices)
        start = outer.start + min(max((start + stop - length) // 2, 0), n_slices - length)
        result.append(slice(start, start + length))
    return tuple(result)


def _count_replicas(stacks: list[NDArray]) -> int:
    """Count the leading slices that are padding: 2 for the slices A A A B C, and 0 for A A B B."""

    def equals_next(index: int) -> bool:
        return all(np.array_equal(stack[index], stack[index + 1]) for stack in stacks)

    for count in range(len(stacks[0]) - 2):
        if not equals_next(count):
            # Nearest-neighbor upsampling also repeats the interior slices.
            return 0 if equals_next(count + 1) else count
    return 0


def _find_tissue_box(channels: list[NDArray], backgrounds: Sequence[float]) -> Box:
    """Return the bounding box of the voxels that are brighter than air in any channel."""
    is_tissue = np.zeros_like(channels[0], dtype=bool)
    for channel, background in zip(channels, backgrounds, strict=True):
        if len(sample := sample_foreground(channel, background)):
            is_tissue |= channel >= estimate_air_threshold(sample)
    return compute_bounding_box(is_tissue) or tuple(slice(0, n) for n in is_tissue.shape)


def estimate_air_threshold(sample: NDArray[np.float64]) -> float:
    """Return the intensity below which a value of a non-empty `sample` is air.

    The threshold follows the mean of the values above it, which is independent of the amount of
    air. Without air, only the darkest few percent of the tissue are below it.
    """
    minimum, maximum = np.quantile(sample, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
    offsets = sample.clip(minimum, maximum) - minimum
    threshold = offsets.mean()
    for _ in range(_N_ITERATIONS):
        threshold = _AIR_FRACTION * offsets[offsets >= threshold].mean()
    return float(minimum + threshold)
