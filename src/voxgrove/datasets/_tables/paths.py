"""Selection and validation of the path columns of a table."""

import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from voxgrove._imaging.io.dicom.detection import is_dicom_directory
from voxgrove._imaging.io.slices import list_slice_files, open_slices
from voxgrove._imaging.pairing import find_mismatches, find_subject_id
from voxgrove.datasets._discovery import (
    LABEL_WORD,
    SPACING_HINT,
    FileIndex,
    format_items,
)
from voxgrove.datasets._slices import find_slice_case
from voxgrove.datasets._tables.case_table import (
    IMAGE_COLUMN,
    CaseTable,
    has_image_suffix,
    is_case_column,
    is_patient_column,
    normalize_name,
)


def select_path_columns(
    table: CaseTable, images: list[str] | None, labels: list[str] | None
) -> tuple[list[str], list[str]]:
    """Return the image and the label columns. None selects them by their names and files."""
    if images is None or labels is None:
        others = [c for c in table.cells if c not in [*(images or ()), *(labels or ())]]
        candidates = list(filter(partial(_contains_paths, table), others))
        masks = [column for column in candidates if _contains_masks(table, column)]
        if labels is None and len(masks) > 1:
            raise ValueError(
                f"{table.source} has several mask columns. Set labels (--mask) to one of "
                f"{masks}, or to several of them to combine one mask per structure."
            )
        images = [c for c in candidates if c not in masks] if images is None else images
        labels = masks if labels is None else labels
    if not images:
        raise ValueError(
            f"Found no column of image paths among {list(table.cells)} of {table.source}. Name "
            "it 'image', or set images (--image)."
        )
    if len({*images, *labels}) < len(images) + len(labels):
        raise ValueError(f"images={images} and labels={labels} must name each column once.")
    return images, labels


def _contains_paths(table: CaseTable, column: str) -> bool:
    cells = table.cells[column][table.cells[column] != ""]
    if any(map(has_image_suffix, cells)):
        return True
    # An ID may equal the name of a case's directory, so a directory needs more evidence.
    key = normalize_name(column)
    if is_case_column(key) or is_patient_column(column):
        return False
    has_role = IMAGE_COLUMN.fullmatch(key) or LABEL_WORD.search(column)
    rows = [row for row, cell in cells.items() if has_role or re.search(r"\w[/\\]\w", cell)]
    return any(os.path.exists(table.get_path(row, column)) for row in rows)


def _contains_masks(table: CaseTable, column: str) -> bool:
    if IMAGE_COLUMN.fullmatch(normalize_name(column)):
        return False
    rows = table.cells.index[table.cells[column] != ""]
    index = FileIndex({str(row): {column: Path(table.get_path(row, column))} for row in rows})
    return index.contains_masks(column)


def resolve_paths(table: CaseTable, columns: list[str]) -> dict[int, dict[str, Any]]:
    """Return the files of the non-empty cells by row and column, which must all exist."""
    files: dict[int, dict[str, Any]] = {}
    errors = []
    for row in table.cells.index:
        files[row] = {c: Path(table.get_path(row, c)) for c in columns if table.cells.at[row, c]}
        errors += [
            f"{table.cells.at[row, column]!r} (row {row}, column {column!r})"
            for column, path in files[row].items()
            if not os.path.exists(path)
        ]
    if errors:
        raise FileNotFoundError(
            f"Paths in {table.source} do not exist: {format_items(errors)}. Relative paths "
            f"start at {table.directory}. Leave the cell of a missing file empty."
        )
    return files


def open_slice_directories(files: dict[str, Any], label_columns: list[str], spacing: Any) -> None:
    """Replace each directory of 2D slices in the `files` of one row by its volume."""
    for column, path in files.items():
        if path.is_dir() and not is_dicom_directory(path) and any(list_slice_files(path)):
            if spacing is None:
                raise ValueError(f"spacing is None, but {path} has 2D files. {SPACING_HINT}")
            find_slice_case(path, spacing)  # checks that images and masks have the same numbers
            files[column] = open_slices(path, spacing, as_labels=column in label_columns)


def check_pairing(table: CaseTable, first_column: str, other_columns: list[str]) -> None:
    """Reject a file with the subject number of another row, and warn about weaker evidence."""
    for column in other_columns:
        rows = table.cells.index[(table.cells[[first_column, column]] != "").all(axis=1)]
        pairs = [(table.get_path(row, first_column), table.get_path(row, column)) for row in rows]
        if not (pair := next(find_mismatches(pairs), None)):
            continue
        message = (
            f"Row {rows[pairs.index(pair)]} of {table.source} pairs {pair[0]} with {pair[1]}, "
            f"whose names show different cases. Check the order of the column {column!r}."
        )
        other_ids = {find_subject_id(path) for path, _ in pairs} - {find_subject_id(pair[0])}
        if find_subject_id(pair[1]) in other_ids - {None}:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
