"""The constructor parameters of the deep forests, their validation, and resolution of "auto"."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Literal

import numpy as np
import torch
from sklearn.utils import check_scalar

from voxgrove._utils.progress import Verbosity
from voxgrove._utils.seeding import RandomStateLike
from voxgrove._utils.validation import (
    ON_SHIFT_CHOICES,
    OnShift,
    check_choice,
    check_finite,
    check_verbose,
    convert_numpy_scalar,
)
from voxgrove.deepforest._data.augmentation import Augmentation
from voxgrove.deepforest._data.validation import ChannelAxis
from voxgrove.deepforest._encoders.views import VIEW_NAMES
from voxgrove.deepforest._ensemble.tree_builder import TrainingSchedule
from voxgrove.deepforest._networks import NETWORKS, FilterNet, NetworkFactory, Shape

# A root trains for factor * sqrt(n_samples) steps, clipped to the limits.
_STEP_FACTORS = {"pixels": 20, "filters": 13, "backbone": 10, "flat": 8}
_STEP_LIMITS = 100, 2000
_BACKBONE_RATE_FACTOR = 0.1  # the weight updates of thousands of inputs add up in each hidden unit


@dataclass(eq=False, repr=False, kw_only=True)
class DeepForestParameters:
    """The parameters of all deep forests, which `DeepRandomForestClassifier` documents."""

    n_estimators: int = field(default=30, kw_only=False)
    network: str | NetworkFactory = "auto"
    backbone: str | os.PathLike[str] | None = None
    views: str | tuple[str, ...] = "auto"
    criterion: str
    max_depth: int = 3
    min_samples_leaf: int = 8
    bootstrap: bool = True
    n_steps: int | Literal["auto"] = "auto"
    share_trunk: bool = True
    average_path: bool = True
    batch_size: int = 32
    learning_rate: float = 0.004
    augmentation: Augmentation | Literal["auto"] | None = "auto"
    channel_axis: ChannelAxis = "auto"
    on_shift: OnShift = "raise"
    allow_training_patients: bool = False
    oob_score: bool = False
    warm_start: bool = False
    device: str | torch.device = "auto"
    n_jobs: int | None = -1
    random_state: RandomStateLike = None
    verbose: Verbosity = "auto"


def copy_parameters(estimator: DeepForestParameters) -> DeepForestParameters:
    """Return only the parameters of `estimator`, with NumPy scalars converted to Python types."""
    names = [parameter.name for parameter in fields(DeepForestParameters)]
    return DeepForestParameters(**{n: convert_numpy_scalar(getattr(estimator, n)) for n in names})


def check_prediction_parameters(params: DeepForestParameters) -> None:
    """Validate the parameters that may be changed after a fit."""
    check_choice(params.on_shift, "on_shift", ON_SHIFT_CHOICES)
    check_scalar(params.allow_training_patients, "allow_training_patients", (bool, np.bool_))


def check_parameters(params: DeepForestParameters, criteria: Collection[str]) -> None:
    """Validate the parameters that do not depend on the data."""
    # Batch normalization requires batch_size >= 2.
    minima = {"n_estimators": 1, "min_samples_leaf": 1, "max_depth": 0, "batch_size": 2}
    for name, minimum in minima.items():
        check_scalar(getattr(params, name), name, Integral, min_val=minimum)
    if params.n_steps != "auto":
        check_scalar(params.n_steps, "n_steps", Integral, min_val=1)
    check_finite(params.learning_rate, "learning_rate", allow_zero=False)
    for name in "bootstrap", "share_trunk", "average_path", "oob_score", "warm_start":
        check_scalar(getattr(params, name), name, (bool, np.bool_))
    if params.oob_score and not params.bootstrap:
        raise ValueError("oob_score=True requires bootstrap=True; got bootstrap=False.")
    if isinstance(params.network, torch.nn.Module):
        raise TypeError("network must be a name or a factory, such as a class; got an instance.")
    if not callable(params.network):
        check_choice(params.network, "network", NETWORKS)
    if params.backbone is not None:
        check_scalar(params.backbone, "backbone", (str, os.PathLike))
    if not isinstance(params.augmentation, Augmentation):
        check_choice(params.augmentation, "augmentation", ("auto", None))
    if not isinstance(params.channel_axis, Integral):
        check_choice(params.channel_axis, "channel_axis", ("auto", None, 1, -1))
    check_choice(params.criterion, "criterion", criteria)
    check_verbose(params.verbose)
    check_prediction_parameters(params)


def resolve_views(params: DeepForestParameters, n_dims: int) -> tuple[str, ...]:
    """Return the views to assign to the trees round-robin, for `n_dims` spatial axes."""
    views = tuple(params.views) if isinstance(params.views, tuple | list) else (params.views,)
    if views == ("auto",):
        use_multiple = n_dims > 0 and params.network == "auto"
        if params.backbone is not None:
            views = ("backbone", "filters", "pixels") if use_multiple else ("backbone",)
        else:
            views = ("filters", "pixels", "filters") if use_multiple else ("pixels",)
    for view in views or [views]:
        check_choice(view, "views", VIEW_NAMES)
    actual = f"got views={params.views!r} and backbone={params.backbone!r}."
    if ("backbone" in views) != (params.backbone is not None):
        raise ValueError(f"views must include 'backbone' if and only if backbone is set; {actual}")
    if n_dims == 0 and set(views) != {"pixels"}:
        raise ValueError(f"X is flat, which requires views='pixels' and backbone=None; {actual}")
    return views


def resolve_augmentation(params: DeepForestParameters, n_dims: int) -> Augmentation | None:
    """Return the augmentation, validated for `n_dims` spatial axes."""
    augmentation = Augmentation() if params.augmentation == "auto" else params.augmentation
    if augmentation is not None:
        augmentation.check(n_dims)
    return augmentation


def resolve_network(params: DeepForestParameters, view: str, n_dims: int) -> NetworkFactory:
    """Return the network factory for a view whose encoded samples have `n_dims` spatial axes."""
    if not isinstance(params.network, str):
        return params.network
    if view == "filters" and params.network == "auto":
        return FilterNet
    return NETWORKS[params.network if n_dims else "mlp"]


def create_schedule(params: DeepForestParameters, view: str, shape: Shape) -> TrainingSchedule:
    """Create a view's schedule for a training set of shape (n_samples, n_channels, *spatial_shape).

    More samples give more steps but fewer epochs. On "pixels", large images give fewer steps.
    """
    relative_size = max(1, math.prod(shape[2:]) / 64**2) if view == "pixels" else 1
    factor = _STEP_FACTORS[view if len(shape) > 2 else "flat"]
    auto_steps = np.clip(factor * math.sqrt(shape[0]) / math.cbrt(relative_size), *_STEP_LIMITS)
    n_steps = int(auto_steps if params.n_steps == "auto" else params.n_steps)
    rate = params.learning_rate * (_BACKBONE_RATE_FACTOR if view == "backbone" else 1)
    return TrainingSchedule(params.max_depth, n_steps, rate, params.share_trunk)
