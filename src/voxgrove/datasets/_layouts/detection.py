"""Detection of a dataset's layout."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sklearn.utils import Bunch

from voxgrove._imaging.case_names import resolve_case_names
from voxgrove._imaging.io.readers import IMAGE_SUFFIX
from voxgrove._imaging.pairing import LABEL_SUFFIX
from voxgrove._utils.atomic_write import PathLike
from voxgrove.datasets._discovery import (
    FileIndex,
    as_name_list,
    check_directory,
    check_spacing_is_used,
    format_table_hint,
)
from voxgrove.datasets._layouts.bids import is_bids, load_bids
from voxgrove.datasets._layouts.brats import CHANNELS, find_brats_files, load_brats
from voxgrove.datasets._layouts.case_directories import index_case_directories
from voxgrove.datasets._layouts.decathlon import SPLIT_SUFFIXES, load_decathlon
from voxgrove.datasets._layouts.file_keys import select_files
from voxgrove.datasets._layouts.flat import load_flat_directory, load_paired_directories
from voxgrove.datasets._layouts.volumes import LABEL_DIRECTORY, Spacing, find_volumes
from voxgrove.datasets._tables.loader import load_table
from voxgrove.datasets._tables.spreadsheet import TABLE_SUFFIX

_IMAGE_DIRECTORY = re.compile(r"(image|img|scan|volume)s?(Tr)?", re.I)
# A directory with such a name contains several cases.
_COLLECTION_DIRECTORY = re.compile(
    rf"train(ing)?|val(idation)?|test(ing)?|annotations?|gt|{LABEL_DIRECTORY.pattern}", re.I
)


def load_dataset(
    folder: PathLike,
    channels: Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    *,
    labelled: bool = True,
    spacing: Sequence[float] | None = None,
) -> Bunch:
    """List the cases in a directory of any supported layout.

    Parameters
    ----------
    folder : path
        A BIDS, Decathlon or nnU-Net directory, or the latter's ``imagesTs``; or a directory with
        BraTS files, with the subdirectories ``images`` and ``labels``, with one subdirectory per
        case, or with files such as ``p0_t1`` and ``p0_seg``. A single image is loaded as one case,
        and a table by `load_table`.
    channels : sequence of str, optional
        The channels, in order: file keys as in `load_case_folders`, or for BIDS a suffix with any
        entities, such as "T1w" or "run-1_T1w".
    labels : str or sequence of str, optional
        The label map, or one mask per structure: file keys, or for BIDS a pipeline, a ``label``
        entity, or a key such as "manual/label-lesion_mask".
    labelled : bool, default=True
        If False, label maps are ignored, and cases without one are included.
    spacing : sequence of 3 floats, optional
        The distances between columns, rows and slices in mm. With it, each directory of numbered
        2D files is one volume, and files such as ``x_1_mask.tif`` among them are its label map.

    Returns
    -------
    Bunch
        With the following fields. The per-case lists also take index arrays and boolean masks.

        - ``images``: for each case an image, or a list of them that also stores the channel names.
          An image is a path, or a nibabel image for 2D slices;
        - ``labels``: for each case an image, or a dict of them by structure; or None;
        - ``names``, sorted, and ``channels``: lists of str;
        - ``groups``: the patient ID of each case, which is its name without a known visit suffix;
        - ``label_names``: a dict from label value to name, empty if unknown;
        - ``regions``: a dict from region name to label values, or None;
        - ``ignore_label``: an int or None;
        - ``incomplete``: a dict from the name of each skipped case to its missing files.

    Warns
    -----
    UserWarning
        If cases are skipped because of missing files.
    """
    channels, labels = as_name_list(channels), as_name_list(labels)
    path = Path(folder).expanduser().absolute()
    if TABLE_SUFFIX.search(path.name) and not path.is_dir():
        label_columns = (labels or "auto") if labelled else None
        return load_table(path, channels or "auto", label_columns, spacing=spacing)
    if path.is_file():
        index = FileIndex({resolve_case_names([path])[0]: {"image": path}})
        data = index.to_dataset(path, ["image"], [], {})
    else:
        data = _load_directory(check_directory(folder), channels, labels, labelled, spacing)
    check_spacing_is_used(data, spacing)
    return data


def _load_directory(
    root: Path,
    channels: Sequence[str] | None,
    labels: Sequence[str] | None,
    labelled: bool,
    spacing: Spacing,
) -> Bunch:
    if is_bids(root):
        return load_bids(root, channels, labels, labelled)
    if channels is None and labels is None:
        if (root / "dataset.json").is_file():
            return load_decathlon(root, labelled=labelled)
        for split, split_suffix in SPLIT_SUFFIXES.items():
            if root.name == f"images{split_suffix}" and (root.parent / "dataset.json").is_file():
                return load_decathlon(root.parent, split, labelled=labelled)
        if {key for _, _, key, _ in find_brats_files(root)} >= set(CHANNELS):
            return load_brats(root, labelled=labelled)
    if image_directory := _find_subdirectory(root, _IMAGE_DIRECTORY):
        labels = labels if labelled else None
        directories = _find_label_directories(root, labels) if labelled else []
        return load_paired_directories(
            root, image_directory, directories, channels, labels, spacing
        )
    if files := _list_flat_files(root, spacing):
        return load_flat_directory(root, files, channels, labels, labelled)
    index = index_case_directories(sorted(root.glob("[!.]*/")), spacing)
    if collections := list(filter(_COLLECTION_DIRECTORY.fullmatch, index)):
        raise ValueError(
            f"{root} fits no layout: {collections[0]}/ is not a case. If it is a dataset, pass it "
            f"instead. {format_table_hint(root)}"
        )
    index = index or index_case_directories([root], spacing)  # the slices of a single case
    return select_files(root, index, channels, labels, labelled)


def _list_flat_files(root: Path, spacing: Spacing) -> list[tuple[str, Any]]:
    """List the volumes of all cases if they are directly in `root`, and otherwise nothing."""
    if not any(p.suffix.lower() == ".dcm" or IMAGE_SUFFIX.search(p.name) for p in root.iterdir()):
        return []
    files: list[tuple[str, Any]] = []
    series: list[tuple[str, Any]] = []
    for stem, path, image in find_volumes(root, spacing):
        if path == root or (path.parent != root and not path.is_dir()):
            return []
        (series if path.is_dir() else files).append((stem, image))
    # Directories of slices are the scans only if the files beside them are their masks.
    has_only_masks = files and all(LABEL_SUFFIX.search(stem) for stem, _ in files)
    return files + series if has_only_masks else files


def _find_label_directories(root: Path, labels: Sequence[str] | None) -> list[Path]:
    """Return the subdirectories that `labels` names, or else the one with a default name."""
    if labels and all((root / name).is_dir() for name in labels):
        return [root / name for name in labels]
    return list(filter(None, [_find_subdirectory(root, LABEL_DIRECTORY)]))


def _find_subdirectory(root: Path, pattern: re.Pattern[str]) -> Path | None:
    matches = [path for path in sorted(root.glob("[!.]*/")) if pattern.fullmatch(path.name)]
    if len(matches) > 1:
        names = f"{matches[0].name} and {matches[1].name}"
        raise ValueError(f"{root} has both {names}. {format_table_hint(root)}")
    return matches[0] if matches else None
