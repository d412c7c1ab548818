"""Numbered 2D files as the slices of one volume."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging.image import Image
from voxgrove._imaging.io.lazy_array import LazyArray, create_stack_image
from voxgrove._imaging.io.readers import RASTER_SUFFIX

_MASK_WORD = re.compile(r"(?<![a-z])(?:masks?|seg|segmentation|labels?|truth|gt)(?![a-z])", re.I)
_NUMBER = re.compile(r"(\d+)")


def open_slices(
    directory_or_paths: str | os.PathLike | Iterable[str | os.PathLike],
    spacing: ArrayLike,
    as_labels: bool = False,
) -> SpatialImage:
    """Open 2D files as one volume. Only the first file is opened until the voxels are accessed.

    Parameters
    ----------
    directory_or_paths : path, or iterable of paths
        PNG, JPEG, BMP or TIFF files whose names differ only in a slice number, in any order.
        If a directory contains both images and masks, `as_labels` selects among them.
    spacing : array-like of shape (3,)
        The distances between columns, between rows and between slices, in mm.
    as_labels : bool
        Whether the files are masks, of which the stored values are read.

    Returns
    -------
    nibabel image of shape (columns, rows, slices[, channels])
        The axes point left, posterior and superior. Its file name, from which the case name is
        inferred, is the directory; for a list of paths, it is their name without the number.
    """
    sizes = _check_spacing(spacing)
    if isinstance(directory_or_paths, str | os.PathLike):
        name = Path(directory_or_paths).expanduser().absolute()
        images, masks = list_slice_files(name)
        files = (masks or images) if as_labels else images
    else:
        name, files = None, [Path(path).expanduser().absolute() for path in directory_or_paths]
    if len(files) < 2:
        source = name or "directory_or_paths"
        raise ValueError(f"{source} has {len(files)} numbered 2D file(s); expected at least 2.")
    paths = list(index_slices(files).values())

    first = _open_slice(paths[0], as_labels).data
    shape = (first.shape[1], first.shape[0], len(paths), *first.shape[2:])
    voxels = LazyArray(shape, first.dtype, partial(_read_slices, paths, first.shape, as_labels))
    image = create_stack_image(voxels, sizes)
    image.file_map["image"].filename = str(name or paths[0].parent / _get_common_name(paths))
    return image


def list_slice_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """List the 2D images and the 2D masks in `directory` that have a number in their name."""
    files = [
        path
        for path in sorted(directory.iterdir())
        if RASTER_SUFFIX.search(path.name) and _NUMBER.search(path.stem) and path.name[0] != "."
    ]
    counts = [len(_MASK_WORD.findall(path.stem)) for path in files]
    # A word such as "seg" may be a part of the case name, and thus of the images' names too.
    image_count = min(counts) if len(set(counts)) > 1 else 0
    images = [path for path, count in zip(files, counts, strict=True) if count == image_count]
    return images, [path for path, count in zip(files, counts, strict=True) if count > image_count]


def index_slices(paths: Sequence[Path], allow_gaps: bool = False) -> dict[int, Path]:
    """Return `paths` by slice number, in ascending order.

    The slice number is the only part in which the names differ. If none differs, it is the last
    number. A duplicate raises ValueError, and so does a missing number unless `allow_gaps` is set.
    """
    token_lists = [_split_name(path) for path in paths]
    first = token_lists[0]
    index = None
    for path, tokens in zip(paths, token_lists, strict=True):
        has_same_text = len(tokens) > 1 and tokens[::2] == first[::2]
        indices = {i for i, (a, b) in enumerate(zip(first, tokens, strict=False)) if a != b}
        index = index or max(indices, default=None)
        if not has_same_text or indices - {index}:
            raise ValueError(
                f"The names of {paths[0]} and {path.name} must differ only in a slice number. "
                "Put the slices of each volume in a separate directory."
            )
    slices: dict[int, Path] = {}
    for path, tokens in zip(paths, token_lists, strict=True):
        if (number := int(tokens[index or -2])) in slices:
            raise ValueError(f"{slices[number]} and {path.name} are both slice {number}.")
        slices[number] = path
    slices = dict(sorted(slices.items()))
    for number, next_number in pairwise(() if allow_gaps else slices):
        if next_number != number + 1:
            raise ValueError(
                f"Slice {number + 1} is missing between {slices[number]} and "
                f"{slices[next_number].name}; expected consecutive numbers."
            )
    return slices


def _split_name(path: Path) -> list[str]:
    """Split "x_07_mask.tif" into ["x_", "7", "_mask"]. The numbers have odd indices."""
    tokens = _NUMBER.split(path.stem.lower())
    return [str(int(token)) if index % 2 else token for index, token in enumerate(tokens)]


def _get_common_name(paths: Sequence[Path]) -> str:
    """Return "x_mask" for "x_1_mask.tif" to "x_10_mask.tif"."""
    first, last = (re.split(r"([-_. ]?\d+)", path.stem) for path in (paths[0], paths[-1]))
    return "".join(a for a, b in zip(first, last, strict=False) if a == b).strip("-_. ")


def _check_spacing(spacing: ArrayLike) -> list[float]:
    sizes = np.asarray(spacing)
    is_valid = sizes.shape == (3,) and sizes.dtype.kind in "iuf"
    if not is_valid or not np.all(np.isfinite(sizes) & (sizes > 0)):
        raise ValueError(
            "spacing must be the 3 positive distances between columns, rows and slices in mm, "
            f"such as (1, 1, 5); got {spacing!r}."
        )
    return sizes.astype(float).tolist()


def _open_slice(path: Path, as_labels: bool) -> Image:
    image = Image.open(path, "the slice", as_labels=as_labels)
    if image.n_dims != 2:
        raise ValueError(f"{path} is a stack of shape {image.shape}; expected a 2D slice.")
    return image


def _read_slices(paths: list[Path], shape: tuple[int, ...], as_labels: bool) -> NDArray:
    """Stack files of `shape` (rows, columns[, channels]) as (columns, rows, slices[, channels])."""
    arrays: list[NDArray] = []
    bilevel_mask = None
    for path in paths:
        image = _open_slice(path, as_labels).match_channel_count(prod(shape[2:]))
        if image.data.shape != shape:
            raise ValueError(
                f"{path} has shape {image.data.shape}, but {paths[0].name} has {shape}."
            )
        arrays.append(image.read().reshape(shape))
        # The intensities of an 8-bit and a 16-bit file have different scales, unlike labels.
        if not as_labels and arrays[-1].dtype != arrays[0].dtype:
            raise ValueError(
                f"{path} has dtype {arrays[-1].dtype}, but {paths[0].name} has {arrays[0].dtype}."
            )
        if image.data.dtype == bool and arrays[-1].any():
            bilevel_mask = path
    voxels = np.stack(arrays).swapaxes(0, 2)
    if as_labels and bilevel_mask and voxels.max() > 1:
        raise ValueError(
            f"{bilevel_mask} is a 1-bit mask, but other slices have the label {voxels.max()}. "
            "Save all slices with the same bit depth."
        )
    return voxels
