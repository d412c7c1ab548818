"""Conversion between a fitted lesion transformer and its serialized state."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.schema import PreprocessorSchema
from voxgrove._utils.covariates import CovariateEncoder, check_stored_encoder
from voxgrove._utils.records import (
    Schema,
    check_array_bounds,
    check_condition,
    deserialize_record,
    serialize_record,
)
from voxgrove._utils.shift import ShiftDetectorSchema
from voxgrove.lesions._cropper import LesionCropper
from voxgrove.lesions._features import LesionFeatures
from voxgrove.lesions._shift import ScanReference


class _ScanReferenceSchema(Schema, runtime_class=ScanReference):
    lengths: list[float] | None
    constant_channels: list[int]

    def validate(self) -> None:
        if self.lengths is not None:
            check_array_bounds(np.array(self.lengths), "shift.lengths", (3,), 1e-30)


class _CovariatesSchema(Schema, runtime_class=CovariateEncoder):
    levels: Annotated[dict[str, float | list[str]], "encodings"]
    varying: Annotated[NDArray[np.bool_], "nonconstant_mask"]

    def validate(self) -> None:
        check_stored_encoder(self.levels, self.varying)


class _CropperSchema(Schema):
    protocol: PreprocessorSchema
    background: int | None
    exclude_air: bool
    shift: _ScanReferenceSchema
    extent: float

    def validate(self) -> None:
        check_array_bounds(np.array(self.extent), "extent", (), 1e-30)


class _FeaturesSchema(Schema):
    protocol: PreprocessorSchema
    background: int | None
    exclude_air: bool
    shift: _ScanReferenceSchema
    bin_widths: list[float]
    covariates: _CovariatesSchema
    covariate_shift: ShiftDetectorSchema | None

    def validate(self) -> None:
        n_channels = len(self.protocol.channel_names)
        check_array_bounds(np.array(self.bin_widths), "bin_widths", (n_channels,), 1e-30)
        if self.covariate_shift:
            n_numbers = sum(not isinstance(v, list) for v in self.covariates.levels.values())
            check_condition(n_numbers, "covariate_shift", "requires numeric covariates")
            self.covariate_shift.check_bounds({"magnitude": n_numbers})


def serialize_estimator(transformer: LesionCropper | LesionFeatures) -> tuple[dict[str, Any], Any]:
    """Return the parameters and the fitted state, which excludes the training patients."""
    shared = (
        transformer.protocol_,
        transformer._background,
        transformer._exclude_air,
        transformer._scan_reference,
    )
    record: Schema
    if isinstance(transformer, LesionCropper):
        record = _CropperSchema.from_values(*shared, transformer.extent_)
    else:
        record = _FeaturesSchema.from_values(
            *shared,
            transformer.bin_widths_,
            transformer.covariates_.hash_categories(),
            transformer._covariate_detector,
        )
    return transformer.get_params(deep=False), serialize_record(type(record), record)


def deserialize_estimator(transformer: LesionCropper | LesionFeatures, data: Any, _: Any) -> None:
    """Set the fitted state of `transformer` from the result of `serialize_estimator`."""
    transformer._check_parameters()
    if isinstance(transformer, LesionCropper):
        record = deserialize_record(_CropperSchema, data, "state")
        transformer.extent_ = record.extent
    else:
        record = deserialize_record(_FeaturesSchema, data, "state")
        detector = record.covariate_shift
        transformer._covariate_detector = detector.to_runtime() if detector else None
        transformer.bin_widths_ = record.bin_widths
        transformer.covariates_ = record.covariates.to_runtime()
    transformer.protocol_ = record.protocol.to_runtime()
    transformer._scan_reference = record.shift.to_runtime()
    transformer._background, transformer._exclude_air = record.background, record.exclude_air
