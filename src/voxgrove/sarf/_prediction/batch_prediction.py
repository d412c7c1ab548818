"""Resumable prediction into an output directory.

The header of each output file holds a fingerprint of the model and the input. A later run uses it
to recognize its completed outputs, without an index file that could become stale.
"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from voxgrove._cache.disk_cache import Cache
from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import format_case_name, resolve_case_names
from voxgrove._imaging.case import make_paths_absolute, split_case
from voxgrove._imaging.image import get_file_path
from voxgrove._utils.atomic_write import (
    PathLike,
    hold_lock,
    remove_temporary_files,
    write_atomically,
)
from voxgrove._utils.executors import ThreadExecutor
from voxgrove._utils.validation import OnShift
from voxgrove.sarf._prediction.output_formats import (
    OPTIONAL_OUTPUTS,
    FileFormat,
    check_dicom_sources,
    encode_output,
    get_suffix,
    is_complete,
    read_fingerprint,
)
from voxgrove.sarf._prediction.prediction import SegmentationModel
from voxgrove.sarf._schema import serialize_for_fingerprint

_MAX_REPORTED_ERRORS = 5
_FINGERPRINT_PREFIX = b"voxgrove "
_LOCK_NAME = ".voxgrove.lock"


@dataclass(frozen=True)
class PredictionJob:
    """One `case`, its `name` in messages, and its output `paths` by subdirectory."""

    case: Any
    name: str
    paths: dict[str, Path]
    model_hash: str
    on_shift: OnShift

    def compute_fingerprint(self) -> bytes:
        """Return the value for the headers of the outputs. This reads the input files."""
        return _FINGERPRINT_PREFIX + compute_hash(self.model_hash, self.case).encode()

    def find_missing_outputs(self) -> list[str]:
        """List absent and corrupt outputs. Raise FileExistsError for another fingerprint."""
        existing = list(filter(os.path.lexists, self.paths.values()))
        fingerprint = self.compute_fingerprint() if existing else None
        for path in existing:
            is_empty = path.is_file() and not path.stat().st_size  # an interrupted copy
            if not is_empty and read_fingerprint(path) != fingerprint:
                raise FileExistsError(
                    f"{path} exists, and is not this model's output for this case. Use another "
                    "output directory, or pass overwrite=True (--overwrite)."
                )
        return [key for key, path in self.paths.items() if not is_complete(path)]

    def run_job(
        self,
        outputs: list[str],
        model: SegmentationModel,
        semaphore: AbstractContextManager[Any],
        n_threads: int,
    ) -> Exception | None:
        """Write `outputs`. An input error is returned, not raised, so that other jobs continue.

        `semaphore` is held only during prediction. Hashing the input files and writing the outputs
        run outside it, so disk and network I/O overlap with computation.
        """
        if not outputs:
            return None
        try:
            fingerprint = self.compute_fingerprint()
            with semaphore:
                prediction = model.predict(self.case, self.name, Cache(), n_threads, self.on_shift)
                contents = [
                    encode_output(prediction, self.case, output, self.paths[output], fingerprint)
                    for output in outputs
                ]
                del prediction
        except (OSError, TypeError, ValueError) as error:
            return error
        for output, content in zip(outputs, contents, strict=True):
            self.paths[output].parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.paths[output]) as file:
                file.write(content)
        return None


def write_predictions(
    model: SegmentationModel,
    cases: list[Any],
    names: Sequence[str] | None,
    output_directory: PathLike,
    optional_outputs: list[str],
    file_format: FileFormat,
    overwrite: bool,
    on_shift: OnShift,
    executor: ThreadExecutor,
    on_progress: Callable[[], object],
) -> list[Path]:
    """See `BaseSegmenter.predict_to_folder`."""
    if file_format == "dicom-seg":
        check_dicom_sources(model, cases, output_directory)
    cases = cases if executor.is_local else list(map(make_paths_absolute, cases))
    directory, outputs = Path(output_directory).expanduser().absolute(), ["", *optional_outputs]
    model_hash = compute_hash(serialize_for_fingerprint(model), *model.serialize_extension())
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"The output path {directory} is not a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    message = f"Waiting for another call that writes to {directory}."
    with hold_lock(directory / _LOCK_NAME, partial(warnings.warn, message)):
        jobs = _create_jobs(
            cases, names, directory, outputs, file_format, model_hash, overwrite, on_shift
        )
        results = _run_jobs(jobs, model, overwrite, executor, on_progress)
    if errors := list(filter(None, results)):
        sentences = [f"{len(errors)} of {len(jobs)} cases failed."]
        if len(errors) < len(jobs):
            sentences.append(f"The other outputs are in {output_directory}.")
        sentences += map(str, errors[:_MAX_REPORTED_ERRORS])
        if len(errors) > _MAX_REPORTED_ERRORS:
            sentences.append(f"Run audit to list the other {len(errors) - _MAX_REPORTED_ERRORS}.")
        raise ValueError(" ".join(sentences)) from errors[0]
    return [job.paths[""] for job in jobs]


def _run_jobs(
    jobs: list[PredictionJob],
    model: SegmentationModel,
    overwrite: bool,
    executor: ThreadExecutor,
    on_progress: Callable[[], object],
) -> list[Exception | None]:
    """Check the existing outputs of all jobs, and then write the missing ones."""
    handles = list(map(executor.broadcast_value, jobs))
    missing_outputs = [list(job.paths) for job in jobs]
    if not overwrite:
        missing_outputs = executor.map(PredictionJob.find_missing_outputs, handles)
    remove_temporary_files(path for job in jobs for path in job.paths.values())
    max_concurrency, n_threads = executor.allocate_threads(len(jobs))
    semaphore = executor.create_semaphore(max_concurrency)
    task = partial(PredictionJob.run_job, model=model, semaphore=semaphore, n_threads=n_threads)
    return executor.map(
        task, handles, missing_outputs, max_concurrency=max_concurrency + 2, on_progress=on_progress
    )


def _create_jobs(
    cases: list[Any],
    names: Sequence[str] | None,
    directory: Path,
    outputs: list[str],
    file_format: FileFormat,
    model_hash: str,
    overwrite: bool,
    on_shift: OnShift,
) -> list[PredictionJob]:
    """Assign the output paths of each case, and check that none of them is an input file.

    With `overwrite`, they include the optional outputs of earlier runs, which would become stale.
    """
    names = resolve_case_names(cases, names)
    if duplicates := [name for name, n in Counter(map(str.casefold, names)).items() if n > 1]:
        raise ValueError(f"names must be unique when case is ignored; got duplicates {duplicates}.")
    input_files = [file for case in cases for file in map(get_file_path, split_case(case)) if file]
    input_ids = {_get_file_id(Path(file).expanduser()) for file in input_files} - {None}
    jobs = []
    for index, (case, name) in enumerate(zip(cases, names, strict=True)):
        if not name or set(name) & set("/\\\0") or name.startswith("."):
            raise ValueError(f"names must be valid, non-hidden file names; got {name!r}.")
        paths = {}
        for output in "", *OPTIONAL_OUTPUTS:
            path = directory / output / f"{name}{get_suffix(output, file_format)}"
            if output in outputs or (
                overwrite and read_fingerprint(path).startswith(_FINGERPRINT_PREFIX)
            ):
                paths[output] = path
        for path in paths.values():
            if _get_file_id(path) in input_ids:
                raise FileExistsError(f"{path} is an input file. Use another output directory.")
        jobs.append(PredictionJob(case, format_case_name(case, index), paths, model_hash, on_shift))
    return jobs


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and the inode, which are equal for all links and paths to a file."""
    return (status.st_dev, status.st_ino) if path.exists() and (status := path.stat()) else None
