"""Confidence intervals and p-values from a cluster bootstrap over patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtr, ndtri, stdtr, stdtrit

# Maps draw counts of shape (n_patients, n_resamples) to scores of shape (n_scores, n_resamples).
Statistic = Callable[[NDArray[np.float64]], NDArray[np.float64]]
# Maps scores and their standard errors to inflation factors of shape (n_scores, 2).
InflationFunction = Callable[[NDArray[np.float64], NDArray[np.float64]], NDArray[np.float64]]

_MIN_RESAMPLES, _MAX_RESAMPLES = 1000, 256_000
_BATCH_SIZE = 250
# Scores have arbitrary units, so `tol` becomes relative for intervals wider than 1 / this factor.
_RELATIVE_TOLERANCE_FACTOR = 5


@dataclass(frozen=True)
class Bootstrap:
    """Point estimates of scores, and their bootstrap distributions.

    Attributes
    ----------
    estimates : ndarray of shape (n_scores,)
    replicates : ndarray of shape (n_scores, n_resamples)
        NaN where a score is undefined, such as for a resample with only one class.
    n_patients : int
    inflation : ndarray of shape (n_scores, 2)
        Factors for the number of standard errors from a score to its lower and upper bound.
    """

    estimates: NDArray[np.float64]
    replicates: NDArray[np.float64]
    n_patients: int
    inflation: NDArray[np.float64]

    @classmethod
    def from_statistic(
        cls,
        statistic: Statistic,
        n_patients: int,
        seed: int,
        tol: float = 1e-3,
        compute_inflation: InflationFunction = lambda scores, _: np.ones((len(scores), 2)),
    ) -> Self:
        """Double the number of resamples until every interval bound changes by less than `tol`."""
        rng = np.random.default_rng(seed)

        def score_batch() -> NDArray[np.float64]:
            patients = rng.integers(n_patients, size=(n_patients, _BATCH_SIZE))
            flat_indices = patients * _BATCH_SIZE + np.arange(_BATCH_SIZE)
            counts = np.bincount(flat_indices.ravel(), minlength=patients.size)
            return statistic(counts.reshape(patients.shape).astype(np.float64))

        with np.errstate(divide="ignore", invalid="ignore"):
            estimates = statistic(np.ones((n_patients, 1)))[:, 0]
            replicates, previous = np.empty((len(estimates), 0)), None
            while replicates.shape[1] < _MAX_RESAMPLES:
                n_batches = max(_MIN_RESAMPLES, replicates.shape[1]) // _BATCH_SIZE
                replicates = np.hstack((replicates, *(score_batch() for _ in range(n_batches))))
                std = np.ma.masked_invalid(replicates).std(axis=1).filled(np.nan)
                result = cls(estimates, replicates, n_patients, compute_inflation(estimates, std))
                bounds = result.intervals
                tolerance = tol * np.fmax(1, _RELATIVE_TOLERANCE_FACTOR * np.diff(bounds))
                if previous is not None and not (np.abs(bounds - previous) >= tolerance).any():
                    break
                previous = bounds
        return result

    @cached_property
    def intervals(self) -> NDArray[np.float64]:
        """The 95% confidence intervals, of shape (n_scores, 2).

        Percentile intervals are too narrow for few patients, so they are expanded by the ratio of
        the Student's t and normal quantiles (Hesterberg 2015).
        """
        n = self.n_patients
        bounds = np.full((len(self.estimates), 2), np.nan)
        tails = ndtr(stdtrit(n - 1, 0.025) * np.sqrt(n / max(n - 1, 1)) * self.inflation)
        for row, replicates, (low, high) in zip(bounds, self.replicates, tails, strict=True):
            if n > 1 and len(finite_replicates := replicates[np.isfinite(replicates)]):
                row[:] = np.quantile(finite_replicates, [low, 1 - high])
        return bounds

    def to_columns(self, names: Sequence[str], start: int = 0) -> dict[str, float]:
        """Return the scores from index `start` on as ``name``, ``name_low`` and ``name_high``."""
        rows = np.column_stack((self.estimates, self.intervals))[start:]
        columns = [f"{name}{suffix}" for name in names for suffix in ("", "_low", "_high")]
        return dict(zip(columns, rows.ravel().tolist(), strict=False))

    def compute_p_values(self) -> NDArray[np.float64]:
        """Test each score against 0, two-sided: p < 0.05 where the interval excludes 0."""
        n, n_finite = self.n_patients, np.isfinite(self.replicates).sum(axis=1)
        n_tail = np.minimum((self.replicates <= 0).sum(axis=1), (self.replicates >= 0).sum(axis=1))
        tail = np.minimum((n_tail + 1) / (n_finite + 1), 0.5)
        t = ndtri(tail) * np.sqrt((n - 1) / n) / np.where(self.estimates > 0, *self.inflation.T)
        return np.where(n_finite, 2 * stdtr(n - 1, t), np.nan)


def sum_by_group(values: NDArray, patients: NDArray[np.intp]) -> NDArray[np.float64]:
    """Sum `values` of shape (n_rows, k) per patient, into shape (k, n_patients)."""
    indicator = sparse.csr_array((np.ones(len(patients)), (patients, np.arange(len(patients)))))
    return (indicator @ np.asarray(values, dtype=np.float64)).T
