"""The decision rule, and its tuning on out-of-bag cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove.metrics import dice_score
from voxgrove.sarf._prediction.decision_rule import (
    DecisionRule,
    OutOfBagEvaluation,
    tune_decision_rule,
)
from voxgrove.sarf._prediction.probability_map import ProbabilityMap

SHAPE = 24, 20, 14


def make_dense_map(proba):
    """Return a probability map with one row per voxel."""
    *shape, n_classes = proba.shape
    rows = np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)
    table = np.vstack((np.eye(1, n_classes), proba.reshape(-1, n_classes))).astype(np.float32)
    return ProbabilityMap(rows, table, np.r_[0, np.ones(rows.size)].astype(np.float32))


def make_binary_map(foreground):
    return make_dense_map(np.stack((1 - foreground, foreground), axis=3))


def tune_on_copies(proba_map, y_true, n_cases=8):
    evaluations = [
        OutOfBagEvaluation.from_probabilities(proba_map, y_true.astype(np.int16), n_cases)
    ] * n_cases
    return tune_decision_rule(evaluations, 2, n_cases)


@pytest.fixture
def tumor():
    tumor = np.zeros(SHAPE, dtype=bool)
    tumor[2:12, 3:12, 4:11] = True
    return tumor


@pytest.fixture
def small_components():
    small_components = np.zeros(SHAPE, dtype=bool)
    small_components[16::4, 2::5, 2::5] = True
    return small_components


def test_predict_classes_applies_weights_and_removes_small_components(tumor, small_components):
    proba_map, ones = (
        make_binary_map(0.4 * (tumor | small_components)),
        np.ones(2, dtype=np.float32),
    )
    assert not DecisionRule(ones).predict_classes(proba_map).any()
    assert_array_equal(
        DecisionRule(ones * [1, 2]).predict_classes(proba_map), tumor | small_components
    )
    assert_array_equal(
        DecisionRule(ones * [1, 2], min_component_fraction=0.01).predict_classes(proba_map), tumor
    )


def test_out_of_bag_evaluation_scores_only_labeled_voxels():
    rng = np.random.default_rng(0)
    proba, y_true = rng.dirichlet([1, 1, 1], SHAPE), rng.integers(-1, 3, SHAPE, dtype=np.int16)
    expected = [dice_score(y_true, proba.argmax(axis=3), k, ignore_label=-1) for k in (1, 2)]
    assert_allclose(
        OutOfBagEvaluation.from_probabilities(make_dense_map(proba), y_true, 1).dice, expected
    )


def test_tune_decision_rule_removes_false_positive_components(tumor, small_components):
    proba_map = make_binary_map(1.0 * (tumor | small_components))
    assert_array_equal(tune_on_copies(proba_map, tumor).predict_classes(proba_map), tumor)


def test_tune_decision_rule_keeps_small_true_lesions_despite_lower_dice(tumor, small_components):
    y_true, proba_map = tumor.copy(), make_binary_map(1.0 * (tumor | small_components))
    y_true[16, :, 2] = small_components[16, :, 2]
    assert dice_score(y_true, tumor) > dice_score(y_true, tumor | small_components)
    assert_array_equal(
        tune_on_copies(proba_map, y_true).predict_classes(proba_map), tumor | small_components
    )


def test_tune_decision_rule_upweights_underpredicted_class_given_enough_cases(tumor):
    proba_map = make_binary_map(np.where(tumor, 0.45, 0.02))
    assert_array_equal(tune_on_copies(proba_map, tumor).predict_classes(proba_map), tumor)
    assert not tune_on_copies(proba_map, tumor, n_cases=4).predict_classes(proba_map).any()


def test_tune_decision_rule_uses_default_weight_below_three_groups(tumor):
    proba_map = make_binary_map(np.where(tumor, 0.3, 0.2))
    assert_array_equal(tune_decision_rule([], 2, n_groups=2).predict_classes(proba_map), tumor)
    assert not tune_decision_rule([], 2, n_groups=3).predict_classes(proba_map).any()


def test_tune_decision_rule_filters_an_organ_and_keeps_scattered_lesions(tumor, small_components):
    expected = np.int16(tumor + 2 * small_components)
    y_pred, y_true = expected.copy(), expected.copy()
    y_pred[2:12, 16:, 4:11] = 1  # too large for the size filter
    proba_map = make_dense_map(np.eye(3)[y_pred])
    evaluations = [OutOfBagEvaluation.from_probabilities(proba_map, y_true, 8)] * 8
    rule = tune_decision_rule(evaluations, 3, 8)
    assert_array_equal(rule.predict_classes(proba_map), expected)
    assert evaluations[0].dice.mean() < 0.95
    assert evaluations[0].score_rule(rule) == pytest.approx(1)
    assert tune_decision_rule(evaluations[:4], 3, 4).max_distances == ()


@pytest.mark.parametrize("rule_params", [([1, 1], 0), ([1, 2], 0), ([1, 1], 0.2)])
def test_score_rule_matches_dice_of_prediction(tumor, small_components, rule_params):
    foreground = np.where(small_components, 0.8, 0.8 * tumor)
    foreground[:6] /= 2  # found only with a higher class weight
    proba_map, (weights, min_fraction) = make_binary_map(foreground), rule_params
    rule = DecisionRule(np.float32(weights), min_fraction)
    evaluation = OutOfBagEvaluation.from_probabilities(proba_map, tumor.astype(np.int16), 1)
    expected = dice_score(tumor, rule.predict_classes(proba_map))
    assert evaluation.score_rule(rule) == pytest.approx(expected)
