import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._imaging.preprocessing.imputation import impute_missing_values


@pytest.mark.parametrize("axis", range(3))
def test_missing_slice_is_the_mean_of_the_adjacent_slices(axis):
    voxels = np.random.default_rng(0).normal(size=(9, 8, 7, 2))
    slices = np.moveaxis(voxels[..., 1], axis, 0)
    slices[3] = (slices[2] + slices[4]) / 2
    expected = voxels.copy()
    slices[3] = np.nan
    actual, n_imputed = impute_missing_values(voxels)
    assert_allclose(actual, expected, atol=1e-12)
    assert n_imputed == slices[3].size == np.isnan(voxels).sum()


@pytest.mark.parametrize("background", [0.0, -0.1, np.nan])
def test_missing_slice_keeps_the_mask_and_the_other_slices(voxels, brain, preprocess, background):
    voxels = np.where(brain[..., None], voxels, background)
    expected = preprocess(voxels, normalize="absolute")
    voxels[7] = np.nan
    with pytest.warns(UserWarning, match="interpolated"):
        actual = preprocess(voxels, normalize="absolute")
    assert actual.grid.box == expected.grid.box
    is_other_slice = np.arange(len(expected.mask)) != 7 - expected.grid.box[0].start
    assert_array_equal(actual.mask[is_other_slice], expected.mask[is_other_slice])
    assert actual.mask[~is_other_slice].any()


def test_missing_background_is_not_imputed(voxels, brain):
    voxels = np.where(brain[..., None], voxels, np.nan)
    actual, n_imputed = impute_missing_values(voxels)
    assert actual is voxels
    assert n_imputed == 0


def test_missing_background_in_tightly_cropped_slab_is_not_imputed():
    is_inside = np.hypot(*np.indices((60, 60)) - 29.5) < 33
    voxels = np.where(is_inside[..., None, None], np.ones((30, 1)), np.nan)
    assert impute_missing_values(voxels)[1] == 0


def test_missing_slice_at_the_border_of_a_slab_is_imputed():
    voxels = np.ones((40, 40, 5, 1))
    voxels[:, :, 0] = np.nan
    assert impute_missing_values(voxels)[1] == 1600
