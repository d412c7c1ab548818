"""Every entry point rejects invalid input with an error that identifies the input."""

import gzip
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxgrove import Volume, save
from voxgrove._imaging import Preprocessor
from voxgrove._imaging.preprocessing.normalization import HOUNSFIELD
from voxgrove.datasets import audit
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.lesions import LesionCropper, split_lesions
from voxgrove.metrics import evaluate_segmentation
from voxgrove.sarf import SARFSegmenter

LABEL_ENTRY_POINTS = "fit", "hierarchy", "crops", "features", "scores", "overlay"
IMAGE_ENTRY_POINTS = "fit", "predict", "hierarchy", "crops", "features", "overlay"


def flip_voxel_bit(content):
    """Flip one bit of a voxel but keep the gzip checksum, to simulate disk corruption."""
    changed = bytearray(gzip.decompress(content))
    changed[-1000] ^= 1
    return gzip.compress(changed)[:-8] + content[-8:]


@pytest.mark.parametrize(
    "corrupt",
    [lambda c: c[: len(c) // 2], lambda c: b"", lambda c: b"<html>" * 200, flip_voxel_bit],
)
def test_entry_points_corrupt_file_error_names_path(corrupt, phantom, entry_points, tmp_path):
    for image, names in (phantom.image, IMAGE_ENTRY_POINTS), (phantom.labels, LABEL_ENTRY_POINTS):
        (path := tmp_path / "bad.nii.gz").write_bytes(corrupt(gzip.compress(image.to_bytes())))
        pair = (path, phantom.labels) if image is phantom.image else (phantom.image, path)
        for name in names:
            with pytest.raises(ValueError, match=r"Cannot read .*bad\.nii\.gz"):
                entry_points[name](*pair)
        assert "bad.nii.gz" in audit(*([part] for part in pair)).problems.item()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda m, affine: (m, affine + 10 * np.eye(4, k=3)), "offset by up to 10 mm"),
        (lambda m, affine: (m, np.eye(4)), "offset by"),
        (lambda m, affine: (m[::2], affine @ np.diag([2, 1, 1, 1])), "has shape"),
        (lambda m, affine: (m / 2, affine), "contains the value 0.5"),
        (
            lambda m, affine: (np.random.default_rng(0).integers(999, size=m.shape), affine),
            "swapped",
        ),
    ],
)
def test_entry_points_invalid_labels_raise(transform, message, phantom, entry_points):
    array, affine = transform(np.asarray(phantom.labels.dataobj), phantom.labels.affine)
    for name in LABEL_ENTRY_POINTS:
        with pytest.raises(ValueError, match=message):
            entry_points[name](phantom.image, Volume(array, affine=affine))
    assert message in audit([phantom.image], [Volume(array, affine=affine)]).problems.item()


def test_entry_points_accept_labels_within_tolerance(phantom, entry_points):
    values = np.asarray(phantom.labels.dataobj)
    resliced = np.where(values, values * 0.9882 + 0.02, np.nan)
    labels = Volume(resliced, affine=phantom.labels.affine + 1e-5 * np.eye(4, k=3))
    for name in LABEL_ENTRY_POINTS:
        actual, expected = (entry_points[name](phantom.image, m) for m in (labels, phantom.labels))
        assert_allclose(actual, expected, 1e-5, 1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["predict", "crops", "overlay"])
def test_qform_sform_mismatch_warns_once(name, phantom, entry_points):
    channels = nib.four_to_three(phantom.image)
    for channel in channels:
        channel.set_qform(np.eye(4), "scanner", update_affine=False)
    with pytest.warns(UserWarning, match="qform and sform") as caught:
        assert_allclose(*(entry_points[name](c, phantom.labels) for c in (channels, phantom.image)))
    assert len(caught) == 1


def test_predict_header_without_orientation_warns(phantom):
    with pytest.warns(UserWarning, match="has no orientation.*LAS"):
        phantom.model.predict([nib.AnalyzeImage(phantom.image.dataobj, np.diag([-4.5, 4, 5, 1]))])


@pytest.fixture
def abdomen():
    """CT without air: fat around an organ with a lesion."""
    radius = np.linalg.norm(np.indices((24, 20, 16)).T - [12, 10, 8], axis=3).T
    tissue = np.select([radius < 3, radius < 9], [30, 70], -100)
    return np.random.default_rng(0).normal(tissue, 12), radius < 3


def test_fit_detects_ct_without_air_by_fat_peak(abdomen):
    assert Preprocessor.fit([abdomen[0]], None).scalings == (HOUNSFIELD,)
    for std in 30, 100, 300:
        signed = np.random.default_rng(0).normal(0, std, (24, 20, 16))
        assert Preprocessor.fit([signed], None).scalings == (None,)


@pytest.mark.parametrize("convert", [lambda hu: hu + 1024, lambda hu: (hu + 200) / 400])
def test_ct_model_input_in_other_units_raises(abdomen, convert):
    scan, mask = abdomen
    with pytest.raises(ValueError, match="expects CT in Hounsfield units"):
        SARFSegmenter(2).fit([scan], [mask]).predict([convert(scan)])
    with pytest.raises(ValueError, match="expects CT in Hounsfield units"):
        LesionCropper().fit([(scan, mask)]).transform([(convert(scan), mask)])


def test_evaluate_segmentation_files_in_different_order_raise(phantom, tmp_path):
    paths = [tmp_path / f"{name}.nii" for name in ("p1_seg", "p2_seg", "p2", "p1")]
    for path in paths:
        phantom.labels.to_filename(path)
    with pytest.raises(ValueError, match="y_true has p1 where y_pred has p2"):
        evaluate_segmentation(paths[:2], paths[2:])


def test_audit_reports_different_label_encoding(phantom):
    values = np.asarray(phantom.labels.dataobj)
    images = [phantom.image.dataobj + i for i in range(4)]
    problems = audit(images, [values] * 3 + [values.clip(0, 3)]).problems.tolist()
    assert problems == [""] * 3 + [
        "case_003 has the labels [1, 2, 3], but most cases have [1, 2, 4]."
    ]


MEMORY_LIMIT_SCRIPT = """
import resource, sys, time
from pathlib import Path
from voxgrove import datasets, lesions, load, metrics, plotting, sarf
model = load(sys.argv[1])
calls = [
    lambda path: model.predict([path]),
    lambda path: model.predict_to_folder([path], path.with_name("out")),
    lambda path: sarf.SARFSegmenter().fit([path], [path]),
    lambda path: sarf.SupervoxelHierarchy().fit(path),
    lambda path: lesions.LesionCropper().fit([(path, path)]),
    lambda path: metrics.dice_score(path, path),
    lambda path: plotting.plot_overlay(path),
]
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
for path in map(Path, sys.argv[2:]):
    for call in calls[: 2 if path.stem == "coarse" else None]:
        start = time.process_time()
        try:
            call(path)
        except ValueError as error:
            print(path.name, time.process_time() - start < 1, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
def test_entry_points_oversized_input_raises_quickly_under_memory_limit(abdomen, tmp_path):
    save(SARFSegmenter(2).fit([Volume(abdomen[0])], [abdomen[1]]), tmp_path / "model")
    header_shapes = {
        "huge.nii": (30_000,) * 3,
        "channels.nii": (9, 9, 9, 30_000),
        "truncated.nii.gz": (1000,) * 3,
    }
    for name, shape in header_shapes.items():
        header = nib.Nifti1Image(np.zeros((1, 1, 1), np.float32), np.eye(4)).header
        header.set_data_shape(shape)
        (tmp_path / name).write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (tmp_path / "huge.mha").write_text(
        "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    )
    nib.Nifti1Image(abdomen[0], np.diag([1e3, 1e3, 1e3, 1])).to_filename(tmp_path / "coarse.nii")
    files = ["model", *header_shapes, "huge.mha", "coarse.nii"]
    output = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, *files], cwd=tmp_path, text=True
    )
    lines = output.splitlines()
    assert len(lines) == 4 * 7 + 2
    for name, is_fast, message in (line.split(" ", 2) for line in lines):
        assert is_fast == "True"
        assert (
            "smaller than its header" if name == "truncated.nii.gz" else "The limits are"
        ) in message


@pytest.mark.parametrize("order", [[1, 0, 2], [3, 0, 4]])
def test_check_case_order_different_order_raises(order):
    images, labels = [f"scans/p{i}.nii" for i in range(3)], [f"p{i}_seg.nii" for i in order]
    for call in SARFSegmenter().fit, audit, split_lesions, evaluate_segmentation:
        with pytest.raises(
            ValueError, match=r"has p. where .* has p.\. Sort both in the same order"
        ):
            call(images, labels)


def test_deep_forest_lesion_table_error_suggests_cropper(phantom):
    lesions = split_lesions([phantom.image] * 2, [phantom.labels] * 2, labels=[1, 2, 4])
    with pytest.raises(ValueError, match="LesionCropper"):
        DeepRandomForestClassifier(1).fit(lesions, [0, 1])
