"""Case names for tables and output files, and checks that two lists of files are paired."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxgrove._imaging.case import NamedCase, list_file_paths
from voxgrove._imaging.pairing import LABEL_SUFFIX, check_file_names, get_loader_name, get_stem


def resolve_case_names(cases: Sequence[Any], names: Sequence[Any] | None = None) -> list[str]:
    """Validate `names`, or infer a unique name for each case if `names` is None.

    The first source that gives unique names is used: the dataset loader, the file names, the
    directory names, the case indices.
    """
    if names is None:
        return infer_case_names(cases) or [f"case_{index:03d}" for index in range(len(cases))]
    if isinstance(names, str) or len(names) != len(cases):
        received = repr(names) if isinstance(names, str) else len(names)
        raise ValueError(f"names must be a list of {len(cases)} case names; got {received}.")
    if duplicates := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise ValueError(f"names must be unique; got {duplicates[0]!r} more than once.")
    return list(map(str, names))


def check_case_order(
    cases: Sequence[Any], other_cases: Sequence[Any], parameter: str, other_parameter: str
) -> None:
    """Raise ValueError if the file names of two lists show different cases at the same index."""
    rows = zip(map(list_file_paths, cases), map(list_file_paths, other_cases), strict=False)
    pairs = [(paths[0], other_paths[0]) for paths, other_paths in rows if paths and other_paths]
    check_file_names(pairs, parameter, other_parameter)


def infer_case_names(cases: Sequence[Any]) -> list[str]:
    """Return unique names from the loader or the paths, or an empty list if there are none."""
    for names in zip(*map(_list_candidate_names, cases), strict=True):
        if all(names) and len(set(map(str.casefold, names))) == len(names):
            return list(names)
    return []


def _list_candidate_names(case: Any) -> tuple[str, ...]:
    """Return five candidate names in order of preference, with "" for an unavailable one."""
    files = list_file_paths(case)
    loader_name = (
        case.name if isinstance(case, NamedCase) else "".join(map(get_loader_name, files[:1]))
    )
    paths = [Path(file).absolute() for file in files]
    if not paths:
        return loader_name, "", "", "", ""
    stems = [get_stem(path.name) for path in paths]
    # Keep the common prefix up to the last complete token: "a_7" for "a_7_t1" and "a_7_t2".
    prefix = os.path.commonprefix([f"{stem}_" for stem in stems])  # noqa: RUF071
    stem = LABEL_SUFFIX.sub("", re.sub(r"[-_.]?[^-_.]*$", "", prefix))
    nnunet_name, directory = stem[:-5] if stem.endswith("_0000") else "", paths[0].parent.name
    return loader_name, nnunet_name, stem, directory, f"{directory}_{stems[0]}"
