"""Forest construction: for each view, encode the images and build all of its trees together."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from voxgrove._tree import CRITERIA, SplitConfig, build_trees, derive_seed, draw_bootstrap
from voxgrove._utils.executors import ThreadExecutor, create_executor
from voxgrove._utils.progress import create_progress_bar
from voxgrove.deepforest import _config
from voxgrove.deepforest._data.batch_sources import BatchSource, create_batch_source
from voxgrove.deepforest._encoders.views import NetworkInputs, View
from voxgrove.deepforest._ensemble.forest import DeepForest, DeepTree
from voxgrove.deepforest._ensemble.tree_builder import (
    AUGMENTATION_KEY,
    BOOTSTRAP_KEY,
    INITIALIZATION_KEY,
    NetworkGrowthStrategy,
    TrainingSchedule,
)
from voxgrove.deepforest._networks import NodeNetwork, build_network, uses_rng_in_training
from voxgrove.deepforest._objectives.base import Objective
from voxgrove.deepforest._training.device import (
    choose_stack_size,
    choose_stream_count,
    should_use_bfloat16,
)
from voxgrove.deepforest._training.threads import TorchThreadPool
from voxgrove.deepforest._training.trainer import NodeTrainer

Callback = Callable[[int], object]  # receives a number of completed training steps


class _ViewData(NamedTuple):
    name: str
    schedule: TrainingSchedule
    source: BatchSource


@dataclass(frozen=True)
class ForestBuilder:
    """The parameters and targets of one fit. It is serialized and sent to Dask workers.

    Attributes
    ----------
    targets : ndarray of shape (n_samples, ...)
    weights, groups : ndarray of shape (n_samples,)
        Positive sample weights, and group indices starting at 0.
    """

    parameters: _config.DeepForestParameters
    targets: NDArray[Any]
    objective: Objective
    weights: NDArray[np.float64]
    groups: NDArray[np.intp]

    def build_forest(
        self,
        inputs: NetworkInputs,
        previous: DeepForest,
        seeds: Sequence[int],
        threads: TorchThreadPool,
    ) -> tuple[DeepForest, dict[str, NetworkInputs]]:
        """Extend the `previous` forest, which may be empty, to one tree per seed.

        `inputs` are the standardized samples on the training device. Return the forest, and the
        encoded samples of each view on the CPU.
        """
        parameters, images = self.parameters, inputs.values
        executor = create_executor(parameters.n_jobs) if images.is_cpu else ThreadExecutor(1)
        view_cycle = _config.resolve_views(parameters, images.ndim - 2)
        augmentation = _config.resolve_augmentation(parameters, images.ndim - 2)
        view_names = [view_cycle[index % len(view_cycle)] for index in range(len(seeds))]
        trees, encoded_by_view = dict(enumerate(previous.trees)), {}
        views = {
            name: previous.views.get(name)
            or threads.run_task(View.from_name, name, images, parameters.backbone)
            for name in dict.fromkeys(view_names)
        }
        schedules = {n: _config.create_schedule(parameters, n, images.shape) for n in views}
        total_steps = sum(schedules[name].estimate_steps() for name in view_names[len(trees) :])
        progress_bar = create_progress_bar(total_steps, "Training networks", parameters.verbose)
        with progress_bar as bar, ExitStack() as cleanup:

            def on_progress(n_steps: int) -> None:
                bar.update(min(n_steps, total_steps - bar.n))  # total_steps is an estimate

            for name, view in views.items():
                cleanup.callback(view.move_encoder, "cpu")  # `previous` must stay valid on an error
                view.move_encoder(images.device)
                encoded = view.encode_inputs(inputs, threads)
                if name not in previous.views:
                    view, encoded = threads.run_task(view.fit_scaling, encoded)
                indices = [i for i, n in enumerate(view_names) if n == name and i not in trees]
                if indices:
                    rng = np.random.default_rng(derive_seed(seeds[0], AUGMENTATION_KEY))
                    source = create_batch_source(encoded, inputs, view, augmentation, rng, threads)
                    data = _ViewData(name, schedules[name], source)
                    tree_seeds = [seeds[index] for index in indices]
                    if executor.is_local:
                        new_trees = self._build_trees(data, tree_seeds, threads, on_progress)
                    else:
                        new_trees = self._distribute_trees(data, tree_seeds, executor, on_progress)
                    trees.update(zip(indices, new_trees, strict=True))
                views[name], encoded_by_view[name] = view, encoded.to("cpu")
            on_progress(total_steps)
        return DeepForest([trees[index] for index in range(len(seeds))], views), encoded_by_view

    def predict_out_of_bag(
        self, trees: list[DeepTree], encoded: dict[str, NetworkInputs], threads: TorchThreadPool
    ) -> NDArray[np.float64]:
        """Average each sample's out-of-bag trees: (n_samples, n_values), NaN if there are none."""
        oob_rows = [np.flatnonzero(self._count_draws(tree.seed) == 0) for tree in trees]
        inputs = [encoded[tree.view_name] for tree in trees]
        results = threads.map(DeepTree.traverse, trees, inputs, oob_rows)
        sums = np.zeros((len(self.groups), len(trees[0].nodes[0].prior)))
        for rows, result in zip(oob_rows, results, strict=True):
            sums[rows] += result.predictions
        n_trees = np.bincount(np.concatenate(oob_rows), minlength=len(sums))
        return sums / np.where(n_trees, n_trees, np.nan)[:, None]

    def _count_draws(self, seed: int) -> NDArray[np.intp]:
        if not self.parameters.bootstrap:
            return np.ones_like(self.groups)
        return draw_bootstrap(self.groups, derive_seed(seed, BOOTSTRAP_KEY))

    def _distribute_trees(
        self, view: _ViewData, seeds: list[int], executor: ThreadExecutor, on_progress: Callback
    ) -> list[DeepTree]:
        """Submit one task per tree. Stacked MLPs share one task, to round as in a local fit."""
        is_stacked = choose_stack_size(self._build_root(view, 0), view.source.inputs.device) > 1
        seeds_by_task = [seeds] if is_stacked else [[seed] for seed in seeds]
        on_result = partial(on_progress, view.schedule.estimate_steps() * len(seeds_by_task[0]))
        task = partial(self._build_trees_in_worker, view)
        results = executor.map(task, seeds_by_task, on_progress=on_result)
        return [tree for trees in results for tree in trees]

    def _build_trees_in_worker(self, view: _ViewData, seeds: list[int]) -> list[DeepTree]:
        with TorchThreadPool(1) as threads:
            return self._build_trees(view, seeds, threads, on_progress=lambda _: None)

    def _build_root(self, view: _ViewData, tree_seed: int) -> NodeNetwork:
        example, seed = view.source.inputs[:2], derive_seed(tree_seed, INITIALIZATION_KEY)
        factory = _config.resolve_network(self.parameters, view.name, example.ndim - 2)
        return build_network(factory, example, self.objective.n_outputs, seed)

    def _build_trees(
        self, view: _ViewData, seeds: list[int], threads: TorchThreadPool, on_progress: Callback
    ) -> list[DeepTree]:
        parameters, example = self.parameters, view.source.inputs[:2]
        roots = list(threads.map(partial(self._build_root, view), seeds))
        if len({root.head for root in roots}) < len(roots):
            raise ValueError("network must return a new network at each call; got a reused one.")
        trainer = NodeTrainer(
            view.source,
            torch.tensor(self.targets, device=example.device),
            self.objective,
            parameters.batch_size,
            threads,
            on_progress,
            use_bfloat16=threads.run_task(should_use_bfloat16, roots[0], example),
            uses_rng=threads.run_task(uses_rng_in_training, roots[0], example),
            stack_size=choose_stack_size(roots[0], example.device),
            n_streams=choose_stream_count(roots, example.device),
        )
        counts = np.array([self._count_draws(seed) for seed in seeds])
        weights = self.weights * counts
        strategy = NetworkGrowthStrategy(roots, self.targets, weights, view.schedule, trainer)
        split_config = SplitConfig(
            CRITERIA[parameters.criterion],
            n_features=math.isqrt(roots[0].head.in_features),
            min_samples_leaf=parameters.min_samples_leaf,
        )
        all_splits = build_trees(strategy, list(map(np.flatnonzero, counts)), seeds, split_config)
        for node in strategy.nodes:
            if node.network is not None:
                node.network.cpu()
        trees, average_path = [], parameters.average_path
        for tree_index, seed in enumerate(seeds):
            indices = np.flatnonzero(np.equal(strategy.tree_indices, tree_index))
            splits, nodes = all_splits.extract_tree(indices), [strategy.nodes[i] for i in indices]
            tree = DeepTree(splits, nodes, view.name, seed, self.objective, average_path)
            trees.append(tree.remove_outcomes())
        return trees
