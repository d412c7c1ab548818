"""The objective for censored times: piecewise constant hazard ratios relative to a fixed baseline.

With a fixed baseline, the log-likelihood is a sum over samples (LeBlanc and Crowley 1992). A batch
therefore needs no risk sets, and the outputs of all nodes and trees have the same scale.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from voxgrove._utils.records import check_array_bounds
from voxgrove.deepforest._objectives.base import FloatArray, NodeStatistics, Objective

_MAX_PERIODS, _EVENTS_PER_PERIOD = 4, 25
_MAX_SPLIT_TIMES = 256  # above this, the log-rank statistic treats adjacent event times as tied
_MAX_LOG_RATIO = 15.0
_PERIOD_OUTPUT_SCALE = 0.3  # damps the per-period outputs, so hazards are initially proportional


class BaselineHazard(NamedTuple):
    """The Nelson-Aalen estimate of the training set, split into periods with equal event counts.

    It has every patient's time, so it is used only for training. A forest keeps a `HazardCurve`.

    Attributes
    ----------
    times, period_indices : ndarray of shape (n_times,)
    hazards : ndarray of shape (n_times, n_periods)
        The cumulative hazard at each time, within each period.
    """

    times: FloatArray
    period_indices: NDArray[np.intp]
    hazards: FloatArray

    @classmethod
    def fit(cls, event: NDArray[np.bool_], time: FloatArray, weights: FloatArray) -> Self:
        """Estimate the baseline from the samples with positive weight."""
        is_positive = weights > 0
        event, time, weights = event[is_positive], time[is_positive], weights[is_positive]
        times, time_indices = np.unique(time, return_inverse=True)
        at_risk = np.bincount(time_indices, weights)[::-1].cumsum()[::-1]
        increments = np.bincount(time_indices, weights * event) / at_risk
        n_periods = np.clip(event.sum() // _EVENTS_PER_PERIOD, 1, _MAX_PERIODS)
        quantiles = np.arange(n_periods) / n_periods
        starts = np.unique(np.quantile(time[event], quantiles, method="lower"))
        periods = np.searchsorted(starts[1:], times, side="right")
        hazards = (increments[:, None] * np.eye(len(starts))[periods]).cumsum(axis=0)
        return cls(times, periods, hazards)


@dataclass
class SurvivalObjective(Objective):
    """Predictions are log hazard ratios, one per period.

    The columns of the targets are: the time, the number of event times up to it, one event
    indicator per period, and one exposure (cumulative baseline hazard) per period.
    """

    n_periods: int
    n_event_times: int

    @property
    def n_outputs(self) -> int:
        """One output that all periods share, and one per period."""
        return 1 + self.n_periods

    @classmethod
    def encode_targets(
        cls, event: NDArray[np.bool_], time: FloatArray, baseline: BaselineHazard
    ) -> tuple[Self, FloatArray]:
        """Return the objective, and targets of shape (n_samples, 2 + 2 * n_periods)."""
        n_periods = baseline.hazards.shape[1]
        event_times = baseline.times[np.diff(baseline.hazards.sum(axis=1), prepend=0) > 0]
        event_times = event_times[:: -(-len(event_times) // _MAX_SPLIT_TIMES)]
        time_indices = (np.searchsorted(baseline.times, time, side="right") - 1).clip(0)
        events = event[:, None] * np.eye(n_periods)[baseline.period_indices[time_indices]]
        n_times_at_risk = np.searchsorted(event_times, time, side="right")
        targets = np.column_stack((time, n_times_at_risk, events, baseline.hazards[time_indices]))
        return cls(n_periods, len(event_times)), targets

    @staticmethod
    def decode_targets(targets: FloatArray) -> NDArray[Any]:
        """Convert encoded `targets` back to a structured array of (event, time)."""
        events, _ = np.split(targets[:, 2:], 2, axis=1)
        return np.rec.fromarrays([events.any(axis=1), targets[:, 0]])

    def compute_node_statistics(self, targets: NDArray, weights: FloatArray) -> NodeStatistics:
        """Count risk set exits and events at each event time. A node without events is pure."""
        events, exposure = (block.sum(axis=1) for block in np.split(targets[:, 2:], 2, axis=1))
        counts = weights / weights.mean()
        is_exit_time = targets[:, 1:2] == 1 + np.arange(self.n_event_times)
        statistics = is_exit_time[..., None] * np.column_stack((counts, counts * events))[:, None]
        statistics = statistics.reshape(len(counts), -1)
        # One pseudo-event at the baseline rate shrinks the ratio of a small node from 0 toward 1.
        ratio = (counts @ events + 1) / (counts @ exposure + 1)
        prior = np.full(self.n_periods, np.log(ratio))
        return NodeStatistics(weights / weights.sum(), statistics, prior, not events.any())

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood, up to terms that do not depend on `outputs`."""
        log_ratios = _compute_log_ratios(outputs)
        events, exposure = targets[:, 2:].to(outputs).chunk(2, dim=1)
        return (log_ratios.exp() * exposure - log_ratios * events).sum(dim=1)

    def predict(self, outputs: NDArray[np.float32], prior: FloatArray) -> FloatArray:
        """Return the log hazard ratios."""
        return _compute_log_ratios(outputs.astype(np.float64))

    def check_priors(self, priors: FloatArray, n_nodes: int) -> None:
        """Require one log hazard ratio per node and period."""
        check_array_bounds(priors, "trees.priors", (n_nodes, self.n_periods), -100, 100)


def _compute_log_ratios(outputs: Any) -> Any:
    log_ratios = outputs[:, :1] + _PERIOD_OUTPUT_SCALE * outputs[:, 1:]
    return log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
