"""Loaders for directories that contain the files of all cases, named after the cases."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from voxgrove._imaging.io.readers import RASTER_SUFFIX
from voxgrove._imaging.pairing import LABEL_SUFFIX
from voxgrove.datasets._bunch import Dataset
from voxgrove.datasets._discovery import (
    LABELS_KEY,
    SPACING_HINT,
    FileIndex,
    find_images,
    format_table_hint,
)
from voxgrove.datasets._layouts.decathlon import add_images
from voxgrove.datasets._layouts.file_keys import select_files
from voxgrove.datasets._layouts.volumes import Spacing, find_volumes

_Files = list[tuple[str, Any]]  # stems and image inputs

_SEPARATOR = re.compile(r"[-_. ]")
_KEYED_STEM = re.compile(r"(.*[^-_. ])[-_. ]+(\d*[a-z][^-_. ]*)", re.I)
_MODALITY = re.compile(r"t1_?(w|n|c|ce|gd)?|t2[wf]?|flair|pd|dwi|adc|ct|pe?t")


def load_flat_directory(
    root: Path,
    files: _Files,
    channels: Sequence[str] | None,
    labels: Sequence[str] | None,
    labelled: bool,
) -> Dataset:
    """List `files` such as ``p0`` and ``p0_seg``, or ``p0_t1``, ``p0_t2`` and ``p0_seg``."""
    masks = [(LABEL_SUFFIX.sub("", stem), f) for stem, f in files if LABEL_SUFFIX.search(stem)]
    images = [(stem, file) for stem, file in files if not LABEL_SUFFIX.search(stem)]
    if not images:  # a directory of label maps, as for `voxgrove evaluate`
        images, masks = masks, []
    stems = {stem for stem, _ in images}
    are_paired = all(name in stems or f"{name}_0000" in stems for name, _ in masks)
    if any(not name for name, _ in masks):
        raise ValueError(
            f"{root} has a label map without a case name. If it is the directory of one case, "
            f"pass its parent. {format_table_hint(root)}"
        )
    is_default = channels is None and labels is None
    if is_default and are_paired and (masks or not _has_channels(_index_by_key(files))):
        return _pair_by_name(root, images, masks if labelled else [])
    return select_files(root, _index_by_key(files), channels, labels, labelled)


def _index_by_key(files: _Files) -> FileIndex:
    """Split each stem into the case name and its last word, or several as in ``p0_t1_ce``."""
    keys: dict[str, set[str]] = defaultdict(set)
    matches = [_KEYED_STEM.fullmatch(stem) for stem, _ in files]
    for (stem, _), match in zip(files, matches, strict=True):
        keys[match[1] if match else stem].add(match[2].lower() if match else "image")
    index = FileIndex()
    for (stem, file), match in zip(files, matches, strict=True):
        name = match[1] if match else stem
        prefix = next(_find_prefixes(name, keys), None) if match else None
        # If p0 has a t1, then p0_followup_t1 is another case.
        if match and prefix and match[2].lower() not in keys[prefix]:
            name = prefix
        index.add_file(name, stem[len(name) :].lstrip("-_. ").lower() or "image", file)
    return index


def _find_prefixes(stem: str, names: Collection[str]) -> Iterator[str]:
    """Yield the `names` with which `stem` starts before a separator, the longest first."""
    ends = reversed([match.start() for match in _SEPARATOR.finditer(stem)])
    return (stem[:end] for end in ends if stem[:end] in names)


def _has_channels(index: FileIndex) -> bool:
    """Return True if most cases share several keys, all of which are modalities."""
    keys = index.list_common_keys()
    is_any_complete = any(set(keys) <= set(files) for files in index.values())
    return len(keys) > 1 and is_any_complete and all(map(_MODALITY.fullmatch, keys))


def load_paired_directories(
    root: Path,
    image_directory: Path,
    label_directories: Sequence[Path],
    channels: Sequence[str] | None,
    labels: Sequence[str] | None,
    spacing: Spacing,
) -> Dataset:
    """List ``images/<case>`` with ``labels/<case>``, or with one mask per structure."""
    images = [(stem, image) for stem, _, image in find_volumes(image_directory, spacing)]
    volumes = (v for d in label_directories for v in find_volumes(d, spacing, as_labels=True))
    masks = [(stem, mask) for stem, _, mask in volumes]
    if not images:
        images = _find_2d_images(image_directory)
        masks = [file for d in label_directories for file in find_images(d, RASTER_SUFFIX)]
    stems = {stem for stem, _ in images}
    names = [stem if stem in stems else LABEL_SUFFIX.sub("", stem) for stem, _ in masks]
    is_paired = any(name in stems or f"{name}_0000" in stems for name in names)
    is_paired = is_paired and len(set(names)) == len(names)
    if channels is not None or (not is_paired and _has_channels(_index_by_key(images))):
        index = _index_by_key(images)
    elif labels is not None or (masks and not is_paired):
        index = FileIndex()
        for stem, image in images:
            index.add_file(stem, "image", image)
    else:
        return _pair_by_name(root, images, [(n, m) for n, (_, m) in zip(names, masks, strict=True)])
    for stem, mask in masks:
        index.add_file(*_split_mask_path(root, stem, mask, index), mask)
    return select_files(root, index, channels, labels, labelled=bool(masks or labels))


def _find_2d_images(directory: Path) -> _Files:
    images = list(find_images(directory, RASTER_SUFFIX))
    if any(path.parent != directory for _, path in images):
        message = f"Each file in the subdirectories of {directory} is one 2D case"
        if len(dict(images)) < len(images):
            raise ValueError(f"{message}, but their names are not unique. {SPACING_HINT}")
        warnings.warn(f"{message}. {SPACING_HINT}", stacklevel=5)
    return images


def _pair_by_name(root: Path, images: _Files, masks: _Files) -> Dataset:
    """Pair one image per case, or nnU-Net's numbered channels, with `masks` by case name."""
    index = FileIndex()
    for name, mask in masks:
        index.add_file(name, LABELS_KEY, mask)
    keys = add_images(index, images)
    label_keys = index.find_label_keys(labelled=True)
    return index.to_dataset(root, keys, keys if len(keys) > 1 else [], label_keys)


def _split_mask_path(root: Path, stem: str, mask: Any, names: Collection[str]) -> tuple[str, str]:
    """Return the case name and the key for ``p0_liver``, ``p0/liver`` or ``liver/p0``."""
    parent = Path(mask if isinstance(mask, Path) else mask.get_filename()).parent.name
    for name in stem, LABEL_SUFFIX.sub("", stem):
        if name in names:
            return name, f"{LABELS_KEY}/{parent}".lower()
    for name in _find_prefixes(stem, names):
        return name, f"{LABELS_KEY}/{stem[len(name) + 1 :]}".lower()
    if parent in names:
        return parent, f"{LABELS_KEY}/{stem}".lower()
    raise ValueError(f"No image has the name of the mask {stem!r}. {format_table_hint(root)}")
