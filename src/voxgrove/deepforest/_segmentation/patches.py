"""Training cases at the resolution of the networks, and random augmented patches of them."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from voxgrove.deepforest._segmentation.config import BATCH_SIZES, PATCH_SIZES, NetworkConfig
from voxgrove.deepforest._segmentation.inputs import stack_adjacent_slices

# The probabilities that a patch is centered near the foreground, near an error, or anywhere.
_CENTER_PROBABILITIES = 0.35, 0.3, 0.35
_MAX_SHIFT = 0.3  # of the patch size, between the chosen cell and the center
_MAX_OVERHANG = 0.15  # of the patch size, beyond the image
_MAX_ROTATION = np.radians(15)  # in each plane
_MAX_LOG_ZOOM = 0.15
_INTENSITY_STD = 0.15  # of the offset and the log gain, in standard deviations of the image
_LOCATION_DROPOUT = 0.3  # so that a network also finds what the coarse stages missed


class DownsampledCase(NamedTuple):
    """A training case on the grid of the networks.

    Attributes
    ----------
    image : ndarray of shape (n_channels + 1, x, y, z)
        See `compute_inputs`.
    labels : ndarray of shape (x, y, z)
        Class indices, and -1 for unlabeled cells.
    foreground, errors : ndarray of shape (n, 3)
        Samples of the foreground cells, and of the cells that were misclassified out of bag.
    """

    image: NDArray[np.float16]
    labels: NDArray[np.int16]
    foreground: NDArray[np.intp]
    errors: NDArray[np.intp]


class PatchSampler:
    """Samples batches of patches from `cases` on a `device`.

    Patches are rotated, zoomed, and mirrored along the axes in the boolean mask `mirror_axes`.
    """

    def __init__(
        self,
        cases: Sequence[DownsampledCase],
        config: NetworkConfig,
        mirror_axes: NDArray[np.bool_],
        seed: int,
        device: torch.device,
    ) -> None:
        self._cases, self._config, self._rng = cases, config, np.random.default_rng(seed)
        self._tensors = [[torch.asarray(a, device=device) for a in case[:2]] for case in cases]
        self._mirror_axes = mirror_axes[np.arange(3) != config.slice_axis]
        self._size = PATCH_SIZES[config.n_dims]
        edge = torch.arange(self._size, device=device) - (self._size - 1) / 2
        self._offsets = torch.stack(torch.meshgrid([edge] * config.n_dims, indexing="ij"), dim=-1)

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        """Return inputs of shape (n, n_inputs, *patch_shape), and labels (n, *patch_shape)."""
        indices = self._rng.integers(len(self._cases), size=BATCH_SIZES[self._config.n_dims])
        inputs, labels = zip(*map(self._sample_patch, indices), strict=True)
        return torch.stack(inputs), torch.stack(labels)

    def _sample_patch(self, index: int) -> tuple[Tensor, Tensor]:
        config, (image, labels) = self._config, self._tensors[index]
        center = self._sample_center(self._cases[index])
        if config.slice_axis is not None:
            position = round(center[config.slice_axis])
            labels = labels.select(config.slice_axis, position)
            center = np.delete(center, config.slice_axis)

        # Only the box that the patch covers is converted to float32.
        matrix = self._sample_matrix()
        radius = np.abs(matrix).sum(axis=1) * self._size / 2 + 1
        start = np.maximum(center - radius, 0).astype(int)
        shape = np.minimum(center + radius + 1, labels.shape).astype(int) - start
        box = tuple(map(slice, start, start + shape))
        # grid_sample takes coordinates from -1 to 1, with the last axis first.
        affine = np.vstack((matrix.T, center - start + 0.5 - shape / 2)) * 2 / shape
        transform = self._offsets.new_tensor(affine[:, ::-1].copy())
        grid = (self._offsets @ transform[:-1] + transform[-1])[None]
        if config.slice_axis is None:
            image = image[None, :, *box]
        else:
            region = *box[: config.slice_axis], slice(None), *box[config.slice_axis :]
            image = stack_adjacent_slices(image[:, *region], torch.tensor([position]), config)
        image, labels = image.float(), labels[None, None, *box].float()
        inputs = grid_sample(image, grid, padding_mode="border", align_corners=False)[0]
        labels = grid_sample(labels + 1, grid, "nearest", align_corners=False)[0, 0] - 1

        log_gain, offset = self._rng.normal(0, _INTENSITY_STD, (2, config.n_channels))
        has_location = self._rng.random() >= _LOCATION_DROPOUT
        change = np.tile([[*np.exp(log_gain), has_location], [*offset, 0]], config.n_slices)
        gains, offsets = inputs.new_tensor(change).view(2, -1, *[1] * config.n_dims)
        return offsets.addcmul(inputs, gains), labels

    def _sample_center(self, case: DownsampledCase) -> NDArray[np.float64]:
        rng, last = self._rng, np.array(case.labels.shape) - 1
        size = self._size * (np.arange(3) != self._config.slice_axis)
        cells = (case.foreground, case.errors, ())[rng.choice(3, p=_CENTER_PROBABILITIES)]
        center = rng.uniform(-0.5, last + 0.5)
        if len(cells):
            center = cells[rng.integers(len(cells))] + size * rng.uniform(-1, 1, 3) * _MAX_SHIFT
        margin = np.minimum(size * (0.5 - _MAX_OVERHANG), last / 2)
        return center.clip(margin, last - margin)

    def _sample_matrix(self) -> NDArray[np.float64]:
        """Sample a linear map from patch coordinates to image coordinates."""
        rng, n_dims = self._rng, self._config.n_dims
        log_zoom = _MAX_LOG_ZOOM * (rng.uniform(-1, 1) + rng.uniform(-0.5, 0.5, n_dims))
        signs = np.where(self._mirror_axes, rng.choice([-1, 1], n_dims), 1)
        matrix = np.diag(signs * np.exp(log_zoom))
        for plane in map(list, combinations(range(n_dims), 2)):
            angle = rng.uniform(-_MAX_ROTATION, _MAX_ROTATION)
            cos, sin = np.cos(angle), np.sin(angle)
            matrix[:, plane] = matrix[:, plane] @ [[cos, -sin], [sin, cos]]
        return matrix
