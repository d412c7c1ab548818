"""The deep forest for censored times."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_consistent_length

from voxgrove._utils.records import check_array_bounds, deserialize_record, serialize_record
from voxgrove.deepforest._base import BaseDeepForest, EncodedTargets
from voxgrove.deepforest._objectives.base import FloatArray
from voxgrove.deepforest._objectives.hazard_curve import HazardCurve
from voxgrove.deepforest._objectives.survival import BaselineHazard, SurvivalObjective
from voxgrove.deepforest._schema import HazardCurveSchema, SurvivalSchema
from voxgrove.metrics._survival import concordance_index, read_survival


@dataclass(frozen=True)
class StepFunction:
    """A step function of time for one sample.

    Attributes
    ----------
    x : ndarray of shape (n_times,)
        The times of the steps.
    y : ndarray of shape (n_times,)
        The value from each of these times until the next.
    """

    x: FloatArray
    y: FloatArray
    _initial_value: ClassVar[float] = 0

    def __call__(self, times: ArrayLike) -> FloatArray:
        """Return the value at `times`, which must not exceed the last time in `x`."""
        if not np.all(np.less_equal(times, self.x[-1])):
            raise ValueError(
                f"times must be at most {self.x[-1]}, the end of the follow-up; got {times!r}."
            )
        indices = np.searchsorted(self.x, np.asarray(times), side="right")
        return np.append(self._initial_value, self.y)[indices]


class SurvivalFunction(StepFunction):
    """The survival probability of one sample, as a step function of time.

    Attributes
    ----------
    x : ndarray of shape (n_times,)
        The times of the steps.
    y : ndarray of shape (n_times,)
        The probability from each of these times until the next. Before the first, it is 1.
    """

    _initial_value = 1


@dataclass(eq=False, repr=False, kw_only=True)
class DeepRandomSurvivalForest(BaseDeepForest):
    """A random forest with a neural network in every node, for right-censored times.

    `y` is a structured array of (event, time), as in scikit-survival. A network predicts the
    hazard ratio of a sample relative to the training set in each of up to 4 periods, so hazards
    need not be proportional. Splits maximize the log-rank statistic. The parameters and attributes
    are those of `DeepRandomForestClassifier`, except for the class-specific ones.

    Parameters
    ----------
    criterion : {"logrank"}, default="logrank"

    Attributes
    ----------
    unique_times_ : ndarray of shape (n_times,)
        The times of the survival functions' steps, in ascending order. Each is the mean event time
        of at least five patients. The last is the longest training time, rounded up by at most 19%.
    oob_prediction_ : ndarray of shape (n_samples,)
    oob_score_ : float
        With `oob_score`: the out-of-bag risks, and their concordance index.
    """

    criterion: str = "logrank"

    _criteria = ("logrank",)

    def predict(self, X: ArrayLike) -> FloatArray:
        """Return each sample's risk, of shape (n_samples,).

        It is the logarithm of the cumulative hazard, averaged over the training set's times and
        relative to that of the entire training set: 0.69 means twice the hazard.
        """
        return self._postprocess_outputs(self._predict_mean(X))

    def predict_survival_function(self, X: ArrayLike, return_array: bool = False) -> NDArray[Any]:
        """Return the survival probability of each sample as a function of time.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        return_array : bool, default=False

        Returns
        -------
        ndarray
            A `SurvivalFunction` for each sample, or with `return_array` their values at
            `unique_times_`, of shape (n_samples, n_times).
        """
        curves = np.exp(-self.predict_cumulative_hazard_function(X, return_array=True))
        if return_array:
            return curves
        return np.array([SurvivalFunction(self.unique_times_, curve) for curve in curves])

    def predict_cumulative_hazard_function(
        self, X: ArrayLike, return_array: bool = False
    ) -> NDArray[Any]:
        """Return the cumulative hazard of each sample, the negative log of its survival function.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        return_array : bool, default=False

        Returns
        -------
        ndarray
            For each sample a step function of time, with the interface of `SurvivalFunction` and
            the initial value 0; or with `return_array` their values at `unique_times_`, of shape
            (n_samples, n_times).
        """
        curves = np.exp(self._predict_mean(X)) @ self._baseline.hazards.T
        if return_array:
            return curves
        return np.array([StepFunction(self.unique_times_, curve) for curve in curves])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the concordance index of the predicted risks."""
        return concordance_index(y, self.predict(X), sample_weight)

    def _encode_targets(self, y: Any, weights: FloatArray, groups: Any) -> EncodedTargets:
        event, time = read_survival(y)
        check_consistent_length(weights, time)
        if not weights[event].any():
            raise ValueError("y has no event with a positive weight; expected at least one.")
        baseline, is_event = BaselineHazard.fit(event, time, weights), event & (weights > 0)
        patients = None if groups is None else groups[is_event]
        self._baseline = HazardCurve.from_baseline(baseline, time[is_event], patients)
        self.unique_times_ = self._baseline.times
        return EncodedTargets(*SurvivalObjective.encode_targets(event, time, baseline), weights)

    def _serialize_targets(self) -> Any:
        return [
            serialize_record(HazardCurveSchema, self._baseline.coarsen_times()),
            serialize_record(SurvivalSchema, self.forest_.trees[0].objective),
        ]

    def _deserialize_targets(self, data: Any) -> SurvivalObjective:
        records = deserialize_record(tuple[HazardCurveSchema, SurvivalSchema], data, "targets")
        self._baseline, objective = (record.to_runtime() for record in records)
        self.unique_times_, hazards = self._baseline.times, self._baseline.hazards
        check_array_bounds(hazards, "targets.hazards", (len(hazards), objective.n_periods), 0)
        return objective

    def _postprocess_outputs(self, values: FloatArray) -> FloatArray:
        period_weights = self._baseline.period_weights
        return np.log(np.exp(values) @ (period_weights / period_weights.sum()))

    def _score_predictions(self, y: Any, predictions: FloatArray, weights: FloatArray) -> float:
        return concordance_index(SurvivalObjective.decode_targets(y), predictions, weights)
