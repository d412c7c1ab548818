"""Validation of every case of a dataset before training."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import multimode
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from voxgrove._imaging import (
    as_cases,
    check_case_order,
    count_values,
    match_segments,
    resolve_case_names,
)
from voxgrove._imaging.case import (
    format_default_channel_name,
    get_channel_names,
    open_case,
    split_case,
)
from voxgrove._imaging.image import Image
from voxgrove._imaging.label_checks import LabelSummary, find_label_problems
from voxgrove._imaging.label_grid import locate_in_scan
from voxgrove._imaging.label_map import (
    open_case_labels,
    open_labels,
    read_values,
    resembles_label_map,
)
from voxgrove._utils.executors import ThreadExecutor, resolve_n_jobs
from voxgrove._utils.labels import list_foreground

_RARE_LABEL_FRACTION = 0.25  # of the cases
_MAX_EXTENT_RATIO = 4  # a field of view that differs from the median by this factor has other units


def audit(
    images: Any,
    labels: Any = None,
    *,
    names: Sequence[str] | None = None,
    ignore_label: int | None = None,
    n_jobs: int | None = -1,
) -> pd.DataFrame:
    """Read and summarize every case, and report all problems instead of raising on the first.

    It detects unreadable files, label maps with a mismatched grid or invalid values, missing or
    constant channels, masks as channels, duplicate images, an undeclared `ignore_label`, a white
    background, and cases whose extent in mm or label values differ from those of the other cases.

    Parameters
    ----------
    images : sequence of cases
    labels : sequence of label maps, optional
        Named segments get the values of `voxgrove.get_segment_values`.
    names : sequence of str, optional
        By default, case names are inferred from the file paths.
    ignore_label : int, optional
        The value of unlabeled voxels.
    n_jobs : int or None, default=-1
        The number of cases that are read concurrently.

    Returns
    -------
    DataFrame
        One row per case, indexed by name: ``shape``, ``spacing`` in mm and ``orientation`` as
        stored; ``channels``; the ``min`` and ``max`` of each channel; the ``volume`` of each
        foreground label in ml; and ``problems``, one per line, or "" if there are none.
    """
    images = as_cases(images, "images")
    labels = [None] * len(images) if labels is None else as_cases(labels, "labels")
    if len(images) != len(labels):
        raise ValueError(f"images has {len(images)} cases, but labels has {len(labels)}.")
    check_case_order(images, labels, "images", "labels")
    names = resolve_case_names(images, names)
    expected_channels = Counter(map(get_channel_names, images)).most_common(1)[0][0]
    inspect_case = partial(_inspect_case, channels=expected_channels)
    shared = _CaseReport("all cases")
    with shared.collect_errors():
        labels, _ = match_segments(labels)
    reports = ThreadExecutor(resolve_n_jobs(n_jobs)).map(inspect_case, images, labels, names)
    for report in reports:
        report.problems += shared.problems
    _flag_duplicates(reports)
    _flag_shape_outliers([report for report in reports if report.extent_mm is not None])
    _flag_encoding_problems(reports, ignore_label)
    values = {value for report in reports for value in report.label_counts}
    foreground = list_foreground(values, ignore_label)
    _flag_label_outliers(reports, set(foreground))
    table = pd.DataFrame([report.row for report in reports], pd.Index(names, name="case"))
    columns: dict[str, Any] = {
        f"volume {value}": [r.label_counts.get(value, 0) * r.voxel_ml for r in reports]
        for value in foreground
    }
    columns["problems"] = ["\n".join(dict.fromkeys(report.problems)) for report in reports]
    return pd.concat((table, pd.DataFrame(columns, table.index)), axis=1)


@dataclass
class _CaseReport:
    name: str
    row: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    label_counts: dict[int, int] = field(default_factory=dict)
    label_summary: LabelSummary | None = None
    voxel_ml: float = np.nan  # of the label map, if it is readable
    channel_hashes: dict[str, bytes] = field(default_factory=dict)
    extent_mm: float | None = None

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError, ValueError) as error:
            self.problems.append(" ".join(str(error).split()))


def _inspect_case(case: Any, label_map: Any, name: str, channels: tuple[str, ...]) -> _CaseReport:
    report, labels, images = _CaseReport(name), None, []
    with report.collect_errors():
        labels = None if label_map is None else open_labels(label_map, f"the label map of {name}")
    with suppress(OSError, TypeError, ValueError):  # an unreadable image is reported below
        labels = labels and open_case_labels(case, label_map, labels.name)
    for item in split_case(case):
        with report.collect_errors():
            images.append(Image.open(item, name, labels.n_dims if labels else None))
    if len(images) == 1:  # named channels decide whether a fourth sample is alpha
        images = [images[0].match_channel_count(len(get_channel_names(case)))]
    if not images and not report.problems:
        report.problems.append(f"{name} has no images.")
    if is_complete := bool(images) and len(images) == len(split_case(case)):
        with report.collect_errors():
            open_case(case, name, images[0].n_dims, channels)
        _inspect_grid(report, images)

    explicit_names = iter(get_channel_names(case) if is_complete else ())
    voxels: list[NDArray] = []  # the channels on the grid of the first image
    for index, image in enumerate(images):
        defaults = map(format_default_channel_name, range(index, index + image.n_channels))
        with report.collect_errors():
            names = [next(explicit_names, name) for name in defaults]
            image_channels = list(np.moveaxis(image.grid.orient(image.read()), 3, 0))
            _inspect_channels(report, image, dict(zip(names, image_channels, strict=True)))
            voxels += image_channels if images[0].grid.matches(image.grid) else []
    if labels is None:
        return report
    placement = None
    if is_complete:
        with report.collect_errors():
            placement = locate_in_scan(labels, images[0])
    with report.collect_errors():
        values = read_values(labels)
        values, voxels = (placement.orient(values), voxels) if placement else (values, [])
        report.label_counts = count_values(values)
        grid = images[0].grid if placement else labels.grid  # a plain array has no spacing
        report.voxel_ml = abs(np.linalg.det(grid.affine)) / 1000
        report.label_summary = LabelSummary.from_labels(values, report.label_counts, voxels)
    return report


def _inspect_grid(report: _CaseReport, images: list[Image]) -> None:
    first = images[0]
    affine = np.eye(4) if first.affine is None else first.affine
    spacing = nib.affines.voxel_sizes(affine)[: first.n_dims]
    report.extent_mm = float(np.max(spacing * first.shape))
    report.row |= {
        "shape": first.shape,
        "spacing": tuple(float(f"{size:.4g}") for size in spacing),
        "orientation": None if first.affine is None else "".join(nib.aff2axcodes(affine)),
        "channels": sum(image.n_channels for image in images),
    }
    report.problems += [message for image in images if (message := image.orientation_warning)]


def _inspect_channels(report: _CaseReport, image: Image, channels: dict[str, NDArray]) -> None:
    for name, voxels in channels.items():
        values = voxels if voxels.dtype.kind != "f" else voxels[np.isfinite(voxels)]
        low, high = (values.min().item(), values.max().item()) if values.size else (np.nan,) * 2
        report.row |= {f"{name} min": low, f"{name} max": high}
        if not low < high:
            report.problems.append(f"{name} of {image.name} is constant, with the value {low:g}.")
        elif resembles_label_map(values):
            report.problems.append(f"{name} of {image.name} appears to be a label map.")
        else:  # the hash is independent of the stored orientation and dtype
            buffer = np.ascontiguousarray(voxels.T, np.float32).data
            report.channel_hashes[name] = hashlib.sha256(buffer).digest()


def _flag_duplicates(reports: list[_CaseReport]) -> None:
    first_by_hash: dict[bytes, tuple[_CaseReport, str]] = {}
    for report in reports:
        for channel, channel_hash in report.channel_hashes.items():
            first, first_channel = first_by_hash.setdefault(channel_hash, (report, channel))
            if first is not report or first_channel != channel:
                problem = f"{channel} of {report.name} duplicates {first_channel} of {first.name}."
                report.problems.append(problem)
                first.problems.append(problem)


def _flag_shape_outliers(reports: list[_CaseReport]) -> None:
    """Flag cases whose channel count or physical extent differs from that of most cases."""
    if not reports:
        return
    expected = max(multimode(report.row["channels"] for report in reports))
    median_extent = np.median([report.extent_mm or 0 for report in reports])
    for report in reports:
        if (count := report.row["channels"]) != expected:
            problem = f"{report.name} has {count} channel(s), but most cases have {expected}."
            report.problems.append(problem)
        if not 1 / _MAX_EXTENT_RATIO < report.extent_mm / median_extent < _MAX_EXTENT_RATIO:
            report.problems.append(
                f"{report.name} has an extent of {report.extent_mm:.3g} mm, but the median is "
                f"{median_extent:.3g} mm. Check its spacing."
            )


def _flag_encoding_problems(reports: list[_CaseReport], ignore_label: int | None) -> None:
    summaries = {report.name: report.label_summary for report in reports if report.label_summary}
    problems = find_label_problems(summaries, ignore_label)
    for report in reports:
        if report.name in problems:
            report.problems.append(problems[report.name])


def _flag_label_outliers(reports: list[_CaseReport], foreground: set[int]) -> None:
    """Flag cases that have a rare label value and are missing a common one."""
    label_sets = [foreground & set(report.label_counts) for report in reports]
    counts = Counter(label for labels in label_sets for label in labels)
    n_labeled = sum(map(bool, label_sets))
    rare = {label for label, n in counts.items() if n <= _RARE_LABEL_FRACTION * n_labeled}
    common = {label for label, n in counts.items() if n >= (1 - _RARE_LABEL_FRACTION) * n_labeled}
    for report, labels in zip(reports, label_sets, strict=True):
        if labels & rare and common - labels:
            problem = f"has the labels {sorted(labels)}, but most cases have {sorted(common)}."
            report.problems.append(f"{report.name} {problem}")
