"""Splitting of label maps into connected components, with one table row per lesion."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage.measure import label

from voxgrove._imaging import (
    as_cases,
    check_case_order,
    compute_bounding_box,
    match_segments,
    resolve_case_names,
)
from voxgrove._imaging.case import assign_scan_ids, get_channel_names, open_case, to_object_array
from voxgrove._imaging.image import create_io_executor
from voxgrove._imaging.label_map import (
    check_label_values,
    count_values,
    open_case_labels,
    open_labels,
)
from voxgrove._tree import encode_groups
from voxgrove._utils.labels import (
    LabelCounts,
    find_background,
    find_mixed_encodings,
    find_unlabeled_value,
    raise_first_problem,
)
from voxgrove._utils.validation import check_finite
from voxgrove.lesions._lesion import MIN_COMPONENT_FRACTION, Lesion, compose_boxes, read_mask
from voxgrove.lesions._merging import Layout, classify_layout, merge_fragments
from voxgrove.lesions._table import LESION_COLUMNS

_Component = tuple[Lesion, int]  # a lesion and its label value

_MIN_VOLUME_ML = 0.014  # a sphere with a diameter of 3 mm


class _SplitMask(NamedTuple):
    """The components of a mask by descending volume, and the counts and layout of its values."""

    components: list[_Component]
    counts: dict[int, int]
    background: int
    layout: Layout


def split_lesions(
    images: Any,
    masks: Any,
    groups: ArrayLike | None = None,
    *,
    names: Sequence[str] | None = None,
    labels: ArrayLike | None = None,
    min_volume: float | None = None,
    merge_distance: float = 5.0,
    n_jobs: int | None = -1,
) -> pd.DataFrame:
    """Create a table with one row per lesion: a 26-connected component and its fragments.

    Parameters
    ----------
    images : sequence of cases
        In any format that the segmenter accepts. Only their headers are read.
    masks : sequence of label maps
        Named segments get the values of `voxgrove.get_segment_values`.
    groups : array-like of shape (n_cases,), optional
        The patient of each scan. By default, each distinct scan is a separate patient.
    names : sequence of str, optional
        The case names. By default, they are derived from the file names.
    labels : int or sequence of ints, optional
        The label values whose union is the lesion mask: 2 if 1 is the liver, or [1, 2, 4] for a
        glioma. By default, all values except the lowest, the background. Values that enclose each
        other are subregions of one lesion, and other values form separate lesions. If the outer
        value may be an organ, ValueError is raised.
    min_volume : float, optional
        Lesions below this volume in ml are dropped. By default, those smaller than both a sphere
        of 3 mm diameter and 1% of the scan's largest lesion are dropped, with a warning.
    merge_distance : float, default=5
        A component within this distance in mm of one with over ten times its volume is a fragment
        of that lesion. With 0, every component is a lesion.
    n_jobs : int or None, default=-1

    Returns
    -------
    DataFrame
        An X for `LesionCropper`, `LesionFeatures` and `compare`, with the columns ``image``,
        ``mask``, ``patient``, ``case``, ``lesion`` (from 1 in each case, by descending volume) and
        ``mask_value``. The last four are never passed to a model.

    Warns
    -----
    UserWarning
        With the names of the scans without a lesion, and the number of dropped components.
    """
    images, masks = as_cases(images, "images"), as_cases(masks, "masks")
    if len(images) != len(masks):
        raise ValueError(f"masks must have the length of images, {len(images)}; got {len(masks)}.")
    check_case_order(images, masks, "images", "masks")
    masks, _ = match_segments(masks)
    if min_volume is not None:
        check_finite(min_volume, "min_volume", allow_zero=True)
    check_finite(merge_distance, "merge_distance", allow_zero=True)
    label_values = None if labels is None else check_label_values(labels, "labels")
    names = resolve_case_names(images, names)
    encode_groups(groups, len(images))  # validates groups
    if groups is None:
        patients = [names[scan_id] for scan_id in assign_scan_ids(images)]
    else:
        patients = np.asarray(groups).tolist()

    def split_case(index: int, background: int | None = None) -> _SplitMask:
        case = images[index], masks[index], names[index]
        return _split_mask(*case, label_values, background, merge_distance)

    executor = create_io_executor(n_jobs, open_labels(masks[0], f"the mask of {names[0]}"))
    results = executor.map(split_case, range(len(images)))
    _check_encodings(
        {f"the mask of {n}": r.counts for n, r in zip(names, results, strict=True)}, label_values
    )
    if labels is None:  # one mask alone may be entirely background
        background = find_background(value for result in results for value in result.counts)
        for index, result in enumerate(results):
            if result.background != background:
                results[index] = split_case(index, background)
        _check_layouts([result.layout for result in results], names)
    unfiltered = [result.components for result in results]
    filtered = [_filter_by_volume(components, min_volume) for components in unfiltered]
    if min_volume is None and (n_dropped := sum(map(len, unfiltered)) - sum(map(len, filtered))):
        warnings.warn(
            f"Dropped {n_dropped} small connected components; min_volume=0 keeps them.",
            stacklevel=2,
        )
    if not any(filtered):
        raise ValueError(f"masks contain no lesion with {labels=} and {min_volume=}. Check both.")
    if skipped := [name for index, name in enumerate(names) if not filtered[index]]:
        warnings.warn(f"Skipped the scans whose masks contain no lesion: {skipped}.", stacklevel=2)
    defaults = patients if groups is None else [None] * len(images)
    rows = [
        (
            images[index],
            replace(lesion, default_patient=defaults[index]),
            patients[index],
            names[index],
            lesion_id,
            value,
        )
        for index, components in enumerate(filtered)
        for lesion_id, (lesion, value) in enumerate(components, start=1)
    ]
    columns = dict(zip(LESION_COLUMNS, zip(*rows, strict=True), strict=True))
    return pd.DataFrame(columns | {"image": to_object_array(columns["image"])})


def _filter_by_volume(components: list[_Component], min_volume: float | None) -> list[_Component]:
    """Drop the components below `min_volume`. They must be sorted by descending volume."""
    if min_volume is None:
        max_volume = components[0][0].volume if components else 0
        min_volume = min(_MIN_VOLUME_ML, MIN_COMPONENT_FRACTION * max_volume)
    return [(lesion, value) for lesion, value in components if lesion.volume >= min_volume]


def _check_encodings(counts: LabelCounts, label_values: list[int] | None) -> None:
    """Like `find_label_problems`, but `labels` takes the place of `ignore_label`."""
    raise_first_problem(find_mixed_encodings(counts))
    if label_values is None and (value := find_unlabeled_value(counts)) is not None:
        raise ValueError(
            f"The value {value} in masks appears to mark unlabeled voxels, but labels is None. "
            "Pass the values of the lesions, as in labels=1."
        )


def _check_layouts(layouts: list[Layout], names: Sequence[str]) -> None:
    """Raise ValueError if at least half of the masks with nested values may contain organs."""
    if layouts.count("nested") >= max(1, layouts.count("subregions")):
        raise ValueError(
            f"In the mask of {names[layouts.index('nested')]}, one label value encloses a much "
            "smaller one. If it is an organ, pass the value of the lesions, as in labels=2. If "
            "both are subregions of a lesion, pass both, as in labels=[1, 2]."
        )


def _split_mask(
    image: Any,
    mask: Any,
    name: str,
    label_values: list[int] | None,
    background: int | None,
    merge_distance: float,
) -> _SplitMask:
    n_dims = open_case_labels(image, mask, f"the mask of {name}").n_dims
    scan = open_case(image, name, n_dims, get_channel_names(image))[0]
    labels = read_mask(mask, scan, name)
    counts = count_values(labels)
    background = find_background(counts) if background is None else background
    foreground = (
        np.isin(labels, label_values, kind="sort") if label_values else labels != background
    )
    if (outer_box := compute_bounding_box(foreground)) is None:
        return _SplitMask([], counts, background, "separate")
    labels, foreground = labels[outer_box], foreground[outer_box]
    layout = "subregions" if label_values else classify_layout(labels, background)
    values = labels if layout == "separate" else foreground
    component_ids = label(values, background if layout == "separate" else 0, connectivity=3)
    component_ids = merge_fragments(component_ids, values, scan.grid.spacing, merge_distance)
    components = []
    for component_id, box in enumerate(ndimage.find_objects(component_ids), start=1):
        if box is not None:  # a fragment has lost its ID
            lesion_mask = component_ids[box] == component_id
            lesion = Lesion.from_box(scan, compose_boxes(outer_box, box), lesion_mask)
            components.append((lesion, int(labels[box][lesion_mask].min())))
    components.sort(key=lambda component: -component[0].volume)
    return _SplitMask(components, counts, background, layout)
