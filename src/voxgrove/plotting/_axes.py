"""Helpers for Matplotlib axes, colors and text."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

# The colorblind-safe palette of Okabe and Ito, followed by additional colors.
COLORS = (
    *("#D55E00", "#009E73", "#56B4E9", "#E69F00", "#CC79A7", "#0072B2", "#B8AD1E"),
    *("#8E44AD", "#7F7F7F", "#8C564B"),
)


def get_color(index: int) -> str:
    """Return the color at `index`, cycling through `COLORS`."""
    return COLORS[index % len(COLORS)]


def escape_mathtext(text: Any) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def get_axes(ax: Any, n_panels: int, size: tuple[float, float], **options: Any) -> NDArray[Any]:
    """Validate `ax`, or create one row of `n_panels` axes in a new figure of `size` inches."""
    if ax is None:
        from matplotlib import pyplot  # imported lazily, because it starts a GUI backend

        ax = pyplot.subplots(1, n_panels, figsize=size, layout="compressed", **options)[1]
    axes = np.ravel(ax)
    if len(axes) != n_panels or not isinstance(axes[0], Axes):
        raise ValueError(f"ax must be {n_panels} Matplotlib axes; got {ax!r}.")
    return axes


def add_colorbar(ax: Axes, mappable: Any, label: str) -> Any:
    """Add a colorbar to the right of `ax`, with the same height."""
    return ax.figure.colorbar(mappable, ax.inset_axes((1.04, 0, 0.05, 1)), label=label)
