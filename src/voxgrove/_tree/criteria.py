"""Split criteria, as functions of `totals`: per-sample statistics that are summed over a node.

Criterion                        Totals of one sample
gini, entropy, gini_coefficient  weight, in the column of its class
variance                         weight, weight * target
logrank                          two columns per event time, ascending: weight if this is the last
                                 time at which it is at risk, and weight if its event occurs then

Kernels select a criterion by an integer code, because numba cannot cache function arguments.
"""

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.jit import kernel

_Totals = NDArray[np.float64]  # shape (n_totals,)

GINI, ENTROPY, GINI_COEFFICIENT, VARIANCE, LOG_RANK = range(5)
CLASS_CRITERIA = {"gini": GINI, "entropy": ENTROPY, "gini_coefficient": GINI_COEFFICIENT}
CRITERIA = CLASS_CRITERIA | {"variance": VARIANCE, "logrank": LOG_RANK}


@kernel
def compute_split_gain(criterion: int, left: _Totals, parent: _Totals) -> float:
    """Score the split of a node with the totals `parent` into `left` and ``parent - left``.

    Higher is better; an uninformative split scores 0. Impurity decreases are divided by the node's
    weight, so only the log-rank statistic depends on the scale of the weights.
    """
    if criterion == VARIANCE:
        return _compute_variance_gain(left, parent)
    if criterion == LOG_RANK:
        return _compute_log_rank(left, parent)
    return _compute_class_gain(criterion, left, parent)


@kernel
def _compute_variance_gain(left: _Totals, parent: _Totals) -> float:
    right_weight = parent[0] - left[0]
    if min(left[0], right_weight) <= 1e-9 * parent[0]:
        return 0.0
    difference = left[1] / left[0] - (parent[1] - left[1]) / right_weight
    return difference**2 * left[0] * right_weight / parent[0] ** 2


@kernel
def _compute_log_rank(left: _Totals, parent: _Totals) -> float:
    """Return the chi-squared statistic of the log-rank test, with weights as counts."""
    at_risk = left_at_risk = excess = variance = 0.0
    for k in range(len(parent) - 2, -1, -2):
        at_risk += parent[k]
        left_at_risk += left[k]
        n_events = parent[k + 1]
        if n_events > 0 and at_risk > 1:
            fraction = left_at_risk / at_risk
            excess += left[k + 1] - n_events * fraction
            variance += n_events * fraction * (1 - fraction) * (at_risk - n_events) / (at_risk - 1)
    return excess**2 / variance if variance > 1e-9 else 0.0


@kernel
def _compute_class_gain(criterion: int, left: _Totals, parent: _Totals) -> float:
    left_weight = weight = 0.0
    for k in range(len(parent)):
        left_weight += left[k]
        weight += parent[k]
    right_weight = weight - left_weight
    if min(left_weight, right_weight) <= 1e-9 * weight:
        return 0.0

    gain = 0.0
    if criterion == GINI:
        for k in range(len(parent)):
            gain += (left[k] / left_weight - (parent[k] - left[k]) / right_weight) ** 2
        return gain * left_weight * right_weight / weight**2
    if criterion == ENTROPY:
        for k in range(len(parent)):
            gain += _xlogx(left[k]) + _xlogx(parent[k] - left[k]) - _xlogx(parent[k])
        return (gain - _xlogx(left_weight) - _xlogx(right_weight) + _xlogx(weight)) / weight
    # Equation 1 of Katzmann et al. 2020: the sum of the Gini coefficients of the class fractions
    # in both children, not weighted by the children's sizes.
    for j in range(len(parent)):
        for k in range(j):
            gain += abs(left[j] - left[k]) / left_weight
            gain += abs(parent[j] - left[j] - parent[k] + left[k]) / right_weight
    return gain / len(parent)


@kernel
def _xlogx(x: float) -> float:
    return x * np.log(x) if x > 0 else 0.0
