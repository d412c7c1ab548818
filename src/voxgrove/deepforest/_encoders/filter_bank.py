"""A fixed bank of edge and ridge filters: early layers that require no training data."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# By the number of spatial axes.
_MAX_CELLS = {2: 100, 3: 400}
_CONVOLUTIONS = {2: functional.conv2d, 3: functional.conv3d}
_AVERAGE_POOLS: dict[int, Callable[..., Tensor]] = {
    2: functional.adaptive_avg_pool2d,
    3: functional.adaptive_avg_pool3d,
}
_MAX_POOLS = {2: functional.adaptive_max_pool2d, 3: functional.adaptive_max_pool3d}
MEMORY_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


class FilterBank(nn.Module):
    """Computes intensity, edge and ridge features at several scales, for the cells of a grid.

    For each channel, the features are the cell's mean, maximum and minimum, and at each scale the
    first and second differences along the axes and main diagonals. Positive and negative responses
    are averaged separately, to distinguish a dark lesion on a bright background from the reverse.
    """

    kernels: Tensor

    def __init__(self, spatial_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.grid_shape, self.n_scales = spatial_shape, 1
        while math.prod(self.grid_shape) > _MAX_CELLS[len(spatial_shape)] or self.n_scales == 1:
            self.grid_shape, self.n_scales = _halve_shape(self.grid_shape), self.n_scales + 1
        self.register_buffer("kernels", _create_difference_kernels(len(spatial_shape)))

    @property
    def n_maps(self) -> int:
        """The number of output maps per input channel."""
        return 3 + 2 * len(self.kernels) * self.n_scales

    def forward(self, images: Tensor) -> Tensor:
        """Map (n_images, n_channels, *spatial_shape) to (n_images, n_all_maps, *grid_shape)."""
        n_images, grid = len(images), self.grid_shape
        average_pool, max_pool = _AVERAGE_POOLS[len(grid)], _MAX_POOLS[len(grid)]
        images = images.flatten(0, 1)[:, None]
        maps = [average_pool(images, grid), max_pool(images, grid), max_pool(-images, grid)]
        maps.append(self._apply_filters(images, stride=1))
        for _ in range(1, self.n_scales):
            # After smoothing, a stride of 2 loses little information.
            maps.append(self._apply_filters(_smooth_images(images), stride=2))
            images = average_pool(images, _halve_shape(images.shape[2:]))
        return torch.cat(maps, dim=1).reshape(n_images, -1, *grid)

    def _apply_filters(self, images: Tensor, stride: int) -> Tensor:
        n_dims = len(self.grid_shape)
        kernels = self.kernels.to(memory_format=MEMORY_FORMATS[n_dims])
        responses = _CONVOLUTIONS[n_dims](_pad_images(images), kernels, stride=stride)
        signed = _AVERAGE_POOLS[n_dims](responses, self.grid_shape)
        absolute = _AVERAGE_POOLS[n_dims](responses.abs_(), self.grid_shape)
        # The square root prevents a few strong edges from dominating the texture.
        return torch.cat((absolute + signed, absolute - signed), dim=1).clamp_min(0).sqrt()


def _create_difference_kernels(n_dims: int) -> Tensor:
    """Return first and second differences, of shape (n_kernels, 1, 3, ...)."""
    diagonals = [(1, *signs) for signs in itertools.product((1, -1), repeat=n_dims - 1)]
    directions = [*torch.eye(n_dims, dtype=torch.int64).tolist(), *diagonals]
    kernels = torch.zeros(len(directions), 2, *[3] * n_dims)
    for (edge, ridge), direction in zip(kernels, directions, strict=True):
        forward, backward = (
            tuple(1 + offset for offset in direction),
            tuple(1 - offset for offset in direction),
        )
        edge[forward], edge[backward] = 1, -1
        ridge[forward], ridge[(1,) * n_dims], ridge[backward] = 1, -2, 1
    return kernels.flatten(0, 1)[:, None]


def _smooth_images(images: Tensor) -> Tensor:
    """Convolve with the kernel [1, 2, 1] / 4 along each spatial axis."""
    smoothed = _pad_images(images)
    for axis, size in enumerate(images.shape[2:], start=2):
        left, center, right = (smoothed.narrow(axis, start, size) for start in range(3))
        smoothed = (left + right) / 4 + center / 2
    return smoothed


def _pad_images(images: Tensor) -> Tensor:
    return functional.pad(images, (1, 1) * (images.ndim - 2), mode="replicate")


def _halve_shape(spatial_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // 2) for size in spatial_shape)
