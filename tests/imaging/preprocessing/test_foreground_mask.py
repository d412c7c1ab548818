from dataclasses import replace
from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from voxgrove import Volume
from voxgrove._imaging import Preprocessor, compute_bounding_box
from voxgrove._imaging.preprocessing.foreground_mask import compute_foreground_mask, fill_holes


def get_original_mask(scan):
    return scan.resample_to_original(scan.mask, False)


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_compute_foreground_mask_any_memory_layout_matches_reference(order):
    rng = np.random.default_rng(0)
    values = rng.choice([0, 5, np.nan, np.inf], (9, 7, 6, 2), p=[0.01, 0.01, 0.9, 0.08])
    stored = np.ascontiguousarray(values.transpose(order), dtype=np.float32)
    view = stored.transpose(np.argsort(order))[::-1, :, ::-1]
    expected = (np.isfinite(view) & (view != [0, 5])).any(axis=3)
    foreground = compute_foreground_mask(view, [0, 5])
    assert_array_equal(foreground, expected)
    assert compute_bounding_box(foreground) == ndimage.find_objects(expected.astype(int))[0]


@pytest.mark.parametrize("shape", [(9, 7, 6), (9, 7, 1), (1, 7, 6)])
def test_fill_holes_matches_reference(shape):
    foreground = np.random.default_rng(0).random(shape) < 0.4
    expected = np.ones(shape, dtype=bool)
    for axis in np.flatnonzero(np.array(shape) > 1):
        expected &= foreground.cumsum(axis) > 0
        expected &= np.flip(np.flip(foreground, axis).cumsum(axis), axis) > 0
    assert_array_equal(fill_holes(foreground), expected)
    assert expected.squeeze()[ndimage.binary_fill_holes(foreground.squeeze())].all()


@pytest.mark.parametrize("background", [0, np.nan, -1.2345])
def test_load_case_any_constant_value_is_background(voxels, brain, preprocess, background):
    scan = preprocess(np.where(brain[..., None], voxels, background))
    assert_array_equal(get_original_mask(scan), brain)
    assert_allclose(scan.intensities, preprocess(voxels).intensities)


def test_load_case_mask_includes_holes(voxels, brain, preprocess):
    voxels[6:9, 6:8, 4] = 0
    assert_array_equal(get_original_mask(preprocess(voxels)), brain)


def test_load_case_without_background_keeps_zeros_in_mask(preprocess):
    noise = np.random.default_rng(0).integers(-5, 6, (9, 8, 7), dtype=np.int16)
    noise[::8, ::7, ::6] = 0
    assert get_original_mask(preprocess(noise)).all()


def test_load_case_without_mask_background_keeps_all_voxels(voxels, brain):
    preprocessor = Preprocessor.fit([voxels], None)
    scan = replace(preprocessor, mask_background=False).load_case(voxels, "")
    assert_array_equal(scan.mask, np.ones_like(brain), strict=True)
    assert scan.intensities[~brain].max() < scan.intensities[brain].min()


def test_load_case_missing_values_are_imputed_with_one_warning(voxels, brain, preprocess):
    voxels = voxels.astype(np.float32)
    voxels[7, 7, 4], voxels[6, 6, 4, 1] = np.nan, np.inf
    with pytest.warns(UserWarning, match="the case is missing 3 values") as caught:
        scan = preprocess(voxels)
    assert len(caught) == 1
    assert_array_equal(get_original_mask(scan), brain)
    assert np.abs(scan.resample_to_original(scan.intensities, 0)[7, 7, 4]).max() < 1


def test_load_case_all_nan_channel_raises(voxels, preprocess):
    with pytest.raises(ValueError, match=r"Channel 1 of .* only NaN"):
        preprocess(voxels * [1, np.nan])


def test_load_case_constant_image_has_empty_mask(voxels, labels, preprocess):
    with pytest.warns(UserWarning, match="the case is a constant image"):
        scan = preprocess(0 * voxels)
    assert not scan.mask.any()
    working, outside_mask_counts = scan.read_labels(labels)
    assert sum(outside_mask_counts.values()) == labels.size
    assert_array_equal(scan.resample_to_original(working, 0), 0 * labels)


def test_suppress_background_ringing_leaves_results_unchanged(phantom, entry_points):
    voxels = np.float32(phantom.image.dataobj)
    ringing = np.random.default_rng(0).normal(0, 1e-3, voxels.shape) * (voxels == 0)
    with_ringing = nib.Nifti1Image(np.float32(voxels + ringing), phantom.image.affine)
    for name in "predict", "crops":
        expected, actual = (
            entry_points[name](i, phantom.labels) for i in (phantom.image, with_ringing)
        )
        assert_allclose(actual, expected, atol=0.01)


def test_suppress_background_ringing_preserves_mask_after_spline_shift(phantom):
    voxels = np.pad(np.float32(phantom.image.dataobj), [(6, 6)] * 3 + [(0, 0)])
    shifted = ndimage.shift(voxels, (0.3, 0.3, 0.3, 0), mode="mirror")
    n_original, n_shifted = (
        phantom.model.protocol_.load_case(Volume(v, affine=phantom.image.affine), "").mask.sum()
        for v in (voxels, shifted)
    )
    assert np.count_nonzero(shifted[..., 0]) > 5 * n_original
    assert n_original <= n_shifted < 2 * n_original  # the brain is only 22 voxels high
