"""Selection of the image in a TIFF file, and assignment of its axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from voxgrove._imaging.io.lazy_array import LazyArray
from voxgrove._imaging.io.raster import ExtraSamples, Raster
from voxgrove._imaging.io.tiff import pixels
from voxgrove._imaging.io.tiff.detection import find_spacing_file
from voxgrove._imaging.io.tiff.spacing import read_embedded_spacing, read_spacing_file
from voxgrove._utils.limits import MAX_VALUES

_AXES_REMEDY = 'Save it with its axes: tifffile.imwrite(..., ome=True, metadata={"axes": "ZYX"})'


def open_tiff(path: Path, as_labels: bool, n_dims: int | None = None) -> Raster:
    """Open a TIFF image or stack, and defer its decoding.

    Parameters
    ----------
    path : Path
    as_labels : bool
        Whether to return the stored values, without the photometric interpretation.
    n_dims : {2, 3} or None
        The expected number of spatial axes. It matters only if the file does not declare its axes:
        its pages are channels in 2D, and otherwise slices.
    """
    with _open_series(path) as (tiff, series):
        page = series[0].keyframe
        axes, shape = _get_stored_axes(series)
        spacing_file = find_spacing_file(path)
        # nnU-Net reads any array with 3 axes as (z, y, x).
        if spacing_file and axes[1:] == "YX":
            axes = "ZYX"
        # By default, tifffile writes an array of 3 or 4 slices as the planes of a color image.
        elif axes == "SYX" and series[0].kind == "shaped":
            is_mask = as_labels and n_dims is None and prod(shape) <= MAX_VALUES
            if n_dims == 3 or (is_mask and np.diff(series[0].asarray()[:3], axis=0).any()):
                axes = "QYX"
        # It writes an array (rows, columns, channels) as one page per row, unless that is RGB.
        elif axes == "QYX" and n_dims == 2 and shape[2] < min(shape[:2]):
            axes = "YXC"
        order = _order_axes(axes, shape, n_dims, as_labels)

        n_rows, n_columns, n_slices, n_samples = (1 if i is None else shape[i] for i in order)
        spacing = None
        if n_slices > 1 and spacing_file:
            spacing = read_spacing_file(spacing_file)
        elif n_slices > 1 and ("Z" in axes or "I" in axes):
            spacing = read_embedded_spacing(tiff, page)
        if pixels.is_transposed(page):
            n_rows, n_columns = n_columns, n_rows
            spacing = spacing and (spacing[1], spacing[0], spacing[2])

        dtype, calibration = series[0].dtype, None
        is_palette = page.photometric == PHOTOMETRIC.PALETTE and not as_labels
        if tiff.is_imagej and prod(shape) > prod(page.shape):
            is_palette = False  # in ImageJ, it is a lookup table for displaying measured values
            calibration = _get_calibration(tiff.imagej_metadata) if n_slices > 1 else None
        if is_palette and n_samples > page.samplesperpixel:
            is_palette = False  # each page is a channel
        if is_palette:
            dtype, n_samples = np.dtype(np.uint8), 3
        elif calibration and not as_labels:
            dtype = np.dtype(np.float32)
        has_samples = order[3] is not None and axes[order[3]] == "S" and not is_palette
        n_colors, extra_samples = _describe_samples(page) if has_samples else (3, None)

    spatial_shape = (n_columns, n_rows, n_slices) if n_slices > 1 else (n_rows, n_columns)
    result_shape = (*spatial_shape, n_samples) if n_samples > 1 else spatial_shape
    read = partial(_read_samples, path, order, result_shape, as_labels, is_palette, calibration)
    samples = LazyArray(result_shape, dtype, read)
    return Raster(samples, len(spatial_shape), spacing, n_colors, extra_samples)


@contextmanager
def _open_series(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    """Yield the open file, and the tifffile series that make up its full-resolution image."""
    with TiffFile(path) as tiff:
        if len(tiff.pages) == 1:  # its OME metadata may describe a set of files
            tiff.is_ome = False
        _check_complete(tiff)
        yield tiff, _select_series(tiff)


def _check_complete(tiff: Any) -> None:
    """Raise EOFError for the truncations that tifffile only logs, or does not detect."""
    file, last_page = tiff.filehandle, tiff.pages[-1]
    file.seek(tiff.pages.next_page_offset)
    if file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise EOFError("the list of pages is incomplete")
    data_end = max(map(sum, zip(last_page.dataoffsets, last_page.databytecounts, strict=False)))
    if data_end > file.size and last_page.compression != COMPRESSION.NONE:
        raise EOFError("the last page is incomplete")
    # A slice that was extracted from a stack may keep its metadata, but no other slices follow it.
    is_stack = len(tiff.pages) > 1 or last_page.offset < data_end < file.size - 1
    n_images = tiff.imagej_metadata.get("images", 1) if tiff.is_imagej else 1
    if is_stack and n_images > 1 and tiff.series[0].kind == "generic":
        raise EOFError(f"the file lacks some of the {n_images} images in its ImageJ metadata")


def _select_series(tiff: Any) -> list[Any]:
    """Omit thumbnails and pyramid levels. Several series remain if they were appended as slices."""
    largest = max((series.keyframe for series in tiff.series), key=_count_pixels)

    def is_auxiliary(page: Any) -> bool:
        is_small = 2 * page.imagewidth <= largest.imagewidth + 1
        is_small &= 2 * page.imagelength <= largest.imagelength + 1
        return page is not largest and (is_small or page.is_reduced or page.is_mask)

    selected = [series for series in tiff.series if not is_auxiliary(series.keyframe)]
    if any(series.is_multifile for series in selected):
        raise ValueError("the OME image spans several files. Save it as a single file")
    if tiff.is_ome and any(page is None for series in selected for page in series):
        raise ValueError("the file lacks some of the planes that its OME metadata lists")
    formats = {(s.keyframe.shape, s.dtype, s.keyframe.photometric) for s in selected}
    are_pages = not tiff.is_ome and all(s.size == s.keyframe.size for s in selected)
    if len(selected) > 1 and not (are_pages and len(formats) == 1):
        images = ", ".join(f"{series.shape} {series.dtype}" for series in selected[:4])
        raise ValueError(
            f"the file contains {len(selected)} images, such as {images}; expected 1. Save each "
            "in a separate file"
        )
    return selected


def _count_pixels(page: Any) -> int:
    return page.imagewidth * page.imagelength


def _get_stored_axes(series: list[Any]) -> tuple[str, tuple[int, ...]]:
    """Return tifffile's axis codes and the shape of the decoded samples, without singleton axes.

    The codes are Z for slices, T for time, C for channels, S for the samples of a pixel, and I or Q
    for an axis of unknown meaning.
    """
    lengths = [("I", len(series)), *zip(series[0].axes.upper(), series[0].shape, strict=True)]
    if pixels.needs_rgb_conversion(series[0].keyframe):
        lengths = [*(pair for pair in lengths if pair[0] != "S"), ("S", 3)]
    axes, shape = zip(*((a, n) for a, n in lengths if n != 1 or a in "YX"), strict=True)
    return "".join(axes), shape


def _order_axes(
    axes: str, shape: tuple[int, ...], n_dims: int | None, as_labels: bool
) -> tuple[int | None, ...]:
    """Return the indices of the axes of rows, columns, slices and channels; None if absent."""
    other = [index for index, axis in enumerate(axes) if axis not in "YX"]
    undeclared = [] if n_dims == 2 else [index for index in other if axes[index] not in "CS"]
    depth = [index for index in other if axes[index] == "Z"] or undeclared
    channels = [index for index in other if index not in depth]
    description = f"the file has the axes {axes} with shape {shape}"
    if len(depth) > 1 or len(channels) > 1 or len(other) != len(axes) - 2:
        raise ValueError(
            f"{description}; expected Y, X, and at most one axis each of slices (Z) and channels "
            f"(C). {_AXES_REMEDY}"
        )
    if axes == "CYX" and (as_labels or n_dims == 3):
        raise ValueError(f"{description}, so its pages are channels, not slices. {_AXES_REMEDY}")
    return axes.index("Y"), axes.index("X"), min(depth, default=None), min(channels, default=None)


def _describe_samples(page: Any) -> tuple[int, ExtraSamples | None]:
    """Return the fields `n_colors` and `extra_samples` of a `Raster`."""
    n_colors = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    if page.samplesperpixel == n_colors or page.photometric > PHOTOMETRIC.PALETTE:
        return 3, None
    # RGB with a fourth sample is RGBA by convention, even if the ExtraSamples tag is missing.
    is_rgba = n_colors == 3 and page.samplesperpixel == 4
    declared = next(iter(page.extrasamples), EXTRASAMPLE.UNASSALPHA if is_rgba else None)
    if declared:
        return n_colors, "premultiplied" if declared == EXTRASAMPLE.ASSOCALPHA else "alpha"
    return n_colors, "unspecified" if n_colors == 3 else None


def _get_calibration(metadata: dict[str, Any]) -> tuple[float, float] | None:
    """Return ImageJ's linear calibration (intercept, slope), with which it stores signed values."""
    is_linear = metadata.get("cf") == 0 and {"c0", "c1"} <= metadata.keys()
    return (float(metadata["c0"]), float(metadata["c1"])) if is_linear else None


def _read_samples(
    path: Path,
    order: tuple[int | None, ...],
    result_shape: tuple[int, ...],
    as_labels: bool,
    is_palette: bool,
    calibration: tuple[float, float] | None,
) -> NDArray:
    """Decode the file as `Raster.samples`. `order` is the result of `_order_axes`."""
    with _open_series(path) as (_, series):
        page = series[0].keyframe
        arrays = [pixels.decode_series(part, path) for part in series]
        samples = np.stack(arrays) if len(arrays) > 1 else arrays[0]
        samples = samples.reshape(_get_stored_axes(series)[1])
        samples = samples.transpose([index for index in order if index is not None])
        samples = np.expand_dims(samples, [i for i, index in enumerate(order) if index is None])
        samples = pixels.apply_orientation(samples, page)  # (rows, columns, slices, samples)
        if calibration and not as_labels:
            samples = samples.astype(np.float32) * calibration[1] + calibration[0]
        elif not as_labels:
            samples = pixels.convert_to_intensities(samples, page, is_palette)
    return (samples if order[2] is None else samples.swapaxes(0, 1)).reshape(result_shape)
