"""Forests with default parameters learn known rules from synthetic data."""

import numpy as np
import pytest

from voxgrove.deepforest import DeepRandomForestClassifier, DeepRandomForestRegressor


def make_blob_images(rule, spatial_shape, n_samples=180):
    """Return noisy images with one blob each, whose class affects only the property `rule`."""
    rng = np.random.default_rng(0)
    labels = np.arange(n_samples) % 2
    images = rng.normal(size=(n_samples, *spatial_shape))
    axes = np.ix_(*(np.linspace(-1, 1, size) for size in spatial_shape))
    for image, label in zip(images, labels, strict=True):
        center = rng.uniform(-0.3, 0.3, len(spatial_shape))
        if rule == "side":
            center[-1] = 0.5 if label else -0.5
        if rule == "noise":
            image *= 1 + 0.5 * label
        image += 3 * (
            sum((axis - coordinate) ** 2 for axis, coordinate in zip(axes, center, strict=True))
            < 0.15
        )
        if rule == "intensity":
            image += 0.5 * label
    return 1000 + 10 * images, labels


@pytest.mark.parametrize(
    ("rule", "spatial_shape"),
    [("side", (14, 18)), ("side", (7, 8, 9)), ("intensity", (14, 18)), ("noise", (14, 18))],
)
@pytest.mark.parametrize("view", ["pixels", "filters"])
def test_fit_with_default_augmentation_learns_rule(rule, spatial_shape, view):
    images, labels = make_blob_images(rule, spatial_shape)
    forest = DeepRandomForestClassifier(1, views=view, n_jobs=1, random_state=0).fit(
        images[:80], labels[:80]
    )
    assert forest.score(images[80:], labels[80:]) >= 0.9


@pytest.mark.parametrize(("undo_reweighting", "expected"), [(True, 0.1), (False, 0.5)])
def test_predict_proba_on_uninformative_input_returns_class_prior(undo_reweighting, expected):
    X, labels = np.random.default_rng(0).normal(size=(2000, 1)), np.arange(2000) % 10 == 0
    forest = DeepRandomForestClassifier(
        3, n_steps=100, undo_reweighting=undo_reweighting, n_jobs=1, random_state=0
    )
    assert forest.fit(X, labels).predict_proba(X)[:, 1].mean() == pytest.approx(expected, abs=0.04)


def test_sample_weight_resolves_conflicting_labels():
    X = np.tile(np.linspace(-1, 1, 100), 2)[:, None]
    labels = np.concatenate((X[:100, 0] > 0, X[100:, 0] < 0))
    forest = DeepRandomForestClassifier(3, n_steps=100, n_jobs=1, random_state=0)
    forest.fit(X, labels, sample_weight=np.repeat([20, 1], 100))
    assert forest.score(X[:100], labels[:100]) >= 0.9


@pytest.mark.parametrize(("class_weight", "expected"), [("balanced", 0.5), ({True: 3}, 0.25)])
def test_class_weight_changes_class_prior(class_weight, expected):
    X, labels = np.random.default_rng(0).normal(size=(2000, 1)), np.arange(2000) % 10 == 0
    forest = DeepRandomForestClassifier(3, n_steps=100, class_weight=class_weight, random_state=0)
    assert forest.fit(X, labels).predict_proba(X)[:, 1].mean() == pytest.approx(expected, abs=0.04)


def test_regressor_predicts_in_original_units():
    rng = np.random.default_rng(0)
    radius = rng.uniform(2, 6, 120)
    disks = np.hypot(*np.ogrid[-7:8, -9:10]) < radius[:, None, None]
    images, sizes = disks + rng.normal(0, 0.3, disks.shape), 5000 + 100 * radius
    forest = DeepRandomForestRegressor(2, random_state=0).fit(images[:80], sizes[:80])
    assert forest.score(images[80:], sizes[80:]) > 0.85
