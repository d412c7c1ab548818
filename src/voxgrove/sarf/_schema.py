"""The stored form of a segmenter, with checks of every value that a kernel uses as an index."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import check_affine
from voxgrove._imaging.schema import PreprocessorSchema, TrainingRangeSchema
from voxgrove._tree import TRANSITION
from voxgrove._tree.schema import TreesSchema
from voxgrove._utils.limits import MAX_CLASSES
from voxgrove._utils.records import Schema, check_array_bounds, check_condition, serialize_record
from voxgrove.sarf._atlas.priors import Atlas
from voxgrove.sarf._atlas.registration import RegistrationImage
from voxgrove.sarf._cascade.model import Cascade
from voxgrove.sarf._cascade.sampling import Stage
from voxgrove.sarf._cascade.stage_forest import StageForest
from voxgrove.sarf._features.feature_sets import FEATURE_SETS
from voxgrove.sarf._prediction.decision_rule import DecisionRule
from voxgrove.sarf._prediction.prediction import SegmentationModel
from voxgrove.sarf._supervoxels.hierarchy import MAX_SCALE, HierarchyConfig, get_min_spacing

# The keys that version 2 added, and the values that select the behavior of version 1.
_VERSION_1_VALUES: dict[str, Any] = {
    "reference_axes": None,
    "impute_missing": False,
    "bias_channels": [],
    "feature_scale": 1,
    "min_extent": [],
    "max_distances": [],
    "training_range": None,
    "segment_values": None,
}


class _TemplateSchema(Schema, runtime_class=RegistrationImage):
    maps: NDArray[np.float32]
    spacing: NDArray[np.float64]
    origin: NDArray[np.float64]
    to_world: NDArray[np.float64]
    size: float
    has_outline: Annotated[bool, "has_foreground_mask"]

    def validate(self) -> None:
        _check_maps(self.maps, self.to_world, 2, "template")
        check_array_bounds(self.spacing, "template.spacing", (3,), 1e-3, 1e3)
        check_array_bounds(self.origin, "template.origin", (3,), -1e3, 1e3)
        check_condition(1e-3 < self.size < 1e6 and self.to_runtime().mask.any(), "template.size")


class AtlasSchema(Schema, runtime_class=Atlas):
    """A template and its priors."""

    names: tuple[str, ...]
    template: _TemplateSchema
    maps: NDArray[np.float16]
    affine: NDArray[np.float64]

    def validate(self) -> None:
        """Check that there is one map per name."""
        _check_maps(self.maps, self.affine, len(self.names), "atlas")


def _check_maps(maps: NDArray, affine: NDArray[np.float64], n_maps: int, name: str) -> None:
    check_condition(maps.ndim == 4 and maps.size, f"{name}.maps", "must be a non-empty 4D array")
    check_array_bounds(maps, f"{name}.maps", (*maps.shape[:3], n_maps), -1.001, 1.001)
    check_array_bounds(check_affine(affine, name), f"{name}.affine", (4, 4), -1e6, 1e6)


class _StageSchema(Schema, runtime_class=Stage):
    coarsest: int
    finest: int


class _ForestSchema(Schema, runtime_class=StageForest):
    trees: TreesSchema
    values: Annotated[NDArray[np.float32], "node_values"]
    stage: _StageSchema
    pool: Annotated[str, "feature_set"]
    columns: Annotated[NDArray[np.int64], "feature_indices"]
    names: Annotated[tuple[str, ...], "feature_names"]

    def validate(self) -> None:
        trees, n_features = self.trees, len(self.names)
        check_condition(self.pool in FEATURE_SETS and n_features, "forest.pool")
        check_array_bounds(self.columns, "forest.columns", (n_features,), 0, 2**20)
        check_condition(np.diff(self.columns) > 0, "forest.columns", "must be ascending")
        check_condition(trees.feature < n_features, "trees.feature", f"must be < {n_features}")
        n_nodes, n_classes = trees.totals.shape
        check_array_bounds(self.values, "forest.values", (n_nodes, n_classes + 1), 0)
        proba, scales = self.values[:, :-1], self.values[:, -1]
        check_condition(abs(proba.sum(axis=1) - 1) < 1e-4, "forest.values", "must sum to 1")
        # A transition below the finest scale would index the children of a voxel.
        parents, children = trees.to_runtime().list_edges()
        is_transition = trees.feature[parents] == TRANSITION
        check_condition(scales[trees.roots] == self.stage.coarsest, "the scale of a root")
        check_condition(scales[children] == scales[parents] - is_transition, "the scale of a node")
        check_condition(scales >= self.stage.finest, "the scale of a node")


class _HierarchyConfigSchema(Schema, runtime_class=HierarchyConfig):
    sizes: Annotated[tuple[float, ...], "widths"]
    compactness: float
    seed: int
    n_iterations: tuple[int, int]

    def validate(self) -> None:
        check_condition(0 < len(self.sizes) < MAX_SCALE, "partition.sizes")
        check_condition(self.compactness >= 1e-3 and 0 <= self.seed < 2**64, "partition")
        check_array_bounds(np.array(self.n_iterations), "partition.n_iterations", (2,), 1, 10)


class _CascadeSchema(Schema, runtime_class=Cascade):
    partition: Annotated[_HierarchyConfigSchema, "hierarchy_config"]
    forests: tuple[_ForestSchema, ...]
    smooth: Annotated[bool, "apply_smoothing"]

    def validate(self) -> None:
        check_condition(len(self.forests), "cascade.forests", "is empty")
        n_scales = len(self.partition.sizes) + 1
        for stage in (forest.stage for forest in self.forests):
            check_condition(1 <= stage.finest <= stage.coarsest <= n_scales, "forest.stage")


class _DecisionRuleSchema(Schema, runtime_class=DecisionRule):
    weights: Annotated[NDArray[np.float32], "class_weights"]
    min_share: Annotated[float, "min_component_fraction"]
    max_distances: tuple[float, ...]


class ModelSchema(Schema, runtime_class=SegmentationModel):
    """The fitted state that prediction needs."""

    protocol: Annotated[PreprocessorSchema, "preprocessor"]
    atlas: AtlasSchema | None
    classes: NDArray[np.int64]
    cascades: list[_CascadeSchema]
    decision: Annotated[_DecisionRuleSchema, "decision_rule"]
    training_range: TrainingRangeSchema | None
    segment_values: dict[str, int] | None

    def validate(self) -> None:
        """Check that all records agree on the classes, the dimensions and the spacing."""
        n_classes, min_spacing = len(self.classes), get_min_spacing(self.protocol.to_runtime())
        check_array_bounds(self.classes, "classes", (n_classes,))
        check_condition(2 <= n_classes <= MAX_CLASSES, "classes")
        check_condition(self.classes[1:] > self.classes[:-1], "classes", "must be ascending")
        check_array_bounds(self.decision.weights, "decision.weights", (n_classes,), 1e-6, 1e6)
        check_condition(0 <= self.decision.min_share <= 1, "decision.min_share")
        if distances := self.decision.max_distances:
            check_array_bounds(
                np.array(distances), "decision.max_distances", (n_classes,), 0, np.inf
            )
        check_condition(self.atlas is None or self.protocol.n_dims == 3, "atlas", "needs n_dims=3")
        if self.training_range:
            self.training_range.check_statistics(len(self.protocol.channel_names))
        values = np.array(list((self.segment_values or {}).values()))
        check_array_bounds(values, "segment_values", values.shape, 1, 2**31 - 1)
        check_condition(len(self.cascades), "cascades", "is empty")
        for cascade in self.cascades:
            sizes = cascade.partition.sizes
            for level, size in enumerate(sizes, start=1):
                is_whole_image = size == np.inf and level == len(sizes)
                check_condition(is_whole_image or size == min_spacing * 2**level, "partition.sizes")
            for forest in cascade.forests:
                check_condition(forest.trees.totals.shape[1] == n_classes, "trees.totals")


class SegmenterSchema(Schema):
    """The record `state` of a `SARFSegmenter`."""

    model: ModelSchema
    oob_score: float


def serialize_for_fingerprint(model: SegmentationModel) -> Any:
    """Return plain data without unused keys, so that a version 1 model keeps its fingerprint."""

    def drop_unused_keys(data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        unused_keys = {key for key, value in _VERSION_1_VALUES.items() if data.get(key) == value}
        return {key: drop_unused_keys(item) for key, item in data.items() if key not in unused_keys}

    return drop_unused_keys(serialize_record(ModelSchema, model))
