"""Tests that require a GPU. `make gpu` runs them and the GPU benchmark."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from voxgrove.deepforest import (
    DeepRandomForestClassifier,
    DeepRandomForestRegressor,
    DeepRandomSurvivalForest,
    NodeNetwork,
)
from voxgrove.deepforest._encoders.views import forward_in_batches
from voxgrove.deepforest._ensemble import forest_builder
from voxgrove.deepforest._training import trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def runner_counts(monkeypatch):
    """The number of CUDA graph runners that were created for each tree level."""
    counts, create_graph_runners = [], trainer.create_graph_runners

    def count_runners(*arguments):
        runners = create_graph_runners(*arguments)
        counts.append(len(runners))
        return runners

    monkeypatch.setattr(trainer, "create_graph_runners", count_runners)
    return counts


@pytest.mark.parametrize("spatial_shape", [(20, 24), (12, 14, 16)])
@pytest.mark.parametrize(
    "forest",
    [
        DeepRandomForestClassifier(),
        DeepRandomForestClassifier.published(),
        DeepRandomForestRegressor(),
        DeepRandomSurvivalForest(),
    ],
)
def test_fit_on_cuda_learns_and_stores_model_on_cpu(forest, spatial_shape, runner_counts):
    y = np.arange(120) % 2
    images = (np.random.default_rng(0).normal(size=(*spatial_shape, 120)) + y).T
    if isinstance(forest, DeepRandomSurvivalForest):
        y = np.rec.fromarrays([np.ones(120, dtype=bool), 2.0 - y])
    torch.cuda.reset_peak_memory_stats()
    forest.set_params(n_estimators=6, n_steps=100, random_state=0).fit(images[:90], y[:90])
    assert torch.cuda.max_memory_allocated() > 4 * images[:90].size
    assert all(runner_counts)
    assert b"cuda" not in pickle.dumps(forest)
    assert forest.score(images[90:], y[90:]) > 0.85


class DataDependentBranch(nn.Module):
    def forward(self, maps):
        return maps / 2 if maps.abs().max() > 1e6 else maps


class HostToDeviceCopy(nn.Module):
    def forward(self, maps):
        return maps * torch.tensor([2.0], device=maps.device)


class BufferRebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.ones(()))

    def forward(self, maps):
        if self.training:
            self.count = self.count + 1
        return maps / self.count


def create_network(layer, shape, n_outputs):
    trunk = nn.Sequential(nn.Conv2d(shape[0], 8, 3), nn.GroupNorm(2, 8), nn.ReLU())
    top = nn.Sequential(nn.Conv2d(8, 8, 3), layer(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return NodeNetwork(trunk, top, nn.Linear(8, n_outputs))


@pytest.mark.parametrize(
    ("parameters", "expected_runners"),
    [
        ({}, 4),
        ({"network": "resnet", "share_trunk": False}, 4),
        ({"network": "convnet"}, 4),
        ({"network": "mlp"}, 4),
        ({"network": partial(create_network, nn.Identity)}, 4),
        ({"network": partial(create_network, nn.Dropout)}, 1),
        ({"network": partial(create_network, DataDependentBranch)}, 0),
        ({"network": partial(create_network, HostToDeviceCopy)}, 0),
        ({"network": partial(create_network, BufferRebinding)}, 0),
    ],
)
def test_fit_with_cuda_graphs_matches_eager_loop(
    small_forest, crops, monkeypatch, runner_counts, parameters, expected_runners
):
    forest = small_forest(n_estimators=6, max_depth=2, device="cuda", **parameters)
    initial_state = torch.cuda.get_rng_state()
    monkeypatch.setattr(forest_builder, "choose_stream_count", lambda *_: 4)
    graph_predictions = forest.fit(*crops[:2]).predict_trees(crops[0])
    assert max(runner_counts) == expected_runners
    assert torch.equal(torch.cuda.get_rng_state(), initial_state)
    monkeypatch.setattr(forest_builder, "choose_stream_count", lambda *_: 0)
    np.testing.assert_array_equal(forest.fit(*crops[:2]).predict_trees(crops[0]), graph_predictions)


def test_fit_on_cuda_matches_cpu(small_forest, crops, monkeypatch):
    monkeypatch.setattr(forest_builder, "should_use_bfloat16", lambda *_: False)
    forest = small_forest(n_estimators=6, max_depth=0, n_steps=4)
    expected = forest.fit(*crops[:2]).predict_trees(crops[0])
    actual = forest.set_params(device="cuda").fit(*crops[:2]).predict_trees(crops[0])
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_split_features_on_cuda_match_cpu(small_forest, crops, monkeypatch):
    errors = []

    def compare_with_cpu(layers, inputs, rows, batch_size):
        actual = forward_in_batches(layers, inputs, rows, batch_size)
        expected = forward_in_batches(
            [copy.deepcopy(layer).cpu() for layer in layers], inputs.to("cpu"), rows
        )
        errors.append((actual.cpu() - expected).norm() / expected.norm())
        return actual

    monkeypatch.setattr(trainer, "forward_in_batches", compare_with_cpu)
    small_forest(network="resnet", device="cuda").fit(*crops[:2])
    assert max(errors) < 1e-5  # TF32 would give over 1e-4


def test_fit_in_concurrent_threads_gives_identical_models(small_forest, crops):
    def fit_predict(_):
        return small_forest(device="cuda").fit(*crops[:2]).predict_trees(crops[0])

    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(*executor.map(fit_predict, range(2)))


def test_fit_with_limited_memory_uses_fewer_runners_for_same_model(runner_counts):
    images = np.random.default_rng(0).normal(size=(40, 96, 96))
    forest = DeepRandomForestClassifier.published(
        n_estimators=8, max_depth=1, n_steps=2, device="cuda", random_state=0
    )
    expected = forest.fit(images, np.arange(40) % 2).predict_trees(images[:4])
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        forest.fit(images, np.arange(40) % 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 0 < runner_counts[2] < runner_counts[0]
    np.testing.assert_array_equal(forest.predict_trees(images[:4]), expected)
