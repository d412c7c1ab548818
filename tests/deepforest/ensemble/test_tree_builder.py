"""Algorithm 1 of the paper, compared node by node with a reference implementation."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from voxgrove._tree import LEAF, build_trees, splitter
from voxgrove.deepforest import DeepRandomForestClassifier, ResNet
from voxgrove.deepforest._ensemble import forest_builder
from voxgrove.deepforest._ensemble.tree_builder import MIN_SAMPLES_TO_TRAIN, NetworkGrowthStrategy
from voxgrove.deepforest._training.trainer import NodeTrainer


def trace_fit(forest, images, labels, **fit_parameters):
    """Fit, and record each node's samples, drawn features, training job and initial network."""
    nodes, jobs_by_network = [], {}
    prepare_level, run_jobs, draw_features = (
        NetworkGrowthStrategy.prepare_level,
        NodeTrainer.run_jobs,
        splitter.draw_features,
    )
    trace = SimpleNamespace(forest=forest, nodes=nodes, labels=labels)

    def spy_prepare_level(strategy, frontier):
        level = prepare_level(strategy, frontier)
        trace.weights, trace.images = strategy.weights, strategy.trainer.source.inputs
        for position, index in enumerate(frontier.nodes):
            network = strategy.nodes[index].network
            job, initial_network = jobs_by_network.get(network, (None, None))
            nodes.append(
                SimpleNamespace(
                    index=index,
                    tree=frontier.trees[position],
                    parent=nodes[frontier.parents[position]] if frontier.depth else None,
                    depth=frontier.depth,
                    seed=frontier.seeds[position],
                    samples=frontier.get_node_samples(position),
                    network=network,
                    job=job,
                    initial_network=initial_network,
                )
            )
        return level

    def spy_run_jobs(trainer, jobs):
        jobs_by_network.update({job.network: (job, copy.deepcopy(job.network)) for job in jobs})
        return run_jobs(trainer, jobs)

    def spy_draw_features(seeds, *counts):
        drawn = draw_features(seeds, *counts)
        by_seed = dict(zip(seeds, drawn, strict=True))
        for node in nodes:
            if node.seed in by_seed:
                node.drawn = by_seed[node.seed]
        return drawn

    def spy_build_trees(*arguments):
        trace.trees = build_trees(*arguments)
        return trace.trees

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forest_builder, "build_trees", spy_build_trees)
        patch.setattr(NetworkGrowthStrategy, "prepare_level", spy_prepare_level)
        patch.setattr(NodeTrainer, "run_jobs", spy_run_jobs)
        patch.setattr(splitter, "draw_features", spy_draw_features)
        forest.fit(images, labels, **fit_parameters)
    return trace


@pytest.fixture(scope="module", params=["filters", "published"])
def trace(request, small_forest, crops):
    images, labels, groups = crops
    forest = small_forest(n_estimators=3, views="filters", calibrate=False)
    if request.param == "published":
        forest = DeepRandomForestClassifier.published(
            n_estimators=3, n_steps=4, batch_size=8, device="cpu", n_jobs=1, random_state=0
        )
    weights = np.random.default_rng(1).uniform(0.5, 2, len(labels))
    trace = trace_fit(forest, images, labels, groups=groups, sample_weight=weights)
    trace.sample_weight = weights
    assert max(node.depth for node in trace.nodes if node.network is not None) == 3
    return trace


def have_equal_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def compute_class_totals(trace, node):
    return np.bincount(
        trace.labels[node.samples], trace.weights[node.tree, node.samples], minlength=3
    )


def reference_split_score(criterion, left, right):
    if criterion == "gini":
        return -sum(
            child.sum() * (1 - ((child / child.sum()) ** 2).sum()) for child in (left, right)
        )
    distributions = left / left.sum(), right / right.sum()
    return sum(
        sum(abs(a - b) for a in p for b in p) / (2 * len(p) * p.sum()) for p in distributions
    )


def reference_traversal(trace, tree, image):
    """Return the class probabilities of one tree for one image."""
    forest, trees = trace.forest, trace.trees
    node, predictions = trace.nodes[trees.roots[tree]], []
    while node.network is not None:
        features = node.network.top(node.network.trunk(image[None]))[0]
        totals = compute_class_totals(trace, node)
        odds = node.network.head(features).double().exp().numpy()
        odds *= totals if forest.undo_reweighting else totals > 0
        predictions.append(odds / odds.sum())
        if trees.feature[node.index] == LEAF:
            break
        is_right = features[trees.feature[node.index]].item() > trees.threshold[node.index]
        node = trace.nodes[trees.left_child[node.index] + is_right]
    if forest.average_path:
        return np.mean(predictions, axis=0)
    present = compute_class_totals(trace, node) > 0
    return present.astype(float) if present.sum() == 1 else predictions[-1]


def test_bootstrap_resamples_entire_groups_and_keeps_sample_weights(trace):
    counts = trace.weights / trace.sample_weight * trace.sample_weight.max()
    counts_by_group = counts.reshape(3, 30, 3)
    np.testing.assert_allclose(counts_by_group, counts_by_group[..., :1].round().repeat(3, axis=2))
    np.testing.assert_allclose(counts_by_group[..., 0].sum(axis=1), 30)
    assert len(np.unique(counts.round(), axis=0)) == 3
    for root in trace.nodes[:3]:
        np.testing.assert_array_equal(root.samples, np.flatnonzero(counts[root.tree]))


def test_prepare_level_trains_only_impure_nodes(trace):
    for node in trace.nodes:
        is_impure = len(set(trace.labels[node.samples])) > 1
        assert (node.network is not None) == (
            is_impure and len(node.samples) >= MIN_SAMPLES_TO_TRAIN
        )
        assert node.depth <= 3
    tree_indices = [node.tree for node in trace.nodes if node.network is not None]
    np.testing.assert_array_equal(trace.forest.n_networks_, np.bincount(tree_indices))


def test_child_network_starts_from_trained_parent_weights(trace):
    assert not have_equal_weights(trace.nodes[0].initial_network, trace.nodes[1].initial_network)
    for node in trace.nodes[3:]:
        if node.network is not None:
            parent = node.parent.network
            assert have_equal_weights(node.initial_network, parent)
            assert not have_equal_weights(node.network.top, parent.top)
            assert have_equal_weights(node.network.trunk, parent.trunk) == trace.forest.share_trunk


def test_training_job_has_node_samples_with_balanced_classes(trace):
    for node in trace.nodes:
        if node.job is not None:
            totals = compute_class_totals(trace, node)
            expected = trace.weights[node.tree, node.samples] / totals[trace.labels[node.samples]]
            np.testing.assert_array_equal(node.job.rows, node.samples)
            np.testing.assert_allclose(node.job.probabilities, expected / expected.sum())


def test_split_is_optimal_among_drawn_features(trace):
    forest, trees = trace.forest, trace.trees
    for node in trace.nodes:
        if trees.feature[node.index] == LEAF:
            continue
        features = node.network.top(node.network.trunk(trace.images[node.samples])).numpy()
        assert len(set(node.drawn)) == math.floor(math.sqrt(features.shape[1]))
        assert trees.feature[node.index] in node.drawn
        one_hot = np.eye(3)[trace.labels[node.samples]] * node.job.probabilities[:, None]
        candidates = [
            features[:, feature] > threshold
            for feature in node.drawn
            for threshold in np.unique(features[:, feature])
        ]
        actual_split = features[:, trees.feature[node.index]] > trees.threshold[node.index]
        values = [
            reference_split_score(
                forest.criterion, one_hot[~is_right].sum(0), one_hot[is_right].sum(0)
            )
            for is_right in [actual_split, *candidates]
            if min(is_right.sum(), (~is_right).sum()) >= forest.min_samples_leaf
        ]
        assert values[0] == pytest.approx(max(values), abs=1e-6)
        np.testing.assert_array_equal(
            trace.nodes[trees.left_child[node.index] + 1].samples, node.samples[actual_split]
        )


def test_decision_path_matches_training_partition(trace, crops):
    leaves, (path, bounds) = trace.forest.apply(crops[0]), trace.forest.decision_path(crops[0])
    for tree in range(3):
        tree_nodes = [node for node in trace.nodes if node.tree == tree]
        assert bounds[tree + 1] - bounds[tree] == len(tree_nodes)
        for node_index, node in enumerate(tree_nodes):
            rows = path[:, bounds[tree] + node_index].nonzero()[0]
            np.testing.assert_array_equal(np.intersect1d(rows, tree_nodes[0].samples), node.samples)
            is_leaf = trace.trees.feature[node.index] == LEAF
            assert ((leaves[node.samples, tree] == node_index) == is_leaf).all()


def test_predict_trees_matches_reference_traversal(trace, crops):
    expected = [
        [reference_traversal(trace, tree, image) for image in trace.images[:40]]
        for tree in range(3)
    ]
    np.testing.assert_allclose(trace.forest.predict_trees(crops[0][:40]), expected, atol=1e-5)
    np.testing.assert_allclose(
        trace.forest.predict_proba(crops[0][:40]), np.mean(expected, axis=0), atol=1e-5
    )


def test_predict_trees_at_depth_zero_matches_bagged_networks(small_forest, crops):
    images, labels, _ = crops
    np.testing.assert_array_equal(
        small_forest().fit(images, labels).predict_trees(images, max_depth=0),
        small_forest(max_depth=0).fit(images, labels).predict_trees(images),
    )


def test_published_has_settings_of_paper(crops):
    forest = DeepRandomForestClassifier.published()
    assert (forest.n_estimators, forest.max_depth, forest.min_samples_leaf) == (30, 3, 1)
    assert forest.criterion == "gini_coefficient"
    assert not any((forest.share_trunk, forest.average_path, forest.undo_reweighting))
    single_node_forest = DeepRandomForestClassifier.published(
        n_estimators=1, max_depth=0, n_steps=1
    )
    (root,) = single_node_forest.fit(*crops[:2]).forest_.trees[0].nodes
    assert isinstance(root.network, ResNet)


def test_fit_without_bootstrap_trains_root_on_all_samples(crops):
    forest = DeepRandomForestClassifier.published(
        n_estimators=1, max_depth=0, bootstrap=False, network="convnet", n_steps=2
    )
    (root,) = trace_fit(forest, *crops[:2]).nodes
    np.testing.assert_array_equal(root.samples, np.arange(90))
