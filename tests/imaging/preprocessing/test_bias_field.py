import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxgrove._imaging import Preprocessor
from voxgrove._imaging.preprocessing.bias_field import remove_bias_field

X, Y, Z = np.ogrid[-1:1:30j, -1:1:24j, -1:1:18j]
MASK = X**2 + Y**2 + Z**2 < 0.9
LESION = (X - 0.45) ** 2 + Y**2 + Z**2 < 0.2
IMAGE = MASK * np.random.default_rng(0).normal(100 + 80 * LESION, 5)


def test_remove_bias_field_recovers_an_image_with_an_off_center_lesion():
    (corrected,) = remove_bias_field([IMAGE * np.exp(0.3 * X - 0.2 * Z)], np.zeros(1), MASK)
    ratios = corrected[MASK] / IMAGE[MASK]
    assert_allclose(ratios, ratios.mean(), rtol=0.02)
    assert not corrected[~MASK].any()


@pytest.mark.parametrize(
    ("image", "normalize", "expected"),
    [
        (IMAGE, "auto", (0,)),
        (IMAGE, "absolute", ()),
        (IMAGE + np.random.default_rng(1).random(IMAGE.shape), "auto", ()),  # not masked
        (np.where(Y > 0.3, 0.05, 1) * IMAGE, "auto", ()),  # air inside the mask
    ],
)
def test_only_masked_uniform_tissue_is_corrected(image, normalize, expected):
    assert Preprocessor.fit([image], None, normalize).bias_channels == expected


def test_load_case_removes_a_linear_bias_field():
    preprocessor = Preprocessor.fit([IMAGE], None)
    expected = preprocessor.load_case(IMAGE, "case").intensities
    actual = preprocessor.load_case(IMAGE * (1 + 0.3 * Y), "case").intensities
    assert np.abs(actual - expected).mean() < 0.05
