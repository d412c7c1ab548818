"""Plots of the trees and the saliency maps of a deep forest."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.offsetbox import AnnotationBbox, OffsetImage, TextArea, VPacker
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import _safe_indexing, check_consistent_length, check_scalar

from voxgrove._tree import LEAF
from voxgrove.plotting._axes import add_colorbar, escape_mathtext, get_axes, get_color

_MAX_CLASSES = 4
_NODE_SIZE = 1.45, 2.1  # the width of a leaf and the height of a level, in inches


def plot_deep_tree(
    forest: Any, X: ArrayLike, y: ArrayLike | None = None, *, tree: int = 0, ax: Any = None
) -> Axes:
    """Draw one tree of a deep forest, with up to four of the crops that reach each node.

    A split node shows its feature and threshold. Crops above the threshold go to the right child.

    Parameters
    ----------
    forest : fitted deep forest
    X : array-like of shape (n_samples, ...)
        The crops to route through the tree; a forest stores none. The first channel is shown, and
        in 3D the central slice along the last axis.
    y : array-like of shape (n_samples,), optional
        For a classifier with at most four classes, each node then shows its class counts.
    tree : int, default=0
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    images = _get_first_channel(forest, X)
    images = images[..., images.shape[3] // 2] if images.ndim == 4 else images
    check_scalar(tree, "tree", Integral, min_val=0, max_val=len(forest.forest_.trees) - 1)
    check_consistent_length(images, y)
    paths, offsets = forest.decision_path(X)
    node_indicator = paths[:, offsets[tree] : offsets[tree + 1]].toarray().astype(bool)
    splits = forest.forest_.trees[tree].splits
    positions = _compute_layout(splits.feature, splits.left_child)
    n_leaves, n_levels = positions[:, 0].max() + 1, 1 - positions[:, 1].min()
    (ax,) = get_axes(ax, 1, (max(3, _NODE_SIZE[0] * n_leaves), _NODE_SIZE[1] * n_levels))
    ax.set(xlim=(-0.5, n_leaves - 0.5), ylim=(0.5 - n_levels, 0.5))
    ax.set_axis_off()

    node_size = ax.get_position().size * ax.figure.get_size_inches() / (n_leaves, n_levels)
    scale = min(1.2, *(node_size / _NODE_SIZE))
    norm = Normalize(*np.quantile(images, [0.001, 0.999]))
    for node, position in enumerate(positions):
        rows = np.flatnonzero(node_indicator[:, node])
        lines = [f"{len(rows)} crops"]
        if y is not None and 0 < len(getattr(forest, "classes_", ())) <= _MAX_CLASSES:
            rows = rows[np.argsort(np.ravel(y)[rows], kind="stable")]
            counts = zip(*np.unique(np.ravel(y)[rows], return_counts=True), strict=True)
            lines = [f"{escape_mathtext(label)}: {n}" for label, n in counts] or lines
        if is_split := splits.feature[node] != LEAF:
            lines.append(f"feature {splits.feature[node]} > {splits.threshold[node]:.2f}?")
            for child, edge_label in enumerate(("no", "yes"), splits.left_child[node]):
                ax.plot(*np.transpose([position, positions[child]]), color="0.6", linewidth=1)
                style: Any = {"size": 8 * scale, "ha": "center", "va": "center"}
                ax.text(
                    *(position + positions[child]) / 2, edge_label, backgroundcolor="white", **style
                )
        mosaic = _tile_images(images, rows)
        thumbnail = OffsetImage(mosaic, zoom=72 * scale / max(mosaic.shape), cmap="gray", norm=norm)
        text = TextArea("\n".join(lines), textprops={"size": 8 * scale, "ma": "center"})
        box = VPacker(children=[thumbnail, text], align="center", pad=0, sep=3)
        box_style = {"edgecolor": get_color(5 if is_split else 1), "boxstyle": "round"}
        ax.add_artist(AnnotationBbox(box, position, bboxprops=box_style, pad=0.25 * scale))
    return ax


def _compute_layout(feature: NDArray[np.int32], child: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return each node's (x, -depth). Leaves are at x = 0, 1, ..., and parents are centered."""
    positions, n_leaves = np.zeros((len(feature), 2)), 0

    def assign_position(node: int, depth: int) -> float:
        nonlocal n_leaves
        if feature[node] == LEAF:
            x, n_leaves = float(n_leaves), n_leaves + 1
        else:
            x = sum(assign_position(child[node] + i, depth + 1) for i in (0, 1)) / 2
        positions[node] = x, -depth
        return x

    assign_position(0, 0)
    return positions


def _tile_images(images: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[Any]:
    """Arrange up to four images, evenly spaced over `rows`, in a 2 x 2 grid with NaN borders."""
    indices = np.unique((np.arange(4) + 0.5) * len(rows) // 4).astype(int)[: len(rows)]
    tiles = np.full((4, *images.shape[1:]), np.nan)
    tiles[: len(indices)] = images[rows[indices]]
    tiles = np.pad(tiles, [(0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    return np.block([[tiles[0], tiles[1]], [tiles[2], tiles[3]]])[:-1, :-1]


def plot_saliency(forest: Any, X: ArrayLike, index: int = 0, *, ax: Any = None) -> Axes:
    """Overlay the saliency map on one crop: red increases the prediction, and blue decreases it.

    Parameters
    ----------
    forest : fitted deep forest
    X : array-like of shape (n_samples, ...)
    index : int, default=0
        The index of the crop in X. The first channel is shown, and in 3D the most salient slice
        along the last axis.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    sample = _safe_indexing(X, [index])
    (image,), (saliency,) = _get_first_channel(forest, sample), forest.saliency(sample)
    if image.ndim == 3:
        totals = np.abs(saliency).sum(axis=(0, 1))
        peaks = np.flatnonzero(totals == totals.max())
        image, saliency = (volume[..., peaks[len(peaks) // 2]] for volume in (image, saliency))
    (ax,) = get_axes(ax, 1, (4.6, 3.4))
    limit = np.abs(saliency).max() or 1.0
    ax.imshow(image, cmap="gray")
    opacity = 0.6 * np.abs(saliency) / limit
    mappable = ax.imshow(saliency, cmap="bwr", vmin=-limit, vmax=limit, alpha=opacity)
    add_colorbar(ax, mappable, "support for the prediction")
    (prediction,) = forest.predict(sample)
    if hasattr(forest, "classes_"):
        probability = forest.predict_proba(sample).max()
        title = f"{escape_mathtext(prediction)}, with probability {probability:.2f}"
    else:
        title = f"{prediction:.3g}"
    ax.set(xticks=[], yticks=[])
    ax.set_title(f"predicted: {title}", size="medium")
    return ax


def _get_first_channel(forest: Any, X: ArrayLike) -> NDArray[np.float32]:
    """Return the first standardized channel, of shape (n_samples, *spatial_shape)."""
    if not hasattr(forest, "saliency"):
        raise TypeError(
            f"forest must be a deep forest; got a {type(forest).__name__}. For a Pipeline, pass "
            "pipeline[-1] and pipeline[:-1].transform(X)."
        )
    images = np.concatenate([batch.values[:, 0] for batch in forest._iter_input_batches(X)])
    if images.ndim == 1:
        raise ValueError("This plot requires images; the forest was fitted on flat data.")
    return images
