"""Conversion of probabilities to labels, with class weights and component filters."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.jit import kernel
from voxgrove.metrics._overlap import compute_dice
from voxgrove.sarf._cascade.holdout import MIN_GROUPS
from voxgrove.sarf._prediction.connected_components import (
    compute_relative_distances,
    find_components,
)
from voxgrove.sarf._prediction.probability_map import ProbabilityMap

_MIN_CASES = 5  # with fewer, tuning would fit noise
_WEIGHT_CANDIDATES = (1, 1.25, 0.8, 1.6, 0.63, 2, 0.5)
_FRACTION_CANDIDATES = (0, 0.003, 0.03, 0.2)  # for min_component_fraction
_DISTANCE_CANDIDATES = (np.inf, 1, 0.3, 0.1)  # for max_distances
_MAX_LOST_LESION_RATE = 0.2  # of the cases, in which max_distances may remove a true component
_DEFAULT_FOREGROUND_WEIGHT = 3
_CONFIDENCE_THRESHOLD = 0.9  # above this probability, no candidate weights change the argmax
_MAX_SAMPLED_ROWS = 400_000  # below the threshold, over all cases


class DecisionRule(NamedTuple):
    """Assigns the class with the highest weighted probability, then removes false components.

    Attributes
    ----------
    class_weights : ndarray of shape (n_classes,)
    min_component_fraction : float
        Foreground components smaller than this fraction of the largest become background.
    max_distances : tuple of float
        Per class, the distance from its main component beyond which it becomes background; see
        `compute_relative_distances`. Empty means no limit.
    """

    class_weights: NDArray[np.float32]
    min_component_fraction: float = 0.0
    max_distances: tuple[float, ...] = ()

    def predict_classes(self, proba_map: ProbabilityMap) -> NDArray[np.uint8]:
        """Return the class index of each voxel."""
        row_classes = (proba_map.proba * self.class_weights).argmax(axis=1).astype(np.uint8)
        y_pred = row_classes[proba_map.rows]
        if (self.min_component_fraction or self.max_distances) and y_pred.any():
            box, components, relative_sizes = find_components(y_pred > 0)
            if self.max_distances:
                distances = compute_relative_distances(
                    components, y_pred[box], len(self.max_distances)
                )
                y_pred[box][(distances > self.max_distances)[components, y_pred[box]]] = 0
            y_pred[box][(relative_sizes < self.min_component_fraction)[components]] = 0
        return y_pred


class OutOfBagEvaluation(NamedTuple):
    """The statistics of one out-of-bag case from which decision rules are scored.

    Attributes
    ----------
    proba, histograms : ndarray of shape (n_rows, n_classes)
        A sample of the probabilities, and the true class counts of the voxels that have them.
    dice_after_filtering, n_removed_lesions : ndarray of shape (len(_FRACTION_CANDIDATES),)
        Per candidate, the mean foreground Dice score, and the number of removed components that
        overlap the true foreground.
    dice : ndarray of shape (n_classes - 1,)
        The Dice scores of the unweighted argmax.
    distant_counts : ndarray of shape (len(_DISTANCE_CANDIDATES), 2, n_classes)
        Per candidate, the number of labeled voxels of each predicted class that it removes, and the
        number of those that are correct.
    size_sums : ndarray of shape (n_classes - 1,)
        The denominators of `dice`: the number of true plus predicted voxels.
    """

    proba: NDArray[np.float32]
    histograms: NDArray[np.float32]
    dice_after_filtering: NDArray[np.float64]
    n_removed_lesions: NDArray[np.int64]
    dice: NDArray[np.float64]
    distant_counts: NDArray[np.float64]
    size_sums: NDArray[np.float64]

    @classmethod
    def from_probabilities(
        cls, proba_map: ProbabilityMap, y_true: NDArray[np.int16], n_cases: int
    ) -> Self:
        """Compare `proba_map` with the class indices `y_true`, which are -1 where unlabeled."""
        proba, (n_rows, n_classes) = proba_map.proba, proba_map.proba.shape
        histograms = _count_pairs(proba_map.rows.ravel(), y_true.ravel(), n_rows, n_classes)
        row_classes = proba.argmax(axis=1)
        confusion = _compute_confusion(row_classes, histograms)
        dice = _compute_foreground_dice(confusion)

        dice_after_filtering = np.full(len(_FRACTION_CANDIDATES), dice.mean())
        n_removed_lesions = np.zeros(len(_FRACTION_CANDIDATES), int)
        distant_counts = np.zeros((len(_DISTANCE_CANDIDATES), 2, n_classes))
        if (y_pred := row_classes.astype(np.uint8)[proba_map.rows]).any():
            box, components, relative_sizes = find_components(y_pred > 0)
            distances = compute_relative_distances(components, y_pred[box], n_classes)
            mask = components > 0
            components, y_pred, y_true = components[mask], y_pred[box][mask], y_true[box][mask]
            for i, min_fraction in enumerate(_FRACTION_CANDIDATES):
                is_removed = relative_sizes[components] < min_fraction
                pairs = y_pred[is_removed].astype(np.int32), y_true[is_removed]
                removed_counts = _count_pairs(*pairs, n_classes, n_classes)
                filtered_confusion = confusion - removed_counts
                filtered_confusion[0] += removed_counts.sum(axis=0)
                dice_after_filtering[i] = _compute_foreground_dice(filtered_confusion).mean()
                n_removed_lesions[i] = len(np.unique(components[is_removed & (y_true > 0)]))
            voxel_distances = distances[components, y_pred]
            for i, max_distance in enumerate(_DISTANCE_CANDIDATES):
                is_removed = voxel_distances > max_distance
                pairs = y_pred[is_removed].astype(np.int32), y_true[is_removed]
                removed_counts = _count_pairs(*pairs, n_classes, n_classes)
                distant_counts[i] = removed_counts.sum(axis=1), removed_counts.diagonal()

        # Confident rows are merged into one row per class. Uncertain, labeled rows are subsampled.
        is_uncertain = proba[np.arange(n_rows), row_classes] < _CONFIDENCE_THRESHOLD
        rows = np.flatnonzero(is_uncertain & (histograms @ np.ones(n_classes) > 0))
        step = max(1, len(rows) * n_cases // _MAX_SAMPLED_ROWS)
        confident_confusion = confusion - _compute_confusion(row_classes[rows], histograms[rows])
        proba = np.vstack((np.eye(n_classes, dtype=np.float32), proba[rows[::step]]))
        histograms = np.vstack((confident_confusion, step * histograms[rows[::step]]))
        size_sums = _sum_sizes(confusion)[1:]
        statistics = dice_after_filtering, n_removed_lesions, dice, distant_counts, size_sums
        return cls(proba, histograms, *statistics)

    def score_weights(self, class_weights: NDArray[np.float32]) -> float:
        """Estimate the mean foreground Dice score with `class_weights`."""
        row_classes = (self.proba * class_weights).argmax(axis=1)
        return _compute_foreground_dice(_compute_confusion(row_classes, self.histograms)).mean()

    def score_distances(self) -> NDArray[np.float64]:
        """Estimate the Dice scores after each distance filter: (n_candidates, n_classes)."""
        confusion = _compute_confusion(self.proba.argmax(axis=1), self.histograms)
        n_removed, n_correct = self.distant_counts.swapaxes(0, 1)
        totals = confusion.sum(axis=0) + confusion.sum(axis=1) - n_removed
        return compute_dice((confusion.diagonal() - n_correct).clip(0), totals.clip(0))

    def score_rule(self, rule: DecisionRule) -> float:
        """Estimate the mean foreground Dice score with a result of `tune_decision_rule`."""
        unfiltered = self.dice.mean()
        filtered = self.dice_after_filtering[
            _FRACTION_CANDIDATES.index(rule.min_component_fraction)
        ]
        if rule.max_distances:
            indices = [_DISTANCE_CANDIDATES.index(distance) for distance in rule.max_distances]
            distant = self.score_distances()[indices, range(len(indices))][1:].mean()
            # Both filters remove mostly the same components, so their effects do not add up.
            filtered = max(filtered, distant, key=lambda score: abs(score - unfiltered))
        return float(self.score_weights(rule.class_weights) + filtered - unfiltered)


def tune_decision_rule(
    evaluations: Sequence[OutOfBagEvaluation], n_classes: int, n_groups: int
) -> DecisionRule:
    """Deviate from the argmax only if the out-of-bag Dice improves by over one standard error.

    If ``n_groups < 3``, no out-of-bag cases exist, and all foreground class weights are set to 3 to
    offset under-segmentation.
    """
    weights = np.ones(n_classes, dtype=np.float32)
    if n_groups < MIN_GROUPS:
        weights[1:] = _DEFAULT_FOREGROUND_WEIGHT
    if len(evaluations) < _MIN_CASES:
        return DecisionRule(weights)
    for is_tuned in np.eye(n_classes, dtype=bool):
        candidates = [np.where(is_tuned, np.float32(w), weights) for w in _WEIGHT_CANDIDATES]
        scores = np.transpose([[e.score_weights(w) for e in evaluations] for w in candidates])
        weights = candidates[_select_by_one_standard_error(scores)]

    # Dice is insensitive to small lesions, so a filter must also remove less than one per case.
    n_allowed = np.count_nonzero(np.mean([e.n_removed_lesions for e in evaluations], axis=0) < 1)
    scores = np.array([e.dice_after_filtering[:n_allowed] for e in evaluations])
    min_fraction = _FRACTION_CANDIDATES[_select_by_one_standard_error(scores)]
    return DecisionRule(weights, min_fraction, _tune_max_distances(evaluations))


def _tune_max_distances(evaluations: Sequence[OutOfBagEvaluation]) -> tuple[float, ...]:
    """Choose `DecisionRule.max_distances` by Dice, among those that rarely remove a true object."""
    loss_rates = np.mean([e.distant_counts[:, 1] > 0 for e in evaluations], axis=0)
    allowed_counts = np.count_nonzero(loss_rates < _MAX_LOST_LESION_RATE, axis=0)
    scores = np.array([e.score_distances() for e in evaluations])
    indices = [
        _select_by_one_standard_error(scores[:, :n, class_index])
        for class_index, n in enumerate(allowed_counts)
    ]
    indices[0] = 0  # the background
    return tuple(float(_DISTANCE_CANDIDATES[i]) for i in indices) if any(indices) else ()


def _select_by_one_standard_error(scores: NDArray[np.float64]) -> int:
    """Return the column with the highest mean gain over column 0, minus its standard error."""
    gains = scores - scores[:, :1]
    return int(np.argmax(gains.mean(axis=0) - gains.std(axis=0, ddof=1) / np.sqrt(len(gains))))


def _compute_confusion(y_pred: NDArray[np.integer], histograms: NDArray) -> NDArray[np.float64]:
    """Sum the true class counts `histograms` by predicted class: shape (predicted, true)."""
    columns = [np.bincount(y_pred, counts, histograms.shape[1]) for counts in histograms.T]
    return np.transpose(columns).astype(float)


def _sum_sizes(confusion: NDArray[np.float64]) -> NDArray[np.float64]:
    return confusion.sum(axis=0) + confusion.sum(axis=1)


def _compute_foreground_dice(confusion: NDArray[np.float64]) -> NDArray[np.float64]:
    return compute_dice(confusion.diagonal(), _sum_sizes(confusion))[1:]


@kernel
def _count_pairs(
    rows: NDArray[np.int32], y_true: NDArray[np.int16], n_rows: int, n_classes: int
) -> NDArray[np.float64]:
    """Return the contingency table of `rows` and `y_true`, without unlabeled voxels."""
    counts = np.zeros((n_rows, n_classes))
    for i in range(len(rows)):
        if y_true[i] >= 0:
            counts[rows[i], y_true[i]] += 1
    return counts
