"""What a deep forest's model file must contain, and what it must not."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from voxgrove import load, save
from voxgrove.deepforest import Augmentation, DeepRandomForestRegressor, DeepRandomSurvivalForest

VERSION_1 = Path(__file__).parents[1] / "persistence" / "v1"
SETTINGS = {"n_steps": 4, "min_samples_leaf": 1, "average_path": False, "random_state": 0}


def read_stored_numbers(path):
    with zipfile.ZipFile(path) as archive:
        members = [archive.read(name) for name in archive.namelist() if name.endswith(".npy")]
    return np.concatenate([np.load(io.BytesIO(member)).ravel() for member in members])


def count_matches(values, numbers):
    return np.isclose(values[:, None], numbers, rtol=1e-9, atol=0).any(axis=1).sum()


def test_save_omits_names_and_keeps_the_shift_check(small_forest, crops, tmp_path):
    images, labels, groups = crops
    table = pd.DataFrame({"image": list(images), "patient": [f"Smith{i}" for i in groups]})
    table["referrer"] = [f"Jones{i % 4}" for i in groups]
    forest = small_forest(n_estimators=1, max_depth=0).fit(table, labels)
    save(forest, tmp_path / "model")
    content, loaded = (tmp_path / "model").read_bytes().lower(), load(tmp_path / "model")
    assert b"smith" not in content
    assert b"jones" not in content
    expected = forest.predict_proba(table)
    assert_array_equal(
        loaded.predict_proba(table.assign(referrer=table.referrer.str.upper())), expected
    )
    with pytest.raises(ValueError, match="on_shift"):
        loaded.predict(table.assign(image=list(4 * images)))


def test_save_omits_targets_of_single_sample_leaves(tmp_path):
    X, y = np.random.default_rng(0).lognormal(size=(2, 20))
    forest = DeepRandomForestRegressor(4, **SETTINGS).fit(X[:, None], y)
    save(forest, tmp_path / "model")
    numbers = read_stored_numbers(tmp_path / "model")
    assert count_matches(np.r_[(y - y.mean()) / y.std(), y, np.log(X)], numbers) == 0
    assert_array_equal(load(tmp_path / "model").predict(X[:, None]), forest.predict(X[:, None]))


def test_save_omits_survival_times_and_event_counts(crops, tmp_path):
    X, times = crops[0][:, 0], np.random.default_rng(0).uniform(30, 3000, 90)
    forest = DeepRandomSurvivalForest(1, **SETTINGS).fit(
        X, np.rec.fromarrays([crops[1] < 2, times])
    )
    save(forest, tmp_path / "model")
    assert count_matches(times, read_stored_numbers(tmp_path / "model")) == 0
    loaded = load(tmp_path / "model")
    assert loaded.forest_.trees[0].splits.node_statistics.size == 0
    assert_array_equal(*(m.predict_survival_function(X, True) for m in (loaded, forest)))


def test_save_removes_patient_data_of_version_1_models(tmp_path):
    forest, X = load(VERSION_1 / "survival.voxgrove"), np.random.default_rng(0).normal(size=(9, 5))
    assert len(forest.unique_times_) == 24
    save(forest, tmp_path / "model")
    assert count_matches(forest.unique_times_, read_stored_numbers(tmp_path / "model")) == 0
    loaded = load(tmp_path / "model")
    assert loaded.forest_.trees[0].splits.node_statistics.size == 0
    assert_array_equal(loaded.predict(X), forest.predict(X))
    save(load(VERSION_1 / "classifier.voxgrove"), tmp_path / "model")
    assert not {"f", "m"} & set(load(tmp_path / "model").covariates_.encodings["sex"])


def test_version_1_model_only_warns_of_other_units():
    images = np.random.default_rng(0).normal(1000, 3, (2, 6, 5))
    table = pd.DataFrame({"image": list(images), "age": 40, "sex": "female"})
    with pytest.warns(UserWarning, match="mean of channel 0.*'sex'"):
        assert len(load(VERSION_1 / "classifier.voxgrove").predict(table)) == 2


def test_numpy_scalars_are_equivalent_to_python_parameters(small_forest, crops, tmp_path):
    images, labels = crops[0][:, None], crops[1]
    parameters = small_forest(max_depth=1, learning_rate=2**-8).get_params()
    parameters |= {"n_estimators": 1, "n_steps": 4, "channel_axis": 1, "calibrate": True}
    parameters |= {"verbose": False, "warm_start": True}
    dtypes = {int: np.int8, float: np.float32, bool: np.bool_, str: np.str_}
    scalars = {name: dtypes[type(v)](v) for name, v in parameters.items() if type(v) in dtypes}
    scalars["augmentation"] = Augmentation(rotation=np.int64(10), noise=np.float32(2))
    save(small_forest(**scalars).fit(images, labels), tmp_path / "model")
    loaded = load(tmp_path / "model").fit(images, labels)  # a warm start with equal parameters
    expected = small_forest(**parameters).fit(images, labels).predict_proba(images)
    assert_array_equal(loaded.predict_proba(images), expected)
