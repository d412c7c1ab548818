"""GPU training: one step is captured as a CUDA graph, and replayed for many networks.

For a small network, launching the kernels from Python takes far longer than running them, and most
of the GPU is idle. Several graphs are therefore replayed concurrently, each on its own stream.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from voxgrove.deepforest._networks import NodeNetwork
from voxgrove.deepforest._training.muon import MuonAdamW
from voxgrove.deepforest._training.vmap import SingleNetwork

# (network, optimizer, batch_indices, learning_rate) -> loss
StepFunction = Callable[[SingleNetwork, MuonAdamW, Tensor, Tensor], Tensor]
RngContext = Callable[[], AbstractContextManager[None]]  # each starts from the same random state

_MAX_RELATIVE_ERROR = 0.02  # of the loss and the update; some CUDA kernels are not deterministic
_logger = logging.getLogger("voxgrove")


class DeviceTrainingJob(NamedTuple):
    """A network with the inputs and outputs of all its training steps, on the device.

    Attributes
    ----------
    batch_indices : Tensor of shape (n_steps, 2, batch_size)
    learning_rates, losses : Tensor of shape (n_steps,)
    """

    network: NodeNetwork
    batch_indices: Tensor
    learning_rates: Tensor
    losses: Tensor


class GraphCaptureError(Exception):
    """A training step depends on Python code, which a graph replay would skip."""


class CudaGraphRunner:
    """A captured step and its stream. Jobs are copied into its static `buffers` one at a time.

    The buffers are a copy of `longest_job`, which is not modified. The constructor raises
    `GraphCaptureError` unless a replay of that job's first step equals the eager step.
    """

    def __init__(
        self, longest_job: DeviceTrainingJob, run_step: StepFunction, fork_rng: RngContext
    ) -> None:
        device = longest_job.losses.device
        self.backend = torch.get_device_module(device)
        self.stream = self.backend.Stream(device)
        self.buffers = copy.deepcopy(longest_job)
        self.step_index = torch.zeros(1, dtype=torch.int64, device=device)
        self.model, self.run_step = SingleNetwork(self.buffers.network), run_step
        self.optimizer = MuonAdamW(self.model.weights.values())
        captured_tensors = [tensor.detach() for tensor in _list_state(self.buffers.network)]
        self.stream.wait_stream(self.backend.current_stream(device))
        try:
            with self.backend.stream(self.stream), fork_rng():
                self.replay_graph = _capture_graph(self._run_next_step)
        finally:
            self.backend.synchronize(device)
        current_addresses = [tensor.data_ptr() for tensor in _list_state(self.buffers.network)]
        if current_addresses != [tensor.data_ptr() for tensor in captured_tensors]:
            raise GraphCaptureError("a layer rebinds a buffer instead of updating it in place")
        self._check_first_step(longest_job, fork_rng)

    def _check_first_step(self, job: DeviceTrainingJob, fork_rng: RngContext) -> None:
        def measure_step(run_step: Callable[[], None]) -> tuple[Tensor, Tensor]:
            """Return the loss, and the change of the network's state."""
            with self.backend.stream(self.stream), fork_rng():
                self._load_job(job)
                run_step()
                pairs = zip(
                    _list_state(self.buffers.network), _list_state(job.network), strict=True
                )
                update = torch.cat(
                    [(new.double() - old.double()).detach().flatten() for new, old in pairs]
                )
                return self.buffers.losses[:1].cpu().clone(), update.cpu()

        results = measure_step(self.replay_graph), measure_step(self._run_next_step)
        for name, actual, expected in zip(("loss", "update"), *results, strict=True):
            error, norm = (actual - expected).norm(), expected.norm()
            if not error <= _MAX_RELATIVE_ERROR * norm:
                raise GraphCaptureError(
                    f"the first {name} differs from that of the eager step by {error / norm:.0%}"
                )

    def _load_job(self, job: DeviceTrainingJob) -> None:
        n_steps = len(job.losses)
        _copy_state(job.network, self.buffers.network)
        self.buffers.batch_indices[:n_steps] = job.batch_indices
        self.buffers.learning_rates[:n_steps] = job.learning_rates
        self.step_index.zero_()
        self.optimizer.reset_state()

    def _run_next_step(self) -> None:
        (_, batch_indices, rates, losses), step = self.buffers, self.step_index
        indices, rate = batch_indices[step][0], rates[step][0]
        losses[step] = self.run_step(self.model, self.optimizer, indices, rate)
        self.step_index += 1

    def enqueue_job(self, job: DeviceTrainingJob) -> Iterator[None]:
        """Enqueue the steps of `job`. Yield after each, so that other runners can interleave."""
        n_steps = len(job.losses)
        with self.backend.stream(self.stream):
            self._load_job(job)
        for _ in range(n_steps):
            with self.backend.stream(self.stream):
                self.replay_graph()
            yield
        with self.backend.stream(self.stream):
            _copy_state(self.buffers.network, job.network)
            job.losses.copy_(self.buffers.losses[:n_steps])


def create_graph_runners(
    longest_job: DeviceTrainingJob, run_step: StepFunction, fork_rng: RngContext, max_runners: int
) -> list[CudaGraphRunner]:
    """Create as many runners as fit into memory, or none if a graph fails. Log the cause."""
    runners: list[CudaGraphRunner] = []
    try:
        for _ in range(max_runners):
            runners.append(CudaGraphRunner(longest_job, run_step, fork_rng))
    # torch raises RuntimeError both when it is out of memory and when a capture fails. An error in
    # the network itself is raised again by the eager training loop.
    except (RuntimeError, GraphCaptureError) as error:
        if isinstance(error, GraphCaptureError):
            runners.clear()
        outcome = (
            f"uses only {len(runners)} CUDA graph(s)" if runners else "runs without CUDA graphs"
        )
        _logger.warning("Training %s, which is slower: %s", outcome, str(error))
    return runners


def _capture_graph(run_step: Callable[[], object]) -> Callable[[], None]:
    """Capture `run_step` on the current, non-default stream, and return the replay function."""
    # A warmup step triggers lazy initialization. It also detects synchronization with the host:
    # an attempt to capture such a step would corrupt torch's allocator and random generator.
    debug_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run_step()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise GraphCaptureError("the network synchronizes with the host")
    graph = torch.cuda.CUDAGraph()
    # cuBLAS has one workspace per stream, so concurrent graphs need distinct capture streams.
    stream = torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        run_step()
    return graph.replay


def _list_state(network: NodeNetwork) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


@torch.no_grad()
def _copy_state(source: NodeNetwork, target: NodeNetwork) -> None:
    for tensor, values in zip(_list_state(target), _list_state(source), strict=True):
        tensor.copy_(values)
