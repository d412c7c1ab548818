"""Validation of estimator parameters, in addition to scikit-learn's `check_scalar`."""

from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np
from sklearn.utils import check_scalar

OnShift = Literal["raise", "warn", "ignore"]
ON_SHIFT_CHOICES = get_args(OnShift)


def convert_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to the Python type, and return any other `value` unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def check_choice(value: Any, name: str, choices: Collection[Any]) -> None:
    """Raise ValueError unless the `value` of the parameter `name` is one of `choices`."""
    value = convert_numpy_scalar(value)
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_fraction(value: Any, name: str) -> None:
    """Raise ValueError unless `value` is a float in (0, 1].

    An integer is ambiguous: in scikit-learn, ``max_features=1`` means one feature, and 1.0 all.
    """
    if not (isinstance(value, float | np.floating) and 0 < value <= 1):
        hint = " Integer counts are not supported." if isinstance(value, Integral) else ""
        raise ValueError(
            f"{name} must be a float in (0, 1], such as 1.0 for 100%; got {value!r}.{hint}"
        )


def check_finite(value: Any, name: str, allow_zero: bool) -> None:
    """Require a finite `value` > 0, or >= 0 if `allow_zero`. `check_scalar` alone accepts NaN."""
    boundaries = "left" if allow_zero else "neither"
    check_scalar(value, name, Real, min_val=0, include_boundaries=boundaries)
    if not np.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value!r}.")


def require_extra(package: str, extra: str, feature: str) -> None:
    """Raise ImportError if the optional `package` that `feature` requires is not installed."""
    if find_spec(package) is None:
        raise ImportError(f'{feature} requires {package}. Run: pip install "voxgrove[{extra}]"')


def check_verbose(verbose: Any) -> None:
    """Raise ValueError unless `verbose` is "auto", a boolean or an integer."""
    if not isinstance(verbose, Integral):
        check_choice(verbose, "verbose", ("auto", True, False))


def get_field_names(X: Any) -> list[Any]:
    """Return the column names of a DataFrame or structured array, or [] for any other `X`."""
    return list(X.dtype.names or () if isinstance(X, np.ndarray) else getattr(X, "columns", ()))
