"""Routing of `groups` to every splitter and bootstrap nested in an estimator."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    StackingClassifier,
    StackingRegressor,
)
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from voxgrove.model_selection._split import RepeatedStratifiedGroupKFold

_DEFAULT_N_SPLITS = 5  # as in scikit-learn for cv=None
_SEARCHES = GridSearchCV, RandomizedSearchCV


def _iter_values(value: Any) -> Iterator[Any]:
    """Yield `value` and its parameters recursively, including steps and search candidates."""
    yield value
    if _is_estimator(value):
        value = value.get_params(deep=False)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_values(item)


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


def _iter_estimators(value: Any) -> Iterator[Any]:
    return filter(_is_estimator, _iter_values(value))


def check_inner_splits(name: str, estimator: Any) -> None:
    """Raise ValueError if a cross-validation nested in `estimator` would split patients."""
    for nested in _iter_estimators(estimator):
        cv = nested.get_params(deep=False).get("cv")
        prefix = f"The {type(nested).__name__} in estimators[{name!r}]"
        if isinstance(nested, StackingClassifier | StackingRegressor) and cv != "prefit":
            raise ValueError(f"{prefix} cannot split by patient; expected cv='prefit', got {cv!r}.")
        if isinstance(nested, RidgeCV | RidgeClassifierCV) and cv is None:
            raise ValueError(
                f"{prefix} has cv=None, which leaves out one sample at a time and would split "
                "patients. Pass a number of folds, such as cv=5, or a group splitter."
            )
        if not (cv is None or isinstance(cv, Integral | str) or _splitter_uses_groups(cv)):
            raise ValueError(
                f"{prefix} has a cv of type {type(cv).__name__}, which ignores groups and would "
                "split patients. Pass a number of folds or a group splitter."
            )
        candidates = [getattr(nested, grid, ()) for grid in ("param_grid", "param_distributions")]
        if _fit_accepts_groups(candidates) and not _fit_accepts_groups(nested.estimator):
            raise ValueError(
                f"{prefix} replaces an estimator that does not accept groups with one that does, "
                "so scikit-learn would not route groups. Pass them as separate estimators."
            )


def _fit_accepts_groups(value: Any) -> bool:
    return any(has_fit_parameter(nested, "groups") for nested in _iter_estimators(value))


def _splitter_uses_groups(cv: Any) -> bool:
    return bool(get_routing_for_object(cv).consumes("split", ["groups"]))


def fit_with_groups(
    estimator: Any, X: Any, y: Any, groups: NDArray[np.intp] | None, seed: int, n_threads: int
) -> Any:
    """Fit a clone, with `seed` for each ``random_state=None``, `n_threads` for each ``n_jobs=-1``.

    If a patient has several samples, each `cv` that is an integer or None becomes a group splitter.
    """
    model = clone(estimator)
    for nested in _iter_values(model):
        if _is_estimator(nested):
            parameters = nested.get_params(deep=False)
            if parameters.get("random_state", 0) is None:
                nested.set_params(random_state=seed)
            if parameters.get("n_jobs") == -1:
                nested.set_params(n_jobs=n_threads)
            if "allow_training_patients" in parameters and groups is not None:
                nested.set_params(allow_training_patients=True)  # the folds follow `groups`
        elif hasattr(nested, "get_n_splits") and getattr(nested, "random_state", 0) is None:
            nested.random_state = seed  # `clone` has copied the splitter
    with config_context(enable_metadata_routing=True):
        needs_groups = groups is not None and _request_groups(model, groups, seed)
        if needs_groups:
            model.fit(X, y, groups=groups)
    if not needs_groups:
        model.fit(X, y)
    for nested in _iter_estimators(model):
        if isinstance(nested, _SEARCHES) and np.isnan(getattr(nested, "best_score_", 0)):
            raise ValueError(
                f"A nested {type(nested).__name__} scored NaN for every candidate, so its choice "
                "is arbitrary. Pass error_score='raise' to it to see the cause, or use fewer folds."
            )
    return model


def _request_groups(model: Any, groups: NDArray[np.intp], seed: int) -> bool:
    """Prepare `model` for metadata routing in place. Return True if any part consumes groups."""
    needs_groups, has_repeated_patients = False, len(np.unique(groups)) < len(groups)
    for nested in _iter_estimators(model):
        cv = nested.get_params(deep=False).get("cv", "none")
        if has_repeated_patients and (cv is None or isinstance(cv, Integral)):
            cv = RepeatedStratifiedGroupKFold(int(cv or _DEFAULT_N_SPLITS), 1, seed)
            nested.set_params(cv=cv)
        if accepts_groups := has_fit_parameter(nested, "groups"):
            nested.set_fit_request(groups=True)
        needs_groups |= accepts_groups or _splitter_uses_groups(cv)
        if isinstance(nested, _SEARCHES) and nested.scoring is None:
            nested.set_params(scoring=_score_without_routing)
        if isinstance(nested, AdaBoostClassifier | AdaBoostRegressor):
            # Its own method raises. An instance attribute would not survive `clone` in a search.
            methods = {"get_metadata_routing": BaseEstimator.get_metadata_routing}
            nested.__class__ = type(type(nested).__name__, (type(nested),), methods)
    return needs_groups


def _score_without_routing(estimator: Any, X: Any, y: Any) -> float:
    """With routing, `Pipeline.score` fails if the last step's `score` has no `sample_weight`."""
    with config_context(enable_metadata_routing=False):
        return estimator.score(X, y)
