"""Views: the input representation of a tree, either the pixels or a frozen encoder's features."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from voxgrove.deepforest._data.validation import MAX_Z_SCORE
from voxgrove.deepforest._encoders.backbones import Backbone
from voxgrove.deepforest._encoders.filter_bank import FilterBank
from voxgrove.deepforest._training.threads import TorchThreadPool

VIEW_NAMES = "pixels", "filters", "backbone"

INFERENCE_BATCH_SIZE = 16
_BACKBONE_BATCH_SIZE = 4
_FILTER_BATCH_PIXELS = 2**16  # small enough for the filter responses to fit in the CPU cache


@dataclass(frozen=True)
class NetworkInputs:
    """Samples with covariates. Indexing appends the covariates as constant channels.

    Attributes
    ----------
    values : Tensor of shape (n_samples, n_channels, *spatial_shape)
    covariates : Tensor of shape (n_samples, n_covariates)
    """

    values: Tensor
    covariates: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return self.append_covariates(self.values[rows], rows)

    @property
    def device(self) -> torch.device:
        """The device of both tensors."""
        return self.values.device

    def to(self, device: torch.device | str) -> "NetworkInputs":
        """Return the inputs on `device`."""
        return NetworkInputs(self.values.to(device), self.covariates.to(device))

    def append_covariates(self, values: Tensor, rows: Tensor | slice) -> Tensor:
        """Append the covariates of `rows` to the `values` of these rows, which may be augmented."""
        n_covariates, (n_channels, *shape) = self.covariates.shape[1], values.shape[1:]
        if not n_covariates:
            return values
        # Without scaling, one covariate would have a negligible effect among hundreds of channels.
        scale = max(1, math.sqrt(n_channels / n_covariates) / 2)
        channels = (scale * self.covariates[rows]).reshape(-1, n_covariates, *[1] * len(shape))
        return torch.cat((values, channels.expand(-1, -1, *shape)), dim=1)


def forward_in_batches(
    layers: Sequence[nn.Module],
    inputs: Tensor | NetworkInputs,
    rows: NDArray[np.integer] | None = None,
    batch_size: int = INFERENCE_BATCH_SIZE,
) -> Tensor:
    """Apply frozen `layers` in sequence to ``inputs[rows]``, in float32.

    torch selects kernels by batch size, and they round differently. The last batch is padded to
    `batch_size`, so that a sample's outputs, and hence its path, do not depend on other samples.
    """
    rows = np.arange(len(inputs)) if rows is None else rows
    padded_rows = rows.take(np.arange(len(rows) + -len(rows) % batch_size), mode="clip")
    batches = torch.from_numpy(padded_rows).to(inputs.device).split(batch_size)
    outputs = [reduce(lambda x, layer: layer(x), layers, inputs[batch]) for batch in batches]
    return torch.cat(outputs)[: len(rows)]


@dataclass(frozen=True)
class View:
    """An encoder, or None for the pixels, and the scaling of its outputs. Trees share views.

    `mean` and `std` are the statistics of each output channel over the training set.
    """

    encoder: nn.Module | None
    batch_size: int = INFERENCE_BATCH_SIZE
    mean: Tensor | float = 0.0
    std: Tensor | float = 1.0

    @classmethod
    def from_name(cls, name: str, images: Tensor, backbone: str | os.PathLike | None) -> "View":
        """Create one of `VIEW_NAMES` for the training `images`, without scaling."""
        if name == "filters":
            size = min(INFERENCE_BATCH_SIZE, max(1, _FILTER_BATCH_PIXELS // images[0].numel()))
            return cls(FilterBank(tuple(images.shape[2:])), size)
        if name == "backbone" and backbone is not None:
            size = _BACKBONE_BATCH_SIZE if images.ndim == 4 else 1
            return cls(Backbone.from_pretrained(backbone, images), size)
        return cls(None)

    def fit_scaling(self, encoded: NetworkInputs) -> tuple["View", NetworkInputs]:
        """Return the view that standardizes the `encoded` training set, and the scaled samples."""
        if self.encoder is None:
            return self, encoded
        axes = 0, *range(2, encoded.values.ndim)
        std, mean = torch.std_mean(encoded.values, axes, correction=0, keepdim=True)
        std = torch.where(std > 1e-4, std, 1)  # smaller values are rounding errors
        view = replace(self, mean=mean.cpu(), std=std.cpu())
        return view, replace(encoded, values=view._scale_values(encoded.values))

    def encode_inputs(self, inputs: NetworkInputs, threads: TorchThreadPool) -> NetworkInputs:
        """Encode and scale standardized images, which must be on the encoder's device."""
        if self.encoder is None:
            return inputs
        layers = [self.encoder]

        def encode_chunk(images: Tensor) -> Tensor:
            return self._scale_values(forward_in_batches(layers, images, None, self.batch_size))

        chunks = threads.map(encode_chunk, inputs.values.split(4 * self.batch_size))
        return replace(inputs, values=threads.run_task(torch.cat, list(chunks)))

    def move_encoder(self, device: torch.device | str) -> None:
        """Move the encoder to `device`, in place."""
        if self.encoder is not None:
            self.encoder.to(device)

    def _scale_values(self, values: Tensor) -> Tensor:
        mean, std = (torch.as_tensor(x).to(values) for x in (self.mean, self.std))
        return ((values - mean) / std).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)
