"""Algorithm 1 of Katzmann et al. as a `GrowthStrategy`, which trains networks level by level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import Frontier, GrowthStrategy, LevelData, derive_seed
from voxgrove.deepforest._ensemble.forest import Node
from voxgrove.deepforest._networks import NodeNetwork
from voxgrove.deepforest._training.trainer import NodeTrainer, NodeTrainingJob

# Keys for `derive_seed`. `voxgrove._tree` reserves the keys 0 to 3.
BOOTSTRAP_KEY, INITIALIZATION_KEY, _BATCH_KEY, AUGMENTATION_KEY = 4, 5, 6, 7

MIN_SAMPLES_TO_TRAIN = 8  # distinct samples; a root is exempt, because it has no parent network
_CHILD_STEP_FRACTION = 0.25  # the total steps of each deeper level, relative to those of the root
_MIN_CHILD_STEPS = 10
_CHILD_RATE_FACTOR = 0.5  # at the root's learning rate, children degrade its ranking of the samples


class TrainingSchedule(NamedTuple):
    """The depth of the trees, and the number of steps and peak learning rate of their roots."""

    max_depth: int
    n_steps: int
    learning_rate: float
    share_trunk: bool

    def count_steps(self, depth: int, sample_fraction: float) -> int:
        """Return the number of steps of a node that has `sample_fraction` of its tree's samples."""
        if depth == 0:
            return self.n_steps
        # Only networks with equal step counts can be stacked, so round to a power of 2.
        fraction = 2 ** round(math.log2(sample_fraction))
        n_steps = math.ceil(self.n_steps * _CHILD_STEP_FRACTION * fraction)
        return max(n_steps, min(_MIN_CHILD_STEPS, self.n_steps))

    def estimate_steps(self) -> int:
        """Return the approximate total number of steps of one tree."""
        return round(self.n_steps * (1 + self.max_depth * _CHILD_STEP_FRACTION))


@dataclass
class NetworkGrowthStrategy(GrowthStrategy):
    """Trains a network in each node, and provides its features as split candidates.

    Attributes
    ----------
    roots : sequence of NodeNetwork
        The untrained network of each tree, on the training device.
    targets : ndarray of shape (n_samples, ...)
    weights : ndarray of shape (n_trees, n_samples)
        The sample weights, multiplied by the bootstrap counts.
    nodes, tree_indices : list
        The nodes built so far and the tree of each, by the node indices of `build_trees`.
    """

    roots: Sequence[NodeNetwork]
    targets: NDArray[Any]
    weights: NDArray[np.float64]
    schedule: TrainingSchedule
    trainer: NodeTrainer
    nodes: list[Node] = field(default_factory=list)
    tree_indices: list[int] = field(default_factory=list)

    def prepare_level(self, frontier: Frontier) -> LevelData:
        """Train the network of each frontier node, and compute the features of its samples."""
        jobs, nodes, statistics, objective = {}, [], [], self.trainer.objective
        rate = self.schedule.learning_rate * (_CHILD_RATE_FACTOR if frontier.depth else 1)
        for index, tree in enumerate(frontier.trees):
            rows = frontier.get_node_samples(index)
            node = objective.compute_node_statistics(self.targets[rows], self.weights[tree, rows])
            network = None if node.is_pure else self._initialize_network(frontier, index)
            nodes.append(Node(network, node.prior, node.is_pure, np.empty(0, dtype=np.float32)))
            statistics.append(node.split_statistics)
            if network is not None:
                sample_fraction = len(rows) / np.count_nonzero(self.weights[tree])
                n_steps = self.schedule.count_steps(frontier.depth, sample_fraction)
                seed = derive_seed(frontier.seeds[index], _BATCH_KEY)
                jobs[index] = NodeTrainingJob(network, rows, node.weights, n_steps, rate, seed)

        # The features of a sample differ between trees, so each frontier entry has its own row.
        entries = np.arange(len(frontier.samples), dtype=np.int32)
        features = np.zeros((len(entries), self.roots[0].head.in_features), dtype=np.float32)
        can_split = np.zeros(len(frontier), dtype=bool)
        for index, result in zip(jobs, self.trainer.run_jobs(list(jobs.values())), strict=True):
            features[frontier.offsets[index] : frontier.offsets[index + 1]] = result.features
            nodes[index] = nodes[index]._replace(losses=result.losses)
            can_split[index] = frontier.depth < self.schedule.max_depth
        self.nodes += nodes
        self.tree_indices += frontier.trees.tolist()
        return LevelData(features, np.concatenate(statistics, dtype=np.float32), entries, can_split)

    def _initialize_network(self, frontier: Frontier, index: int) -> NodeNetwork | None:
        """Return the initial network of an impure node, or None if it has too few samples."""
        if frontier.depth == 0:
            return self.roots[frontier.trees[index]]
        parent = self.nodes[frontier.parents[index]].network
        if parent is None or len(frontier.get_node_samples(index)) < MIN_SAMPLES_TO_TRAIN:
            return None
        return self.trainer.threads.run_task(parent.spawn, self.schedule.share_trunk)
