"""Validation of X, and its conversion to standardized float32 tensors with channels first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

from voxgrove._utils.limits import MAX_CROP_VALUES

ChannelAxis = int | Literal["auto"] | None

_MAX_CHANNELS = 4  # the maximum length of a channel axis that channel_axis="auto" detects
# By the number of axes of X. Each choice leaves 2 or 3 spatial axes.
_VALID_CHANNEL_AXES: dict[int, list[int | None]] = {3: [None], 4: [None, 1, 3], 5: [1, 4]}
MAX_Z_SCORE = 1e4  # inputs are clipped to this, which keeps all activations finite
_CHUNK_SIZE = 256  # samples converted to float64 at a time
_MAX_PATIENT_FRACTION, _MAX_PATIENT_SAMPLES = 0.1, 4  # a value beyond both may be a weight


def bind_fit_arguments(args: tuple[Any, ...], groups: Any, sample_weight: Any) -> tuple[Any, Any]:
    """Return `groups` and `sample_weight`, either of which may be in the positional `args`."""
    keywords = groups, sample_weight
    if len(args) > len(keywords) or any(value is not None for value in keywords[: len(args)]):
        raise TypeError("fit got several values for groups or sample_weight. Pass them by keyword.")
    groups, sample_weight = *args, *keywords[len(args) :]
    if args and sample_weight is None and np.asarray(groups).dtype.kind in "biuf":
        count = np.unique(groups, return_counts=True)[1].max(initial=0)
        if count > max(_MAX_PATIENT_FRACTION * np.size(groups), _MAX_PATIENT_SAMPLES):
            raise ValueError(
                f"The third argument of fit has one value for {count} of {np.size(groups)} "
                "samples. Pass patient IDs as groups=, and weights as sample_weight=."
            )
    return groups, sample_weight


def as_array_like(X: Any) -> Any:
    """Convert torch tensors to arrays, and reject a list of crops with different shapes."""
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu()
        return (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    is_object_vector = isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1
    if not (isinstance(X, list | tuple) or is_object_vector):
        return X
    crops = [as_array_like(crop) for crop in X]
    for index, crop in enumerate(crops):
        if np.shape(crop) != np.shape(crops[0]):
            raise ValueError(
                f"All samples must have the same shape, but X[0] has {np.shape(crops[0])} and "
                f"X[{index}] has {np.shape(crop)}. Crop or resample them to one size."
            )
    return crops


def check_sample_weight(sample_weight: ArrayLike | None, n_samples: int) -> NDArray[np.float64]:
    """Return one weight per sample, scaled so that the largest is 1."""
    if sample_weight is None:
        return np.ones(n_samples)
    weights = check_array(
        sample_weight,
        input_name="sample_weight",
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
    )
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have the shape ({n_samples},); got {weights.shape}.")
    if not weights.any():
        raise ValueError("All sample weights are zero; sample_weight must have a positive value.")
    return weights / weights.max()


def get_channel_axis(X: Any, sample_shape: tuple[int, ...], requested: ChannelAxis) -> ChannelAxis:
    """Return `requested`, but -1 instead of "auto" if `LesionCropper` has added channels to `X`."""
    has_channels = getattr(X, "attrs", {}).get("channels_last_shape") == sample_shape
    return -1 if requested == "auto" and has_channels else requested


def resolve_channel_axis(shape: tuple[int, ...], channel_axis: ChannelAxis) -> int | None:
    """Return the channel axis of an X of this `shape`, or None. For a flat X, it is axis 1."""
    n_axes = len(shape)
    if n_axes > 5 or 0 in shape:
        raise ValueError(f"X must be flat or contain 2D or 3D images; got the shape {shape}.")
    if math.prod(shape[1:]) > MAX_CROP_VALUES:
        raise ValueError(f"X must have at most {MAX_CROP_VALUES:,} values per sample; got {shape}.")
    if n_axes == 2:
        return 1
    valid_axes = _VALID_CHANNEL_AXES[n_axes]
    if channel_axis == "auto":
        candidates = [axis for axis in valid_axes if axis and shape[axis] <= _MAX_CHANNELS]
        if len(candidates) > 1 or not (candidates or None in valid_axes):
            raise ValueError(
                f"channel_axis='auto' is ambiguous for X of shape {shape}. "
                "Set channel_axis to 1 (first), -1 (last) or None (no channel axis)."
            )
        return candidates[0] if candidates else None
    axis = channel_axis + n_axes if channel_axis is not None and channel_axis < 0 else channel_axis
    if axis not in valid_axes:
        raise ValueError(
            f"channel_axis={channel_axis} is invalid for X of shape {shape}; expected 1 (first), "
            "-1 (last) or None, such that 2 or 3 spatial axes remain."
        )
    return axis


@dataclass(frozen=True)
class Standardizer:
    """Standardizes each channel with training set statistics, which preserves absolute intensity.

    Attributes
    ----------
    sample_shape : tuple of int
        ``X.shape[1:]``, in the axis order of X.
    mean, std : ndarray of shape (n_channels, 1, ...)
    """

    sample_shape: tuple[int, ...]
    channel_axis: int | None
    mean: NDArray[np.float64]
    std: NDArray[np.float64]

    @classmethod
    def fit(cls, X: NDArray[Any], channel_axis: ChannelAxis) -> Self:
        """Resolve the channel axis of the training set, and compute the channel statistics."""
        axis = resolve_channel_axis(X.shape, channel_axis)
        mean = _average_by_channel(_iter_chunks(X, axis))
        std = np.sqrt(_average_by_channel((chunk - mean) ** 2 for chunk in _iter_chunks(X, axis)))
        if not np.isfinite(std).all():
            raise ValueError("The variance of X overflows float64. Rescale X.")
        is_constant = std <= 1e-12 * np.abs(mean)  # the variation is only rounding error
        return cls(X.shape[1:], axis, mean, np.where(is_constant, 1.0, std))

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of a standardized sample, channels first."""
        shape = list(self.sample_shape)
        return 1 if self.channel_axis is None else shape.pop(self.channel_axis - 1), *shape

    def check_shape(self, X: Any) -> None:
        """Reject samples of a different shape. If both shapes are flat, scikit-learn checks it."""
        shape = (len(X), *np.shape(X[0])) if isinstance(X, list) and X else getattr(X, "shape", ())
        expected = self.sample_shape
        if shape and shape[1:] != expected and (len(expected) > 1 or len(shape) > 2):
            raise ValueError(
                f"X has shape {shape}, so its samples have shape {shape[1:]}, but the forest was "
                f"fitted on samples of shape {expected}."
            )

    def summarize_channels(self, X: NDArray[Any]) -> NDArray[np.float64]:
        """Return the mean and the range of each channel, of shape (2, n_samples, n_channels)."""
        chunks = (c.reshape(*c.shape[:2], -1) for c in _iter_chunks(X, self.channel_axis))
        return np.concatenate([(c.mean(axis=2), np.ptp(c, axis=2)) for c in chunks], axis=1)

    def transform(self, X: NDArray[Any]) -> torch.Tensor:
        """Return a new float32 tensor of shape (n_samples, n_channels, *spatial_shape)."""
        chunks = (
            ((chunk - self.mean) / self.std).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
            for chunk in _iter_chunks(X, self.channel_axis)
        )
        return torch.from_numpy(np.concatenate([chunk.astype(np.float32) for chunk in chunks]))


def _iter_chunks(X: NDArray[Any], channel_axis: int | None) -> Iterator[NDArray[np.float64]]:
    """Yield contiguous float64 chunks, so that sums do not depend on the dtype or layout of X."""
    X = X[:, None] if channel_axis is None else np.moveaxis(X, channel_axis, 1)
    for start in range(0, len(X), _CHUNK_SIZE):
        yield np.ascontiguousarray(X[start : start + _CHUNK_SIZE], dtype=np.float64)


def _average_by_channel(chunks: Iterator[NDArray[np.float64]]) -> NDArray[np.float64]:
    by_sample = [chunk.mean(axis=tuple(range(2, chunk.ndim)), keepdims=True) for chunk in chunks]
    return np.concatenate(by_sample).mean(axis=0)
