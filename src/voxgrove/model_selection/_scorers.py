"""Validation, prediction and metrics for each type of target."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from voxgrove.metrics._bootstrap import Statistic, sum_by_group
from voxgrove.metrics._survival import Concordance, is_survival_target, read_survival
from voxgrove.model_selection._split import Fold, is_scalar_target

Columns = dict[str, NDArray[Any]]

_LOSS_METRICS = "brier", "mae", "rmse"
_INFLATION_DECAY = 3.0  # see `compute_inflation`; calibrated on a linear model with five features


class TargetScorer(ABC):
    """The targets, as `y` for the estimators and as `target_columns` for the prediction table."""

    metrics: ClassVar[tuple[str, ...]]
    chance_level: ClassVar[float] = 0.5  # of the first metric
    y: Any
    target_columns: Columns

    def compute_inflation(self, score: float, standard_error: float) -> NDArray[np.float64]:
        """Return factors of shape (n_metrics, 2) that widen the lower and upper interval bounds.

        `score` and `standard_error` refer to the first metric. In cross-validation, each patient
        is training data for the predictions of the others, which a bootstrap of the predictions
        ignores. At chance level, this doubles the variance. The excess decays as the signal grows,
        so each factor is solved by fixed-point iteration for a true score at its own bound.
        """
        if not standard_error > 0:
            return np.ones((len(self.metrics), 2))
        factors = np.full(2, np.sqrt(2))
        for _ in range(20):
            signal = (score - self.chance_level) / standard_error + 1.96 * factors * [-1, 1]
            factors = np.sqrt(1 + 1 / (1 + signal.clip(0) ** 2 / _INFLATION_DECAY))
        return np.array([factors[::-1] if m in _LOSS_METRICS else factors for m in self.metrics])

    def check_training_set(self, rows: NDArray[np.intp]) -> None:  # noqa: B027
        """Raise ValueError if no model can be fitted to the targets of `rows`."""

    def score_priors(self, folds: list[Fold]) -> float:
        """Return the pooled rank metric of predicting each training set's prior, or NaN if none."""
        return np.nan

    def compute_strata(self) -> NDArray[np.intp]:
        """Return the index of each sample's outcome category, whose counts determine the prior."""
        return np.zeros(len(self.y), dtype=np.intp)

    def predict_columns(self, model: Any, X: Any) -> Columns:
        """Return the columns of the prediction table for a fitted model."""
        return {"y_pred": np.ravel(model.predict(X))}

    @abstractmethod
    def create_statistic(self, table: pd.DataFrame, patients: NDArray[np.intp]) -> Statistic:
        """Return a function from bootstrap counts to the `metrics` of one estimator's `table`."""


class RegressionScorer(TargetScorer):
    """Scorer for continuous targets."""

    metrics = "r2", "mae", "rmse"
    chance_level = 0.0

    def __init__(self, y: Any) -> None:
        self.y = column_or_1d(check_array(y, input_name="y", ensure_2d=False))
        self.target_columns = {"y_true": self.y}

    def create_statistic(self, table: pd.DataFrame, patients: NDArray[np.intp]) -> Statistic:
        y_true = table["y_true"].to_numpy(float)
        errors, centered = table["y_pred"].to_numpy(float) - y_true, y_true - y_true.mean()
        columns = np.ones(len(y_true)), abs(errors), errors**2, centered, centered**2
        patient_sums = sum_by_group(np.column_stack(columns), patients)

        def compute_metrics(counts: NDArray[np.float64]) -> NDArray[np.float64]:
            sums = patient_sums @ counts
            mae, mse, mean, second_moment = sums[1:] / sums[0]
            return np.array([1 - mse / (second_moment - mean**2), mae, np.sqrt(mse)])

        return compute_metrics


class SurvivalScorer(TargetScorer):
    """Scorer for right-censored times. Predictions are risk scores."""

    metrics = ("concordance",)

    def __init__(self, y: Any) -> None:
        self.y = y
        self.target_columns = dict(zip(("event", "time"), read_survival(y), strict=True))

    def check_training_set(self, rows: NDArray[np.intp]) -> None:
        if not self.target_columns["event"][rows].any():
            raise ValueError("y has no event in a training set; at least two patients need one.")

    def score_priors(self, folds: list[Fold]) -> float:
        event, time = self.target_columns.values()
        hazards = [event[train].sum() / time[train].sum() for train, _ in folds]
        return _score_fold_risks(event, time, hazards, folds)

    def compute_strata(self) -> NDArray[np.intp]:
        event, time = self.target_columns.values()
        return 2 * np.digitize(time, np.quantile(time, [1 / 3, 2 / 3])) + event

    def create_statistic(self, table: pd.DataFrame, patients: NDArray[np.intp]) -> Statistic:
        concordance = Concordance(*(table[name].to_numpy() for name in ("event", "time", "y_pred")))
        return lambda counts: concordance(counts, patients)[None]


class ClassificationScorer(TargetScorer):
    """Scorer for class labels. Multiclass metrics are macro averages of one-vs-rest metrics."""

    metrics = "auc", "sensitivity", "specificity", "phi", "brier"

    def __init__(self, y: Any, pos_label: Any) -> None:
        self.y = column_or_1d(y)
        if n_missing := pd.isna(self.y).sum():
            raise ValueError(f"y has {n_missing} missing values; expected 0. Drop these samples.")
        check_classification_targets(self.y)
        self.classes = classes = np.unique(self.y).tolist()
        self.target_columns = {"y_true": self.y}
        if len({str(name).strip().casefold() for name in classes}) < len(classes):
            raise ValueError(f"y has classes that differ only in case or whitespace: {classes}.")
        if (counts := pd.Series(self.y).value_counts()).min() < 2:
            raise ValueError(
                f"y contains the class {counts.index.tolist()[-1]!r} only once; training and "
                "testing require at least two samples. Correct or drop that sample."
            )
        self.positives = classes[1:] if len(classes) == 2 else classes
        if pos_label is not None:
            if pos_label not in classes or len(classes) != 2:
                raise ValueError(
                    f"pos_label must be a class of a binary y; got {pos_label!r} for {classes=}."
                )
            self.positives = [classes[classes.index(pos_label)]]

    def check_training_set(self, rows: NDArray[np.intp]) -> None:
        if len(classes := np.unique(self.y[rows]).tolist()) < 2:
            raise ValueError(
                f"y has only the class {classes} in a training set. Each class needs two patients."
            )

    def score_priors(self, folds: list[Fold]) -> float:
        scores, times = [], np.zeros(len(self.y))
        for is_positive in (self.y == label for label in self.positives):
            priors = [is_positive[train].mean() for train, _ in folds]
            scores.append(_score_fold_risks(is_positive, times, priors, folds))
        return float(np.mean(scores))

    def compute_strata(self) -> NDArray[np.intp]:
        return np.unique(self.y, return_inverse=True)[1]

    def predict_columns(self, model: Any, X: Any) -> Columns:
        """Add ``proba_<class>``, or ``score_<class>`` for a model without `predict_proba`."""
        if hasattr(model, "predict_proba"):
            prefix, fill_value, scores = "proba", 0.0, model.predict_proba(X)
        else:
            prefix, fill_value, scores = "score", np.finfo(float).min, model.decision_function(X)
            scores = np.column_stack((-scores, scores)) if scores.ndim == 1 else scores
        scores_by_class = dict(zip(model.classes_.tolist(), np.transpose(scores), strict=True))
        return super().predict_columns(model, X) | {
            f"{prefix}_{label}": scores_by_class.get(label, np.full(len(scores), fill_value))
            for label in self.classes
        }

    def create_statistic(self, table: pd.DataFrame, patients: NDArray[np.intp]) -> Statistic:
        y_true = table["y_true"].to_numpy()[:, None] == self.classes  # one-hot
        y_pred = table["y_pred"].to_numpy()[:, None] == self.classes
        columns = [self.classes.index(label) for label in self.positives]
        scores = np.column_stack([get_score_column(table, label) for label in self.positives])
        times = np.zeros_like(patients)  # with equal times, the concordance index is the AUC
        aucs = [Concordance(y_true[:, k], times, scores[:, i]) for i, k in enumerate(columns)]
        has_proba = f"proba_{self.classes[0]}" in table.dropna(axis=1)
        errors = ((scores - y_true[:, columns]) ** 2 if has_proba else np.nan * scores).sum(axis=1)
        totals = sum_by_group(np.column_stack((y_true, y_pred, y_true & y_pred, errors)), patients)

        def compute_metrics(counts: NDArray[np.float64]) -> NDArray[np.float64]:
            *class_sums, squared_error = totals @ counts
            n_true, n_pred, n_correct = np.split(np.array(class_sums), 3)
            n = n_true.sum(axis=0)
            auc = np.mean([compute_auc(counts, patients) for compute_auc in aucs], axis=0)
            sensitivity = (n_correct / n_true)[columns].mean(axis=0)
            specificity = (1 - (n_pred - n_correct) / (n - n_true))[columns].mean(axis=0)
            covariance = n * n_correct.sum(axis=0) - (n_true * n_pred).sum(axis=0)
            variance_product = (n**2 - (n_true**2).sum(axis=0)) * (n**2 - (n_pred**2).sum(axis=0))
            phi = np.where(variance_product > 0, covariance / np.sqrt(variance_product), 0)
            return np.array([auc, sensitivity, specificity, phi, squared_error / n])

        return compute_metrics


def _score_fold_risks(
    event: NDArray[np.bool_], time: NDArray, risks: list[float], folds: list[Fold]
) -> float:
    """Return the pooled concordance, or NaN, if all test samples of fold i have ``risks[i]``."""
    rows = np.concatenate([test for _, test in folds])
    row_risks = np.repeat(risks, [len(test) for _, test in folds])
    return Concordance(event[rows], time[rows], row_risks)(np.ones((len(rows), 1))).item()


def create_scorer(estimators: list[Any], y: Any, pos_label: Any) -> TargetScorer:
    """Infer the target type from `y` and `estimators`, and return its scorer."""
    if is_survival_target(y):
        return SurvivalScorer(y)
    n_classifiers = sum(map(is_classifier, estimators))
    if 0 < n_classifiers < len(estimators):
        raise ValueError(f"estimators must contain only classifiers or none; got {n_classifiers=}.")
    if not is_scalar_target(y):
        raise ValueError(
            "y must have one scalar per sample. For censored times, pass np.rec.fromarrays([event, "
            "time]). To score label maps, use cross_val_predict and evaluate_segmentation."
        )
    return ClassificationScorer(y, pos_label) if n_classifiers else RegressionScorer(y)


def get_score_column(table: pd.DataFrame, label: Any) -> NDArray[np.float64]:
    """Return one estimator's probabilities of the class `label`, or else its decision function."""
    columns = table.dropna(axis=1)
    return columns.get(f"proba_{label}", columns.get(f"score_{label}")).to_numpy(float)
