"""Model file schemas of the fitted `Preprocessor` and of the `TrainingRange`."""

from typing import Annotated

import numpy as np

from voxgrove._imaging.geometry.canonical_grid import ReferenceAxes
from voxgrove._imaging.preprocessing.input_shift import CaseStatistics, TrainingRange
from voxgrove._imaging.preprocessing.normalization import Scaling
from voxgrove._imaging.preprocessing.preprocessor import Preprocessor
from voxgrove._utils.limits import MAX_CHANNELS
from voxgrove._utils.records import Schema, check_array_bounds, check_condition


class _ScalingSchema(Schema, runtime_class=Scaling):
    centre: Annotated[float, "center"]
    scale: float
    limit: Annotated[float, "clip_limit"]

    def validate(self) -> None:
        is_bounded = 1e-300 < self.scale < np.inf and 0 < self.limit <= 1e6
        check_condition(np.isfinite(self.centre) and is_bounded, "protocol.scalings")


class _ReferenceAxesSchema(Schema, runtime_class=ReferenceAxes):
    directions: tuple[float, ...]
    slice_axis: int

    def validate(self) -> None:
        check_array_bounds(np.array(self.directions), "reference_axes.directions", (9,), -1, 1)
        check_condition(0 <= self.slice_axis < 3, "reference_axes.slice_axis", "must be 0, 1 or 2")


class PreprocessorSchema(Schema, runtime_class=Preprocessor):
    """The record `protocol` of segmenters and lesion transformers."""

    n_dims: int
    channel_names: tuple[str, ...]
    spacing: tuple[float, ...]
    has_geometry: bool
    scalings: tuple[_ScalingSchema | None, ...]
    skip_blank: Annotated[bool, "mask_background"]
    expects_blank: Annotated[bool, "expects_constant_background"]
    reference_axes: _ReferenceAxesSchema | None
    impute_missing: bool
    bias_channels: tuple[int, ...]
    feature_scale: int
    min_extent: tuple[float, ...]

    def validate(self) -> None:
        """Check the dimensions, the channels, the spacing, the extent and the feature scale."""
        check_condition(self.n_dims in (2, 3), "protocol.n_dims", "must be 2 or 3")
        n_channels = len(self.channel_names)
        check_condition(1 <= len(self.scalings) == n_channels <= MAX_CHANNELS, "protocol.scalings")
        check_array_bounds(np.array(self.spacing), "protocol.spacing", (3,), 1e-9, 1e9)
        if self.min_extent:
            check_array_bounds(np.array(self.min_extent), "protocol.min_extent", (3,), 1e-9, 1e9)
        is_valid = set(self.bias_channels) <= set(range(n_channels))
        check_condition(is_valid, "protocol.bias_channels", f"must be indices < {n_channels}")
        check_condition(
            self.feature_scale in (1, 2, 4), "protocol.feature_scale", "must be 1, 2 or 4"
        )


class _CaseStatisticsSchema(Schema, runtime_class=CaseStatistics):
    lengths: tuple[float, float, float]
    stds: tuple[float, ...]
    alignments: tuple[float, ...]
    polarities: tuple[float, ...]
    surface_means: tuple[float, ...]
    volume: tuple[float]
    air_fraction: tuple[float]


class TrainingRangeSchema(Schema, runtime_class=TrainingRange):
    """The record `training_range` of segmenters."""

    low: _CaseStatisticsSchema
    high: _CaseStatisticsSchema

    def check_statistics(self, n_channels: int) -> None:
        """Check the lengths of the per-channel statistics, and that the volume is positive."""
        for bound in self.low, self.high:
            statistics = bound.stds, bound.alignments, bound.polarities, bound.surface_means
            lengths = set(map(len, statistics))
            message = f"has {sorted(lengths)} values per statistic; expected {n_channels}"
            check_condition(lengths == {n_channels}, "training_range", message)
            check_condition(bound.volume[0] > 0, "training_range.volume", "must be positive")
