import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier

from voxgrove import plotting
from voxgrove.model_selection import compare


def test_comparison_plots_match_result_table():
    X = np.random.default_rng(0).normal(size=(80, 2))
    y = np.where(X.sum(axis=1) > 0, "diseased", "healthy")
    models = {"_$a": LogisticRegression(), "ridge": RidgeClassifier()}
    result = compare(models, X[:, :1], y, cv=3, tol=0.1)
    bars = plotting.plot_comparison(result, "phi").collections[0].get_segments()
    np.testing.assert_array_equal(np.array(bars)[..., 0], result.table[["phi_low", "phi_high"]])
    ax = plotting.plot_roc(result)
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in ax.lines[1:]]
    assert areas == pytest.approx(result.table.auc.tolist())
    assert len(ax.get_legend().texts) == 2
    _, curve = plotting.plot_calibration(result, label="diseased", n_bins=4).lines
    assert curve.get_ydata() == pytest.approx(curve.get_xdata(), abs=0.2)
    with pytest.raises(ValueError, match="must compare classifiers"):
        plotting.plot_roc(compare({"linear": LinearRegression()}, X, X[:, 0], cv=2, tol=0.1))
