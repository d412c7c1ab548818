"""Display of orthogonal slices of a scan, in canonical orientation and physical aspect ratio."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from nibabel.affines import apply_affine
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging import compute_bounding_box, format_case_name
from voxgrove._imaging.case import (
    emit_orientation_warnings,
    get_channel_names,
    open_case,
    split_case,
)
from voxgrove._imaging.geometry.bounding_box import Box
from voxgrove._imaging.image import Image
from voxgrove._imaging.label_grid import locate_in_scan
from voxgrove._imaging.label_map import open_case_labels, open_labels, read_values
from voxgrove._imaging.preprocessing.foreground_mask import detect_background_value
from voxgrove._imaging.preprocessing.normalization import sample_foreground
from voxgrove._utils.validation import check_choice
from voxgrove.plotting._axes import get_axes

NORMAL_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_MARGIN_FRACTION = 0.04
_MAX_PANEL_HEIGHT_INCHES = 3.2


@dataclass(frozen=True)
class BackgroundImage:
    """One channel of a case, on which overlays are drawn. All arrays are in canonical orientation.

    Attributes
    ----------
    image : Image
        The first image of the case, which defines its grid.
    voxels : ndarray of shape (x, y, z)
    box : tuple of 3 slices
        The displayed region: the bounding box of the foreground, plus a margin.
    display_range : (float, float)
        The intensities that are displayed as black and white.
    """

    image: Image
    voxels: NDArray[Any]
    box: Box
    display_range: tuple[float, float]

    @classmethod
    def from_case(cls, case: Any, channel: int | str, overlay: Any) -> Self:
        """Read a channel by index or name. `overlay`, if not None, determines 2D or 3D."""
        names = get_channel_names(case)
        if overlay is None:
            n_dims = Image.open(split_case(case)[0], "the image").n_dims
        else:
            n_dims = open_case_labels(case, overlay, "the map").n_dims
        images = open_case(case, format_case_name(case, 0), n_dims, names)
        emit_orientation_warnings(images)
        sources = [(image, index) for image in images for index in range(image.n_channels)]
        check_choice(channel, "channel", [*range(len(sources)), *names])
        source, index = sources[names.index(channel) if isinstance(channel, str) else channel]
        voxels = source.grid.orient(source.read())[..., index : index + 1]
        voxels = images[0].grid.resample_from(voxels, source.grid)[..., 0]
        background = detect_background_value(voxels)
        foreground_mask = (voxels != background) & np.isfinite(voxels)
        box = compute_bounding_box(foreground_mask) or tuple(slice(0, n) for n in voxels.shape)
        margins = [round(_MARGIN_FRACTION * n) for n in voxels.shape]
        limits = zip(box, margins, voxels.shape, strict=True)
        box = tuple(slice(max(s.start - m, 0), min(s.stop + m, n)) for s, m, n in limits)
        sample = sample_foreground(voxels, background)
        low, high = np.quantile(sample, [0.002, 0.998]) if len(sample) else (0, 1)
        return cls(images[0], voxels, box, (low if low < high else min(background, high - 1), high))

    def read_labels(self, labels: Any, name: str) -> NDArray[np.integer]:
        """Read a label map of this case."""
        overlay = open_labels(labels, name, self.image.n_dims)
        return locate_in_scan(overlay, self.image).orient(read_values(overlay))

    def read_map(self, values: Any, name: str) -> NDArray[Any]:
        """Read a real-valued map of this case."""
        overlay = open_labels(values, name, self.image.n_dims)
        return locate_in_scan(overlay, self.image).orient(overlay.read()[..., 0])

    def compute_extent(self, normal_axis: int) -> NDArray[np.float64]:
        """Return the displayed width and height of a slice, in mm."""
        lengths = [s.stop - s.start for s in self.box] * self.image.grid.spacing
        return np.delete(lengths, normal_axis)

    def draw_panels(
        self, planes: Any, position: Any, focus_mask: NDArray | None, ax: Any, n_copies: int = 1
    ) -> list["Panel"]:
        """Draw `n_copies` of the `planes` through `position`. A 2D image has only one plane."""
        voxel = self._select_voxel(position, focus_mask)
        names = list(planes) if isinstance(planes, list | tuple) else [planes]
        for name in names or [planes]:
            check_choice(name, "planes", NORMAL_AXES)
        normals = ([NORMAL_AXES[n] for n in names] if self.image.n_dims == 3 else [2]) * n_copies
        widths = np.array([np.divide(*self.compute_extent(axis)) for axis in normals]).clip(0.3, 3)
        height = min(_MAX_PANEL_HEIGHT_INCHES, 11 / widths.sum())
        figure_size = height * widths.sum() + 1.5, height + 0.3
        axes = get_axes(ax, len(normals), figure_size, width_ratios=widths)
        return [self._draw_panel(axes[i], axis, voxel) for i, axis in enumerate(normals)]

    def _select_voxel(self, position: ArrayLike | None, focus_mask: NDArray | None) -> list[int]:
        """Return the voxel at a world `position`, or else one in the widest part of the mask."""
        if position is not None:
            point = np.append(position, [0] * (3 - self.image.n_dims))
            if point.shape == (3,):
                voxel = np.rint(apply_affine(np.linalg.inv(self.image.grid.affine), point))
                if ((voxel >= 0) & (voxel < self.voxels.shape)).all():
                    return voxel.astype(int).tolist()
            raise ValueError(f"position must be inside the scan, in world mm; got {position}.")
        if focus_mask is None or not focus_mask.any():
            return [(s.start + s.stop) // 2 for s in self.box]
        z = find_median_argmax(focus_mask.sum(axis=(0, 1)))
        y = find_median_argmax(focus_mask[..., z].sum(axis=0))
        return [find_median_argmax(focus_mask[:, y, z]), y, z]

    def _draw_panel(self, ax: Axes, normal_axis: int, voxel: list[int]) -> "Panel":
        panel = Panel(ax, self, normal_axis, voxel[normal_axis])
        vmin, vmax = self.display_range
        panel.draw_slice(panel.extract_slice(self.voxels), cmap="gray", vmin=vmin, vmax=vmax)
        ax.set(xticks=[], yticks=[], facecolor="black")
        if self.image.affine is not None and self.image.n_dims == 3:
            left_label, right_label = ("P", "A") if normal_axis == 0 else ("L", "R")
            coordinate = apply_affine(self.image.grid.affine, voxel)[normal_axis]
            caption = f"{'xyz'[normal_axis]} = {round(coordinate)} mm"
            style: Any = {"color": "white", "size": "small", "transform": ax.transAxes}
            style["path_effects"] = [withStroke(linewidth=2, foreground="black")]
            ax.text(0.02, 0.98, left_label, ha="left", va="top", **style)
            ax.text(0.98, 0.98, right_label, ha="right", va="top", **style)
            ax.text(0.02, 0.02, caption, ha="left", va="bottom", **style)
        return panel


@dataclass(frozen=True)
class Panel:
    """One slice on a Matplotlib axes whose data coordinates are in mm."""

    ax: Axes
    background: BackgroundImage
    normal_axis: int
    slice_index: int

    def extract_slice(self, volume: NDArray[Any]) -> NDArray[Any]:
        """Return the displayed region of a canonical volume, with rows from bottom to top."""
        box = list(self.background.box)
        box[self.normal_axis] = slice(self.slice_index, self.slice_index + 1)
        return volume[*box].squeeze(self.normal_axis).T

    def draw_slice(self, values: NDArray[Any], **style: Any) -> Any:
        """Draw the result of `extract_slice`, or an RGBA image of the same shape."""
        width, height = self.background.compute_extent(self.normal_axis)
        extent = 0, width, 0, height
        return self.ax.imshow(values, origin="lower", extent=extent, interpolation="none", **style)

    def draw_contours(self, volume: NDArray[Any], color: str, width: float) -> None:
        """Draw the boundaries between different values in the displayed slice of `volume`."""
        values = self.extract_slice(volume)
        # Segments have shape (n_segments, 2 endpoints, 2 coordinates), in pixels.
        vertical = np.argwhere(np.diff(values, axis=1))[:, None, ::-1] + [[1, 0], [1, 1]]
        horizontal = np.argwhere(np.diff(values, axis=0))[:, None, ::-1] + [[0, 1], [1, 1]]
        pixel_size = self.background.compute_extent(self.normal_axis) / values.shape[::-1]
        segments: Any = np.concatenate((vertical, horizontal)) * pixel_size
        self.ax.add_collection(LineCollection(segments, colors=color, linewidths=width), False)


def find_median_argmax(values: NDArray[Any]) -> int:
    """Return the median of the indices at which `values` is maximal."""
    indices = np.flatnonzero(values == values.max())
    return int(indices[len(indices) // 2])
