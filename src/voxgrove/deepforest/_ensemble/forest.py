"""The fitted trees, and their traversal at prediction time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import LEAF, TreeArrays
from voxgrove.deepforest._encoders.views import NetworkInputs, View, forward_in_batches
from voxgrove.deepforest._networks import NodeNetwork
from voxgrove.deepforest._objectives.base import ClassificationObjective, Objective
from voxgrove.deepforest._training.threads import TorchThreadPool


class Node(NamedTuple):
    """The fitted state of one node, apart from its split.

    Attributes
    ----------
    network : NodeNetwork or None
        On the CPU, frozen, in evaluation mode. None if the node is pure or too small to train.
    prior : ndarray of shape (n_values,)
        The input-independent prediction, such as the class frequencies.
    losses : ndarray of shape (n_steps,)
    """

    network: NodeNetwork | None
    prior: NDArray[np.float64]
    is_pure: bool
    losses: NDArray[np.float32]


class TraversalResult(NamedTuple):
    """The predictions and decision paths of one tree.

    Attributes
    ----------
    predictions : ndarray of shape (n_samples, n_values)
    node_indicator : ndarray of shape (n_samples, n_nodes)
        True for the nodes on a sample's path, including the last.
    """

    predictions: NDArray[np.float64]
    node_indicator: NDArray[np.bool_]


@dataclass(frozen=True)
class DeepTree:
    """One tree. `splits` and `nodes` use the same node indices, and the root has index 0."""

    splits: TreeArrays
    nodes: list[Node]
    view_name: str
    seed: int
    objective: Objective
    average_path: bool

    def remove_outcomes(self) -> Self:
        """Return the tree without the node statistics of continuous targets or survival times.

        In a node of one patient, they are that patient's outcome. A pure node then keeps the
        predictions of its parent, or if it is the root, predicts the training set's average.
        """
        if isinstance(self.objective, ClassificationObjective):
            return self
        gain, totals = np.zeros_like(self.splits.gain), self.splits.node_statistics[:, :0].copy()
        nodes = [
            node._replace(prior=np.zeros_like(node.prior), is_pure=node.is_pure and index == 0)
            for index, node in enumerate(self.nodes)
        ]
        splits = replace(self.splits, gain=gain, node_statistics=totals)
        return replace(self, splits=splits, nodes=nodes)

    def compute_root_features(self, inputs: NetworkInputs) -> NDArray[np.float32]:
        """Return the root's split features of the encoded `inputs`; none without a network."""
        if (network := self.nodes[0].network) is None:
            return np.empty((len(inputs), 0), np.float32)
        return forward_in_batches(
            [network.trunk, network.top], inputs, np.arange(len(inputs))
        ).numpy()

    def traverse(
        self,
        inputs: NetworkInputs,
        rows: NDArray[np.intp] | None = None,
        max_depth: int | None = None,
    ) -> TraversalResult:
        """Route `rows` of the encoded `inputs` (default: all) to a leaf, or to `max_depth`."""
        rows = np.arange(len(inputs)) if rows is None else rows
        # A node without a network keeps the predictions of its parent, unless it is pure.
        predictions = np.empty((len(rows), len(self.nodes[0].prior)))
        path_sums, n_networks = np.zeros_like(predictions), np.zeros((len(rows), 1))
        node_indicator = np.zeros((len(rows), len(self.nodes)), dtype=bool)
        trunk = None
        stack = [(0, 0, np.arange(len(rows)))]
        while stack:
            node, depth, indices = stack.pop()
            node_indicator[indices, node] = True
            network, prior, is_pure, _ = self.nodes[node]
            if is_pure:
                predictions[indices] = prior
            elif network is not None and len(indices):
                if network.trunk is not trunk:  # a shared trunk is evaluated only once
                    trunk, trunk_indices = network.trunk, indices
                    activations = forward_in_batches([trunk], inputs, rows[indices])
                activation_rows = np.searchsorted(trunk_indices, indices)
                features = forward_in_batches([network.top], activations, activation_rows)
                predictions[indices] = self.objective.predict(network.head(features).numpy(), prior)
                path_sums[indices] += predictions[indices]
                n_networks[indices] += 1
            feature, left = self.splits.feature[node], self.splits.left_child[node]
            if feature != LEAF and depth != max_depth and len(indices):
                is_right = features.numpy()[:, feature] > self.splits.threshold[node]
                stack.append((left, depth + 1, indices[~is_right]))
                stack.append((left + 1, depth + 1, indices[is_right]))
        if self.average_path and n_networks.all():  # n_networks is 0 only if the root is pure
            predictions = path_sums / n_networks
        return TraversalResult(predictions, node_indicator)


@dataclass(frozen=True)
class DeepForest:
    """The fitted trees, and their shared views by name."""

    trees: list[DeepTree]
    views: dict[str, View]

    def traverse(
        self, inputs: NetworkInputs, threads: TorchThreadPool, max_depth: int | None = None
    ) -> Iterator[TraversalResult]:
        """Encode the standardized `inputs` once per view, and route them through every tree."""
        encoded = self._encode_inputs(inputs, threads)
        return threads.map(lambda t: t.traverse(encoded[t.view_name], None, max_depth), self.trees)

    def compute_features(
        self, inputs: NetworkInputs, threads: TorchThreadPool
    ) -> NDArray[np.float32]:
        """Concatenate the features of all root networks: (n_samples, n_features)."""
        encoded = self._encode_inputs(inputs, threads)
        features = threads.map(lambda t: t.compute_root_features(encoded[t.view_name]), self.trees)
        return np.hstack(list(features))

    def _encode_inputs(
        self, inputs: NetworkInputs, threads: TorchThreadPool
    ) -> dict[str, NetworkInputs]:
        return {name: view.encode_inputs(inputs, threads) for name, view in self.views.items()}
