"""The conditions under which a node splits, refines or becomes a leaf."""

import numpy as np
import pytest

from voxgrove._tree import CRITERIA, LEAF, TRANSITION, SplitConfig
from voxgrove.sarf._cascade.tree_builder import (
    MultiscaleSamples,
    ScaleTransitionTreeBuilder,
    TransitionRule,
)
from voxgrove.sarf._config import TRANSITION_RULES


def build_tree(histograms, values, rule):
    """Return the node features of a tree on supervoxels with `values`; a voxel's is its class."""
    histograms = np.array(histograms)
    n, sizes = len(histograms), histograms.sum(axis=1)
    classes = np.concatenate([np.repeat([0, 1], row) for row in histograms])
    zeros = np.zeros_like(classes)
    samples = MultiscaleSamples(
        features=np.r_[values, classes].astype(np.float32)[:, None],
        histograms=np.r_[histograms, np.eye(2)[classes]].astype(np.float32),
        scales=np.r_[np.full(n, 2), zeros + 1].astype(np.int8),
        child_row_offsets=np.r_[n - np.arange(n) + sizes.cumsum() - sizes, zeros].astype(np.int32),
        n_children=np.r_[sizes, zeros].astype(np.int32),
    )
    builder = ScaleTransitionTreeBuilder(samples, rule, SplitConfig(CRITERIA["entropy"], 1))
    return builder.build_tree(np.arange(n), seed=0)[0].feature.tolist()


def test_builder_refines_impure_node_without_useful_split():
    assert build_tree([[3, 0], [0, 3]], [5, 5], TRANSITION_RULES["published"]) == [
        TRANSITION,
        0,
        LEAF,
        LEAF,
    ]


def test_builder_breaks_supervoxel_ties_toward_lowest_class():
    assert build_tree([[2, 2], [3, 0]], [1, 2], TRANSITION_RULES["published"])[0] == TRANSITION
    assert build_tree([[2, 2], [0, 3]], [1, 2], TRANSITION_RULES["published"])[0] == 0


@pytest.mark.parametrize(
    ("histograms", "expected"),
    [
        ([[50, 1], [49, 0]], TRANSITION),  # the error is small, but it is all of a class
        ([[50, 2], [0, 9]], 0),  # a split can remove most of it
        ([[50, 4], [0, 9]], TRANSITION),  # too much of it is within a supervoxel
    ],
)
def test_builder_with_early_rule_refines_by_within_supervoxel_error(histograms, expected):
    rule = TransitionRule(
        count_supervoxels=False, tolerance=0.02, within_supervoxel_error_fraction=0.25
    )
    assert build_tree(histograms, [1, 2], rule)[0] == expected


def test_builder_tolerates_negligible_fraction_of_common_class():
    rule = TransitionRule(
        count_supervoxels=False, tolerance=0.02, within_supervoxel_error_fraction=0.25
    )
    assert list(build_tree([[99, 1], [0, 90]], [1, 2], rule)) == [0, LEAF, LEAF]
