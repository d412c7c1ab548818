import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from voxgrove import Volume
from voxgrove.sarf._cascade.stage_forest import StageForest


def test_oob_score_approximates_test_score(model, blobs):
    assert model.oob_dice_.shape == (5, 2)
    assert model.oob_score_ == pytest.approx(model.oob_dice_.mean())
    assert model.oob_score_ == pytest.approx(model.score(blobs[0][5:], blobs[1][5:]), abs=0.1)


def test_oob_dice_is_lowest_for_mislabeled_case(make_segmenter, blobs):
    labels = list(blobs[1])
    labels[2] = Volume(np.roll(labels[2].array, 3, axis=1), affine=labels[2].affine)
    labels[2].array[~blobs[0][2].array.any(axis=3)] = 0
    dice = make_segmenter(n_estimators=8).fit(blobs[0], labels).oob_dice_.mean(axis=1)
    assert dice[2] + 0.2 < np.delete(dice, 2).min()


def test_out_of_bag_predictions_use_no_in_bag_tree(make_segmenter, blobs, monkeypatch):
    """Each patient has a unique label, so a root's class counts identify the in-bag patients."""
    patients = [0, 1, 2, 0, 3, 1, 2]
    labels = [(v.array > 0) * (1 + patient) for v, patient in zip(blobs[1], patients, strict=True)]
    images = [v.array for v in blobs[0]]
    predict_elements, calls = StageForest.predict_elements, []

    def record_call(forest, context, elements, tree_mask, *args, **kwargs):
        is_in_bag = forest.trees.node_statistics[forest.trees.roots[tree_mask]].any(axis=0)[1:]
        calls.append((context.case.image.name, is_in_bag))
        return predict_elements(forest, context, elements, tree_mask, *args, **kwargs)

    monkeypatch.setattr(StageForest, "predict_elements", record_call)
    model = make_segmenter().fit(images, labels, groups=patients)
    names = sorted({name for name, _ in calls})
    n_stages = len(model.cascades_[0].forests)
    assert 7 * n_stages < len(calls) < 2 * 7 * n_stages  # cases, and their augmented copies
    for name, is_in_bag in calls:
        assert is_in_bag.any()
        assert not is_in_bag[patients[names.index(name)]]
    assert np.nanmax(model.oob_dice_[range(7), patients]) == 0


def test_oob_score_with_groups_has_no_leakage(make_segmenter):
    rng = np.random.default_rng(0)
    images, fields = ndimage.gaussian_filter(rng.normal(size=(2, 4, 20, 17, 12)), 2, axes=(2, 3, 4))
    images, labels = [*images] * 3, [*(fields > np.quantile(fields, 0.7))] * 3  # random labels
    assert make_segmenter(n_estimators=10).fit(images, labels).oob_score_ > 0.7
    assert (
        make_segmenter(n_estimators=10).fit(images, labels, groups=[*"abcd"] * 3).oob_score_ < 0.45
    )


@pytest.mark.parametrize(("n_cases", "parameters"), [(1, {}), (4, {"max_cases": 1.0})])
def test_oob_score_without_held_out_cases_is_nan(make_segmenter, blobs, n_cases, parameters):
    model = make_segmenter(**parameters).fit(blobs[0][:n_cases], blobs[1][:n_cases])
    assert np.isnan(model.oob_score_)
    assert_allclose(model.oob_dice_, np.full((n_cases, 2), np.nan))
