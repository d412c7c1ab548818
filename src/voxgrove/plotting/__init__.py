"""Plotting functions. Each draws on the Matplotlib axes `ax`, or on new ones, and returns them."""

from voxgrove.plotting._comparison import plot_calibration, plot_comparison, plot_roc
from voxgrove.plotting._deepforest import plot_deep_tree, plot_saliency
from voxgrove.plotting._overlays import (
    plot_hierarchy,
    plot_overlay,
    plot_scale_map,
    plot_uncertainty,
)

__all__ = [
    "plot_calibration",
    "plot_comparison",
    "plot_deep_tree",
    "plot_hierarchy",
    "plot_overlay",
    "plot_roc",
    "plot_saliency",
    "plot_scale_map",
    "plot_uncertainty",
]
