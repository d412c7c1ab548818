"""The layers, names and geometry of 3D Slicer's segmentation files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove import Volume, get_segment_values, select_segments
from voxgrove._imaging.label_map import open_labels, read_values
from voxgrove.datasets import audit
from voxgrove.metrics import dice_score


def read_labels(label_map):
    return read_values(open_labels(label_map, "the mask"))


@pytest.mark.parametrize(
    ("name", "segments", "expected"),
    [
        ("a.seg.nrrd", [("a", 1, 0), ("b", 1, 1), ("empty", 2, 1)], {"a": 1, "empty": 2, "b": 3}),
        ("a.seg.nhdr", [("a", 1, 0), ("b", 1, 1)], {"a": 1, "b": 2}),
        ("a.seg.nrrd", [("a",), ("b",)], {"a": 1, "b": 2}),
        ("a.seg.nrrd", [], {"Segment_1": 1, "Segment_2": 2}),
    ],
)
def test_open_labels_merges_layers(name, segments, expected, labels, affine, write_segmentation):
    path = write_segmentation(name, np.stack((labels == 1, labels == 4), 3), segments, affine)
    assert get_segment_values([path]) == expected
    assert_array_equal(read_labels(path), np.where(labels == 4, max(expected.values()), labels))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_get_segment_values_decodes_names(encoding, labels, write_segmentation):
    segments = [("Läsion", 1, 0), ("Ödem", 4, 0)]
    path = write_segmentation("a.seg.nrrd", labels, segments, encoding=encoding)
    assert get_segment_values([path]) == {"Läsion": 1, "Ödem": 4}


def test_open_labels_overlap_raises_until_selected(labels, write_segmentation):
    layers = np.stack((labels > 0, labels == 4), 3)
    path = write_segmentation("a.seg.nrrd", layers, [("liver", 1, 0), ("tumor", 1, 1)])
    with pytest.raises(ValueError, match=r"'liver' and 'tumor' overlap in 12 .*select_segments"):
        read_labels(path)
    assert_array_equal(read_labels(*select_segments([path], {"liver": 1})), labels > 0)
    both = select_segments([path], {"liver": 1, "tumor": 4}, allow_overlap=True)
    assert_array_equal(read_labels(*both), labels)


@pytest.mark.parametrize(
    ("segments", "fields", "message"),
    [
        ([("a", 1, 0)], [], "value 4, which its header assigns to no segment"),
        ([("a", 1, 0), ("b", 4, 1)], [], "has 1 layer"),
        ([("a",), ("b",)], [], "no distinct LabelValue"),
        ([("a",)], ["Segmentation_MasterRepresentation:=Fractional labelmap"], "fractional"),
    ],
)
def test_open_labels_invalid_header_raises(segments, fields, message, labels, write_segmentation):
    with pytest.raises(ValueError, match=message):
        read_labels(write_segmentation("a.seg.nrrd", labels, segments, fields=fields))


def test_open_labels_pads_to_reference_geometry(labels, write_segmentation):
    affine = np.diag([-1.0, 2, 3, 1])
    geometry = ";".join(map(str, [*affine.ravel(), 0, 16, 0, 13, 0, 10]))
    fields = [
        f"Segmentation_ConversionParameters:=Reference image geometry|{geometry};|Text&",
        "Segmentation_ReferenceImageExtentOffset:=4 5 3",
    ]
    origin = affine + np.pad([[-4], [10], [9]], [(0, 1), (3, 0)])
    segments = [("a", 1, 0), ("b", 4, 0)]
    path = write_segmentation("a.seg.nrrd", labels[4:10, 5:9, 3:6], segments, origin, fields)
    assert_array_equal(read_labels(path), labels)
    assert_array_equal(open_labels(path, "the mask").affine, affine)
    other_scan = Volume(np.zeros((20, 20, 20)), affine=affine)
    assert "default origin" in audit([other_scan], [path])["problems"].item()


def test_single_voxel_file_is_empty_on_any_grid(voxels, labels, affine, write_segmentation):
    path = write_segmentation("a.seg.nrrd", np.zeros((1, 1, 1)), [("a", 1, 0), ("b", 1, 1)])
    assert audit([Volume(voxels, affine=affine)], [path])["problems"].item() == ""
    assert dice_score(path, Volume(labels, affine=affine)) == 0
