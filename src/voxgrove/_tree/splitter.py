"""Selection of the split of each node, ``feature > threshold``."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree.criteria import compute_split_gain
from voxgrove._tree.frontier import Frontier
from voxgrove._tree.hash_rng import draw_uniform, hash_seed
from voxgrove._tree.tree import LEAF
from voxgrove._utils.jit import kernel

_GAIN_TOLERANCE = 1e-12  # gains that differ by less are tied, and the first candidate is kept
_FEATURE_KEY, _THRESHOLD_KEY = 2, 3  # the keys 0 and 1 derive the seeds of a node's children


class SplitConfig(NamedTuple):
    """Parameters of the split search."""

    criterion: int  # a value of `CRITERIA`
    n_features: int  # candidate features per node
    n_thresholds: int = 0  # random thresholds per feature; 0 evaluates every midpoint
    min_samples_leaf: int = 1  # minimum number of samples in each child


class LevelData(NamedTuple):
    """The input of the split search for the samples in a `Frontier`."""

    features: NDArray[np.float32]  # (n_rows, n_features)
    totals: NDArray[np.float32]  # (n_rows, n_totals): additive statistics, see `criteria`
    rows: NDArray[np.int32]  # (len(frontier.samples),): the row index of each sample
    splittable: NDArray[np.bool_]  # (n_nodes,): the nodes for which to search a split


def find_splits(
    frontier: Frontier, level: LevelData, node_totals: NDArray[np.float64], config: SplitConfig
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
    """Return the feature, threshold and gain of each node's best split, each of shape (n_nodes,).

    The feature is `LEAF` if no candidate has a positive gain. Ties select the lowest feature index.
    `node_totals` is the sum of ``level.totals`` over each node, of shape (n_nodes, n_totals).
    """
    features, totals, rows, splittable = level
    nodes = np.flatnonzero(splittable & (np.diff(frontier.offsets) >= 2 * config.min_samples_leaf))
    seeds, ranges = frontier.seeds[nodes], (frontier.offsets[nodes], frontier.offsets[nodes + 1])
    columns = draw_features(seeds, features.shape[1], config.n_features)
    node_data = features, totals, rows, *ranges, node_totals[nodes]
    settings = config.criterion, config.min_samples_leaf
    if config.n_thresholds:
        columns = np.repeat(columns, config.n_thresholds, axis=1)
        thresholds = draw_thresholds(features, rows, *ranges, seeds, columns)
        gains = _evaluate_thresholds(*node_data, columns, thresholds, *settings)
    else:
        thresholds, gains = _find_best_thresholds(*node_data, columns, *settings)

    best = np.argmax(gains >= gains.max(axis=1, keepdims=True) - _GAIN_TOLERANCE, axis=1)
    has_gain = gains[np.arange(len(nodes)), best] > _GAIN_TOLERANCE
    feature = np.full(len(frontier), LEAF, dtype=np.int32)
    threshold, gain = np.zeros((2, len(frontier)), dtype=np.float32)
    for result, candidates in (feature, columns), (threshold, thresholds), (gain, gains):
        result[nodes[has_gain]] = candidates[has_gain, best[has_gain]]
    return feature, threshold, gain


@kernel
def draw_features(seeds: NDArray[np.uint64], n_features: int, size: int) -> NDArray[np.uint32]:
    """Draw `size` distinct feature indices per node, in ascending order: shape (n_nodes, size)."""
    columns = np.empty((len(seeds), size), dtype=np.uint32)
    for node in range(len(seeds)):
        stream = hash_seed(seeds[node], _FEATURE_KEY)
        n_selected = 0
        for feature in range(n_features):  # Knuth's selection sampling
            if n_selected == size:
                break
            columns[node, n_selected] = feature
            n_selected += draw_uniform(stream, feature) * (n_features - feature) < size - n_selected
    return columns


@kernel
def draw_thresholds(
    features: NDArray[np.float32],
    rows: NDArray[np.int32],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    columns: NDArray[np.uint32],
) -> NDArray[np.float32]:
    """Draw a threshold for each of `columns`, between the values of two of the node's samples.

    The thresholds follow the density of the data, so they are robust to outliers, and they require
    no pass over the node to compute its range.
    """
    thresholds = np.empty(columns.shape, dtype=np.float32)
    for node in range(len(seeds)):
        stream = hash_seed(seeds[node], _THRESHOLD_KEY)
        start, size = starts[node], stops[node] - starts[node]
        for i in range(columns.shape[1]):
            first = int(draw_uniform(stream, 3 * i) * size)
            second = int(draw_uniform(stream, 3 * i + 1) * (size - 1))
            second += second >= first
            a = features[rows[start + first], columns[node, i]]
            b = features[rows[start + second], columns[node, i]]
            fraction = draw_uniform(stream, 3 * i + 2)
            thresholds[node, i] = _interpolate_threshold(min(a, b), max(a, b), fraction)
    return thresholds


@kernel
def _interpolate_threshold(low: np.float32, high: np.float32, fraction: float) -> np.float32:
    """Return a float32 in ``[low, high)``, even if the interpolated value rounds to `high`."""
    threshold = np.float32(low * (1 - fraction) + high * fraction)
    return threshold if low <= threshold < high else low


@kernel
def _evaluate_thresholds(
    features: NDArray[np.float32],
    totals: NDArray[np.float32],
    rows: NDArray[np.int32],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    node_totals: NDArray[np.float64],
    columns: NDArray[np.uint32],
    thresholds: NDArray[np.float32],
    criterion: int,
    min_samples_leaf: int,
) -> NDArray[np.float64]:
    """Return the gain of each (feature, threshold) pair, from one pass over a node's rows."""
    n_candidates, n_totals = columns.shape[1], totals.shape[1]
    gains = np.zeros(columns.shape)
    is_left = np.empty(n_candidates)
    n_left = np.empty(n_candidates)
    left = np.empty((n_totals, n_candidates))  # candidates last, so that the sums vectorize
    candidate_left = np.empty(n_totals)
    for node in range(len(starts)):
        node_columns, node_thresholds, parent = columns[node], thresholds[node], node_totals[node]
        n_left[:] = 0
        left[:] = 0
        for position in range(starts[node], stops[node]):
            row = np.uint32(rows[position])
            for i in range(n_candidates):
                is_left[i] = features[row, node_columns[i]] <= node_thresholds[i]
            for i in range(n_candidates):
                n_left[i] += is_left[i]
            for k in range(n_totals):
                total = totals[row, k]
                if total != 0:
                    for i in range(n_candidates):
                        left[k, i] += total * is_left[i]
        for i in range(n_candidates):
            if min_samples_leaf <= n_left[i] <= stops[node] - starts[node] - min_samples_leaf:
                for k in range(n_totals):
                    candidate_left[k] = left[k, i]
                gains[node, i] = compute_split_gain(criterion, candidate_left, parent)
    return gains


@kernel
def _find_best_thresholds(
    features: NDArray[np.float32],
    totals: NDArray[np.float32],
    rows: NDArray[np.int32],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    node_totals: NDArray[np.float64],
    columns: NDArray[np.uint32],
    criterion: int,
    min_samples_leaf: int,
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return the best threshold for each of `columns` and its gain, by exhaustive search."""
    thresholds = np.zeros(columns.shape, dtype=np.float32)
    gains = np.zeros(columns.shape)
    left = np.empty(totals.shape[1])
    for node in range(len(starts)):
        node_rows = rows[starts[node] : stops[node]]
        values = np.empty(len(node_rows), dtype=np.float32)
        for i in range(columns.shape[1]):
            for position in range(len(node_rows)):
                values[position] = features[node_rows[position], columns[node, i]]
            order = np.argsort(values)
            left[:] = 0
            for n_left in range(1, len(node_rows) - min_samples_leaf + 1):
                for k in range(len(left)):
                    left[k] += totals[node_rows[order[n_left - 1]], k]
                low, high = values[order[n_left - 1]], values[order[n_left]]
                if n_left >= min_samples_leaf and low < high:
                    gain = compute_split_gain(criterion, left, node_totals[node])
                    if gain > gains[node, i] + _GAIN_TOLERANCE:
                        thresholds[node, i] = _interpolate_threshold(low, high, 0.5)
                        gains[node, i] = gain
    return thresholds, gains
