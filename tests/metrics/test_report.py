import csv

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from medpy.metric import binary
from monai.metrics import compute_hausdorff_distance
from scipy import ndimage, stats

from voxgrove import Volume
from voxgrove.metrics import evaluate_segmentation, hausdorff95, summarize_report, write_report

SPACING = 0.8, 1.1, 3.0


def make_label_maps(seed, shape=(21, 26, 11)):
    """Return two similar label maps with several lesions, some of which touch the border."""
    rng = np.random.default_rng(seed)
    field, noise = (ndimage.gaussian_filter(rng.normal(size=shape), 1.5) for _ in range(2))
    return [
        np.uint8([0, 2, 1, 4])[np.digitize(f / f.std(), [0.9, 1.4, 1.8])]
        for f in (field, field + noise)
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("shape", [(21, 26, 11), (40, 31)])
@pytest.mark.parametrize("seed", range(3))
def test_evaluate_segmentation_matches_monai_and_medpy(seed, shape):
    y_true, y_pred = make_label_maps(seed, shape)
    spacing = SPACING[: len(shape)]
    report = evaluate_segmentation([Volume(y_true, spacing)], [y_pred], "brats")
    for row, values in zip(report.itertuples(), [(1, 2, 4), (1, 4), (4,)], strict=True):
        masks = np.isin(y_pred, values), np.isin(y_true, values)
        tensors = (torch.tensor(mask)[None, None] for mask in masks)
        hd95 = compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing)
        assert row.hd95 == pytest.approx(hd95.item(), rel=1e-5)
        assert row.hd95 == pytest.approx(hausdorff95(Volume(y_true, spacing), y_pred, values))
        assert row.mean_surface_distance == pytest.approx(binary.assd(*masks, spacing))
        expected = binary.dc(*masks), binary.recall(*masks), binary.precision(*masks)
        assert (row.dice, row.sensitivity, row.precision) == pytest.approx(expected)
        assert row.true_volume == pytest.approx(masks[1].sum() * np.prod(spacing) / 1000)


def test_evaluate_segmentation_is_invariant_to_storage_orientation():
    y_true, y_pred = (
        nib.Nifti1Image(labels, np.diag([*SPACING, 1])) for labels in make_label_maps(0)
    )
    reoriented = (
        y_true.as_reoriented([[2, -1], [0, 1], [1, -1]]),
        y_pred.as_reoriented([[1, 1], [0, -1], [2, 1]]),
    )
    expected = evaluate_segmentation([y_true], [y_pred])
    pd.testing.assert_frame_equal(evaluate_segmentation(*zip(reoriented, strict=True)), expected)


def test_hausdorff95_is_in_mm_and_finite_for_empty_masks():
    y_true, y_pred, empty = np.zeros((3, 6, 8, 4), dtype=np.uint8)
    y_true[2, 3, 1] = y_pred[2, 3, 2] = 1
    assert (
        hausdorff95(Volume(y_true, (1, 1, 5)), y_pred)
        == hausdorff95(y_true, Volume(y_pred, (1, 1, 5)))
        == 5
    )
    assert hausdorff95(Volume(y_true, (1, 1, 5)), empty) == pytest.approx(
        np.linalg.norm([6, 8, 20])
    )
    report = evaluate_segmentation([y_true, empty], [empty, empty])
    assert report[["dice", "both_empty"]].to_numpy().tolist() == [[0, False], [1, True]]
    (summary,) = summarize_report(report).itertuples()
    assert (summary.cases, summary.both_empty, summary.dice) == (2, 1, 0)
    assert summary.hd95 == pytest.approx(np.linalg.norm([6, 8, 4]))


def test_evaluate_segmentation_counts_detected_and_false_lesions():
    y_true = np.array([[1, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1]] * 2)
    y_pred = np.array([[0, 0, 0, 0, 1, 1, 1, 0, 0, 1, 0, 0]] * 2)
    (row,) = evaluate_segmentation([y_true], [y_pred]).itertuples()
    assert (row.lesions, row.lesions_found, row.false_lesions) == (4, 2, 1)
    assert (row.lesion_sensitivity, row.lesion_precision) == (0.5, 0.5)


@pytest.mark.parametrize("ignore_label", [0, 255])
def test_evaluate_segmentation_excludes_ignored_voxels(ignore_label):
    y_true, y_pred = (labels + (ignore_label == 0) for labels in make_label_maps(1))
    y_true[:, 12:] = ignore_label
    modified_pred = np.where(y_true == ignore_label, 2, y_pred)
    report, expected = (
        evaluate_segmentation([y_true], [p], ignore_label=ignore_label)
        for p in (y_pred, modified_pred)
    )
    pd.testing.assert_frame_equal(report, expected)
    assert ignore_label not in report.region.tolist()
    assert (report.hd95 > 0).all()


@pytest.mark.parametrize(
    "regions", ["brats", {"core": [1, 4], "whole": [1, 2, 4]}, {"enhancing": 4}]
)
def test_evaluate_segmentation_rejects_regions_of_other_encoding(regions):
    y_true, y_pred = make_label_maps(0)
    for maps, name in (
        ((y_true.clip(0, 3), y_pred), "y_true"),
        ((y_true, y_pred.clip(0, 3)), "y_pred"),
    ):
        with pytest.raises(ValueError, match=rf"{name} contains the labels \[1, 2, 3\]"):
            evaluate_segmentation(*zip(maps, strict=True), regions)
    assert evaluate_segmentation([y_true], [y_pred % 4], regions).dice.min() < 1


def test_evaluate_segmentation_derives_case_names_from_files(brats_directory):
    files = sorted(brats_directory.glob("*/*_seg.nii.gz"))[:2]
    report = evaluate_segmentation(files, files, {0: "background", 4: "enhancing"})
    assert report[["case", "region", "dice"]].to_numpy().tolist() == [
        ["glioma_000", "enhancing", 1],
        ["glioma_001", "enhancing", 1],
    ]
    with pytest.raises(ValueError, match="2 true label maps, but 1"):
        evaluate_segmentation(files, files[:1])


def test_summarize_report_with_groups_resamples_patients():
    scores = np.random.default_rng(0).normal(0.7, 0.1, 30)
    report = evaluate_segmentation(*[[np.ones((2, 2))] * 90] * 2).assign(dice=scores.repeat(3))
    (row,) = summarize_report(report, groups=np.arange(90) // 3).itertuples()
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (row.dice_low, row.dice_high) == pytest.approx(expected, abs=0.004)


def test_summarize_report_with_groups_pools_only_2d_cases():
    y_true, y_pred = zip(make_label_maps(0), make_label_maps(1), strict=True)
    y_true[0][:5] = y_pred[0][:4] = 0
    volumes = evaluate_segmentation(y_true, y_pred, "brats")
    slices = evaluate_segmentation(np.concatenate(y_true), np.concatenate(y_pred), "brats")
    assert slices.both_empty.any()
    columns = ["cases", "both_empty", "dice", "dice_low", "sensitivity", "precision"]
    pd.testing.assert_frame_equal(
        summarize_report(slices, np.repeat(["a", "b"], 21))[columns],
        summarize_report(volumes)[columns],
    )
    assert summarize_report(volumes, ["a", "a"]).cases.tolist() == [2] * 3


def test_write_report_escapes_spreadsheet_formulas(tmp_path):
    names = ["=1+1", "-2", "@SUM(A1)", "Müller, 3"]
    table = pd.DataFrame({"+x": -1.5}, pd.Index(names, name="case"))
    write_report(table, tmp_path / "report.csv")
    with (tmp_path / "report.csv").open(encoding="utf-8-sig") as file:
        assert list(zip(*csv.reader(file), strict=True)) == [
            ("case", "'=1+1", "'-2", "'@SUM(A1)", "Müller, 3"),
            ("'+x", *["-1.5"] * 4),
        ]
