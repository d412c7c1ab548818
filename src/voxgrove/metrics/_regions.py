"""Regions: sets of label values whose union is scored as one binary mask."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging import LabelPair, as_cases, check_case_order, match_segments, read_label_pair
from voxgrove._imaging.label_checks import count_border_values
from voxgrove._imaging.label_map import check_label_values
from voxgrove._utils.brats_labels import EDITIONS
from voxgrove._utils.labels import (
    LabelCounts,
    describe_unlabeled_value,
    find_background,
    find_mixed_encodings,
    find_unlabeled_value,
    find_white_background,
    list_foreground,
    raise_first_problem,
)
from voxgrove._utils.validation import check_choice

RegionsLike = str | Mapping[Any, Any] | Iterable[int] | None


class PairCounts(NamedTuple):
    """The voxel count of each value: in the true map, in the predicted map, on the true border."""

    true: dict[int, int]
    pred: dict[int, int]
    true_border: dict[int, int]

    @classmethod
    def from_pair(cls, pair: LabelPair) -> Self:
        """Count the values of `pair`. The border of a cropped pair has zeros, and is skipped."""
        is_cropped = pair.true.shape != pair.shape
        return cls(*pair.count_labels(), {} if is_cropped else count_border_values(pair.true))


def check_regions(regions: RegionsLike) -> dict[Any, list[int]] | None:
    """Convert a preset, {name: values}, {value: name} or label values to {name: values}."""
    if regions is None:
        return None
    if isinstance(regions, str):
        check_choice(regions, "regions", EDITIONS)
        regions = EDITIONS[regions].regions
    if not isinstance(regions, Mapping):
        return {value: [value] for value in check_label_values(regions, "regions")}
    if all(isinstance(name, str) for name in regions.values()):  # a loader's label_names
        regions = {name: v for v, name in regions.items() if v != 0 and name != "background"}
    if not regions:
        raise ValueError("regions is empty; expected at least one foreground region.")
    return {name: check_label_values(v, f"The region {name!r}") for name, v in regions.items()}


def resolve_regions(
    regions: RegionsLike,
    counts: Mapping[str, PairCounts],
    ignore_label: int | None,
    classes: Sequence[int] = (),
) -> dict[Any, list[int]]:
    """Validate the label encoding of all cases, and return `regions` or each foreground label.

    `counts` is keyed by case name. `classes` are the label values of the model, if they are known.
    """
    requested = check_regions(regions)
    region_values = {value for values in (requested or {}).values() for value in values}
    suffixed_counts = {f" of {name}": pair for name, pair in counts.items()}
    _check_encodings(suffixed_counts, region_values, ignore_label, classes)
    true_values = {value for pair in counts.values() for value in pair.true}
    pred_values = {value for pair in counts.values() for value in pair.pred}
    values = {*true_values, *pred_values, *classes}
    excluded = {find_background(values, ignore_label), ignore_label}
    expected, true, pred = (v - excluded for v in (region_values, true_values, pred_values))
    if requested is None:
        if true and pred and true.isdisjoint({*pred, *classes}):
            raise ValueError(
                f"y_true contains the labels {sorted(true)}, but y_pred contains {sorted(pred)}. "
                "Use the same value for the same class, or merge them with "
                f"regions={{'foreground': {sorted(true | pred)}}}. If they are different classes, "
                f"pass regions={sorted(true | pred)} (--region)."
            )
        return {value: [value] for value in list_foreground(values, ignore_label)}
    _check_region_values(expected, true, pred, is_preset=isinstance(regions, str))
    return requested


def _check_encodings(
    counts: Mapping[str, PairCounts],
    region_values: set[int],
    ignore_label: int | None,
    classes: Sequence[int] = (),
) -> None:
    """Raise ValueError for an undeclared `ignore_label`, or for maps with different encodings."""
    true_counts = {f"y_true{suffix}": pair.true for suffix, pair in counts.items()}
    pred_counts = {f"y_pred{suffix}": pair.pred for suffix, pair in counts.items()}
    if ignore_label is None:
        known_values = region_values.union(*pred_counts.values(), classes)
        raise_first_problem(_find_unlabeled_voxels(true_counts, known_values))
        if not region_values and not classes:  # otherwise the foreground is known
            border_counts = {f"y_true{suffix}": pair.true_border for suffix, pair in counts.items()}
            raise_first_problem(find_white_background(true_counts, border_counts))
    all_counts = true_counts | pred_counts
    if region_values:  # they are empty in a map of zeros, for any encoding of the other maps
        all_counts = {name: c for name, c in all_counts.items() if c.keys() != {0}}
    problems = find_mixed_encodings(all_counts, ignore_label)
    # Regions may merge two encodings, and a model may have learned both values as classes.
    values = set().union(*all_counts.values()) - {0, ignore_label}
    if not (values <= region_values or values <= set(classes[1:])):
        raise_first_problem(problems)


def _find_unlabeled_voxels(true_counts: LabelCounts, known_values: set[int]) -> dict[str, str]:
    """Describe the true maps that mostly have a value that is not among the `known_values`.

    These are the values of the regions, the predictions and the model.
    """
    value = find_unlabeled_value(true_counts)
    # A model that is fitted with ignore_label=0 predicts at least two other values.
    is_mostly_zero = [2 * c.get(0, 0) > sum(c.values()) for c in true_counts.values() if len(c) > 2]
    if value is None and is_mostly_zero and all(is_mostly_zero) and len(known_values) > 1:
        value = 0
    if value is None or value in known_values:
        return {}
    return describe_unlabeled_value(true_counts, value)


def _check_region_values(
    expected: set[int], true_labels: set[int], pred_labels: set[int], is_preset: bool
) -> None:
    """Raise ValueError if regions with the values `expected` are for another label encoding.

    Regions may omit labels that are present, or include labels that are absent. Both together
    indicate a different encoding. A preset must not omit any label, and is not for binary masks.
    """
    if is_preset and true_labels == {1} >= pred_labels:
        raise ValueError(
            f"y_true contains binary masks, but regions is defined for {sorted(expected)}. Pass "
            "regions=None, or the regions as a dict if label 1 is the only one that occurs."
        )
    for name, labels, allowed in ("y_true", true_labels, ()), ("y_pred", pred_labels, true_labels):
        unexpected = labels - expected - set(allowed)
        if unexpected and (expected - labels or is_preset):
            raise ValueError(
                f"{name} contains the labels {sorted(labels)}, but regions is defined for "
                f"{sorted(expected)}. Pass regions for these labels, such as a loader's `regions`. "
                f"If the regions are correct, add one for {sorted(unexpected)}."
            )


def pair_cases(y_true: Any, y_pred: Any) -> list[tuple[Any, Any]]:
    """Check that `y_true` and `y_pred` have the same length and case order, and zip them."""
    y_true, y_pred = as_cases(y_true, "y_true"), as_cases(y_pred, "y_pred")
    if len(y_true) != len(y_pred):
        raise ValueError(
            f"y_true must have one label map per case; got {len(y_true)} true label maps, but "
            f"{len(y_pred)} cases."
        )
    check_case_order(y_true, y_pred, "y_true", "y_pred")
    return list(zip(y_true, y_pred, strict=True))


def match_pairs(pairs: list[tuple[Any, Any]], regions: RegionsLike = None) -> list[tuple[Any, Any]]:
    """Match the segments of all maps by name. A region of one value fixes that segment's value."""
    requested = (check_regions(regions) or {}).items()
    preferred = {
        name: values[0]
        for name, values in requested
        if isinstance(name, str) and len(values) == 1 and values[0] > 0
    }
    maps, _ = match_segments([label_map for pair in pairs for label_map in pair], preferred)
    return list(zip(maps[::2], maps[1::2], strict=True))


def read_region(
    y_true: Any, y_pred: Any, labels: ArrayLike | None, ignore_label: int | None
) -> tuple[LabelPair, list[int]]:
    """Read and validate the maps of one case. The region is `labels`, or else the foreground."""
    region = [] if labels is None else check_label_values(labels, "labels")
    check_case_order([y_true], [y_pred], "y_true", "y_pred")
    pair = read_label_pair(
        *match_pairs([(y_true, y_pred)])[0], crop=0 not in (*region, ignore_label)
    )
    counts = PairCounts.from_pair(pair)
    foreground = list_foreground(counts.true | counts.pred, ignore_label)
    # The union of all foreground values merges masks of 0/1 and 0/255.
    is_binary = not region and len(counts.true) <= 2 and set(foreground) == {1, 255}
    _check_encodings({"": counts}, set(foreground if is_binary else region), ignore_label)
    return pair, region or foreground


def get_region_masks(
    pair: LabelPair, region: list[int], ignore_label: int | None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the true and the predicted mask of `region`, without ignored voxels."""
    true_mask, pred_mask = (np.isin(array, region, kind="sort") for array in (pair.true, pair.pred))
    if ignore_label is None:
        return true_mask, pred_mask
    is_labeled = pair.true != ignore_label
    return true_mask & is_labeled, pred_mask & is_labeled
