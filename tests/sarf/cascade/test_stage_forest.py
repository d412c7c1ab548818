"""The structure and the traversal of fitted scale-transition forests."""

import copy
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._cache.disk_cache import Cache
from voxgrove._tree import LEAF, TRANSITION
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._cascade import stage_forest
from voxgrove.sarf._data.case_loader import LoadedCase, LoaderConfig
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.feature_sets import compute_features
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._prediction.probability_map import ProbabilityMap
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy


@pytest.fixture(scope="module")
def published(blobs):
    """The paper's forest on the first blob. With 50 thresholds, no useful split is missed."""
    model = SARFSegmenter.published(atlas=None, n_estimators=3, n_thresholds=50, random_state=0)
    return model.fit(blobs[0][:1], blobs[1][:1])


def list_children(hierarchy, scale, elements):
    offsets = hierarchy.child_offsets[scale]
    ranges = [np.arange(offsets[e], offsets[e + 1], dtype=np.int32) for e in elements]
    return np.concatenate(ranges)


def compute_feature_tables(context, forest):
    """Compute the features of every element at every scale that the forest uses."""
    return {
        scale: compute_features(
            ElementBatch(context, scale, context.hierarchy.list_elements(scale)),
            forest.feature_set,
            forest.feature_indices,
        )
        for scale in range(forest.stage.finest, forest.stage.coarsest + 1)
    }


def iter_nodes(context, forest, y_true):
    """Traverse a tree with the training case; yield each node, its scale and its histograms."""
    trees, tables, root_scale = (
        forest.trees,
        compute_feature_tables(context, forest),
        forest.stage.coarsest,
    )
    stack = [(trees.roots[0], root_scale, np.arange(len(tables[root_scale]), dtype=np.int32))]
    while stack:
        node, scale, elements = stack.pop()
        yield node, scale, context.hierarchy.compute_histograms(scale, elements, y_true, 3)
        feature, child = trees.feature[node], trees.left_child[node]
        if feature == TRANSITION:
            stack.append((child, scale - 1, list_children(context.hierarchy, scale, elements)))
        elif feature != LEAF:
            goes_right = tables[scale][elements, feature] > trees.threshold[node]
            stack += [
                (child, scale, elements[~goes_right]),
                (child + 1, scale, elements[goes_right]),
            ]


def reference_predict(context, forest, roots):
    """Traverse each tree with one voxel at a time; average the leaves' distributions and scales."""
    trees, hierarchy, tables = (
        forest.trees,
        context.hierarchy,
        compute_feature_tables(context, forest),
    )
    result = np.zeros((context.case.image.mask.size, 4))
    for rank, voxel in enumerate(hierarchy.voxels):
        ancestors = {1: rank}
        for scale in range(2, forest.stage.coarsest + 1):
            ancestors[scale] = (
                hierarchy.child_offsets[scale].searchsorted(ancestors[scale - 1], "right") - 1
            )
        for node in roots:
            scale = forest.stage.coarsest
            while (feature := trees.feature[node]) != LEAF:
                if feature == TRANSITION:
                    node, scale = trees.left_child[node], scale - 1
                else:
                    goes_right = tables[scale][ancestors[scale], feature] > trees.threshold[node]
                    node = trees.left_child[node] + goes_right
            result[voxel] += [
                *trees.node_statistics[node] / trees.node_statistics[node].sum(),
                scale,
            ]
    return result.reshape(*context.case.image.mask.shape, 4) / len(roots)


def make_context(cascade, context):
    hierarchy = Hierarchy.build(context.case.image, cascade.hierarchy_config)
    return StageContext(context.case, hierarchy, context.classes)


def test_published_trees_follow_transition_rule_of_paper(published, context, y_true):
    node_counts = Counter()
    for cascade in published.cascades_:
        (forest,) = cascade.forests
        for node, scale, histograms in iter_nodes(make_context(cascade, context), forest, y_true):
            class_counts = np.bincount(histograms.argmax(axis=1), minlength=3)
            # No supervoxel is discarded.
            assert_array_equal(forest.trees.node_statistics[node], class_counts)
            assert forest.node_values[node, -1] == scale
            if np.count_nonzero(class_counts) > 1:
                expected = "split"
            else:
                expected = "transition" if np.count_nonzero(histograms.sum(axis=0)) > 1 else "leaf"
            node_type = {LEAF: "leaf", TRANSITION: "transition"}.get(
                forest.trees.feature[node], "split"
            )
            assert node_type == expected
            node_counts[node_type, scale] += 1
    assert {scale for node_type, scale in node_counts if node_type == "transition"} == {
        2,
        3,
        4,
        5,
        6,
    }
    assert {scale for node_type, scale in node_counts if node_type == "leaf"} >= {1, 2, 3}


def test_published_trees_start_from_whole_image_and_have_pure_leaves(published, blobs):
    for cascade in published.cascades_:
        trees = cascade.forests[0].trees
        assert trees.node_statistics[0].sum() == 1
        assert np.count_nonzero(trees.node_statistics[trees.feature == LEAF], axis=1).max() == 1
    assert_array_equal(published.predict(blobs[0][:1])[0], blobs[1][0].array)


def test_published_trees_have_distinct_hierarchies(published, context):
    orders = {
        make_context(cascade, context).hierarchy.voxels.tobytes() for cascade in published.cascades_
    }
    assert len(orders) == sum(len(c.forests[0].trees.roots) for c in published.cascades_) == 3


def test_published_trees_use_features_of_paper(published):
    statistics = "median", "mirrored maximum"
    expected = {f"channel {channel}: {name}" for channel in (0, 1) for name in statistics}
    assert set(published.feature_importances_.index) == expected


def test_published_prediction_matches_reference(published, context, blobs):
    image = blobs[0][6]
    case = LoadedCase(image, "unseen", LoaderConfig(published.protocol_, None, Cache()))
    unseen, mask = StageContext(case, None, context.classes), case.image.mask
    expected = np.mean(
        [
            reference_predict(make_context(c, unseen), c.forests[0], [0])
            for c in published.cascades_
        ],
        0,
    )
    foreground = image.array.any(axis=3)
    assert_allclose(published.predict_proba([image])[0][foreground], expected[mask, :3], atol=1e-6)
    assert_allclose(published.predict_scale([image])[0][foreground], expected[mask, 3], atol=1e-6)


@pytest.mark.parametrize(("tree_mask", "n_threads"), [([1, 1, 1, 1, 1], 1), ([0, 1, 0, 1, 0], 2)])
def test_predict_elements_matches_reference(
    make_segmenter, blobs, context, monkeypatch, tree_mask, n_threads
):
    monkeypatch.setattr(stage_forest, "_BATCH_SIZE", 100)  # so that a scale takes several batches
    model = make_segmenter(stages=[(4, 1)], transitions="published", min_samples_leaf=1)
    (cascade,) = model.fit(blobs[0][1:3], blobs[1][1:3]).cascades_
    context, (forest,), tree_mask = (
        make_context(cascade, context),
        cascade.forests,
        np.array(tree_mask, bool),
    )
    roots, mask = context.hierarchy.list_elements(4), context.case.image.mask
    predictions = forest.predict_elements(context, roots, tree_mask, n_threads)
    proba_map = ProbabilityMap.from_predictions(predictions, context.hierarchy)
    expected = reference_predict(context, forest, forest.trees.roots[tree_mask])[mask]
    assert len(np.unique(expected[:, 3])) >= 3  # the trees stop at different scales
    assert_allclose(
        np.c_[proba_map.proba, proba_map.scale][proba_map.rows[mask]], expected, atol=1e-6
    )


def test_published_counts_each_case_once_at_root(blobs):
    model = SARFSegmenter.published(atlas=None, n_estimators=1, n_jobs=1, random_state=0)
    (forest,) = model.fit(blobs[0][:3], blobs[1][:3]).cascades_[0].forests
    assert_array_equal(forest.trees.node_statistics[0], [3, 0, 0])


@pytest.mark.parametrize("stage_index", [0, -1])
@pytest.mark.parametrize("change", ["renamed", "shifted", "out of range"])
def test_predict_with_mismatched_feature_names_raises(model, blobs, stage_index, change):
    (cascade,), model = model.cascades_, copy.copy(model)
    forests = list(cascade.forests)
    indices, names = forests[stage_index].feature_indices, forests[stage_index].feature_names
    fields = {
        "renamed": {"feature_names": (*names[:-1], "unknown")},
        "shifted": {"feature_indices": indices + 1},
        "out of range": {"feature_indices": np.r_[indices[:-1], 2**20]},
    }
    forests[stage_index] = replace(forests[stage_index], **fields[change])
    model.cascades_ = [replace(cascade, forests=tuple(forests))]
    with pytest.raises(
        ValueError, match=r"Feature \d+ of features='context_v2' .* model expects '"
    ):
        model.predict(blobs[0][6:])


def test_predict_checks_feature_names_once_per_stage_and_case(model, blobs, monkeypatch):
    list_names = Mock(wraps=stage_forest.list_feature_names)
    monkeypatch.setattr(stage_forest, "list_feature_names", list_names)
    monkeypatch.setattr(stage_forest, "_BATCH_SIZE", 100)
    model.predict(blobs[0][5:])
    assert list_names.call_count == 2 * len(model.cascades_[0].forests)
