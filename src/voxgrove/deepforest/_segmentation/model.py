"""A fitted model whose later stages use the features of networks."""

from dataclasses import dataclass
from typing import Any

import torch

from voxgrove._utils.records import serialize_record
from voxgrove.deepforest._segmentation.ensemble import NetworkEnsemble
from voxgrove.deepforest._segmentation.inputs import compute_inputs
from voxgrove.deepforest._segmentation.schema import NetworkEnsembleSchema
from voxgrove.deepforest._training.device import resolve_device
from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._features.learned_maps import LearnedMaps
from voxgrove.sarf._prediction.prediction import SegmentationModel
from voxgrove.sarf._prediction.probability_map import ProbabilityMap


@dataclass(frozen=True)
class DeepSegmentationModel(SegmentationModel):
    """A model of one cascade, whose last forests use `networks`, which run on `device`."""

    networks: NetworkEnsemble
    device: str | torch.device

    def serialize_extension(self) -> list[Any]:
        """See `SegmentationModel`."""
        return [serialize_record(NetworkEnsembleSchema, self.networks)]

    def _predict_proba(self, case: LoadedCase, n_threads: int) -> ProbabilityMap:
        (cascade,), device = self.cascades, resolve_device(self.device)

        def compute_maps(coarse_proba: ProbabilityMap) -> LearnedMaps:
            inputs = compute_inputs(case.image, coarse_proba, self.networks.config)
            proba = self.networks.predict_proba(inputs, device, n_threads)
            del inputs  # before the maps are allocated
            return LearnedMaps(proba)

        return cascade.predict(case, self.classes, n_threads, compute_maps)
