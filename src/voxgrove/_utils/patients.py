"""Patient columns of tables, and the detection of test sets that share patients with `fit`."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from voxgrove._utils.validation import get_field_names

# Matches a lowercase column name without separators.
_PATIENT_COLUMN = re.compile(
    r"(id)?(patient|subject|participant)(s|ids|uid|identifier|name|number|num|no|nr|code|key)?"
    r"|.*(patient|subject|participant)(id|barcode)|(p|pt|pat|sub|subj|case)id|subj|mrn"
)
# May identify a patient, a scan or a row.
_IDENTIFIER_COLUMN = re.compile(
    r"u?id|case|(record|study)id|(sur|first|last|full|family|given|case|file)?name"
)


class PatientArray(np.ndarray):
    """An array with one sample per row and the patient of each, the output of lesion transformers.

    Indexing that keeps the sample axis, elementwise operations and pickling keep the patients. Any
    other operation drops them, because it may reorder the rows.

    Attributes
    ----------
    patients : DataFrame of length n_samples, or None
        The patient columns.
    attrs : mapping
        Other metadata, like ``DataFrame.attrs``. It is kept and dropped with `patients`.
    """

    patients: pd.DataFrame | None = None
    attrs: Mapping[str, Any] = MappingProxyType({})

    def __getitem__(self, key: Any) -> Any:
        result, keys = np.asarray(self)[key], key if isinstance(key, tuple) else (key,)
        if self.patients is None or not keys:
            return result
        rows, *others = keys
        if rows is Ellipsis and len(keys) <= self.ndim:
            rows = slice(None)
        selects_rows = isinstance(rows, slice) or np.ndim(rows) == 1
        if not selects_rows or any(np.ndim(other) for other in others):
            return result
        return attach_patients(result, self.patients.iloc[np.arange(len(self))[rows]], **self.attrs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        array = np.asarray(array)
        is_elementwise = context and context[0].signature is None and array.shape == self.shape
        if is_elementwise and self.patients is not None:
            return attach_patients(array, self.patients, **self.attrs)
        return array if array.ndim else array[()]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return partial(attach_patients, **self.attrs), (np.asarray(self), self.patients)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def attach_patients(
    array: NDArray[Any], patients: pd.DataFrame | None, **attrs: Any
) -> PatientArray:
    """Return a view of `array` with the patient columns `patients`, and the metadata `attrs`."""
    result = array.view(PatientArray)
    result.patients, result.attrs = patients, attrs
    return result


def get_patient_columns(X: Any) -> dict[Any, Any]:
    """Return the patient columns of a table or a `PatientArray`, by name."""
    table = X.patients if isinstance(X, PatientArray) else X
    return {name: table[name] for name in find_patient_columns(table)}  # type: ignore[index]


def find_patient_columns(X: Any) -> list[Any]:
    """Return the fields of `X` that identify patients, such as "PatientID" but not "patient_age".

    The result is empty unless `X` is a DataFrame or a structured array. No such field is a feature.
    """
    return _match_names(get_field_names(X), _PATIENT_COLUMN)


def find_identifier_columns(names: Iterable[Any]) -> list[Any]:
    """Return the `names` of identifiers that need not be those of patients, such as "ID"."""
    return _match_names(names, _IDENTIFIER_COLUMN)


def _match_names(names: Iterable[Any], pattern: re.Pattern[str]) -> list[Any]:
    return [name for name in names if pattern.fullmatch(re.sub(r"[\W_]", "", str(name).lower()))]


def select_patient_ids(X: Any) -> Any:
    """Return the non-empty patient column of `X` with the fewest patients, or None.

    A finer column may be the default "patient" of `split_lesions`. Each missing ID is one patient.
    """
    columns = [ids for ids in get_patient_columns(X).values() if pd.notna(ids).any()]
    return min(columns, key=lambda ids: len(np.unique(_encode_ids(ids))), default=None)


def resolve_groups(X: Any, groups: Any = None) -> Any:
    """Return `groups`, or else the integer codes of `select_patient_ids`, or else None."""
    if groups is not None or (ids := select_patient_ids(X)) is None:
        return groups
    return _encode_ids(ids)


def _encode_ids(ids: Any) -> NDArray[np.intp]:
    codes = pd.factorize(ids, sort=True)[0]
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)  # -1 is a missing ID


@dataclass(frozen=True)
class PatientGuard:
    """Hashes of the training patients and samples. They must not be written to a model file.

    ``PatientGuard()``, the guard of a loaded model, accepts every input.
    """

    patients: frozenset[bytes] = field(default=frozenset(), repr=False)
    samples: frozenset[bytes] = field(default=frozenset(), repr=False)

    @classmethod
    def fit(cls, X: Any, samples: Sequence[Any]) -> Self:
        """Record the patient columns of `X`, if it has any.

        `samples` has one value per row that identifies it: a string or a numeric array.
        """
        entries = [(key, row) for key, row, _ in _list_patients(X)]
        hashes = frozenset(_hash_value(samples[row]) for _, row in entries)
        return cls(frozenset(key for key, _ in entries), hashes)

    def check_overlap(self, X: Any, samples: Sequence[Any]) -> None:
        """Raise ValueError if `X` has a new sample of a training patient, as after a split by row.

        Training samples are accepted, and so is a superset of the training set: neither is a test
        set. The caller skips this check if its parameter `allow_training_patients` is True.
        """
        known = {row: patient for key, row, patient in _list_patients(X) if key in self.patients}
        hashes = {row: _hash_value(samples[row]) for row in known}
        leaked = list(dict.fromkeys(known[row] for row in known if hashes[row] not in self.samples))
        if leaked and not self.samples <= set(hashes.values()):
            raise ValueError(
                f"X has new samples of {len(leaked)} training patients, such as {leaked[0]!r}, so "
                "a score on X would be biased upward. Use a group splitter, such as "
                "cv=GroupKFold() or GroupShuffleSplit with groups=X['patient'], or "
                "voxgrove.model_selection.compare. To predict for training patients on purpose, "
                "or if different patients have the same ID, set allow_training_patients=True."
            )


def _list_patients(X: Any) -> list[tuple[bytes, int, Any]]:
    """Return the hash, the row index and the value of each non-missing patient ID in `X`."""
    return [
        # pandas converts an integer column to floats if it contains a missing value.
        (_hash_value(f"{name}:{patient}".removesuffix(".0")), row, patient)
        for name, ids in get_patient_columns(X).items()
        for row, patient in enumerate(ids.tolist())
        if not pd.isna(patient)
    ]


def _hash_value(value: Any) -> bytes:
    """Hash a string or a numeric array, independently of its memory layout."""
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
