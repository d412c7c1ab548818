import pickle

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from voxgrove.deepforest import (
    Augmentation,
    ConvNet,
    DeepRandomForestClassifier,
    DeepRandomForestRegressor,
)
from voxgrove.deepforest._ensemble import forest_builder
from voxgrove.deepforest._training.trainer import NodeTrainer

# scikit-learn expects the same check to fail for its own random forests.
EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "The bootstrap samples rows uniformly."
}


@parametrize_with_checks(
    [
        forest(2, max_depth=1, n_steps=50, n_jobs=1)
        for forest in (DeepRandomForestClassifier, DeepRandomForestRegressor)
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_clone_and_pickle_preserve_predictions(small_forest, crops):
    images, labels, _ = crops
    forest = small_forest(augmentation=Augmentation(mirror=(1,))).fit(images, labels)
    for duplicate in pickle.loads(pickle.dumps(forest)), clone(forest).fit(images, labels):
        np.testing.assert_array_equal(duplicate.predict_proba(images), forest.predict_proba(images))


def test_pickle_has_one_trunk_per_tree_and_no_training_data(small_forest, crops):
    images, labels, _ = crops
    forest = pickle.loads(pickle.dumps(small_forest().fit(images, labels)))
    networks = [
        node.network
        for tree in forest.forest_.trees
        for node in tree.nodes
        if node.network is not None
    ]
    assert len({network.trunk for network in networks}) == 2 < len(networks)

    root_only_forest = small_forest(max_depth=0)
    small_dataset_bytes = len(pickle.dumps(root_only_forest.fit(images, labels)))
    large_dataset_bytes = len(
        pickle.dumps(root_only_forest.fit(np.tile(images, (10, 1, 1)), np.tile(labels, 10)))
    )
    assert large_dataset_bytes < small_dataset_bytes + 1000


def test_pipeline_supports_cross_validation(small_forest, crops):
    images, labels, _ = crops
    pipeline = make_pipeline(FunctionTransformer(np.sqrt), small_forest(max_depth=1))
    probabilities = cross_val_predict(pipeline, images, labels, cv=2, method="predict_proba")
    scores = cross_val_score(pipeline, images, labels, cv=2)
    assert scores.mean() == pytest.approx(np.mean(probabilities.argmax(axis=1) == labels))


def test_grid_search_scores_are_independent_of_n_jobs(small_forest, crops):
    search = GridSearchCV(small_forest(), {"max_depth": [0, 1]}, cv=2, scoring="neg_log_loss")
    serial_scores, parallel_scores = (
        search.set_params(n_jobs=n_jobs).fit(*crops[:2]).cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    )
    np.testing.assert_array_equal(serial_scores, parallel_scores)


def test_metadata_routing_passes_groups_only_on_request(small_forest, crops, monkeypatch):
    images, labels, groups = crops
    received_groups, draw_bootstrap = [], forest_builder.draw_bootstrap
    monkeypatch.setattr(
        forest_builder,
        "draw_bootstrap",
        lambda groups, seed: received_groups.append(groups) or draw_bootstrap(groups, seed),
    )
    forest = small_forest(n_estimators=1, max_depth=0, calibrate=False)
    cv_options = {"cv": GroupKFold(2), "params": {"groups": groups}}
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(ValueError, match="groups"):
            cross_val_score(forest, images, labels, **cv_options)
        cross_val_score(forest.set_fit_request(groups=True), images, labels, **cv_options)
    assert [np.bincount(indices).tolist() for indices in received_groups] == [[3] * 15] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_estimators", 0),
        ("network", "vgg"),
        ("network", ConvNet((1, 8, 8), 2)),
        ("network", lambda shape, n_outputs: None),
        ("criterion", "mse"),
        ("criterion", "variance"),
        ("backbone", 3),
        ("views", "unknown"),
        ("views", ()),
        ("views", ("pixels", "backbone")),
        ("bootstrap", "no"),
        ("oob_score", "yes"),
        ("warm_start", None),
        ("on_shift", "error"),
        ("allow_training_patients", "yes"),
        ("calibrate", "isotonic"),
        ("class_weight", "even"),
        ("max_depth", -1),
        ("min_samples_leaf", 0.5),
        ("n_steps", "many"),
        ("share_trunk", "no"),
        ("average_path", None),
        ("undo_reweighting", "yes"),
        ("batch_size", 1),
        ("learning_rate", np.nan),
        ("augmentation", "strong"),
        ("channel_axis", "last"),
        ("device", "unknown"),
        ("device", "cuda:99"),
        ("n_jobs", 0),
        ("verbose", "unknown"),
    ],
)
def test_fit_rejects_invalid_parameter_before_training(
    small_forest, crops, monkeypatch, name, value
):
    monkeypatch.delattr(NodeTrainer, "run_jobs")
    with pytest.raises((TypeError, ValueError), match=name):
        small_forest(**{name: value}).fit(*crops[:2])


@pytest.mark.parametrize(("name", "value"), [("mirror", (2,)), ("mirror", True), ("shift", np.nan)])
def test_fit_rejects_invalid_augmentation(small_forest, crops, name, value):
    with pytest.raises(ValueError, match=name):
        small_forest(augmentation=Augmentation(**{name: value})).fit(*crops[:2])


def test_fit_on_divergence_raises_and_keeps_previous_model(small_forest, crops):
    images, labels, _ = crops
    forest = small_forest().fit(images, labels)
    expected = forest.predict_proba(images)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        forest.set_params(learning_rate=1e20).fit(images[:, :8], labels + 10)
    np.testing.assert_array_equal(forest.predict_proba(images), expected)
    assert forest.classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("verbose", [True, False, "auto"])
def test_progress_bar_follows_verbose(small_forest, crops, capsys, verbose):
    small_forest(verbose=verbose).fit(*crops[:2])
    assert ("100%" in capsys.readouterr().err) == (verbose is True)
