"""The rows of X, as (scan, mask) pairs or as a table, and the patients that they belong to."""

import os
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import as_cases, check_case_order
from voxgrove._imaging.case import assign_scan_ids, split_case
from voxgrove._imaging.image import get_file_path
from voxgrove._utils.patients import find_patient_columns
from voxgrove._utils.validation import get_field_names
from voxgrove.lesions._lesion import Lesion

# The columns that `split_lesions` returns. Other fields, except patient columns, are covariates.
LESION_COLUMNS = "image", "mask", "patient", "case", "lesion", "mask_value"
_MIN_ROWS_FOR_LEAKAGE_CHECK = 20  # with fewer rows, a covariate may equal y by chance
_MAX_HASHED_VOXELS = 2**15


class LesionTable(NamedTuple):
    """The scan and the mask of each row of X, and its covariates and patient columns by name."""

    scans: list[Any]
    masks: list[Any]
    covariates: dict[Any, Any]
    patients: dict[Any, Any]

    @classmethod
    def from_input(cls, X: Any) -> Self:
        """Parse (scan, mask) pairs, or a DataFrame or structured array with these two fields."""
        if fields := get_field_names(X):
            if not {"image", "mask"} <= set(fields):
                raise ValueError(f"X must have the fields 'image' and 'mask'; got {fields}.")
            check_case_order(list(X["image"]), list(X["mask"]), "image", "mask")
            patients = {name: X[name] for name in find_patient_columns(X)}
            covariates = {n: X[n] for n in fields if n not in (*LESION_COLUMNS, *patients)}
            return cls(as_cases(list(X["image"])), list(X["mask"]), covariates, patients)
        rows = as_cases(X)
        for index, row in enumerate(rows):
            is_sequence = isinstance(row, list | tuple | np.ndarray)
            if not is_sequence or len(row) != 2:
                received = f"length {len(row)}" if is_sequence else f"type {type(row).__name__}"
                raise ValueError(f"X must contain (scan, mask) pairs; row {index} has {received}.")
        return cls([row[0] for row in rows], [row[1] for row in rows], {}, {})

    def group_rows_by_scan(self) -> list[list[int]]:
        """Return the row indices of each distinct scan."""
        rows_by_scan: dict[int, list[int]] = {}
        for row, scan_id in enumerate(assign_scan_ids(self.scans)):
            rows_by_scan.setdefault(scan_id, []).append(row)
        return list(rows_by_scan.values())

    def resolve_patients(self) -> pd.DataFrame:
        """Return the patient columns. Without an ID from the user, each scan is a patient."""
        patients = {name: ids.tolist() for name, ids in self.patients.items()}
        has_ids = "patient" in patients
        ids = patients.setdefault("patient", [None] * len(self.scans))
        for rows in self.group_rows_by_scan():
            # Default IDs, such as "case_000", recur in the tables of other cohorts.
            rows = [r for r in rows if not has_ids or _is_default_id(ids[r], self.masks[r])]
            scan_key = _identify_scan(self.scans[rows[0]]) if rows else None
            for row in rows:
                ids[row] = scan_key
        return pd.DataFrame(patients)

    def identify_rows(self) -> tuple[pd.DataFrame, list[str]]:
        """Return the arguments of a `PatientGuard`: the patient columns, and a key for each row."""
        scan_keys = map(_identify_scan, self.scans)
        masks = [(m.start, m.mask) if isinstance(m, Lesion) else m for m in self.masks]
        row_keys = [key + compute_hash(mask) for key, mask in zip(scan_keys, masks, strict=True)]
        return self.resolve_patients(), row_keys


def _is_default_id(patient: Any, mask: Any) -> bool:
    return isinstance(patient, str) and patient == getattr(mask, "default_patient", None)


def check_target_leakage(covariates: dict[Any, Any], y: Any) -> None:
    """Raise ValueError if one of `covariates` equals `y`, or a field of `y`."""
    if y is not None and len(y) >= _MIN_ROWS_FOR_LEAKAGE_CHECK:
        y = np.asarray(y)
        targets = [y[name] for name in y.dtype.names or ()] or [y]
        for name, values in covariates.items():
            if any(_matches_target(values, target) for target in targets):
                raise ValueError(f"The field {name!r} of X equals the target y. Remove it.")


def _matches_target(field: Any, target: NDArray[Any]) -> bool:
    """Return True if `field` equals `target`, up to a renaming of the classes."""
    field_codes, codes = (pd.factorize(np.ravel(values))[0] for values in (field, target))
    is_categorical = 0 < codes.max() < len(codes) / 4
    return np.array_equal(field, target) or (is_categorical and np.array_equal(field_codes, codes))


def _identify_scan(scan: Any) -> str:
    """Return the path of the first image of `scan`, or else a hash of a sample of its voxels."""
    image = next(iter(split_case(scan)), None)
    if path := get_file_path(image):
        return os.path.realpath(os.path.expanduser(path))
    voxels = np.asarray(getattr(image, "dataobj", getattr(image, "array", image)))
    step = (voxels.size // _MAX_HASHED_VOXELS) | 1  # odd, so that it does not divide typical shapes
    return f"scan {compute_hash(voxels.flat[::step])[:16]}"
