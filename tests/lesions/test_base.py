import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from voxgrove import Volume, load, save
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.lesions import LesionCropper, LesionFeatures, split_lesions
from voxgrove.model_selection import compare

from .helpers import SPACING, compute_features, make_ct_pair, make_ellipsoid


@pytest.mark.parametrize(
    "transformer", [LesionCropper(16, mode="2.5d", masked=False), LesionFeatures()]
)
def test_transformers_are_invariant_to_storage_orientation(transformer, tmp_path):
    pair = make_ct_pair(make_ellipsoid() | make_ellipsoid((30, 35, 26), (5, 9, 6)))
    scan, mask = (
        nib.Nifti1Image(volume.array.astype(np.float32), volume.affine) for volume in pair
    )
    scan.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "scan.nii")
    reoriented_pair = tmp_path / "scan.nii", mask.as_reoriented([[1, -1], [0, -1], [2, 1]])
    assert_allclose(*transformer.fit_transform([pair, reoriented_pair]), rtol=1e-5)


def test_transformers_support_2d_multichannel_images():
    scan, mask = (
        Volume(volume.array[..., 11], SPACING[:2]) for volume in make_ct_pair(make_ellipsoid())
    )
    pair = [({"a": scan, "b": scan}, mask)]
    assert LesionCropper(8).fit_transform(pair).shape == (1, 8, 8, 2)
    result = compute_features(*pair[0])
    assert result["diameter"] == pytest.approx(30, abs=1)
    assert result["a: mean"] == result["b: mean"]
    assert result["compactness"] == pytest.approx(0.865, abs=0.05)  # of an ellipse with these radii


@pytest.mark.parametrize(("noise_mean", "noise_std"), [(0, 0), (0, 2), (0, 6), (17, 3)])
def test_case_normalization_scales_tissue_for_any_noise_of_air(noise_mean, noise_std):
    mask = np.pad(np.ones((4, 4, 4), bool), 10)
    scan = np.abs(np.random.default_rng(0).normal(noise_mean, noise_std, mask.shape))
    scan[5:-5, 5:-5, 5:-5], scan[mask] = 100, 150
    assert compute_features(scan, mask, features="mean", normalize="case").item() == 1500


def make_small_pairs(seed=0):
    mask = np.pad(np.ones((3, 3, 3), bool), 1)
    return list(np.random.default_rng(seed).random((4, *mask.shape))), [mask] * 4


@pytest.mark.parametrize("transformer", [LesionCropper(5), LesionFeatures("volume")])
def test_transformers_reject_split_by_row_but_not_deliberate_prediction(transformer, tmp_path):
    table, y = split_lesions(*make_small_pairs(), groups=list("abab")), [0, 0, 1, 1]
    pipeline = make_pipeline(transformer, DummyClassifier())
    with pytest.raises(ValueError, match=r"training patients.*GroupKFold"):
        cross_val_score(pipeline, table, [0, 1, 1, 0], cv=[([0, 1], [2, 3])], error_score="raise")
    cross_val_score(pipeline, table, y, groups=table.patient, cv=GroupKFold(2), error_score="raise")

    fitted = clone(transformer).fit(table[:2])
    expected = fitted.transform(table)
    assert_array_equal(fitted.transform(table[1:2].reset_index(drop=True)), expected[1:2])
    save(fitted, tmp_path / "model")
    for model in load(tmp_path / "model"), fitted.set_params(allow_training_patients=True):
        assert_array_equal(model.transform(table[2:]), expected[2:])


def test_transformers_identify_patients_by_scan_without_patient_ids():
    first_cohort, second_cohort = (split_lesions(*make_small_pairs(seed)) for seed in (0, 1))
    assert first_cohort.patient.equals(second_cohort.patient)
    LesionFeatures("volume").fit(first_cohort).transform(second_cohort)
    (scan, *_), (mask, *_) = make_small_pairs()
    with pytest.raises(ValueError, match="training patients"):
        LesionFeatures("volume").fit([(scan, mask)], [1]).transform([(scan, np.roll(mask, 1, 0))])


def test_transformers_ignore_small_components_and_reject_invalid_masks(two_lesions):
    small, large = two_lesions
    scan, _ = make_ct_pair(large)
    noisy_mask = large.copy()
    noisy_mask[0, 0, 0] = True
    assert_array_equal(*LesionFeatures().fit_transform([(scan, large), (scan, noisy_mask)]))
    for row, message in (
        ((scan, small | large), r"contains 2 lesions.*split_lesions"),
        ((scan, 0 * small), "is empty"),
        ((scan, Volume(large)), "offset"),
        ((Volume(large, SPACING), scan), "swapped order"),
        (scan, "pairs; row 0 has type Volume"),
    ):
        with pytest.raises(ValueError, match=message):
            LesionCropper().fit_transform([row])


@pytest.mark.parametrize(
    "transformer",
    [
        *(
            LesionCropper(**parameters)
            for parameters in ({"size": 0}, {"mode": "4d"}, {"window": (1, 0)}, {"window": "leg"})
        ),
        *(
            LesionFeatures(**parameters)
            for parameters in ({"features": "size"}, {"features": []}, {"bin_width": 0})
        ),
    ],
)
def test_transformers_reject_invalid_parameters(transformer):
    with pytest.raises(ValueError, match=r"size|mode|window|features|bin_width"):
        clone(transformer).fit([make_ct_pair(make_ellipsoid())])


@pytest.mark.parametrize("transformer", [LesionCropper(5), LesionFeatures("mean")])
def test_transformers_apply_on_shift_to_spacing_units_and_constant_channel(transformer, tmp_path):
    scan, mask = (volume.array for volume in make_ct_pair(make_ellipsoid()))

    def make_pairs(scan, mask, spacing=1):
        alpha = Volume(np.full(mask.shape, 255), spacing)  # also constant in training
        return [([Volume(scan, spacing), alpha], Volume(mask, spacing))]

    transformer = clone(transformer).set_params(normalize="absolute")
    save(transformer.fit(make_pairs(scan, mask)), tmp_path / "model")
    model = load(tmp_path / "model")
    model.transform(make_pairs(scan[29:31, 29:31, 10:12], mask[29:31, 29:31, 10:12]))  # cropped
    model.transform(make_pairs(scan[::6], mask[::6], (6, 1, 1)))  # resampled
    for X, message in (
        (make_pairs(scan, mask, 10), "spacing of"),
        (make_pairs(scan, mask, 0.1), "spacing of"),
        (make_pairs(0 * scan, mask), "constant value 0"),
        (make_pairs(scan / 1000, mask), "Hounsfield"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*on_shift"):
            model.set_params(on_shift="raise").transform(X)
        with pytest.warns(UserWarning, match=message):
            expected = model.set_params(on_shift="warn").transform(X)
        assert_array_equal(model.set_params(on_shift="ignore").transform(X), expected)


@pytest.mark.parametrize(
    "transformer", [LesionCropper(5, normalize="absolute"), LesionFeatures("mean")]
)
def test_forest_bootstraps_by_patient_of_transformed_array(transformer):
    table, y = split_lesions(*make_small_pairs(), groups=list("aabb")), np.array([0, 1, 0, 1])
    forest = DeepRandomForestClassifier(4, n_steps=1, max_depth=0, network="mlp", random_state=0)
    X = clone(transformer).fit_transform(table)
    expected = clone(forest).fit(np.asarray(X), y, groups=table.patient).predict_trees(X)
    make_pipeline(clone(transformer), forest).fit(table, y)
    assert_array_equal(forest.predict_trees(X), expected)
    with pytest.raises(ValueError, match="training patients"):
        forest.fit(X[[0, 3]], y[:2]).predict(X[[1, 2]])
    with pytest.raises(ValueError, match="cv splits patients"):
        compare({"dummy": DummyClassifier()}, X, y, cv=[([0, 3], [1, 2])])
