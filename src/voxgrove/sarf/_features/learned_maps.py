"""Feature maps from the class probabilities of an external model, such as a U-Net."""

import numpy as np
from scipy.special import logit

from voxgrove.sarf._features.auto_context import compute_enclosure_maps
from voxgrove.sarf._features.pyramid import FeatureGrid, build_pyramid

LEARNED_RADII = (2, 4, 8)  # in cells of the external model's grid
_MIN_PROBABILITY = 1e-3


class LearnedMaps:
    """Statistics of the class probabilities `proba`, which are overwritten to save memory.

    The maps of each grid are the foreground, which is all classes but 0, then each class in it.

    Attributes
    ----------
    log_odds : FeatureGrid
        Unlike probabilities, they are about linear across a boundary, so they interpolate well.
    grids : dict of radius to FeatureGrid
        The smoothed probabilities.
    enclosure_maps : FeatureGrid
        See `compute_enclosure_maps`.
    """

    def __init__(self, proba: FeatureGrid) -> None:
        maps, is_long_axis = proba.values, np.array(proba.values.shape[:3]) > 1
        np.subtract(1, maps[..., 0], out=maps[..., 0])
        factors = [proba.factors * radius**is_long_axis for radius in LEARNED_RADII]
        levels = build_pyramid(proba.downsample(factors[0]), factors)
        self.grids = dict(zip(LEARNED_RADII, levels, strict=True))
        self.enclosure_maps = compute_enclosure_maps(self.grids[2])
        logit(maps.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY, out=maps), out=maps)
        self.log_odds = proba
