"""The text cells of a table of cases, and the names of its columns."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from voxgrove._imaging.io.readers import IMAGE_SUFFIX, RASTER_SUFFIX
from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.patients import find_patient_columns
from voxgrove.datasets._tables.spreadsheet import (
    convert_column,
    convert_to_text,
    format_cell,
    read_table,
)

AUTO = "auto"
_OTHER_SUFFIX = re.compile(r"\.(dcm|img|par|head)$", re.I)
# These patterns match a column name after `normalize_name`.
IMAGE_COLUMN = re.compile(r"(image|img|scan|volume|dicom)s?(path|file|filename|dir|directory)?")
_CASE_COLUMN = re.compile(r"case(id|name)?|id|name")


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def has_image_suffix(text: str) -> bool:
    return any(suffix.search(text) for suffix in (IMAGE_SUFFIX, RASTER_SUFFIX, _OTHER_SUFFIX))


def is_patient_column(name: str) -> bool:
    return bool(find_patient_columns(pd.DataFrame(columns=[name])))


def is_case_column(name: str) -> bool:
    return bool(_CASE_COLUMN.fullmatch(normalize_name(name)))


def _list_names(names: Any) -> list[str]:
    return list(map(format_cell, names if pd.api.types.is_list_like(names) else [names]))


class CaseTable:
    """The text `cells` of a table, its name `source` in messages, and its base `directory`."""

    def __init__(self, table: PathLike | pd.DataFrame, requested: dict[str, Any]) -> None:
        self.frame, self.has_decimal_commas = None, False
        if isinstance(table, pd.DataFrame):
            has_new_columns = any(table.index.names) and not {*table.index.names} & {*table.columns}
            self.frame = table.reset_index(drop=not has_new_columns)
            self.source, self.directory = "the table", Path.cwd()
            self.cells = convert_to_text(self.frame)
        else:
            path = Path(os.path.abspath(os.path.expanduser(table)))
            self.source, self.directory = str(path), path.parent
            names = {normalize_name(n) for value in requested.values() for n in _list_names(value)}

            def is_column_name(name: str) -> bool:
                key = normalize_name(name)
                is_known = IMAGE_COLUMN.fullmatch(key) or is_case_column(key)
                return bool(is_known) or key in names - {""} or key in ("patient", "mask")

            self.cells, self.has_decimal_commas = read_table(path, is_column_name, has_image_suffix)
        if self.cells.empty:
            raise ValueError(
                f"There are no rows below the header {list(self.cells)} of {self.source}."
            )

    def resolve_columns(self, parameter: str, names: Any) -> list[str] | None:
        """Return the columns that `names` denotes, ignoring letter case; None for "auto"."""
        if isinstance(names, str) and names == AUTO:
            return None
        columns = []
        for name in [] if names is None else _list_names(names):
            matches = [c for c in self.cells if normalize_name(c) == normalize_name(name)]
            if name not in matches and len(matches) != 1:
                raise ValueError(
                    f"{parameter} names the column {name!r}, but {self.source} has the columns "
                    f"{list(self.cells)}."
                )
            columns.append(name if name in matches else matches[0])
        if parameter == "groups" and len(columns) > 1:
            raise ValueError(f"groups must be one column; got {columns}.")
        return columns

    def get_path(self, row: int, column: str) -> str:
        """Return the absolute path in a cell, in which a backslash is a separator."""
        text = os.path.expanduser(self.cells.at[row, column].replace("\\", "/"))
        return os.path.abspath(self.directory / text)

    def to_frame(self, rows: list[int], text_columns: list[str]) -> pd.DataFrame:
        """Return `rows` with a default index. A DataFrame's values are unchanged."""
        if self.frame is not None:
            return self.frame.iloc[rows].reset_index(drop=True)
        frame = self.cells.loc[rows].reset_index(drop=True)
        for column in frame:
            is_id = is_patient_column(column) or is_case_column(column)
            if column not in text_columns and not is_id:
                frame[column] = convert_column(frame[column], self.has_decimal_commas)
        return frame
