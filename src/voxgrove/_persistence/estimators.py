"""`save` and `load`, and the conversion of estimators and pipelines to and from plain data."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from voxgrove._persistence.archive import read_archive, write_archive
from voxgrove._utils.atomic_write import PathLike, remove_temporary_files, write_atomically
from voxgrove._utils.executors import resolve_n_jobs
from voxgrove._utils.records import ModelFileError, check_condition
from voxgrove._utils.validation import check_choice

# The only classes that `load` instantiates. Their packages and each package's `_serialization`
# module are imported lazily, so that loading a segmenter does not import torch.
_PACKAGES = {
    "SARFSegmenter": "voxgrove.sarf",
    "DeepForestSegmenter": "voxgrove.deepforest._segmentation",
    "DeepRandomForestClassifier": "voxgrove.deepforest",
    "DeepRandomForestRegressor": "voxgrove.deepforest",
    "DeepRandomSurvivalForest": "voxgrove.deepforest",
    "LesionCropper": "voxgrove.lesions",
    "LesionFeatures": "voxgrove.lesions",
}


def save(model: Any, path: PathLike) -> None:
    """Write a fitted model to one file, which is safe to share and to open.

    The file contains no code, training images, paths or per-case results, so `memory` and the
    out-of-bag predictions are omitted. An atlas or a backbone is embedded. An existing file at
    `path` is replaced atomically.

    Parameters
    ----------
    model : estimator
        A forest or a lesion transformer of voxgrove, or a Pipeline of them.
    path : path
        By convention it ends in ``.voxgrove``.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path; got {type(path).__name__}. Use save(model, path).")
    data = _encode_model(model, "model")
    try:
        with write_atomically(path) as file:
            write_archive(file, data)
    except ModelFileError as error:
        raise ValueError(f"Cannot save {path}: {error}.") from error
    remove_temporary_files([Path(path).expanduser()])


def load(path: PathLike, *, network: Callable[..., Any] | None = None) -> Any:
    """Read a model that `save` wrote. On the same CPU, its predictions are unchanged.

    No code from the file is executed, and every array is validated.

    Parameters
    ----------
    path : path
    network : callable, optional
        For a deep forest with a custom network: the factory that was used for fitting.

    Returns
    -------
    estimator

    Raises
    ------
    ValueError
        If the file is corrupt, or was written by a newer release.
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            return _decode_model(read_archive(file), network)
        except ImportError:
            raise
        except ModelFileError as error:
            raise ValueError(f"Cannot load {path}: {error}.") from error
        except Exception as error:  # corrupt data can raise any type, in zipfile, json or a check
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"Cannot load {path}: the file is corrupt ({cause}).") from error


def _encode_model(model: Any, description: str) -> Any:
    if type(model) is Pipeline:
        steps = [
            [key, None if step in (None, "passthrough") else _encode_model(step, f"step {key!r}")]
            for key, step in model.steps
        ]
        return {"class": "Pipeline", "steps": steps}
    name = type(model).__name__
    if name not in _PACKAGES or type(model) is not getattr(import_module(_PACKAGES[name]), name):
        hint = " Save its best_estimator_." if hasattr(model, "best_estimator_") else ""
        raise TypeError(
            f"{description} is a {name}; expected one of voxgrove's {', '.join(_PACKAGES)}, or a "
            f"Pipeline of them.{hint}"
        )
    check_is_fitted(model)
    parameters, state = _import_serializer(name).serialize_estimator(model)
    parameters = {key: _encode_parameter(value) for key, value in parameters.items()}
    data = {"class": name, "parameters": parameters, "state": state}
    # scikit-learn has no public getter for the value of `set_output`.
    if output := getattr(model, "_sklearn_output_config", {}).get("transform"):
        data["output"] = output
    return data


def _decode_model(data: Any, network: Any) -> Any:
    name = data["class"]
    if name == "Pipeline":
        check_condition(len(stored := data["steps"]), "the pipeline", "has no steps")
        steps = [(str(k), _decode_model(v, network) if v else "passthrough") for k, v in stored]
        return Pipeline(steps)
    check_condition(name in _PACKAGES, "class", f"is {name!r}; expected one of {list(_PACKAGES)}")
    parameters = {key: _decode_parameter(value) for key, value in data["parameters"].items()}
    # Prediction uses `memory` and `n_jobs`. A file must not control where images are cached.
    check_condition(parameters.get("memory") is None, "memory", "is set; expected None")
    resolve_n_jobs(parameters.get("n_jobs"))
    estimator = getattr(import_module(_PACKAGES[name]), name)(**parameters)
    _import_serializer(name).deserialize_estimator(estimator, data["state"], network)
    if "output" in data:
        check_choice(data["output"], "output", ("default", "pandas", "polars"))
        estimator.set_output(transform=data["output"])
    return estimator


def _import_serializer(class_name: str) -> Any:
    return import_module(f"{_PACKAGES[class_name]}._serialization")


def _encode_parameter(value: Any) -> Any:
    """Encode a parameter so that tuples, and dicts with non-string keys, round-trip in JSON."""
    if isinstance(value, np.ndarray | np.generic):
        return _encode_parameter(value.tolist())
    if isinstance(value, dict):
        return {"dict": [list(map(_encode_parameter, item)) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = list(map(_encode_parameter, value))
        return items if isinstance(value, list) else {"tuple": items}
    return None if isinstance(value, np.random.RandomState) else value


def _decode_parameter(value: Any) -> Any:
    if isinstance(value, dict):
        ((type_name, items),) = value.items()
        return {"dict": dict, "tuple": tuple}[type_name](map(_decode_parameter, items))
    return list(map(_decode_parameter, value)) if isinstance(value, list) else value
