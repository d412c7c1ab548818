"""Invariance of predictions to storage details, on random datasets."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from voxgrove import load, save
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.sarf import SARFSegmenter

DTYPES = np.uint8, np.int16, np.uint16, np.int32, np.float32, np.float64


@pytest.fixture(scope="module", params=range(4))
def fitted_dataset(request):
    """A segmenter fitted on spheres, with random shapes, spacing, channel count and class count."""
    rng = np.random.default_rng(request.param)
    affine = nib.affines.from_matvec(
        np.diag(rng.choice([1, 1.5, 2.5], 3)), rng.integers(50, size=3)
    )
    means = rng.uniform(60, 200, (rng.integers(2, 5), rng.integers(1, 4)))
    images, labels = [], []
    for shape in rng.integers(11, 20, (4, 3)):
        radius = np.linalg.norm(np.indices(shape).T - shape * rng.uniform(0.4, 0.6, 3), axis=3).T
        labels.append(np.digitize(radius, np.linspace(5, 2, len(means) - 1)).astype(np.uint8))
        images.append(nib.Nifti1Image(np.uint8(rng.normal(means[labels[-1]], 8)), affine))
    return SARFSegmenter(3, n_jobs=1, random_state=0).fit(images, labels), images, labels, rng


def predict_canonical_proba(model, images):
    return [np.asarray(nib.as_closest_canonical(p).dataobj) for p in model.predict_proba(images)]


def assert_all_equal(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_array_equal(*pair)


def test_predict_commutes_with_reorientation(fitted_dataset):
    model, images, _, rng = fitted_dataset
    for image, expected in zip(images, model.predict(images), strict=True):
        orientation = np.column_stack((rng.permutation(3), rng.choice([-1, 1], 3)))
        (actual,), reoriented = (
            model.predict([image.as_reoriented(orientation)]),
            expected.as_reoriented(orientation),
        )
        assert_array_equal(actual.dataobj, reoriented.dataobj)
        assert_allclose(actual.affine, reoriented.affine)


def test_predict_proba_is_invariant_to_dtype_order_and_batch(fitted_dataset):
    model, images, _, rng = fitted_dataset
    expected, order = predict_canonical_proba(model, images), rng.permutation(4)
    stored = [nib.Nifti1Image(i.dataobj.astype(rng.choice(DTYPES)), i.affine) for i in images]
    assert_all_equal(
        predict_canonical_proba(model, [stored[i] for i in order]), [expected[i] for i in order]
    )
    assert_all_equal([predict_canonical_proba(model, [image])[0] for image in stored], expected)
    for proba in expected:
        assert proba.min() >= 0
        assert_allclose(proba.sum(axis=3), 1, atol=1e-5)


def test_predict_commutes_with_label_remapping(fitted_dataset):
    model, images, labels, rng = fitted_dataset
    values = np.r_[0, np.sort(rng.choice(100_000, 3, replace=False)) + 1]
    remapped = clone(model).fit(images, [values[label_map] for label_map in labels]).predict(images)
    assert_all_equal(
        [i.dataobj for i in remapped], [values[i.dataobj] for i in model.predict(images)]
    )


def test_predict_proba_is_invariant_to_save_and_load(fitted_dataset, tmp_path):
    model, images, *_ = fitted_dataset
    save(model, tmp_path / "model")
    assert_all_equal(
        predict_canonical_proba(load(tmp_path / "model"), images),
        predict_canonical_proba(model, images),
    )


@pytest.mark.parametrize("seed", range(4))
def test_deep_forest_is_invariant_to_dtype_order_labels_and_saving(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_samples, n_classes = rng.integers(17, 40), rng.integers(2, 5)
    crops = rng.integers(200, size=(n_samples, *rng.integers(5, 9, 1 + seed % 3)))
    y, names = np.arange(n_samples) % n_classes, np.array(list("bdfh"))
    forest = DeepRandomForestClassifier(2, n_steps=4, min_samples_leaf=3, random_state=seed)
    expected, order = forest.fit(crops, y).predict_proba(crops), rng.permutation(n_samples)
    assert_allclose(expected.sum(axis=1), 1)

    save(clone(forest).fit(crops.astype(rng.choice(DTYPES)), names[y]), tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict(crops), names[forest.predict(crops)])
    assert_allclose(loaded.predict_proba(crops[order]), expected[order], atol=1e-5)
    assert_allclose(loaded.predict_proba(crops[-1:]), expected[-1:], atol=1e-5)
