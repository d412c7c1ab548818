import shutil

import nibabel as nib
import numpy as np
import pytest

from voxgrove import Volume
from voxgrove.datasets import audit, load_brats


def test_audit_valid_dataset_is_summarized(brats_directory):
    data = load_brats(brats_directory)
    table = audit(data.images, data.labels)
    assert table.index.tolist() == data.names
    assert table.problems.tolist() == [""] * 6
    row = table.iloc[2]
    assert (row["shape"], row.spacing, row.orientation) == ((30, 36, 26), (4, 4, 5), "LPS")
    assert row["flair max"] == nib.load(data.images[2][3]).get_fdata().max()
    enhancing = nib.load(data.labels[2]).get_fdata() == 4
    assert row["volume 4"] == pytest.approx(enhancing.sum() * 0.08)


def test_audit_reports_all_problems(brats_directory, tmp_path):
    data = load_brats(shutil.copytree(brats_directory, tmp_path / "copy"))
    images, labels = [list(case) for case in data.images], data.labels
    images[0][1].write_bytes(images[0][1].read_bytes()[:2000])
    seg = nib.load(labels[0])
    labels[0] = Volume(np.asarray(seg.dataobj), affine=seg.affine + 10 * np.eye(4, k=3))
    images[1].pop()
    images[2][0] = nib.load(images[3][0]).as_reoriented([[1, 1], [0, -1], [2, 1]])
    labels[4] = images[4][0]
    images[5][2].unlink()
    problems = audit(images, labels, names=data.names).problems.tolist()
    expected = [
        ["glioma_000_t1ce.nii.gz", "truncated", "offset by up to 10 mm"],
        ["3 channel(s), but most cases have 4"],
        ["channel 0 of glioma_003 duplicates channel 0 of glioma_002"],
        ["duplicates"],
        ["swapped order"],
        ["Cannot find", "glioma_005_t2.nii.gz"],
    ]
    for actual, fragments in zip(problems, expected, strict=True):
        assert all(fragment in actual for fragment in fragments), actual


def test_audit_reports_constant_channel_and_wrong_units():
    rng = np.random.default_rng(0)
    images = [Volume(rng.random((5, 6, 7, 2)), spacing) for spacing in (1, 1, 1, 0.001)]
    images[0].array[..., 1] = np.nan
    problems = audit(images).problems.tolist()
    assert "channel 1 of case_000 is constant" in problems[0]
    assert problems[1:3] == ["", ""]
    assert "Check its spacing" in problems[3]


def test_audit_reports_label_encodings():
    images, mask = np.random.default_rng(0).random((2, 8, 8)), np.eye(8, dtype=np.uint8)
    problems = audit(images, [mask, 255 * mask]).problems.tolist()
    assert problems[0] == ""
    assert "[0, 255], but case_000 has [0, 1]" in problems[1]
    assert audit(images, [mask + 1] * 2).filter(like="volume").columns.tolist() == ["volume 2"]
    scribbles = [np.where(mask, mask.cumsum(0).cumsum(1) % 2, 9)] * 2
    assert "pass ignore_label=9" in audit(images, scribbles).problems.iloc[0]
    assert audit(images, scribbles, ignore_label=9).problems.tolist() == ["", ""]
