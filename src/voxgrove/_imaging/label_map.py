"""Reading label maps, and validating their values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.case import SegmentSelection, split_case
from voxgrove._imaging.image import Image
from voxgrove._imaging.io.embedded_segments import check_embedded_values
from voxgrove._imaging.label_grid import (
    compute_union_grid,
    create_lazy_labels,
    find_reference_placement,
    get_extra,
    get_header,
    is_empty_placeholder,
)
from voxgrove._imaging.segment_merging import find_nonzero_indices, merge_segments
from voxgrove._imaging.segments import (
    SegmentTable,
    assign_values,
    get_structure_masks,
)

_ROUNDING_TOLERANCE = 0.1  # files with a scale factor deviate from integers by a few hundredths
_MAX_UNCHECKED_LABELS = 24  # with more distinct values, the input may be an intensity image
_MAX_SMALL_LABEL = 8  # no scan consists of integers up to this
_MAX_CHANGE_RATE = 0.2  # the fraction of consecutive foreground voxels of a label map that differ
_MAX_ATLAS_LABELS = 200  # an upsampled 8-bit image has more values
_SWAP_HINT = "It may be an intensity image, or images and labels may be in swapped order."


def open_labels(label_map: Any, name: str, n_dims: int | None = None) -> Image:
    """Open a label map, and check that it has one value per voxel.

    Its segments are merged when the voxels are read. Unless `label_map` is a result of
    `match_segments`, their values do not depend on any other case.
    """
    if isinstance(label_map, Mapping) and len(label_map) != 1:
        values = assign_values([SegmentTable.from_label_map(label_map, name)])
        label_map = SegmentSelection(label_map, values)
    selection = label_map if isinstance(label_map, SegmentSelection) else None
    if selection and isinstance(selection.source, Mapping):
        return _open_structure_masks(selection, name, n_dims)
    items = split_case(label_map)
    if len(items) != 1:
        raise ValueError(f"{name} must be one label map; got {len(items)} items. {_SWAP_HINT}")
    image = Image.open(items[0], name, n_dims, as_labels=True)
    if table := SegmentTable.from_image(items[0], image):
        selection = selection or SegmentSelection(label_map, assign_values([table]))
        return _open_segments(image, table, selection)
    if image.n_channels != 1:
        raise ValueError(
            f"{image.name} has shape {image.data.shape}; expected a {image.n_dims}D label map with "
            f"one value per voxel. Merge layers or colors into one channel. {_SWAP_HINT}"
        )
    return image


def open_case_labels(case: Any, label_map: Any, name: str) -> Image:
    """Open a label map with the number of spatial axes of its `case`.

    Viewers save the label map of a 2D image with a third axis of length 1.
    """
    labels = open_labels(label_map, name)
    if labels.shape[2:] != (1,) or not (items := split_case(case)):
        return labels
    image = Image.open(items[0], f"the image for {name}")
    return replace(labels, n_dims=2) if image.n_dims == 2 else labels


def _open_structure_masks(selection: SegmentSelection, name: str, n_dims: int | None) -> Image:
    """Open a dict with one binary mask per structure."""
    items = get_structure_masks(selection.source)
    selected = {key: item for key, item in items.items() if selection.get_value(key)}
    masks = {
        key: open_labels(item, f"the mask {key!r} of {name}", n_dims)
        for key, item in (selected or dict(list(items.items())[:1])).items()
    }
    if not masks:
        raise ValueError(f"{name} has no masks; expected at least one, which may be empty.")
    reference, placements = compute_union_grid(images := list(masks.values()))

    def read_masks() -> NDArray:
        segments = []
        for key, placement in zip(selected, placements, strict=False):
            flat = placement.orient(read_values(masks[key])).ravel("F")
            indices = find_nonzero_indices(flat)
            foreground = flat[indices]
            if np.any(foreground != foreground[:1]):
                raise ValueError(
                    f"{masks[key].name} has the values {np.unique(foreground)[:8].tolist()}; "
                    "expected a binary mask. Pass a map of several structures without a dict"
                )
            segments.append((key, indices))
        return merge_segments(segments, placements[0].shape, selection, allow_nested=True)

    placement = placements[images.index(reference)]
    return create_lazy_labels(replace(reference, name=name), placement, read_masks)


def _open_segments(image: Image, table: SegmentTable, selection: SegmentSelection) -> Image:
    """Open the named segments of one file."""
    locations = get_extra(image, "segment_layers") or {v: (0, v) for _, v in table.entries}
    if max(
        layer for layer, _ in locations.values()
    ) >= image.n_channels and not is_empty_placeholder(image):
        raise ValueError(f"{image.name} has {image.n_channels} layer(s); its header lists more.")
    placement = find_reference_placement(image)

    def iter_segments() -> Iterator[tuple[str, NDArray[np.intp]]]:
        try:
            voxels = image.read()
        except ValueError:
            if not hasattr(image.data, "read_segment"):
                raise
            # Overlapping DICOM segments are read separately, which decodes the file for each.
            for name, value in table.entries:
                if selection.get_value(name):
                    yield (
                        name,
                        find_nonzero_indices(placement.orient(image.data.read_segment(value))),
                    )
            return
        check_embedded_values(get_header(image), voxels)
        for layer in range(image.n_channels):
            values = placement.orient(read_values(replace(image, data=voxels[..., layer])))
            flat = values.ravel("F")
            indices = find_nonzero_indices(flat)
            foreground, is_named = flat[indices], np.zeros(len(indices), bool)
            for name, value in table.entries:
                if locations[value][0] == layer:
                    is_segment = foreground == (locations[value][1] or foreground[:1])
                    is_named |= is_segment
                    yield name, indices[is_segment]
            if not is_named.all():
                raise ValueError(
                    f"layer {layer} has the value {foreground[is_named.argmin()]}, which its "
                    "header assigns to no segment. Save it without the names: for a relabeled "
                    "prediction, use nibabel.Nifti1Image(array, affine) without its header"
                )

    def read_segments() -> NDArray:
        return merge_segments(iter_segments(), placement.shape, selection, allow_nested=False)

    return create_lazy_labels(image, placement, read_segments)


def read_values(labels: Image) -> NDArray[np.integer]:
    """Read a label map as an integer array of shape (x, y, z), in storage order."""
    values = labels.read()[..., 0]
    if values.dtype.kind == "f" and np.isnan(values.min()) and not np.isnan(values).all():
        values = np.where(np.isnan(values), 0, values)  # SPM pads resliced images with NaN
    flat = values.ravel(order="K")
    foreground = flat[flat != 0]
    if len(foreground) == 0:
        return values if values.dtype.kind != "f" else np.zeros_like(values, dtype=np.uint8)

    if values.dtype.kind == "f":
        rounded = np.rint(foreground)
        with np.errstate(invalid="ignore"):
            is_integer = (abs(foreground - rounded) <= _ROUNDING_TOLERANCE) & (abs(rounded) < 2**31)
        if not is_integer.all():
            raise ValueError(
                f"{labels.name} contains the value {foreground[is_integer.argmin()]:.4g}; expected "
                f"integers. {_SWAP_HINT} Resample labels with nearest-neighbor interpolation only."
            )
        dtype = get_label_dtype(int(rounded.min()), int(rounded.max()))
        values = np.rint(values, out=np.empty_like(values, dtype=dtype), casting="unsafe")
        foreground = rounded

    # In an intensity image most consecutive values differ, unlike in an atlas with many labels.
    changes_often = np.count_nonzero(foreground[1:] != foreground[:-1]) > len(foreground) / 2
    if changes_often and (n_values := len(np.unique(foreground))) > _MAX_UNCHECKED_LABELS:
        # Consecutive values of sparse scribbles differ too, but their voxels are not adjacent.
        is_labeled = values.ravel(order="K") != 0
        if np.count_nonzero(is_labeled[1:] & is_labeled[:-1]) > len(foreground) / 2:
            raise ValueError(
                f"{labels.name} has {n_values} distinct values that change from voxel to voxel; "
                f"expected a label map. {_SWAP_HINT} JPEG is lossy and cannot store labels."
            )
    return values


def resembles_label_map(voxels: NDArray) -> bool:
    """Return True if an image that is not constant consists of regions, like a mask or an atlas."""
    flat = np.nan_to_num(voxels.ravel(order="K"))
    low, high = flat.min(), flat.max()
    if low == high or low not in (-1, 0, 1):
        return False
    foreground = flat[flat != low]
    if high <= 1 and np.mean(foreground == high) > 0.5:  # also a linearly interpolated mask
        return True
    if not np.array_equal(foreground, np.rint(foreground)):
        return False
    if high <= _MAX_SMALL_LABEL:
        return True
    change_rate = np.mean(foreground[1:] != foreground[:-1])
    return bool(change_rate < _MAX_CHANGE_RATE and len(np.unique(foreground)) <= _MAX_ATLAS_LABELS)


def check_label_values(labels: Any, name: str) -> list[int]:
    """Validate the parameter `name`, one or more label values, and return it as a list."""
    values = np.array(list(labels) if isinstance(labels, Iterable) else [labels])
    if values.ndim != 1 or not values.size or values.dtype.kind not in "biuf" or any(values % 1):
        raise ValueError(f"{name} must be one or more integers; got {labels!r}.")
    return values.astype(int).tolist()


def get_label_dtype(min_label: int, max_label: int) -> np.dtype:
    """Return the smallest integer dtype that can represent `min_label` and `max_label`."""
    return np.min_scalar_type(max_label if min_label >= 0 else min(min_label, -max_label - 1))


def count_values(values: NDArray[np.integer]) -> dict[int, int]:
    """Return the voxel count of each value in `values`."""
    flat = values.ravel(order="K")
    labels, counts = np.unique(flat[flat != 0], return_counts=True)  # avoids sorting the zeros
    nonzero_counts = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    n_zeros = flat.size - int(counts.sum())
    return {0: n_zeros} | nonzero_counts if n_zeros else nonzero_counts
