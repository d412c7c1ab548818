"""Objectives: the only interface through which training and prediction interpret the targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import cross_entropy

from voxgrove._utils.records import check_array_bounds, check_condition

FloatArray = NDArray[np.float64]


class NodeStatistics(NamedTuple):
    """The statistics of the targets in one node.

    Attributes
    ----------
    weights : ndarray of shape (n_samples,)
        The training weights within the node, which sum to 1.
    split_statistics : ndarray of shape (n_samples, n_statistics)
        The additive statistics of each sample, in the layout of the split criterion.
    prior : ndarray of shape (n_values,)
        The input-independent prediction. In a pure node, no network is trained.
    """

    weights: FloatArray
    split_statistics: FloatArray
    prior: FloatArray
    is_pure: bool


class Objective(ABC):
    """The loss and split statistics of a target type. It is saved, so it holds no training data."""

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of network outputs."""

    @abstractmethod
    def compute_node_statistics(self, targets: NDArray, weights: FloatArray) -> NodeStatistics:
        """Summarize the `targets` of a node's samples, whose `weights` are all positive."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the unweighted loss of each sample; batches are sampled by weight."""

    @abstractmethod
    def predict(self, outputs: NDArray[np.float32], prior: FloatArray) -> FloatArray:
        """Convert a node's network `outputs` to predictions of shape (n_samples, n_values)."""

    def check_priors(self, priors: FloatArray, n_nodes: int) -> None:
        """Raise ValueError unless `compute_node_statistics` can produce the stored `priors`."""
        check_array_bounds(priors, "trees.priors", (n_nodes, self.n_outputs))


@dataclass
class ClassificationObjective(Objective):
    """Targets are class indices. In each node, all classes present have the same total weight.

    `n_classes` refers to the entire training set. With `undo_reweighting`, predictions are
    corrected for the class frequencies of the node.
    """

    n_classes: int
    undo_reweighting: bool

    @property
    def n_outputs(self) -> int:
        """One logit per class."""
        return self.n_classes

    def compute_node_statistics(self, targets: NDArray, weights: FloatArray) -> NodeStatistics:
        """Reweight the samples by the inverse class frequencies of the node."""
        class_totals = np.bincount(targets, weights, minlength=self.n_classes)
        n_present = int(np.count_nonzero(class_totals))
        weights = weights / class_totals[targets] / n_present
        one_hot = weights[:, None] * (targets[:, None] == np.arange(self.n_classes))
        return NodeStatistics(weights, one_hot, class_totals / class_totals.sum(), n_present == 1)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy."""
        return cross_entropy(outputs, targets, reduction="none")

    def predict(self, outputs: NDArray[np.float32], prior: FloatArray) -> FloatArray:
        """Return class probabilities, which are 0 for classes that are absent from the node."""
        # Bayes' rule: the network was trained with a uniform class prior.
        frequencies = prior if self.undo_reweighting else np.sign(prior)
        with np.errstate(divide="ignore"):
            return softmax(outputs + np.log(frequencies), axis=1)

    def check_priors(self, priors: FloatArray, n_nodes: int) -> None:
        """Require one class distribution per node."""
        check_array_bounds(priors, "trees.priors", (n_nodes, self.n_classes), 0, 1)
        check_condition(np.isclose(priors.sum(axis=1), 1), "trees.priors", "must sum to 1 per node")


@dataclass
class RegressionObjective(Objective):
    """Targets are standardized real values."""

    n_outputs = 1

    def compute_node_statistics(self, targets: NDArray, weights: FloatArray) -> NodeStatistics:
        """Center the targets on the node's mean, which minimizes rounding errors in float32."""
        weights = weights / weights.sum()
        mean = weights @ targets
        statistics = np.column_stack((weights, weights * (targets - mean)))
        return NodeStatistics(weights, statistics, np.array([mean]), not np.ptp(targets))

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the squared error."""
        return (outputs[:, 0] - targets.to(outputs)).square()

    def predict(self, outputs: NDArray[np.float32], prior: FloatArray) -> FloatArray:
        """Return the outputs as float64."""
        return outputs.astype(np.float64)
