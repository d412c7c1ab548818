"""Content hashes of inputs and parameters. Editing a file changes its hash."""

import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from nibabel.spatialimages import SpatialImage
from sklearn.base import clone

from voxgrove._imaging import Volume
from voxgrove._imaging.case import SegmentSelection
from voxgrove._imaging.io.dicom.detection import is_dicom
from voxgrove._imaging.io.readers import list_image_files
from voxgrove._imaging.volume import convert_meta_tensor, is_meta_tensor

_FILE_SUFFIX = re.compile(r"\.[a-z]\w*$", re.I)


def compute_hash(*values: Any) -> str:
    """Hash cases, arrays, tables, estimators and built-in values, identically in every process.

    Functions and classes are identified by name, so the hash does not change with their code.
    """
    hasher = hashlib.sha256()
    for chunk in _iter_hash_bytes(values):
        hasher.update(chunk)
    return hasher.hexdigest()


def _iter_hash_bytes(value: Any) -> Iterator[Any]:
    is_existing_path = isinstance(value, str) and os.path.exists(os.path.expanduser(value))
    if is_existing_path or isinstance(value, os.PathLike):
        yield from _iter_file_hashes(os.fspath(value))
    elif isinstance(value, str | bytes | int | float | None):
        yield f"{value!r},".encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # Hash in memory order, to avoid copying nibabel's Fortran-ordered arrays.
        contiguous = value.T if value.flags.f_contiguous else np.ascontiguousarray(value)
        yield f"{value.dtype.descr}{value.shape}{value.flags.f_contiguous}".encode()
        yield contiguous.reshape(-1).view(np.uint8)
    elif (components := _get_components(value)) is not None:
        yield b"["
        for component in components:
            yield from _iter_hash_bytes(component)
        yield b"]"
    else:
        yield joblib.hash(value).encode()


def _iter_file_hashes(path_string: str) -> Iterator[bytes]:
    """Yield the hash of each file of an image or backbone, and `path_string` if it may be text."""
    path = Path(os.path.expanduser(path_string))
    is_backbone = os.path.isfile(path / "config.json")
    files = sorted(filter(Path.is_file, path.iterdir())) if is_backbone else list_image_files(path)
    for file in files:
        with file.open("rb") as stream:
            yield hashlib.file_digest(stream, "sha256").digest()
    # A string without a suffix, such as kernel="rbf", may equal the name of a file by accident.
    if not files or not (_FILE_SUFFIX.search(path.name) or path.is_dir() or is_dicom(path)):
        yield repr(path_string).encode()


def _get_components(value: Any) -> Iterable[Any] | None:
    """Decompose a container, an image, an estimator or a function; return None for other types."""
    if isinstance(value, Mapping):
        return [(repr(key).encode(), item) for key, item in value.items()]
    if isinstance(value, SegmentSelection):
        return [vars(value)]
    if isinstance(value, np.ndarray):
        return repr(value.dtype).encode(), value.tolist()
    if isinstance(value, list | tuple):
        return [*value, *(name.encode() for name in getattr(value, "channels", ()))]
    if is_meta_tensor(value):
        value = convert_meta_tensor(value)
    if isinstance(value, Volume):
        return value.array, value.affine
    if isinstance(value, SpatialImage):
        header, names = getattr(value.header, "binaryblock", None), value.extra.get("segment_names")
        return np.asarray(value.dataobj), value.affine, header, *([names] if names else [])
    if isinstance(value, pd.DataFrame):
        return [dict(value.items())]
    if isinstance(value, pd.Series):
        return str(value.dtype).encode(), value.index.tolist(), value.tolist()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.isfunction(value) or inspect.isclass(value):  # pickle rejects local definitions
        name = f"{value.__module__}.{value.__qualname__}"
        return name.encode(), getattr(value, "__defaults__", None)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "get_params") and clone(value) is not value:  # not a FrozenEstimator
        return type(value), value.get_params(deep=False)
    return None
