"""Selection, order and geometry of DICOM frames."""

import gzip
import shutil
from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import dcmread, encaps, uid

from voxgrove._imaging.image import Image

POSITIONS = [0, 2, 4, 6, 8]
AFFINE = [[-0.5, 0, 0, -10], [0, -1.5, 0, -20], [0, 0, 2, 0], [0, 0, 0, 1]]


def open_image(path):
    return Image.open(path, "the scan")


def test_series_is_sorted_by_position_and_skips_other_files(pixels, write_series, write_file):
    series = write_series(pixels[::-1], POSITIONS[::-1])
    shutil.copy(series / "IM7", series / "copy")
    write_file("series/new_uid", pixels[4], 8, InstanceNumber=1)
    write_file("series/scout", pixels[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_file("series/undeclared", pixels[0], ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    write_file("series/dose", pixels[0], None, SOPClassUID=uid.SecondaryCaptureImageStorage)
    write_file("series/report", pixels[0], SOPClassUID=uid.BasicTextSRStorage, PixelData=None)
    (series / "notes.txt").write_text("no image")
    image = open_image(series)
    assert_array_equal(image.read()[..., 0], pixels.T, strict=True)
    assert_allclose(image.affine, AFFINE)


@pytest.mark.parametrize(
    ("z", "attributes", "message"),
    [
        (10, {"SeriesInstanceUID": "2.25.9"}, "contains 2 DICOM series"),
        (10, {"PixelSpacing": [1, 1]}, "1 of 6 frames differ in size or orientation"),
        (10, {"ImagePositionPatient": [15, 20, 10]}, "deviate from a line"),
        (10, {"PixelData": None}, "extra has no pixel data"),
        (10, {"Units": "CNTS"}, "different values of Units"),
        (None, {}, "extra has no ImagePositionPatient"),
        (4, {}, "2 frames at the position of IM14, but 1"),
        (0, {"InstanceNumber": 1}, "order is undefined"),
        (12, {"InstanceNumber": 7}, "from 2 to 4 mm. Slices are missing between IM5 and extra"),
    ],
)
def test_ambiguous_series_raises(z, attributes, message, pixels, write_series, write_file):
    series = write_series(pixels, POSITIONS)
    write_file("series/extra", pixels[1], z, **attributes)
    with pytest.raises(ValueError, match=message):
        open_image(series)


def test_missing_slice_in_renumbered_series_raises(pixels, write_series):
    with pytest.raises(ValueError, match="Slices are missing"):
        open_image(write_series(pixels, [0, 2, 6, 8, 10]))


def test_unequal_slices_are_interpolated_at_their_positions(write_series):
    positions = np.array([0, 4, 8, 15, 22])
    ramp = np.uint16(positions[:, None, None] * np.full((4, 6), 3))
    image = open_image(write_series(ramp, positions.tolist()))
    assert_allclose(image.affine[2], [0, 0, 22 / 6, 0])
    assert_allclose(image.read()[0, 0, :, 0], np.arange(7) * 11, rtol=1e-6)


def test_tilted_gantry_gives_sheared_affine(pixels, write_series):
    image = open_image(
        write_series(pixels, POSITIONS, ImageOrientationPatient=[1, 0, 0, 0, 0.8, 0.6])
    )
    assert_array_equal(image.read()[..., 0], pixels.T)
    assert_allclose(image.affine @ [5, 2, 4, 1], [-12.5, -22.4, 9.8, 1])


@pytest.mark.parametrize("keyword", ["EchoTime", "TemporalPositionIdentifier", "DiffusionBValue"])
def test_classic_volumes_are_sorted_channels(keyword, pixels, write_file):
    for index, value in np.ndindex(2, 3):
        value = [100, 5, 20][(value + index) % 3]
        path = write_file(
            f"series/{index}_{value}", pixels[index] + value, index, **{keyword: value}
        )
    assert_array_equal(open_image(path.parent).read(), pixels[:2].T[..., None] + [5, 20, 100])


def test_enhanced_echoes_are_channels_with_rescale_per_frame(pixels, write_enhanced):
    groups = [
        {
            "MREchoSequence": [{"EffectiveEchoTime": time}],
            "PixelValueTransformationSequence": [{"RescaleSlope": slope, "RescaleIntercept": -1}],
        }
        for time, slope in ((30, 1), (9, 2), (9, 3), (30, 0.5))
    ]
    image = open_image(write_enhanced(pixels[:4], [2, 0, 2, 0], groups))
    expected = np.array([[2 * pixels[1], 3 * pixels[2]], [0.5 * pixels[3], pixels[0]]]) - 1
    assert_array_equal(image.read(), expected.T)
    assert_allclose(image.affine, AFFINE)


def test_mosaic_is_split_into_slices(tmp_path):
    packed = Path(nib.__file__).with_name("nicom") / "tests/data/siemens_dwi_0.dcm.gz"
    (path := tmp_path / "mosaic").write_bytes(gzip.decompress(packed.read_bytes()))
    dataset = dcmread(path)
    dataset.PixelData = (
        np.arange(49, dtype="<u2").reshape(7, 7).repeat(128, 0).repeat(128, 1).tobytes()
    )
    dataset.save_as(path)
    image = open_image(path)
    assert_array_equal(image.read()[..., 0], np.broadcast_to(np.arange(48), (128, 128, 48)))
    assert_allclose(image.affine[:3, 3], [115, 135.03, -78.71], atol=0.01)


def test_dose_frames_follow_offset_vector(pixels, write_file):
    offsets = [8, 6, 4, 2, 0]
    path = write_file("dose", pixels, 8, GridFrameOffsetVector=offsets, DoseGridScaling=0.25)
    assert_array_equal(open_image(path).read()[..., 0], pixels[::-1].T / 4)
    assert_allclose(open_image(path).affine, AFFINE)


def test_nuclear_medicine_frames_follow_signed_spacing(pixels, write_file):
    plane = {"ImagePositionPatient": [10, 20, 8], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    attributes = {"SliceVector": [1, 2, 3, 4, 5], "SpacingBetweenSlices": -2, "Modality": "NM"}
    path = write_file("spect", pixels, None, DetectorInformationSequence=[plane], **attributes)
    assert_array_equal(open_image(path).read()[..., 0], pixels[::-1].T)
    assert_allclose(open_image(path).affine, AFFINE)


def test_ultrasound_cine_has_region_spacing_and_frames_as_channels(pixels, write_file):
    units = {"PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    region = {"PhysicalDeltaX": 0.02, "PhysicalDeltaY": 0.03, **units}
    attributes = {"PixelSpacing": None, "SequenceOfUltrasoundRegions": [region]}
    image = open_image(write_file("cine", pixels, None, FrameTime=30, **attributes))
    assert_array_equal(image.read()[:, :, 0], pixels.T)
    assert_allclose(image.grid.spacing[:2], [0.2, 0.3])
    with pytest.raises(ValueError, match="may be slices or time points"):
        open_image(write_file("unknown", pixels, None))


@pytest.mark.parametrize("encoding", ["no preamble", "rle", "deflate", "jpeg-ls", "12-bit jpeg"])
def test_encodings_give_stored_values(encoding, pixels, write_file):
    plane = pixels[0].repeat(2, 0) + 3000
    dataset = dcmread(path := write_file("image", plane, BitsStored=12, HighBit=11))
    if encoding == "no preamble":
        dataset.preamble = None
        del dataset.file_meta
    elif encoding == "deflate":
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    elif encoding == "12-bit jpeg":
        dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
        dataset.PixelData = encaps.encapsulate([imagecodecs.jpeg8_encode(plane, 100)])
    else:
        dataset.compress(uid.RLELossless if encoding == "rle" else uid.JPEGLSLossless)
    dataset.save_as(path, implicit_vr=False, little_endian=True)
    assert_allclose(open_image(path).read()[..., 0, 0], plane.T, atol=int("12" in encoding))


def test_lossless_jpeg_extends_the_sign(pixels, write_file):
    plane = pixels[0].astype(np.int16) - 1000
    path = write_file("image", pixels[0], BitsStored=12, HighBit=11, PixelRepresentation=1)
    dataset, bits = dcmread(path), plane.view(np.uint16) & 0xFFF
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    encoded = imagecodecs.jpeg8_encode(bits, lossless=True, bitspersample=12)
    dataset.PixelData = encaps.encapsulate([encoded])
    dataset.save_as(path)
    assert_allclose(open_image(path).read()[..., 0, 0], plane.T)


def test_header_is_checked_before_pixels_are_read(pixels, write_file):
    with pytest.raises(ValueError, match="The limits are"):
        open_image(write_file("large", pixels[0], Rows=60000, Columns=60000))
    image = open_image(write_file("truncated", pixels[0], PixelData=bytes(8)))
    with pytest.raises(ValueError, match="cannot decode truncated"):
        image.read()


def test_release_headers_keeps_voxels_and_geometry(pixels, write_series):
    image = open_image(write_series(pixels, 2 * np.arange(len(pixels))))
    released = image.release_headers()
    assert not hasattr(released.data, "transforms")
    assert_allclose(released.read(), image.read())
    assert_allclose(released.source.affine, image.affine)
