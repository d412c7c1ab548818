from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from pydicom import examples

from voxgrove import save
from voxgrove.sarf import SARFSegmenter


def test_audit_lists_every_problem_and_fails(run_cli, data_directory):
    (data_directory / "glioma_001/glioma_001_t2.nii.gz").unlink()
    (data_directory / "glioma_004/glioma_004_seg.nii.gz").write_bytes(b"")
    exit_code, stdout, stderr = run_cli("audit", data_directory)
    assert (exit_code, stderr) == (1, "voxgrove: error: 2 of 6 cases have problems.\n")
    assert "glioma_001 is missing t2" in stdout
    assert "glioma_004_seg.nii.gz" in stdout


def test_commands_accept_a_table(run_cli, data_directory, model_path, tmp_path):
    columns = "t2", "t1", "t1ce", "flair", "seg"
    rows = [
        ";".join([f"={i}", "007", *(f"glioma_00{i}/glioma_00{i}_{c}.nii.gz" for c in columns)])
        for i in range(2)
    ]
    table = data_directory / "cases.csv"
    table.write_text("\n".join([f"id;who;{';'.join(columns)}", *rows]))
    assert "Channels: t2, t1, t1ce, flair" in run_cli("audit", table, "-o", "audit.csv")[1]
    assert "\n'=0," in (tmp_path / "audit.csv").read_text("utf-8")
    assert run_cli("predict", model_path, table, "-o", "out", "--image", "t2,t1,t1ce,flair")[0] == 0
    options = "--mask", "seg", "--patient", "who", "--region", "whole=1,2,4", "-o", "report.csv"
    assert run_cli("evaluate", "out", table, *options)[0] == 0
    report = pd.read_csv("report.csv")
    assert (report.case.tolist(), report.dice.min() > 0.6) == (["'=0", "'=1"], True)
    assert "repeat in the columns who" in run_cli("audit", table)[2]
    assert run_cli("audit", table, "--patient", "None")[::2] == (0, "")
    assert "is not a CSV or xlsx table" in run_cli("audit", data_directory, "--patient", "who")[2]


def test_spacing_option_sets_the_voxel_size_of_slices(run_cli, tmp_path):
    (tmp_path / "slices/a").mkdir(parents=True)
    for index in range(2):
        Image.linear_gradient("L").resize((5, 4)).save(f"slices/a/{index}.png")
    assert "--spacing 1,1,5" in run_cli("audit", "slices")[2]
    assert "(5, 4, 2) (1.0, 2.0, 3.0)" in run_cli("audit", "slices", "--spacing", "1,2,3")[1]


def test_evaluate_with_nifti_and_dicom_prediction_of_a_case_fails(run_cli, brats_directory):
    for suffix in "nii.gz", "dcm":
        Path(f"glioma_000.{suffix}").touch()
    assert "glioma_000 has two predictions" in run_cli("evaluate", ".", brats_directory)[2]


def test_evaluate_scores_the_dicom_seg_of_predict(run_cli):
    mask = np.zeros((6, 12, 14), np.int16)
    mask[2:4, 4:10, 3:9] = 1
    pixels = np.random.default_rng(0).integers(90, 110, mask.shape, np.int16) + 400 * mask
    dataset = examples.ct
    dataset.remove_private_tags()
    for directory, array in {"ct": pixels, "mask": mask}.items():
        Path(directory).mkdir()
        for index, plane in enumerate(array):
            dataset.set_pixel_data(plane, "MONOCHROME2", 16)
            dataset.ImagePositionPatient, dataset.RescaleIntercept = [0, 0, index], 0
            dataset.save_as(f"{directory}/{index}.dcm")
    Path("cases.csv").write_text("image,mask,patient\nct,mask,p1")
    model = SARFSegmenter(2, stages=[(2, 1)], n_jobs=1, random_state=0)
    save(model.fit(["ct"], ["mask"]), "model")
    assert run_cli("predict", "model", "cases.csv", "-o", "out", "--format", "dicom-seg")[0] == 0
    assert Path("out/p1.dcm").is_file()
    assert run_cli("evaluate", "out", "cases.csv", "-o", "report.csv")[0] == 0
    assert pd.read_csv("report.csv").dice.item() > 0.9
