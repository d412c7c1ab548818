"""Reading and writing DICOM SEG."""

import io

import highdicom as hd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import dcmread, uid

from voxgrove._imaging.image import Image
from voxgrove._imaging.io.dicom.reader import load_dicom
from voxgrove._imaging.io.dicom.segmentation_writer import encode_segmentation
from voxgrove.metrics import evaluate_segmentation
from voxgrove.sarf import SARFSegmenter


@pytest.fixture
def frames():
    """Three frames of 15 pixels, so that 1-bit frames do not start at byte boundaries."""
    frames = np.zeros((3, 3, 5), bool)
    frames[0, 0], frames[1, 1:, 2], frames[2, 2, 3:] = True, True, True
    return frames


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_segments_keep_numbers_and_positions(segmentation_type, frames, write_segmentation):
    stored = {
        "BINARY": frames,
        "FRACTIONAL": np.where(frames, 51, 50).astype(np.uint8),
        "LABELMAP": frames * np.uint8([1, 2, 1])[:, None, None],
    }[segmentation_type]
    attributes = {"MaximumFractionalValue": 100, "measures": {"SpacingBetweenSlices": 2}}
    path = write_segmentation(stored, [7, 7, 3], [1, 2, 1], segmentation_type, **attributes)
    image = load_dicom(path, as_labels=True)
    expected = np.array([frames[2], 0 * frames[0], frames[0] + 2 * frames[1]])
    assert_array_equal(image.dataobj, expected.T)
    assert_allclose(image.affine[2], [0, 0, 2, 3])
    assert image.extra["segment_names"] == {1: "liver", 2: "tumor"}


def test_overlapping_segments_raise(frames, write_segmentation):
    path = write_segmentation(frames[[0, 0]], [0, 0], [1, 2])
    with pytest.raises(ValueError, match=r"segments 1 \('liver'\) and 2 \('tumor'\) overlap"):
        Image.open(path, "the mask", as_labels=True).read()


def test_directory_yields_series_or_segmentation(pixels, frames, write_series, write_segmentation):
    series = write_series(pixels, [0, 2, 4, 6, 8])
    write_segmentation(frames[:1], [4], [2], name="series/seg", measures={"SliceThickness": 2})
    assert load_dicom(series, as_labels=False).shape == (6, 4, 5)
    assert_array_equal(load_dicom(series, as_labels=True).dataobj, 2 * frames[:1].T)


@pytest.mark.parametrize(
    ("positions", "orientation", "classes"),
    [
        ([0, 2, 4, 6, 8], [1, 0, 0, 0, 0.8, 0.6], [0, 1, 2]),
        ([0, 2, 4, 8, 12], [1, 0, 0, 0, 1, 0], [0, 4, 300]),
    ],
)
def test_written_segmentation_refers_to_each_slice(
    positions, orientation, classes, pixels, write_series, tmp_path
):
    series = write_series(
        np.uint16(classes)[pixels % 7 % 3], positions, ImageOrientationPatient=orientation
    )
    source = load_dicom(series, as_labels=True)
    labels, names = np.asarray(source.dataobj), {classes[1]: "Läsion"}
    (path := tmp_path / "seg").write_bytes(encode_segmentation(labels, source, classes, names, ""))
    actual = load_dicom(path, as_labels=True)
    assert_array_equal(actual.dataobj, labels)
    assert_allclose(actual.affine, source.affine, atol=1e-9)
    assert actual.extra["segment_names"] == names | {classes[2]: f"Segment {classes[2]}"}
    by_source = hd.seg.segread(path).get_pixels_by_source_instance(
        [f"2.25.{number}" for number in range(1, 6)], combine_segments=True
    )
    assert_array_equal(by_source, np.take(classes, pixels % 7 % 3))


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2], [0, 1, 4]])
def test_written_segmentation_refers_to_frames_of_first_volume(classes, pixels, write_enhanced):
    groups = [{"MREchoSequence": [{"EffectiveEchoTime": time}]} for time in (9, 5, 9, 5)]
    path = write_enhanced(pixels[:4], [2, 2, 0, 0], groups, SOPClassUID=uid.EnhancedMRImageStorage)
    content = encode_segmentation(np.ones((6, 4, 2), int), load_dicom(path, False), classes, {}, "")
    references = {
        group.PlanePositionSequence[0].ImagePositionPatient[2]: item.ReferencedFrameNumber
        for group in dcmread(io.BytesIO(content)).PerFrameFunctionalGroupsSequence
        for item in group.DerivationImageSequence[0].SourceImageSequence
    }
    assert references == {0: 4, 2: 2}


def test_predict_to_folder_writes_and_resumes_dicom_seg(write_series, tmp_path):
    mask = np.zeros((14, 12, 6), np.uint8)
    mask[3:9, 4:10, 2:4] = 1
    noise = np.random.default_rng(0).integers(90, 110, mask.shape)
    series = write_series(np.uint16(noise + 400.0 * mask).T, [0, 2, 4, 6, 11, 16])
    model = SARFSegmenter(2, stages=[(2, 1)], n_jobs=1, random_state=0)
    model.fit([series], [mask[..., [0, 1, 2, 3, 3, 4, 4, 5, 5]]])
    (expected,), output_directory = model.predict([series]), tmp_path / "out"
    assert np.any(expected.dataobj)
    assert b"Jane" not in expected.to_bytes()

    def write_outputs(cases, directory=output_directory):
        return model.predict_to_folder(cases, directory, scales=True, file_format="dicom-seg")[0]

    path = write_outputs([series])
    assert path == output_directory / "series.dcm"
    assert (output_directory / "scales/series.nii.gz").exists()
    assert dcmread(path).ReferencedSeriesSequence[0].SeriesInstanceUID == "2.25.2000"
    inode = path.stat().st_ino
    assert write_outputs([series]).stat().st_ino == inode
    path.write_bytes(path.read_bytes()[:-20])
    assert_array_equal(load_dicom(write_outputs([series]), True).dataobj, expected.dataobj)

    path.write_bytes((series / "IM0").read_bytes())
    with pytest.raises(FileExistsError, match="not this model's output"):
        write_outputs([series])
    with pytest.raises(ValueError, match="is an input series"):
        write_outputs([series], series)
    with pytest.raises(ValueError, match="is not a DICOM image"):
        write_outputs([series, expected], tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_segments_of_radiograph_are_one_slice(pixels, write_file, tmp_path):
    sop_class = uid.DigitalXRayImageStorageForPresentation
    source = load_dicom(write_file("scan", pixels[0], None, SOPClassUID=sop_class), False)
    labels = (pixels[0].T % 3)[..., None]
    (path := tmp_path / "seg").write_bytes(encode_segmentation(labels, source, [0, 1, 2], {}, ""))
    assert_array_equal(load_dicom(path, as_labels=True).dataobj, labels)

    dataset = dcmread(path)
    derivation = dataset.PerFrameFunctionalGroupsSequence[1].DerivationImageSequence[0]
    derivation.SourceImageSequence[0].ReferencedSOPInstanceUID = "2.25.99"
    dataset.save_as(path)
    with pytest.raises(ValueError, match="several images, but has no positions"):
        load_dicom(path, as_labels=True)


def test_segmentation_without_spacing_has_that_of_prediction(pixels, write_file, tmp_path):
    sop_class = uid.DigitalXRayImageStorageForPresentation
    source = load_dicom(write_file("scan", pixels[0], None, SOPClassUID=sop_class), False)
    content = encode_segmentation(np.ones((6, 4), int), source, [0, 1], {}, "")
    (prediction := tmp_path / "prediction").write_bytes(content)
    dataset = dcmread(prediction)
    del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    dataset.save_as(truth := tmp_path / "truth")
    report = evaluate_segmentation([truth], [prediction], [1])
    assert_allclose(report["true_volume"], 24 * 1.5 * 0.5 / 1000)
