"""Segments that are matched by name, in files, dicts and predictions."""

import pickle
from copy import copy

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest
from matplotlib import pyplot
from numpy.testing import assert_array_equal
from sklearn.base import clone

from voxgrove import Volume, get_segment_values, load, save, select_segments
from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import match_segments
from voxgrove._imaging.io.embedded_segments import embed_segment_values
from voxgrove._imaging.label_map import open_labels, read_values
from voxgrove.datasets import audit
from voxgrove.lesions import split_lesions
from voxgrove.metrics import dice_score, evaluate_segmentation
from voxgrove.plotting import plot_overlay
from voxgrove.sarf import SARFSegmenter

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read_matched(label_maps):
    return [read_values(open_labels(m, "the mask")) for m in match_segments(label_maps)[0]]


@pytest.fixture
def liver(labels):
    return labels == 1


@pytest.fixture
def tumor(labels):
    return labels == 4


@pytest.fixture
def paths(liver, tumor, write_segmentation):
    """A case, a case with swapped values, and a case without a liver."""
    return [
        write_segmentation("a.seg.nrrd", liver + 2 * tumor, [("liver", 1, 0), ("tumor", 2, 0)]),
        write_segmentation("b.seg.nrrd", 2 * liver + tumor, [("Tumor", 1, 0), ("liver", 2, 0)]),
        write_segmentation("c.seg.nrrd", tumor, [("tumor", 1, 0)]),
    ]


def test_match_segments_is_independent_of_case_order(paths, liver, tumor):
    expected = [liver + 2 * tumor, liver + 2 * tumor, 2 * tumor]
    assert_array_equal(read_matched(paths), expected)
    assert_array_equal(read_matched(paths[::-1]), expected[::-1])


def test_match_segments_keeps_values_that_agree(labels, tumor, write_segmentation):
    first = write_segmentation("a.seg.nrrd", labels, [("z", 1, 0), ("a", 4, 0)])
    second = write_segmentation("b.seg.nrrd", 4 * tumor, [("a", 4, 0)])
    assert_array_equal(read_matched([first, second, labels]), [labels, 4 * tumor, labels])


def test_match_segments_warns_about_synonyms(paths, tumor, write_segmentation):
    maps = [paths[2], write_segmentation("d.seg.nrrd", tumor, [("tumour", 1, 0)])]
    with pytest.warns(UserWarning, match="'tumor' and 'tumour'"):
        assert_array_equal(read_matched(maps), [tumor, 2 * tumor])
    assert_array_equal(read_matched(select_segments(maps, {"tumor": 1, "tumour": 1})), [tumor] * 2)


def test_entry_points_match_names(paths, voxels):
    scans = [Volume(voxels + index) for index in range(3)]
    volumes = audit(scans, paths)[["volume 1", "volume 2"]].to_numpy()
    np.testing.assert_allclose(volumes, [[0.032, 0.012], [0.032, 0.012], [0, 0.012]])
    assert [m.mask.sum() for m in split_lesions(scans, paths, labels=2)["mask"]] == [12] * 3
    assert dice_score(paths[0], paths[1], labels=1) == dice_score(paths[2], paths[0], labels=2) == 1
    legend = plot_overlay(scans[0], paths[2], paths[0])[-1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["tumor", "truth"]
    pyplot.close("all")


def test_unnamed_map_beside_conflicting_names_raises(paths, liver, tumor):
    predictions = [liver + 2 * tumor] * 2 + [2 * tumor]
    for y_true in paths, [{"liver": liver, "tumor": tumor}] * 3:
        with pytest.raises(ValueError, match=r"no segment names.*select_segments"):
            evaluate_segmentation(y_true, predictions)
    values = {"liver": 1, "tumor": 2}
    assert set(evaluate_segmentation(select_segments(paths, values), predictions)["dice"]) == {1}
    assert set(evaluate_segmentation(paths, predictions, values)["dice"]) == {1}


def test_predictions_of_folds_with_other_values_are_matched(paths, liver, tumor):
    predictions = [
        embed_segment_values(liver + 2 * tumor, {"liver": 1, "tumor": 2}),
        embed_segment_values(1 * tumor, {"tumor": 1}),
    ]
    assert type(predictions[0].sum()) is np.int64
    report = evaluate_segmentation(paths[:2], pickle.loads(pickle.dumps(predictions)))
    assert report["dice"].tolist() == [1, 1, 0, 1]
    with pytest.warns(UserWarning, match=r"\['liver'\] are not among those of the model"):
        assert dice_score(paths[0], predictions[1], labels=1) == 1


def test_dicts_are_combined_by_name(liver, tumor):
    maps = [{"tumor": 255 * tumor, "liver": liver | tumor}, {"tumor": tumor}]
    expected = [liver + 2 * tumor, 2 * tumor]
    assert_array_equal(read_matched(maps), expected)
    assert_array_equal(read_matched(pd.DataFrame(maps).to_dict("records")), expected)
    assert_array_equal(
        read_matched(select_segments(maps, {"liver": 3})), [3 * (liver | tumor), 0 * tumor]
    )


def test_dict_of_different_crops_is_placed(liver, tumor, affine):
    images = [nib.Nifti1Image(mask.astype(np.uint8), affine) for mask in (liver, tumor)]
    flipped = images[0].slicer[4:8, 5:9, 3:5].as_reoriented([[1, -1], [2, 1], [0, -1]])
    masks = {"liver": flipped, "tumor": images[1].slicer[7:, 6:, 1:]}
    report = evaluate_segmentation(
        [masks], [Volume(liver + 2 * tumor, affine=affine)], {1: "liver", 2: "tumor"}
    )
    assert report["dice"].tolist() == [1, 1]


def test_one_item_dict_keeps_its_values(labels):
    assert get_segment_values([{"seg": labels}]) == {}
    assert_array_equal(read_matched([{"seg": labels}, labels]), [labels] * 2)


def test_invalid_dicts_raise(labels, liver):
    with pytest.raises(ValueError, match="'rater1' and 'rater2' overlap in 24 voxels"):
        read_matched([{"rater1": liver, "rater2": np.roll(liver, 1, 0)}])
    with pytest.raises(ValueError, match=r"values \[1, 4\]; expected a binary mask"):
        read_matched([{"liver": liver, "all": labels}])


@pytest.mark.parametrize(
    ("values", "message"),
    [({1: "liver"}, "positive integers"), ({"kidney": 1}, "have the segments")],
)
def test_select_segments_invalid_values_raise(values, message, paths):
    with pytest.raises(ValueError, match=message):
        select_segments(paths, values)


def test_model_keeps_names_for_later_evaluation(phantom, write_segmentation, tmp_path):
    labels, affine = np.asarray(phantom.labels.dataobj), phantom.labels.affine
    core, edema = np.isin(labels, [1, 4]), labels == 2
    y = [{"edema": Volume(edema, affine=affine), "core": Volume(core, affine=affine)}]
    segmenter = SARFSegmenter(2, stages=[(2, 1)], memory=tmp_path / "cache", random_state=0)
    save(segmenter.fit([phantom.image], y), tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.segment_values_ == {"core": 1, "edema": 2}

    segments = [("edema", 1, 0), ("core", 2, 0)]
    swapped = write_segmentation("swapped.seg.nrrd", edema + 2 * core, segments, affine)
    expected = model.score([phantom.image], [core + 2 * edema])
    assert model.score([phantom.image], [swapped]) == expected > 0.5
    (path,) = model.predict_to_folder([phantom.image], tmp_path / "output")
    expected = dice_score(edema, np.asarray(nib.load(path).dataobj) == 2)
    for y_true in (
        write_segmentation("edema.seg.nrrd", edema, segments[:1], affine),
        {"edema": edema},
    ):
        assert evaluate_segmentation([y_true], [path])["dice"].tolist() == [0, expected]

    refitted = clone(segmenter).fit([phantom.image], select_segments(y, {"edema": 5}))
    assert refitted.classes_.tolist() == [0, 5]


def test_prediction_of_volume_keeps_names_in_file(phantom, tmp_path):
    affine, model = phantom.image.affine, copy(phantom.model)
    model.segment_values_ = {"necrosis": 1, "edema": 2, "enhancing": 4}
    cases = [Volume(np.asarray(phantom.image.dataobj), affine=affine)]
    for predictions in model.predict(cases), model.predict_to_folder(cases, tmp_path):
        assert get_segment_values(predictions) == model.segment_values_


def test_select_segments_reads_overlapping_dicom_segments(tmp_path):
    def create_dataset(**attributes):
        dataset = pydicom.Dataset()
        dataset.update(attributes)
        return dataset

    frames = np.zeros((2, 8, 8), np.uint8)
    frames[0, :4], frames[1, 3:] = 1, 1
    groups = {
        "PlanePositionSequence": [create_dataset(ImagePositionPatient=[0, 0, 0])],
        "PlaneOrientationSequence": [create_dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        "PixelMeasuresSequence": [create_dataset(PixelSpacing=[1, 1], SliceThickness=2)],
    }
    identifiers = [[create_dataset(ReferencedSegmentNumber=number)] for number in (1, 2)]
    dataset = create_dataset(
        SOPClassUID=pydicom.uid.SegmentationStorage,
        SOPInstanceUID="2.25.1",
        Modality="SEG",
        SegmentationType="BINARY",
        SegmentSequence=[create_dataset(SegmentNumber=n, SegmentLabel=f"s{n}") for n in (1, 2)],
        PerFrameFunctionalGroupsSequence=[
            create_dataset(**groups, SegmentIdentificationSequence=item) for item in identifiers
        ],
    )
    dataset.set_pixel_data(frames, "MONOCHROME2", 8)
    dataset.save_as(path := tmp_path / "seg.dcm", enforce_file_format=True)
    with pytest.raises(ValueError, match="'s2' and 's1' overlap in 8 voxels"):
        read_matched([path])
    (labels,) = read_matched(select_segments([path], {"s2": 3}))
    assert_array_equal(labels, 3 * frames[1:].T)


def test_prediction_in_volume_keeps_segment_names(liver, tumor, affine, write_segmentation):
    segments = [("tumor", 1, 0), ("liver", 2, 0)]
    path = write_segmentation("a.seg.nrrd", tumor + 2 * liver, segments, affine)
    prediction = Volume(
        embed_segment_values(liver + 2 * tumor, {"liver": 1, "tumor": 2}), affine=affine
    )
    assert dice_score(path, pickle.loads(pickle.dumps(prediction)), labels=1) == 1


def test_prediction_that_lost_its_names_is_not_scored_by_other_values(paths, liver, tumor):
    values = {"liver": 1, "tumor": 2}
    prediction = embed_segment_values(liver + 2 * tumor, values)
    assert dice_score(paths[1], prediction.copy().astype("u1"), labels=1) == 1
    with pytest.raises(ValueError, match="has no segment names, and has other values"):
        dice_score(paths[1], np.array(prediction), labels=1)
    assert dice_score(select_segments(paths[1:2], values)[0], np.array(prediction), labels=1) == 1


def test_header_of_prediction_with_other_voxels_raises(liver, tumor):
    image = nib.Nifti1Image(np.uint8(liver + 2 * tumor), np.eye(4))
    header = embed_segment_values(image, {"liver": 1, "tumor": 2}).header
    with pytest.raises(ValueError, match=r"extensions\.clear"):
        read_matched([nib.Nifti1Image(np.uint8(tumor), np.eye(4), header)])


def test_hash_of_selection_follows_its_file(paths):
    selections = select_segments(paths[:1], {"tumor": 1})
    before = compute_hash(selections)
    paths[0].write_bytes(paths[1].read_bytes())
    assert compute_hash(selections) != before
