"""Matching of named segments across label maps, so that a value has one meaning in all of them.

A *segment* is a named structure: of a Slicer or DICOM segmentation, of a prediction, or a key of a
dict with one binary mask per structure.

- A function that takes several label maps passes them all through `match_segments` once, and
  opens the results with `open_labels`.
- A dataset loader returns the plain dicts or paths as its `labels`, and as its `label_names`
  ``{value: name for name, value in get_segment_values(labels).items()}``.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, Self

import pandas as pd
from pandas.api.types import is_scalar

from voxgrove._imaging.case import SegmentSelection, as_cases, normalize_segment_name, split_case
from voxgrove._imaging.image import Image, get_file_path
from voxgrove._imaging.io.embedded_segments import read_segment_values
from voxgrove._imaging.io.readers import RASTER_SUFFIX
from voxgrove._imaging.label_grid import get_extra
from voxgrove._imaging.volume import Volume

_MAX_LABEL_VALUE = 2**31 - 1


class _Priority(IntEnum):
    """The order in which the sources of names are assigned values."""

    SELECTION, PREDICTION, FILE, DICT = range(4)


class SegmentTable(NamedTuple):
    """The (name, stored value) `entries` of one label map. The keys of a dict have the value 0."""

    priority: _Priority
    entries: tuple[tuple[str, int], ...]

    @classmethod
    def from_label_map(cls, label_map: Any, name: str) -> Self | None:
        """Read the names from the header of a label map. Return None if it has none."""
        if isinstance(label_map, SegmentSelection):
            return cls(_Priority.SELECTION, tuple(label_map.values.items()))
        if isinstance(label_map, Mapping):
            keys = sorted(get_structure_masks(label_map), key=normalize_segment_name)
            return cls(_Priority.DICT, tuple((key, 0) for key in keys))
        items = split_case(label_map)
        if len(items) != 1 or RASTER_SUFFIX.search(get_file_path(items[0]) or ""):
            return None
        return cls.from_image(items[0], Image.open(items[0], name, as_labels=True))

    @classmethod
    def from_image(cls, item: Any, image: Image) -> Self | None:
        """Like `from_label_map`, for the `image` that was opened from `item`."""
        item = item.array if isinstance(item, Volume) else item
        if values := read_segment_values(item if image.source is None else image.source):
            return cls(_Priority.PREDICTION, tuple(values.items()))
        names = sorted((get_extra(image, "segment_names") or {}).items())
        return cls(_Priority.FILE, tuple((n, int(v)) for v, n in names if v)) if names else None


def get_segment_values(label_maps: Any) -> dict[str, int]:
    """Return the label value that each segment name has when `label_maps` are read together.

    Stored values are kept as far as the files agree. Other names get the lowest unused values, the
    keys of dicts in alphabetical order. Names are compared without regard to case.

    Parameters
    ----------
    label_maps : sequence of label maps
        Only their headers are read.

    Returns
    -------
    dict
        Maps names to values, in ascending order. It is empty if no label map has names.

    Examples
    --------
    >>> get_segment_values([{"tumor": "a/tumor.nii", "liver": "a/liver.nii"}])
    {'liver': 1, 'tumor': 2}
    """
    tables = _read_tables(as_cases(label_maps, "label_maps"), {}, skip_errors=False)
    return assign_values(tables.values())


def select_segments(
    label_maps: Any, values: Mapping[str, int], *, allow_overlap: bool = False
) -> list[Any]:
    """Choose the segments to read from label maps, and their label values.

    Parameters
    ----------
    label_maps : sequence of label maps
        Slicer or DICOM segmentations, predictions, or dicts with one binary mask per structure.
        Label maps without names are returned unchanged, and must already use `values`.
    values : dict
        Maps segment names to positive integers, such as a segmenter's `segment_values_`. Names with
        the same value are merged, and other segments are background.
    allow_overlap : bool, default=False
        Whether voxels that segments share get the value of the smaller segment. Otherwise they are
        an error, except for a mask of a dict that is nested in another.

    Returns
    -------
    list of label maps
        Their voxels are read when they are used.

    Examples
    --------
    >>> y = select_segments(paths, {"liver": 1, "tumor": 2, "tumour": 2})  # doctest: +SKIP
    """
    maps = [_get_source(label_map) for label_map in as_cases(label_maps, "label_maps")]
    if not (isinstance(values, Mapping) and values and all(map(_is_valid_entry, values.items()))):
        raise ValueError(f"values must map segment names to positive integers; got {values!r}.")
    values = {name: int(value) for name, value in values.items()}
    assign_values([SegmentTable(_Priority.SELECTION, tuple(values.items()))])  # validates
    tables = _read_tables(maps, values, skip_errors=False)
    found = assign_values(tables.values())
    if not _get_keys(found) & _get_keys(values):
        raise ValueError(f"label_maps have the segments {list(found)}; expected {list(values)}.")
    missing, unselected = _get_keys(values) - _get_keys(found), _get_keys(found) - _get_keys(values)
    if missing and unselected:  # possibly a misspelled name
        message = f"No label map has {sorted(missing)}; they have {sorted(unselected)}."
        warnings.warn(message, stacklevel=2)
    return [
        SegmentSelection(label_map, values, allow_overlap) if tables[index] else label_map
        for index, label_map in enumerate(maps)
    ]


def match_segments(
    label_maps: Sequence[Any], preferred: Mapping[str, int] | None = None
) -> tuple[list[Any], dict[str, int]]:
    """Give each segment name one value in all `label_maps`.

    `preferred` has values for names that may occur, as from the parameter `regions`. Unreadable
    label maps are skipped: opening them raises an error that names their case.

    Returns
    -------
    label_maps : list
        For `open_labels`.
    values : dict
        See `get_segment_values`.
    """
    maps = list(label_maps)
    tables = _read_tables(maps, preferred or {}, skip_errors=True)
    named = {index: table for index, table in tables.items() if table}
    keys = {key for table in named.values() for key in _get_keys(dict(table.entries))}
    fixed = {n: v for n, v in (preferred or {}).items() if normalize_segment_name(n) in keys}
    selections = [table for table in named.values() if table.priority == _Priority.SELECTION]
    if selections:
        fixed = {name: value for table in selections for name, value in table.entries}
    values = assign_values(
        [SegmentTable(_Priority.SELECTION, tuple(fixed.items())), *named.values()]
    )
    _warn_about_synonyms(set(named.values()), values, _get_keys(fixed))
    _warn_about_unknown_names(set(named.values()), values, _get_keys(fixed))
    if len(named) < len(tables):
        index = next(index for index in tables if index not in named)
        _check_stored_values(set(named.values()), values, _get_keys(fixed), maps[index])
    for index, table in named.items():
        if table.priority != _Priority.SELECTION:
            maps[index] = SegmentSelection(maps[index], values, is_inferred=not fixed)
    return maps, values


def assign_values(tables: Iterable[SegmentTable | None]) -> dict[str, int]:
    """Return a value for each name. Complete and frequent tables keep their stored values first."""
    counts = Counter(filter(None, tables))

    def rank_table(table: SegmentTable) -> tuple[Any, ...]:
        keys = [normalize_segment_name(name) for name, _ in table.entries]
        return table.priority, -len(keys), -counts[table], keys, table.entries

    ordered = sorted(counts, key=rank_table)
    stored_values = {value for table in ordered for _, value in table.entries}
    unused_values = (value for value in count(1) if value not in stored_values)
    spellings: dict[str, str] = {}
    values: dict[str, int] = {}
    for table in ordered:
        translation: dict[int, int] = {}  # names that share a stored value remain merged
        for name, stored in table.entries:
            key = normalize_segment_name(name)
            spellings.setdefault(key, name)
            if table.priority == _Priority.SELECTION and values.setdefault(key, stored) != stored:
                raise ValueError(
                    f"The segment {name!r} is selected with the values {values[key]} and {stored}. "
                    "Pass the same values to each call of select_segments."
                )
            if stored and key not in values:
                is_taken = stored in values.values()
                values[key] = translation.get(stored) or (
                    next(unused_values) if is_taken else stored
                )
            if stored:
                translation[stored] = values[key]
    remaining_values = (value for value in count(1) if value not in values.values())
    for key in sorted(spellings.keys() - values.keys()):
        values[key] = next(remaining_values)
    return {spellings[key]: values[key] for key in sorted(values, key=values.__getitem__)}


def get_structure_masks(label_map: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the masks of a dict by name, without the empty cells of a DataFrame's row."""
    return {str(key): m for key, m in label_map.items() if not (is_scalar(m) and pd.isna(m))}


def _get_source(label_map: Any) -> Any:
    return label_map.source if isinstance(label_map, SegmentSelection) else label_map


def _get_keys(names: Iterable[str]) -> set[str]:
    return set(map(normalize_segment_name, names))


def _is_valid_entry(entry: tuple[Any, Any]) -> bool:
    name, value = entry
    return (
        isinstance(name, str) and isinstance(value, Integral) and 0 < int(value) <= _MAX_LABEL_VALUE
    )


def _read_tables(
    maps: list[Any], known_names: Iterable[str], skip_errors: bool
) -> dict[int, SegmentTable | None]:
    """Return the table of each readable label map by index, and unwrap one-item dicts in `maps`.

    The key of a one-item dict is a name only if it distinguishes structures: if it is among
    `known_names`, or other label maps have other names. Otherwise the item is the label map.
    """
    tables: dict[int, SegmentTable | None] = {}

    def read_table(index: int) -> None:
        tables.pop(index, None)
        with suppress(*(ImportError, OSError, TypeError, ValueError) if skip_errors else ()):
            tables[index] = SegmentTable.from_label_map(maps[index], f"label map {index}")

    for index in range(len(maps)):
        if maps[index] is not None:
            read_table(index)
    named = set(filter(None, tables.values()))
    keys = {key for table in named for key in _get_keys(dict(table.entries))}
    dicts = [index for index, label_map in enumerate(maps) if isinstance(label_map, Mapping)]
    has_only_dicts = all(table.priority == _Priority.DICT for table in named)
    if has_only_dicts and len(keys) == 1 and not keys & _get_keys(known_names):
        for index in (index for index in dicts if len(maps[index]) == 1):
            (maps[index],) = maps[index].values()
            read_table(index)
    return tables


def _check_stored_values(
    tables: set[SegmentTable], values: dict[str, int], fixed_keys: set[str], unnamed: Any
) -> None:
    """Raise ValueError unless the label map `unnamed` can be assumed to use `values`."""
    by_key = {normalize_segment_name(name): value for name, value in values.items()}
    for name, stored in sorted({entry for table in tables for entry in table.entries}):
        key = normalize_segment_name(name)
        if by_key[key] != stored and key not in fixed_keys:
            path = get_file_path(unnamed)
            raise ValueError(
                f"A label map{f' ({path})' if path else ''} has no segment names, and the others "
                f"do not determine its value for {name!r}. Pass the named label maps through "
                "voxgrove.select_segments(label_maps, values), with the values of the unnamed "
                f"ones: a segmenter's segment_values_, or a dict such as {values}."
            )


def _warn_about_unknown_names(
    tables: set[SegmentTable], values: dict[str, int], fixed_keys: set[str]
) -> None:
    """Warn about true segments that are no classes of the model, so that their score is 0."""
    known = {
        n for table in tables if table.priority == _Priority.PREDICTION for n, _ in table.entries
    }
    known_keys = _get_keys(known) | fixed_keys
    if known and (unknown := [n for n in values if normalize_segment_name(n) not in known_keys]):
        warnings.warn(
            f"The segments {unknown} are not among those of the model, {sorted(known)}. To omit "
            "them, pass voxgrove.select_segments(label_maps, model.segment_values_).",
            stacklevel=4,
        )


def _warn_about_synonyms(
    tables: set[SegmentTable], values: dict[str, int], fixed_keys: set[str]
) -> None:
    """Warn about names with the same stored value that never occur together, such as typos."""
    by_key = {normalize_segment_name(name): value for name, value in values.items()}
    key_sets = [_get_keys(dict(table.entries)) for table in tables]
    first_names: dict[int, str] = {}
    for name, stored in sorted({entry for table in tables for entry in table.entries}):
        keys = _get_keys((first := first_names.setdefault(stored, name), name))
        is_split = stored and len({by_key[key] for key in keys}) > 1 and not keys <= fixed_keys
        if is_split and not any(keys <= key_set for key_set in key_sets):
            warnings.warn(
                f"The segments {first!r} and {name!r} have the same stored value, and no label map "
                f"has both. They are read as different classes: {values}. To merge them, or to "
                "confirm this, pass the values to voxgrove.select_segments.",
                stacklevel=4,
            )
            return
