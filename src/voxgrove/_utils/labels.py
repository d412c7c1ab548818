"""The meaning of label values, for all estimators, metrics, lesion tools and plots."""

from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import mean

LabelCounts = Mapping[str, Mapping[int, int]]  # voxel counts, by label map name and then by value

_USUAL_UNLABELED_VALUE = 255
_DTYPE_MAXIMA = {255, 32767, 65535}  # the foreground of binary masks that image editors write
_MAX_CLASS_FRACTION = 0.7  # of the voxels, for the highest value; scribbles leave more unlabeled
_MIN_WHITE_BORDER_FRACTION, _MIN_BORDER_VOXELS = 0.9, 50


def find_background(values: Iterable[int], ignore_label: int | None = None) -> int:
    """Return the background: the lowest of the distinct `values`, other than `ignore_label`.

    It is usually 0, but 1 in ilastik's label maps. A single value is a mask that is entirely
    foreground, so the background is then 0, unless that is `ignore_label`.

    Pass the values of all label maps that share an encoding, such as a cohort's. One map alone may
    be entirely background, or may lack it.
    """
    labels = set(map(int, values)) - {ignore_label}
    if ignore_label == 0:
        return min(labels, default=1)
    return min(labels) if len(labels) > 1 else min(labels | {0})


def list_foreground(values: Iterable[int], ignore_label: int | None = None) -> list[int]:
    """Return the distinct `values` in ascending order, without background and `ignore_label`."""
    labels = set(map(int, values))
    return sorted(labels - {find_background(labels, ignore_label), ignore_label})


def find_mixed_encodings(counts: LabelCounts, ignore_label: int | None = None) -> dict[str, str]:
    """Describe, by name, each label map that encodes the same classes differently than the others.

    These are masks of 0/255 among masks of 0/1, and maps numbered from 1 among maps numbered from
    0 or maps of only 0. A map that only lacks a structure has the same encoding.
    """
    values = {name: set(by_value) - {ignore_label} for name, by_value in counts.items()}
    reference = [name for name in values if 1 in values[name]]
    outliers = [name for name in values if _DTYPE_MAXIMA & values[name]]
    is_binary = all(values[name] <= {0, max(values[name])} for name in outliers)
    if not (reference and outliers and is_binary):
        reference = [name for name in values if 0 in values[name]]
        outliers = [name for name in values if max(counts[name], key=counts[name].__getitem__) == 1]
        outliers = [name for name in outliers if not {0, ignore_label} & counts[name].keys()]
        shifted = {value + 1 for name in reference for value in values[name]}
        outlier_values = {value for name in outliers for value in values[name]}
        if len(outlier_values) < 2 or shifted not in ({1}, outlier_values):
            return {}
    example = max(reference, key=lambda name: len(values[name]))
    return {
        name: f"{name} has the label values {sorted(values[name])}, but {example} has "
        f"{sorted(values[example])}. Use the same value for the same class in all label maps."
        for name in outliers
    }


def find_unlabeled_value(counts: LabelCounts) -> int | None:
    """Return a value that appears to mark unlabeled voxels instead of a class, or None.

    It is negative, or is the highest value and covers most of the maps that have it. At least two
    classes must remain.
    """
    candidates = [by_value for by_value in counts.values() if len(by_value) > 2]
    values = {value for by_value in candidates for value in by_value}
    if not values or min(values) < 0:
        return min(values, default=None)
    highest = max(values)
    fraction = mean(c[highest] / sum(c.values()) for c in candidates if highest in c)
    return (
        highest
        if fraction > (0.5 if highest == _USUAL_UNLABELED_VALUE else _MAX_CLASS_FRACTION)
        else None
    )


def find_white_background(counts: LabelCounts, border_counts: LabelCounts) -> dict[str, str]:
    """Describe, by name, each mask in which white surrounds the lowest value, like a background.

    White covers most voxels and nearly all the border, which the lowest value avoids. A crop
    inside a large structure has its background at the border instead.
    """
    names = [name for name in counts if len(counts[name]) > 1]
    total: Counter[int] = sum((Counter(counts[name]) for name in names), Counter())
    border: Counter[int] = sum((Counter(border_counts[name]) for name in names), Counter())
    if border.total() < _MIN_BORDER_VOXELS:
        return {}
    lowest, highest = min(total), max(total)
    if not (
        highest in _DTYPE_MAXIMA
        and total[highest] > total.total() / 2
        and border[highest] >= _MIN_WHITE_BORDER_FRACTION * border.total()
        and border[lowest] / border.total() < total[lowest] / total.total() / 2
    ):
        return {}
    return {
        name: f"{name} appears to have a white background: {highest} surrounds the other values, "
        f"but the background must have the lowest value. Invert the masks, as in {highest} - mask. "
        f"If {highest} is the foreground, pass an unused value as ignore_label (--ignore-label)."
        for name in names
        if highest in counts[name]
    }


def describe_unlabeled_value(counts: LabelCounts, value: int) -> dict[str, str]:
    """Describe, by name, each label map with `value`, which appears to mark unlabeled voxels."""
    return {
        name: f"{name} has the value {value} on {by_value[value] / sum(by_value.values()):.0%} of "
        f"its voxels, but ignore_label is None. If they are unlabeled, pass ignore_label={value} "
        f"(--ignore-label). If {value} is a class, pass an unused value as ignore_label; the "
        "background must have the lowest value."
        for name, by_value in counts.items()
        if value in by_value
    }


def raise_first_problem(problems: Mapping[str, str]) -> None:
    """Raise ValueError with the first message of `problems`, if there is one."""
    if problems:
        raise ValueError(next(iter(problems.values())))
