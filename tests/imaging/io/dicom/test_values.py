"""Real-world values of DICOM pixels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import dcmread

from voxgrove._imaging.image import Image

STORED = np.uint16([[0, 1, 2]])
INVERTED = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
LUT = {"LUTDescriptor": [2, 1, 16], "LUTData": np.uint16([7, 9]).tobytes()}


def create_mapping(first, last, **attributes):
    limits = {"RealWorldValueFirstValueMapped": first, "RealWorldValueLastValueMapped": last}
    return limits | attributes


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"RescaleSlope": 1, "RescaleIntercept": -1024}, [-1024, -1023, -1022]),
        ({"RescaleSlope": 40000, "RescaleIntercept": ""}, [0, 40000, 80000]),
        ({"RescaleSlope": 0.25}, [0, 0.25, 0.5]),
        ({"ModalityLUTSequence": [LUT]}, [7, 7, 9]),
        ({"Modality": "DX", **INVERTED}, [4095, 4094, 4093]),
        ({"Modality": "PT", "RescaleSlope": 2, **INVERTED}, [0, 2, 4]),
        (
            {
                "RescaleSlope": 5,
                "RealWorldValueMappingSequence": [
                    create_mapping(0, 1, RealWorldValueSlope=0.5, RealWorldValueIntercept=3),
                    create_mapping(1, 2, RealWorldValueLUTData=[8.0, 9.5]),
                ],
            },
            [3, 3.5, 9.5],
        ),
    ],
)
def test_stored_values_are_transformed(attributes, expected, write_file):
    image = Image.open(write_file("image", STORED, **attributes), "the scan")
    assert_array_equal(image.read().ravel(), expected)


def test_each_slice_has_its_own_slope(write_file):
    for z, slope in enumerate([1, 0.5]):
        path = write_file(f"pet/{z}", STORED, z, Modality="PT", RescaleSlope=slope)
    assert_array_equal(Image.open(path.parent, "the scan").read()[2].ravel(), [2, 1])


def test_philips_scale_slope_is_removed(write_file):
    path = write_file("image", STORED, Modality="MR", RescaleSlope=2, RescaleIntercept=-8)
    dataset = dcmread(path)
    dataset.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(0x0E, "FL", 0.5)
    dataset.save_as(path)
    assert_array_equal(Image.open(path, "the scan").read().ravel(), [-8, -6, -4])


def test_radiograph_has_imager_spacing_and_mask_is_not_inverted(write_file):
    spacing = {"PixelSpacing": None, "ImagerPixelSpacing": [0.2, 0.1]}
    path = write_file("image", STORED, None, Modality="DX", **spacing, **INVERTED)
    mask = Image.open(path, "the mask", 2, as_labels=True)
    assert_allclose(mask.grid.spacing[:2], [0.1, 0.2])
    assert_array_equal(mask.read().ravel(), [0, 1, 2])


def test_color_images_are_rgb(write_file):
    color = {"SamplesPerPixel": 3, "PlanarConfiguration": 0}
    red = write_file(
        "ybr", np.uint8([[[76, 85, 255]] * 2]), PhotometricInterpretation="YBR_FULL", **color
    )
    assert_allclose(Image.open(red, "the scan").read()[0].ravel(), [255, 0, 0], atol=1)
    palette = {"PhotometricInterpretation": "PALETTE COLOR"}
    for index, name in enumerate(["Red", "Green", "Blue"]):
        palette[f"{name}PaletteColorLookupTableDescriptor"] = [3, 0, 16]
        palette[f"{name}PaletteColorLookupTableData"] = np.uint16(
            np.eye(3)[index] * 65535
        ).tobytes()
    image = Image.open(write_file("palette", STORED, **palette), "the scan")
    assert_array_equal(image.read()[:, 0, 0], np.uint8(255 * np.eye(3)), strict=True)
