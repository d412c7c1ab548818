"""Stacked and graph-based training, compared with the eager loop. No GPU is required."""

import copy
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
from torch import nn

from voxgrove.deepforest import Augmentation, ConvNet, NodeNetwork, ResNet
from voxgrove.deepforest._data.batch_sources import create_batch_source
from voxgrove.deepforest._encoders.views import NetworkInputs, View
from voxgrove.deepforest._networks import MLP, FilterNet, build_network
from voxgrove.deepforest._objectives.base import ClassificationObjective, RegressionObjective
from voxgrove.deepforest._objectives.survival import SurvivalObjective
from voxgrove.deepforest._training import cuda_graphs, muon
from voxgrove.deepforest._training.threads import TorchThreadPool
from voxgrove.deepforest._training.trainer import NodeTrainer, NodeTrainingJob


def create_custom_network(shape, n_outputs):
    trunk = nn.Sequential(nn.Conv2d(shape[0], 8, 3, bias=False), nn.GroupNorm(2, 8), nn.ReLU())
    top = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return NodeNetwork(trunk, top, nn.Linear(8, n_outputs)).to(memory_format=torch.channels_last)


# (factory, view name, sample shape, objective, target shape)
CASES = {
    "custom": (create_custom_network, "filters", (1, 9, 12), RegressionObjective(), ()),
    "ResNet": (ResNet, "pixels", (2, 9, 12), ClassificationObjective(2, True), ()),
    "3D ConvNet": (ConvNet, "pixels", (1, 5, 6, 7), RegressionObjective(), ()),
    "FilterNet": (FilterNet, "filters", (1, 9, 12), SurvivalObjective(1, 3), (4,)),
    "MLP": (MLP, "pixels", (5,), ClassificationObjective(2, True), ()),
    "MLP on pixels": (MLP, "pixels", (1, 5, 6, 7), RegressionObjective(), ()),
    "MLP on filters": (MLP, "filters", (1, 9, 12), SurvivalObjective(1, 3), (4,)),
}
MLP_CASES = [case for case in CASES if case.startswith("MLP")]


@pytest.fixture
def threads():
    with TorchThreadPool(1) as threads:
        yield threads


def create_trainer_and_jobs(case, threads, device="cpu", share_trunk=False):
    factory, view_name, shape, objective, target_shape = CASES[case]
    generator = torch.Generator().manual_seed(0)
    inputs = NetworkInputs(*(torch.randn(20, *s, generator=generator) for s in (shape, (2,))))
    view = View.from_name(view_name, inputs.values, None)
    view, encoded = view.fit_scaling(view.encode_inputs(inputs, threads))
    roots = [build_network(factory, encoded[:2], objective.n_outputs, seed) for seed in range(3)]
    view.move_encoder(device)
    encoded, inputs, rng = encoded.to(device), inputs.to(device), np.random.default_rng(0)
    source = create_batch_source(encoded, inputs, view, Augmentation(), rng, threads)
    targets = torch.randint(2, (20, *target_shape), generator=generator).to(device)
    jobs = [
        NodeTrainingJob(network.to(device), np.arange(i, 20, i + 1), None, 3, 0.004, i)
        for i, network in enumerate(root.requires_grad_(False).spawn(share_trunk) for root in roots)
    ]
    return NodeTrainer(source, targets, objective, 8, threads, lambda _: None), jobs


@pytest.mark.parametrize("share_trunk", [False, True])
@pytest.mark.parametrize("case", MLP_CASES)
def test_run_jobs_with_stacked_mlps_matches_separate_training(case, share_trunk, threads):
    trainer, stacked_jobs = create_trainer_and_jobs(case, threads, share_trunk=share_trunk)
    initial_jobs, separate_jobs = copy.deepcopy(stacked_jobs), copy.deepcopy(stacked_jobs)
    expected_results = trainer.run_jobs(separate_jobs)
    trainer.stack_size = 3
    for actual, expected in zip(trainer.run_jobs(stacked_jobs), expected_results, strict=True):
        np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-3)
        np.testing.assert_allclose(actual.features, expected.features, atol=2e-2)
    for jobs in zip(stacked_jobs, separate_jobs, initial_jobs, strict=True):
        actual, expected, initial = (
            torch.cat([t.flatten() for t in job.network.state_dict().values()]) for job in jobs
        )
        assert (actual - expected).norm() < 0.02 * (initial - expected).norm()


@pytest.mark.parametrize(
    ("case", "n_jobs"), [*((case, 1) for case in CASES), *((case, 3) for case in MLP_CASES)]
)
def test_train_stack_never_transfers_values_to_host(case, n_jobs, threads):
    # A meta tensor has no values, so reading one fails, as does arithmetic with a CPU tensor.
    trainer, jobs = create_trainer_and_jobs(case, threads, "meta")
    losses = trainer.train_stack(jobs[:n_jobs])
    assert losses.is_meta
    assert losses.shape == (n_jobs, 3)


def test_train_stack_with_bfloat16_keeps_float32_weights(threads):
    trainer, jobs = create_trainer_and_jobs("ResNet", threads)
    float32_losses = trainer.train_stack(copy.deepcopy(jobs[:1]))
    trainer.use_bfloat16 = True
    bfloat16_losses = trainer.train_stack(jobs[:1])
    assert 0 < (bfloat16_losses - float32_losses)[:, 0].abs().max() < 0.05
    assert {weight.dtype for weight in jobs[0].network.parameters()} == {torch.float32}


def test_train_stack_with_grouped_kernels_matches_separate_updates(threads, monkeypatch):
    trainer, jobs = create_trainer_and_jobs("ResNet", threads)
    expected = trainer.train_stack(copy.deepcopy(jobs[:1]))

    def group_by_out_channels(self):
        return [[kernel for kernel in self.momenta if len(kernel) == n] for n in (16, 32, 64)]

    monkeypatch.setattr(muon.MuonAdamW, "_group_kernels", group_by_out_channels)
    torch.testing.assert_close(trainer.train_stack(jobs[:1]), expected, atol=1e-3, rtol=0)


@pytest.fixture
def mock_graph_capture(monkeypatch):
    """Emulate a GPU: run the warmup step, and replay a graph by calling the step again.

    On a GPU, the eager loop also passes the learning rate as a float32 tensor. With a Python float
    the updates would round differently, and training amplifies that by a CPU-dependent factor.
    """

    def capture_graph(run_step):
        run_step()
        return run_step

    def step_with_tensor_rate(optimizer, rate):
        original_step(optimizer, torch.as_tensor(rate, dtype=torch.float32))

    original_step = muon.MuonAdamW.step
    monkeypatch.setattr(cuda_graphs, "_capture_graph", capture_graph)
    monkeypatch.setattr(muon.MuonAdamW, "step", step_with_tensor_rate)
    return capture_graph


def assert_graphs_match_eager_loop(trainer, jobs):
    jobs = [job._replace(n_steps=n) for job, n in zip(jobs, (2, 4, 3), strict=True)]
    expected_results = trainer.run_jobs(copy.deepcopy(jobs))
    trainer.n_streams = 2
    for actual, expected in zip(trainer.run_jobs(jobs), expected_results, strict=True):
        np.testing.assert_array_equal(actual.losses, expected.losses)
        np.testing.assert_array_equal(actual.features, expected.features)


@pytest.mark.usefixtures("mock_graph_capture")
@pytest.mark.parametrize("share_trunk", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_graph_runner_resets_state_between_jobs(case, share_trunk, threads, caplog):
    assert_graphs_match_eager_loop(*create_trainer_and_jobs(case, threads, share_trunk=share_trunk))
    assert not caplog.text  # the graphs were used


@pytest.mark.parametrize(
    ("error", "n_runners"),
    [(torch.OutOfMemoryError, 1), (torch.OutOfMemoryError, 0), (cuda_graphs.GraphCaptureError, 0)],
)
def test_run_jobs_after_capture_failure_uses_existing_runners(
    error, n_runners, mock_graph_capture, threads, monkeypatch
):
    attempts = []

    def capture_until_failure(run_step):
        attempts.append(mock_graph_capture(run_step))
        if len(attempts) > n_runners:
            raise error
        return run_step

    monkeypatch.setattr(cuda_graphs, "_capture_graph", capture_until_failure)
    assert_graphs_match_eager_loop(*create_trainer_and_jobs("ResNet", threads))
    assert len(attempts) == n_runners + 1


@pytest.mark.parametrize(("n_replayed_steps", "quantity"), [(0, "loss"), (2, "update")])
def test_run_jobs_with_wrong_replay_uses_eager_loop_and_logs_why(
    n_replayed_steps, quantity, mock_graph_capture, threads, monkeypatch, caplog
):
    def capture_wrong_graph(run_step):
        mock_graph_capture(run_step)
        run_step.__self__.buffers.losses.zero_()
        return lambda: [run_step() for _ in range(n_replayed_steps)]

    monkeypatch.setattr(cuda_graphs, "_capture_graph", capture_wrong_graph)
    assert_graphs_match_eager_loop(*create_trainer_and_jobs("ResNet", threads))
    assert f"without CUDA graphs, which is slower: the first {quantity} differs" in caplog.text


@pytest.mark.usefixtures("mock_graph_capture")
def test_run_jobs_when_cancelled_restores_rng_state(threads):
    trainer, jobs = create_trainer_and_jobs("MLP", threads)
    trainer.n_streams, trainer.uses_rng, initial_state = 2, True, torch.get_rng_state()
    threads.cancelled.set()
    with pytest.raises(CancelledError) as error:  # retains the traceback, as a notebook does
        trainer.run_jobs(jobs)
    assert error.traceback
    assert torch.equal(torch.get_rng_state(), initial_state)
