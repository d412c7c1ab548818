"""Breadth-first tree construction, independent of the type of forest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree.frontier import Frontier, compute_offsets, sum_segments
from voxgrove._tree.hash_rng import hash_seed
from voxgrove._tree.splitter import LevelData, SplitConfig, find_splits
from voxgrove._tree.tree import LEAF, TRANSITION, TreeArrays
from voxgrove._utils.jit import kernel


class Refinement(NamedTuple):
    """The finer-scale samples that replace those of the nodes with a scale transition."""

    sizes: NDArray[np.int64]  # (n_nodes,): new samples per node; 0 if it is not refined
    samples: NDArray[np.int32]  # (sizes.sum(),)


class GrowthStrategy(ABC):
    """The callbacks of `build_trees` that are specific to one type of forest."""

    @abstractmethod
    def prepare_level(self, frontier: Frontier) -> LevelData:
        """Compute the features and statistics of the samples in `frontier`."""

    def refine_nodes(self, frontier: Frontier, unsplit: NDArray[np.bool_]) -> Refinement:
        """Return finer-scale samples for `unsplit` nodes. Those that get none become leaves."""
        return Refinement(np.zeros(len(frontier), dtype=np.int64), np.empty(0, dtype=np.int32))


def build_trees(
    strategy: GrowthStrategy,
    root_samples: Sequence[NDArray[np.integer]],
    seeds: Sequence[int] | NDArray[np.uint64],
    config: SplitConfig,
) -> TreeArrays:
    """Grow one tree for each item of `root_samples` and `seeds`.

    All trees advance one level at a time, so that `strategy` can batch their nodes. Nodes are
    numbered level by level, as in the frontiers.
    """
    roots = np.arange(len(seeds))
    frontier = Frontier(
        depth=0,
        nodes=roots,
        parents=np.full(len(roots), -1),
        trees=roots,
        seeds=np.array(seeds, dtype=np.uint64),
        offsets=compute_offsets([len(samples) for samples in root_samples]),
        samples=np.concatenate(root_samples).astype(np.int32),
    )
    level_arrays = []
    while len(frontier):
        level = strategy.prepare_level(frontier)
        node_totals = sum_segments(level.totals, level.rows, frontier.offsets)
        feature, threshold, gain = find_splits(frontier, level, node_totals, config)
        refinement = strategy.refine_nodes(frontier, feature == LEAF)
        feature[refinement.sizes > 0] = TRANSITION
        left_child, frontier = _build_next_frontier(frontier, level, feature, threshold, refinement)
        level_arrays.append((feature, threshold, left_child, gain, node_totals.astype(np.float32)))
    return TreeArrays(roots.astype(np.int32), *map(np.concatenate, zip(*level_arrays, strict=True)))


def _build_next_frontier(
    frontier: Frontier,
    level: LevelData,
    feature: NDArray[np.int32],
    threshold: NDArray[np.float32],
    refinement: Refinement,
) -> tuple[NDArray[np.int32], Frontier]:
    """Return the left child of each node, and the frontier of all children."""
    split_nodes, refined_nodes = np.flatnonzero(feature >= 0), np.flatnonzero(feature == TRANSITION)
    samples = frontier.samples, frontier.offsets, level.features, level.rows
    child_samples, child_sizes = _partition_samples(*samples, split_nodes, feature, threshold)
    parents = np.concatenate((np.repeat(split_nodes, 2), refined_nodes))
    is_right = np.concatenate((np.tile([0, 1], len(split_nodes)), np.zeros_like(refined_nodes)))
    nodes = frontier.nodes[-1] + 1 + np.arange(len(parents))
    left_child = np.full(len(frontier), -1, dtype=np.int32)
    left_child[parents[is_right == 0]] = nodes[is_right == 0]
    return left_child, Frontier(
        depth=frontier.depth + 1,
        nodes=nodes,
        parents=frontier.nodes[parents],
        trees=frontier.trees[parents],
        seeds=_derive_child_seeds(frontier.seeds[parents], is_right),
        offsets=compute_offsets(np.concatenate((child_sizes, refinement.sizes[refined_nodes]))),
        samples=np.concatenate((child_samples, refinement.samples)),
    )


@kernel
def _partition_samples(
    samples: NDArray[np.int32],
    offsets: NDArray[np.int64],
    features: NDArray[np.float32],
    rows: NDArray[np.int32],
    split_nodes: NDArray[np.int64],
    feature: NDArray[np.int32],
    threshold: NDArray[np.float32],
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the samples and sizes of the children of `split_nodes`. The partition is stable."""
    child_samples = np.empty(len(samples), dtype=np.int32)
    right_samples = np.empty(len(samples), dtype=np.int32)
    child_sizes = np.empty(2 * len(split_nodes), dtype=np.int64)
    end = 0
    for i in range(len(split_nodes)):
        node, start, n_right = split_nodes[i], end, 0
        for position in range(offsets[node], offsets[node + 1]):
            # Writing to both buffers is cheaper than an unpredictable branch.
            is_right = features[rows[position], feature[node]] > threshold[node]
            child_samples[end] = right_samples[n_right] = samples[position]
            end += 1 - is_right
            n_right += is_right
        child_sizes[2 * i], child_sizes[2 * i + 1] = end - start, n_right
        for position in range(n_right):
            child_samples[end + position] = right_samples[position]
        end += n_right
    return child_samples[:end], child_sizes


@kernel
def _derive_child_seeds(seeds: NDArray[np.uint64], keys: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Hash the parents' `seeds` in place with `keys`: 0 for a left child, 1 for a right child."""
    for i in range(len(seeds)):
        seeds[i] = hash_seed(seeds[i], keys[i])
    return seeds
