"""Upgrades of the plain data in model files from older format versions."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _migrate_to_version_2(model: Any) -> Any:
    """Add the keys of version 2, with the values that select the behavior of version 1."""
    if model["class"] == "Pipeline":
        for _, step in model["steps"]:
            if step:
                _migrate_to_version_2(step)
    elif model["class"] in ("LesionCropper", "LesionFeatures"):
        _migrate_protocol(model["state"])
        _migrate_lesion_transformer(model)
    elif model["class"] == "SARFSegmenter":
        _migrate_protocol(model["state"]["model"]["protocol"])
        model["state"]["model"]["decision"]["max_distances"] = []
        model["state"]["model"]["training_range"] = None
        model["state"]["model"]["segment_values"] = None
    elif model["class"].startswith("DeepRandom"):
        _migrate_deep_forest(model)
    return model


def _migrate_deep_forest(model: Any) -> None:
    forest = model["state"]["forest"]
    model["parameters"]["on_shift"] = "warn"
    mean, std = (forest["standardizer"][key] for key in ("mean", "deviation"))
    n_numbers = sum(not isinstance(v, list) for v in forest["covariates"]["levels"].values())
    # Only the scale of the images is known, so the bounds detect only gross changes of units.
    unbounded = np.array([[-np.inf], [-np.inf], [np.inf], [np.inf]])
    bounds = {"magnitude": unbounded.repeat(n_numbers + len(mean) * (mean.ndim == 1), axis=1)}
    if mean.ndim > 1:
        bounds["mean"] = mean.ravel() + np.outer([-20, -20, 20, 20], std)
        bounds["contrast"] = np.log(np.outer([0.05, 0.05, np.inf, np.inf], std))
    forest["shift"] = {"bounds": bounds, "samples_per_patient": 1}
    if backbone := forest["views"].get("backbone", {}).get("backbone"):
        backbone["input_min"] = np.full((3, 1, 1), -2, np.float32)
        backbone["input_width"] = np.full((3, 1, 1), 4.4, np.float32)
    if model["class"] == "DeepRandomSurvivalForest":
        baseline = model["state"]["targets"][0]
        del baseline["period"]
        baseline |= {"period_weights": baseline["hazards"].sum(axis=0), "is_coarse": False}


def _migrate_protocol(protocol: Any) -> None:
    protocol |= {
        "reference_axes": None,
        "impute_missing": False,
        "bias_channels": [],
        "feature_scale": 1,
        "min_extent": [],
    }


def _migrate_lesion_transformer(model: Any) -> None:
    parameters, protocol = model["parameters"], model["state"]
    model["state"] = {"protocol": protocol, "background": None, "exclude_air": False}
    model["state"]["shift"] = {"lengths": None, "constant_channels": []}
    parameters["on_shift"] = "warn"
    if model["class"] == "LesionCropper":
        model["state"]["extent"] = parameters["extent"]
    else:
        bin_widths = [parameters["bin_width"]] * len(protocol["channel_names"])
        covariates = {"levels": {}, "varying": np.zeros(0, bool)}
        model["state"] |= {
            "bin_widths": bin_widths,
            "covariate_shift": None,
            "covariates": covariates,
        }
        parameters["covariates"] = False


# ``MIGRATIONS[i]`` converts the manifest's "model" from version i + 1 to version i + 2.
MIGRATIONS: list[Callable[[Any], Any]] = [_migrate_to_version_2]


def get_format_version() -> int:
    """Return the format version that this release writes."""
    return len(MIGRATIONS) + 1


def migrate_model(model: Any, format_version: int) -> Any:
    """Convert the plain data of a `model` from `format_version` to the current version."""
    for migrate in MIGRATIONS[format_version - 1 :]:
        model = migrate(model)
    return model
