"""Cross-validation of several estimators on the same folds, with bootstrap intervals."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_consistent_length

from voxgrove._cache.disk_cache import Cache, MemoryLike
from voxgrove._imaging.case import assign_scan_ids
from voxgrove._tree import encode_groups
from voxgrove._utils.patients import (
    find_identifier_columns,
    find_patient_columns,
    select_patient_ids,
)
from voxgrove._utils.progress import Verbosity
from voxgrove._utils.seeding import RandomStateLike, draw_seeds
from voxgrove._utils.validation import check_finite, check_verbose, get_field_names
from voxgrove.metrics import format_intervals
from voxgrove.metrics._bootstrap import Bootstrap
from voxgrove.model_selection._fold_runner import FoldRunner
from voxgrove.model_selection._group_routing import check_inner_splits
from voxgrove.model_selection._rebalancing import rebalance_folds
from voxgrove.model_selection._scorers import TargetScorer, create_scorer
from voxgrove.model_selection._split import Fold, RepeatedStratifiedGroupKFold


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    table : DataFrame
        One row per estimator. Each metric has a column, such as ``auc``, and two for its 95%
        confidence interval, ``auc_low`` and ``auc_high``.
    differences : DataFrame
        One row per pair of estimators and metric: ``first`` minus ``second`` is ``difference``,
        with ``low``, ``high`` and a two-sided ``p_value``, not corrected for multiple comparisons.
    predictions : DataFrame
        One row per estimator, fold and test sample: ``estimator``, ``fold``, ``row`` (the index
        in X), ``group``, the true target, ``y_pred``, and ``proba_<class>`` for each class.
    positives : list
        The class whose sensitivity is reported, or all classes if there are more than two.
    n_resamples : int
    """

    table: pd.DataFrame
    differences: pd.DataFrame
    predictions: pd.DataFrame
    positives: list[Any]
    n_resamples: int

    def summary(self, digits: int = 3) -> pd.DataFrame:
        """Return `table` formatted as strings, such as ``0.61 [0.58, 0.64]``."""
        header = f"positive: {self.positives[0]}" if len(self.positives) == 1 else None
        return format_intervals(self.table, digits).rename_axis(columns=header)

    def __repr__(self) -> str:
        return self.summary().to_string()

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def compare(
    estimators: Mapping[str, Any],
    X: Any,
    y: Any,
    groups: ArrayLike | None = None,
    cv: Any = None,
    *,
    pos_label: Any = None,
    tol: float = 1e-3,
    memory: MemoryLike = None,
    n_jobs: int | None = None,
    random_state: RandomStateLike = 0,
    verbose: Verbosity = "auto",
) -> Comparison:
    """Cross-validate estimators on the same folds; return a `Comparison` of the pooled predictions.

    The metrics are AUC, sensitivity, specificity, phi and the Brier score for classifiers; R², MAE
    and RMSE for regressors; and the concordance index for survival models. Confidence intervals
    and p-values are computed by resampling patients, each with all its samples and repeats, so
    these do not increase the effective sample size. The models are not refitted per resample.

    Parameters
    ----------
    estimators : dict of estimators, by name
        They are cloned. `groups` is passed to every nested estimator that accepts it. A nested
        search or calibration with an integer `cv` splits by patient.
    X : array-like, list or DataFrame of length n_samples
    y : array-like of shape (n_samples,)
        Class labels, regression targets, or a structured array of (event, time).
    groups : array-like of shape (n_samples,), optional
        The patient of each sample. By default, the patient column of X if it has one, such as
        "patient", "PatientID" or "subject"; such a column is never passed to the estimators.
        Otherwise each scan, or else each sample, is a separate patient, and a column such as "ID"
        with repeated values raises ValueError.
    cv : int, splitter or list of (train, test), optional
        By default, ``RepeatedStratifiedGroupKFold()``: ten repeats of ten folds. An integer is the
        number of folds of a single repeat. Folds that split a patient raise ValueError. If the
        folds are unbalanced, as in leave-one-patient-out, the training sets are subsampled to equal
        outcome frequencies; otherwise the pooled AUC or concordance would be biased downward.
    pos_label : optional
        The positive class in binary classification. By default, the last in sorted order.
    tol : float, default=0.001
        The number of resamples doubles, up to 256,000, until every bound changes by less than
        `tol`. For intervals wider than 0.2, the tolerance is proportional to the width.
    memory : path or joblib.Memory, optional
        A cache for the predictions of each fold, so that an interrupted run resumes. One fold per
        estimator is always refitted. The others are reused only if its predictions, the data and
        the estimator's parameters are unchanged.
    n_jobs : int or None, default=None
        The number of processes that fit folds concurrently. voxgrove's forests already use all
        cores. With joblib's Dask backend, the folds are fitted on the cluster.
    random_state : int, RandomState or None, default=0
        Seeds the bootstrap, and any splitter or estimator whose `random_state` is None. Within a
        fold, all estimators receive the same seed.
    verbose : bool or "auto", default="auto"
        Whether to show a progress bar; "auto" shows one in terminals and notebooks.
    """
    if not isinstance(estimators, Mapping) or not estimators:
        raise TypeError(f"estimators must be a dict such as {{'svm': SVC()}}; got {estimators!r}.")
    check_finite(tol, "tol", allow_zero=False)
    check_verbose(verbose)
    X, groups = _validate_inputs(X, y, groups)
    scorer = create_scorer(list(estimators.values()), y, pos_label)
    patients = encode_groups(groups, len(scorer.y))
    group_names = patients if groups is None else np.asarray(groups)
    seed = int(draw_seeds(random_state, 1)[0]) % 2**31
    folds = _create_folds(cv, X, scorer, patients, group_names, seed)
    if patients.max() + 1 < len(patients):
        for name, estimator in estimators.items():
            check_inner_splits(name, estimator)

    runner = FoldRunner(X, scorer, None if groups is None else patients, Cache.open(memory), seed)
    results_by_task = runner.predict_folds(estimators, folds, n_jobs, verbose)
    tables = []
    for name, (index, (_, test)) in product(estimators, enumerate(folds)):
        columns = {"estimator": name, "fold": index, "row": test, "group": group_names[test]}
        columns |= {key: values[test] for key, values in scorer.target_columns.items()}
        tables.append(pd.DataFrame(columns | results_by_task[name, index]))
    predictions = pd.concat(tables, ignore_index=True)
    return _score_predictions(predictions, list(estimators), scorer, patients, seed, tol)


def _validate_inputs(X: Any, y: Any, groups: Any) -> tuple[Any, Any]:
    """Check that the rows are aligned. Return X without patient columns, and the groups."""
    if isinstance(groups, str):
        raise TypeError(f"groups must be an array, such as X[{groups!r}]; got {groups!r}.")
    fields = get_field_names(X)
    if "case" in fields and len(X) != len(y):
        raise ValueError(
            f"y must have one target for each of the {len(X)} lesions in X; got {len(y)}. "
            "Expand per-scan targets with X.case.map(targets)."
        )
    check_consistent_length(X, y, groups)
    indexes = [data.index for data in (X, y, groups) if isinstance(data, pd.Series | pd.DataFrame)]
    if any(not a.equals(b) and set(a) == set(b) for a, b in combinations(indexes, 2)):
        raise ValueError(
            "X, y and groups are paired by position, but their indexes are in different orders. "
            "Align them, as with y.loc[X.index]."
        )
    if groups is None and (groups := select_patient_ids(X)) is None:
        groups = _infer_groups_from_scans(X)
        _check_repeated_identifiers(X, range(len(y)) if groups is None else groups)
    if patient_columns := find_patient_columns(X):
        X = X[[name for name in fields if name not in patient_columns]]
    return X, groups


def _check_repeated_identifiers(X: Any, groups: Iterable[int]) -> None:
    """Raise ValueError if a column such as "ID" has the same value in two of `groups`."""
    for name in find_identifier_columns(get_field_names(X)):
        pairs = pd.DataFrame({"id": list(X[name]), "group": groups}).dropna().drop_duplicates()
        if pairs["id"].duplicated().any():
            raise ValueError(
                f"The column {name!r} of X is named like an identifier and has repeated values, "
                "but groups is None. If it identifies patients, rename it to 'patient'. If it is "
                "a feature, rename it, or pass groups."
            )


def _infer_groups_from_scans(X: Any) -> list[int] | None:
    """Return the scan ID of each row if X consists of (scan, mask) pairs, and None otherwise."""
    if {"image", "mask"} <= set(get_field_names(X)):
        return assign_scan_ids(list(X["image"]))
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU":
        X = X.tolist()
    has_pairs = isinstance(X, list | tuple) and all(
        isinstance(row, list | tuple) and len(row) == 2 and not isinstance(row[0], Number)
        for row in X
    )
    return assign_scan_ids([row[0] for row in X]) if has_pairs else None


def _create_folds(
    cv: Any, X: Any, scorer: TargetScorer, patients: NDArray, group_names: NDArray, seed: int
) -> list[Fold]:
    """Generate all folds, and validate them before any estimator is fitted."""
    if cv is None or isinstance(cv, Integral):
        cv = RepeatedStratifiedGroupKFold(*(() if cv is None else (int(cv), 1)))
    if hasattr(cv, "split"):
        if getattr(cv, "random_state", 0) is None:
            cv = copy.copy(cv)
            cv.random_state = seed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # checked below
            cv = list(cv.split(X, scorer.y, patients))
    rows = np.arange(len(patients))
    if not (folds := [(rows[train], rows[test]) for train, test in cv]):
        raise ValueError("cv yields no folds; expected at least one (train, test) pair.")
    for train, test in folds:
        if overlap := np.intersect1d(group_names[train], group_names[test]).tolist():
            raise ValueError(
                f"cv splits patients: {overlap[0]!r} and {len(overlap) - 1} more are in both the "
                "training and test set. Use a group splitter, such as RepeatedStratifiedGroupKFold."
            )
        scorer.check_training_set(train)
    return rebalance_folds(folds, scorer, patients, seed)


def _score_predictions(
    predictions: pd.DataFrame,
    names: list[str],
    scorer: TargetScorer,
    patients: NDArray[np.intp],
    seed: int,
    tol: float,
) -> Comparison:
    """Bootstrap the metrics of each estimator, followed by their differences for each pair."""
    tables = [predictions[predictions["estimator"] == name] for name in names]
    test_patients = np.unique(patients[tables[0]["row"]], return_inverse=True)[1]
    statistics = [scorer.create_statistic(table, test_patients) for table in tables]
    pairs, metrics = list(combinations(range(len(names)), 2)), scorer.metrics
    offsets = range(0, len(names) * len(metrics), len(metrics))  # each estimator's first score

    def compute_scores(counts: NDArray[np.float64]) -> NDArray[np.float64]:
        scores = [statistic(counts) for statistic in statistics]
        return np.concatenate([*scores, *(scores[a] - scores[b] for a, b in pairs)])

    def compute_inflation(scores: NDArray, standard_errors: NDArray) -> NDArray[np.float64]:
        factors = [scorer.compute_inflation(scores[i], standard_errors[i]) for i in offsets]
        pair_factors = [np.maximum(factors[a], factors[b][:, ::-1]) for a, b in pairs]
        return np.concatenate(factors + pair_factors)

    n_patients = test_patients.max() + 1
    result = Bootstrap.from_statistic(compute_scores, n_patients, seed, tol, compute_inflation)
    rows = [result.to_columns(metrics, offset) for offset in offsets]
    table = pd.DataFrame(rows, pd.Index(names, name="estimator"))
    keys = [(names[a], names[b], metric) for a, b in pairs for metric in metrics]
    differences = pd.DataFrame(keys, columns=["first", "second", "metric"])
    values = np.column_stack((result.estimates, result.intervals, result.compute_p_values()))
    differences[["difference", "low", "high", "p_value"]] = values[offsets.stop :]
    positives = getattr(scorer, "positives", [])
    return Comparison(table, differences, predictions, positives, result.replicates.shape[1])
