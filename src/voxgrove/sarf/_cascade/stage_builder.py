"""Fitting of one stage's forest: feature selection, then tree construction."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import TreeArrays, derive_seed
from voxgrove._utils.executors import ThreadExecutor, map_threads
from voxgrove.sarf._cascade.sampling import Stage
from voxgrove.sarf._cascade.stage_forest import StageForest
from voxgrove.sarf._cascade.tree_builder import MultiscaleSamples, ScaleTransitionTreeBuilder
from voxgrove.sarf._config import CascadeConfig

_N_SELECTION_TREES = 4
_SELECTION_SAMPLE_FRACTION = 0.5  # of max_samples
_SELECTION_MIN_SAMPLES_LEAF = 20
_SELECTION_SEED_KEY, _TREE_SEED_KEY = range(2)


class StageTrainingSet(NamedTuple):
    """The training samples of one stage, with all features of the feature set.

    `in_bag_mask`, of shape (n_trees, n_roots), is True where a tree may train on a root element.
    """

    stage: Stage
    feature_names: list[str]
    samples_by_case: list[MultiscaleSamples]
    in_bag_mask: NDArray[np.bool_]


def fit_stage_forest(
    training_set: StageTrainingSet,
    config: CascadeConfig,
    seed: int,
    executor: ThreadExecutor,
    on_progress: Callable[[], object],
) -> StageForest:
    """Fit each tree on a subsample of its in-bag roots, and call `on_progress` after each.

    ``training_set.samples_by_case`` is cleared, to free the features that were not selected.
    """
    stage, feature_names, samples_by_case, in_bag_mask = training_set
    n_cases = len(samples_by_case)
    indices = _select_features(training_set, config, seed, executor.n_threads)
    samples = MultiscaleSamples.concatenate(samples_by_case, indices)
    samples_by_case.clear()
    roots = np.flatnonzero(samples.scales == stage.coarsest)
    n_roots = config.max_samples * len(roots) / np.count_nonzero(samples.scales == stage.finest)
    n_roots = np.maximum(n_roots, n_cases)  # one root may be a whole case

    def subsample_roots(seed: int, is_in_bag: NDArray[np.bool_]) -> NDArray[np.intp]:
        in_bag = roots[is_in_bag]
        if n_roots >= len(in_bag):
            return in_bag
        return np.sort(np.random.default_rng(seed).choice(in_bag, ceil(n_roots), replace=False))

    builder = ScaleTransitionTreeBuilder(
        samples, config.transition, config.split, config.max_features
    )
    seeds = [derive_seed(seed, _TREE_SEED_KEY, index) for index in range(config.n_trees)]
    roots_by_tree = map(subsample_roots, seeds, in_bag_mask)
    results = executor.map(builder.build_tree, roots_by_tree, seeds, on_progress=on_progress)
    trees = TreeArrays.concatenate([tree for tree, _ in results])
    proba = trees.node_statistics / trees.node_statistics.sum(axis=1, keepdims=True)
    node_values = np.column_stack((proba, np.concatenate([scales for _, scales in results])))
    names = tuple(feature_names[index] for index in indices)
    return StageForest(trees, node_values, stage, config.feature_set, indices, names)


def _select_features(
    training_set: StageTrainingSet, config: CascadeConfig, seed: int, n_threads: int
) -> NDArray[np.int64]:
    """Return the indices of the features with the highest gain in small trees at the finest scale.

    Features that help on anatomy cause overfitting on lesions, and vice versa. Dropping the
    uninformative ones improves accuracy, and prediction does not have to compute them.
    """
    stage, feature_names, cases, _ = training_set
    if config.n_selected_features >= len(feature_names):
        return np.arange(len(feature_names))
    finest_rows = [(case, np.flatnonzero(case.scales == stage.finest)) for case in cases]
    n_rows = sum(len(rows) for _, rows in finest_rows)
    step = max(1, round(n_rows / (_SELECTION_SAMPLE_FRACTION * config.max_samples)))
    min_samples_leaf = min(_SELECTION_MIN_SAMPLES_LEAF, 1 + n_rows // 200)
    split = config.split._replace(min_samples_leaf=min_samples_leaf)

    def compute_gains(tree_index: int) -> NDArray[np.float64]:
        samples = MultiscaleSamples.concatenate(
            [case.take(rows[tree_index % step :: step]) for case, rows in finest_rows]
        )
        builder = ScaleTransitionTreeBuilder(samples, config.transition, split, config.max_features)
        tree_seed = derive_seed(seed, _SELECTION_SEED_KEY, tree_index)
        tree, _ = builder.build_tree(np.arange(len(samples.scales)), tree_seed)
        return tree.compute_importances(len(feature_names))

    gains = np.sum(map_threads(compute_gains, range(_N_SELECTION_TREES), min(n_threads, 2)), axis=0)
    return np.sort(np.argsort(-gains, kind="stable")[: int(config.n_selected_features)])
