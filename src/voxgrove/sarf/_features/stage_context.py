"""The inputs of one cascade stage for one case."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._features.auto_context import AutoContextMaps
from voxgrove.sarf._features.learned_maps import LearnedMaps
from voxgrove.sarf._prediction.probability_map import ElementPredictions, ProbabilityMap
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy


class StageContext:
    """A case, its supervoxels, the label values `classes`, and earlier stages' `predictions`.

    The attribute `auto_context` exists only if there are predictions, that is, after stage one.
    `learned_maps` adds its features to those of such a stage.
    """

    def __init__(
        self,
        case: LoadedCase,
        hierarchy: Hierarchy,
        classes: NDArray[np.integer],
        predictions: Sequence[ElementPredictions] = (),
        n_threads: int = 1,
        learned_maps: LearnedMaps | None = None,
    ) -> None:
        self.case, self.hierarchy, self.classes = case, hierarchy, classes
        self.is_first_stage, self.learned_maps = not predictions, learned_maps
        if predictions:
            proba_map = ProbabilityMap.from_predictions(predictions, hierarchy, n_threads)
            self.auto_context = AutoContextMaps(proba_map, hierarchy, case.pyramid, n_threads)
