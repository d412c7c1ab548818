"""The survival forest, with scikit-survival as the reference for its statistics."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from sksurv.compare import compare_survival
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import nelson_aalen_estimator

from voxgrove._tree import CRITERIA
from voxgrove._tree.criteria import compute_split_gain
from voxgrove.deepforest import DeepRandomSurvivalForest, _survival
from voxgrove.deepforest._objectives.hazard_curve import HazardCurve
from voxgrove.deepforest._objectives.survival import BaselineHazard, SurvivalObjective
from voxgrove.metrics import concordance_index

# scikit-learn generates its classifier and regressor checks only for estimators of these types.
# They do not apply here, because they compare `predict` with y, whereas a risk is not a time.
EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "The bootstrap samples rows uniformly.",
}


def convert_to_survival(y):
    """Convert a numeric target of scikit-learn's checks to uncensored times."""
    time = np.abs(np.asarray(y))
    return np.rec.fromarrays([np.ones(time.shape, dtype=bool), time])


@parametrize_with_checks(
    [DeepRandomSurvivalForest(2, max_depth=1, n_steps=10, n_jobs=1)],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_survival_forest_passes_scikit_learn_checks(estimator, check, monkeypatch):
    # The checks cannot generate (event, time), so y is converted where `fit` and `score` read it.
    def convert_first_argument(function):
        return lambda y, *arguments: function(convert_to_survival(y), *arguments)

    for name in "read_survival", "concordance_index":
        monkeypatch.setattr(_survival, name, convert_first_argument(getattr(_survival, name)))
    check(estimator)


def censor_times(times, rng):
    censoring_times = rng.uniform(0, 3 * np.quantile(times, 0.7), len(times))
    return np.rec.fromarrays(
        [times <= censoring_times, np.minimum(times, censoring_times)], names="event,time"
    )


@pytest.fixture(params=range(4))
def tied_data(request):
    """Censored times and risks, both with many ties."""
    rng = np.random.default_rng(request.param)
    risk = rng.integers(6, size=80)
    y = censor_times(rng.exponential(20 / (1 + risk)), rng)
    y.time = y.time.round()
    return y, risk


def test_concordance_index_matches_scikit_survival(tied_data):
    y, risk = tied_data
    expected = concordance_index_censored(y.event, y.time, risk)[0]
    assert concordance_index(y, risk) == pytest.approx(expected)
    assert concordance_index(pd.DataFrame(y), risk) == pytest.approx(expected)


def test_concordance_index_with_integer_weights_matches_repetition(tied_data):
    y, risk = tied_data
    counts = np.arange(len(y)) % 3
    expected = concordance_index(y.repeat(counts), risk.repeat(counts))
    assert concordance_index(y, risk, counts) == pytest.approx(expected)


def test_logrank_gain_matches_scikit_survival(tied_data):
    y, risk = tied_data
    weights = np.ones(len(y))
    objective, targets = SurvivalObjective.encode_targets(
        y.event, y.time, BaselineHazard.fit(y.event, y.time, weights)
    )
    node = slice(20, None)  # a node has only some of the training set's times
    split_statistics = objective.compute_node_statistics(
        targets[node], weights[node]
    ).split_statistics
    for threshold in range(5):
        left = risk[node] <= threshold
        statistic = compute_split_gain(
            CRITERIA["logrank"], split_statistics[left].sum(0), split_statistics.sum(0)
        )
        assert statistic == pytest.approx(compare_survival(y[node], left)[0])


def test_baseline_hazard_matches_nelson_aalen(tied_data):
    y, _ = tied_data
    baseline = BaselineHazard.fit(y.event, y.time, np.ones(len(y)))
    times, hazard = nelson_aalen_estimator(y.event, y.time)
    np.testing.assert_array_equal(baseline.times, times)
    np.testing.assert_allclose(baseline.hazards.sum(axis=1), hazard)


def fit_curve(event, time, groups=None):
    baseline = BaselineHazard.fit(event, time, np.ones(len(time)))
    return HazardCurve.from_baseline(
        baseline, time[event], groups if groups is None else groups[event]
    )


@pytest.mark.parametrize("has_groups", [False, True])
def test_hazard_curve_has_five_patients_per_step(has_groups):
    groups = np.arange(23).repeat(6)
    times = np.sort(np.random.default_rng(0).uniform(30, 3000, 23))
    curve = fit_curve(groups >= 0, times[groups], groups if has_groups else None)
    expected = [block.mean() for block in np.split(times, [5, 10, 15])]
    np.testing.assert_allclose(curve.times[:-1], expected)
    assert times[-1] < curve.times[-1] < 1.19 * times[-1]
    _, hazard = nelson_aalen_estimator(groups >= 0, times[groups])
    np.testing.assert_allclose(curve.hazards.sum(axis=1), hazard[[4, 9, 14, 22, 22]])


def test_hazard_curve_keeps_shared_discrete_times_and_hides_a_single_event():
    years = np.arange(60) % 4 + 1.0
    assert fit_curve(years > 0, years).times[:-1].tolist() == [1, 2, 3, 4]
    times = np.array([3.0, 7, 20, 31])
    assert not np.isin(fit_curve(times == 7, times).times, times).any()


def test_predict_survival_function_recovers_crossing_hazards():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(1500, 1))
    shapes = np.array([0.7, 2])
    y = censor_times(rng.weibull(shapes[X[:, 0]]), rng)
    forest = DeepRandomSurvivalForest(3, random_state=0).fit(X, y)
    curves, times = forest.predict_survival_function([[0], [1]]), np.array([0.3, 0.6, 1.5])
    for curve, shape in zip(curves, shapes, strict=True):
        np.testing.assert_allclose(curve(times), np.exp(-(times**shape)), atol=0.09)


@pytest.fixture(scope="module")
def disk_dataset():
    """Images of a disk whose radius determines the hazard."""
    rng = np.random.default_rng(0)
    radius = rng.uniform(2, 6, 200)
    disks = np.hypot(*np.ogrid[-7:8, -9:10]) < radius[:, None, None]
    return disks + rng.normal(0, 0.3, disks.shape), censor_times(
        rng.exponential(np.exp(-radius)), rng
    )


def test_fit_on_images_gives_consistent_risks_and_curves(disk_dataset):
    X, y = disk_dataset
    forest = DeepRandomSurvivalForest(2, max_depth=1, random_state=0).fit(X[:140], y[:140])
    assert forest.score(X[140:], y[140:]) > 0.68
    forest = pickle.loads(pickle.dumps(forest))
    probabilities = forest.predict_survival_function(X[140:], return_array=True)
    assert probabilities.shape == (60, len(forest.unique_times_))
    assert (np.diff(probabilities, prepend=1) <= 0).all()
    assert np.corrcoef(forest.predict(X[140:]), probabilities[:, 10])[0, 1] < -0.8
    (curve,) = forest.predict_survival_function(X[140:141])
    np.testing.assert_allclose(curve(forest.unique_times_), probabilities[0])
    assert curve(0) == 1
    (hazard,) = forest.predict_cumulative_hazard_function(X[140:141])
    np.testing.assert_allclose(hazard([0, *hazard.x]), -np.log(curve([0, *curve.x])), atol=1e-12)
    with pytest.raises(ValueError, match="end of the follow-up"):
        curve(1e9)


def test_grid_search_scores_by_concordance(disk_dataset):
    X, y = disk_dataset
    forest = DeepRandomSurvivalForest(1, n_steps=10, random_state=0)
    search = GridSearchCV(forest, {"max_depth": [0]}, cv=[(np.arange(99), np.arange(99, 200))])
    risks = forest.set_params(max_depth=0).fit(X[:99], y[:99]).predict(X[99:])
    assert search.fit(X, y).best_score_ == concordance_index(y[99:], risks)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones((4, 2)), "structured array"),
        (np.rec.fromarrays([[3.5, 2, 1, 4], [1, 2, 1, 3]]), "first field"),
        (np.rec.fromarrays([[1, 0, 1, 1], [1, -2, 3, 4]]), "Negative"),
        (np.rec.fromarrays([[1, 0, 1, 1], [1, np.nan, 3, 4]]), "NaN"),
        (np.rec.fromarrays([[0, 0, 0, 0], [1, 2, 3, 4]]), "no event"),
        (np.rec.fromarrays([[1, 0, 1], [1, 2, 3]]), "inconsistent"),
    ],
)
def test_fit_rejects_invalid_targets(y, message):
    with pytest.raises(ValueError, match=message):
        DeepRandomSurvivalForest().fit(np.eye(4), y)


def test_hazard_curve_keeps_visit_times_that_many_patients_share():
    times = np.repeat([3.0, 6, 12, 24], 10)
    assert fit_curve(np.ones(40, dtype=bool), times).times[:4].tolist() == [3, 6, 12, 24]
