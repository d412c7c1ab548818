import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from voxgrove import Volume
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.lesions import LesionCropper, split_lesions

from .helpers import SHAPE, SPACING, make_ct_pair, make_ellipsoid


def test_cropper_defaults_match_published_crop():
    (crop,) = LesionCropper().fit_transform([make_ct_pair(make_ellipsoid())])
    assert (crop.shape, crop.dtype, crop.min()) == ((64, 64), np.float32, -1000)
    lesion = crop > -475
    assert 1.25 * lesion.sum(axis=1).max() == pytest.approx(30, abs=1.3)
    assert 1.25 * lesion.sum(axis=0).max() == pytest.approx(16, abs=1.3)
    assert_allclose(np.argwhere(lesion).mean(axis=0), 31.5, atol=0.3)
    assert np.median(crop[lesion]) == pytest.approx(50, abs=10)


@pytest.mark.parametrize("spacing", [0.1, 5])
def test_cropper_extent_follows_training_lesions(spacing):
    pairs = [[Volume(make_ellipsoid(radii=(r, 8, 10)), spacing)] * 2 for r in (10, 15)]
    cropper = LesionCropper().fit(pairs)
    is_lesion = cropper.transform(pairs)[1] > 0
    assert not is_lesion[:, [0, -1]].any()
    assert is_lesion.any(axis=0).mean() > 0.2
    assert LesionCropper(extent=80).fit(pairs).extent_ == 80 != cropper.extent_


def test_cropper_selects_slice_by_diameter_not_area():
    mask = np.zeros(SHAPE, dtype=bool)
    mask[20:35, 20:32, 5] = mask[10:50, 25:27, 6] = True
    (crop,) = LesionCropper().fit_transform([make_ct_pair(mask)])
    assert 1.25 * (crop > -700).sum(axis=1).max() == pytest.approx(32, abs=1.3)


def test_cropper_output_is_upright():
    scan, mask = make_ct_pair(make_ellipsoid())
    scan.array[make_ellipsoid((44, 45, 22), (3, 3, 3))] = 1000  # right and anterior
    (crop,) = LesionCropper(masked=False).fit_transform([(scan, mask)])
    assert_allclose(np.argwhere(crop > 500).mean(axis=0), [31.5 - 12, 31.5 + 16], atol=0.5)


def test_cropper_3d_25d_and_unmasked_crops_match_phantom():
    pair = [make_ct_pair(make_ellipsoid())]
    (cube,) = LesionCropper(21, extent=42, mode="3d").fit_transform(pair)
    assert 8 * (cube + 1000).sum() / 1050 == pytest.approx(4 / 3 * np.pi * 15 * 8 * 10, rel=0.03)
    (planes,) = LesionCropper(21, extent=42, mode="2.5d").fit_transform(pair)
    for plane, section in zip(
        planes.transpose(2, 0, 1),
        (cube[..., 10], cube[10].T[::-1], cube[::-1, 10].T[::-1]),
        strict=True,
    ):
        assert np.abs(plane - section).mean() < 10
    (context,) = LesionCropper(21, extent=42, masked=False, window=(-900, 0)).fit_transform(pair)
    assert (context[10, 10], context[0, 0]) == (
        pytest.approx(0, abs=1),
        pytest.approx(-850, abs=30),
    )


def test_cropper_normalizes_mri_gain_and_preserves_ct_scale():
    scan, mask = make_ct_pair(make_ellipsoid())
    mri = [(Volume(gain * (scan.array + 1200.0), SPACING), mask) for gain in (1, 7)]
    assert_allclose(*LesionCropper().fit_transform(mri), rtol=1e-5)
    denser_pair = Volume(scan.array + 100 * mask.array, SPACING), mask
    assert np.ptp(
        LesionCropper().fit_transform([(scan, mask), denser_pair])[:, 32, 32]
    ) == pytest.approx(100)


def test_cropper_passes_covariates_through_and_rejects_target_leakage(two_lesions):
    table = split_lesions(*zip(make_ct_pair(sum(two_lesions) > 0), strict=True)).assign(
        age=[61, 70]
    )
    crops = LesionCropper(8).fit_transform(table[["image", "mask"]])
    for X in table, table.to_records(index=False):
        result = LesionCropper(8).fit_transform(X)
        assert sorted(getattr(result, "columns", None) if X is table else result.dtype.names) == [
            "age",
            "image",
            "patient",
        ]
        assert result["age"].tolist() == [61, 70]
        assert_array_equal(list(result["image"]), crops)
    repeated_table = pd.concat([table] * 10)
    with pytest.raises(ValueError, match="'age' of X equals the target"):
        LesionCropper().fit(repeated_table, repeated_table.age)


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, lambda X: X.to_records(index=False)])
def test_cropper_passes_patients_to_forest_and_accepts_default_ids_of_other_cohort(convert):
    mask = np.pad(np.ones((3, 3, 3), bool), 1)
    scans = np.random.default_rng(0).random((2, 4, *mask.shape))
    first, second = (split_lesions(list(s), [mask] * 4).assign(age=[50, 60] * 2) for s in scans)
    forest = DeepRandomForestClassifier(
        1, n_steps=1, max_depth=0, bootstrap=False, network="mlp", on_shift="ignore"
    )
    pipeline = make_pipeline(LesionCropper(5), forest)
    pipeline.fit(convert(first.assign(patient=list("aabb"))), [0, 1] * 2)
    assert forest.shift_detector_.samples_per_patient == 2
    assert len(pipeline.fit(convert(first), [0, 1] * 2).predict(convert(second))) == 4


@pytest.mark.parametrize("covariates", [{}, {"age": [50, 60, 70, 80]}])
@pytest.mark.parametrize(
    ("mode", "n_channels", "expected"),
    [("2.5d", 2, (6, 6, 6)), ("3d", 5, (5, 6, 6, 6)), ("3d", 1, (1, 6, 6, 6))],
)
def test_forest_finds_channel_axis_of_crops(covariates, mode, n_channels, expected):
    mask = np.pad(np.ones((3, 3, 3), bool), 1)
    scans = [list(s) for s in np.random.default_rng(0).random((4, n_channels, *mask.shape))]
    table = split_lesions(scans, [mask] * 4).assign(**covariates)
    crops = pickle.loads(pickle.dumps(LesionCropper(6, mode=mode).fit_transform(table)))
    forest = DeepRandomForestClassifier(1, n_steps=1, max_depth=0, network="mlp")
    assert forest.fit(crops[:3], [0, 1, 0]).standardizer_.output_shape == expected
