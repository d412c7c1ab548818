"""Scale-transition trees: SARF's growth strategy for the shared tree builder."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import (
    Frontier,
    GrowthStrategy,
    LevelData,
    Refinement,
    SplitConfig,
    TreeArrays,
    build_trees,
    compute_offsets,
    expand_ranges,
    sum_segments,
)

_MIN_RELATIVE_CLASS_FRACTION = 0.05  # a class is negligible up to this times its root fraction


class MultiscaleSamples(NamedTuple):
    """Training elements of several scales, one per row. The children of a row are contiguous.

    Attributes
    ----------
    features : ndarray of shape (n_rows, n_features)
    histograms : ndarray of shape (n_rows, n_classes)
        The weighted number of voxels of each class.
    scales, child_row_offsets, n_children : ndarray of shape (n_rows,)
        The first child of row i is row ``i + child_row_offsets[i]``. The finest scale has none.
    """

    features: NDArray[np.float32]
    histograms: NDArray[np.float32]
    scales: NDArray[np.int8]
    child_row_offsets: NDArray[np.int32]
    n_children: NDArray[np.int32]

    @classmethod
    def concatenate(cls, parts: Sequence[Self], columns: NDArray[np.int64] | None = None) -> Self:
        """Concatenate the rows of `parts`, with all features or only `columns`."""
        if columns is not None and len(columns) < parts[0].features.shape[1]:
            parts = [part._replace(features=part.features.take(columns, axis=1)) for part in parts]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: NDArray[np.intp]) -> "MultiscaleSamples":
        """Return `rows`, which must have no children."""
        fields: list[NDArray] = [field[rows] for field in self]
        return MultiscaleSamples(*fields)


@dataclass(frozen=True)
class TransitionRule:
    """The class counts that a node uses, and the condition for a transition to the next scale.

    A node's *error* is the fraction of its voxels that are not of its majority class. No split at
    the current scale can remove the part of the error that is within supervoxels.

    Attributes
    ----------
    count_supervoxels : bool
        Whether splits and leaves count each supervoxel once, for its majority class, as in the
        paper. Otherwise they count voxels.
    tolerance : float
        A node with at most this error becomes a leaf, if each of its minority classes is also much
        rarer than at the root. Otherwise a small lesion would be within tolerance at the root.
    within_supervoxel_error_fraction : float
        A node is refined once this fraction of its error is within supervoxels. With ``inf``, as in
        the paper, it is refined only when it has one class or no split with positive gain.
    """

    count_supervoxels: bool
    tolerance: float
    within_supervoxel_error_fraction: float


class ScaleTransitionTreeBuilder:
    """Thread-safe builder of trees on `samples`. A node draws `max_features` of the features."""

    def __init__(
        self,
        samples: MultiscaleSamples,
        transition: TransitionRule,
        split: SplitConfig,
        max_features: float = 1.0,
    ) -> None:
        self.samples, self.transition = samples, transition
        self.split = split._replace(n_features=ceil(max_features * samples.features.shape[1]))
        self.counts = histograms = samples.histograms
        errors = histograms.sum(axis=1) - histograms.max(axis=1)
        self.histograms_and_errors = np.column_stack((histograms, errors))
        if transition.count_supervoxels:
            self.counts = np.eye(histograms.shape[1], dtype=np.float32)[histograms.argmax(axis=1)]

    def build_tree(
        self, roots: NDArray[np.integer], seed: int
    ) -> tuple[TreeArrays, NDArray[np.int8]]:
        """Return a tree built on the rows `roots` of the coarsest scale, and each node's scale."""
        strategy = _ScaleTransitionStrategy(self)
        return build_trees(strategy, [roots], [seed], self.split), np.concatenate(strategy.scales)


class _ScaleTransitionStrategy(GrowthStrategy):
    """The state of one tree under construction."""

    def __init__(self, builder: ScaleTransitionTreeBuilder) -> None:
        self.builder = builder
        self.scales: list[NDArray[np.int8]] = []

    def prepare_level(self, frontier: Frontier) -> LevelData:
        builder, samples, rule = self.builder, self.builder.samples, self.builder.transition
        first_rows = frontier.samples[frontier.offsets[:-1]]  # all rows of a node have one scale
        self.scales.append(samples.scales[first_rows])

        sums = sum_segments(builder.histograms_and_errors, frontier.samples, frontier.offsets)
        histograms, within_supervoxel_error = sums[:, :-1], sums[:, -1]
        weight = histograms.sum(axis=1)
        error = weight - histograms.max(axis=1)
        if frontier.depth == 0:
            self.negligible_fractions = _MIN_RELATIVE_CLASS_FRACTION * (histograms[0] / weight[0])
        is_negligible = histograms <= self.negligible_fractions * weight[:, None]
        is_negligible[np.arange(len(weight)), histograms.argmax(axis=1)] = True
        is_impure = (error > rule.tolerance * weight) | ~is_negligible.all(axis=1)
        self.is_refinable = is_impure & (samples.n_children[first_rows] > 0)
        should_refine = within_supervoxel_error / rule.within_supervoxel_error_fraction >= error
        is_splittable = is_impure & ~(self.is_refinable & should_refine)
        if rule.count_supervoxels:
            counts = sum_segments(builder.counts, frontier.samples, frontier.offsets)
            is_splittable &= np.count_nonzero(counts, axis=1) > 1
        return LevelData(samples.features, builder.counts, frontier.samples, is_splittable)

    def refine_nodes(self, frontier: Frontier, unsplit: NDArray[np.bool_]) -> Refinement:
        samples = self.builder.samples
        n_parents = np.diff(frontier.offsets) * (unsplit & self.is_refinable)
        parents = frontier.samples[expand_ranges(frontier.offsets[:-1], n_parents)]
        n_children = samples.n_children[parents]
        sizes = np.diff(compute_offsets(n_children)[compute_offsets(n_parents)])
        children = expand_ranges(parents + samples.child_row_offsets[parents], n_children)
        return Refinement(sizes, children)
