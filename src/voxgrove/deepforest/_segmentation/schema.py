"""The stored form of a `DeepForestSegmenter`."""

import numpy as np
import torch
from numpy.typing import NDArray

from voxgrove._utils.limits import MAX_CHANNELS, MAX_CLASSES
from voxgrove._utils.records import Schema, check_array_bounds, check_condition
from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.deepforest._segmentation.ensemble import NetworkEnsemble
from voxgrove.sarf._schema import ModelSchema


class _NetworkConfigSchema(Schema, runtime_class=NetworkConfig):
    factors: tuple[int, int, int]
    slice_axis: int | None
    n_slices: int
    n_channels: int
    n_classes: int
    widths: tuple[int, ...]
    high_pass: bool

    def validate(self) -> None:
        check_array_bounds(np.array(self.factors), "config.factors", (3,), 1, 2**12)
        check_condition(self.slice_axis in (None, 0, 1, 2), "config.slice_axis")
        check_condition(self.n_slices == 1 or self.slice_axis is not None, "config.n_slices")
        check_condition(self.n_slices in (1, 3), "config.n_slices")
        check_condition(1 <= self.n_channels <= MAX_CHANNELS, "config.n_channels")
        check_condition(2 <= self.n_classes <= MAX_CLASSES, "config.n_classes")
        check_condition(1 <= len(self.widths) <= 5, "config.widths")
        check_array_bounds(np.array(self.widths), "config.widths", (len(self.widths),), 1, 1024)


class NetworkEnsembleSchema(Schema, runtime_class=NetworkEnsemble):
    """The record `networks`. Layers are not stored, only their weights by name."""

    config: _NetworkConfigSchema
    weights: tuple[dict[str, NDArray[np.float32]], ...]

    def validate(self) -> None:
        """Check that the weights fit the layers that `config` describes."""
        with torch.device("meta"):
            expected = self.config.to_runtime().build_network(batch_norm=False).state_dict()
        check_condition(len(self.weights), "networks.weights", "is empty")
        for weights in self.weights:
            check_condition(set(weights) == set(expected), "networks.weights", "has other layers")
            for name, array in weights.items():
                check_array_bounds(array, f"networks.weights.{name}", tuple(expected[name].shape))


class DeepSegmenterSchema(Schema):
    """The record `state` of a `DeepForestSegmenter`."""

    model: ModelSchema
    oob_score: float
    networks: NetworkEnsembleSchema | None
    n_steps: int

    def validate(self) -> None:
        """Check that the networks and the forests agree on the channels and the classes."""
        check_condition(len(self.model.cascades) == 1, "model.cascades", "must have one item")
        if self.networks is not None:
            config, n_channels = self.networks.config, len(self.model.protocol.channel_names)
            check_condition(config.n_channels == n_channels, "config.n_channels")
            check_condition(config.n_classes == len(self.model.classes), "config.n_classes")
