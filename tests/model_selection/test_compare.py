import os
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import AdaBoostClassifier, ExtraTreesClassifier
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    cross_val_predict,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored

from voxgrove.metrics._bootstrap import Bootstrap
from voxgrove.model_selection import RepeatedStratifiedGroupKFold, compare
from voxgrove.model_selection._scorers import ClassificationScorer


def make_dataset(seed=0, n_patients=60, effect=1.0, n_classes=2):
    """Return X, y and groups, with three near-duplicate samples per patient."""
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n_patients)
    X = rng.normal(size=(n_patients, 3)) + effect * np.outer(y, [1, 0, 0])
    groups = np.arange(n_patients).repeat(3)
    return X[groups] + rng.normal(0, 0.05, (len(groups), 3)), y[groups], groups


class SpyClassifier(ClassifierMixin, BaseEstimator):
    """Uses the first column as its score, and records the inputs of fit and predict_proba."""

    fit_calls: ClassVar = []

    def __init__(self, random_state=None):
        self.random_state = random_state

    def fit(self, X, y, groups=None):
        self.classes_, self.predicted_groups_ = np.unique(y), []
        self.fit_calls.append((self, X, groups))
        return self

    def predict_proba(self, X):
        self.predicted_groups_.extend(X[:, -1])
        return ndtr(np.outer(X[:, 0], [-1, 1]))

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


@pytest.fixture
def fit_calls():
    SpyClassifier.fit_calls.clear()
    return SpyClassifier.fit_calls


@pytest.mark.parametrize("pos_label", [None, "diseased"])
def test_compare_pooled_scores_match_scikit_learn(pos_label):
    X, y, groups = make_dataset()
    y, positive = np.array(["diseased", "healthy"])[y], pos_label or "healthy"
    models = {"knn": KNeighborsClassifier(9), "ridge": RidgeClassifier()}
    result = compare(models, X, y, groups, RepeatedStratifiedGroupKFold(3, 2), pos_label=pos_label)
    for name, prefix in ("knn", "proba"), ("ridge", "score"):
        pooled = result.predictions.query("estimator == @name")
        assert sorted(pooled.row) == sorted([*range(180)] * 2)
        y_true, y_pred = pooled.y_true == positive, pooled.y_pred == positive
        scores = pooled[f"{prefix}_{positive}"]
        expected = {
            "auc": metrics.roc_auc_score(y_true, scores),
            "sensitivity": metrics.recall_score(y_true, y_pred),
            "specificity": metrics.recall_score(~y_true, ~y_pred),
            "phi": metrics.matthews_corrcoef(y_true, y_pred),
            "brier": metrics.brier_score_loss(y_true, scores) if prefix == "proba" else np.nan,
        }
        assert result.table.loc[name, list(expected)].to_dict() == pytest.approx(
            expected, nan_ok=True
        )
    difference = result.differences.iloc[0]
    assert difference.difference == pytest.approx(-result.table.auc.diff().iloc[1])
    assert (difference.p_value < 0.05) == (difference.low * difference.high > 0)
    assert "knn" in repr(result)


def test_classification_statistic_with_counts_matches_repeated_rows():
    X, y, groups = make_dataset(n_classes=3)
    pooled = compare({"knn": KNeighborsClassifier(9)}, X, y, groups, 3, tol=0.1).predictions
    counts = np.random.default_rng(1).integers(3, size=(60, 1))
    scores = ClassificationScorer(y, None).create_statistic(pooled, pooled.group.to_numpy())(
        counts.astype(float)
    )[:, 0]
    resampled = pooled.loc[pooled.index.repeat(counts[pooled.group, 0])]
    y_true, proba = np.eye(3)[resampled.y_true], resampled.filter(like="proba").to_numpy()
    expected = [
        metrics.roc_auc_score(y_true, proba),
        metrics.recall_score(resampled.y_true, resampled.y_pred, average="macro"),
        metrics.recall_score(1 - y_true, 1 - np.eye(3)[resampled.y_pred], average="macro"),
        metrics.matthews_corrcoef(resampled.y_true, resampled.y_pred),
        ((y_true - proba) ** 2).sum(axis=1).mean(),
    ]
    assert scores == pytest.approx(expected)


def test_compare_regression_and_survival_scores_match_references():
    X, _, groups = make_dataset()
    y = 1000 * (X[:, 0] + np.random.default_rng(1).normal(size=180))
    result = compare({"linear": LinearRegression(), "mean": DummyRegressor()}, X, y, groups, 3)
    pair = result.predictions.query("estimator == 'linear'")[["y_true", "y_pred"]].to_numpy().T
    scorers = metrics.r2_score, metrics.mean_absolute_error, metrics.root_mean_squared_error
    assert result.table.loc["linear", ["r2", "mae", "rmse"]].tolist() == pytest.approx(
        [s(*pair) for s in scorers]
    )
    assert (result.differences.p_value < 0.01).all()

    y = np.rec.fromarrays([X[:, 1] < 1, np.exp(-y / 1000).round(1)])
    result = compare({"cox": CoxPHSurvivalAnalysis()}, X, y, groups, 3)
    expected = concordance_index_censored(
        *(result.predictions[c] for c in ("event", "time", "y_pred"))
    )
    assert result.table.concordance.item() == pytest.approx(expected[0])


def test_compare_interval_width_is_invariant_to_repeats_and_duplicates():
    X, y, groups = make_dataset()

    def compute_interval_width(rows, n_repeats):
        cv = RepeatedStratifiedGroupKFold(3, n_repeats)
        table = compare({"fixed": SpyClassifier()}, X[rows], y[rows], groups[rows], cv).table
        return (table.auc_high - table.auc_low).item()

    assert compute_interval_width(slice(None), 8) == pytest.approx(
        compute_interval_width(slice(0, None, 3), 1), abs=0.01
    )


def test_compare_intervals_have_about_95_percent_coverage():
    covered = []
    for seed in range(150):
        X, y, groups = make_dataset(seed)
        table = compare({"bayes": GaussianNB()}, X[:, :1], y, groups, 3, tol=0.1).table
        covered.append(table.auc_low.item() < ndtr(0.5**0.5) < table.auc_high.item())
    assert 0.9 <= np.mean(covered) <= 0.99


def test_compare_inflates_intervals_only_near_chance_level():
    def compute_width_ratios(effect):
        """Return the AUC interval widths, relative to a bootstrap without inflation."""
        X, y, groups = make_dataset(effect=effect)
        models = {"first_column": SpyClassifier(), "bayes": GaussianNB()}
        result = compare(models, X, y, groups, 3, tol=0.01)
        scorer = ClassificationScorer(y, None)
        first, second = (
            scorer.create_statistic(table, table.group.to_numpy())
            for _, table in result.predictions.groupby("estimator", sort=False)
        )

        def compute_auc_and_difference(counts):
            auc = first(counts)[0]
            return np.array([auc, auc - second(counts)[0]])

        uninflated = Bootstrap.from_statistic(compute_auc_and_difference, 60, seed=0, tol=0.01)
        score, difference = result.table.iloc[0], result.differences.iloc[0]
        widths = score.auc_high - score.auc_low, difference.high - difference.low
        return widths / np.diff(uninflated.intervals).ravel()

    # At chance level, the factors are between 1.1 and sqrt(2), depending on the bound.
    assert compute_width_ratios(effect=0) == pytest.approx([1.3, 1.3], abs=0.15)
    assert compute_width_ratios(effect=2) == pytest.approx([1, 1], abs=0.1)


def test_compare_with_groups_scores_noise_at_chance_level():
    models = {"nearest": KNeighborsClassifier(1)}
    noise = [make_dataset(seed, effect=0) for seed in range(20)]
    grouped = [compare(models, *data, 5, tol=0.1).table.auc.item() for data in noise]
    assert np.mean(grouped) == pytest.approx(0.5, abs=0.04)
    assert compare(models, *noise[0][:2], cv=5, tol=0.1).table.auc.item() > 0.9


@pytest.mark.parametrize(
    "wrap_estimator",
    [
        lambda model: model,
        lambda model: make_pipeline(FunctionTransformer(), model),
        lambda model: GridSearchCV(model, {"random_state": [1]}),
        lambda model: GridSearchCV(model, {"random_state": [1]}, cv=GroupKFold(2)),
        lambda model: GridSearchCV(
            make_pipeline(SpyClassifier()), {"spyclassifier": [model]}, cv=2
        ),
        lambda model: make_pipeline(CalibratedClassifierCV(GridSearchCV(model, {}, cv=2), cv=2)),
    ],
)
def test_compare_routes_groups_to_nested_splitters_and_estimators(wrap_estimator, fit_calls):
    X, y, groups = make_dataset()
    order = np.random.default_rng(0).permutation(180)
    compare(
        {"nested": wrap_estimator(SpyClassifier())},
        np.c_[X, groups][order],
        y[order],
        groups[order],
        2,
        tol=0.1,
    )
    assert len(fit_calls) >= 2
    for model, X_train, train_groups in fit_calls:
        assert train_groups.tolist() == X_train[:, -1].tolist()
        assert not set(model.predicted_groups_) & set(train_groups)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cv": KFold(5, shuffle=True)}, "cv splits patients"),
        ({"cv": 5, "groups": np.arange(180) % 3}, "number of groups, 3; got 5"),
        ({"y": np.arange(180) < 3}, "only the class"),
        ({"pos_label": 2}, "pos_label must"),
        (
            {
                "estimators": {
                    "a": SpyClassifier(),
                    "b": GridSearchCV(SpyClassifier(), {}, cv=KFold()),
                }
            },
            r"'b'\] has a cv",
        ),
        (
            {"estimators": {"a": SpyClassifier(), "b": LinearRegression()}},
            "only classifiers or none",
        ),
        (
            {
                "estimators": {
                    "a": GridSearchCV(
                        make_pipeline(GaussianNB()), {"gaussiannb": [SpyClassifier()]}
                    )
                }
            },
            "would not route groups",
        ),
        ({"estimators": {"a": RidgeClassifierCV()}}, "cv=None, which leaves out one sample"),
        ({"y": np.zeros((180, 4, 4))}, "label maps"),
    ],
)
def test_compare_rejects_invalid_input_before_fitting(overrides, message, fit_calls):
    X, y, groups = make_dataset()
    with pytest.raises(ValueError, match=message):
        compare(
            **{"estimators": {"a": SpyClassifier()}, "X": X, "y": y, "groups": groups} | overrides
        )
    assert not fit_calls


def test_compare_with_single_class_test_sets_has_finite_scores():
    table = compare(
        {"linear": LogisticRegression()}, *make_dataset(n_patients=12), LeaveOneGroupOut()
    ).table
    assert table.notna().all(axis=None)


@pytest.mark.parametrize("name", ["patient", "patient_id", "Patient"])
def test_compare_uses_patient_column_as_groups_and_not_as_feature(name):
    patients = 100 + np.arange(120) // 2  # cases first, then controls
    noise = np.random.default_rng(0).normal(size=120)
    table = pd.DataFrame({"patient_age": noise, "case_id": np.arange(120), name: patients})
    result = compare({"trees": ExtraTreesClassifier(5)}, table, patients >= 130, cv=3, tol=0.1)
    fold_counts = result.predictions.groupby("group").fold.nunique()
    assert fold_counts.to_dict() == dict.fromkeys(range(100, 160), 1)
    assert result.table.auc.item() < 0.7
    assert "positive: True" in repr(result)


@pytest.mark.parametrize("container_type", [list, np.array])
def test_compare_assigns_masks_of_one_scan_to_one_fold(container_type):
    path_converters = str, Path, os.path.abspath
    pairs = container_type(
        [(path_converters[i % 3](f"scan{i // 3}.nii"), f"mask{i}.nii") for i in range(36)]
    )
    pooled = compare(
        {"prior": DummyClassifier()}, pairs, np.arange(36) // 18, cv=3, tol=0.1
    ).predictions
    assert pooled.groupby(pooled.row // 3).fold.nunique().max() == 1


@pytest.mark.parametrize(
    ("typo", "message"), [("Positive ", "case or whitespace"), ("positiv", "'positiv' only once")]
)
def test_compare_rejects_misspelled_class(typo, message):
    y = [typo, *["positive", "negative"] * 10]
    with pytest.raises(ValueError, match=message):
        compare({"prior": DummyClassifier()}, np.zeros((21, 1)), y, cv=3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_compare_leave_one_patient_out_scores_priors_at_chance_level(n_classes):
    X, y, groups = (data[::2] for data in make_dataset(n_patients=20, n_classes=n_classes))
    result = compare({"prior": DummyClassifier()}, X, y, groups, LeaveOneGroupOut(), tol=0.1)
    assert result.table.auc.item() == 0.5


@pytest.mark.parametrize("name", ["ID", "case", "record_id", "study_id"])
def test_compare_rejects_repeated_identifier_without_groups(name):
    rows, models = np.arange(24), {"prior": DummyClassifier()}
    table = pd.DataFrame({name: rows // 2, "patient": np.nan})
    with pytest.raises(ValueError, match=f"'{name}'.*groups is None"):
        compare(models, table, rows % 2, cv=2, tol=0.1)
    result = compare(models, table.assign(**{name: rows}), rows % 2, cv=2, tol=0.1)
    assert result.predictions.group.nunique() == 24


class ConstantHazard(BaseEstimator):
    def fit(self, X, y):
        self.hazard_ = y["event"].sum() / y["time"].sum()
        return self

    def predict(self, X):
        return np.full(len(X), self.hazard_)


def test_compare_leave_one_patient_out_scores_constant_hazard_near_chance_level():
    rng = np.random.default_rng(0)
    y = np.rec.fromarrays([rng.random(80) < 0.7, rng.exponential(size=80)], names="event,time")
    X, groups = np.zeros((80, 1)), np.arange(80)
    result = compare({"prior": ConstantHazard()}, X, y, groups, LeaveOneGroupOut(), tol=0.1)
    assert result.table.concordance.item() == pytest.approx(0.5, abs=0.12)


def test_compare_keeps_leave_one_out_of_ridge_for_distinct_patients():
    X, y, groups = (data[::3] for data in make_dataset())
    ridge = RidgeCV(np.logspace(-2, 3, 20), store_cv_results=True)
    result = compare({"ridge": ridge}, X, y, groups, KFold(3), tol=0.1)
    assert result.predictions.y_pred.tolist() == pytest.approx(cross_val_predict(ridge, X, y, cv=3))


def test_compare_seeds_inner_splitter_without_modifying_it():
    model = CalibratedClassifierCV(GaussianNB(), cv=GroupKFold(2, shuffle=True))
    predictions = (compare({"a": model}, *make_dataset(), 2, tol=0.1).predictions for _ in "ab")
    pd.testing.assert_frame_equal(*predictions)
    assert model.cv.random_state is None


def test_compare_fits_adaboost_in_search():
    pipeline = make_pipeline(FunctionTransformer(), AdaBoostClassifier())
    search = GridSearchCV(pipeline, {"adaboostclassifier__n_estimators": [2]}, cv=2)
    assert compare({"a": search}, *make_dataset(effect=4), 2, tol=0.1).table.auc.item() > 0.8


def test_compare_scores_survival_pipeline_in_search_and_rejects_undefined_scores():
    X, y, groups = make_dataset()
    times = np.rec.fromarrays([X[:, 1] < 1, np.exp(-X[:, 0] - X[:, 2] ** 2)])
    pipeline = make_pipeline(FunctionTransformer(), CoxPHSurvivalAnalysis())
    search = GridSearchCV(pipeline, {"functiontransformer__func": [np.abs, None]}, cv=2)
    assert compare({"a": search}, X, times, groups, 2, tol=0.1).table.concordance.item() > 0.65
    search = GridSearchCV(GaussianNB(), {}, scoring=lambda *_: np.nan, cv=2)
    with pytest.raises(ValueError, match="NaN for every"), pytest.warns(match="non-finite"):
        compare({"a": search}, X, y, groups, 2)


def test_compare_cache_distinguishes_functions_with_equal_names(tmp_path):
    functions = {"a": lambda X: X[:, [0]], "b": lambda X: X[:, [1]]}
    models = {k: make_pipeline(FunctionTransformer(f), GaussianNB()) for k, f in functions.items()}
    tables = (
        compare(models, *make_dataset(), 3, tol=0.1, memory=m).table for m in (tmp_path, None)
    )
    pd.testing.assert_frame_equal(*tables)


def test_compare_rejects_misaligned_indexes():
    X, y, groups = make_dataset()
    with pytest.raises(ValueError, match="different orders"):
        compare({"prior": DummyClassifier()}, pd.DataFrame(X)[::-1], pd.Series(y), groups)


def test_compare_seeds_are_equal_across_estimators_and_n_jobs():
    models = {"a": ExtraTreesClassifier(3), "b": ExtraTreesClassifier(3)}
    serial, parallel = (compare(models, *make_dataset(), 3, n_jobs=n, tol=0.1) for n in (1, 2))
    pd.testing.assert_frame_equal(serial.table, parallel.table)
    assert (serial.differences.difference == 0).all()
    assert (serial.differences.p_value == 1).all()


def make_shift_function(offset):
    return lambda X: X + offset


def test_compare_reuses_cached_folds_until_inputs_change(tmp_path, fit_calls, monkeypatch):
    X, y, groups = make_dataset()

    def count_fits(models, X=X):
        fit_calls.clear()
        compare(models, X, y, groups, 3, memory=tmp_path, tol=0.1)
        return len(fit_calls)

    assert count_fits({"a": SpyClassifier()}) == 3
    assert count_fits({"renamed": SpyClassifier(), "new": SpyClassifier(1)}) == 1 + 3
    assert count_fits({"a": SpyClassifier()}, X + np.eye(180, 3)) == 3
    shifted = [
        make_pipeline(FunctionTransformer(make_shift_function(n)), SpyClassifier())
        for n in (1, 1, 2)
    ]
    assert [count_fits({"a": model}) for model in shifted] == [3, 1, 3]
    monkeypatch.setitem(globals(), "ndtr", lambda scores: 1 / (1 + np.exp(-scores)))
    assert [count_fits({"a": SpyClassifier()}) for _ in range(2)] == [3, 1]
