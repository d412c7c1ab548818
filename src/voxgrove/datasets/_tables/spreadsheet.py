"""Reading a CSV file, a workbook or a DataFrame as a table of text cells."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

TABLE_SUFFIX = re.compile(r"\.(csv|tsv|txt|xlsx|xlsm|xls|ods)$", re.I)

_DELIMITERS = ",;\t"
_PADDING = re.compile(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$")
_QUOTED = re.compile(r'=?"(.*)"')  # as from "Copy as path", or ="007"
_MISSING_NUMBERS = {"", "na", "n/a", "#n/a", "nan", "null"}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.I)  # not 007
_DIGIT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 has two interpretations

_Rows = list[list[str]]


class TextTable(NamedTuple):
    """The `cells` of a table as text, indexed by the row numbers that a spreadsheet shows.

    `has_decimal_commas` is True for a CSV file with a delimiter other than the comma.
    """

    cells: pd.DataFrame
    has_decimal_commas: bool = False


def read_table(
    path: Path, is_column_name: Callable[[str], Any], is_data: Callable[[str], Any]
) -> TextTable:
    """Read a table below any title rows, without empty rows and without padding.

    The header precedes the first cell that satisfies `is_data`. Of the rows there, it has the most
    cells that satisfy `is_column_name`, and then the most cells. This also selects the delimiter or
    the worksheet.
    """
    if path.suffix.lower() in (".xls", ".ods"):
        raise ValueError(f"{path} is in an unsupported format. Save it as .xlsx or as CSV UTF-8.")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    candidates = _read_worksheets(path) if is_workbook else _parse_csv(path)
    headers = {key: _find_header(rows, is_column_name, is_data) for key, rows in candidates.items()}
    best = max(headers, key=lambda key: headers[key][0])
    score, header_index = headers[best]
    if not score[1]:
        raise ValueError(f"{path} has no header. Add a first row of column names, as image,mask.")
    sheets = [key for key, rows in candidates.items() if is_workbook and _has_data(rows, is_data)]
    if len(sheets) > 1:
        raise ValueError(f"{path} lists images in the worksheets {sheets}; expected one worksheet.")
    if sheets:
        best, header_index = sheets[0], headers[sheets[0]][1]
    cells = _build_frame(candidates[best], header_index, path)
    return TextTable(cells, not is_workbook and best != ",")


def convert_to_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the cells of `frame` as text, indexed by position. A missing value becomes ""."""
    header = _check_header([format_cell(name) for name in frame.columns], "The table")
    rows = [list(map(format_cell, row)) for row in frame.itertuples(index=False)]
    return pd.DataFrame(rows, columns=header, dtype=object)


def format_cell(value: Any) -> str:
    """Return a value as text without padding and enclosing quotes; 7.0 becomes "7"."""
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = _PADDING.sub("", str(value))
    match = _QUOTED.fullmatch(text)
    return match[1].strip() if match else text


def convert_column(cells: pd.Series, has_decimal_commas: bool) -> pd.Series:
    """Convert a column of numbers or booleans. Others stay text, with NaN for empty cells."""
    present = cells[~cells.str.lower().isin(_MISSING_NUMBERS)]
    if len(present) and present.str.lower().isin(["true", "false"]).all():
        return present.str.lower().eq("true").reindex(cells.index)
    fractions = present[present.str.contains("[.,]")]
    has_both_separators = {".", ","} <= set("".join(fractions))
    has_only_groups = len(fractions) and all(map(_DIGIT_GROUPS.fullmatch, fractions))
    is_ambiguous = has_both_separators or has_only_groups
    numbers = present.str.replace(",", ".") if has_decimal_commas else present
    if all(map(_NUMBER.fullmatch, numbers)) and not (has_decimal_commas and is_ambiguous):
        return pd.to_numeric(numbers).reindex(cells.index)
    return cells.mask(cells == "")


def _parse_csv(path: Path) -> dict[str, _Rows]:
    """Return the rows for each delimiter with which the quotes are balanced."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not encoded in UTF-8 ({error}). Save it as CSV UTF-8 or as .xlsx."
        ) from error
    candidates, errors = {}, []
    for delimiter in [character for character in _DELIMITERS if character in text] or [","]:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            candidates[delimiter] = [list(map(format_cell, row)) for row in reader]
        except csv.Error as error:
            errors.append(
                f"{path} has a misplaced quote in or before line {reader.line_num}: {error}."
            )
    if not candidates:
        raise ValueError(errors[0])
    return candidates


def _read_worksheets(path: Path) -> dict[str, _Rows]:
    """Return the rows of each visible worksheet. Cells merged vertically repeat their value."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(path, data_only=True)
    except (KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a valid, unencrypted .xlsx file: {error}.") from error
    worksheets = {}
    for sheet in workbook.worksheets:
        rows = [list(map(_format_worksheet_cell, row)) for row in sheet.iter_rows()]
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        if sheet.sheet_state == "visible":
            worksheets[sheet.title] = rows
    return worksheets or {"": []}


def _format_worksheet_cell(cell: Any) -> str:
    text = format_cell(cell.value)
    is_zero_padded = text.isdigit() and re.fullmatch("0+", cell.number_format)  # 7 shown as 007
    return text.zfill(len(cell.number_format)) if is_zero_padded else text


def _has_data(rows: _Rows, is_data: Callable[[str], Any]) -> bool:
    return any(is_data(cell) for row in rows for cell in row)


def _find_header(
    rows: _Rows, is_column_name: Callable[[str], Any], is_data: Callable[[str], Any]
) -> tuple[tuple[int, int], int]:
    """Return the number of known names and of cells in the header, and its index in `rows`."""
    best = (0, 0), 0
    for index, row in enumerate(rows):
        if any(map(is_data, row)):
            break
        names = set(row) - {""}
        if (score := (len(list(filter(is_column_name, names))), len(names))) > best[0]:
            best = score, index
    return best


def _build_frame(rows: _Rows, header_index: int, path: Path) -> pd.DataFrame:
    header, records = rows[header_index], {}
    for number, row in enumerate(rows[header_index + 1 :], header_index + 2):
        if any(row[len(header) :]):
            raise ValueError(
                f"Row {number} of {path} has {len(row)} cells, but the header {header} has "
                f"{len(header)}. Quote the cells that contain the delimiter."
            )
        if any(row) and row != header:  # concatenated files repeat the header
            records[number] = (row + [""] * len(header))[: len(header)]
    names = _check_header(header, str(path))
    frame = pd.DataFrame(list(records.values()), list(records), names, dtype=object)
    is_used = [bool(name) or any(frame.iloc[:, index]) for index, name in enumerate(header)]
    return frame.loc[:, is_used]


def _check_header(header: list[str], source: str) -> list[str]:
    """Reject duplicate column names, and replace empty ones as pandas does."""
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"{source} has several columns named {duplicates[0]!r}. Rename them.")
    return [name or f"Unnamed: {index}" for index, name in enumerate(header)]
