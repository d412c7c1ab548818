"""Sources of training batches. Augmentations are sampled once, and stored on the device."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from voxgrove.deepforest._data.augmentation import Augmentation, apply_transforms
from voxgrove.deepforest._encoders.views import NetworkInputs, View
from voxgrove.deepforest._training.threads import TorchThreadPool

_N_TRANSFORMS = 4096  # presampled; each can be combined with any sample
_MIN_COPIES, _MAX_COPIES, _MAX_STORED_VALUES = 4, 24, 2**27


class BatchSource:
    """Batches without augmentation. In every subclass, `inputs` are the unaugmented samples."""

    def __init__(self, inputs: NetworkInputs, n_augmentations: int = 1) -> None:
        self.inputs, self.n_augmentations = inputs, n_augmentations

    def get_batch(self, rows: Tensor, augmentations: Tensor) -> Tensor:
        """Return sample ``rows[i]`` under augmentation ``augmentations[i]``, with covariates."""
        return self.inputs.append_covariates(self._augment_rows(rows, augmentations), rows)

    def _augment_rows(self, rows: Tensor, augmentations: Tensor) -> Tensor:
        return self.inputs.values[rows]


class AffineBatchSource(BatchSource):
    """Images that are transformed when a batch is requested."""

    def __init__(self, inputs: NetworkInputs, augmentation: Augmentation, rng: np.random.Generator):
        super().__init__(inputs, _N_TRANSFORMS)
        transforms = augmentation.draw(_N_TRANSFORMS, inputs.values.shape[2:], rng)
        self.transforms = [tensor.to(inputs.device) for tensor in transforms]

    def _augment_rows(self, rows: Tensor, augmentations: Tensor) -> Tensor:
        transforms = (tensor[augmentations] for tensor in self.transforms)
        return apply_transforms(self.inputs.values[rows], *transforms)


class NoiseBatchSource(BatchSource):
    """Vectors with additive Gaussian noise, which regularizes like a ridge penalty."""

    def __init__(self, inputs: NetworkInputs, scale: float, rng: np.random.Generator):
        n_samples, n_features = inputs.values.shape
        super().__init__(inputs, min(_N_TRANSFORMS, math.ceil(_MAX_STORED_VALUES / 4 / n_features)))
        noise = rng.standard_normal((self.n_augmentations, n_features), dtype=np.float32)
        noise *= scale * math.sqrt(min(1, n_features / n_samples))
        self.noise = torch.from_numpy(noise).to(inputs.device)

    def _augment_rows(self, rows: Tensor, augmentations: Tensor) -> Tensor:
        return self.inputs.values[rows] + self.noise[augmentations]


class PrecomputedBatchSource(BatchSource):
    """Augmented copies of the images, which are encoded once for all trees of a view.

    `copies` is float16 of shape (n_copies, n_samples, *spatial_shape, n_channels), because
    convolutions are faster with channels last.
    """

    def __init__(self, inputs: NetworkInputs, copies: Tensor):
        super().__init__(inputs, len(copies))
        self.copies = copies

    def _augment_rows(self, rows: Tensor, augmentations: Tensor) -> Tensor:
        return self.copies[augmentations, rows].float().movedim(-1, 1)


def create_batch_source(
    encoded: NetworkInputs,
    inputs: NetworkInputs,
    view: View,
    augmentation: Augmentation | None,
    rng: np.random.Generator,
    threads: TorchThreadPool,
) -> BatchSource:
    """Create the batch source for `encoded`, which is the result of applying `view` to `inputs`."""
    if augmentation is None:
        return BatchSource(encoded)
    if encoded.values.ndim == 2:
        return NoiseBatchSource(encoded, augmentation.noise, rng)
    if view.encoder is None:
        return threads.run_task(AffineBatchSource, encoded, augmentation, rng)

    images, shape = inputs.values, encoded.values.movedim(1, -1).shape
    n_copies = int(np.clip(_MAX_STORED_VALUES // shape.numel(), _MIN_COPIES, _MAX_COPIES))
    allocate = partial(torch.empty, dtype=torch.half, device=images.device)
    copies = threads.run_task(allocate, n_copies, *shape)  # outside the caller's inference_mode
    for copy in copies:
        transforms = threads.run_task(augmentation.draw, len(images), images.shape[2:], rng)
        chunks = (tensor.to(images.device).split(64) for tensor in (images, *transforms))
        augmented = threads.run_task(torch.cat, list(threads.map(apply_transforms, *chunks)))
        values = view.encode_inputs(replace(inputs, values=augmented), threads).values
        threads.run_task(copy.copy_, values.movedim(1, -1))
    return PrecomputedBatchSource(encoded, copies)
