"""Conversion between a fitted segmenter and plain data."""

from typing import Any

from voxgrove._utils.records import deserialize_record, serialize_record
from voxgrove.sarf._schema import SegmenterSchema
from voxgrove.sarf._segmenter import SARFSegmenter


def serialize_estimator(segmenter: SARFSegmenter) -> tuple[dict[str, Any], Any]:
    """Return the parameters and the fitted state, without paths or per-case results."""
    parameters = segmenter.get_params(deep=False) | {"memory": None}
    if not isinstance(segmenter.atlas, str | None):
        parameters["atlas"] = "embedded"
    state = SegmenterSchema.from_values(segmenter._get_model(), segmenter.oob_score_)
    return parameters, serialize_record(SegmenterSchema, state)


def deserialize_estimator(segmenter: SARFSegmenter, data: Any, _: Any) -> None:
    """Set the fitted state of `segmenter` from the result of `serialize_estimator`."""
    state = deserialize_record(SegmenterSchema, data, "state")
    segmenter._set_model(state.model.to_runtime())
    segmenter.oob_score_ = state.oob_score
    if segmenter.atlas == "embedded":
        segmenter.atlas = segmenter.atlas_
