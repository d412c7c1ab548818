"""Removal of the bias that unbalanced folds add to the ranking of pooled predictions.

Holding out a patient lowers the prior of that patient's outcome in the training set. Pooled over
folds, a model that predicts the prior then scores below chance: 0 for leave-one-patient-out.
"""

import numpy as np
from numpy.typing import NDArray

from voxgrove.model_selection._scorers import TargetScorer
from voxgrove.model_selection._split import Fold

_MIN_PRIOR_SCORE = 0.35
# Training sets up to this multiple of the smallest get identical counts, since rounding the counts
# would leave differences between their priors.
_MAX_EQUALIZED_RATIO = 1.25


def rebalance_folds(
    folds: list[Fold], scorer: TargetScorer, patients: NDArray[np.intp], seed: int
) -> list[Fold]:
    """Subsample the training sets to equal priors, if their priors would bias the pooled score."""
    if not scorer.score_priors(folds) < _MIN_PRIOR_SCORE:
        return folds
    strata, rng = scorer.compute_strata(), np.random.default_rng(seed)
    counts = np.array([np.bincount(strata[t], minlength=strata.max() + 1) for t, _ in folds])
    min_counts = counts.min(axis=0)
    shared_strata = np.flatnonzero(min_counts)  # a stratum that a training set lacks is kept whole
    balanced_folds = []
    for (train, test), excess in zip(folds, counts, strict=True):
        ratio = min(excess[shared_strata] / min_counts[shared_strata], default=1)
        excess -= np.rint(min_counts * (ratio if ratio > _MAX_EQUALIZED_RATIO else 1)).astype(int)
        # Drop whole patients first, so that the numbers of patients are balanced too.
        patient_ranks = rng.permutation(patients.max() + 1)
        rows = train[np.argsort(patient_ranks[patients[train]], kind="stable")]
        dropped = [row for s in shared_strata for row in rows[strata[rows] == s][: excess[s]]]
        balanced_folds.append((train[~np.isin(train, dropped)], test))
    return balanced_folds
