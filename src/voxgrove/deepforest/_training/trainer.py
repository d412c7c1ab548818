"""Training of the networks of one tree level.

All batches have the same size and are sampled before the first step, so that the training loop
never synchronizes with the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxgrove.deepforest._data.batch_sources import BatchSource
from voxgrove.deepforest._encoders.views import INFERENCE_BATCH_SIZE, forward_in_batches
from voxgrove.deepforest._networks import NodeNetwork, fork_seeded_rng
from voxgrove.deepforest._objectives.base import Objective
from voxgrove.deepforest._training.cuda_graphs import (
    CudaGraphRunner,
    DeviceTrainingJob,
    create_graph_runners,
)
from voxgrove.deepforest._training.muon import MuonAdamW, compute_learning_rates
from voxgrove.deepforest._training.threads import TorchThreadPool
from voxgrove.deepforest._training.vmap import SingleNetwork, VmappedNetworks

Model = SingleNetwork | VmappedNetworks

# For feature extraction on a GPU: large batches save launches, and the second limit bounds memory.
_MAX_GPU_BATCH_SIZE, _MAX_GPU_BATCH_VALUES = 256, 2**20


class NodeTrainingJob(NamedTuple):
    """The network of one node, to be trained in place. Frozen parameters do not change.

    Attributes
    ----------
    rows, probabilities : ndarray of shape (n_node_samples,)
        Indices into the training set, and the probability with which each is sampled.
    """

    network: NodeNetwork
    rows: NDArray[np.int32]
    probabilities: NDArray[np.float64]
    n_steps: int
    peak_learning_rate: float
    seed: int


class NodeTrainingResult(NamedTuple):
    """The trained network's features of the job's samples, and its loss curve.

    Attributes
    ----------
    features : ndarray of shape (n_node_samples, n_features)
    losses : ndarray of shape (n_steps,)
    """

    features: NDArray[np.float32]
    losses: NDArray[np.float32]


@dataclass
class NodeTrainer:
    """The training set on its device, and the settings that are common to all jobs.

    Attributes
    ----------
    targets : Tensor of shape (n_samples, ...)
    on_progress : callable
        Called with the total number of steps of the jobs that have just finished.
    use_bfloat16 : bool
        Whether to train in mixed precision. The weights remain float32.
    uses_rng : bool
        Whether the networks use torch's global random generator, which serializes the jobs.
    stack_size : int
        The maximum number of MLPs that are trained together with vmap.
    n_streams : int
        The maximum number of concurrent CUDA graphs. With 0, every step runs eagerly.
    """

    source: BatchSource
    targets: Tensor
    objective: Objective
    batch_size: int
    threads: TorchThreadPool
    on_progress: Callable[[int], object]
    use_bfloat16: bool = False
    uses_rng: bool = False
    stack_size: int = 1
    n_streams: int = 0

    def run_jobs(self, jobs: Sequence[NodeTrainingJob]) -> list[NodeTrainingResult]:
        """Train the networks of one level, and return the results in the order of `jobs`."""
        if jobs and self.n_streams and (losses := self.threads.run_task(self._train_graphs, jobs)):
            return list(self.threads.map(self._extract_features, jobs, losses))
        indices_by_steps = defaultdict(list)
        for index, job in enumerate(jobs):
            indices_by_steps[job.n_steps].append(index)
        stacks = [
            indices[start : start + self.stack_size]
            for _, indices in sorted(indices_by_steps.items(), reverse=True)  # longest jobs first
            for start in range(0, len(indices), self.stack_size)
        ]
        results: dict[int, NodeTrainingResult] = {}
        results_by_stack = self.threads.map(self._run_stack, [[jobs[i] for i in s] for s in stacks])
        for indices, stack_results in zip(stacks, results_by_stack, strict=True):
            results.update(zip(indices, stack_results, strict=True))
            self.on_progress(sum(jobs[index].n_steps for index in indices))
        return [results[index] for index in range(len(jobs))]

    def _run_stack(self, jobs: list[NodeTrainingJob]) -> list[NodeTrainingResult]:
        with self._fork_rng(jobs[0]):
            losses = self.train_stack(jobs)
        return list(map(self._extract_features, jobs, losses))

    def train_stack(self, jobs: Sequence[NodeTrainingJob]) -> Tensor:
        """Train jobs with the same schedule eagerly. Return losses of shape (n_jobs, n_steps)."""
        device, networks = self.targets.device, [job.network for job in jobs]
        model: Model = VmappedNetworks(networks) if len(jobs) > 1 else SingleNetwork(networks[0])
        optimizer = MuonAdamW(model.weights.values())
        batch_indices = self._sample_batch_indices(jobs)
        float_rates = compute_learning_rates(jobs[0].peak_learning_rate, jobs[0].n_steps)
        # On a GPU the rates are a tensor, as in a CUDA graph, so that both paths round identically.
        rates = self._create_rate_tensor(jobs[0]) if device.type == "cuda" else float_rates
        losses = torch.empty(len(jobs), len(rates), device=device)
        for step, (indices, rate) in enumerate(zip(batch_indices, rates, strict=True)):
            self._check_cancelled()
            losses[:, step] = self._run_step(model, optimizer, indices, rate)
        if isinstance(model, VmappedNetworks):
            model.copy_weights_back()
        return losses

    def _train_graphs(self, jobs: Sequence[NodeTrainingJob]) -> list[Tensor]:
        """Train with CUDA graphs. Return each job's losses, or [] if no graph can be captured."""
        device, device_jobs = self.targets.device, []
        for job in jobs:
            indices, rates = self._sample_batch_indices([job]), self._create_rate_tensor(job)
            losses = torch.empty_like(rates)
            device_jobs.append(DeviceTrainingJob(job.network, indices, rates, losses))
        pairs = sorted(zip(jobs, device_jobs, strict=True), key=lambda pair: -pair[0].n_steps)
        queue, longest_job = iter(pairs), pairs[0][1]

        def consume_queue(runner: CudaGraphRunner) -> Iterator[None]:
            for job, device_job in queue:
                with self._fork_rng(job):
                    yield from runner.enqueue_job(device_job)
                self.on_progress(job.n_steps)

        max_runners = 1 if self.uses_rng else min(self.n_streams, len(jobs))
        fork_rng = partial(self._fork_rng, jobs[0])
        runners = create_graph_runners(longest_job, self._run_step, fork_rng, max_runners)
        try:
            for _ in zip_longest(*map(consume_queue, runners)):  # one step per runner, round-robin
                self._check_cancelled()
        finally:
            torch.get_device_module(device).synchronize(device)
        return [device_job.losses for device_job in device_jobs] if runners else []

    def _run_step(
        self, model: Model, optimizer: MuonAdamW, indices: Tensor, rate: float | Tensor
    ) -> Tensor:
        """Update each network on one batch, and return losses of shape (n_jobs,)."""
        rows, augmentations = indices
        batches = self.source.get_batch(rows, augmentations).unflatten(0, (-1, self.batch_size))
        device_type = rows.device.type
        with torch.autocast(device_type, torch.bfloat16) if self.use_bfloat16 else nullcontext():
            outputs = model(batches)
        losses = self.objective.compute_loss(outputs.flatten(0, 1).float(), self.targets[rows])
        mean_losses = losses.view(len(batches), -1).mean(dim=1)
        mean_losses.sum().backward()
        optimizer.step(rate)
        return mean_losses.detach()

    def _fork_rng(self, job: NodeTrainingJob) -> AbstractContextManager[None]:
        return fork_seeded_rng(job.seed, self.targets.device) if self.uses_rng else nullcontext()

    def _check_cancelled(self) -> None:
        if self.threads.cancelled.is_set():
            raise CancelledError

    def _create_rate_tensor(self, job: NodeTrainingJob) -> Tensor:
        rates = compute_learning_rates(job.peak_learning_rate, job.n_steps)
        return torch.tensor(rates, dtype=torch.float32, device=self.targets.device)

    def _sample_batch_indices(self, jobs: Sequence[NodeTrainingJob]) -> Tensor:
        """Sample row and augmentation indices, of shape (n_steps, 2, n_jobs * batch_size)."""
        indices = []
        for job in jobs:
            rng, shape = np.random.default_rng(job.seed), (job.n_steps, self.batch_size)
            rows = rng.choice(job.rows, shape, p=job.probabilities)
            augmentations = rng.integers(self.source.n_augmentations, size=shape)
            indices.append(np.stack((rows, augmentations), axis=1))
        return torch.from_numpy(np.concatenate(indices, axis=2)).to(self.targets.device)

    def _extract_features(self, job: NodeTrainingJob, losses: Tensor) -> NodeTrainingResult:
        network, inputs = job.network.eval().requires_grad_(False), self.source.inputs
        gpu_size = min(_MAX_GPU_BATCH_SIZE, -(-_MAX_GPU_BATCH_VALUES // inputs.values[0].numel()))
        batch_size = gpu_size if self.targets.is_cuda else INFERENCE_BATCH_SIZE
        features = forward_in_batches([network.trunk, network.top], inputs, job.rows, batch_size)
        if not network.head(features).isfinite().all():
            raise ValueError("Training diverged to non-finite outputs. Decrease learning_rate.")
        return NodeTrainingResult(features.cpu().numpy(), losses.cpu().numpy())
