"""Stratified cross-validation folds, grouped by patient."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import _safe_indexing, check_consistent_length, check_scalar, column_or_1d

from voxgrove._tree import encode_groups
from voxgrove._utils.seeding import RandomStateLike, draw_seeds
from voxgrove.metrics._survival import is_survival_target, read_survival

Fold = tuple[NDArray[np.intp], NDArray[np.intp]]

_MAX_CLASSES = 20  # a numeric target with more distinct values is treated as continuous
_N_QUANTILE_BINS = 5


class RepeatedStratifiedGroupKFold(BaseCrossValidator):
    """Repeated K-fold cross-validation that assigns all samples of a patient to one fold.

    The folds of one repeat contain about equal fractions of each class. Otherwise, the class priors
    of training and test sets are negatively correlated, which biases pooled scores below chance.
    Continuous targets are stratified by quintile, censored times by event, label maps not at all.

    Parameters
    ----------
    n_splits : int, default=10
    n_repeats : int, default=10
        The defaults follow Katzmann et al. 2020.
    random_state : int, RandomState or None, default=None
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(
        self, n_splits: int = 10, n_repeats: int = 10, random_state: RandomStateLike = None
    ) -> None:
        check_scalar(n_splits, "n_splits", Integral, min_val=2)
        check_scalar(n_repeats, "n_repeats", Integral, min_val=1)
        self.n_splits = n_splits
        self.n_repeats = n_repeats
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the total number of folds of all repeats."""
        return self.n_splits * self.n_repeats

    def split(self, X: Any, y: Any = None, groups: ArrayLike | None = None) -> Iterator[Fold]:
        """Yield the training indices and the test indices of each fold, ordered by repeat.

        Parameters
        ----------
        X : array-like of length n_samples
        y : array-like of length n_samples, optional
        groups : array-like of shape (n_samples,)
            The patient of each sample.
        """
        if groups is None:
            raise ValueError(
                "groups must contain the patient of each sample; got None. If each sample is a "
                "separate patient, pass groups=numpy.arange(len(X))."
            )
        check_consistent_length(X, y, groups)
        patients = encode_groups(groups, np.shape(groups)[0])
        if (n_groups := patients.max() + 1) < self.n_splits:
            raise ValueError(
                f"n_splits must be at most the number of groups, {n_groups}; got {self.n_splits}."
            )
        strata = _compute_strata(y, len(patients))
        fractions = np.zeros((n_groups, strata.max() + 1))
        np.add.at(fractions, (patients, strata), 1 / np.bincount(strata)[strata])
        for seed in draw_seeds(self.random_state, self.n_repeats).tolist():
            folds = _assign_folds(fractions, self.n_splits, seed)[patients]
            for fold in range(self.n_splits):
                yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def is_scalar_target(y: Any) -> bool:
    """Return True if `y` has one scalar per sample, rather than a label map."""
    first_target = _safe_indexing(y, 0)
    return np.size(first_target) == 1 and np.isscalar(np.ravel(first_target)[0])


def _compute_strata(y: Any, n_samples: int) -> NDArray[np.intp]:
    if is_survival_target(y):
        return read_survival(y)[0].astype(np.intp)
    if y is None or not is_scalar_target(y):
        return np.zeros(n_samples, dtype=np.intp)
    values = column_or_1d(y)
    classes, strata = np.unique(values, return_inverse=True)
    if values.dtype.kind in "iuf" and len(classes) > min(_MAX_CLASSES, n_samples // 2):
        return ((rankdata(values, "min") - 1) * _N_QUANTILE_BINS // n_samples).astype(np.intp)
    return strata if len(classes) < n_samples else np.zeros_like(strata)  # file paths are unique


def _assign_folds(fractions: NDArray[np.float64], n_folds: int, seed: int) -> NDArray[np.intp]:
    """Greedily assign each patient to the fold with the smallest fraction of the patient's strata.

    `fractions` has shape (n_patients, n_strata). Patients are processed by descending size with
    random noise, so that small ones can balance large ones. Without noise, as in scikit-learn's
    StratifiedGroupKFold, the repeats would be almost identical.
    """
    noise = np.random.default_rng(seed).lognormal(0, 0.7, len(fractions))
    totals, folds = np.zeros((n_folds, fractions.shape[1])), np.empty(len(fractions), dtype=np.intp)
    for patient in np.argsort(-fractions.sum(axis=1) * noise):
        costs = (totals @ fractions[patient]).round(12)
        folds[patient] = np.lexsort((totals.sum(axis=1), costs))[0]
        totals[folds[patient]] += fractions[patient]
    return folds
