import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

from voxgrove._utils.shift import ShiftDetector
from voxgrove.datasets import make_lesions
from voxgrove.deepforest._data.shift import compute_statistics
from voxgrove.deepforest._data.validation import Standardizer

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def dataset():
    """Two-channel images, a narrow and a long-tailed covariate; 120 rows to train, 60 to test."""
    rng = np.random.default_rng(0)
    images = rng.uniform(50, 150, (180, 2, 6, 6)) * rng.uniform(0.9, 1.1, (180, 1, 1, 1))
    return images, {"age": rng.normal(65, 10, 180), "volume": rng.lognormal(9, 1.2, 180)}


def make_table(images, covariates, rows):
    return pd.DataFrame({"image": list(images), **covariates}).iloc[rows]


@pytest.fixture(scope="module")
def forest(small_forest, dataset):
    table = make_table(*dataset, slice(120))
    return small_forest(n_estimators=1, max_depth=0).fit(table, np.arange(120) % 2)


def describe_shifts(X_train, X_test, n_groups=None):
    standardizer = Standardizer.fit(X_train, "auto")
    train, test = (compute_statistics(X, standardizer, {}) for X in (X_train, X_test))
    return ShiftDetector.fit(train, n_groups or len(X_train)).describe_shifts(test)


@pytest.mark.parametrize(("gain", "offset"), [(2, 0), (0.5, 0), (1 / 255, 0), (1, 60), (1, -60)])
def test_predict_rejects_images_in_other_units(forest, dataset, gain, offset):
    images, covariates = dataset
    with pytest.raises(ValueError, match=r"channel 0 .* of 60 samples.*on_shift"):
        forest.predict(make_table(gain * images + offset, covariates, slice(120, None)))


@pytest.mark.parametrize("gain", [0, 4])
def test_predict_rejects_one_channel_of_the_last_sample(forest, dataset, gain):
    images = dataset[0].copy()
    images[-1, 1] *= gain
    with pytest.raises(ValueError, match=r"channel 1 .* 1 of 60 samples.*rows \[59\]"):
        forest.predict(make_table(images, dataset[1], slice(120, None)))


@pytest.mark.parametrize(
    ("name", "factor", "n_samples"),
    [("age", 365, 1), ("age", 12, 60), ("age", 0.1, 60), ("volume", 1e-3, 60), ("volume", 1e3, 60)],
)
def test_predict_rejects_covariate_in_other_units(forest, dataset, name, factor, n_samples):
    images, covariates = dataset
    covariates = covariates | {name: factor * covariates[name]}
    with pytest.raises(ValueError, match=f"covariate '{name}' is out of range"):
        forest.predict(make_table(images, covariates, slice(-n_samples, None)))


def test_predict_accepts_outliers_subgroups_and_missing_values(forest, dataset):
    table = make_table(*dataset, slice(120, None))
    outliers = table[:3].assign(age=[18, 104, np.nan], volume=[0, 1, 5e6])
    for X in table, pd.concat((outliers, table)), outliers[1:2], table.nlargest(6, "volume"):
        assert len(forest.predict(X)) == len(X)


def test_on_shift_can_be_changed_after_fit(forest, dataset):
    table, forest = make_table(4 * dataset[0], dataset[1], slice(5)), copy.copy(forest)
    with pytest.warns(UserWarning, match="unlike the training set"):
        expected = forest.set_params(on_shift="warn").predict_proba(table)
    np.testing.assert_array_equal(
        forest.set_params(on_shift="ignore").predict_proba(table), expected
    )
    with pytest.raises(ValueError, match="on_shift must be one of"):
        forest.set_params(on_shift="error").predict(table)


def test_flat_features_are_checked_but_may_be_near_zero():
    X = np.random.default_rng(0).normal(size=(200, 300))
    X[-1, 0] = 1e-17
    assert not describe_shifts(X[:100], X[100:]) + describe_shifts(X[:100], X[-1:])
    X[100:, 7] *= 1000
    (description,) = describe_shifts(X[:100], X[100:])
    assert "feature 7 " in description


@pytest.mark.parametrize("n_patients", [5, 20])
def test_cross_validation_on_few_patients_detects_no_shift(n_patients):
    data = make_lesions(3 * n_patients, size=12, random_state=0)
    for train, test in GroupKFold(n_patients).split(data.images, groups=data.groups):
        assert not describe_shifts(data.images[train], data.images[test], n_patients - 1)


def test_many_crops_of_one_patient_count_as_one_outlier(dataset):
    images = dataset[0].repeat(50, axis=0)
    assert not describe_shifts(images, 1.5 * images[:50], n_groups=180)
    assert describe_shifts(images, 1.5 * images[::3], n_groups=180)
