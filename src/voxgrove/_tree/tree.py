"""Fitted trees as flat arrays, and their traversal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.jit import kernel

# The values of `TreeArrays.feature` for nodes without a split.
LEAF = -1
TRANSITION = -2  # the samples are replaced by finer-scale ones, which continue to the only child

_BLOCK_SIZE = 256  # samples per batch; their features stay in the CPU cache across all trees


@dataclass(frozen=True)
class TreeArrays:
    """One or more trees. Every node has a higher index than its parent."""

    roots: NDArray[np.int32]  # (n_trees,)
    feature: NDArray[np.int32]  # (n_nodes,): the split feature, `LEAF` or `TRANSITION`
    threshold: NDArray[np.float32]  # (n_nodes,): greater values go to ``left_child + 1``
    left_child: NDArray[np.int32]  # (n_nodes,): -1 for a leaf
    gain: NDArray[np.float32]  # (n_nodes,): the criterion's score of the split
    node_statistics: NDArray[np.float32]  # (n_nodes, n_totals): sums over the training samples

    @classmethod
    def concatenate(cls, parts: Sequence["TreeArrays"]) -> "TreeArrays":
        """Merge separately built trees into one set of arrays, in the order of `parts`."""
        shifts = np.cumsum([0, *(len(part.feature) for part in parts[:-1])], dtype=np.int32)
        shifted = list(zip(parts, shifts, strict=True))
        children = [part.left_child + shift * (part.left_child >= 0) for part, shift in shifted]
        return cls(
            roots=np.concatenate([part.roots + shift for part, shift in shifted]),
            feature=np.concatenate([part.feature for part in parts]),
            threshold=np.concatenate([part.threshold for part in parts]),
            left_child=np.concatenate(children),
            gain=np.concatenate([part.gain for part in parts]),
            node_statistics=np.concatenate([part.node_statistics for part in parts]),
        )

    def extract_tree(self, nodes: NDArray[np.intp]) -> "TreeArrays":
        """Return the tree that consists of `nodes`, in ascending order, renumbered from 0."""
        child = self.left_child[nodes]
        return TreeArrays(
            roots=np.zeros(1, dtype=np.int32),
            feature=self.feature[nodes],
            threshold=self.threshold[nodes],
            left_child=np.where(child < 0, -1, np.searchsorted(nodes, child)).astype(np.int32),
            gain=self.gain[nodes],
            node_statistics=self.node_statistics[nodes],
        )

    def list_edges(self) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """Return the parent and the child of every edge."""
        parents, splits = np.flatnonzero(self.feature != LEAF), np.flatnonzero(self.feature >= 0)
        return np.r_[parents, splits], np.r_[self.left_child[parents], self.left_child[splits] + 1]

    def compute_importances(self, n_features: int, node_mask: NDArray | bool = True) -> NDArray:
        """Sum ``gain * node weight`` per feature, over the split nodes in `node_mask`."""
        is_split = (self.feature >= 0) & node_mask
        weighted_gains = self.gain[is_split] * self.node_statistics[is_split].sum(axis=1)
        return np.bincount(self.feature[is_split], weighted_gains, n_features)

    def route_samples(self, features: NDArray[np.float32], nodes: NDArray[np.int32]) -> None:
        """Advance `nodes` in place until every sample reaches a leaf or a transition.

        `features` has shape (n_samples, n_features). `nodes` has shape (n_trees, n_samples) and
        contains the current node of each sample in each tree.
        """
        _traverse_trees(self.feature, self.threshold, self.left_child, features, nodes)


@kernel
def _traverse_trees(
    feature: NDArray[np.int32],
    threshold: NDArray[np.float32],
    left_child: NDArray[np.int32],
    features: NDArray[np.float32],
    nodes: NDArray[np.int32],
) -> None:
    # The samples of a block advance one level per iteration, without branches, so that the CPU
    # overlaps their memory reads. Unsigned indices avoid numba's check for negative indices.
    active_samples = np.empty(_BLOCK_SIZE, dtype=np.uint32)
    for start in range(0, nodes.shape[1], _BLOCK_SIZE):
        for tree in range(len(nodes)):
            node_indices = nodes[tree]
            n_active = np.uint32(0)
            for sample in range(start, min(start + _BLOCK_SIZE, len(node_indices))):
                active_samples[n_active] = sample
                n_active += np.uint32(feature[np.uint32(node_indices[sample])] >= 0)
            while n_active:
                n_previous, n_active = n_active, np.uint32(0)
                for i in range(n_previous):
                    sample_index = active_samples[i]
                    node = np.uint32(node_indices[sample_index])
                    is_right = features[sample_index, np.uint32(feature[node])] > threshold[node]
                    node = np.uint32(left_child[node] + is_right)
                    node_indices[sample_index] = node
                    active_samples[n_active] = sample_index
                    n_active += np.uint32(feature[node] >= 0)
