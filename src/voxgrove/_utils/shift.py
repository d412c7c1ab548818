"""Detection of inputs that are unlike the training set, such as images in other units.

Each sample has a few statistics: the mean and the contrast of each image channel, and the magnitude
of each flat feature and numeric covariate. A change of units moves them in all samples, and an
outlier only in one. The bounds are thus wide for one sample, and narrow for the median of many.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from voxgrove._utils.records import Schema, check_array_bounds, check_condition
from voxgrove._utils.validation import OnShift

FloatArray = NDArray[np.float64]

_TAIL_FRACTION = 0.05  # of the training samples, on each side of the typical range
_TYPICAL_MARGIN, _EXTREME_MARGIN = 0.25, 4  # in standard deviations of a statistic
_MIN_MEDIAN_COUNT = 3
# The least distance of the extreme bounds below and above the training range. For the mean, it is
# in standard deviations of the channel. Small lesions have low contrast, and lab values long tails.
_MIN_MARGINS = {
    "mean": np.array((1.5, 1.5)),
    "contrast": np.log((5, 1.5)),
    "magnitude": np.log((4, 4)),
}
_ROUNDING_STEP = 0.1  # bounds are rounded outward, so that they contain no patient's value


def report_shifts(
    descriptions: Iterable[str],
    on_shift: OnShift,
    hint: str = "To proceed anyway, set on_shift='warn' or 'ignore'.",
) -> None:
    """Raise ValueError or warn, as `on_shift` specifies, if there are any `descriptions`.

    These are sentences, and are not consumed for "ignore". Only the error ends with `hint`.
    """
    if on_shift == "ignore" or not (message := " ".join(descriptions)):
        return
    if on_shift == "raise":
        raise ValueError(f"{message} {hint}")
    warnings.warn(message, stacklevel=2)


def summarize_shifts(shifts: list[str]) -> list[str]:
    """Join the first clauses in `shifts`, which describe columns of X, for `report_shifts`."""
    remedy = "Convert X to the units and categories of the training set."
    return [f"X is unlike the training set: {'; '.join(shifts[:3])}.", remedy] if shifts else []


class Statistics(NamedTuple):
    """One kind of statistic, with `values` of shape (n_samples, n_columns) and a name per column.

    A "contrast" (maximum minus minimum) and a "magnitude" (absolute value) are logarithms. `unit`
    is the scale of each column.
    """

    kind: str
    names: list[str]
    values: FloatArray
    unit: FloatArray | float = 1.0

    def count_patients(self, samples_per_patient: float) -> FloatArray:
        """Estimate the number of independent values in each column."""
        counts = np.full(len(self.names), len(self.values) / samples_per_patient)
        if self.kind != "magnitude":
            return counts
        # Equal values may be one patient's, or a code such as a tumor stage.
        ordered = np.sort(np.where(np.isfinite(self.values), self.values, np.nan), axis=0)
        return np.minimum(counts, (np.diff(ordered, axis=0, prepend=-np.inf) > 0).sum(axis=0))


def compute_magnitudes(covariates: dict[str, FloatArray], features: NDArray[Any]) -> Statistics:
    """Summarize the `features`, of shape (n_samples, n_features >= 0), and the `covariates`."""
    names = [f"feature {index}" for index in range(features.shape[1])]
    names += [f"the covariate {name!r}" for name in covariates]
    numbers = np.column_stack([features, *covariates.values()]).astype(np.float64)
    with np.errstate(divide="ignore"):
        return Statistics("magnitude", names, np.log(np.abs(numbers)))


@dataclass(frozen=True)
class ShiftDetector:
    """The bounds of the training set's statistics.

    Attributes
    ----------
    bounds : dict of ndarray of shape (4, n_columns)
        By kind of statistic: the extreme and the typical lower bound, and the typical and the
        extreme upper bound. Every training sample is within the extreme bounds.
    samples_per_patient : float
        The mean in the training set. The crops of one patient count as one outlier.
    """

    bounds: dict[str, FloatArray]
    samples_per_patient: float

    @classmethod
    def fit(cls, statistics: list[Statistics], n_groups: int) -> Self:
        """Compute the bounds from the `statistics` of a training set of `n_groups` patients."""
        ratio = float(len(statistics[0].values) / n_groups)
        return cls({block.kind: _fit_bounds(block, ratio) for block in statistics}, ratio)

    def describe_shifts(self, statistics: list[Statistics]) -> list[str]:
        """Return a description of each column of `statistics` that is out of bounds."""
        descriptions = []
        for block in statistics:
            bounds = self.bounds[block.kind]
            is_shifted = _find_shifted(block, bounds, self.samples_per_patient)
            for column in np.flatnonzero(is_shifted.any(axis=0)):
                rows = np.flatnonzero(is_shifted[:, column])
                values = np.append(block.values[rows[0], column], bounds[1:3, column])
                actual, low, high = values if block.kind == "mean" else np.exp(values)
                descriptions.append(
                    f"the {block.kind} of {block.names[column]} is out of range in {len(rows)} of "
                    f"{len(is_shifted)} samples, starting with the rows {rows[:5].tolist()} (it is "
                    f"{actual:.3g} in row {rows[0]}; expected about {low:.3g} to {high:.3g})"
                )
        return descriptions


class ShiftDetectorSchema(Schema, runtime_class=ShiftDetector):
    """A `ShiftDetector` in a model file."""

    bounds: dict[str, NDArray[np.float64]]
    samples_per_patient: float

    def validate(self) -> None:
        """Check `samples_per_patient`. The enclosing record calls `check_bounds`."""
        check_condition(self.samples_per_patient >= 1, "shift.samples_per_patient", "must be >= 1")

    def check_bounds(self, n_columns: dict[str, int]) -> None:
        """Check that each kind of statistic has the bounds of ``n_columns[kind]`` columns."""
        for kind, count in n_columns.items():
            bounds = self.bounds[kind]
            check_array_bounds(bounds, f"shift.bounds.{kind}", (4, count), -np.inf, np.inf)


def _fit_bounds(block: Statistics, samples_per_patient: float) -> FloatArray:
    # Missing values and zeros do not depend on the units.
    values = pd.DataFrame(np.where(np.isfinite(block.values), block.values, np.nan) / block.unit)
    quantiles = values.quantile([0, _TAIL_FRACTION, 1 - _TAIL_FRACTION, 1])
    minimum, low, high, maximum = quantiles.to_numpy()
    # Few patients underestimate the spread. With only one, it is NaN, and the column is unbounded.
    n_patients = block.count_patients(samples_per_patient).round()
    inflation = stats.t.isf(0.001, n_patients - 1) / stats.norm.isf(0.001)
    std = (high - low) / (2 * stats.norm.isf(_TAIL_FRACTION))
    below, above = (margin + _EXTREME_MARGIN * std for margin in _MIN_MARGINS[block.kind])
    margin = _TYPICAL_MARGIN * std + (inflation - 1) * above / 2
    lower = np.array([minimum - inflation * below, low - margin])
    upper = np.array([high + margin, maximum + inflation * above])
    if block.kind == "magnitude":  # on a linear scale, 0 may be close to the training range
        magnitudes = np.exp(pd.DataFrame(block.values))
        lower[0, magnitudes.min() <= 2 * _EXTREME_MARGIN * inflation * magnitudes.std()] = -np.inf
    lower = np.where(np.isnan(lower), -np.inf, np.floor(lower / _ROUNDING_STEP))
    upper = np.where(np.isnan(upper), np.inf, np.ceil(upper / _ROUNDING_STEP))
    return np.vstack((lower, upper)) * _ROUNDING_STEP * block.unit


def _find_shifted(
    block: Statistics, bounds: FloatArray, samples_per_patient: float
) -> NDArray[np.bool_]:
    """Return a mask of the shape of ``block.values``."""
    values, (extreme_low, low, high, extreme_high) = block.values, bounds
    counts = block.count_patients(samples_per_patient)
    median = np.ma.median(np.ma.masked_invalid(values), axis=0).filled(np.nan)
    median[counts < _MIN_MEDIAN_COUNT] = np.nan
    with np.errstate(invalid="ignore", divide="ignore"):  # for unbounded and for empty columns
        margin = np.minimum(low - extreme_low, extreme_high - high) / np.sqrt(counts)
        lower = np.where(median < low - margin, low, extreme_low)
        upper = np.where(median > high + margin, high, extreme_high)
    return (values < lower) | (values > upper)
