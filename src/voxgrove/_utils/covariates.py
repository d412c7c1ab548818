"""Conversion of covariates, such as clinical variables, to numeric columns."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from voxgrove._utils.patients import find_identifier_columns
from voxgrove._utils.records import check_array_bounds, check_condition

Fields = dict[str, pd.Series]
Encoding = float | list[str]  # the mean of a numeric field, or the categories of any other

_MAX_CATEGORIES = 32
_MAX_SPARSE_CATEGORIES = 8  # a small training set has few samples per category
_MAX_NUMERIC_CODES = 5  # a string column with more distinct numbers contains measurements
_MAX_UNKNOWN_FRACTION = 0.25  # of a large X; a rare category may be absent from a training fold
_MIN_COHORT_SIZE = 6  # patients; a balanced binary covariate is constant in 3% of such sets
_HASH_PREFIX = "blake2s:"


def convert_to_days(values: pd.Series) -> pd.Series:
    """Convert dates and durations to days, and return other values unchanged."""
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0, tz=values.dt.tz)
    return values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values


def check_identifiers(names: Collection[Any]) -> None:
    """Reject columns whose `names` are those of identifiers."""
    for name in find_identifier_columns(names):
        raise ValueError(
            f"The column {name!r} of X is named like an identifier. Remove it, or rename it: to "
            "'patient' if it identifies patients, or to another name if it is a covariate."
        )


def _duplicates_groups(values: pd.Series, groups: Any) -> bool:
    if groups is None:
        return False
    groups = np.asarray(groups)
    if is_numeric_dtype(values):  # compare the values: an age can also be unique per patient
        return np.array_equal(values.to_numpy(float, na_value=np.nan), groups)
    return np.array_equal(pd.factorize(values)[0], pd.factorize(groups)[0])


@dataclass(frozen=True)
class CovariateEncoder:
    """Converts covariates to numeric columns.

    A numeric field gives a mean-imputed value and a missing indicator. Others are one-hot encoded.

    Attributes
    ----------
    encodings : dict
        By field, the mean or the categories. A model file has only the hashes of the categories.
        A field that duplicates `groups` has no categories, and thus no columns.
    nonconstant_mask : ndarray of shape (n_columns,)
        The columns that are not constant in the training set. The others are dropped.
    """

    encodings: dict[str, Encoding]
    nonconstant_mask: NDArray[np.bool_]

    def check_names(self, fields: Fields) -> None:
        """Raise ValueError unless `fields` has the covariates of the training set."""
        if set(fields) != set(self.encodings):
            expected = list(self.encodings)
            raise ValueError(
                f"X has the covariates {list(fields)}; expected {expected}, as in fit."
            )

    def hash_categories(self) -> Self:
        """Return an equivalent encoder without the text of the categories, which may be names."""
        encodings = {
            name: _hash_categories(encoding) if isinstance(encoding, list) else encoding
            for name, encoding in self.encodings.items()
        }
        return replace(self, encodings=encodings)

    def select_numbers(self, fields: Fields) -> dict[str, NDArray[np.float64]]:
        """Return the values of each numeric covariate, with NaN for missing ones."""
        names = (name for name, mean in self.encodings.items() if not isinstance(mean, list))
        return {name: _convert_to_numbers(name, fields[name]).to_numpy() for name in names}

    def describe_shifts(self, fields: Fields, samples_per_patient: float) -> list[str]:
        """Describe each covariate with too many unknown categories, and warn of occasional ones."""
        descriptions = []
        for name, categories in self.encodings.items():
            if not isinstance(categories, list) or len(categories) < 2:
                continue
            values = fields[name].dropna()
            unknown = _convert_to_strings(values)[_find_categories(values, categories) < 0]
            if unknown.empty:
                continue
            description = (
                f"the covariate {name!r} has categories that were not in the training set, such "
                f"as {sorted(set(unknown))[:3]}, in {len(unknown)} of {len(values)} samples"
            )
            # The limit is 1 for one patient and a binary covariate, and higher for more categories.
            n_patients = max(1, len(values) / samples_per_patient)
            margin = (1 - _MAX_UNKNOWN_FRACTION) * np.sqrt((len(categories) - 1) / n_patients)
            # A recoded covariate still varies between patients. A new site or scanner does not.
            is_new_cohort = n_patients >= _MIN_COHORT_SIZE and values.nunique() == 1
            if len(unknown) / len(values) >= _MAX_UNKNOWN_FRACTION + margin and not is_new_cohort:
                descriptions.append(description)
            else:
                warnings.warn(f"In X, {description}. They are treated as missing.", stacklevel=2)
        return descriptions

    def list_columns(self) -> list[str]:
        """Return the column names of `encode`. They have the index of a category, not its text."""
        return list(compress(_list_columns(self.encodings), self.nonconstant_mask))

    def encode(self, fields: Fields, n_samples: int) -> NDArray[np.float64]:
        """Return an array of shape (n_samples, n_nonconstant_columns)."""
        return _encode_columns(fields, self.encodings, n_samples)[:, self.nonconstant_mask]


def fit_encoder(
    fields: Fields, n_samples: int, file_suffix: re.Pattern[str], groups: Any = None
) -> CovariateEncoder:
    """Infer the encoding of each field. Reject identifiers, and text that has a `file_suffix`.

    A field that duplicates `groups`, such as a patient code, or the site in leave-one-site-out
    cross-validation, is ignored: it has no information about a new group.
    """
    encodings: dict[str, Encoding] = {
        name: [] if _duplicates_groups(values, groups) else _fit_encoding(name, values, file_suffix)
        for name, values in fields.items()
    }
    table = _encode_columns(fields, encodings, n_samples)
    return CovariateEncoder(encodings, np.ptp(table, axis=0) > 0)


def check_stored_encoder(levels: dict[str, Encoding], varying: NDArray[np.bool_]) -> None:
    """Validate the attributes of a `CovariateEncoder` that were read from a model file."""
    means = [level for level in levels.values() if not isinstance(level, list)]
    check_condition(np.isfinite(means), "covariates.levels", "must be finite")
    check_array_bounds(varying, "covariates.varying", (len(_list_columns(levels)),))


def _list_columns(encodings: dict[str, Encoding]) -> list[str]:
    columns = []
    for name, encoding in encodings.items():
        if isinstance(encoding, list):
            columns += [f"{name}_{index}" for index in range(len(encoding))]
        else:
            columns += [name, f"{name}_missing"]
    return columns


def _fit_encoding(name: str, values: pd.Series, file_suffix: re.Pattern[str]) -> Encoding:
    present = values.dropna().infer_objects()
    if present.empty:
        return 0.0
    if is_numeric_dtype(present):
        return float(present.mean())
    strings = _convert_to_strings(present)
    numbers = pd.to_numeric(strings, errors="coerce")
    is_categorical = isinstance(present.dtype, pd.CategoricalDtype)
    if numbers.nunique() > _MAX_NUMERIC_CODES and not is_categorical:
        non_numeric = sorted(set(strings[numbers.isna()]))
        raise ValueError(
            f"The covariate {name!r} contains numbers as strings, along with {non_numeric[:3]}. "
            "Convert it to a numeric dtype, with NaN for missing values, or to a pandas category."
        )
    categories = sorted(set(strings))
    # A forest would memorize patient IDs or file names.
    sparse_limit = min(_MAX_SPARSE_CATEGORIES, len(values) * 3 // 4)
    limit = min(_MAX_CATEGORIES, max(3, sparse_limit, len(values) // (2 if is_categorical else 4)))
    if len(categories) > limit or any(map(file_suffix.search, categories)):
        raise ValueError(
            f"The covariate {name!r} has {len(categories)} distinct strings; expected at most "
            f"{limit}, and no file names. If it is an identifier or a path, remove it from X; "
            "otherwise convert it to a numeric dtype or a pandas category."
        )
    return categories


def _convert_to_strings(values: pd.Series) -> pd.Series:
    # pandas converts an integer column to floats if it contains a missing value.
    return values.astype(str).str.removesuffix(".0")


def _convert_to_numbers(name: str, values: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(values, errors="coerce").astype(np.float64)
    if not np.isfinite(numbers[values.notna()]).all():
        raise ValueError(f"The covariate {name!r} must contain finite numbers or NaN.")
    return numbers


def _normalize_text(text: str) -> str:
    return text.strip().casefold()


def _hash_text(text: str) -> str:
    return _HASH_PREFIX + hashlib.blake2s(text.encode(), digest_size=4).hexdigest()


def _hash_categories(categories: list[str]) -> list[str]:
    """Hash the normalized categories, or the exact ones where only case distinguishes them."""
    if all(category.startswith(_HASH_PREFIX) for category in categories):
        return categories
    counts = Counter(map(_normalize_text, categories))
    keys = (text if counts[key := _normalize_text(text)] > 1 else key for text in categories)
    return list(map(_hash_text, keys))


def _find_categories(values: pd.Series, categories: list[str]) -> NDArray[np.intp]:
    """Return the index of each value's category, or -1 if it is unknown or missing."""
    indices = {key: index for index, key in enumerate(_hash_categories(categories))}

    def find_index(text: str) -> int:
        return indices.get(_hash_text(text), indices.get(_hash_text(_normalize_text(text)), -1))

    result = np.full(len(values), -1)
    result[values.notna()] = list(map(find_index, _convert_to_strings(values.dropna())))
    return result


def _encode_columns(fields: Fields, encodings: dict[str, Encoding], n_samples: int) -> NDArray:
    columns: list[Any] = [np.empty((n_samples, 0))]
    for name, encoding in encodings.items():
        if isinstance(encoding, list):
            indices = _find_categories(fields[name], encoding)
            columns.append(indices[:, None] == np.arange(len(encoding)))
        else:
            numbers = _convert_to_numbers(name, fields[name])
            columns += [numbers.fillna(encoding), numbers.isna()]
    return np.column_stack(columns)
