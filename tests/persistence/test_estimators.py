import json
import os
import pickle
import zipfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import transformers
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from voxgrove import Volume, load, save
from voxgrove.datasets import load_brats
from voxgrove.deepforest import DeepRandomForestClassifier, NodeNetwork, ResNet
from voxgrove.sarf import SARFSegmenter

FIXTURE_NAMES = "segmenter", "classifier", "regressor", "survival", "cropper", "features"
FIXTURE_NAMES += "atlas", "backbone", "custom_network"
VERSION_1 = Path(__file__).with_name("v1")
CROPS, CLASSES = np.random.default_rng(0).normal(size=(30, 9, 8)), np.arange(30) % 2
make_small_forest = partial(
    DeepRandomForestClassifier, 3, n_steps=4, min_samples_leaf=4, n_jobs=1, random_state=0
)


def call_predict_method(model, X, method):
    return np.array(list(getattr(model, method)(X)))


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_save_load_round_trips_estimator(estimator_cases, name, tmp_path):
    model, X, y, method = estimator_cases[name]
    save(model := clone(model).fit(X, y), tmp_path / "model")
    loaded = load(tmp_path / "model", network=getattr(model, "network", None))
    if name not in ("atlas", "backbone"):  # these parameters are replaced by the embedded data
        assert repr(loaded) == repr(model)
    for method_name in {method, "predict", "apply", "predict_scale"} & set(dir(model)):
        assert_array_equal(
            call_predict_method(loaded, X, method_name),
            call_predict_method(model, X, method_name),
            strict=True,
        )
    if name != "backbone":  # a new fit needs the backbone's path, which is not stored
        assert_array_equal(
            call_predict_method(clone(loaded).fit(X, y), X, method),
            call_predict_method(model, X, method),
        )
    save(loaded, tmp_path / "resaved")
    assert (tmp_path / "resaved").read_bytes() == (tmp_path / "model").read_bytes()
    if directory := os.environ.get("VOXGROVE_WRITE_MODELS"):  # for a new format version
        save(model, Path(directory, f"{name}.voxgrove"))
        np.save(
            Path(directory, name),
            call_predict_method(model, X[:1] if hasattr(model, "stages") else X, method),
        )


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_load_version_1_file_reproduces_predictions(estimator_cases, name):
    model, X, _, method = estimator_cases[name]
    expected = np.load(VERSION_1 / f"{name}.npy")
    loaded = load(VERSION_1 / f"{name}.voxgrove", network=getattr(model, "network", None))
    actual = call_predict_method(loaded, X[: len(expected)], method)
    assert np.isclose(actual, expected, atol=1e-3).mean() > 0.995  # rounding depends on the CPU


def test_load_version_1_lesion_transformer_warns_of_other_units(estimator_cases):
    scan, mask = estimator_cases["features"][1][0]
    with pytest.warns(UserWarning, match="Check its units"):
        load(VERSION_1 / "features.voxgrove").transform(
            [(Volume(100 * scan.array, (1, 1, 2)), mask)]
        )


@pytest.mark.parametrize(
    "settings",
    [{}, {"network": ResNet, "share_trunk": False}, {"network": "convnet", "max_depth": 0}],
)
def test_save_load_round_trips_builtin_networks(settings, tmp_path):
    forest = make_small_forest(oob_score=True, calibrate=True, **settings)
    with pytest.warns(UserWarning, match="in every tree's bag"):
        save(forest.fit(CROPS, CLASSES), tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict_trees(CROPS), forest.predict_trees(CROPS))
    assert_array_equal(loaded.loss_curves_[2][0], forest.loss_curves_[2][0])
    assert loaded.oob_score_ == forest.oob_score_
    assert not hasattr(loaded, "oob_decision_function_")
    loaded.set_params(warm_start=True, n_estimators=4, oob_score=False).fit(CROPS, CLASSES)
    assert_array_equal(
        loaded.forest_.trees[0].splits.threshold, forest.forest_.trees[0].splits.threshold
    )


def build_custom_network(shape, n_outputs, activation=nn.ReLU, width=6):
    top = nn.Sequential(nn.Flatten(), nn.LazyLinear(width), activation())
    return NodeNetwork(nn.Conv2d(shape[0], 2, 3), top, nn.Linear(width, n_outputs))


@pytest.mark.parametrize("factory", [build_custom_network, partial(ResNet, widths=(4, 4))])
def test_load_custom_network_requires_same_factory(factory, tmp_path):
    save(forest := make_small_forest(network=factory).fit(CROPS, CLASSES), tmp_path / "model")
    with pytest.raises(ValueError, match="network=factory"):
        load(tmp_path / "model")
    for wrong_factory in (
        partial(build_custom_network, width=7),
        partial(build_custom_network, activation=nn.Tanh),
    ):
        with pytest.raises(ValueError, match="another network"):
            load(tmp_path / "model", network=wrong_factory)
    loaded = load(tmp_path / "model", network=factory)
    assert_array_equal(loaded.predict_proba(CROPS), forest.predict_proba(CROPS))
    assert loaded.network is factory


def test_save_embeds_backbone_without_its_path(tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "secret")
    forest = make_small_forest(backbone=tmp_path / "secret").fit(CROPS, CLASSES)
    (tmp_path / "secret").rename(tmp_path / "renamed")
    save(forest, tmp_path / "model")
    assert b"secret" not in (tmp_path / "model").read_bytes()
    assert_array_equal(load(tmp_path / "model").predict_proba(CROPS), forest.predict_proba(CROPS))


def test_save_embeds_atlas_and_omits_patient_data(brats_directory, tmp_path):
    data = load_brats(brats_directory)
    template = nib.load(data.images[0][0])
    template.to_filename(path := tmp_path / "secret.nii")
    model = SARFSegmenter(2, stages=[(3, 2)], atlas={"template": path, "priors": {"brain": path}})
    save(model.fit(data.images[:3], data.labels[:3], groups=data.names[:3]), tmp_path / "model")
    path.unlink()
    content, loaded = (tmp_path / "model").read_bytes(), load(tmp_path / "model")
    assert not any(text.encode() in content for text in ("secret", "glioma_", str(brats_directory)))
    assert not hasattr(loaded, "oob_dice_")
    assert_array_equal(*(m.predict_proba(data.images[3:4])[0].dataobj for m in (loaded, model)))
    assert clone(loaded).fit(data.images[:1], data.labels[:1]).atlas_.names == ("brain",)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_save_writes_only_json_and_numeric_arrays(estimator_cases, name, tmp_path):
    model, X, y, _ = estimator_cases[name]
    save(clone(model).fit(X, y), tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        *arrays, manifest = archive.namelist()
        assert json.loads(archive.read(manifest))["format_version"] == 2
        for member in arrays:
            assert np.load(archive.open(member), allow_pickle=False).dtype.kind in "biuf"


def test_save_rejects_unsupported_or_unfitted_estimator(tmp_path):
    features = CROPS[:, 0]
    with pytest.raises(TypeError, match="step 'standardscaler' is a StandardScaler"):
        save(
            make_pipeline(StandardScaler(), make_small_forest()).fit(features, CLASSES),
            tmp_path / "model",
        )
    with pytest.raises(TypeError, match="best_estimator_"):
        save(GridSearchCV(make_small_forest(), {}, cv=2).fit(features, CLASSES), tmp_path / "model")
    with pytest.raises(TypeError, match="is a SARFSegmenter"):
        save(type("SARFSegmenter", (SARFSegmenter,), {})(), tmp_path / "model")
    with pytest.raises(NotFittedError):
        save(SARFSegmenter(), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_load_rejects_unrecognized_corrupt_or_newer_file(tmp_path):
    original, path = (VERSION_1 / "segmenter.voxgrove").read_bytes(), tmp_path / "model"
    bit_flipped = original[:5000] + bytes([original[5000] ^ 1]) + original[5001:]
    for content, message in (
        (pickle.dumps([]), "not a voxgrove"),
        (original[:-50], "corrupt"),
        (bit_flipped, "corrupt"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"Cannot load {path}: .*{message}"):
            load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"format": "voxgrove", "format_version": 99}')
    with pytest.raises(ValueError, match="version 99, from a newer voxgrove"):
        load(path)
