"""Conversion between a fitted `DeepForestSegmenter` and plain data."""

from typing import Any

from voxgrove._utils.records import deserialize_record, serialize_record
from voxgrove.deepforest._segmentation.schema import DeepSegmenterSchema
from voxgrove.deepforest._segmentation.segmenter import DeepForestSegmenter


def serialize_estimator(segmenter: DeepForestSegmenter) -> tuple[dict[str, Any], Any]:
    """Return the parameters and the fitted state, without paths or per-case results."""
    device = "cpu" if str(segmenter.device) == "cpu" else "auto"  # a file must load without a GPU
    parameters = segmenter.get_params(deep=False) | {"memory": None, "device": device}
    values = segmenter._get_model(), segmenter.oob_score_, segmenter.networks_, segmenter.n_steps_
    return parameters, serialize_record(
        DeepSegmenterSchema, DeepSegmenterSchema.from_values(*values)
    )


def deserialize_estimator(segmenter: DeepForestSegmenter, data: Any, _: Any) -> None:
    """Set the fitted state of `segmenter` from the result of `serialize_estimator`."""
    state = deserialize_record(DeepSegmenterSchema, data, "state")
    segmenter._set_model(state.model.to_runtime())
    segmenter.oob_score_ = state.oob_score
    segmenter.networks_ = state.networks and state.networks.to_runtime()
    segmenter.n_steps_ = state.n_steps
