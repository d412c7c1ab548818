"""Loader for a table that lists the files of each case."""

from collections.abc import Sequence

import pandas as pd
from sklearn.utils import Bunch

from voxgrove._utils.atomic_write import PathLike
from voxgrove.datasets._discovery import (
    FileIndex,
    check_spacing_is_used,
    get_patient_id,
)
from voxgrove.datasets._tables.case_table import (
    AUTO,
    CaseTable,
)
from voxgrove.datasets._tables.identifiers import find_patient_column, infer_names, read_patients
from voxgrove.datasets._tables.paths import (
    check_pairing,
    open_slice_directories,
    resolve_paths,
    select_path_columns,
)


def load_table(
    path_or_dataframe: PathLike | pd.DataFrame,
    images: str | Sequence[str] = AUTO,
    labels: str | Sequence[str] | None = AUTO,
    groups: str | None = AUTO,
    *,
    spacing: Sequence[float] | None = None,
) -> Bunch:
    """List the cases of a table that has one row per case.

    Parameters
    ----------
    path_or_dataframe : path or DataFrame
        An ``.xlsx`` file, or a CSV file in UTF-8 that is delimited by commas, semicolons or tabs.
        Relative paths start at its directory, or at the working directory for a DataFrame.
    images : str or sequence of str, default="auto"
        The column of the images, or one column per channel. By default, all columns of image paths
        that are not masks.
    labels : str, sequence of str or None, default="auto"
        The column of the label maps, or one column per structure. By default, the only column of
        masks, if there is one. Masks are recognized as in `load_case_folders`.
    groups : str or None, default="auto"
        The column of the patient IDs. By default, one with a name such as "patient" or
        "SubjectID". Without it, rows are grouped by their first image, and by case names such as
        "sub-01_ses-2".
    spacing : sequence of 3 floats, optional
        The voxel size in mm, for cells that name a directory of 2D slices. See `load_dataset`.

    Returns
    -------
    Bunch
        The fields of `load_dataset`, in the order of the rows, and ``table``: a DataFrame whose row
        i describes case i. Its numeric columns are converted; paths and IDs stay text. The case
        names are the first unique ones of: a column "case", "id" or "name"; the patient IDs; the
        image names; the numbered patient IDs.

    Warns
    -----
    UserWarning
        If rows are skipped because of an empty path, if their file names suggest two cases, or if
        no patient column is found but another column repeats values.
    """
    requested = {"images": images, "labels": labels, "groups": groups}
    table = CaseTable(path_or_dataframe, requested)
    columns = {key: table.resolve_columns(key, names) for key, names in requested.items()}
    image_columns, label_columns = select_path_columns(table, columns["images"], columns["labels"])
    path_columns = [*image_columns, *label_columns]
    files = resolve_paths(table, path_columns)
    if (patient_columns := columns["groups"]) is None:
        patient_columns = find_patient_column(table, path_columns)
    for row_files in files.values():
        open_slice_directories(row_files, label_columns, spacing)
    rows = [row for row in files if set(image_columns) <= set(files[row])]
    patients = read_patients(table, patient_columns, rows, image_columns[0])
    names = infer_names(table, patients, image_columns)
    index = FileIndex({names.get(row, f"row {row}"): files[row] for row in files})
    check_pairing(table, image_columns[0], [*image_columns[1:], *label_columns])

    first_names: dict[str, str] = {}
    patients = {
        row: patient
        or first_names.setdefault(table.get_path(row, image_columns[0]), get_patient_id(names[row]))
        for row, patient in patients.items()
    }
    data = index.to_dataset(
        table.source,
        image_columns,
        image_columns,
        {column: column for column in label_columns},
        groups={names[row]: patients[row] for row in rows},
        sort=False,
    )
    check_spacing_is_used(data, spacing)
    complete_rows = [row for row in rows if names[row] not in data.incomplete]
    data.table = table.to_frame(complete_rows, [*patient_columns, *image_columns])
    return data
