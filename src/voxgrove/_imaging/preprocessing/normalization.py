"""Per-channel intensity normalization, to a scale on which tissue contrast is about 1."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.executors import ThreadExecutor
from voxgrove._utils.jit import kernel

_MODES = ("auto", "case", "absolute")
_SAMPLE_SIZE = 20_000  # estimates the median to about 1% of a standard deviation
_WINSORIZE_FRACTION = 0.002  # of the values in each tail, which may be artifacts
_CASE_CLIP_LIMIT = 20.0  # in standard deviations; larger values are artifacts
_MAX_COLOR_LOG_GAIN_STD = 0.3  # about 0.2 for retinal photographs, and 0.8 for MRI stored as RGB
_SLAB_VOXELS = 2**17


class Scaling(NamedTuple):
    """Maps a value to ``(value - center) / scale``, clipped to ``[-clip_limit, clip_limit]``."""

    center: float
    scale: float
    clip_limit: float = 1e6


# Scalings for standard units, which do not depend on the training cases.
HOUNSFIELD = Scaling(center=40.0, scale=100.0)
COLOR = Scaling(center=128.0, scale=64.0)
_UNIT_NAMES = {HOUNSFIELD: "CT in Hounsfield units", COLOR: "color values from 0 to 255"}


def check_modes(normalize: Any, n_channels: int) -> list[str]:
    """Validate the parameter `normalize`, and return its value for each channel."""
    modes = list(normalize) if isinstance(normalize, list | tuple) else [normalize] * n_channels
    if len(modes) != n_channels or not all(isinstance(m, str) and m in _MODES for m in modes):
        raise ValueError(
            f"normalize must be one of {', '.join(map(repr, _MODES))}, or a list with one of these "
            f"for each of the {n_channels} channels; got {normalize!r}."
        )
    return modes


def sample_foreground(channel: NDArray, background: float) -> NDArray[np.float64]:
    """Return a strided sample of the finite, non-background values of a channel (x, y, z)."""
    n_axes = max(1, sum(length > 1 for length in channel.shape))
    coarse_step = max(1, round((channel.size / _SAMPLE_SIZE) ** (1 / n_axes)))
    for step in (coarse_step, 1):  # the coarse step can miss a sparse foreground
        values = channel[::step, ::step, ::step]
        values = values[(values != background) & np.isfinite(values)]
        if len(values) >= _SAMPLE_SIZE // 100:
            break
    return values.astype(np.float64)


def has_stable_gain(images: Iterable[NDArray[np.uint8]]) -> bool:
    """Return True if the brightness of `images`, each (x, y, 1, n_channels), varies little."""
    quartiles = [
        np.quantile(pixels, 0.75, axis=0)
        for image in images
        if len(pixels := image[::2, ::2][image[::2, ::2].any(axis=3)])
    ]
    return not quartiles or bool(np.log1p(quartiles).std(axis=0).mean() <= _MAX_COLOR_LOG_GAIN_STD)


def choose_scaling(
    mode: str, samples: Sequence[tuple[NDArray[np.float64], float]], is_color: bool
) -> Scaling | None:
    """Choose a channel's fixed scaling, or None for per-case scaling.

    `samples` contains the foreground sample and the background value of several cases.
    """
    if mode == "case":
        return None
    if is_color:
        return COLOR
    if any(_is_ct(sample, background) for sample, background in samples):
        return HOUNSFIELD
    if mode == "auto":
        return None
    center, scale, _ = estimate_robust_scaling(np.concatenate([sample for sample, _ in samples]))
    return Scaling(center, scale)


def check_units(sample: NDArray, background: float, scaling: Scaling, name: str) -> list[str]:
    """Return the messages of `describe_unit_mismatch`, or raise ValueError for standard units.

    An estimated scaling only warrants a warning, because the user requested that scaling and the
    case may be a true outlier.
    """
    messages = describe_unit_mismatch(sample, background, scaling, name)
    if messages and scaling in _UNIT_NAMES:
        raise ValueError(*messages)
    return messages


def describe_unit_mismatch(
    sample: NDArray, background: float, scaling: Scaling, name: str
) -> list[str]:
    """Return a message if a fixed `scaling` maps `sample` to a near-constant or extreme range."""
    if len(sample) == 0:
        return []
    value_range, offset = np.ptp(sample), abs(np.median(sample) - scaling.center)
    # Without its rescale intercept, CT has air at 0 and soft tissue near 1000.
    is_nonnegative_ct = scaling == HOUNSFIELD and np.fmin(sample.min(), background) >= 0
    is_raw_ct = is_nonnegative_ct and np.quantile(sample, 0.9) > 800
    # A low-contrast color image also has a narrow range, but its values are integers.
    is_narrow = 0 < value_range < 0.1 * scaling.scale and (scaling != COLOR or (sample % 1).any())
    if not (is_narrow or offset > 50 * scaling.scale or is_raw_ct):
        return []
    prefix = f"{name} ranges from {sample.min():.4g} to {sample.max():.4g}, but the model expects"
    if units := _UNIT_NAMES.get(scaling):
        return [f'{prefix} {units}. Convert it, or fit with normalize="case".']
    expected = f"values of {scaling.center:.4g} +- {scaling.scale:.4g}"
    return [f'{prefix} {expected}. Check its units, or fit with normalize="case".']


def estimate_robust_scaling(sample: NDArray[np.float64], background: float = np.nan) -> Scaling:
    """Return the median and the winsorized standard deviation, with fallbacks if that is 0.

    The interquartile range is unsuitable: it doubles in a brain with atrophy, and drops to the
    noise level if most of the image is air.
    """
    if len(sample) == 0:
        return Scaling(float(np.nan_to_num(background)), 1.0, _CASE_CLIP_LIMIT)
    ordered = np.sort(sample)
    n_clipped = min(1 + int(_WINSORIZE_FRACTION * len(sample)), (len(sample) - 1) // 2)
    low, median, high = ordered[[n_clipped, len(sample) // 2, -1 - n_clipped]]
    std = (ordered.clip(low, high) - median).std()
    scale = std or np.ptp(sample) or abs(median - np.nan_to_num(background)) or 1.0
    return Scaling(float(median), float(scale), _CASE_CLIP_LIMIT)


def _is_ct(sample: NDArray[np.float64], background: float) -> bool:
    """Detect a histogram peak of air near -1000 HU, or of fat near -100 HU beside soft tissue.

    Signed MRI also has such values, but no adjacent gap in its histogram.
    """
    bin_edges = -1900, -1200, -1100, -800, -130, -70, -50, -10, 10, 120
    fractions = np.histogram(sample, bin_edges)[0] / max(len(sample), 1)
    below_air, _, air, _, fat, _, gap, _, tissue = fractions
    has_air = -1100 < background < -800 or (air > 0.005 and air > 5 * below_air)
    return bool(has_air or (fat > 0.02 and tissue > 0.2 and 3 * gap < min(fat, tissue)))


def normalize_channels(
    channels: Sequence[NDArray], scalings: Sequence[Scaling], mask: NDArray, n_threads: int
) -> tuple[NDArray[np.float32], int]:
    """Scale and interleave `channels`, each of shape (x, y, z).

    Return an array (x, y, z, n_channels) that is 0 outside `mask` and at non-finite values, and
    the number of non-finite values inside `mask`.
    """
    output = np.zeros((*mask.shape, len(channels)), dtype=np.float32)
    # A slab is a range of y planes. It stays in the CPU cache while the channels are interleaved,
    # and contains whole rows of both C-ordered and Fortran-ordered input.
    thickness = max(1, _SLAB_VOXELS // mask[:, 0].size)

    def normalize_slab(y_start: int) -> int:
        y_stop = min(y_start + thickness, mask.shape[1])
        return sum(
            _normalize_planes(channel, *scaling, mask, output, index, y_start, y_stop)
            for index, (channel, scaling) in enumerate(zip(channels, scalings, strict=True))
        )

    y_starts = range(0, mask.shape[1], thickness)
    return output, sum(ThreadExecutor(n_threads).map(normalize_slab, y_starts))


@kernel
def _normalize_planes(
    channel: NDArray,
    center: float,
    scale: float,
    clip_limit: float,
    mask: NDArray[np.bool_],
    output: NDArray[np.float32],
    channel_index: int,
    y_start: int,
    y_stop: int,
) -> int:
    n_missing = 0
    gain = 1.0 / scale
    for y in range(y_start, y_stop):
        for x in range(mask.shape[0]):
            input_row, mask_row, output_row = channel[x, y], mask[x, y], output[x, y]
            for z in range(len(mask_row)):
                if mask_row[z]:
                    value = np.float64(input_row[z])
                    if np.isfinite(value):
                        scaled = (value - center) * gain
                        output_row[z, channel_index] = min(max(scaled, -clip_limit), clip_limit)
                    else:
                        n_missing += 1
    return n_missing
