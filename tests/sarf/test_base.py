"""The types, grids and values of predictions."""

import copy

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.stats import entropy

from voxgrove import Volume
from voxgrove.metrics import dice_score


@pytest.fixture(scope="module")
def image(blobs):
    return blobs[0][6]


@pytest.fixture(scope="module")
def foreground(image):
    return image.array.any(axis=3)


def to_nifti(volume):
    return nib.Nifti1Image(volume.array, volume.affine)


def test_predict_returns_object_array_for_equal_shapes(model, blobs):
    predictions = model.predict(blobs[0][5:])
    assert (predictions.shape, predictions.dtype) == ((2,), object)
    assert np.unique(predictions[0]).tolist() == model.classes_.tolist() == [0, 3, 300]


def test_predict_is_equal_for_paths_images_and_channel_lists(model, image, tmp_path):
    to_nifti(image).to_filename(tmp_path / "case.nii.gz")
    channels = nib.four_to_three(to_nifti(image))
    cases = [
        image,
        tmp_path / "case.nii.gz",
        str(tmp_path / "case.nii.gz"),
        to_nifti(image),
        channels,
    ]
    expected, *others = model.predict(cases)
    assert isinstance(expected, np.ndarray)
    for other in others:
        assert_array_equal(other.affine, image.affine)
        assert_array_equal(other.dataobj, expected)


def test_fit_is_equal_for_files_volumes_and_arrays(make_segmenter, blobs, tmp_path):
    arrays = [blobs[0][0].array], [blobs[1][0].array]
    volumes = [[Volume(array)] for (array,) in arrays]
    paths = [tmp_path / "image.nii"], [tmp_path / "labels.nii"]
    for (volume,), (path,) in zip(volumes, paths, strict=True):
        to_nifti(volume).to_filename(path)
    unseen = [Volume(blobs[0][6].array)]
    results = [
        make_segmenter().fit(*data).predict_proba(unseen)[0] for data in (arrays, volumes, paths)
    ]
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


@pytest.mark.parametrize("orientation", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]])
@pytest.mark.parametrize("method", ["predict", "predict_proba", "predict_scale"])
def test_predict_is_invariant_to_axis_order(model, image, method, orientation):
    original, reoriented = getattr(model, method)(
        [to_nifti(image), to_nifti(image).as_reoriented(orientation)]
    )
    assert_allclose(reoriented.affine, original.as_reoriented(orientation).affine)
    assert_array_equal(reoriented.dataobj, original.as_reoriented(orientation).dataobj)


@pytest.mark.parametrize("zoom", [(2, 1, 3), (1, 0.5, 1)])
def test_predict_with_other_spacing_returns_original_grid(model, blobs, zoom):
    image, labels = (
        Volume(
            ndimage.zoom(
                v.array, (*zoom, 1)[: v.array.ndim], order=0, mode="nearest", grid_mode=True
            ),
            np.divide(v.spacing, zoom),
        )
        for v in (blobs[0][6], blobs[1][6])
    )
    assert model.predict([image])[0].shape == labels.shape
    assert model.score([image], [labels]) > 0.7
    assert_allclose(model.predict_proba([image])[0].sum(axis=3), 1, atol=1e-5)


def test_predict_is_invariant_to_gain(model, image):
    scaled = Volume(image.array * np.float32([4, 0.125]), affine=image.affine)
    assert_array_equal(*model.predict([image, scaled]))


@pytest.mark.parametrize(
    "values", [(0, 1, 255), (0, 100, 70_000), (-1, 128, 128), (1, 2, 4), (False, True, True)]
)
def test_predict_returns_original_label_values(make_segmenter, blobs, values):
    image, labels = blobs[0][0].array, np.array(values)[np.searchsorted([0, 3], blobs[1][0].array)]
    prediction = make_segmenter(stages=[(2, 1)]).fit([image], [labels]).predict([image])[0]
    assert prediction.dtype.kind in "iu"
    assert np.unique(prediction).tolist() == sorted(set(values))
    assert np.mean(prediction == labels) > 0.98


def test_predict_proba_sums_to_one_in_class_order(model, image, foreground, blobs):
    proba = model.predict_proba([image])[0]
    assert (proba.shape, proba.dtype) == ((*foreground.shape, 3), np.float32)
    assert proba.min() >= 0
    assert_allclose(proba.sum(axis=3), 1, atol=1e-5)
    assert_array_equal(proba[~foreground, 0], 1)
    assert dice_score(blobs[1][6], model.classes_[proba.argmax(axis=3)], 300) > 0.85


def test_predict_without_postprocessing_returns_argmax(make_segmenter, blobs, image):
    model = make_segmenter(postprocess=False).fit(blobs[0][:5], blobs[1][:5])
    expected = model.classes_[model.predict_proba([image])[0].argmax(axis=3)]
    assert_array_equal(model.predict([image])[0], expected)


def test_predict_scale_is_finer_at_boundaries(model, image, foreground, blobs):
    scale, labels = model.predict_scale([image])[0], blobs[1][6].array
    border = ndimage.morphological_gradient(labels, 3) > 0
    assert_array_equal(scale >= 1, foreground)
    assert_array_equal(scale[~foreground], 0)
    assert np.median(scale[border & foreground]) == 1 < scale[foreground & ~border].mean()


def test_predict_uncertainty_is_entropy_and_high_at_errors(model, image, foreground, blobs):
    uncertainty = model.predict_uncertainty([image])[0]
    assert_allclose(
        uncertainty, entropy(model.predict_proba([image])[0], base=3, axis=3), atol=1e-5
    )
    is_error = model.predict([image])[0] != blobs[1][6].array
    assert uncertainty[is_error].mean() > 3 * uncertainty[foreground & ~is_error].mean()


def test_score_is_mean_foreground_dice(model, blobs):
    images, labels = blobs[0][5:], blobs[1][5:]
    pairs = zip(labels, model.predict(images), strict=True)
    expected = np.mean([dice_score(*pair, value) for pair in pairs for value in (3, 300)])
    assert model.score(images, labels) == pytest.approx(expected)
    assert expected > 0.85


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("predict", 0),
        ("predict_proba", [1, 0, 0]),
        ("predict_scale", 0),
        ("predict_uncertainty", 0),
    ],
)
@pytest.mark.parametrize("gain", [1, 2])
def test_predict_on_constant_case_returns_background(model, image, method, expected, gain):
    constant = Volume(0 * image.array, gain * np.array(image.spacing))
    with pytest.warns(UserWarning, match="is a constant image"):
        (result,) = getattr(copy.copy(model).set_params(on_shift="ignore"), method)([constant])
    assert result.shape[:3] == image.shape[:3]
    assert (result == expected).all()


def test_fit_skips_constant_case(make_segmenter, blobs):
    images, labels = ([Volume(0 * v[0].array, affine=v[0].affine), *v[1:4]] for v in blobs)
    with pytest.warns(UserWarning, match="is a constant image"):
        model = make_segmenter().fit(images, labels)
    assert np.isnan(model.oob_dice_).all(axis=1).tolist() == [True, False, False, False]
    assert model.score(blobs[0][5:], blobs[1][5:]) > 0.8


def test_fit_learns_labels_in_constant_background(make_segmenter, blobs):
    images = [volume.array for volume in blobs[0][:3]]
    labels = [~image.any(axis=3) for image in images]
    model = make_segmenter().fit(images[:2], labels[:2])
    assert model.score(images[2:], labels[2:]) > 0.98


def test_fit_with_constant_channel_reaches_minimum_dice(make_segmenter, blobs):
    images = [[v.array[..., 0], v.array[..., 1], np.full(v.shape[:3], 7)] for v in blobs[0]]
    labels = [v.array for v in blobs[1]]
    assert make_segmenter().fit(images[:3], labels[:3]).score(images[5:], labels[5:]) > 0.8
