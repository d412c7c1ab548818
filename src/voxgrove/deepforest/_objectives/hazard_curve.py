"""The baseline hazard that a fitted survival forest keeps, without any patient's own time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove.deepforest._objectives.base import FloatArray
from voxgrove.deepforest._objectives.survival import BaselineHazard

_MIN_EVENTS_PER_STEP = 5  # counted in patients
_MIN_SHARED_TIME_EVENTS = 10  # without groups, so many equal times are of several patients
_END_TIME_RATIO = 2**0.25  # the longest time is rounded up to a power of this


@dataclass(frozen=True)
class HazardCurve:
    """A cumulative hazard, as a step function of time.

    Attributes
    ----------
    times : ndarray of shape (n_times,)
    hazards : ndarray of shape (n_times, n_periods)
        The cumulative hazard at each time, within each period.
    period_weights : ndarray of shape (n_periods,)
        The hazard of each period, summed over the training set's times.
    is_coarse : bool
        False for a model file of version 1, whose `times` are those of the patients.
    """

    times: FloatArray
    hazards: FloatArray
    period_weights: FloatArray
    is_coarse: bool

    @classmethod
    def from_baseline(cls, baseline: BaselineHazard, event_times: FloatArray, groups: Any) -> Self:
        """Coarsen `baseline`, given the time and the patient (or None) of each training event."""
        curve = cls(baseline.times, baseline.hazards, baseline.hazards.sum(axis=0), False)
        if groups is None:
            # Equal times may be crops of one patient, unless all are on a grid, such as years.
            gaps = np.diff(baseline.times)
            is_regular = len(gaps) > 1 and np.allclose(gaps, gaps[0])
            _, codes, counts = np.unique(event_times, return_inverse=True, return_counts=True)
            is_shared = is_regular | (counts[codes] >= _MIN_SHARED_TIME_EVENTS)
            groups = np.where(is_shared, len(codes) + np.arange(len(codes)), codes)
        return curve._merge_steps(event_times, groups)

    def coarsen_times(self) -> Self:
        """Return the curve to save. Each step of a version 1 curve counts as one patient."""
        if self.is_coarse:
            return self
        event_times = self.times[np.diff(self.hazards.sum(axis=1), prepend=0) > 0]
        return self._merge_steps(event_times, event_times)

    def _merge_steps(self, event_times: FloatArray, patients: NDArray[Any]) -> Self:
        """Replace each block of consecutive steps by one step at their mean time."""
        end_time = _round_time_up(self.times[-1])
        blocks = _partition_times(event_times, patients)
        # With too few patients for one block, the time of the only step is arbitrary.
        times = [float(np.mean(block)) for block in blocks] or [end_time / 2]
        rows = np.searchsorted(self.times, [block[-1] for block in blocks[:-1]])
        hazards = self.hazards[[*rows, -1, -1]]
        return replace(self, times=np.append(times, end_time), hazards=hazards, is_coarse=True)


def _partition_times(times: FloatArray, patients: NDArray[Any]) -> Sequence[list[float]]:
    """Split the distinct `times` into ascending blocks, each with the events of enough patients."""
    blocks, block, block_patients = [], [], set()
    for time in np.unique(times):
        block.append(time)
        block_patients.update(patients[times == time])
        if len(block_patients) >= _MIN_EVENTS_PER_STEP:
            blocks.append(block)
            block, block_patients = [], set()
    if blocks:
        blocks[-1] += block
    return blocks


def _round_time_up(time: float) -> float:
    exponent = np.floor(np.log(time or 1) / np.log(_END_TIME_RATIO) + 1e-6) + 1
    return float(_END_TIME_RATIO**exponent)
