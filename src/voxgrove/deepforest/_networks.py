"""The architectures of the node networks.

Each is built from the `shape` of one sample, channels first: (channels, height, width),
(channels, depth, height, width), or (n_features,) for flat data.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from voxgrove.deepforest._encoders.filter_bank import MEMORY_FORMATS

Shape = tuple[int, ...]

_GLOBAL_RNG_LOCK = threading.Lock()


class NodeNetwork(nn.Module):
    """A network in three parts: ``head(top(trunk(samples)))``.

    A factory, ``network(shape, n_outputs)``, returns a new one at each call. `shape` is that of one
    sample, channels first, with a constant channel for each column of covariates. Weights that the
    factory freezes remain frozen. On a GPU, networks with data-dependent control flow are trained
    sequentially.

    Parameters
    ----------
    trunk : Module
        The early layers, which all nodes of a tree may share.
    top : Module
        Maps the trunk's output to the split features, of shape (n_samples, n_features).
    head : Linear
        Maps the features to the outputs, before any softmax.
    """

    _frozen_names: tuple[str, ...] = ()  # the names of the weights that the factory froze

    def __init__(self, trunk: nn.Module, top: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.trunk = trunk
        self.top = top
        self.head = head

    def forward(self, samples: Tensor) -> Tensor:
        """Map samples of shape (n_samples, ...) to outputs of shape (n_samples, n_outputs)."""
        return self.head(self.top(self.trunk(samples)))

    def spawn(self, share_trunk: bool) -> "NodeNetwork":
        """Return a trainable copy for a child node. A shared trunk stays frozen and uncopied."""
        child = copy.deepcopy(self, {id(self.trunk): self.trunk} if share_trunk else {})
        for name, weights in child.named_parameters():
            if name not in self._frozen_names and not (share_trunk and name.startswith("trunk.")):
                weights.requires_grad_(True)
        return child


NetworkFactory = Callable[[Shape, int], NodeNetwork]


class ConvNet(NodeNetwork):
    """The paper's plain network, for 2D or 3D images.

    Each block is a 3x3 convolution, batch normalization, leaky ReLU and max pooling. Global average
    pooling and a linear layer follow.

    Parameters
    ----------
    shape : tuple of int
        The shape of one image, channels first.
    n_outputs : int
    widths : sequence of int, default=(16, 32, 64)
        The number of channels of each block.
    """

    def __init__(self, shape: Shape, n_outputs: int, widths: Sequence[int] = (16, 32, 64)) -> None:
        n_dims = _count_spatial_axes(shape)
        pooling = nn.MaxPool2d if n_dims == 2 else nn.MaxPool3d
        blocks = [
            nn.Sequential(_ConvBlock(n_dims, *channels), pooling(2, ceil_mode=True))
            for channels in pairwise((shape[0], *widths))
        ]
        super().__init__(*_split_blocks(blocks, widths[-1], n_outputs))


class ResNet(NodeNetwork):
    """The paper's residual network, for 2D or 3D images.

    Each block is five convolutions with residual connections, and then a strided convolution.
    Global average pooling and a linear layer follow.

    Parameters
    ----------
    shape : tuple of int
        The shape of one image, channels first.
    n_outputs : int
    widths : sequence of int, default=(16, 32, 64)
        The number of channels of each block.
    """

    def __init__(self, shape: Shape, n_outputs: int, widths: Sequence[int] = (16, 32, 64)) -> None:
        n_dims = _count_spatial_axes(shape)
        blocks = [
            nn.Sequential(
                _ConvBlock(n_dims, in_channels, width),  # changes the width, so no skip connection
                _ResidualBlock(_ConvBlock(n_dims, width, width), _ConvBlock(n_dims, width, width)),
                _ResidualBlock(_ConvBlock(n_dims, width, width), _ConvBlock(n_dims, width, width)),
                _ConvBlock(n_dims, width, width, stride=2),
            )
            for in_channels, width in pairwise((shape[0], *widths))
        ]
        super().__init__(*_split_blocks(blocks, widths[-1], n_outputs))


class StridedNet(NodeNetwork):
    """The default for pixels: five convolutions, whose cost is nearly independent of image size.

    A stem of strided convolutions first halves large images to at most 40**2 or 16**3 positions.
    """

    def __init__(self, shape: Shape, n_outputs: int) -> None:
        n_dims = _count_spatial_axes(shape)
        stem, channels, spatial_shape = [], shape[0], shape[1:]
        while math.prod(spatial_shape) > (40**2 if n_dims == 2 else 16**3):
            stem.append(_ConvBlock(n_dims, channels, 16, stride=2))
            channels, spatial_shape = 16, tuple(-(-size // 2) for size in spatial_shape)
        blocks = [
            nn.Sequential(*stem) if stem else _ConvBlock(n_dims, channels, 16),
            nn.Sequential(_ConvBlock(n_dims, 16, 32, stride=2), _ConvBlock(n_dims, 32, 32)),
            nn.Sequential(_ConvBlock(n_dims, 32, 64, stride=2), _ConvBlock(n_dims, 64, 64)),
        ]
        super().__init__(*_split_blocks(blocks, 64, n_outputs))


class FilterNet(NodeNetwork):
    """The default for the filter bank's maps: a pointwise convolution, and then a spatial one.

    The features are each channel's mean and maximum, for the extent and the presence of a pattern.
    """

    def __init__(self, shape: Shape, n_outputs: int) -> None:
        n_dims = _count_spatial_axes(shape)
        super().__init__(
            _ConvBlock(n_dims, shape[0], 32, kernel_size=1),
            nn.Sequential(_ConvBlock(n_dims, 32, 64, stride=n_dims - 1), _GlobalMeanMaxPool()),
            nn.Linear(128, n_outputs),
        )


class MLP(NodeNetwork):
    """Two hidden layers, for flat data. Images are flattened."""

    def __init__(self, shape: Shape, n_outputs: int, width: int = 64) -> None:
        super().__init__(
            nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width), nn.LeakyReLU()),
            nn.Sequential(nn.Linear(width, width), nn.LeakyReLU()),
            nn.Linear(width, n_outputs),
        )


NETWORKS: dict[str, NetworkFactory] = {
    "auto": StridedNet,
    "convnet": ConvNet,
    "resnet": ResNet,
    "mlp": MLP,
}


def build_network(
    factory: NetworkFactory, example: Tensor, n_outputs: int, seed: int
) -> NodeNetwork:
    """Build a root's network for batches like `example`. Its weights depend on `seed` alone."""
    shape = tuple(example.shape[1:])
    with fork_seeded_rng(seed), torch.no_grad():
        network = factory(shape, n_outputs)
        if not isinstance(network, NodeNetwork):
            raise TypeError(f"network must return a NodeNetwork; got {type(network).__name__}.")
        # The first forward pass also initializes lazy layers.
        features = network.float().eval().top(network.trunk(example.cpu()))
        if not isinstance(network.head, nn.Linear) or features.ndim != 2:
            raise ValueError(
                "network.top must return one row per sample, and network.head must be Linear; "
                f"got the shape {tuple(features.shape)} and {type(network.head).__name__}."
            )
        if (n_actual := network.head(features).shape[1]) != n_outputs:
            raise ValueError(f"network.head must have n_outputs={n_outputs}; got {n_actual}.")
    network._frozen_names = tuple(n for n, w in network.named_parameters() if not w.requires_grad)
    return network.to(example.device)


def uses_rng_in_training(network: NodeNetwork, example: Tensor) -> bool:
    """Return True if `network` draws random numbers in training mode, as dropout does."""
    with fork_seeded_rng(0), torch.no_grad():
        initial_state = torch.get_rng_state()
        copy.deepcopy(network).cpu().train()(torch.cat((example, example)).cpu())
        return not torch.equal(initial_state, torch.get_rng_state())


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Lock and seed torch's global generators, which all layers use, and restore them on exit."""
    gpu_indices = [device.index] if device is not None and device.type == "cuda" else []
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices=gpu_indices):
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def _count_spatial_axes(shape: Shape) -> int:
    if len(shape) not in (3, 4):
        raise ValueError(f"shape must be that of a 2D or 3D image, channels first; got {shape}.")
    return len(shape) - 1


def _split_blocks(
    blocks: Sequence[nn.Module], width: int, n_outputs: int
) -> tuple[nn.Module, nn.Module, nn.Linear]:
    """Return the trunk, the top and the head. The top is the last block, pooled."""
    top = nn.Sequential(blocks[-1], _GlobalAveragePool())
    return nn.Sequential(*blocks[:-1]), top, nn.Linear(width, n_outputs)


class _ConvBlock(nn.Sequential):
    def __init__(
        self, n_dims: int, in_channels: int, width: int, stride: int = 1, kernel_size: int = 3
    ) -> None:
        convolution = nn.Conv2d if n_dims == 2 else nn.Conv3d
        normalization = nn.BatchNorm2d if n_dims == 2 else nn.BatchNorm3d
        super().__init__(
            convolution(in_channels, width, kernel_size, stride, kernel_size // 2, bias=False),
            normalization(width),
            nn.LeakyReLU(inplace=True),
        )
        # Activations inherit the layout of the weights, and channels last is the faster one.
        self.to(memory_format=MEMORY_FORMATS[n_dims])  # type: ignore[call-overload]


class _ResidualBlock(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class _GlobalAveragePool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(1, -1).flatten(1, -2).mean(dim=1)


class _GlobalMeanMaxPool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        values = maps.movedim(1, -1).flatten(1, -2)
        # amax has the faster forward pass, and max the faster backward pass.
        maxima = values.max(dim=1).values if values.requires_grad else values.amax(dim=1)
        return torch.cat((values.mean(dim=1), maxima), dim=1)
