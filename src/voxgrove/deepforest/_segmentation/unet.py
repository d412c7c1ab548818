"""A small 2D or 3D U-Net whose convolutions all run at half resolution or below."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

_BACKGROUND_BIAS = 2.0  # the initial logit of class 0, which is the most frequent one


class UNet(nn.Module):
    """Maps images (n, n_channels, *shape) to logits (n, n_classes, *shape).

    Each block of 2**n_dims voxels enters as channels, and the head predicts all of its voxels.
    This loses no detail, and avoids narrow full-resolution layers, which are memory-bound on a
    CPU. Every axis of `shape` must be a multiple of ``2**len(widths)``.

    Parameters
    ----------
    n_dims : {2, 3}
    n_channels, n_classes : int
    widths : sequence of int
        The number of feature maps at each level.
    batch_norm : bool
        False builds the layers of a network after `fuse_batch_norm`.
    """

    def __init__(
        self, n_dims: int, n_channels: int, n_classes: int, widths: Sequence[int], batch_norm: bool
    ) -> None:
        super().__init__()
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if n_dims == 2 else (nn.Conv3d, nn.BatchNorm3d)

        def create_block(n_inputs: int, n_outputs: int, stride: int = 1) -> nn.Sequential:
            size, padding = (3, 1) if stride == 1 else (stride, 0)
            layer = conv(n_inputs, n_outputs, size, stride, padding, bias=not batch_norm)
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            normalization = norm(n_outputs) if batch_norm else nn.Identity()
            return nn.Sequential(layer, normalization, nn.ReLU(inplace=True))

        self.encoders = nn.ModuleList([create_block(n_channels * 2**n_dims, widths[0])])
        for fine, coarse in pairwise(widths):
            blocks = create_block(fine, coarse, stride=2), create_block(coarse, coarse)
            self.encoders.append(nn.Sequential(*blocks))
        self.bottleneck = create_block(widths[-1], widths[-1])
        self.projections = nn.ModuleList(
            nn.Linear(coarse, fine) for fine, coarse in pairwise(widths)
        )
        self.decoders = nn.ModuleList(create_block(width, width) for width in widths[:-1])
        self.head = nn.Linear(widths[0], n_classes * 2**n_dims)
        nn.init.zeros_(self.head.bias)
        nn.init.constant_(self.head.bias[: 2**n_dims], _BACKGROUND_BIAS)
        layout = torch.channels_last if n_dims == 2 else torch.channels_last_3d
        self.to(memory_format=layout)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of each voxel."""
        maps, skips = _move_space_to_channels(images).movedim(-1, 1), []
        for encoder in self.encoders:
            skips.append(maps := encoder(maps))
        maps = self.bottleneck(maps)
        for level in reversed(range(len(self.decoders))):
            # A 1x1 convolution would be slower, and would return its channels first.
            projected = self.projections[level](maps.movedim(1, -1)).movedim(-1, 1)
            upsampled = interpolate(projected, scale_factor=2)
            maps = self.decoders[level](upsampled + skips[level])
        return _move_channels_to_space(self.head(maps.movedim(1, -1)))

    def fuse_batch_norm(self) -> "UNet":
        """Return a copy for inference, with each normalization folded into its convolution."""
        fused = copy.deepcopy(self).eval()
        for block in fused.modules():
            if isinstance(block, nn.Sequential) and isinstance(block[-1], nn.ReLU):
                block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()  # type: ignore[arg-type, type-var]
        return fused


def _move_space_to_channels(images: Tensor) -> Tensor:
    """Reshape (n, c, 2x, 2y, ...) to (n, x, y, ..., c * 2 * 2 * ...)."""
    n_images, n_channels, *shape = images.shape
    blocks = images.reshape(n_images, n_channels, *(n for size in shape for n in (size // 2, 2)))
    blocks = blocks.permute(0, *range(2, blocks.ndim, 2), *range(1, blocks.ndim, 2))
    return blocks.flatten(1 + len(shape))


def _move_channels_to_space(maps: Tensor) -> Tensor:
    """Invert `_move_space_to_channels`."""
    n_images, *shape, _ = maps.shape
    n_dims = len(shape)
    blocks = maps.reshape(n_images, *shape, -1, *[2] * n_dims)
    axes = (axis for i in range(1, 1 + n_dims) for axis in (i, i + n_dims + 1))
    blocks = blocks.permute(0, 1 + n_dims, *axes)
    return blocks.reshape(n_images, -1, *(2 * size for size in shape))
