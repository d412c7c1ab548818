"""Loader for the directory layouts of the Brain Tumor Segmentation (BraTS) challenges."""

import re
from collections.abc import Iterator
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from sklearn.utils import Bunch, check_scalar

from voxgrove._imaging.label_map import count_values, open_labels, read_values
from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.brats_labels import EDITIONS
from voxgrove.datasets._discovery import LABELS_KEY, FileIndex, check_directory, find_images

CHANNELS = ("t1", "t1ce", "t2", "flair")

_MAX_SAMPLED_LABEL_MAPS = 16
_KEY_BY_TAG = (
    {channel: channel for channel in CHANNELS}
    | dict(zip(("t1n", "t1c", "t2w", "t2f"), CHANNELS, strict=True))
    | dict.fromkeys(("seg", "truth", "ot"), LABELS_KEY)
)
# File stem patterns, by the year in which they were introduced.
_STEM_PATTERNS = {
    2012: re.compile(r"(?P<name>(sim)?brats_[hl]g\d+)_(?P<tag>t1c?|t2|flair|truth)", re.I),
    2013: re.compile(r"vsd\.brain\w*\.\w+\.\w+\.(mr_)?(?P<tag>t1c?|t2|flair|ot)(\.\d+)?", re.I),
    2017: re.compile(r"(?P<name>.+)(_(?P<tag>t1|t1ce|t2|flair|seg))", re.I),
    2023: re.compile(r"(?P<name>.+)(-(?P<tag>t1n|t1c|t2w|t2f|seg))", re.I),
}


def load_brats(folder: PathLike, *, year: int | None = None, labelled: bool = True) -> Bunch:
    """List the cases of a BraTS dataset of any year.

    Parameters
    ----------
    folder : path
        A directory that is searched recursively for files with BraTS names.
    year : int, optional
        Selects the label encoding. By default, it is inferred from the file names and the values of
        a few label maps. If those match no edition, as with binary masks, `regions` is None.
    labelled : bool, default=True
        If False, label maps are ignored, and cases without one are included.

    Returns
    -------
    Bunch
        See `load_dataset`. The channels are "t1", "t1ce", "t2" and "flair".
    """
    root = check_directory(folder)
    index, years = FileIndex(), set()
    for first_year, name, key, path in find_brats_files(root):
        index.add_file(name, key, path)
        years.add(first_year)
    if len(years) > 1:
        raise ValueError(
            f"{root} mixes cases with the naming conventions of {sorted(years)}, whose label "
            "encodings differ. Load each edition from a separate directory."
        )
    _add_misnamed_labels(index)
    data = index.to_dataset(root, CHANNELS, CHANNELS, index.find_label_keys(labelled))
    if data.labels is not None:
        is_pediatric = any("-PED-" in name.upper() for name in data.names)
        if year is None:
            year = _infer_year(root, data.names, years.pop(), is_pediatric)
            data.update(_match_label_metadata(data.labels, get_label_metadata(year, is_pediatric)))
        else:
            check_scalar(year, "year", Integral, min_val=2012)
            data.update(get_label_metadata(year, is_pediatric))
    return data


def find_brats_files(root: Path) -> Iterator[tuple[int, str, str, Path]]:
    """Yield the year of the naming convention, case name, file key and path of each BraTS file."""
    for stem, path in find_images(root):
        for year, pattern in _STEM_PATTERNS.items():
            if match := pattern.fullmatch(stem):
                name = match.groupdict().get("name") or _infer_case_name(path)
                yield year, name, _KEY_BY_TAG[match["tag"].lower()], path
                break


def _add_misnamed_labels(index: FileIndex) -> None:
    """Add a label map such as ``BraTS20_Training_355/W39_1998.09.19_Segm.nii`` to its case."""
    for name, files in index.items():
        directory = next(iter(files.values())).parent
        if LABELS_KEY not in files and directory.name == name:
            for stem, path in find_images(directory):
                if stem.lower().endswith("_segm"):
                    index.add_file(name, LABELS_KEY, path)


def _infer_case_name(path: Path) -> str:
    case = next(parent for parent in path.parents if not parent.name.upper().startswith("VSD."))
    return f"{case.parent.name}_{case.name}" if case.name.isdigit() else case.name  # as in HG/0001


def _infer_year(root: Path, names: list[str], first_year: int, is_pediatric: bool) -> int:
    if is_pediatric:
        if len(years := set(re.findall(r"brats\D{0,6}(202\d)", str(root), re.I))) == 1:
            return int(years.pop())
        raise ValueError(
            f"year is None, but {root} contains pediatric cases, whose label encoding changed in "
            "2024. Pass year=, or include the year in the directory name, as in BraTS2024."
        )
    # Post-treatment scans were added in 2024, with visit numbers starting at 100.
    return 2024 if any(re.search(r"-GLI-\d+-1\d\d$", name, re.I) for name in names) else first_year


def _match_label_metadata(paths: list[Path], expected: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata that the label values match: `expected`, that of 2017, or none."""
    values: set[int] = set()
    for path in paths[:: -(-len(paths) // _MAX_SAMPLED_LABEL_MAPS)]:
        with suppress(OSError, TypeError, ValueError):  # `audit` and the estimators report these
            values.update(count_values(read_values(open_labels(path, "the label map"))))
        if values == set(expected["label_names"]):
            break
    values.discard(0)
    if len(values) != 1 and values <= set(expected["label_names"]):
        return expected
    return get_label_metadata(2017) if values == set(EDITIONS["brats"].labels) else {}


def get_label_metadata(year: int, is_pediatric: bool = False) -> dict[str, Any]:
    """Return the `label_names` and the `regions` of the BraTS edition in effect in `year`."""
    edition = max(first for first in (2012, 2013, 2017, 2023, 2024) if first <= year)
    suffix = "-paediatric" if is_pediatric and edition == 2024 else ""
    labels, regions = EDITIONS["brats" if edition == 2017 else f"brats{edition}{suffix}"]
    return {"label_names": {0: "background", **labels}, "regions": dict(regions)}
