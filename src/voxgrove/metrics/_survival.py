"""Validation of right-censored survival targets, and the concordance index."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from voxgrove._utils.jit import kernel
from voxgrove._utils.validation import get_field_names

_TIE_TOLERANCE = 1e-8  # maximum difference between tied risks


def is_survival_target(y: Any) -> bool:
    """Return True if `y` has two fields, as required for (event, time)."""
    return len(get_field_names(y)) == 2


def read_survival(y: Any) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Validate a structured array or DataFrame of (event, time), and return the two columns."""
    y = y.to_records(index=False) if isinstance(y, pd.DataFrame) else np.asarray(y)
    names = list(y.dtype.names or ())
    if len(names) != 2 or y.ndim != 1:
        raise ValueError(
            "y must be a 1D structured array of the event indicator and the time, such as "
            f"np.rec.fromarrays([event, time]); got shape {y.shape} and the fields {names}."
        )
    names.sort(key=lambda name: not np.isin(y[name], (0, 1)).all())  # the time may be first
    if len(invalid := y[names[0]][~np.isin(y[names[0]], (0, 1))].tolist()):
        raise ValueError(
            f"The first field of y, {names[0]!r}, must be True or 1 for an event, and False or 0 "
            f"for a censored time; got {invalid[0]!r}."
        )
    time = check_array(
        y[names[1]], input_name="time", dtype=np.float64, ensure_2d=False, ensure_non_negative=True
    )
    return y[names[0]].astype(bool), time


def concordance_index(
    y_true: ArrayLike, risk: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Compute Harrell's C: the fraction of comparable pairs whose earlier event has a higher risk.

    A pair is comparable if one sample has an event, and the other has a later time or is censored
    at the same time. A pair with tied risks counts as 0.5.

    Parameters
    ----------
    y_true : structured array of shape (n_samples,)
        The event indicator and the time, in this order.
    risk : array-like of shape (n_samples,)
    sample_weight : array-like of shape (n_samples,), optional
        The weight of a pair is the product of its two sample weights.

    Returns
    -------
    float
        1 for a perfect ranking, and 0.5 for a random one.
    """
    event, time = read_survival(y_true)
    risks = column_or_1d(check_array(risk, input_name="risk", dtype=np.float64, ensure_2d=False))
    weights = np.ones(len(time)) if sample_weight is None else column_or_1d(sample_weight)
    check_consistent_length(time, risks, weights)
    (score,) = Concordance(event, time, risks, _TIE_TOLERANCE)(weights[:, None])
    if np.isnan(score):
        raise ValueError("y_true has no comparable pair: no event precedes another sample's time.")
    return float(score)


class Concordance:
    """Harrell's C of fixed risks, for any number of sample weight vectors.

    If all times are equal, it is the area under the ROC curve. Risks within `tolerance` are tied.
    """

    def __init__(
        self, event: NDArray[np.bool_], time: NDArray, risk: NDArray, tolerance: float = 0.0
    ) -> None:
        self.order = np.argsort(risk, kind="stable")
        is_boundary = np.diff(risk[self.order]) > tolerance
        self.tie_offsets = np.r_[0, 1 + np.flatnonzero(is_boundary), len(risk)]
        self.event = event[self.order]
        # Rank by descending time, so that an event is comparable with all samples of lower rank.
        time_keys = 2 * np.unique(time, return_inverse=True)[1] + ~event
        self.time_ranks = np.unique(-time_keys, return_inverse=True)[1][self.order]

    def __call__(self, weights: NDArray, groups: NDArray | None = None) -> NDArray[np.float64]:
        """Return C or NaN per column of `weights`, which has a row per sample, or per group."""
        rows = self.order if groups is None else groups[self.order]
        weights = np.array(weights, dtype=np.float64, order="C")
        return _compute_concordance(self.tie_offsets, self.event, self.time_ranks, rows, weights)


@kernel
def _compute_concordance(
    tie_offsets: NDArray[np.intp],
    event: NDArray[np.bool_],
    time_ranks: NDArray[np.intp],
    rows: NDArray[np.intp],
    weights: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Iterate by ascending risk, and accumulate the weights in a Fenwick tree over `time_ranks`."""
    n_columns = weights.shape[1]
    tree = np.zeros((time_ranks.max() + 2, n_columns))
    doubled_concordant, comparable = np.zeros(n_columns), np.zeros(n_columns)
    for tie_index in range(len(tie_offsets) - 1):
        start, stop = tie_offsets[tie_index], tie_offsets[tie_index + 1]
        # Counting before and after the insertion counts lower risks twice, and tied risks once.
        _count_pairs(start, stop, event, time_ranks, rows, weights, tree, doubled_concordant)
        for i in range(start, stop):
            node, row = time_ranks[i] + 1, rows[i]
            while node < len(tree):
                for j in range(n_columns):
                    tree[node, j] += weights[row, j]
                node += node & -node
        _count_pairs(start, stop, event, time_ranks, rows, weights, tree, doubled_concordant)
    _count_pairs(tie_offsets[0], len(event), event, time_ranks, rows, weights, tree, comparable)
    return doubled_concordant / (2 * comparable)


@kernel
def _count_pairs(
    start: int,
    stop: int,
    event: NDArray[np.bool_],
    time_ranks: NDArray[np.intp],
    rows: NDArray[np.intp],
    weights: NDArray[np.float64],
    tree: NDArray[np.float64],
    total: NDArray[np.float64],
) -> None:
    for i in range(start, stop):
        node, row = time_ranks[i] * event[i], rows[i]
        while node:
            for j in range(len(total)):
                total[j] += weights[row, j] * tree[node, j]
            node -= node & -node
