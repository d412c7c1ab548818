"""Separation of the foreground from a constant background.

The background value of a channel is the value that covers much of the image border: 0 after skull
stripping, another constant after z-scoring, the padding value in CT. Non-finite values also count
as background.
"""

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.geometry.bounding_box import Box
from voxgrove._utils.jit import kernel

# No single value covers this fraction of the border if tissue fills the image.
_MIN_BORDER_FRACTION = 0.3
_BORDER_TOLERANCE = 1e-3  # maximum ringing at the border, relative to the brightest tissue
_MAX_RINGING_AMPLITUDE = 0.1  # maximum ringing anywhere, relative to the median tissue intensity
_MIN_RINGING_FRACTION = 0.06  # of the non-background voxels, both above and below the background


def detect_background_value(channel: NDArray) -> float:
    """Return the background value of a channel of shape (x, y, z), or NaN if it has none."""
    values, counts = np.unique(_sample_border(channel), return_counts=True)
    has_background = counts.max() >= _MIN_BORDER_FRACTION * counts.sum()
    return float(values[counts.argmax()]) if has_background else np.nan


def has_missing_background(channel: NDArray) -> bool:
    """Return True if non-finite values are the background of a channel of shape (x, y, z)."""
    is_finite = np.isfinite(channel)
    # Slices that are missing entirely are no evidence, even at the border.
    has_values = [is_finite.any(axis=axes) for axes in ((1, 2), (0, 2), (0, 1))]
    border = _sample_border(is_finite[np.ix_(*has_values)])
    return bool(np.mean(~border) >= _MIN_BORDER_FRACTION)


def suppress_background_ringing(voxels: NDArray) -> NDArray:
    """Reset interpolation ringing in `voxels` (x, y, z, n_channels) to the background value.

    B-spline and sinc interpolation oscillate around the background value, with an amplitude far
    below acquisition noise. These voxels would count as foreground and bias the normalization.
    `voxels` is copied only if it has ringing.
    """
    result = voxels
    for index, channel in enumerate(np.moveaxis(voxels, 3, 0)):
        if ringing := _detect_ringing(channel):
            background, amplitude = ringing
            result = voxels.copy(order="K") if result is voxels else result
            is_ringing = (background - amplitude < channel) & (channel < background + amplitude)
            result[..., index][is_ringing] = background
    return result


def _detect_ringing(channel: NDArray) -> tuple[float, float] | None:
    """Return the background value and an upper bound on the ringing amplitude, or None."""
    samples = _sample_border(channel), channel[_get_subsample_slices(channel.shape)]
    border, interior = (values[np.isfinite(values)].astype(np.float64) for values in samples)
    if not len(border) or not len(interior):
        return None
    background = np.sort(border)[len(border) // 2]
    offsets = interior[interior != background] - background
    magnitudes = np.sort(np.abs(offsets))
    tolerance = _BORDER_TOLERANCE * magnitudes[int(0.99 * len(offsets))] if len(offsets) else 0
    if np.mean(np.abs(border - background) < tolerance) < _MIN_BORDER_FRACTION:
        return None
    amplitude = _MAX_RINGING_AMPLITUDE * np.median(magnitudes[magnitudes > tolerance])
    counts = np.histogram(offsets, [-amplitude, 0, amplitude])[0]
    return (background, amplitude) if counts.min() > _MIN_RINGING_FRACTION * len(offsets) else None


def _get_subsample_slices(shape: tuple[int, ...]) -> Box:
    return tuple(slice(None, None, max(1, length // 12)) for length in shape)


def _sample_border(channel: NDArray) -> NDArray:
    slices = _get_subsample_slices(channel.shape)
    faces = [
        channel[(*slices[:axis], end, *slices[axis + 1 :])].ravel()
        for axis in range(3)
        for end in (0, -1)
        if channel.shape[axis] > 1 or channel.size == 1  # the border of a 2D image is its 4 edges
    ]
    return np.concatenate(faces)


def compute_foreground_mask(voxels: NDArray, backgrounds: list[float]) -> NDArray[np.bool_]:
    """Return the mask (x, y, z) of voxels at which any channel differs from its background value.

    `voxels`, of shape (x, y, z, n_channels), may have any strides. It is traversed in memory
    order, and the mask has the same memory layout.
    """
    strides = np.array(voxels.strides)
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides[:3])
    order = np.argsort(-np.abs(strides[:3]), kind="stable")
    stored = voxels[flips].transpose(*order, 3)
    mask = np.zeros(stored.shape[:3], dtype=bool)

    row_length = stored.shape[2]
    dtype = np.result_type(stored, np.float32)  # represents every stored value exactly
    n_interleaved = len(backgrounds) if stored.flags.c_contiguous else 1
    for start in range(0, len(backgrounds), n_interleaved):
        channels = slice(start, start + n_interleaved)
        background_row = np.tile(backgrounds[channels], row_length).astype(dtype)
        rows = np.ascontiguousarray(stored[..., channels]).reshape(-1, len(background_row))
        rows.flags.writeable = False  # so that the kernel compiles once per dtype
        _fill_foreground_mask(rows, background_row, mask.reshape(-1, row_length))
    return mask.transpose(np.argsort(order))[flips]


def fill_holes(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Add the voxels that have foreground on both sides along every axis longer than 1.

    This fills every enclosed hole and is much faster than a flood fill. The result is C-contiguous.
    """
    mask = np.ascontiguousarray(mask)
    filled = np.ones_like(mask)
    for axis, length in enumerate(mask.shape):
        if length > 1:
            shape = (int(np.prod(mask.shape[:axis])), length, -1)
            _clear_line_ends(mask.reshape(shape), filled.reshape(shape))
    return filled


@kernel
def _fill_foreground_mask(rows: NDArray, background_row: NDArray, mask: NDArray[np.bool_]) -> None:
    """Set `mask` where `rows`, whose channels are interleaved, differs from `background_row`."""
    n_channels = rows.shape[1] // mask.shape[1]
    differs = np.empty(rows.shape[1], dtype=np.bool_)
    for row_index in range(len(rows)):
        row, mask_row = rows[row_index], mask[row_index]
        any_differs = False
        for j in range(len(row)):  # branchless, so that it is vectorized
            differs[j] = (row[j] != background_row[j]) & np.isfinite(row[j])
            any_differs |= differs[j]
        if n_channels == 1 and any_differs:
            for i in range(len(mask_row)):
                mask_row[i] |= differs[i]
        elif any_differs:
            for i in range(len(mask_row)):
                for channel in range(n_channels):
                    if differs[i * n_channels + channel]:
                        mask_row[i] = True
                        break


@kernel
def _clear_line_ends(mask: NDArray[np.bool_], filled: NDArray[np.bool_]) -> None:
    """Clear `filled` before the first and after the last True value of `mask` along axis 1."""
    n_outer, length, n_inner = mask.shape
    cumulative_any = np.empty(n_inner, dtype=np.bool_)
    for i in range(n_outer):
        for start, stop, step in ((0, length, 1), (length - 1, -1, -1)):
            cumulative_any[:] = False
            for j in range(start, stop, step):
                if n_inner == 1:
                    if mask[i, j, 0]:
                        break
                    filled[i, j, 0] = False
                    continue
                for k in range(n_inner):
                    cumulative_any[k] |= mask[i, j, k]
                    filled[i, j, k] &= cumulative_any[k]
