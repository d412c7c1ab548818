"""Tree construction and traversal, compared with a recursive reference implementation."""

from dataclasses import astuple
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._tree import (
    CLASS_CRITERIA,
    LEAF,
    TRANSITION,
    GrowthStrategy,
    LevelData,
    Refinement,
    SplitConfig,
    TreeArrays,
    build_trees,
    derive_seed,
)
from voxgrove._tree.criteria import compute_split_gain
from voxgrove._tree.splitter import draw_features, draw_thresholds

GINI = CLASS_CRITERIA["gini"]


class TabularStrategy(GrowthStrategy):
    """One sample per row. A node is splittable if it is impure and its depth is < `max_depth`."""

    def __init__(self, features, labels, weights=1, max_depth=np.inf):
        self.features = np.array(features, dtype=np.float32)
        self.labels, self.max_depth, self.frontiers = np.array(labels), max_depth, []
        self.totals = (np.eye(max(labels) + 1)[labels].T * weights).T.astype(np.float32, order="C")

    def prepare_level(self, frontier):
        self.frontiers.append(frontier)
        nodes = [frontier.get_node_samples(i) for i in range(len(frontier))]
        splittable = np.array([self.is_splittable(rows, frontier.depth) for rows in nodes])
        return LevelData(self.features, self.totals, frontier.samples, splittable)

    def is_splittable(self, rows, depth):
        return len(set(self.labels[rows])) > 1 and depth < self.max_depth

    def build_tree(self, config, seed=0):
        return build_trees(self, [np.arange(len(self.labels))], [seed], config)


@pytest.fixture
def strategy():
    """Three weighted classes that overlap; one feature has ties and one is constant."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 70, p=[0.5, 0.3, 0.2])
    features = rng.normal(size=(70, 5)) + labels[:, None] * [0, 1, 0.5, 0, -0.7]
    features[:, 2], features[:, 3] = features[:, 2].round(), 7
    return TabularStrategy(features, labels, rng.uniform(0.5, 2, 70))


def list_candidates(features, rows, seed, config):
    """List a node's (feature, threshold) candidates, by ascending feature index."""
    seeds = np.array([seed], dtype=np.uint64)
    columns = draw_features(seeds, features.shape[1], config.n_features)
    if config.n_thresholds:
        columns, bounds = (
            np.repeat(columns, config.n_thresholds, axis=1),
            np.array([[0], [len(rows)]]),
        )
        thresholds = draw_thresholds(features, rows.astype(np.int32), *bounds, seeds, columns)
        return list(zip(columns[0], thresholds[0], strict=True))
    return [(f, (a + b) / 2) for f in columns[0] for a, b in pairwise(np.unique(features[rows, f]))]


def reference_build_tree(strategy, rows, seed, config, depth=0):
    """Yield (feature, threshold, gain, *totals) for each node, depth first."""
    parent_totals = strategy.totals[rows].sum(axis=0, dtype=float)
    best = LEAF, 0, 0
    if strategy.is_splittable(rows, depth):
        for feature, threshold in list_candidates(strategy.features, rows, seed, config):
            left = rows[strategy.features[rows, feature] <= threshold]
            if min(len(left), len(rows) - len(left)) >= config.min_samples_leaf:
                gain = compute_split_gain(
                    config.criterion, strategy.totals[left].sum(0, dtype=float), parent_totals
                )
                if gain > best[2] + 1e-12:
                    best = feature, threshold, gain
    yield (*best, *parent_totals)
    if best[0] != LEAF:
        is_right = strategy.features[rows, best[0]] > best[1]
        for child_offset in 0, 1:
            yield from reference_build_tree(
                strategy,
                rows[is_right == child_offset],
                derive_seed(seed, child_offset),
                config,
                depth + 1,
            )


def iter_nodes(trees, node):
    """Yield the same tuples as `reference_build_tree`, from `TreeArrays`."""
    yield trees.feature[node], trees.threshold[node], trees.gain[node], *trees.node_statistics[node]
    if trees.feature[node] >= 0:
        for child_offset in 0, 1:
            yield from iter_nodes(trees, trees.left_child[node] + child_offset)


def route_from_roots(trees, features):
    nodes = np.repeat(trees.roots[:, None], len(features), axis=1)
    trees.route_samples(features, nodes)
    return nodes


@pytest.mark.parametrize("criterion", CLASS_CRITERIA)
@pytest.mark.parametrize("n_thresholds", [0, 1, 4])
@pytest.mark.parametrize(("n_features", "min_samples_leaf"), [(5, 1), (3, 4)])
def test_build_trees_matches_reference(
    strategy, criterion, n_thresholds, n_features, min_samples_leaf
):
    config = SplitConfig(CLASS_CRITERIA[criterion], n_features, n_thresholds, min_samples_leaf)
    trees = strategy.build_tree(config, seed=5)
    expected = list(reference_build_tree(strategy, np.arange(70), 5, config))
    assert len(trees.feature) == len(expected) > 5
    assert_allclose(list(iter_nodes(trees, 0)), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("n_thresholds", [0, 30])
def test_find_splits_breaks_ties_by_lowest_feature(n_thresholds):
    strategy = TabularStrategy(
        [[5, 0, 0, 9], [5, 0, 0, 9], [5, 1, 1, 2], [5, 1, 1, 2]], [0, 0, 1, 1]
    )
    assert strategy.build_tree(SplitConfig(GINI, 4, n_thresholds)).feature.tolist() == [
        1,
        LEAF,
        LEAF,
    ]


def test_find_splits_breaks_ties_by_lowest_threshold():
    assert (
        TabularStrategy([[0], [1], [2], [3]], [0, 1, 1, 0])
        .build_tree(SplitConfig(GINI, 1))
        .threshold[0]
        == 0.5
    )


@pytest.mark.parametrize("n_thresholds", [0, 8])
@pytest.mark.parametrize(
    "values", [(1 + 2**-23, 1 + 2**-22), (-3e38, 3e38), (3e38, 3.2e38), (0, 1e-45)]
)
def test_find_splits_separates_any_two_floats(values, n_thresholds):
    strategy = TabularStrategy(np.transpose([values]), [0, 1])
    trees = strategy.build_tree(SplitConfig(GINI, 1, n_thresholds))
    assert route_from_roots(trees, strategy.features).tolist() == [[1, 2]]


@pytest.mark.parametrize("n_thresholds", [0, 8])
@pytest.mark.parametrize("values", [[3, 3, 3, 3], [0, 0, 1, 1]])
def test_build_trees_without_positive_gain_returns_leaf(values, n_thresholds):
    trees = TabularStrategy(np.transpose([values]), [0, 1, 0, 1]).build_tree(
        SplitConfig(GINI, 1, n_thresholds)
    )
    assert (trees.feature.tolist(), trees.left_child.tolist()) == ([LEAF], [-1])


@pytest.mark.parametrize("n_thresholds", [0, 8])
def test_min_samples_leaf_counts_samples_not_weights(strategy, n_thresholds):
    strategy.totals *= 100
    trees = strategy.build_tree(SplitConfig(GINI, 5, n_thresholds, min_samples_leaf=3))
    assert (
        np.bincount(route_from_roots(trees, strategy.features)[0])[trees.feature == LEAF].min() == 3
    )


def test_build_trees_splits_only_splittable_nodes(strategy):
    strategy.max_depth = 2
    assert len(strategy.build_tree(SplitConfig(GINI, 5)).feature) == 7


def test_draw_features_is_uniform_without_replacement():
    columns = draw_features(np.arange(4000, dtype=np.uint64), 7, 3).astype(int)
    assert (np.diff(columns) > 0).all()
    assert_allclose(np.bincount(columns.ravel()) / 4000, np.full(7, 3 / 7), atol=0.03)


def test_draw_thresholds_follows_node_distribution():
    features = np.r_[np.full(50, -7), np.linspace(0, 1, 99), 1e6].astype(np.float32)[:, None]
    config = SplitConfig(GINI, 1, n_thresholds=1000)
    thresholds = np.array(list_candidates(features, np.arange(50, 150), 0, config))[:, 1]
    assert 0 <= thresholds.min() < 0.1
    assert np.median(thresholds) == pytest.approx(0.5, abs=0.05)
    assert np.mean(thresholds > 1) < 0.05  # few thresholds fall between 1 and the outlier


def test_build_trees_in_batch_equals_concatenated_single_trees(strategy):
    config, seeds = SplitConfig(GINI, 2, n_thresholds=2), [3, 4, 5]
    roots = [np.arange(70), np.arange(70), np.array([*range(30), *range(20)])]
    batched = build_trees(strategy, roots, seeds, config)
    single_trees = [
        build_trees(strategy, [rows], [seed], config)
        for rows, seed in zip(roots, seeds, strict=True)
    ]
    concatenated = TreeArrays.concatenate(single_trees)
    for tree, single_tree in enumerate(single_trees):
        assert list(iter_nodes(batched, batched.roots[tree])) == list(iter_nodes(single_tree, 0))
        assert list(iter_nodes(concatenated, concatenated.roots[tree])) == list(
            iter_nodes(single_tree, 0)
        )
    assert list(iter_nodes(single_trees[0], 0)) != list(
        iter_nodes(single_trees[1], 0)
    )  # only their seeds differ
    assert_array_equal(concatenated.left_child == -1, concatenated.feature == LEAF)
    assert [a.dtype for a in astuple(concatenated)] == [a.dtype for a in astuple(batched)]


def test_frontier_contains_node_parent_and_tree_indices(strategy):
    trees = build_trees(strategy, [np.arange(40), np.arange(40, 70)], [0, 1], SplitConfig(GINI, 5))
    assert_array_equal(
        np.concatenate([f.nodes for f in strategy.frontiers]), range(len(trees.left_child))
    )
    for depth, frontier in enumerate(strategy.frontiers[1:], 1):
        assert frontier.depth == depth
        assert set(frontier.nodes - trees.left_child[frontier.parents]) == {0, 1}
        assert_array_equal(frontier.trees, frontier.samples[frontier.offsets[:-1]] >= 40)


def test_refined_node_continues_with_finer_samples():
    class RefiningStrategy(TabularStrategy):
        def refine_nodes(self, frontier, unsplit):
            is_refined = unsplit & (frontier.samples[frontier.offsets[:-1]] == 1)
            return Refinement(
                3 * is_refined, np.arange(2, 2 + 3 * is_refined.sum(), dtype=np.int32)
            )

    strategy = RefiningStrategy([[0], [10], [8], [12], [9]], [0, 1, 1, 0, 1])
    trees = build_trees(strategy, [np.array([0, 1])], [0], SplitConfig(GINI, 1))
    assert trees.feature.tolist() == [0, LEAF, TRANSITION, 0, LEAF, LEAF]
    assert trees.left_child.tolist() == [1, -1, 3, 4, -1, -1]
    assert trees.node_statistics[3:].tolist() == [[1, 2], [0, 2], [1, 0]]
    assert route_from_roots(trees, strategy.features).tolist() == [
        [1, 2, 2, 2, 2]
    ]  # stops at the transition


def test_route_samples_matches_reference(strategy):
    trees = build_trees(
        strategy, [np.arange(70)] * 3, [0, 1, 2], SplitConfig(GINI, 2, n_thresholds=2)
    )
    rng = np.random.default_rng(1)
    features = rng.choice(trees.threshold[trees.feature >= 0], (601, 5))  # many equal a threshold
    nodes = rng.integers(12, size=(3, 601), dtype=np.int32)  # arbitrary start nodes
    expected = nodes.copy()
    for (tree, sample), node in np.ndenumerate(nodes):
        while trees.feature[node] >= 0:
            is_right = features[sample, trees.feature[node]] > trees.threshold[node]
            node = trees.left_child[node] + is_right
        expected[tree, sample] = node
    trees.route_samples(features, nodes)
    assert_array_equal(nodes, expected)


def test_compute_importances_sums_to_total_impurity_decrease(strategy):
    trees = strategy.build_tree(SplitConfig(GINI, 5))
    expected = np.zeros(5)
    for feature, _, gain, *totals in iter_nodes(trees, 0):
        expected[feature] += gain * sum(totals)
    root = trees.node_statistics[0]
    assert_allclose(trees.compute_importances(5), expected, rtol=1e-5)
    assert expected.sum() == pytest.approx(root.sum() - root @ root / root.sum(), rel=1e-5)
    root_importances = trees.compute_importances(5, node_mask=np.arange(len(trees.left_child)) == 0)
    assert np.flatnonzero(root_importances).tolist() == [trees.feature[0]]
