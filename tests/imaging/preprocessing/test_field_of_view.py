from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove import Volume
from voxgrove._imaging import Preprocessor

SHAPE = 21, 26, 17
PAD_WIDTHS = (2, 15), (8, 8), (0, 11)


def pad_with_air(image, widths=PAD_WIDTHS):
    padded = np.pad(image, widths, constant_values=np.nan)
    return np.where(np.isnan(padded), np.random.default_rng(1).rayleigh(3, padded.shape), padded)


def pad_with_edges(image):
    return np.pad(image, PAD_WIDTHS, "edge")


def pad_with_edges_and_zeros(image):
    return np.pad(pad_with_edges(image), 3)


@pytest.fixture
def tissue():
    return np.random.default_rng(0).normal(100, 10, SHAPE)


@pytest.mark.parametrize("offset", [0, -70])
@pytest.mark.parametrize("pad", [pad_with_air, pad_with_edges, pad_with_edges_and_zeros])
def test_load_case_crops_padding(tissue, pad, offset):
    original, padded = tissue + offset, pad(tissue) + offset
    preprocessor = Preprocessor.fit([original, original[3:, 4:, 5:]], None)
    expected, actual = (preprocessor.load_case(x, "case") for x in (original, padded))
    assert expected.mask.shape == SHAPE
    assert_array_equal(actual.intensities, expected.intensities, strict=True)

    version_1 = replace(preprocessor, min_extent=())
    assert version_1.load_case(padded, "case").mask.size > 3 * tissue.size


def test_load_case_keeps_as_much_air_as_in_training(tissue):
    training_case = Volume(pad_with_air(tissue, 4), (1, 2, 3))
    preprocessor = Preprocessor.fit([training_case], None)
    larger_case = Volume(pad_with_air(tissue, [(4, 20), (9, 9), (13, 6)]), (1, 2, 3))
    expected, actual = (preprocessor.load_case(x, "case") for x in (training_case, larger_case))
    assert expected.mask.shape == training_case.array.shape
    assert_allclose(actual.intensities, expected.intensities, atol=0.5)


def test_load_case_keeps_the_repeated_slices_of_an_upsampled_image(tissue):
    image = tissue.repeat(3, axis=2)
    assert Preprocessor.fit([tissue], None).load_case(image, "case").mask.shape == image.shape


@pytest.mark.parametrize("pad", [pad_with_air, pad_with_edges])
def test_load_case_keeps_margins_with_tissue_in_another_channel(tissue, pad):
    preprocessor = Preprocessor.fit([np.stack([tissue, tissue], axis=3)], None)
    padded = pad(tissue)
    image = np.stack([padded, np.random.default_rng(0).normal(100, 10, padded.shape)], axis=3)
    assert preprocessor.load_case(image, "case").mask.shape == padded.shape
