"""A fitted cascade: a sequence of forests, each of which uses the earlier ones' predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxgrove.sarf._cascade.sampling import select_uncertain_elements
from voxgrove.sarf._cascade.stage_forest import StageForest
from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._features.learned_maps import LearnedMaps
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._prediction.probability_map import ElementPredictions, ProbabilityMap
from voxgrove.sarf._prediction.smoothing import smooth_probabilities
from voxgrove.sarf._supervoxels.hierarchy import HierarchyConfig

N_COARSE_STAGES = 2  # the stages that precede learned maps; model files depend on it


@dataclass(frozen=True)
class Cascade:
    """The forests of all stages, and the configuration of the hierarchy that they share."""

    hierarchy_config: HierarchyConfig
    forests: tuple[StageForest, ...]
    apply_smoothing: bool

    def predict(
        self,
        case: LoadedCase,
        classes: NDArray[np.int64],
        n_threads: int,
        compute_learned_maps: Callable[[ProbabilityMap], LearnedMaps] | None = None,
    ) -> ProbabilityMap:
        """Run all stages on `case`, and merge their predictions.

        `compute_learned_maps` receives the result of the coarse stages, and serves the other ones.
        """
        hierarchy = case.get_hierarchy(self.hierarchy_config, n_threads)
        predictions: list[ElementPredictions] = []
        learned_maps = None
        for index, forest in enumerate(self.forests):
            if compute_learned_maps and index == N_COARSE_STAGES:
                learned_maps = compute_learned_maps(
                    ProbabilityMap.from_predictions(predictions, hierarchy, n_threads)
                )
            context = StageContext(case, hierarchy, classes, predictions, n_threads, learned_maps)
            forest.check_feature_names(context)
            elements = select_uncertain_elements(context, forest.stage, n_threads)
            predictions += forest.predict_elements(context, elements, n_threads=n_threads)
            del context  # free its maps before the next ones are allocated
        proba_map = ProbabilityMap.from_predictions(predictions, hierarchy, n_threads)
        if self.apply_smoothing:
            return smooth_probabilities(proba_map, case.image, n_threads)
        return proba_map
