"""The stored form of a deep forest. Layers are not stored, only their weights."""

import pickle
from typing import Annotated, Any

import numpy as np
from joblib.hashing import NumpyHasher
from numpy.typing import NDArray

from voxgrove._tree import LEAF
from voxgrove._tree.schema import TreesSchema
from voxgrove._utils.covariates import check_stored_encoder
from voxgrove._utils.records import Schema, check_array_bounds, check_condition, serialize_record
from voxgrove._utils.shift import ShiftDetectorSchema
from voxgrove.deepforest._data.augmentation import Augmentation
from voxgrove.deepforest._data.covariates import StandardizingEncoder
from voxgrove.deepforest._data.validation import Standardizer, resolve_channel_axis
from voxgrove.deepforest._encoders.backbones import MAX_INPUT_SIZE, BackboneState
from voxgrove.deepforest._encoders.views import VIEW_NAMES
from voxgrove.deepforest._objectives.base import ClassificationObjective, RegressionObjective
from voxgrove.deepforest._objectives.hazard_curve import HazardCurve
from voxgrove.deepforest._objectives.survival import SurvivalObjective

Weights = dict[str, NDArray[Any]]


class AugmentationSchema(Schema, runtime_class=Augmentation):
    """The parameter `augmentation`."""

    shift: float
    rotation: float
    zoom: float
    mirror: tuple[int, ...]
    intensity: float
    noise: float


class ClassificationSchema(Schema, runtime_class=ClassificationObjective):
    """The objective of a classifier."""

    n_classes: int
    undo_reweighting: bool


class _RegressionSchema(Schema, runtime_class=RegressionObjective):
    pass


class SurvivalSchema(Schema, runtime_class=SurvivalObjective):
    """The objective of a survival forest."""

    n_periods: int
    n_event_times: int


class HazardCurveSchema(Schema, runtime_class=HazardCurve):
    """The baseline hazard of a survival forest."""

    times: NDArray[np.float64]
    hazards: NDArray[np.float64]
    period_weights: NDArray[np.float64]
    is_coarse: bool

    def validate(self) -> None:
        """Check the values that do not depend on the objective."""
        check_array_bounds(self.times, "targets.times", (len(self.hazards),), 0)
        check_condition(np.diff(self.times) > 0, "targets.times", "must be strictly ascending")
        check_array_bounds(self.period_weights, "targets.period_weights", self.hazards.shape[1:], 0)
        check_condition(self.period_weights.any(), "targets.period_weights", "must not be all zero")


class _StandardizerSchema(Schema, runtime_class=Standardizer):
    sample_shape: tuple[int, ...]
    channel_axis: int | None
    mean: NDArray[np.float64]
    deviation: Annotated[NDArray[np.float64], "std"]

    def validate(self) -> None:
        check_condition(min(self.sample_shape, default=0) > 0, "standardizer.sample_shape")
        axis = resolve_channel_axis((1, *self.sample_shape), self.channel_axis)
        check_condition(axis == self.channel_axis, "standardizer.channel_axis")
        n_channels, *spatial_shape = self.to_runtime().output_shape
        shape = n_channels, *[1] * len(spatial_shape)
        check_array_bounds(self.mean, "standardizer.mean", shape, -1e300, 1e300)
        check_array_bounds(self.deviation, "standardizer.deviation", shape, 1e-300, 1e300)


class _CovariatesSchema(Schema, runtime_class=StandardizingEncoder):
    levels: Annotated[dict[str, float | list[str]], "encodings"]
    varying: Annotated[NDArray[np.bool_], "nonconstant_mask"]
    standardizer: _StandardizerSchema | None

    def validate(self) -> None:
        check_stored_encoder(self.levels, self.varying)
        shape = (0,) if self.standardizer is None else self.standardizer.sample_shape
        check_condition(shape == (self.varying.sum(),), "covariates.standardizer")


class _BackboneSchema(Schema, runtime_class=BackboneState):
    kind: Annotated[str, "class_name"]
    config: Annotated[str, "config_json"]
    weights: Weights
    side: Annotated[int, "input_size"]
    darkest: Annotated[NDArray[np.float32], "window_min"]
    span: Annotated[NDArray[np.float32], "window_width"]
    input_min: NDArray[np.float32]
    input_width: NDArray[np.float32]

    def validate(self) -> None:
        shape = max(1, len(self.input_min)), 1, 1
        check_array_bounds(self.input_min, "backbone.input_min", shape)
        check_array_bounds(self.input_width, "backbone.input_width", shape)


class ViewSchema(Schema):
    """The encoder of one view, and the statistics of its outputs."""

    batch_size: int
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]
    backbone: _BackboneSchema | None


class NetworksSchema(Schema):
    """The networks of one tree, with their weights stacked along a first axis.

    `nodes` and `trunk_of` contain the node index and trunk index of each network. `answers` is the
    root's output for a fixed input, to detect a wrong factory whose weights have the right shapes.
    """

    architecture: str
    nodes: NDArray[np.int64]
    trunk_of: NDArray[np.int64]
    trunks: Weights
    tops: Weights
    heads: Weights
    answers: NDArray[np.float32] | None

    def validate(self) -> None:
        """Check the indices. The weights are checked against the rebuilt networks."""
        n_networks = len(self.nodes)
        check_array_bounds(self.nodes, "networks.nodes", (n_networks,), 0)
        check_array_bounds(self.trunk_of, "networks.trunk_of", (n_networks,), 0, n_networks - 1)


class TreeSchema(Schema):
    """One tree. `tests` are the splits; `losses` concatenates curves of the lengths `n_steps`."""

    tests: TreesSchema
    view: str
    seed: int
    average_path: bool
    priors: NDArray[np.float64]
    pure: NDArray[np.bool_]
    losses: NDArray[np.float32]
    n_steps: NDArray[np.int64]
    networks: NetworksSchema | None

    def validate(self) -> None:
        """Check the values that do not depend on the objective or the architecture."""
        check_array_bounds(self.tests.roots, "trees.tests.roots", (1,), 0, 0)
        check_array_bounds(self.pure, "trees.pure", (len(self.tests.feature),))
        check_array_bounds(self.n_steps, "trees.n_steps", self.pure.shape, 0)
        check_array_bounds(self.losses, "trees.losses", (self.n_steps.sum(),))
        required = {*np.flatnonzero(self.tests.feature != LEAF), *([] if self.pure[0] else [0])}
        stored = set(self.networks.nodes if self.networks else ())
        is_valid = required <= stored <= set(np.flatnonzero(~self.pure))
        message = "must include all split nodes and an impure root, and no pure node"
        check_condition(is_valid, "networks.nodes", message)


class ForestSchema(Schema):
    """The record `forest`. `digest` is the result of `hash_training_data`."""

    standardizer: _StandardizerSchema
    covariates: _CovariatesSchema
    shift: ShiftDetectorSchema
    feature_names: list[str] | None
    views: dict[str, ViewSchema]
    trees: list[TreeSchema]
    oob_score: float | None
    digest: str

    def validate(self) -> None:
        """Check that the bounds and views are consistent with the trees and the sample shape."""
        check_condition(len(self.trees), "forest.trees", "must not be empty")
        is_valid = set(self.views) == {tree.view for tree in self.trees} <= set(VIEW_NAMES)
        check_condition(is_valid, "forest.views", f"must be those of the trees, from {VIEW_NAMES}")
        shape = self.standardizer.mean.shape  # (n_channels, 1, ...)
        n_numbers = sum(not isinstance(level, list) for level in self.covariates.levels.values())
        n_columns = {"magnitude": n_numbers + shape[0]}
        if len(shape) > 1:
            n_columns = {"mean": shape[0], "contrast": shape[0], "magnitude": n_numbers}
        self.shift.check_bounds(n_columns)
        for name, view in self.views.items():
            key, backbone = f"views.{name}", view.backbone
            check_condition(name == "pixels" or len(shape) > 1, key, "requires images")
            check_condition(1 <= view.batch_size <= 64, f"{key}.batch_size", "must be in [1, 64]")
            check_condition((backbone is None) != (name == "backbone"), f"{key}.backbone")
            if backbone is not None:
                check_array_bounds(np.array(backbone.side), "backbone.side", (), 1, MAX_INPUT_SIZE)
                check_array_bounds(backbone.darkest, "backbone.darkest", shape)
                check_array_bounds(backbone.span, "backbone.span", shape, low=1e-30)


# The stored hash covers these identifiers, so they are constants of the format, not import paths.
_HASH_IDENTIFIERS: dict[Any, bytes] = {
    ClassificationSchema: b"voxgrove.deepforest.tasks\nClassification\n",
    _RegressionSchema: b"voxgrove.deepforest.tasks\nRegression\n",
    SurvivalSchema: b"voxgrove.deepforest.hazards\nSurvival\n",
}


class _SchemaHasher(NumpyHasher):
    def save(self, value: Any) -> None:
        for schema, identifier in _HASH_IDENTIFIERS.items():
            if value is schema:
                self.write(pickle.GLOBAL + identifier)
                return self.memoize(schema)
            if type(value) is schema.runtime_class:
                value = schema(**serialize_record(schema, value))
        return super().save(value)


def hash_training_data(data: Any) -> str:
    """Compute ``joblib.hash(data)``, independently of the names of the objective in `data`."""
    return _SchemaHasher().hash(data)
