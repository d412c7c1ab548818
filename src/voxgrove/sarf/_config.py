"""Validation of the segmenter's parameters, and their conversion to a training configuration."""

import operator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_scalar

from voxgrove._tree import CLASS_CRITERIA, SplitConfig
from voxgrove._utils.validation import ON_SHIFT_CHOICES, check_choice, check_fraction, check_verbose
from voxgrove.sarf._cascade.sampling import Stage
from voxgrove.sarf._cascade.tree_builder import TransitionRule
from voxgrove.sarf._supervoxels.hierarchy import MAX_SCALE, check_compactness

TRANSITION_RULES = {
    "early": TransitionRule(False, tolerance=0.005, within_supervoxel_error_fraction=0.25),
    "published": TransitionRule(True, tolerance=0.0, within_supervoxel_error_fraction=np.inf),
}
_FEATURE_SET_KEYS = {"context": "context_v2", "published": "published"}  # in FEATURE_SETS
_DEFAULT_STAGES = Stage(3, 3), Stage(3, 3), Stage(3, 2), Stage(2, 1)
_MAX_SMALL_CASE_VOXELS = 250_000  # up to this size, two more stages on voxels are cheap


@dataclass(frozen=True)
class CascadeConfig:
    """The training settings of one cascade. See `SARFSegmenter`; ``inf`` means no limit.

    For ``stages="auto"``, `stages` is empty until `resolve_stages`. `n_trees` is per stage.
    `adapt_preprocessor` enables the bias-field correction and the scaling of feature radii.
    """

    stages: tuple[Stage, ...]
    n_trees: int
    feature_set: str
    n_selected_features: float
    max_features: float
    max_samples: float
    max_cases: float
    reweight: bool
    contrast_jitter: float
    augment: bool
    adapt_preprocessor: bool
    split: SplitConfig
    transition: TransitionRule
    apply_smoothing: bool

    @classmethod
    def from_params(cls, params: dict[str, Any], n_cases: int) -> Self:
        """Validate the `params` of a segmenter that will be fitted on `n_cases`."""
        if isinstance(params["max_samples"], str):
            check_choice(params["max_samples"], "max_samples", ("auto", None))
            params = params | {"max_samples": min(16_000 + 800 * n_cases, 200_000)}
        for name in "n_estimators", "n_thresholds", "min_samples_leaf":
            check_scalar(params[name], name, Integral, min_val=1)
        for name, minimum in ("n_kept_features", 1), ("max_samples", 100), ("ignore_label", None):
            if params[name] is not None:
                check_scalar(params[name], name, Integral, min_val=minimum)
        for name in "max_features", "max_cases":
            check_fraction(params[name], name)
        if params["contrast_jitter"] != 0:
            check_fraction(params["contrast_jitter"], "contrast_jitter")
        for name in "reweight", "shared_hierarchy", "postprocess":
            check_scalar(params[name], name, (bool, np.bool_))
        check_choice(params["features"], "features", list(_FEATURE_SET_KEYS))
        check_choice(params["criterion"], "criterion", list(CLASS_CRITERIA))
        check_choice(params["transitions"], "transitions", list(TRANSITION_RULES))
        check_compactness(params["compactness"])
        check_choice(params["on_shift"], "on_shift", ON_SHIFT_CHOICES)
        check_verbose(params["verbose"])

        stages = _check_stages(params["stages"])
        if len(stages) != 1 and not params["shared_hierarchy"]:
            raise ValueError(
                "shared_hierarchy=False requires one stage, such as stages=[(4, 1)], because each "
                f"stage uses the supervoxels of the previous one; got stages={params['stages']!r}."
            )
        criterion, n_thresholds = CLASS_CRITERIA[params["criterion"]], int(params["n_thresholds"])
        return cls(
            stages=stages,
            n_trees=params["n_estimators"] if params["shared_hierarchy"] else 1,
            feature_set=_FEATURE_SET_KEYS[params["features"]],
            n_selected_features=params["n_kept_features"] or np.inf,
            max_features=params["max_features"],
            max_samples=params["max_samples"] or np.inf,
            max_cases=params["max_cases"],
            reweight=params["reweight"],
            contrast_jitter=params["contrast_jitter"],
            augment=params["features"] != "published",
            adapt_preprocessor=params["features"] != "published",
            split=SplitConfig(criterion, 0, n_thresholds, int(params["min_samples_leaf"])),
            transition=TRANSITION_RULES[params["transitions"]],
            apply_smoothing=params["postprocess"],
        )

    def resolve_stages(self, median_n_voxels: float, n_scales: int) -> Self:
        """Resolve ``stages="auto"``, and clip all scales to `n_scales`."""
        n_voxel_stages = 2 if median_n_voxels <= _MAX_SMALL_CASE_VOXELS else 0
        stages = self.stages or _DEFAULT_STAGES + (Stage(1, 1),) * n_voxel_stages
        stages = tuple(Stage(*(min(scale, n_scales) for scale in stage)) for stage in stages)
        return replace(self, stages=stages)


def _check_stages(stages: Any) -> tuple[Stage, ...]:
    if isinstance(stages, str) and stages == "auto":
        return ()
    message = (
        f'stages must be "auto" or a list of (coarsest, finest) scales with {MAX_SCALE} >= '
        f"coarsest >= finest >= 1, such as [(3, 2), (2, 1)]; got {stages!r}."
    )
    try:
        parsed = tuple(Stage(*map(operator.index, stage)) for stage in stages)
    except TypeError:
        raise ValueError(message) from None
    if not parsed or not all(MAX_SCALE >= coarsest >= finest >= 1 for coarsest, finest in parsed):
        raise ValueError(message)
    return parsed
