"""Trained U-Nets, and their tiled application to whole images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from voxgrove._utils.executors import split_into_slices
from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.deepforest._segmentation.inputs import stack_adjacent_slices
from voxgrove.deepforest._segmentation.unet import UNet
from voxgrove.deepforest._training.device import disable_tf32
from voxgrove.deepforest._training.threads import TorchThreadPool
from voxgrove.sarf._features.pyramid import FeatureGrid

Weights = dict[str, NDArray[np.float32]]

_TILE_SIZES = {2: 1024, 3: 192}  # in cells, without the margins
_MAX_BATCH_CELLS = 2**18  # of several slices


@dataclass(frozen=True, eq=False, repr=False)
class NetworkEnsemble:
    """Networks of one `config`, by their `weights` after `UNet.fuse_batch_norm`."""

    config: NetworkConfig
    weights: tuple[Weights, ...]

    @classmethod
    def from_networks(cls, networks: Sequence[UNet], config: NetworkConfig) -> Self:
        """Copy the weights of `networks`, which have batch normalization."""
        states = (network.fuse_batch_norm().state_dict() for network in networks)
        return cls(config, tuple({k: v.contiguous().numpy() for k, v in s.items()} for s in states))

    def predict_proba(
        self, inputs: NDArray[np.float32], device: torch.device, n_threads: int = 1
    ) -> FeatureGrid:
        """Return the mean class probabilities for the result of `compute_inputs`."""
        with disable_tf32(device), TorchThreadPool(n_threads) as pool:
            proba = np.zeros((*inputs.shape[1:], self.config.n_classes), dtype=np.float32)
            target = np.moveaxis(proba, self.config.slice_axis or 0, 0)
            target = target[None] if self.config.n_dims == 3 else target
            networks = pool.run_task(self._build_networks, device)
            tasks = list(product(self._split_into_tiles(target.shape[:-1]), networks))
            results = pool.map(
                lambda task: self._predict_tile(torch.from_numpy(inputs), *task), tasks
            )
            for (tile, _), result in zip(tasks, results, strict=True):
                target[tile] += result
        proba /= len(self.weights)
        return FeatureGrid(proba, np.array(self.config.factors))

    def _build_networks(self, device: torch.device) -> list[UNet]:
        if device not in self._networks_by_device:
            with torch.device("meta"):
                networks = [self.config.build_network(batch_norm=False) for _ in self.weights]
            for network, weights in zip(networks, self.weights, strict=True):
                state = {name: torch.tensor(array) for name, array in weights.items()}
                network.to_empty(device=device).eval().load_state_dict(state)
            self._networks_by_device[device] = networks
        return self._networks_by_device[device]

    @cached_property
    def _networks_by_device(self) -> dict[torch.device, list[UNet]]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Omits the built networks, which may be on a GPU.
        return type(self), (self.config, self.weights)

    def _split_into_tiles(self, shape: tuple[int, ...]) -> list[tuple[slice, ...]]:
        """Split `shape`, which is (n_slices, height, width) or (1, x, y, z)."""
        size = _TILE_SIZES[self.config.n_dims]
        batches = split_into_slices(shape[0], max(1, _MAX_BATCH_CELLS // int(np.prod(shape[1:]))))
        edges = ([slice(i, min(i + size, n)) for i in range(0, n, size)] for n in shape[1:])
        return list(product(batches, *edges))

    @torch.no_grad()
    def _predict_tile(self, image: Tensor, tile: tuple[slice, ...], network: UNet) -> NDArray:
        """Return the probabilities in a `tile`, with the classes on the last axis."""
        batch, *edges = tile
        # The margin keeps tiles aligned with the coarsest level, and covers the receptive field.
        stride = 2 ** len(self.config.widths)
        outer = [slice(max(edge.start - 5 * stride, 0), edge.stop + 5 * stride) for edge in edges]
        inputs = image[None]
        if self.config.n_dims == 2:
            inputs = stack_adjacent_slices(
                image, torch.arange(batch.start, batch.stop), self.config
            )
        inputs = inputs[:, :, *outer].to(network.head.weight.device)
        padding = [n for size in reversed(inputs.shape[2:]) for n in (0, -size % stride)]
        logits = network(pad(inputs, padding, mode="replicate"))
        inner = (
            slice(e.start - o.start, e.stop - o.start) for e, o in zip(edges, outer, strict=True)
        )
        return logits[:, :, *inner].softmax(dim=1).movedim(1, -1).cpu().numpy()
