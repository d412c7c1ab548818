"""File discovery shared by the dataset loaders."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from sklearn.utils import Bunch

from voxgrove._imaging import NamedCase
from voxgrove._imaging.case import split_case
from voxgrove._imaging.image import Image, get_file_path
from voxgrove._imaging.io.dicom.detection import is_dicom
from voxgrove._imaging.io.readers import IMAGE_SUFFIX, RASTER_SUFFIX
from voxgrove._imaging.label_map import resembles_label_map
from voxgrove._imaging.pairing import CasePath
from voxgrove._imaging.segments import get_segment_values
from voxgrove._utils.atomic_write import PathLike
from voxgrove.datasets._bunch import Dataset

LABELS_KEY = "labels"  # the file key of a case's only label map
# A matching key denotes masks whatever their content, which may be empty or a probability map.
LABEL_WORD = re.compile(
    r"seg(?!mented)|label|mask(?!ed)|truth|annot|lesion|tumou?r|(?<![a-z])(gtv?|msk|roi)(?![a-z])",
    re.I,
)
SPACING_HINT = (
    "To load each directory of numbered 2D slices as a volume, pass the distances between columns, "
    "rows and slices in mm, such as spacing=(1, 1, 5) (--spacing 1,1,5)."
)

_MAX_LISTED_ITEMS = 8
# BraTS and BIDS case names that have a visit. The matching group is the patient ID.
_VISIT_NAME = re.compile(
    r"(brats-[a-z]+-\d+)-\d+|(brats_tcia_pat\d+)_\d+|(sub-[^_]+)_[a-z]+-.+", re.I
)
# DICOMDIR; segmentations; presentation states, reports, registrations; radiotherapy objects.
_NON_IMAGE_SOP_CLASS = re.compile(
    rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\."
    rb"((?P<segmentation>66\.[47])|(11|88|66)\.\d+|481\.[3-9]))(?!\d)"
)


class IncompleteCasesWarning(UserWarning):
    """Cases were skipped because of missing files."""


def check_directory(directory: PathLike) -> Path:
    """Return an existing `directory` as an absolute path, valid in any working directory."""
    path = Path(os.path.abspath(os.path.expanduser(directory)))
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a directory.")
    return path


def find_images(root: Path, suffix: re.Pattern[str] = IMAGE_SUFFIX) -> Iterator[tuple[str, Path]]:
    """Yield the stem and path of each image under `root`, recursively. Skip hidden files."""
    for parent, subdirectories, files in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(files):
            if suffix.search(name) and not name.startswith("."):
                yield suffix.sub("", name), Path(parent, name)


def as_name_list(names: str | Iterable[str] | None) -> list[str] | None:
    """Return a parameter that is one name or several names as a list, or None if it has none."""
    return None if names is None else ([names] if isinstance(names, str) else list(names)) or None


def get_patient_id(case_name: str) -> str:
    """Return `case_name` without a known visit suffix, such as "sub-01" for "sub-01_ses-2"."""
    match = _VISIT_NAME.fullmatch(case_name)
    return match[match.lastindex or 0] if match else case_name


def check_spacing_is_used(data: Bunch, spacing: Any) -> None:
    """Raise ValueError if `spacing` is given, but all images are paths, which it cannot affect."""
    images = (image for case in data.images for image in split_case(case))
    if spacing is not None and all(isinstance(image, Path) for image in images):
        raise ValueError(
            f"spacing={spacing!r} applies only to directories of numbered 2D slices, and the "
            "dataset has none. To set a file's spacing, pass voxgrove.Volume(array, spacing=...)."
        )


def format_items(items: Iterable[Any], separator: str = ", ") -> str:
    """Join the first few `items`, and count the others."""
    texts = list(map(str, items))
    omitted_count = len(texts) - _MAX_LISTED_ITEMS
    suffix = [f"and {omitted_count} more"] if omitted_count > 0 else []
    return separator.join(texts[:_MAX_LISTED_ITEMS] + suffix)


def format_table_hint(root: Path) -> str:
    """Return the end of an error message for a directory that fits no layout."""
    files = (path for _, path in find_images(root, re.compile("$")))
    sample = list(islice(files, 1000))
    sample = [path for path in sample if IMAGE_SUFFIX.search(path.name)] or sample
    sample = sample if len(sample) <= 5 else sample[:3] + sample[-2:]
    listing = ", ".join(path.relative_to(root).as_posix() for path in sample)
    found = f"The directory has files such as {listing}." if sample else "The directory is empty."
    if any(RASTER_SUFFIX.search(path.name) for path in sample):
        found += f" {SPACING_HINT}"
    return (
        f"{found} For any "
        "layout, write a CSV table with the header image,mask,patient and one row per case, such "
        "as scans/a.nii.gz,masks/a.nii.gz,p1. Pass it to datasets.load_table, or as DATA."
    )


class FileIndex(dict[str, dict[str, Any]]):
    """The files of a dataset by case name, and then by file key, such as "t1" or `LABELS_KEY`."""

    def add_file(self, name: str, key: str, path: Any) -> None:
        """Register `path` under the case `name` and `key`, which must not have another path."""
        other = self.setdefault(name, {}).setdefault(key, path)
        if other != path:
            other, path = map(get_file_path, (other, path))
            raise ValueError(
                f"Case {name} has two files for {key}: {other}, {path}. Remove one, or list the "
                "files in a table for datasets.load_table."
            )

    def list_common_keys(self) -> list[str]:
        """Return the sorted keys of at least half of the cases."""
        counts = Counter(key for files in self.values() for key in files)
        return sorted(key for key, count in counts.items() if 2 * count >= len(self))

    def contains_masks(self, key: str) -> bool:
        """Return True if `key`, or its first file that is not constant, denotes a label map."""
        if LABEL_WORD.search(key):
            return True
        for path in (files[key] for files in self.values() if key in files):
            if _is_segmentation_file(path):
                return True
            # `audit` and the estimators report unreadable files.
            with suppress(OSError, TypeError, ValueError):
                voxels = Image.open(path, key).read()
                if (is_mask := resembles_label_map(voxels)) or voxels.min() < voxels.max():
                    return is_mask
        return False

    def find_label_keys(self, labelled: bool) -> dict[str, str]:
        """Return the `label_keys` for `to_dataset` of an index that uses `LABELS_KEY`."""
        has_labels = labelled and any(LABELS_KEY in files for files in self.values())
        return {LABELS_KEY: LABELS_KEY} if has_labels else {}

    def to_dataset(
        self,
        source: Path | str,
        image_keys: Sequence[str],
        channels: Sequence[str],
        label_keys: Mapping[str, str],
        *,
        groups: Mapping[str, str] | None = None,
        sort: bool = True,
    ) -> Dataset:
        """Return the cases that have all required files, and warn about the others.

        Parameters
        ----------
        source : Path or str
            The directory or the table, for messages.
        image_keys, channels : sequence of str
            The file keys of a case's images, and the names of its channels.
        label_keys : mapping
            The file key of each structure. The file of a single entry is a complete label map.
            Of several masks, a case needs at least one.
        groups : mapping, optional
            The patient ID by case name. By default, that of `get_patient_id`.
        sort : bool, default=True
            If False, the cases are in insertion order.
        """
        names = sorted(self) if sort else list(self)
        missing = {name: self._list_missing(name, image_keys, label_keys) for name in names}
        incomplete = {name: keys for name, keys in missing.items() if keys}
        names = [name for name in names if name not in incomplete]
        reasons = [f"{name} is missing {format_items(keys)}" for name, keys in incomplete.items()]
        if not names:
            reason = format_items(reasons, "; ") or "no file name matches the expected layout"
            hint = f" {format_table_hint(source)}" if isinstance(source, Path) else ""
            raise FileNotFoundError(f"{source} contains no complete case: {reason}.{hint}")
        if incomplete:
            message = f"Skipping incomplete cases in {source}: {'; '.join(reasons)}."
            warnings.warn(message, IncompleteCasesWarning, stacklevel=3)
        images = [NamedCase(self._get_files(name, image_keys), name, channels) for name in names]
        labels = self._list_labels(names, label_keys) if label_keys else None
        values = _read_segment_values(labels or [])
        return Dataset(
            images=images if len(image_keys) > 1 else [files[0] for files in images],
            labels=labels,
            names=names,
            groups=[groups[name] if groups else get_patient_id(name) for name in names],
            channels=list(channels),
            label_names={0: "background"} | {v: n for n, v in values.items()} if values else {},
            regions={name: (value,) for name, value in values.items()} or None,
            ignore_label=None,
            incomplete=incomplete,
        )

    def _list_missing(
        self, name: str, image_keys: Sequence[str], label_keys: Mapping[str, str]
    ) -> list[str]:
        has_mask = any(key in self[name] for key in label_keys.values())
        required = image_keys if has_mask else [*image_keys, *label_keys.values()]
        return [key for key in required if key not in self[name]]

    def _list_labels(self, names: list[str], label_keys: Mapping[str, str]) -> list[Any]:
        """Return the label map of each case, or a dict with a mask or None for each structure."""
        rows = [self._get_files(name, label_keys.values()) for name in names]
        if len(label_keys) == 1:
            return [row[0] for row in rows]
        masks = [dict(zip(label_keys, row, strict=True)) for row in rows]
        cases = zip(names, masks, strict=True)
        if absent := [f"{s} of {name}" for name, row in cases for s in row if row[s] is None]:
            message = f"Structures without a mask file are read as absent: {format_items(absent)}."
            warnings.warn(message, stacklevel=4)
        return masks

    def _get_files(self, name: str, keys: Iterable[str]) -> list[Any]:
        files = self[name]
        return [_attach_case_name(files[key], name) if key in files else None for key in keys]


def _is_segmentation_file(image: Any) -> bool:
    """Return True for a 3D Slicer or DICOM segmentation, which stores its segments' names."""
    if not isinstance(image, Path) or RASTER_SUFFIX.search(image.name):
        return False
    if IMAGE_SUFFIX.search(image.name):
        return image.name.lower().endswith((".seg.nrrd", ".seg.nhdr"))
    return os.path.isfile(image) and get_dicom_type(image) == "segmentation"


def get_dicom_type(path: Path) -> Literal["image", "segmentation", "other"] | None:
    """Classify a file by the SOP class at its start. Return None if it is not a DICOM file."""
    if not is_dicom(path):
        return None
    with path.open("rb") as file:
        match = _NON_IMAGE_SOP_CLASS.search(file.read(512))
    return "image" if not match else "segmentation" if match["segmentation"] else "other"


def _read_segment_values(labels: list[Any]) -> dict[str, int]:
    """Return the values of named structures. No header is read for formats without names."""
    if any(isinstance(item, dict) or _is_segmentation_file(item) for item in labels):
        with suppress(ImportError, OSError, ValueError):  # `audit` and the estimators report these
            return get_segment_values(labels)
    return {}


def _attach_case_name(image: Any, name: str) -> Any:
    """Mark a path, or the file name of a nibabel image, as belonging to the case `name`."""
    if isinstance(image, Path):
        return CasePath.from_path(image, name)
    image.file_map["image"].filename = os.fspath(CasePath.from_path(image.get_filename(), name))
    return image
