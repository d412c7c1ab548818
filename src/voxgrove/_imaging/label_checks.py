"""Checks of label maps that need their geometry or their image, besides their voxel counts."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from voxgrove._imaging.geometry.bounding_box import compute_bounding_box
from voxgrove._imaging.label_map import count_values
from voxgrove._utils.labels import (
    LabelCounts,
    describe_unlabeled_value,
    find_mixed_encodings,
    find_unlabeled_value,
    find_white_background,
)

_EDGE_DISTANCE = 3  # in voxels; spans a blurred edge
_MIN_EDGE_SAMPLES, _MAX_EDGE_SAMPLES = 30, 1000  # in total, and per direction
# The edge strength is about 1 for scribbles. Between the limits it is no evidence.
_MAX_INVISIBLE_STRENGTH, _MIN_VISIBLE_STRENGTH = 1.15, 1.35
_MAX_STROKE_VOXELS, _MAX_STROKE_FRACTION = 6, 0.03  # a width; of the longest edge, if that is more
_MIN_STROKE_ELONGATION = 4  # the extent of all strokes of the background, in widths
_MAX_CONTACT_FRACTION = 0.03  # of the surface of scribbles, with those of another class

_WINDOW_RADIUS = 16  # in voxels, of the region in which a channel is regressed on the labels
_SMOOTHING_SIGMAS = (
    0,
    0.6,
    1,
    1.6,
    2.5,
    4,
)  # in voxels; their combinations approximate other filters
_MAX_REGRESSION_LABELS = 16
_MAX_UNEXPLAINED_VARIANCE = 0.015
_MIN_FLAT_FRACTION, _FLAT_TOLERANCE = 0.25, 1e-3  # of the voxels; of the channel's range


class LabelSummary(NamedTuple):
    """The measurements of a label map that show how its values are meant.

    Attributes
    ----------
    counts, border_counts : dict
        The voxel count of each value, in the whole map and on its border.
    edge_strength : float
        See `measure_edge_strength`. It is measured between a value that may mark unlabeled voxels,
        and the value that would then be the background. NaN if there is no such pair.
    """

    counts: Mapping[int, int]
    border_counts: Mapping[int, int]
    edge_strength: float = np.nan

    @classmethod
    def from_labels(
        cls,
        labels: NDArray[np.integer],
        counts: Mapping[int, int],
        channels: Sequence[NDArray],
        mask: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Measure `labels`, with `channels` and their foreground `mask` of the same shape."""
        values, majority = sorted(counts), max(counts, key=counts.__getitem__)
        edge_strength = np.nan
        if channels and len(values) > 2 and majority in (0, values[-1]):
            background = min(set(values) - {majority})
            # Many structures have no clear edge, but they are thick or adjacent to each other.
            if majority != 0 or _consists_of_strokes(labels, background):
                edge_strength = measure_edge_strength(labels, background, majority, channels, mask)
        return cls(counts, count_border_values(labels), edge_strength)


def count_border_values(labels: NDArray[np.integer]) -> dict[int, int]:
    """Return the voxel count of each value on the faces of a volume, or the edges of a 2D map."""
    faces = [
        np.moveaxis(labels, axis, 0)[end].ravel()
        for axis, end in product(range(labels.ndim), (0, -1))
        if labels.shape[axis] > 2
    ]
    return count_values(np.concatenate(faces)) if faces else {}


def find_label_problems(
    summaries: Mapping[str, LabelSummary], ignore_label: int | None
) -> dict[str, str]:
    """Describe, by name, each label map whose values would be misinterpreted.

    The causes are an undeclared `ignore_label`, a white background and mixed encodings.
    """
    counts = {name: summary.counts for name, summary in summaries.items()}
    if ignore_label is None:
        if (value := _find_unlabeled_value(summaries, counts)) is not None:
            return describe_unlabeled_value(counts, value)
        border_counts = {name: summary.border_counts for name, summary in summaries.items()}
        if problems := find_white_background(counts, border_counts):
            return problems
    return find_mixed_encodings(counts, ignore_label)


def _find_unlabeled_value(summaries: Mapping[str, LabelSummary], counts: LabelCounts) -> int | None:
    """Return the value of unlabeled voxels. Unlike a class, they do not end at an image edge."""

    def compute_median_strength(value: int) -> float:
        strengths = [
            summary.edge_strength
            for summary in summaries.values()
            if max(summary.counts, key=summary.counts.__getitem__) == value
            and not np.isnan(summary.edge_strength)
        ]
        n_maps = sum(len(by_value) > 2 and value in by_value for by_value in counts.values())
        return float(np.median(strengths)) if 2 * len(strengths) > n_maps else np.nan

    # Without a measurement, a predominant highest value is unlabeled, and 0 is the background.
    if (value := find_unlabeled_value(counts)) is not None:
        is_class = value > 0 and compute_median_strength(value) > _MIN_VISIBLE_STRENGTH
        return None if is_class else value
    # Every case with scribbles has some on the background, which has the lowest nonzero value.
    lowest_values = {min(by_value.keys() - {0}, default=0) for by_value in counts.values()} - {0}
    is_invisible = compute_median_strength(0) < _MAX_INVISIBLE_STRENGTH
    return 0 if len(lowest_values) == 1 and is_invisible else None


def _consists_of_strokes(labels: NDArray[np.integer], value: int) -> bool:
    """Return True if the nonzero voxels form thin lines, and `value` is apart from the others."""
    max_width = max(_MAX_STROKE_VOXELS, _MAX_STROKE_FRACTION * max(labels.shape))
    box = compute_bounding_box(labels != 0) or ()
    labels = labels[tuple(slice(max(0, s.start - 1), s.stop + 1) for s in box)]
    is_labeled, is_value = labels != 0, labels == value
    chord_lengths, n_faces, n_contacts = [], 0, 0
    for axis in np.flatnonzero(np.greater(labels.shape, 1)):
        labeled, selected = (np.moveaxis(array, axis, 0) for array in (is_labeled, is_value))
        n_runs = np.count_nonzero(labeled[0]) + np.count_nonzero(labeled[1:] & ~labeled[:-1])
        chord_lengths.append(np.count_nonzero(is_labeled) / n_runs)
        is_face = selected[1:] != selected[:-1]
        n_faces += int(np.count_nonzero(is_face))
        n_contacts += int(np.count_nonzero(is_face & labeled[1:] & labeled[:-1]))
    width = max(sorted(chord_lengths)[:-1], default=np.inf)  # a line is long along one axis only
    length = max((s.stop - s.start for s in compute_bounding_box(is_value) or ()), default=0)
    max_width = min(max_width, length / _MIN_STROKE_ELONGATION)
    return bool(width <= max_width and n_contacts <= _MAX_CONTACT_FRACTION * n_faces)


def measure_edge_strength(
    labels: NDArray[np.integer],
    inner_value: int,
    outer_value: int,
    channels: Sequence[NDArray],
    mask: NDArray[np.bool_] | None = None,
) -> float:
    """Return how much more the image changes across a label boundary than beside it.

    This is the ratio of the root mean square differences, in the channel where it is highest. It is
    about 1 if the boundary is not visible, and NaN if it is too short or the outer side is
    constant. All arrays have the shape (x, y, z).
    """
    # labels     inner inner | outer outer outer outer outer outer
    # samples            0                   1                 2
    is_inner, is_outer = labels == inner_value, labels == outer_value
    samples = []
    for axis in range(3):
        inner, outer = (np.moveaxis(array, axis, 0) for array in (is_inner, is_outer))
        for sign, is_boundary in (1, inner[:-1] & outer[1:]), (-1, inner[1:] & outer[:-1]):
            voxels = np.argwhere(np.moveaxis(is_boundary, 0, axis))
            voxels = voxels[:: len(voxels) // _MAX_EDGE_SAMPLES + 1]
            voxels[:, axis] += sign < 0
            step = sign * _EDGE_DISTANCE * np.eye(3, dtype=int)[axis]
            triples = voxels[:, None] + np.outer(range(3), step)
            triples = triples[((triples >= 0) & (triples < labels.shape)).all(axis=(1, 2))]
            samples.append(triples[is_outer[*triples[:, 1:].T].all(axis=0)])
    indices = tuple(np.concatenate(samples).T)  # three arrays of shape (3, n_samples)
    values = np.array([channel[indices] for channel in channels], dtype=float)
    if mask is not None:  # normalization gives the constant background a value of tissue
        values = np.where(mask[indices], values, values.min(initial=0) - 1)
    is_valid = np.isfinite(values).all(axis=(0, 1)) & (values[:, 1] != values[:, 2]).any(axis=0)
    if np.count_nonzero(is_valid) < _MIN_EDGE_SAMPLES:
        return np.nan
    across, beside = np.linalg.norm(np.diff(values[..., is_valid], axis=1), axis=2).T
    return float(np.max(across[beside > 0] / beside[beside > 0]))


def is_derived_from_labels(channel: NDArray, labels: NDArray[np.integer]) -> bool:
    """Return True if `channel` is `labels` with other values, or a smoothed version of that.

    Such a channel is flat in a large region, and near a label boundary it is a linear combination
    of the smoothed masks of the labels. Both arrays have the shape (x, y, z).
    """
    sample = channel[tuple(slice(None, None, max(1, length // 24)) for length in channel.shape)]
    sample = np.sort(np.nan_to_num(sample.astype(float)), axis=None)
    n_flat = int(_MIN_FLAT_FRACTION * len(sample))
    if (sample[n_flat:] - sample[: len(sample) - n_flat]).min() > _FLAT_TOLERANCE * np.ptp(sample):
        return False
    is_other = labels != labels[0, 0, 0]
    if (box := compute_bounding_box(is_other)) is None:
        return False
    # The first voxel of a line through the labeled region is on a boundary.
    voxels = np.argwhere(is_other[box]) + [s.start for s in box]
    center = voxels[len(voxels) // 2]
    center[2] = is_other[center[0], center[1]].argmax()
    center[1] = is_other[center[0], :, center[2]].argmax()
    center[0] = is_other[:, center[1], center[2]].argmax()
    # The filters need a margin around the window.
    outer = tuple(slice(max(0, c - 2 * _WINDOW_RADIUS), c + 2 * _WINDOW_RADIUS) for c in center)
    offsets = center - [s.start for s in outer]
    window = tuple(slice(max(0, c - _WINDOW_RADIUS), c + _WINDOW_RADIUS) for c in offsets)
    target, labels = np.nan_to_num(channel[outer][window].astype(float)).ravel(), labels[outer]
    values = sorted(count_values(labels))
    n_columns = 1 + (len(values) - 1) * len(_SMOOTHING_SIGMAS)
    if len(values) > _MAX_REGRESSION_LABELS or len(target) < 4 * n_columns or not np.ptp(target):
        return False
    columns = [
        ndimage.gaussian_filter(np.float32(labels == value), sigma)[window].ravel()
        for value, sigma in product(values[1:], _SMOOTHING_SIGMAS)
    ]
    design = np.column_stack([np.ones(len(target)), *columns])
    residuals = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
    return bool(residuals.var() < _MAX_UNEXPLAINED_VARIANCE * target.var())
