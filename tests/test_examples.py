"""Run both study scripts on phantoms, with few trees."""

import runpy
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.ensemble import RandomForestClassifier

from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._data import dataset

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_study(monkeypatch, tmp_path):
    def override_params(cls, **params):
        def fit(model, *arguments, fit=cls.fit, **options):
            return fit(model.set_params(**params), *arguments, **options)

        fit.__wrapped__ = cls.fit
        monkeypatch.setattr(cls, "fit", fit)

    override_params(SARFSegmenter, n_estimators=4)
    monkeypatch.setattr(dataset, "_MAX_AUGMENTED_VOXELS", 0)
    override_params(RandomForestClassifier, n_estimators=5)
    override_params(DeepRandomForestClassifier, n_estimators=1, n_steps=12, batch_size=8)

    def run_script(name, data_directory):
        monkeypatch.setattr(sys, "argv", [name, str(data_directory), str(tmp_path / "out")])
        runpy.run_path(EXAMPLES / name)
        figure_names = {path.stem for path in tmp_path.glob("out/*.png")}
        return pd.read_csv(tmp_path / "out/table.csv", index_col=0), figure_names

    yield run_script
    pyplot.close("all")


def test_brats_study_reports_the_dice_of_its_segmentations(run_study, brats_directory, tmp_path):
    table, figure_names = run_study("brats_study.py", brats_directory)
    assert table.index.tolist() == ["whole", "core", "enhancing"]
    assert table.dice["whole"] > 0.6
    assert figure_names == {"overlay", "hierarchy", "scales", "uncertainty"}

    expected_dice = {}
    for path in brats_directory.glob("*/*_seg.nii.gz"):
        name = path.parent.name
        y_true = nib.load(path).get_fdata() > 0
        y_pred = nib.load(tmp_path / f"out/{name}.nii.gz").get_fdata() > 0
        expected_dice[name] = 2 * np.sum(y_true & y_pred) / (y_true.sum() + y_pred.sum())
    report = pd.read_csv(tmp_path / "out/cases.csv", index_col="case")
    assert report.dice[report.region == "whole"].to_dict() == pytest.approx(expected_dice)
    assert table.dice["whole"] == pytest.approx(np.mean(list(expected_dice.values())))


def test_lidc_study_scores_seven_models_on_separable_nodules(run_study, tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(20)
    nodules = pd.DataFrame({"patient_id": [f"P{i // 2}" for i in rows], "nodule_id": rows % 2})
    nodules.assign(Diagnosis_value=rows % 2).to_excel(tmp_path / "nodules.xlsx")
    distances = np.linalg.norm(np.indices((20, 20, 20)) - 9.5, axis=0)
    for row in nodules.itertuples():
        mask = 1.0 * (distances < rng.uniform(2, 3) + 5 * row.nodule_id)
        for subdirectory, array in (
            ("image", rng.normal(900 * mask - 850, 30)),
            ("nodule_mask", mask),
        ):
            (tmp_path / subdirectory).mkdir(exist_ok=True)
            path = tmp_path / subdirectory / f"{row.patient_id}_R_{row.nodule_id}.nii.gz"
            nib.Nifti1Image(array, np.diag([2, 2, 2, 1])).to_filename(path)
    table, figure_names = run_study("lidc_study.py", tmp_path)
    assert len(table) == 7
    assert table.auc[["RECIST", "radiomics", "deep forest"]].min() > 0.7
    assert figure_names == {"comparison", "roc", "calibration"}
