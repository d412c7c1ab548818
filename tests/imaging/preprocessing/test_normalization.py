import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats.mstats import winsorize

from voxgrove._imaging import Preprocessor
from voxgrove._imaging.preprocessing.normalization import COLOR, HOUNSFIELD
from voxgrove.sarf import SARFSegmenter


def reference_normalize(channel, brain):
    foreground = channel[brain & (channel != 0)].astype(float)
    n_clipped = 1 + int(0.002 * len(foreground))
    std = winsorize(foreground, [(n_clipped + 0.1) / len(foreground)] * 2).std()
    return np.clip((channel - np.median(foreground)) / std, -20, 20) * brain


def test_normalize_per_case_matches_reference(voxels, brain, preprocess):
    voxels[:, :7, :, 1] = 0
    voxels[7, 7, 4, 0] = 32767
    scan = preprocess(voxels)
    expected = np.stack([reference_normalize(voxels[..., c], brain) for c in range(2)], axis=3)
    assert scan.intensities.max() == 20
    assert_allclose(scan.resample_to_original(scan.intensities, 0), expected, atol=0.02)


@pytest.mark.parametrize("gain", [1e-9, 3, 1e6])
def test_normalize_is_invariant_to_gain(voxels, preprocess, gain):
    assert_allclose(
        preprocess(voxels * gain).intensities, preprocess(voxels).intensities, atol=1e-6
    )


def test_normalize_constant_channel_gives_zeros(voxels, brain, preprocess):
    scan = preprocess([voxels[..., 0], np.int16(5) * brain, np.full(brain.shape, 9, np.int16)])
    assert scan.intensities[..., 0].any()
    assert_array_equal(scan.intensities[..., 1:], 0)


@pytest.mark.parametrize("air_noise", [0, 10])
def test_normalize_ct_uses_hounsfield_scaling(brain, preprocess, air_noise):
    noise = np.random.default_rng(0).normal(size=brain.shape)
    ct = np.where(brain, 40 + 20 * noise, -1000 + air_noise * noise).astype(np.int16)
    ct[7, 7, 4] = 3000
    scan = preprocess(ct)
    assert_allclose(
        scan.resample_to_original(scan.intensities, 0)[brain, 0], (ct[brain] - 40) / 100, atol=1e-5
    )


def test_normalize_auto_distinguishes_ct_signed_mri_and_color():
    rng = np.random.default_rng(0)
    ct, phase = rng.integers(-1024, 400, (9, 8, 7)), rng.integers(-4096, 4096, (9, 8, 7))
    assert Preprocessor.fit([[ct, phase]], None).scalings == (HOUNSFIELD, None)
    assert Preprocessor.fit([ct], None, "case").scalings == (None,)
    color_image = rng.integers(0, 256, (9, 8, 3), dtype=np.uint8)
    assert Preprocessor.fit([color_image], None, n_dims=2).scalings == (COLOR,) * 3
    assert Preprocessor.fit([color_image], None, n_dims=3).scalings == (None,)


def test_normalize_absolute_is_fixed_at_fit(voxels):
    preprocessor = Preprocessor.fit([voxels], None, ["absolute", "case"])
    scan, brighter = preprocessor.load_case(voxels, ""), preprocessor.load_case(2 * voxels, "")
    assert np.all((brighter.intensities > scan.intensities)[scan.mask, 0])
    assert_array_equal(brighter.intensities[..., 1], scan.intensities[..., 1])


@pytest.mark.parametrize("gain", [1e-3, 1e3])
def test_check_units_estimated_scaling_mismatch_warns(voxels, gain):
    with pytest.warns(UserWarning, match="Check its units"):
        Preprocessor.fit([voxels], None, "absolute").load_case(voxels * gain, "")


@pytest.mark.parametrize("normalize", ["zscore", ["case"], None, True])
def test_check_modes_invalid_mode_raises(voxels, normalize):
    with pytest.raises(ValueError, match="normalize must be"):
        Preprocessor.fit([voxels], None, normalize)


def test_check_units_color_accepts_low_contrast_and_rejects_unit_range():
    mask = np.uint8(np.hypot(*np.indices((30, 22)) - 11) < 5)
    rng = np.random.default_rng(0)
    raster = np.uint8(rng.normal(90 + mask[..., None] * [70, 0, -30], 8))
    model = SARFSegmenter(2, random_state=0).fit([raster], [mask])
    assert model.predict([rng.integers(240, 246, raster.shape, np.uint8)])[0].shape == mask.shape
    with pytest.raises(ValueError, match="color values from 0 to 255"):
        model.predict([raster / 255])


@pytest.mark.parametrize(("log_gain_std", "expected"), [(0.1, COLOR), (0.6, None)])
def test_auto_scales_color_images_per_case_if_their_gain_varies(log_gain_std, expected):
    rng = np.random.default_rng(0)
    images = rng.uniform(10, 60, (8, 20, 20, 3)) * rng.lognormal(0, log_gain_std, (8, 1, 1, 3))
    images, labels = list(np.uint8(images.clip(0, 255))), [np.eye(20, dtype=np.uint8)] * 8
    assert Preprocessor.fit(images, labels).scalings == (expected,) * 3
    assert Preprocessor.fit(images, labels, "absolute").scalings == (COLOR,) * 3
