"""Overlays of labels, supervoxels, scales and uncertainty on a scan.

Scans are displayed in neurological convention, as in nilearn: the subject's left is on the left.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging import count_values, match_segments
from voxgrove._utils.labels import find_background
from voxgrove.plotting._axes import add_colorbar, escape_mathtext, get_color
from voxgrove.plotting._slices import NORMAL_AXES, BackgroundImage

_ALL_PLANES = tuple(NORMAL_AXES)
_MAX_LEGEND_ENTRIES = 12


def plot_overlay(
    image: Any,
    labels: Any = None,
    truth: Any = None,
    *,
    channel: int | str = 0,
    label_names: Mapping[int, str] | None = None,
    position: ArrayLike | None = None,
    planes: str | Sequence[str] = _ALL_PLANES,
    ax: Any = None,
) -> NDArray[Any]:
    """Overlay a label map on three orthogonal slices of a scan, and return an array of axes.

    Parameters
    ----------
    image : case
        In any format that the segmenter accepts.
    labels : label map, optional
        Drawn as colored regions. Without any label map, an image with three axes is treated as 3D.
    truth : label map, optional
        Drawn as white contours.
    channel : int or str, default=0
        A channel index, or a channel name from a loader or dict.
    label_names : dict, optional
        Maps label values to names, as returned by a loader. If given, each label has the same
        color in every case. By default, the segment names of the label maps.
    position : (x, y, z), optional
        The intersection of the planes, in world coordinates in mm. By default, within the labels.
    planes : str or sequence of str, default=("sagittal", "coronal", "axial")
        A 2D image always has one panel.
    ax : Axes or sequence of Axes, optional
        One per plane.
    """
    names = dict(enumerate(label_names) if isinstance(label_names, list) else label_names or {})
    preferred = {str(name): value for value, name in names.items() if value > 0}
    (labels, truth), segment_values = match_segments([labels, truth], preferred)
    background = BackgroundImage.from_case(image, channel, truth if labels is None else labels)
    labels = None if labels is None else background.read_labels(labels, "labels")
    truth = None if truth is None else background.read_labels(truth, "truth")
    label_maps = [label_map for label_map in (truth, labels) if label_map is not None]
    background_label = find_background(value for m in label_maps for value in count_values(m))
    focus_mask = next(filter(np.any, (m != background_label for m in label_maps)), None)
    panels = background.draw_panels(planes, position, focus_mask, ax)

    names = {value: name for name, value in reversed(segment_values.items())} | names
    present = [] if labels is None else sorted(count_values(labels).keys() - {background_label})
    foreground = sorted({*names, *present} - {background_label})
    colors = {value: get_color(index) for index, value in enumerate(foreground)}
    for panel in panels:
        if labels is not None:
            values, indices = np.unique(panel.extract_slice(labels), return_inverse=True)
            palette = [to_rgba(colors.get(value, "none"), 0.6) for value in values.tolist()]
            panel.draw_slice(np.array(palette)[indices])
        if truth is not None:
            panel.draw_contours(truth, "white", 0.7)
    handles: list[Any] = []
    if len(present) <= _MAX_LEGEND_ENTRIES:
        handles += [Patch(color=colors[v], label=escape_mathtext(names.get(v, v))) for v in present]
    if truth is not None:
        handles.append(Line2D([], [], color="white", label="truth"))
    if handles:
        style = {"facecolor": "0.75", "edgecolor": "none", "fontsize": "small"}
        panels[-1].ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), **style)
    return np.array([panel.ax for panel in panels])


def plot_hierarchy(
    image: Any,
    hierarchy: Any,
    scales: Sequence[int] | None = None,
    *,
    channel: int | str = 0,
    position: ArrayLike | None = None,
    plane: str = "axial",
    ax: Any = None,
) -> NDArray[Any]:
    """Draw supervoxel contours as in figure 1 of Geremia et al. 2013, and return an array of axes.

    Parameters
    ----------
    image : case
    hierarchy : SupervoxelHierarchy
        Fitted on `image`.
    scales : sequence of int, optional
        By default, the three coarsest scales below the whole image.
    channel, position, plane
        As for `plot_overlay`.
    ax : sequence of Axes, optional
        One per scale.
    """
    if not hasattr(hierarchy, "widths_"):
        raise TypeError(f"hierarchy must be a fitted SupervoxelHierarchy; got {hierarchy!r:.80}.")
    if scales is None:
        scales = range(2, max(3, hierarchy.n_scales_))[-3:]
    maps = {scale: hierarchy.label_map(scale) for scale in scales}
    background = BackgroundImage.from_case(image, channel, maps[scales[0]])
    panels = background.draw_panels(plane, position, None, ax, n_copies=len(maps))
    for panel, (scale, supervoxels) in zip(panels, maps.items(), strict=True):
        panel.draw_contours(background.read_map(supervoxels, "the hierarchy"), "#F0E442", 0.5)
        width = f", {hierarchy.widths_[scale]:.3g} mm" if scale > 1 else ""
        panel.ax.set_title(f"scale {scale}{width}", size="medium")
    return np.array([panel.ax for panel in panels])


def plot_scale_map(
    image: Any,
    scale_map: Any,
    *,
    channel: int | str = 0,
    position: ArrayLike | None = None,
    planes: str | Sequence[str] = _ALL_PLANES,
    ax: Any = None,
) -> NDArray[Any]:
    """Overlay the scale at which each voxel was classified, and return an array of axes.

    Parameters
    ----------
    image : case
    scale_map : map
        One result of `SARFSegmenter.predict_scale`, as in figure 3 of Geremia et al. 2013. Fine
        scales are red, and coarse scales blue.
    channel, position, planes, ax
        As for `plot_overlay`. By default, the planes intersect in a region of fine scales.
    """
    background = BackgroundImage.from_case(image, channel, scale_map)
    scales = background.read_map(scale_map, "scale_map")
    max_scale = max(2.0, float(scales.max()))
    focus_mask = (scales >= 1) & (scales < max_scale - 0.5)
    panels = background.draw_panels(planes, position, focus_mask, ax)
    for panel in panels:
        values = np.ma.masked_less(panel.extract_slice(scales), 0.5)
        mappable = panel.draw_slice(values, cmap="RdYlBu", vmin=1, vmax=max_scale, alpha=0.65)
    colorbar = add_colorbar(panels[-1].ax, mappable, "scale of the decision")
    colorbar.locator = MaxNLocator(integer=True)
    return np.array([panel.ax for panel in panels])


def plot_uncertainty(
    image: Any,
    uncertainty: Any,
    *,
    channel: int | str = 0,
    position: ArrayLike | None = None,
    planes: str | Sequence[str] = _ALL_PLANES,
    ax: Any = None,
) -> NDArray[Any]:
    """Overlay the uncertainty of a segmentation, and return an array of axes.

    Parameters
    ----------
    image : case
    uncertainty : map
        One result of `SARFSegmenter.predict_uncertainty`, with values from 0 to 1.
    channel, position, planes, ax
        As for `plot_overlay`. By default, the planes intersect in a region of high uncertainty.
    """
    background = BackgroundImage.from_case(image, channel, uncertainty)
    uncertainty = np.nan_to_num(background.read_map(uncertainty, "uncertainty"))
    panels = background.draw_panels(planes, position, uncertainty > uncertainty.max() / 3, ax)
    for panel in panels:
        values = panel.extract_slice(uncertainty)
        alpha = (4.0 * values).clip(0, 1)
        mappable = panel.draw_slice(values, cmap="plasma", vmin=0, vmax=1, alpha=alpha)
    add_colorbar(panels[-1].ax, mappable, "uncertainty")
    return np.array([panel.ax for panel in panels])
