"""Covariates: the fields of a structured X other than "image", such as clinical variables."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse

from voxgrove._imaging.io.readers import IMAGE_SUFFIX
from voxgrove._utils.covariates import CovariateEncoder, Fields, convert_to_days, fit_encoder
from voxgrove._utils.patients import find_patient_columns
from voxgrove.deepforest._data.validation import Standardizer


def split_fields(X: Any, fitted_names: Collection[str] = ()) -> tuple[Any, Fields]:
    """Return the images of X, and its covariates by name, if it has any.

    Patient columns are dropped, except for the `fitted_names` that a version 1 model requires.
    """
    patient_columns = [name for name in find_patient_columns(X) if name not in fitted_names]
    if isinstance(X, dict) and not issparse(X):  # the sparse DOK format subclasses dict
        raise TypeError(
            "X is a dict, which scikit-learn cannot split; expected a structured array or a "
            "DataFrame with a field named 'image'."
        )
    if isinstance(X, pd.Series):
        return X.to_numpy(), {}
    if isinstance(X, pd.DataFrame):
        X = X.drop(columns=patient_columns)
        if {"image", "mask"} <= set(X.columns):
            raise ValueError("X has a 'mask' column; expected crops. Apply a LesionCropper first.")
        if "image" in X.columns:
            names = X.columns.drop("image")
            return X["image"].to_numpy(), {str(name): convert_to_days(X[name]) for name in names}
        if any(np.ndim(cell) for row in X.head(1).to_numpy() for cell in row):
            raise ValueError(f"The image column of X must be named 'image'; got {list(X)}.")
    if not (isinstance(X, np.ndarray) and X.dtype.names):
        return X, {}
    names = X.dtype.names
    if "image" not in names:
        raise ValueError(f"A structured X must have a field named 'image'; got {names}.")
    columns = {name: X[name] for name in names if name not in ("image", *patient_columns)}
    for name, column in columns.items():
        if column.ndim != 1:
            raise ValueError(f"X[{name!r}] must have the shape (n_samples,); got {column.shape}.")
    return X["image"], {n: convert_to_days(pd.Series(list(c))) for n, c in columns.items()}


@dataclass(frozen=True)
class StandardizingEncoder(CovariateEncoder):
    """A `CovariateEncoder` that also standardizes its columns.

    Attributes
    ----------
    standardizer : Standardizer or None
        None if all columns are dropped.
    """

    standardizer: Standardizer | None

    @classmethod
    def fit(cls, fields: Fields, n_samples: int, groups: Any = None) -> Self:
        """Infer the encoding and scale of each field from the training set."""
        encoder = fit_encoder(fields, n_samples, IMAGE_SUFFIX, groups)
        table = encoder.encode(fields, n_samples)
        standardizer = Standardizer.fit(table, 1) if table.size else None
        return cls(encoder.encodings, encoder.nonconstant_mask, standardizer)

    def transform(self, fields: Fields, n_samples: int) -> torch.Tensor:
        """Return a float32 tensor of shape (n_samples, n_nonconstant_columns)."""
        if self.standardizer is None:
            return torch.empty(n_samples, 0)
        return self.standardizer.transform(self.encode(fields, n_samples))
