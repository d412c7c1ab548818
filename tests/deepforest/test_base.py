"""Out-of-bag estimates, calibration, warm starts, and the inspection methods."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, r2_score

from voxgrove._tree import derive_seed, draw_bootstrap
from voxgrove.deepforest import DeepRandomForestRegressor, DeepRandomSurvivalForest
from voxgrove.deepforest._ensemble.tree_builder import BOOTSTRAP_KEY
from voxgrove.metrics import concordance_index

pytestmark = pytest.mark.filterwarnings("ignore:.*in every tree's bag")


def test_oob_predictions_use_only_trees_without_the_group(small_forest, crops):
    images, labels, groups = crops
    with pytest.warns(UserWarning, match="in every tree's bag"):
        forest = small_forest(n_estimators=4, oob_score=True, calibrate=False).fit(
            *crops[:2], groups=crops[2]
        )
    seeds = [derive_seed(tree.seed, BOOTSTRAP_KEY) for tree in forest.forest_.trees]
    is_in_bag = np.array([draw_bootstrap(groups, seed) > 0 for seed in seeds])
    predictions = np.ma.array(
        forest.predict_trees(images), mask=is_in_bag[..., None].repeat(3, axis=2)
    )
    expected, has_oob = predictions.mean(axis=0).filled(np.nan), ~is_in_bag.all(axis=0)
    np.testing.assert_allclose(forest.oob_decision_function_, expected, atol=1e-6)
    assert forest.oob_score_ == np.mean(expected[has_oob].argmax(axis=1) == labels[has_oob])
    assert not hasattr(
        forest.set_params(oob_score=False).fit(*crops[:2], groups=crops[2]), "oob_score_"
    )


def test_oob_score_matches_metric_for_regression_and_survival(crops):
    images, labels, _ = crops
    times = np.rec.fromarrays([np.arange(90) % 4 > 0, 10.0 - labels + np.arange(90) % 5])
    for cls, y, score in (
        (DeepRandomForestRegressor, 100.0 + labels, r2_score),
        (DeepRandomSurvivalForest, times, concordance_index),
    ):
        forest = cls(2, n_steps=4, oob_score=True, random_state=0).fit(images, y)
        has_oob = ~np.isnan(forest.oob_prediction_)
        assert forest.oob_score_ == pytest.approx(
            score(y[has_oob], forest.oob_prediction_[has_oob])
        )


@pytest.fixture(scope="module")
def noise_dataset():
    """Three near-duplicate samples per patient, with one random label per patient."""
    rng = np.random.default_rng(0)
    groups = np.arange(450) // 3
    X = rng.normal(size=(150, 40))[groups] + rng.normal(0, 0.05, (450, 40))
    return X, rng.integers(2, size=150)[groups], groups


def test_fit_with_groups_prevents_oob_leakage_and_calibrates(small_forest, noise_dataset):
    X, labels, groups = (array[:300] for array in noise_dataset)
    forest = small_forest(n_estimators=10, n_steps=100, augmentation=None, oob_score=True)
    assert forest.fit(X, labels).oob_score_ > 0.8
    assert forest.temperature_ == 1
    uncalibrated_loss = log_loss(
        noise_dataset[1][300:], forest.predict_proba(noise_dataset[0][300:])
    )
    assert forest.fit(X, labels, groups=groups).oob_score_ < 0.62
    calibrated_loss = log_loss(noise_dataset[1][300:], forest.predict_proba(noise_dataset[0][300:]))
    assert calibrated_loss < min(uncalibrated_loss, np.log(2) + 0.05)


@pytest.mark.parametrize("flat", [False, True])
def test_warm_start_matches_single_fit(small_forest, crops, flat):
    images, labels, groups = crops
    X = images[:, 0] if flat else images
    forest = small_forest(n_estimators=1, warm_start=True).fit(X, labels, groups=groups)
    (first,) = forest.forest_.trees
    forest.set_params(n_estimators=4).fit(X, labels, groups=groups)
    assert forest.forest_.trees[0] is first
    single_fit = small_forest(n_estimators=4).fit(X, labels, groups=groups)
    np.testing.assert_allclose(forest.predict_proba(X), single_fit.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match=r"n_estimators must be at least 4.*got 3"):
        forest.set_params(n_estimators=3).fit(X, labels, groups=groups)
    with pytest.raises(ValueError, match="requires the same X"):
        forest.set_params(n_estimators=5).fit(X[::-1], labels, groups=groups)


def test_warm_start_rejects_other_network(small_forest, crops):
    forest = small_forest(n_estimators=1, max_depth=0, warm_start=True).fit(*crops[:2])
    with pytest.raises(ValueError, match=r"requires network='auto'.*got 'convnet'"):
        forest.set_params(network="convnet", n_estimators=2).fit(*crops[:2])
    assert len(forest.predict_trees(crops[0])) == 1


def test_predict_spread_equals_std_of_trees(small_forest, crops):
    forest = small_forest().fit(*crops[:2])
    first, second = forest.predict_trees(crops[0])
    np.testing.assert_allclose(forest.predict_spread(crops[0]), np.abs(first - second) / 2)


@pytest.mark.parametrize("spatial_shape", [(20, 30), (9, 12, 15)])
def test_saliency_localizes_lesion_and_losses_decrease(small_forest, spatial_shape):
    images, labels = np.random.default_rng(0).normal(size=(60, *spatial_shape)), np.arange(60) % 2
    lesion = tuple(slice(start, start + 3) for start in (5, 1, 10)[: len(spatial_shape)])
    images[1::2, *lesion] += 5
    forest = small_forest(n_steps=60).fit(images, labels)
    (saliency,) = forest.saliency(images[1:2])
    assert saliency.shape == spatial_shape
    assert saliency[lesion].mean() > max(0.05, 3 * np.abs(saliency).mean())
    for curves in forest.loss_curves_:
        assert len(curves[0]) == 60
        assert curves[0][-10:].mean() < curves[0][0] / 2


def test_balanced_class_weight_uses_sample_weight_and_does_not_weight_oob_score(
    small_forest, crops
):
    images, labels, _ = crops
    rows, is_included = images[:, 0], np.arange(90) % 4 > 0
    forest = small_forest(n_estimators=20, max_depth=0, class_weight="balanced", oob_score=True)
    expected = forest.fit(rows[is_included], labels[is_included]).predict_proba(rows)
    np.testing.assert_allclose(
        forest.fit(rows, labels, sample_weight=is_included).predict_proba(rows), expected
    )
    is_correct = forest.oob_decision_function_[is_included].argmax(axis=1) == labels[is_included]
    assert forest.oob_score_ == pytest.approx(is_correct.mean())
    with pytest.raises(ValueError, match="class_weight requires undo_reweighting"):
        small_forest(class_weight={0: 3}, undo_reweighting=False).fit(rows, labels)


def test_transform_returns_the_inputs_of_the_root_heads(small_forest, crops):
    images, labels, _ = crops
    forest = small_forest(max_depth=1).fit(images[:60], labels[:60])
    table = forest.set_output(transform="pandas").transform(images[60:])
    expected = forest.predict_trees(images[60:], max_depth=0)
    features = torch.tensor(table.to_numpy())
    for tree, probabilities in zip(forest.forest_.trees, expected, strict=True):
        network, prior = tree.nodes[0][:2]
        width = network.head.in_features
        outputs, features = network.head(features[:, :width]).numpy(), features[:, width:]
        np.testing.assert_allclose(tree.objective.predict(outputs, prior), probabilities, atol=1e-5)
    assert features.shape == (30, 0)
