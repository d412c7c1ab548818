"""Validation of sequences of cases, and of the images and channel names of one case."""

import filecmp
import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.image import Image, check_size, get_file_path
from voxgrove._imaging.pairing import check_file_names
from voxgrove._imaging.volume import Volume, is_meta_tensor

_SINGLE_FILE_SUFFIXES = ".nii", ".nii.gz", ".nrrd", ".mha", ".png", ".tif"  # header and voxels


class NamedCase(list[Any]):
    """The list of a case's files, with the case name and channel names from a dataset loader.

    `channels` has one name per file, or one per channel if there is a single file.
    """

    def __init__(self, files: Iterable[Any], name: str, channels: Iterable[str]) -> None:
        super().__init__(files)
        self.name, self.channels = name, tuple(channels)


@dataclass(frozen=True, eq=False)
class SegmentSelection:
    """A label map `source`, and the label value of each segment name to read from it.

    `is_inferred` is True unless the user chose the `values`.
    """

    source: Any
    values: dict[str, int]
    allow_overlap: bool = False
    is_inferred: bool = False

    def get_value(self, name: str) -> int:
        """Return the label value of the segment `name`, or 0 if it is not selected."""
        key = normalize_segment_name(name)
        return next((v for n, v in self.values.items() if normalize_segment_name(n) == key), 0)


_SINGLE_CASE_TYPES = str, os.PathLike, SpatialImage, Volume, Mapping, SegmentSelection


def normalize_segment_name(name: str) -> str:
    """Return a key that ignores case, surrounding whitespace and the Unicode normal form."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def format_default_channel_name(index: int) -> str:
    """Return the placeholder name of an unnamed channel."""
    return f"channel {index}"


def has_default_names(channel_names: Sequence[str]) -> bool:
    """Return True if `channel_names` are placeholders, which means the channels are unnamed."""
    return format_default_channel_name(0) in channel_names


def get_channel_names(case: Any) -> tuple[str, ...]:
    """Return the explicit channel names of a dict or a `NamedCase`, otherwise an empty tuple."""
    return tuple(map(str, case)) if isinstance(case, Mapping) else getattr(case, "channels", ())


def resolve_channel_names(cases: Sequence[Any]) -> tuple[str, ...]:
    """Return the first explicit channel names, else the inferred ones if all cases agree."""
    if explicit_names := next(filter(None, map(get_channel_names, cases)), ()):
        return explicit_names
    # Names inferred from a single case could contain a patient identifier.
    inferred = list(map(_infer_channel_names, cases))
    return inferred[0] if len(cases) > 1 and len(set(map(frozenset, inferred))) == 1 else ()


def _infer_channel_names(case: Any) -> tuple[str, ...]:
    """Return the tokens in which the file names differ, such as t1 and t2, or an empty tuple."""
    paths = [get_file_path(item) or "" for item in split_case(case)]
    token_lists = [re.split(r"[-_. ]", os.path.basename(path).lower()) for path in paths]
    common = set(token_lists[0] if paths else ()).intersection(*token_lists)
    names = tuple("_".join(t for t in tokens if t not in common) for tokens in token_lists)
    is_valid = len(set(names)) == len(names) and all(re.search("[a-z]", name) for name in names)
    return names if is_valid else ()


def as_cases(X: Any, name: str = "X") -> list[Any]:
    """Check that `X` is a non-empty sequence of cases, and return them as a list.

    Each row of a DataFrame becomes a case, with the column names as channel names. The file
    names of a case must not show different cases.
    """
    if hasattr(X, "columns"):
        X = X.to_dict("records")
    is_2d_image = isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.ndim < 3
    is_single_case = isinstance(X, _SINGLE_CASE_TYPES)
    if is_2d_image or is_single_case or (is_meta_tensor(X) and not X.is_batch):
        received = f"an array of shape {X.shape}" if is_2d_image else f"a single {type(X).__name__}"
        raise ValueError(
            f"{name} must be a sequence with one entry per case; got {received}. Wrap a single "
            "case in a list, [case], or load a directory with datasets.load_dataset."
        )
    if not isinstance(X, Sequence) and not hasattr(X, "__array__"):
        raise TypeError(f"{name} must be a sequence of cases; got {type(X).__name__}.")
    if len(X) == 0:
        raise ValueError(f"{name} is empty; expected at least one case.")
    cases = list(X)
    # A repeated case may list its files in another order, so only one occurrence is compared.
    rows = {frozenset(paths): paths for paths in map(list_file_paths, cases) if len(paths) > 1}
    for index in range(1, max(map(len, rows.values()), default=0)):
        pairs = [(paths[0], paths[index]) for paths in rows.values() if index < len(paths)]
        check_file_names(pairs, name, "another file of the same case")
    return cases


def to_object_array(items: Collection[Any]) -> NDArray[np.object_]:
    """Return `items` as a 1D object array, regardless of their shapes."""
    return np.fromiter(items, dtype=object, count=len(items))


def format_case_name(case: Any, index: int) -> str:
    """Identify a case in messages, by its name from a loader or by its index and first file."""
    if isinstance(case, NamedCase) and len(case) > 1:
        return f"case {case.name}"
    path = next(filter(None, map(get_file_path, split_case(case))), None)
    return f"case {index} ({path})" if path else f"case {index}"


def split_case(case: Any) -> list[Any]:
    """List the image inputs of a case: one per channel, or a single one with all channels."""
    if isinstance(case, SegmentSelection):
        return split_case(case.source)
    if isinstance(case, Mapping):
        return list(case.values())
    is_array_of_images = isinstance(case, np.ndarray) and case.dtype.kind in "OU" and case.ndim == 1
    return list(case) if is_array_of_images or isinstance(case, list | tuple) else [case]


def list_file_paths(case: Any) -> list[str]:
    """List the paths of those images of a case, or of a (scan, mask) pair, that have one."""
    items = (item for part in split_case(case) for item in split_case(part))
    return [path for path in map(get_file_path, items) if path]


def check_labels_not_in_case(case: Any, label_map: Any, name: str) -> None:
    """Raise ValueError if one of several channels of `case` is its `label_map`, or a copy of it."""
    keys, label_keys = (list(map(_get_identity_key, split_case(c))) for c in (case, label_map))
    for (index, key), label_key in product(enumerate(keys if len(keys) > 1 else ()), label_keys):
        files = [k for k in (key, label_key) if isinstance(k, str) and os.path.isfile(k)]
        is_copy = len(files) == 2 and files[0].endswith(_SINGLE_FILE_SUFFIXES)
        if key == label_key or (is_copy and filecmp.cmp(files[0], files[1], shallow=False)):
            raise ValueError(f"Image {index} of {name} is its label map. Remove it from X.")


def assign_scan_ids(cases: Iterable[Any]) -> list[int]:
    """Return, for each case, the index of the first case with the same files or objects."""
    first_indices: dict[tuple[Any, ...], int] = {}
    keys = (tuple(map(_get_identity_key, split_case(case))) for case in cases)
    return [first_indices.setdefault(key, index) for index, key in enumerate(keys)]


def _get_identity_key(item: Any) -> str | int:
    # In-memory voxels may differ from the file to which the image was last saved.
    path = None if isinstance(getattr(item, "dataobj", None), np.ndarray) else get_file_path(item)
    return os.path.realpath(os.path.expanduser(path)) if path else id(item)


def make_paths_absolute(case: Any) -> Any:
    """Return `case` with absolute paths, for a process with a different working directory."""
    if isinstance(case, SegmentSelection):
        return replace(case, source=make_paths_absolute(case.source))
    items = [
        Path(item).expanduser().absolute() if isinstance(item, str | os.PathLike) else item
        for item in split_case(case)
    ]
    if isinstance(case, NamedCase):
        return NamedCase(items, case.name, case.channels)
    if isinstance(case, Mapping):
        return dict(zip(case, items, strict=True))
    return items if isinstance(case, list | tuple) or len(items) > 1 else items[0]


def open_case(case: Any, name: str, n_dims: int, channel_names: Sequence[str]) -> list[Image]:
    """Open the images of a case, and check that their geometries are compatible.

    The first image defines the grid of the case. Named channels are ordered as `channel_names`.
    """
    if not split_case(case):
        raise ValueError(f"{name} has no images; expected at least one.")
    items = _order_channels(case, name, channel_names)
    short_name = name.partition(" (")[0]  # without the path: Image.open appends that of each item
    images = [
        Image.open(item, name if len(items) == 1 else f"image {index} of {short_name}", n_dims)
        for index, item in enumerate(items)
    ]

    first = images[0]
    check_size(first.shape, sum(image.n_channels for image in images), name)
    for image in images:
        if isinstance(case, Mapping) and image.n_channels > 1:
            raise ValueError(f"{image.name} has {image.n_channels} channels; expected 1 per key.")
        if (image.affine is None) != (first.affine is None):
            raise ValueError(
                f"{name} mixes images with and without an affine. Wrap each array as "
                "voxgrove.Volume(array, affine=...)."
            )
        if image.affine is None and image.shape != first.shape:
            raise ValueError(
                f"{image.name} has spatial shape {image.shape}; expected {first.shape}."
            )
        if not (first.grid.matches(image.grid) or first.grid.overlaps(image.grid)):
            raise ValueError(
                f"{image.name} is offset by {first.grid.compute_offset(image.grid):.1f} mm from "
                f"{first.name} and does not overlap it. Register the channels to each other."
            )
    return images


def get_orientation_warnings(images: Iterable[Image]) -> list[str]:
    """Return the first orientation warning of the images of a case, or an empty list."""
    return [message for image in images if (message := image.orientation_warning)][:1]


def emit_orientation_warnings(images: Iterable[Image]) -> None:
    """Emit the result of `get_orientation_warnings`."""
    for message in get_orientation_warnings(images):
        warnings.warn(message, stacklevel=3)


def _order_channels(case: Any, name: str, expected_names: Sequence[str]) -> list[Any]:
    items, names = split_case(case), get_channel_names(case)
    expected_keys = [channel.casefold() for channel in expected_names]
    if not names:  # a sorted glob is in alphabetical order, which may not be the channel order
        inferred = _infer_channel_names(case)
        without_series_numbers = tuple(re.sub(r"^\d+_", "", name) for name in inferred)
        if sorted(without_series_numbers) == sorted(expected_keys):
            inferred = without_series_numbers
        pairs = zip(inferred, expected_keys, strict=False)
        if any(key != expected and key in expected_keys for key, expected in pairs):
            names = inferred
    # A model with unnamed channels matches a NamedCase by position. A dict is matched by key only.
    if not names or (isinstance(case, NamedCase) and has_default_names(expected_names)):
        return items
    keys = [channel.casefold() for channel in names]
    if keys == expected_keys:
        return items
    if sorted(keys) != sorted(expected_keys) or len(items) != len(names):
        raise ValueError(
            f"{name} has the channels {list(names)}; expected {list(expected_names)}. Use these "
            "names, or pass a plain list in this order."
        )
    return [items[keys.index(key)] for key in expected_keys]
