"""Loader for the directory layouts of the Medical Segmentation Decathlon and nnU-Net."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sklearn.utils import Bunch

from voxgrove._imaging.case import format_default_channel_name
from voxgrove._imaging.io.readers import IMAGE_SUFFIX, RASTER_SUFFIX
from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.validation import check_choice
from voxgrove.datasets._discovery import LABELS_KEY, FileIndex, check_directory, find_images

SPLIT_SUFFIXES = {"train": "Tr", "test": "Ts"}
_CHANNEL_STEM = re.compile(r"(.+)_(\d{4})")


def load_decathlon(folder: PathLike, split: str = "train", *, labelled: bool = True) -> Bunch:
    """List the cases of a Decathlon task or a raw nnU-Net dataset, without reading any voxels.

    Parameters
    ----------
    folder : path
        A directory with ``dataset.json``, ``labelsTr/<case>.nii.gz``, and in ``imagesTr`` either
        ``<case>.nii.gz`` with all channels or, for nnU-Net, ``<case>_0000.nii.gz`` and so on.
        If ``dataset.json`` has nnU-Net's key "dataset", it lists the training cases instead.
    split : {"train", "test"}, default="train"
        "test" reads ``imagesTs``, and ``labelsTs`` if it exists.
    labelled : bool, default=True
        If False, label maps are ignored, and cases without one are included.

    Returns
    -------
    Bunch
        See `load_dataset`.
    """
    root = check_directory(folder)
    check_choice(split, "split", SPLIT_SUFFIXES)
    channels, label_metadata, suffix, cases = _read_dataset_json(root / "dataset.json")
    index = FileIndex()
    if split == "train" and isinstance(cases, dict) and cases:
        image_keys = _add_listed_cases(index, root, cases)
        label_keys = {LABELS_KEY: LABELS_KEY} if labelled else {}
    else:
        for stem, path in find_images(root / f"labels{SPLIT_SUFFIXES[split]}", suffix):
            index.add_file(stem, LABELS_KEY, path)
        images = list(find_images(root / f"images{SPLIT_SUFFIXES[split]}", suffix))
        image_keys = add_images(index, images, len(channels))
        label_keys = index.find_label_keys(labelled)
    dataset = index.to_dataset(root, image_keys, channels, label_keys)
    dataset.update(label_metadata)
    return dataset


def _add_listed_cases(index: FileIndex, root: Path, cases: dict[str, Any]) -> list[str]:
    """Add the existing files of the key "dataset", and return the image keys."""
    file_count = 0
    for name, case in cases.items():
        images = case.get("images") if isinstance(case, dict) else None
        if not isinstance(images, list) or not images:
            raise ValueError(
                f'{root / "dataset.json"} has {case!r} for {name!r} in "dataset"; expected '
                '{"images": [path, ...], "label": path}.'
            )
        file_count = max(file_count, len(images))
        files = {format_default_channel_name(i): file for i, file in enumerate(images)}
        paths = {
            key: Path(os.path.abspath(root / os.path.expandvars(str(file))))
            for key, file in (files | {LABELS_KEY: case.get("label")}).items()
            if file
        }
        index[name] = {key: path for key, path in paths.items() if path.exists()}
    return list(map(format_default_channel_name, range(file_count)))


def add_images(index: FileIndex, images: list[tuple[str, Any]], n_channels: int = 0) -> list[str]:
    """Add one file per case, or one per channel as in nnU-Net, and return the image keys."""
    # A case name may also end in four digits, but then the stem of its label map does too.
    case_names = {stem[:-5] for stem, _ in images if stem.endswith("_0000") and stem not in index}
    # Without dataset.json, a lone pair "scan_0000" and "scan_0001" is treated as two cases.
    if not case_names or not (n_channels or len(case_names) > 1):
        for stem, path in images:
            index.add_file(stem, "image", path)
        return ["image"]
    matches = [(match, path) for stem, path in images if (match := _CHANNEL_STEM.fullmatch(stem))]
    n_files = 1 + max((int(match[2]) for match, _ in matches), default=0)
    if n_channels and n_files > n_channels:
        raise ValueError(f"dataset.json lists {n_channels} channels, but the files have {n_files}.")
    for match, path in matches:
        index.add_file(match[1], format_default_channel_name(int(match[2])), path)
    is_raster = RASTER_SUFFIX.search(str(images[0][1]))  # one file may contain three channels
    n_keys = n_files if is_raster else n_channels or n_files
    return list(map(format_default_channel_name, range(n_keys)))


def _read_dataset_json(path: Path) -> tuple[list[str], dict[str, Any], re.Pattern[str], Any]:
    """Return the channel names, the label metadata, the image suffix and the key "dataset"."""
    try:
        metadata = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON in UTF-8: {error}.") from error
    try:
        names_by_index = metadata.get("channel_names") or metadata["modality"]
        names = [str(names_by_index[key]) for key in sorted(names_by_index, key=int)]
        is_raster = RASTER_SUFFIX.search(metadata.get("file_ending") or "")
        suffix = RASTER_SUFFIX if is_raster else IMAGE_SUFFIX
        return (
            _deduplicate_names(names),
            _parse_labels(metadata["labels"]),
            suffix,
            metadata.get("dataset"),
        )
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(
            f'{path} must define "channel_names" or "modality", such as {{"0": "CT"}}, and '
            '"labels", such as {"background": 0, "liver": 1} or {"0": "background", "1": "liver"}.'
        ) from error


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append the index to duplicates. nnU-Net names channels by normalization, as in "zscore"."""
    return [f"{name} {i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _parse_labels(labels: dict[str, Any]) -> dict[str, Any]:
    """Parse the Decathlon's ``{"1": name}`` or nnU-Net's ``{name: 1}``.

    nnU-Net also has regions, ``{name: [1, 2]}``, and the name "ignore" for unlabeled voxels. Each
    label value gets the name of the smallest region that contains it.
    """
    if all(key.strip().isdigit() and isinstance(name, str) for key, name in labels.items()):
        labels = dict(zip(_deduplicate_names(list(labels.values())), labels, strict=True))
    regions = {n: tuple(map(int, v if isinstance(v, list) else [v])) for n, v in labels.items()}
    (ignore_label,) = regions.pop("ignore", [None])
    largest_first = sorted(regions, key=lambda name: -len(regions[name]))
    names = {value: name for name in largest_first for value in regions[name]}
    return {
        "label_names": dict(sorted(names.items())),
        "regions": {name: values for name, values in regions.items() if values != (0,)} or None,
        "ignore_label": ignore_label,
    }
