"""Selection of the elements that a stage classifies, and sampling of its training rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import compute_offsets
from voxgrove._utils.executors import map_threads, split_into_slices
from voxgrove.sarf._cascade.tree_builder import MultiscaleSamples
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.feature_sets import compute_features
from voxgrove.sarf._features.kernels import compute_min_max
from voxgrove.sarf._features.stage_context import StageContext

# A later stage reclassifies an element if 1 - max(probabilities) exceeds the threshold. That for
# supervoxels is lower, because a small lesion may occupy one of 64 voxels.
_VOXEL_UNCERTAINTY_THRESHOLD, _SUPERVOXEL_UNCERTAINTY_THRESHOLD = 0.1, 0.01
_DISAGREEMENT_THRESHOLD = 0.05  # the probability that learned maps give another class
_BATCH_SIZE = 2**15


class Stage(NamedTuple):
    """The scale of a forest's roots, and the finest scale to which its trees may refine."""

    coarsest: int
    finest: int


def select_uncertain_elements(
    context: StageContext, stage: Stage, n_threads: int = 1
) -> NDArray[np.int32]:
    """Return the root elements to classify: all in the first stage, later the uncertain ones.

    Uncertainty in an element's neighborhood is included, so that a stage can move a boundary that
    the previous one predicted confidently. Voxels are selected by their supervoxel. A stage on
    supervoxels also selects those on which learned maps disagree with the previous stages.
    """
    hierarchy, scale = context.hierarchy, max(stage.coarsest, 2)
    elements = hierarchy.list_elements(scale)
    threshold = (
        _SUPERVOXEL_UNCERTAINTY_THRESHOLD if stage.finest > 1 else _VOXEL_UNCERTAINTY_THRESHOLD
    )

    def is_uncertain(batch: slice) -> NDArray[np.bool_]:
        maps, centroids = context.auto_context, hierarchy.points[scale][batch, :3].copy()
        # Transposed, because NumPy reductions over a short last axis are slow.
        proba = maps.proba_map.average_per_element(hierarchy, scale, elements[batch]).T.copy()
        smoothed = maps.grids[2].interpolate(centroids).T.copy()
        smoothed[0] = 1 - smoothed[0]
        is_selected = 1 - np.minimum(proba.max(axis=0), smoothed.max(axis=0)) > threshold
        if context.learned_maps is not None and stage.finest > 1:
            learned = context.learned_maps.grids[2].interpolate(centroids).T.copy()
            learned[0] = 1 - learned[0]
            is_selected |= 1 - (proba * learned).sum(axis=0) > _DISAGREEMENT_THRESHOLD
        return is_selected

    if not context.is_first_stage:
        batches = split_into_slices(len(elements), _BATCH_SIZE)
        elements = elements[np.concatenate(map_threads(is_uncertain, batches, n_threads))]
    return elements if stage.coarsest > 1 else hierarchy.get_children(2, elements)[0]


def sample_roots(
    context: StageContext,
    y_true: NDArray[np.int16],
    stage: Stage,
    n_samples: float,
    rng: np.random.Generator,
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Sample uncertain, labeled roots that contain about `n_samples` elements of `stage.finest`.

    Rare classes are oversampled. The returned importance weights correct for that.
    """
    hierarchy, elements = context.hierarchy, select_uncertain_elements(context, stage)
    histograms = hierarchy.compute_histograms(
        stage.coarsest, elements, y_true, len(context.classes)
    )
    has_class = np.ascontiguousarray(histograms.T > 0)
    inverse_frequency = (has_class / np.sqrt(has_class.sum(axis=1, keepdims=True) + 1)).max(axis=0)
    is_labeled = inverse_frequency > 0
    elements, probabilities = elements[is_labeled], inverse_frequency[is_labeled]

    n_coarsest, n_finest = map(hierarchy.count_elements, stage)
    n_requested = max(n_samples * n_coarsest / n_finest, 16)
    if n_requested >= len(elements):
        return elements, np.ones(len(elements))
    for _ in range(6):  # redistribute the inclusion probability that is clipped at 1
        probabilities = np.minimum(probabilities * (n_requested / probabilities.sum()), 1)
    is_sampled = rng.random(len(elements)) < probabilities
    return elements[is_sampled], 1 / probabilities[is_sampled]


def collect_samples(
    context: StageContext,
    y_true: NDArray[np.int16],
    stage: Stage,
    feature_set: str,
    roots: NDArray[np.int32],
    weights: NDArray[np.float64],
    voxel_weights: NDArray[np.float32] | None = None,
) -> MultiscaleSamples:
    """Compute the training rows of the weighted `roots`, then of their labeled descendants.

    An element's foreground counts are also multiplied by its maximum `voxel_weights` (x, y, z, 1).
    """
    hierarchy, n_classes = context.hierarchy, len(context.classes)
    elements, samples_by_scale = roots, []
    histograms = hierarchy.compute_histograms(stage.coarsest, roots, y_true, n_classes)
    for scale in range(stage.coarsest, stage.finest - 1, -1):
        batch = ElementBatch(context, scale, elements)
        weighted = (histograms * weights[:, None]).astype(np.float32)
        if voxel_weights is not None:
            weighted[:, 1:] *= compute_min_max(voxel_weights, batch.voxel_ranges)[:, 1:]
        n_rows, n_children = len(elements), np.zeros(len(elements), dtype=np.int32)
        if scale > stage.finest:
            children, sizes = hierarchy.get_children(scale, elements)
            histograms = hierarchy.compute_histograms(scale - 1, children, y_true, n_classes)
            labeled = histograms.sum(axis=1) > 0
            n_children = np.diff(compute_offsets(labeled)[compute_offsets(sizes)]).astype(np.int32)
            elements, histograms = children[labeled], histograms[labeled]
            weights = np.repeat(weights, n_children)
        offsets = (n_rows - np.arange(n_rows) + compute_offsets(n_children)[:-1]).astype(np.int32)
        features, scales = compute_features(batch, feature_set), np.full(n_rows, scale, np.int8)
        samples_by_scale.append(MultiscaleSamples(features, weighted, scales, offsets, n_children))
    return MultiscaleSamples.concatenate(samples_by_scale)
