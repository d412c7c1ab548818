"""The patient IDs and the case names of a table."""

import re
import warnings
from typing import Any

import pandas as pd

from voxgrove._imaging.case_names import infer_case_names
from voxgrove._imaging.pairing import split_identifier
from voxgrove._utils.patients import find_patient_columns
from voxgrove.datasets._discovery import format_items
from voxgrove.datasets._tables.case_table import (
    CaseTable,
    is_case_column,
)

_FILE_NAME = re.compile(r'(?!\.)[^/\\<>:"|?*\x00-\x1f]{1,200}')  # valid on all platforms
# A placeholder such as "-", a spreadsheet's error value, or a long number that it has rounded.
_INVALID_ID = re.compile(r"[\W_]*|#(N/A|[A-Z/0]+[!?])|\d[.,]\d+E\+\d+")


def find_patient_column(table: CaseTable, path_columns: list[str]) -> list[str]:
    """Return the patient column with the fewest IDs, as a list of at most one.

    Without one, warn about columns that repeat values, since they may identify patients.
    """
    cells = table.cells.drop(columns=path_columns)
    repeats = {c: ids[ids.duplicated() & (ids != "")] for c, ids in cells.items()}
    # A unique case ID does not show whether the cases are different patients.
    columns = [c for c in find_patient_columns(cells) if len(repeats[c]) or not is_case_column(c)]
    if columns:
        return [min(columns, key=lambda c: (not any(cells[c]), cells[c].nunique()))]
    candidates = [column for column in cells if len(repeats[column])]
    hint = "Set groups (--patient) to the column of patient IDs, or to None if there is none."
    for column in filter(is_case_column, candidates):
        value = repeats[column].iloc[0]
        raise ValueError(f"Column {column!r} of {table.source} repeats {value!r}. {hint}")
    if candidates:
        warnings.warn(
            f"{table.source} has no column named like 'patient', so each image is treated as one "
            f"patient, although values repeat in the columns {format_items(candidates)}. {hint}",
            stacklevel=3,
        )
    return []


def read_patients(
    table: CaseTable, columns: list[str], rows: list[int], image: str
) -> dict[int, str]:
    """Return the patient ID of each of `rows`, or "" if `columns` is empty."""
    if duplicates := list(table.cells.loc[rows].duplicated().loc[lambda flags: flags].index):
        raise ValueError(f"Row {duplicates[0]} of {table.source} repeats a row. Remove it.")
    if not columns:
        return dict.fromkeys(rows, "")
    patients = table.cells.loc[rows, columns[0]].to_dict()
    first_rows: dict[Any, int] = {}
    for row, patient in patients.items():
        location = f"Column {columns[0]!r} of {table.source} has"
        if _INVALID_ID.fullmatch(patient):
            raise ValueError(
                f"{location} {repr(patient) if patient else 'an empty cell'} in row {row}; "
                "expected a patient ID in every row, also below a cell that was merged."
            )
        tokens = split_identifier(patient.removesuffix(".0"))
        keys = {"similar IDs": tuple(tokens), "the same image": table.get_path(row, image)}
        for reason, key in keys.items():
            if patients[other := first_rows.setdefault(key, row)] != patient:
                raise ValueError(
                    f"{location} {patients[other]!r} in row {other} and {patient!r} in row "
                    f"{row}, which have {reason}. Use exactly one ID per patient."
                )
    return patients


def infer_names(table: CaseTable, patients: dict[int, str], images: list[str]) -> dict[int, str]:
    """Return a unique name, valid as a file name, for each row of `patients`."""
    rows, ids = list(patients), pd.Series(patients, dtype=object)
    columns = [column for column in table.cells if is_case_column(column)]
    candidates = [
        *(table.cells.loc[rows, column].tolist() for column in columns),
        ids.tolist(),
        infer_case_names([[table.get_path(row, column) for column in images] for row in rows]),
        [f"{ids[row]}_{n + 1}" for row, n in ids.groupby(ids).cumcount().items() if ids[row]],
    ]
    for names in candidates:
        is_unique = len(set(map(str.casefold, names))) == len(rows)
        if is_unique and all(map(_FILE_NAME.fullmatch, names)):
            return dict(zip(rows, names, strict=True))
    return {row: f"case_{index:03d}" for index, row in enumerate(rows)}
