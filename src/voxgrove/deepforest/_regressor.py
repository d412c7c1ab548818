"""The deep forest for continuous targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from voxgrove._utils.records import check_condition, deserialize_record
from voxgrove.deepforest._base import BaseDeepForest, EncodedTargets
from voxgrove.deepforest._objectives.base import FloatArray, RegressionObjective


@dataclass(eq=False, repr=False, kw_only=True)
class DeepRandomForestRegressor(RegressorMixin, BaseDeepForest):
    """A random forest with a neural network in every node, for one continuous target.

    Networks minimize the squared error, and splits minimize the variance. The parameters and
    attributes are those of `DeepRandomForestClassifier`, except for the class-specific ones.

    Parameters
    ----------
    criterion : {"variance"}, default="variance"

    Attributes
    ----------
    oob_prediction_ : ndarray of shape (n_samples,)
    oob_score_ : float
        With `oob_score`: the out-of-bag predictions, and their coefficient of determination.
    """

    criterion: str = "variance"

    _criteria = ("variance",)

    def predict(self, X: ArrayLike) -> FloatArray:
        """Return the mean of the trees' predictions, of shape (n_samples,)."""
        return self._postprocess_outputs(self._predict_mean(X))

    def _encode_targets(self, y: Any, weights: FloatArray, groups: Any) -> EncodedTargets:
        values = check_array(y, input_name="y", dtype=np.float64, ensure_2d=False)
        values = column_or_1d(values, warn=True)
        check_consistent_length(weights, values)
        # Networks converge faster on standardized targets.
        self._target_mean = np.average(values, weights=weights)
        centered = values - self._target_mean
        self._target_std = np.sqrt(np.average(centered**2, weights=weights)) or 1.0
        return EncodedTargets(RegressionObjective(), centered / self._target_std, weights)

    def _serialize_targets(self) -> Any:
        return [float(self._target_mean), float(self._target_std)]

    def _deserialize_targets(self, data: Any) -> RegressionObjective:
        self._target_mean, self._target_std = deserialize_record(
            tuple[float, float], data, "targets"
        )
        check_condition(np.isfinite(data), "targets", f"is {data}; expected finite values")
        return RegressionObjective()

    def _postprocess_outputs(self, values: FloatArray) -> FloatArray:
        return self._target_mean + self._target_std * values[..., 0]

    def _score_predictions(self, y: Any, predictions: FloatArray, weights: FloatArray) -> float:
        y_true = self._postprocess_outputs(y[:, None])
        return float(r2_score(y_true, predictions, sample_weight=weights))
