"""The volumes in a directory: image files, DICOM series and segmentations, and 2D slices."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voxgrove._imaging.io.readers import IMAGE_SUFFIX
from voxgrove._imaging.io.slices import list_slice_files, open_slices
from voxgrove.datasets._discovery import get_dicom_type
from voxgrove.datasets._slices import find_slice_case

Spacing = Sequence[float] | None
LABEL_DIRECTORY = re.compile(r"([a-z]+[-_])?(label|mask|seg|segmentation)s?(Tr)?", re.I)


def find_volumes(
    directory: Path, spacing: Spacing = None, as_labels: bool = False
) -> Iterator[tuple[str, Path, Any]]:
    """Yield the stem, the path and the image input of each volume under `directory`, recursively.

    A directory of slices is one volume, whose stem is the directory's name. The masks among 2D
    slices have the stem ``<name>_mask``. 2D slices are ignored if `spacing` is None. With
    `as_labels`, and in a subdirectory such as ``masks``, all 2D slices are read as masks.
    """
    entries = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    subdirectories = dict.fromkeys(filter(Path.is_dir, entries))
    has_dicom_slices = False
    for path in (path for path in entries if path not in subdirectories):
        if IMAGE_SUFFIX.search(path.name):
            yield IMAGE_SUFFIX.sub("", path.name), path, path
        elif (dicom_type := path.is_file() and get_dicom_type(path)) == "segmentation":
            yield path.stem if path.suffix.lower() == ".dcm" else path.name, path, path
        elif dicom_type == "image":
            has_dicom_slices = True
    if has_dicom_slices:
        yield directory.name, directory, directory
    elif spacing is not None and as_labels and any(list_slice_files(directory)):
        yield directory.name, directory, open_slices(directory, spacing, as_labels=True)
    elif spacing is not None and (slice_case := find_slice_case(directory, spacing)):
        yield directory.name, directory, slice_case[0]
        if slice_case[1] is not None:
            yield f"{directory.name}_mask", directory, slice_case[1]
    for subdirectory in subdirectories:
        has_masks = as_labels or bool(LABEL_DIRECTORY.fullmatch(subdirectory.name))
        yield from find_volumes(subdirectory, spacing, has_masks)
