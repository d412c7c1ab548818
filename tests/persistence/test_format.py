"""Stability of the file format: stored keys, stored hashes and output fingerprints."""

import inspect
import json
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from sklearn.base import clone

from voxgrove import load, save
from voxgrove._persistence import migrations
from voxgrove._utils.records import Schema

VERSION_1 = Path(__file__).with_name("v1")
VERSION_2 = Path(__file__).with_name("v2")
FIXTURE_NAMES = sorted(path.stem for path in VERSION_1.glob("*.voxgrove"))


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def load_fixture(name, estimator, directory=VERSION_1):
    return load(directory / f"{name}.voxgrove", network=getattr(estimator, "network", None))


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("backbone.weights"):  # transformers' keys
        return {prefix}
    return {path for key in value for path in list_key_paths(value[key], f"{prefix}.{key}")}


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_save_writes_the_keys_of_the_latest_fixtures(estimator_cases, name, tmp_path):
    estimator, X, y, _ = estimator_cases[name]
    save(clone(estimator).fit(X, y), tmp_path / "model")
    expected = list_key_paths(read_manifest(VERSION_2 / f"{name}.voxgrove"))
    assert list_key_paths(read_manifest(tmp_path / "model")) == expected


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_load_version_2_file_reproduces_predictions(estimator_cases, name):
    estimator, X, _, method = estimator_cases[name]
    expected = np.load(VERSION_2 / f"{name}.npy")
    actual = getattr(load_fixture(name, estimator, VERSION_2), method)(X[: len(expected)])
    assert np.isclose(list(actual), expected, atol=1e-3).mean() > 0.995  # depends on the CPU


def test_load_version_2_deep_segmenter_reproduces_predictions_and_keys(estimator_cases, tmp_path):
    path, X = VERSION_2 / "deep_segmenter.voxgrove", estimator_cases["segmenter"][1]
    model, expected = load(path), np.load(path.with_suffix(".npy"))
    assert model.feature_importances_.filter(like="network: ").sum() > 0.05
    assert np.isclose(model.predict_proba(X[:1])[0], expected[0], atol=1e-3).mean() > 0.995
    save(model, tmp_path / "model")
    assert list_key_paths(read_manifest(tmp_path / "model")) == list_key_paths(read_manifest(path))


def test_schemas_store_every_field_of_their_runtime_classes(estimator_cases):
    for name in FIXTURE_NAMES:  # imports every schema module
        load_fixture(name, estimator_cases[name][0])
    assert len(Schema.__subclasses__()) > 20
    for schema in Schema.__subclasses__():
        expected = inspect.signature(schema.runtime_class).parameters
        assert set(schema.attribute_names.values()) == set(expected), schema


@pytest.mark.parametrize("name", ["classifier", "regressor", "survival", "custom_network"])
def test_warm_start_extends_a_version_1_forest_on_the_same_data_only(estimator_cases, name):
    estimator, X, y, _ = estimator_cases[name]
    forest = load_fixture(name, estimator).set_params(warm_start=True, n_estimators=3)
    assert len(forest.fit(X, y).predict_trees(X)) == 3
    with pytest.raises(ValueError, match="warm_start"):
        forest.fit(X, y[::-1])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("segmenter", "ddaebf08c60eb9ed40969aadf39a170bbeda354583c8521bd2d5680ac3e053e9"),
        ("atlas", "9790ded2d9ae9a165f3bb3c26488c61f729b4309e75398548cf38eafaaede91a"),
    ],
)
def test_output_fingerprint_equals_that_of_release_0_1(estimator_cases, name, expected, tmp_path):
    estimator, X, _, _ = estimator_cases[name]
    (path,) = load_fixture(name, estimator).predict_to_folder(X[:1], tmp_path, names=["case"])
    assert nib.load(path).header["descrip"].item().decode() == f"voxgrove {expected}"


def test_load_applies_the_migrations_after_the_stored_version(tmp_path, monkeypatch):
    def append_recist(model):
        model["parameters"]["features"].append("recist")
        return model

    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, append_recist])
    migrated = load(VERSION_1 / "features.voxgrove")
    assert migrated.features == ["recist", "aerts", "recist"]
    save(migrated, tmp_path / "model")
    assert load(tmp_path / "model").features == migrated.features
