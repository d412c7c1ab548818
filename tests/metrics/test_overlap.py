from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from sklearn.metrics import f1_score

from voxgrove import Volume
from voxgrove.metrics import dice_score, evaluate_segmentation, hausdorff95, make_dice_scorer
from voxgrove.metrics._overlap import compute_dice

Y_TRUE, Y_PRED = np.random.default_rng(0).choice(np.uint8([0, 0, 1, 2, 4]), (2, 9, 7, 5))


def make_stub_estimator(prediction, **attributes):
    return SimpleNamespace(predict=lambda X: [prediction], **attributes)


@pytest.mark.parametrize("labels", [None, 4, [1, 4], {0}, [300, 2]])
@pytest.mark.parametrize("ignore_label", [None, 0, 1, -1])
def test_dice_score_matches_f1_score_of_region(labels, ignore_label):
    foreground = {0: [2, 4], 1: [2, 4]}.get(ignore_label, [1, 2, 4])
    region = foreground if labels is None else [4] if labels == 4 else list(labels)
    is_labeled = np.not_equal(Y_TRUE, ignore_label)
    expected = f1_score(np.isin(Y_TRUE[is_labeled], region), np.isin(Y_PRED[is_labeled], region))
    assert dice_score(Y_TRUE, Y_PRED, labels, ignore_label) == pytest.approx(expected)


def test_dice_scorer_matches_macro_f1_score():
    expected = f1_score(Y_TRUE[Y_TRUE != 2], Y_PRED[Y_TRUE != 2], labels=[1, 4], average="macro")
    assert make_dice_scorer([1, 4], 2)(make_stub_estimator(Y_PRED), [0], [Y_TRUE]) == pytest.approx(
        expected
    )
    estimator = make_stub_estimator(Y_PRED, ignore_label=2)
    assert make_dice_scorer([1, 4])(estimator, [0], [Y_TRUE]) == pytest.approx(expected)


def test_dice_scorer_matches_mean_of_report():
    report = evaluate_segmentation([Y_TRUE], [Y_PRED], "brats")
    assert make_dice_scorer("brats")(make_stub_estimator(Y_PRED), [0], [Y_TRUE]) == pytest.approx(
        report.dice.mean()
    )
    with pytest.raises(ValueError, match=r"contains the labels \[1, 2, 3\]"):
        make_dice_scorer("brats")(make_stub_estimator(Y_PRED), [0], [Y_TRUE.clip(0, 3)])


def test_dice_scorer_includes_label_absent_from_training():
    labels = np.array([[0, 1, 2]])
    assert (
        make_dice_scorer()(make_stub_estimator(labels % 2, classes_=[0, 1]), [0], [labels]) == 0.5
    )


def test_dice_score_of_empty_regions_is_zero_or_one():
    assert dice_score(Y_TRUE, 0 * Y_PRED) == 0
    assert dice_score(0 * Y_TRUE, 0 * Y_PRED) == 1


def test_dice_scorer_omits_regions_that_are_empty_in_both_maps():
    scorer, estimator = make_dice_scorer([1, 3]), make_stub_estimator(0 * Y_PRED)
    assert scorer(estimator, [0], [Y_TRUE == 1]) == 0
    assert scorer(estimator, [0], [0 * Y_TRUE]) == 1


@pytest.mark.parametrize("values", [(1, 2), (-1, 1), (-1, 0)])
def test_metrics_take_lowest_value_as_background(values):
    masks = (Y_TRUE == 1).astype(int), (Y_PRED == 1).astype(int)
    maps = [np.take(values, mask) for mask in masks]
    assert dice_score(*maps) == dice_score(*masks) < 0.5
    assert hausdorff95(*maps) == hausdorff95(*masks) > 0
    assert make_dice_scorer()(make_stub_estimator(maps[1]), [0], maps[:1]) == dice_score(*masks)
    empty = np.full(Y_TRUE.shape, values[0])
    report = evaluate_segmentation([maps[0], empty], [maps[1], empty])
    assert report.region.tolist() == [values[1]] * 2
    assert report.dice.tolist() == [dice_score(*masks), 1]
    assert report.both_empty.tolist() == [False, True]


def test_evaluate_segmentation_scores_case_without_background():
    maps = [np.array([[0, 1, 2]]), np.array([[1, 1, 2]])]
    assert not evaluate_segmentation(maps, maps).both_empty.any()


def test_metrics_reject_mixed_encodings_unless_merged():
    mask = np.uint8(Y_TRUE == 1)
    for y_true in 255 * mask, mask + 1:
        with pytest.raises(ValueError, match="Use the same value"):
            evaluate_segmentation([y_true], [mask])
        with pytest.raises(ValueError, match="Use the same value"):
            make_dice_scorer()(make_stub_estimator(mask, classes_=[0, 1]), [0], [y_true])
        with pytest.raises(ValueError, match="Use the same value"):
            dice_score(y_true, mask, 1)
    assert dice_score(255 * mask, mask) == 1
    assert evaluate_segmentation([255 * mask], [mask], {"lesion": [1, 255]}).dice.item() == 1
    with pytest.raises(ValueError, match="binary masks"):
        evaluate_segmentation([mask], [mask], "brats")


@pytest.mark.parametrize("value", [-1, 5, 255])
def test_metrics_reject_undeclared_ignore_label(value):
    scribbles = np.full(Y_TRUE.shape, value)
    scribbles[0] = Y_TRUE[0]
    with pytest.raises(ValueError, match=f"pass ignore_label={value}"):
        dice_score(scribbles, Y_TRUE, 1)
    with pytest.raises(ValueError, match=f"pass ignore_label={value}"):
        evaluate_segmentation([scribbles], [Y_TRUE])
    assert dice_score(scribbles, Y_TRUE, ignore_label=value) == 1


def test_metrics_reject_forgotten_ignore_label_of_zero():
    y_pred, scribbles = 1 + np.uint8(Y_TRUE == 1), np.zeros_like(Y_TRUE)
    scribbles[0] = y_pred[0]
    with pytest.raises(ValueError, match="pass ignore_label=0"):
        evaluate_segmentation([scribbles], [y_pred])
    assert evaluate_segmentation([scribbles], [y_pred], ignore_label=0).dice.item() == 1


def test_metrics_reject_map_of_zeros_beside_maps_with_background_one():
    y_true, y_pred = 1 + np.uint8(Y_TRUE == 1), 0 * Y_PRED
    with pytest.raises(ValueError, match="Use the same value"):
        evaluate_segmentation([y_true], [y_pred])
    assert dice_score(y_true, y_pred, labels=2) == 0


def test_metrics_reject_disjoint_label_values_unless_regions_are_given():
    mask = np.uint8(Y_TRUE == 1)
    with pytest.raises(ValueError, match=r"labels \[1\], but y_pred contains \[2\]"):
        evaluate_segmentation([mask], [2 * mask])
    with pytest.raises(ValueError, match="regions="):
        make_dice_scorer()(make_stub_estimator(2 * mask, classes_=[0, 2]), [0], [mask])
    assert make_dice_scorer()(make_stub_estimator(2 * mask, classes_=[0, 1, 2]), [0], [mask]) == 0
    assert evaluate_segmentation([mask], [2 * mask], {"all": [1, 2]}).dice.item() == 1
    assert evaluate_segmentation([mask], [2 * mask], [1, 2]).dice.tolist() == [0, 0]


def test_metrics_reject_white_background():
    y_true, y_pred = np.full((2, 20, 24), 255)
    y_true[2:6, 2:6] = y_pred[10:14, 10:14] = 0
    with pytest.raises(ValueError, match="white background"):
        dice_score(y_true, y_pred)
    with pytest.raises(ValueError, match="white background"):
        evaluate_segmentation([y_true], [y_pred])
    assert dice_score(y_true, y_pred, labels=0) == 0
    assert dice_score(y_true, y_pred, ignore_label=7) > 0.9


def test_metrics_accept_predicted_class_that_fills_most_of_a_crop():
    labels = np.full((20, 24), 2)
    labels[:2], labels[8:10, 8:10] = 0, 1
    assert evaluate_segmentation([labels], [labels]).dice.tolist() == [1, 1]


def test_dice_score_is_invariant_to_storage_orientation(tmp_path):
    affine = np.diag([-1, 2, 3, 1])
    nib.save(nib.Nifti1Image(Y_TRUE, affine), tmp_path / "true.nii.gz")
    reoriented = nib.Nifti1Image(Y_PRED, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    for y_pred in (reoriented, Y_PRED, Volume(Y_PRED.astype(float), affine=affine)):
        assert dice_score(tmp_path / "true.nii.gz", y_pred) == dice_score(Y_TRUE, Y_PRED)
    assert dice_score(Y_TRUE, Volume(Y_PRED, affine=affine)) == dice_score(Y_TRUE, Y_PRED)


def test_dice_score_rejects_mismatched_grids():
    with pytest.raises(ValueError, match="y_pred has shape"):
        dice_score(Y_TRUE, Y_PRED[:1])
    with pytest.raises(ValueError, match="offset"):
        dice_score(Volume(Y_TRUE, spacing=2), Volume(Y_PRED))


@pytest.mark.parametrize("labels", [[], "tumor", [0.5], [[1, 2]]])
def test_dice_score_rejects_invalid_labels(labels):
    with pytest.raises(ValueError, match="labels must be"):
        dice_score(Y_TRUE, Y_PRED, labels)


@pytest.mark.filterwarnings("error")
def test_compute_dice_is_elementwise_float64_and_one_for_empty_masks():
    dice = compute_dice(np.uint8([[200, 0, 0]]), np.array([[500, 7, 0]]))
    assert (dice.dtype, dice.tolist()) == (np.float64, [[0.8, 0, 1]])
    assert (compute_dice(1, 4), compute_dice(0, 0)) == (0.5, 1)


@pytest.mark.parametrize("key", [np.s_[2:, 1:], np.s_[::-1]])
def test_dice_scorer_locates_cropped_or_flipped_mask_in_volume(key):
    labels = np.pad(Y_TRUE, 2)
    image = nib.Nifti1Image(labels, np.diag([-1, 2, 3, 1]))
    case = Volume(labels * 10.0, affine=image.affine)
    assert make_dice_scorer()(make_stub_estimator(labels), [case], [image.slicer[key]]) == 1
