"""The training loop of one U-Net."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from voxgrove.deepforest._segmentation.config import BATCH_SIZES, PATCH_SIZES, NetworkConfig
from voxgrove.deepforest._segmentation.patches import DownsampledCase, PatchSampler
from voxgrove.deepforest._segmentation.unet import UNet
from voxgrove.deepforest._training.device import disable_tf32
from voxgrove.deepforest._training.muon import MuonAdamW, compute_learning_rates
from voxgrove.deepforest._training.threads import TorchThreadPool


@dataclass(frozen=True)
class TrainingJob:
    """Trains `network`, which is on the CPU before and after, on patches of `cases`."""

    network: UNet
    cases: Sequence[DownsampledCase]
    config: NetworkConfig
    mirror_axes: NDArray[np.bool_]
    n_steps: int
    learning_rate: float
    seed: int
    device: torch.device

    def run_steps(self, cancelled: Event, on_step: Callable[[], object]) -> UNet:
        """Train until the last step or until `cancelled` is set, calling `on_step` after each."""
        network = self.network.to(self.device).train()
        sampler = PatchSampler(self.cases, self.config, self.mirror_axes, self.seed, self.device)
        optimizer = MuonAdamW(network.parameters())
        for rate in compute_learning_rates(self.learning_rate, self.n_steps):
            if cancelled.is_set():
                break
            inputs, labels = sampler.sample_batch()
            compute_loss(network(inputs), labels).backward()
            optimizer.step(rate)
            on_step()
        return network.cpu()


def train_networks(
    jobs: Sequence[TrainingJob], n_threads: int = 1, on_step: Callable[[], object] = lambda: None
) -> list[UNet]:
    """Run each of `jobs` on one core, so that the result does not depend on `n_threads`."""
    with disable_tf32(jobs[0].device), TorchThreadPool(n_threads) as pool:
        return list(pool.map(lambda job: job.run_steps(pool.cancelled, on_step), jobs))


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy plus the soft Dice loss of a batch, over its labeled voxels.

    `logits` has shape (n, n_classes, ...), and `labels` (n, ...), with -1 for unlabeled voxels.
    """
    log_proba, labels = logits.flatten(2).log_softmax(dim=1), labels.flatten(1)[:, None]
    one_hot = (labels == torch.arange(logits.shape[1], device=labels.device)[:, None]).float()
    volumes = one_hot.sum(dim=(0, 2))
    cross_entropy = -(one_hot * log_proba).sum() / volumes.sum().clamp_min(1)
    proba = log_proba[:, 1:].exp() * (labels >= 0)
    intersections = (proba * one_hot[:, 1:]).sum(dim=(0, 2))
    dice = (2 * intersections + 1) / (proba.sum(dim=(0, 2)) + volumes[1:] + 1)
    return cross_entropy + 1 - dice.mean()


def count_step_flops(config: NetworkConfig) -> int:
    """Count the floating-point operations in the convolutions of one training step."""
    shape = config.n_inputs, *[PATCH_SIZES[config.n_dims]] * config.n_dims
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        config.build_network(batch_norm=False)(torch.empty(BATCH_SIZES[config.n_dims], *shape))
    return 3 * counter.get_total_flops()  # the backward pass takes twice the forward pass
