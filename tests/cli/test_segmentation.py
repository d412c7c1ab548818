import re

import pandas as pd
import pytest

import voxgrove
from voxgrove.datasets import load_brats
from voxgrove.deepforest._segmentation import stacking
from voxgrove.metrics import make_dice_scorer


def test_audit_predict_evaluate_match_library_results(
    run_cli, brats_directory, model_path, tmp_path
):
    exit_code, stdout, _ = run_cli("audit", brats_directory, "-o", "audit.csv")
    assert (exit_code, stdout.count("LPS"), len(pd.read_csv("audit.csv"))) == (0, 6, 6)
    assert run_cli("predict", model_path, brats_directory, "-o", "out", "--scales")[0] == 0
    assert len(list(tmp_path.glob("out/**/*.nii.gz"))) == 12
    exit_code, stdout, _ = run_cli("evaluate", "out", brats_directory, "-o", "report.csv")
    report, data = pd.read_csv("report.csv"), load_brats(brats_directory)
    expected = make_dice_scorer("brats")(voxgrove.load(model_path), data.images, data.labels)
    assert report.dice.mean() == pytest.approx(expected)
    assert expected > 0.6
    assert re.search(rf"whole +6 +0 +{report.dice[::3].mean():.3f} \[", stdout)
    regions = "--region", "edema=2", "--region", "brats"
    stdout = run_cli("evaluate", "out", brats_directory, *regions)[1]
    assert {"edema", "whole", "core", "enhancing"} <= set(stdout.split())

    (tmp_path / "out/glioma_002.nii.gz").unlink()
    assert (
        "is missing 1 of 6 cases, such as glioma_002"
        in run_cli("evaluate", "out", brats_directory)[2]
    )
    assert re.search("whole +5", run_cli("evaluate", "out", brats_directory, "--subset")[1])


def test_predict_needs_no_labels_and_reports_missing_channels(
    run_cli, data_directory, model_path, tmp_path
):
    (data_directory / "glioma_001/glioma_001_t2.nii.gz").unlink()
    (data_directory / "glioma_004/glioma_004_seg.nii.gz").unlink()
    exit_code, _, stderr = run_cli("predict", model_path, data_directory, "-o", "out")
    assert exit_code == 1
    assert re.fullmatch(
        "voxgrove: warning: .*glioma_001 is missing t2.\nvoxgrove: error: 1 .*\n", stderr
    )
    assert len(list(tmp_path.glob("out/*"))) == 5


def test_predict_with_renamed_channels_requires_channels_option(
    run_cli, data_directory, model_path, brats_directory, tmp_path
):
    for path in data_directory.glob("*/*_t1ce.nii.gz"):
        path.rename(path.with_name("gad.nii.gz"))
    assert (
        "expected ['t1', 't1ce', 't2', 'flair']"
        in run_cli("predict", model_path, data_directory, "-o", "a")[2]
    )
    assert (
        run_cli("predict", model_path, data_directory, "-o", "a", "--channels", "t1,gad,t2,flair")[
            0
        ]
        == 0
    )
    run_cli("predict", model_path, brats_directory, "-o", "b")
    assert (tmp_path / "a/glioma_003.nii.gz").read_bytes() == (
        tmp_path / "b/glioma_003.nii.gz"
    ).read_bytes()


def test_fit_by_default_saves_deep_model_that_predicts(run_cli, brats_directory, monkeypatch):
    monkeypatch.setattr(stacking, "choose_step_count", lambda *_: 2)
    monkeypatch.setattr(stacking, "_is_improvement", lambda *_: True)
    monkeypatch.setattr("voxgrove.sarf._data.dataset._MAX_AUGMENTED_VOXELS", 0)
    arguments = "fit", brats_directory, "--trees", "3", "-o", "deep.voxgrove"
    assert (
        "requires --method sarf" in run_cli(*arguments, "--method", "deep", "--atlas", "mni152")[2]
    )
    assert run_cli(*arguments)[0] == 0
    assert voxgrove.load("deep.voxgrove").networks_.config.n_channels == 4
    assert run_cli("predict", "deep.voxgrove", brats_directory, "-o", "out")[0] == 0
    assert run_cli("evaluate", "out", brats_directory, "-o", "report.csv")[0] == 0
    assert pd.read_csv("report.csv").dice.mean() > 0.5
