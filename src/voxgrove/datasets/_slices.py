"""A directory of numbered 2D slices and their masks as one case."""

import os
from pathlib import Path

from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from voxgrove._imaging.io.slices import index_slices, list_slice_files, open_slices


def find_slice_case(
    directory: str | os.PathLike, spacing: ArrayLike
) -> tuple[SpatialImage, SpatialImage | None] | None:
    """Open the slices ``x_1.tif``, ``x_2.tif``, ... and their masks, such as ``x_1_mask.tif``.

    Parameters
    ----------
    directory : path
        Subdirectories, hidden files and files without a number in their name are ignored.
    spacing : array-like of shape (3,)
        The distances between columns, between rows and between slices, in mm.

    Returns
    -------
    (image, labels) or None
        Lazily read nibabel images of shape (columns, rows, slices[, channels]). `labels` is None
        if there are no masks. The result is None if there are fewer than 2 numbered images.

    Raises
    ------
    ValueError
        If a slice number is missing or repeated, or if a slice lacks its mask or its image.
    """
    image_files, mask_files = list_slice_files(Path(directory).expanduser())
    if len(image_files) < 2:
        return None
    if not mask_files:
        return open_slices(directory, spacing), None
    images, masks = (index_slices(files, allow_gaps=True) for files in (image_files, mask_files))
    for number in sorted(images.keys() ^ masks.keys()):
        path, missing = (images[number], "mask") if number in images else (masks[number], "image")
        raise ValueError(f"Slice {number} has no {missing}; only {path} exists.")
    return open_slices(directory, spacing), open_slices(directory, spacing, as_labels=True)
