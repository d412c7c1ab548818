"""Loader for one directory per case."""

import re
from collections.abc import Sequence
from pathlib import Path

from sklearn.utils import Bunch

from voxgrove._utils.atomic_write import PathLike
from voxgrove.datasets._discovery import LABEL_WORD, FileIndex, as_name_list, check_directory
from voxgrove.datasets._layouts.file_keys import select_files
from voxgrove.datasets._layouts.volumes import Spacing, find_volumes


def load_case_folders(
    folder: PathLike,
    channels: Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    *,
    labelled: bool = True,
) -> Bunch:
    """List a dataset with one subdirectory per case.

    The key of a file is its lowercase name without the suffix and the case name: "t1" for both
    ``p7/T1.nii.gz`` and ``p7/p7_t1.nrrd``. A subdirectory of DICOM slices counts as one file.

    Masks are never channels by default. They are ``.seg.nrrd`` and DICOM SEG files, files whose
    voxels form regions (one file per key is read), and files whose key or directory contains "seg",
    "label", "mask", "msk", "truth", "annot", "lesion", "tumour", "gt" or "roi".

    Parameters
    ----------
    folder : path
    channels : sequence of str, optional
        The channel keys, in order. By default, the sorted keys of the intensity images that are
        found in at least half of the cases.
    labels : str or sequence of str, optional
        The label map's key; or one key per structure, or their subdirectory, such as
        "segmentations". By default, the only key of masks, or the only subdirectory of masks.
    labelled : bool, default=True
        If False, label maps are ignored, and cases without one are included.

    Returns
    -------
    Bunch
        See `load_dataset`.
    """
    root = check_directory(folder)
    index = index_case_directories(sorted(root.glob("[!.]*/")))
    return select_files(root, index, as_name_list(channels), as_name_list(labels), labelled)


def index_case_directories(directories: Sequence[Path], spacing: Spacing = None) -> FileIndex:
    """Return the volumes of each of `directories` by key."""
    index = FileIndex()
    for directory in filter(Path.is_dir, directories):
        for stem, path, image in find_volumes(directory, spacing):
            index.add_file(directory.name, get_file_key(directory, stem, path), image)
    return index


def get_file_key(directory: Path, stem: str, path: Path) -> str:
    """Return the key of the volume at `path` within a case's `directory`."""
    name_pattern = rf"(?<![^-_. ]){re.escape(directory.name)}(?![^-_. ])"
    key, parent = (
        re.sub(name_pattern, "", name, flags=re.I).strip("-_. ").lower()
        for name in (stem, path.parent.name if directory in path.parent.parents else "")
    )
    return f"{parent}/{key}".rstrip("/") if LABEL_WORD.search(parent) else key or "image"
