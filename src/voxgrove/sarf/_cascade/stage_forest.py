"""The fitted forest of one stage: traversal with scale transitions, and feature importances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from voxgrove._tree import TRANSITION, TreeArrays
from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove._utils.jit import kernel
from voxgrove.sarf._cascade.sampling import Stage
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.feature_sets import compute_features, list_feature_names
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._prediction.probability_map import ElementPredictions

_BATCH_SIZE = 8192  # elements: fits in the CPU cache, and amortizes the Python overhead
_MAX_PENDING_BATCHES = 32  # per scale

_Batch = tuple[NDArray[np.int32], NDArray[np.int32]]  # elements, and their node in each tree


@dataclass(frozen=True)
class StageForest:
    """Scale-transition trees with a common root scale and common features.

    Attributes
    ----------
    node_values : ndarray of shape (n_nodes, n_classes + 1)
        Each node's class distribution, then its scale.
    feature_set : str
        A key of `FEATURE_SETS`.
    feature_indices, feature_names : of length n_features
        The selected features of `feature_set`, in ascending order of index.
    """

    trees: TreeArrays
    node_values: NDArray[np.float32]
    stage: Stage
    feature_set: str
    feature_indices: NDArray[np.int64]
    feature_names: tuple[str, ...]

    def check_feature_names(self, context: StageContext) -> None:
        """Raise ValueError unless `feature_indices` selects `feature_names` in `context`."""
        computed_names = dict(enumerate(list_feature_names(context, self.feature_set)))
        for index, name in zip(self.feature_indices.tolist(), self.feature_names, strict=True):
            if computed_names.get(index) != name:
                raise ValueError(
                    f"Feature {index} of features={self.feature_set!r} is "
                    f"{computed_names.get(index)!r}; the model expects {name!r}. The model is "
                    "corrupted, or was fitted with an incompatible version of voxgrove."
                )

    def predict_elements(
        self,
        context: StageContext,
        elements: NDArray[np.int32],
        tree_mask: NDArray[np.bool_] | slice = slice(None),
        n_threads: int = 1,
    ) -> list[ElementPredictions]:
        """Classify `elements` of the root scale. Call `check_feature_names` on `context` first."""
        roots = self.trees.roots[tree_mask]
        nodes = np.broadcast_to(roots[:, None], (len(roots), len(elements)))
        batches = _split_into_batches(elements, nodes)
        predictions = self._iter_predictions(context, self.stage.coarsest, batches, n_threads)
        return sorted(predictions, key=lambda p: -p.scale)  # coarse to fine

    def _iter_predictions(
        self, context: StageContext, scale: int, batches: list[_Batch], n_threads: int
    ) -> Iterator[ElementPredictions]:
        """Traverse depth first, because the nodes of all children of an image take gigabytes."""
        traverse = partial(self._traverse_scale, context, scale)
        for group in split_into_slices(len(batches), _MAX_PENDING_BATCHES):
            child_batches = []
            for predictions, children, nodes in map_threads(traverse, batches[group], n_threads):
                yield predictions
                child_batches += _split_into_batches(children, nodes)
            yield from self._iter_predictions(context, scale - 1, child_batches, n_threads)

    def _traverse_scale(
        self, context: StageContext, scale: int, batch: _Batch
    ) -> tuple[ElementPredictions, NDArray[np.int32], NDArray[np.int32]]:
        """Route a `batch` of elements from their nodes (n_trees, n_elements) within one scale.

        Return the predictions for the elements that reach a leaf in every tree, the children of
        the other elements, and the nodes at which those children continue.
        """
        elements, nodes = batch[0], batch[1].copy()
        element_batch = ElementBatch(context, scale, elements)
        features = compute_features(element_batch, self.feature_set, self.feature_indices)
        self.trees.route_samples(features, nodes)
        is_refined = _apply_transitions(self.trees.feature, self.trees.left_child, nodes)
        finished, refined = np.flatnonzero(~is_refined), np.flatnonzero(is_refined)
        values = _average_leaves(self.node_values, nodes, finished)
        predictions = ElementPredictions(scale, elements[finished], values)
        if not len(refined):
            return predictions, elements[:0], nodes[:, :0]
        children, n_children = context.hierarchy.get_children(scale, elements[refined])
        return predictions, children, nodes.take(np.repeat(refined, n_children), axis=1)


def compute_scale_importances(forests: Sequence[StageForest]) -> pd.DataFrame:
    """Return the gain fraction per feature (rows) and scale (columns); forests weigh equally."""
    tables = []
    for forest in forests:
        names, scales = forest.feature_names, range(forest.stage.finest, forest.stage.coarsest + 1)
        masks = [forest.node_values[:, -1] == scale for scale in scales]
        gains = np.transpose([forest.trees.compute_importances(len(names), m) for m in masks])
        tables.append(pd.DataFrame(gains / (gains.sum() or 1), list(names), scales))
    table = pd.concat(tables).groupby(level=0).sum().sort_index(axis=1)
    table = table.loc[table.sum(axis=1).sort_values(ascending=False, kind="stable").index]
    return table.rename_axis(index="feature", columns="scale") / (table.to_numpy().sum() or 1)


def _split_into_batches(elements: NDArray[np.int32], nodes: NDArray[np.int32]) -> list[_Batch]:
    return [(elements[s], nodes[:, s]) for s in split_into_slices(len(elements), _BATCH_SIZE)]


@kernel
def _apply_transitions(
    feature: NDArray[np.int32], left_child: NDArray[np.int32], nodes: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """Replace transition `nodes` by their child. Return a mask of the elements that had any."""
    is_refined = np.zeros(nodes.shape[1], dtype=np.bool_)
    for node_indices in nodes:
        for i in range(len(node_indices)):
            if feature[np.uint32(node_indices[i])] == TRANSITION:
                node_indices[i], is_refined[i] = left_child[node_indices[i]], True
    return is_refined


@kernel
def _average_leaves(
    node_values: NDArray[np.float32], nodes: NDArray[np.int32], elements: NDArray[np.int64]
) -> NDArray[np.float32]:
    sums = np.zeros((len(elements), node_values.shape[1]), dtype=np.float32)
    for node_indices in nodes:
        for i in range(len(elements)):
            leaf = np.uint32(node_indices[np.uint64(elements[i])])
            for k in range(node_values.shape[1]):
                sums[i, k] += node_values[leaf, k]
    return sums / np.float32(len(nodes))
