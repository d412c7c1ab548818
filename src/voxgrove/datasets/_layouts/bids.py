"""Loader for the Brain Imaging Data Structure (BIDS).

An image is ``sub-<label>/[ses-<label>/]<datatype>/<entities>_<suffix>.nii.gz``, where each entity
is ``<key>-<value>``. ``derivatives/<pipeline>/`` repeats this structure.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from voxgrove._imaging.image import Image
from voxgrove._imaging.pairing import get_stem
from voxgrove.datasets._bunch import Dataset
from voxgrove.datasets._discovery import (
    LABELS_KEY,
    FileIndex,
    find_images,
    format_items,
    format_table_hint,
)

_STEM = re.compile(r"(?P<subject>sub-[^_]+)(?P<session>_ses-[^_]+)?_(?P<key>.+)")
_DATATYPES = {"anat", "ct", "dwi", "fmap", "func", "perf", "pet"}
_TIME_SERIES_AND_FIELD_MAPS = {"dwi", "fmap", "func", "perf"}
# These entities select a contrast. Others, such as run and acq, select one of its repetitions.
_CONTRAST_ENTITY = re.compile(r"(ce|echo|flip|inv|mt|part|trc)-.+")
_UNUSED_SUFFIXES = {"defacemask", "probseg", "sbref"}
# A derivative has these entities of its source image.
_SOURCE_ENTITIES = {"acq", "ce", "chunk", "echo", "rec", "run", "task", "trc"}
_NATIVE_SPACES = {"", "individual", "native", "orig", "scanner"}


@dataclass(frozen=True)
class _File:
    """A file's `path`, the `parts` of its name after the session, and its `pipeline` or ""."""

    path: Path
    parts: tuple[str, ...]
    pipeline: str

    @property
    def entities(self) -> dict[str, str]:
        return {part.partition("-")[0]: part.partition("-")[2] for part in self.parts[:-1]}

    @property
    def key(self) -> str:
        return f"{self.pipeline}/{'_'.join(self.parts)}".lstrip("/")

    @property
    def contrast(self) -> str:
        return _get_contrast(self.parts)

    @property
    def mask_key(self) -> str:
        """`key` without the run, which may differ between cases."""
        return _remove_run(self.key)


_CaseFiles = dict[str, list[_File]]  # by case name


def is_bids(root: Path) -> bool:
    """Return True if `root` has a subject's image, and datatypes, sessions or derivatives."""
    subjects = _get_raw_directory(root).glob("sub-*/")
    files = (file for subject in subjects for file in find_images(subject))
    parents = (path.parent.name for stem, path in files if _STEM.fullmatch(stem))
    has_derivatives = (root / "derivatives").is_dir()
    return any(has_derivatives or name in _DATATYPES or name.startswith("ses-") for name in parents)


def load_bids(
    root: Path, channels: Sequence[str] | None, labels: Sequence[str] | None, labelled: bool
) -> Dataset:
    """List one case per session, grouped by subject. See `load_dataset`."""
    images, masks = _list_images_and_masks(root, channels or ())
    selectors = _list_default_channels(images) if channels is None else list(channels)
    if not selectors:
        found = sorted({file.key for files in images.values() for file in files})
        raise ValueError(
            f"{root} has no 3D contrast that most sessions share. Set channels (--channels) to "
            f"some of {found}. {format_table_hint(root)}"
        )
    keys = list(map(_remove_run, selectors))
    keys = keys if len(set(keys)) == len(keys) else selectors
    index = FileIndex({name: {} for name in images})
    usable_masks = {}
    for name, files in images.items():
        sources = []
        for key, selector in zip(keys, selectors, strict=True):
            if source := _select_image(name, files, selector, is_explicit=channels is not None):
                index.add_file(name, key, source.path)
                sources.append(source)
        usable_masks[name] = _filter_masks(masks.get(name, []), sources)
    label_keys = _add_masks(index, root, usable_masks, labels) if labelled else {}
    if labelled and masks and not label_keys:
        example = next(iter(masks.values()))[0].path
        warnings.warn(
            f"Ignoring masks such as {example}: no image of the channels {keys} has their session, "
            "space and entities. To pair them, list them in a table for datasets.load_table.",
            stacklevel=4,
        )
    if channels is None and label_keys:
        keys = _move_mask_grid_first(index, keys, next(iter(label_keys.values())))
    data = index.to_dataset(root, keys, keys, label_keys)
    if len(label_keys) == 1 and (label_names := _read_label_names(data.labels[0], root)):
        data.label_names = {0: "background"} | label_names
        data.regions = {name: (value,) for value, name in label_names.items() if value} or None
    return data


def _get_raw_directory(root: Path) -> Path:
    return root / "rawdata" if (root / "rawdata").is_dir() else root


def _find_files(root: Path) -> Iterator[tuple[str, _File]]:
    """Yield the case name and the description of each raw or derived image."""
    raw = _get_raw_directory(root)
    derivatives = [raw / "derivatives"]
    if raw.name == "rawdata":
        derivatives.append(raw.parent / "derivatives")
    for directory in *sorted(raw.glob("sub-*/")), *derivatives:
        for stem, path in find_images(directory):
            match = _STEM.fullmatch(stem)
            if not match or (parts := tuple(match["key"].split("_")))[-1] in _UNUSED_SUFFIXES:
                continue
            pipeline = ""
            if directory in derivatives:
                parent = path.parent.relative_to(directory).as_posix()
                pipeline = re.sub(r"(^|/)sub-.*", "", parent).strip(".") or "derivatives"
            yield match["subject"] + (match["session"] or ""), _File(path, parts, pipeline)


def _list_images_and_masks(root: Path, channels: Sequence[str]) -> tuple[_CaseFiles, _CaseFiles]:
    """Return the raw images and all masks. The suffixes of `channels` are images in any case."""
    files = list(_find_files(root))
    raw_files = FileIndex()
    for name, file in files:
        if not file.pipeline and file.path.parent.name not in _TIME_SERIES_AND_FIELD_MAPS:
            raw_files.setdefault(name, {})[file.parts[-1]] = file.path
    channel_suffixes = {channel.rpartition("_")[2].casefold() for channel in channels}
    suffixes = {file.parts[-1] for _, file in files}
    suffixes = {suffix for suffix in suffixes if suffix.casefold() not in channel_suffixes}
    mask_suffixes = set(filter(raw_files.contains_masks, suffixes))
    images, masks = defaultdict(list), defaultdict(list)
    for name, file in files:
        if file.parts[-1] in mask_suffixes:
            masks[name].append(file)
        elif not file.pipeline:
            images[name].append(file)
    return images, masks


def _get_contrast(parts: Sequence[str]) -> str:
    return "_".join([*filter(_CONTRAST_ENTITY.fullmatch, parts[:-1]), parts[-1]])


def _remove_run(key: str) -> str:
    return re.sub(r"(?<![^_/])run-\d+_", "", key)


def _normalize_parts(parts: Sequence[str]) -> set[str]:
    """Return `parts` in lowercase, and without the zero padding of indices such as run-01."""
    return {re.sub(r"^(run|echo)-0+(?=\d)", r"\1-", part.casefold()) for part in parts}


def _list_default_channels(images: _CaseFiles) -> list[str]:
    """List the contrasts of at least half of the sessions, except time series and field maps."""
    counts = Counter(key for files in images.values() for key in {f.contrast for f in files})
    examples = {file.contrast: file.path for files in images.values() for file in files}
    common = (key for key, count in counts.items() if 2 * count >= len(images))
    return sorted((key for key in common if _is_structural(examples[key])), key=str.casefold)


def _is_structural(path: Path) -> bool:
    if path.parent.name in ("dwi", "perf", "pet"):
        with suppress(OSError, ValueError):
            return Image.open(path, "the image").n_channels == 1
    return path.parent.name not in _TIME_SERIES_AND_FIELD_MAPS


def _select_image(name: str, files: list[_File], selector: str, is_explicit: bool) -> _File | None:
    """Return the only file of a case that has the suffix and the entities of `selector`."""
    parts = selector.casefold().split("_")
    expected = _normalize_parts(parts)
    candidates = [file for file in files if file.contrast.casefold() == _get_contrast(parts)]
    matches = [file for file in candidates if expected <= _normalize_parts(file.parts)]
    if not matches:  # the run entity is optional for a single run
        expected = _normalize_parts(_remove_run(selector).split("_"))
        single_runs = (file for file in candidates if "run" not in file.entities)
        matches = [file for file in single_runs if expected <= _normalize_parts(file.parts)]
    exact_matches = [file for file in matches if expected == _normalize_parts(file.parts)]
    matches = exact_matches if is_explicit and exact_matches else matches
    if len(matches) > 1:
        keys = [file.key for file in matches]
        raise ValueError(
            f"{name} has several {selector} images: {format_items(keys)}. Select one with "
            f"channels=[{keys[0]!r}] (--channels {keys[0]}), or list the files in a table for "
            "datasets.load_table."
        )
    return matches[0] if matches else None


def _filter_masks(masks: list[_File], sources: list[_File]) -> list[_File]:
    """Return the masks that may derive from one of `sources`, by their entities and space."""

    def has_source(mask: _File, source: _File) -> bool:
        shared = _SOURCE_ENTITIES & mask.entities.keys() & source.entities.keys()
        space, source_space = (file.entities.get("space", "") for file in (mask, source))
        spaces = {source_space} if source_space else {*_NATIVE_SPACES, source.parts[-1]}
        return space in spaces and all(mask.entities[k] == source.entities[k] for k in shared)

    return [mask for mask in masks if any(has_source(mask, source) for source in sources)]


def _add_masks(
    index: FileIndex, root: Path, masks: _CaseFiles, labels: Sequence[str] | None
) -> dict[str, str]:
    """Add the masks that `labels` selects to `index`, and return their file keys by structure."""
    examples = {file.mask_key: file for files in masks.values() for file in files}
    if labels is None and not examples:
        return {}
    label_keys: dict[str, str] = {}
    for selector in [""] if labels is None else labels:
        keys = [selector] if selector in examples else _match_masks(examples, selector)
        selected = {name: [f for f in masks[name] if f.mask_key in keys] for name in masks}
        # The masks of different cases may differ in the acquisition of their images.
        kinds = {re.sub(r"(?<![^_/])(acq|rec)-[^_]+_", "", key) for key in keys}
        if len(kinds) != 1 or (len(keys) > 1 and max(map(len, selected.values())) > 1):
            raise ValueError(
                f"Cannot identify the label map in {root} with labels={selector or None!r}. Set "
                f"labels (--labels) to one of {sorted(keys or examples)} or a unique part of it, "
                "such as the pipeline; or to several, to combine one mask per structure. Only "
                "masks in the space of the images are considered."
            )
        structure = examples[keys[0]].entities.get("label", selector)
        structure = selector if structure in label_keys else structure
        label_keys[structure] = keys[0] if labels and len(labels) > 1 else LABELS_KEY
        for name, files in selected.items():
            for file in files:
                index.add_file(name, label_keys[structure], file.path)
    return label_keys


def _match_masks(examples: dict[str, _File], selector: str) -> list[str]:
    """List the keys that have each part of `selector` as pipeline, entity, value or suffix."""

    def split_key(key: str) -> set[str]:
        return set(re.split("[/_]", key.casefold())) - {""}

    def list_terms(file: _File) -> set[str]:
        return split_key(file.key) | set(map(str.casefold, file.entities.values()))

    in_pipeline = [key for key, file in examples.items() if selector and file.pipeline == selector]
    return in_pipeline or [k for k, f in examples.items() if split_key(selector) <= list_terms(f)]


def _move_mask_grid_first(index: FileIndex, keys: list[str], mask_key: str) -> list[str]:
    """Order `keys` so that the first channel, which defines a case's grid, is on the mask's."""
    files = next((files for files in index.values() if {*keys, mask_key} <= set(files)), None)
    if files and len(keys) > 1:
        with suppress(OSError, TypeError, ValueError):  # `audit` and the estimators report these
            grids = {key: Image.open(files[key], key).grid for key in (*keys, mask_key)}
            first = max(keys, key=lambda key: grids[key].matches(grids[mask_key]))
            return [first, *(key for key in keys if key != first)]
    return keys


def _read_label_names(mask: Path, root: Path) -> dict[int, str]:
    """Read the lookup table of a ``dseg`` file. By BIDS's inheritance, the nearest one applies."""
    parts = set(get_stem(str(mask)).split("_"))
    top = _get_raw_directory(root).parent if "rawdata" in (root.name, *mask.parts) else root
    for directory in (parent for parent in mask.parents if parent.is_relative_to(top)):
        for path in sorted(directory.glob("*dseg.tsv")):
            if set(path.stem.split("_")) <= parts:
                try:
                    table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
                    return dict(zip(map(int, table["index"]), table["name"], strict=True))
                except (KeyError, ValueError) as error:
                    message = f"{path} must have the columns index, of integers, and name: {error}."
                    raise ValueError(message) from error
    return {}
