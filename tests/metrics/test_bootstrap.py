import numpy as np
import pytest
from scipy import stats

from voxgrove.metrics._bootstrap import Bootstrap


def test_bootstrap_with_smaller_tolerance_draws_more_resamples():
    values = np.random.default_rng(0).normal(0, 0.3, 40)
    loose_result, tight_result = (
        Bootstrap.from_statistic(lambda n: values[None] @ n / 40, 40, 0, t) for t in (0.1, 1e-4)
    )
    assert loose_result.replicates.shape[1] == 2000 < tight_result.replicates.shape[1]


def test_bootstrap_with_few_patients_expands_percentile_interval():
    values = np.random.default_rng(0).normal(size=10)
    result = Bootstrap.from_statistic(lambda counts: values[None] @ counts / 10, 10, seed=0)
    percentile_width = np.ptp(np.quantile(result.replicates, [0.025, 0.975]))
    expected_ratio = stats.t.ppf(0.975, 9) * np.sqrt(10 / 9) / stats.norm.ppf(0.975)
    assert np.ptp(result.intervals) / percentile_width == pytest.approx(expected_ratio, abs=0.05)
