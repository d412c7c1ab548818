"""Plots of the results of `compare`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve

from voxgrove._utils.validation import check_choice
from voxgrove.model_selection import Comparison
from voxgrove.model_selection._scorers import get_score_column
from voxgrove.plotting._axes import escape_mathtext, get_axes, get_color

_METRIC_LABELS = {"phi": "φ", "brier": "Brier score", "r2": "R²"}
_METRIC_LABELS |= {name: name.upper() for name in ("auc", "mae", "rmse")}


def plot_comparison(result: Comparison, metric: str | None = None, *, ax: Any = None) -> Axes:
    """Plot the score of each estimator with its 95% confidence interval, and return the axes.

    Overlapping intervals do not imply that two estimators are equal: see ``result.differences``.

    Parameters
    ----------
    result : Comparison
    metric : str, optional
        By default, the first column of ``result.table``: AUC, R² or the concordance index.
    ax : Axes, optional
    """
    table = result.table
    metric = table.columns[0] if metric is None else metric
    check_choice(metric, "metric", list(table.columns[::3]))
    (ax,) = get_axes(ax, 1, (6.4, 0.9 + 0.4 * len(table)))
    rows = range(len(table))
    colors = [get_color(row) for row in rows]
    ax.hlines(rows, table[f"{metric}_low"], table[f"{metric}_high"], colors, linewidth=2)
    ax.scatter(table[metric], rows, color=colors, zorder=3)
    ax.set_yticks(rows, map(escape_mathtext, table.index))
    xlabel = f"{_METRIC_LABELS.get(metric, metric)}, with 95% interval"
    ax.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    right_axis = ax.secondary_yaxis("right")
    right_axis.set_yticks(rows, result.summary()[metric], size="small")
    for axis in ax, right_axis:
        axis.tick_params(axis="y", length=0)
        axis.spines[["left", "right", "top"]].set_visible(False)
    ax.grid(axis="x", color="0.9")
    return ax


def plot_roc(result: Comparison, *, label: Any = None, ax: Any = None) -> Axes:
    """Plot the ROC curve of each classifier's pooled out-of-fold predictions, and return the axes.

    Parameters
    ----------
    result : Comparison
    label : optional
        The class of the one-vs-rest curve. For a binary target, by default the positive class.
    ax : Axes, optional
    """
    label = _resolve_label(result, label)
    ax = _prepare_unit_axes(ax, "1 - specificity", f"sensitivity for {escape_mathtext(label)}")
    for color, name, table in _iter_estimator_tables(result):
        y_true, y_score = table["y_true"] == label, get_score_column(table, label)
        legend_text = f"{name}, AUC {roc_auc_score(y_true, y_score):.3f}"
        ax.plot(*roc_curve(y_true, y_score)[:2], color=color, label=legend_text)
    return _add_legend(ax, "lower right")


def plot_calibration(
    result: Comparison, *, label: Any = None, n_bins: int = 10, ax: Any = None
) -> Axes:
    """Plot the calibration curve of each classifier's out-of-fold predictions; return the axes.

    Parameters
    ----------
    result : Comparison
        Classifiers without `predict_proba` are skipped.
    label : optional
        As for `plot_roc`.
    n_bins : int, default=10
        The number of quantile bins, which contain equally many predictions.
    ax : Axes, optional
    """
    label = _resolve_label(result, label)
    xlabel = f"predicted probability of {escape_mathtext(label)}"
    ax = _prepare_unit_axes(ax, xlabel, "observed fraction")
    for color, name, table in _iter_estimator_tables(result):
        if f"proba_{label}" in table.dropna(axis=1):
            y_true, y_proba = table["y_true"] == label, get_score_column(table, label).clip(0, 1)
            y, x = calibration_curve(y_true, y_proba, n_bins=n_bins, strategy="quantile")
            ax.plot(x, y, "o-", color=color, label=name, markersize=4)
    return _add_legend(ax, "upper left")


def _resolve_label(result: Comparison, label: Any) -> Any:
    if not result.positives:
        raise ValueError(f"result must compare classifiers; got {list(result.table)[::3]} metrics.")
    if label is None and len(result.positives) == 1:
        return result.positives[0]
    classes = np.unique(result.predictions["y_true"])
    if label not in classes.tolist():
        raise ValueError(f"label must be one of the classes {classes.tolist()}; got {label!r}.")
    return classes[classes == label].item()


def _iter_estimator_tables(result: Comparison) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the color, the escaped name and the predictions of each estimator."""
    table = result.predictions
    for index, name in enumerate(result.table.index):
        yield get_color(index), escape_mathtext(name), table[table["estimator"] == name]


def _prepare_unit_axes(ax: Any, xlabel: str, ylabel: str) -> Axes:
    (ax,) = get_axes(ax, 1, (4.8, 4.8))
    ax.axline((0, 0), (1, 1), color="0.7", linestyle=":", linewidth=1)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _add_legend(ax: Axes, location: Any) -> Axes:
    ax.legend(handles=ax.lines[1:], loc=location, frameon=False, fontsize="small")
    return ax
