"""Validation of the grid of a label map against its scan, or against other label maps."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from numpy.typing import NDArray

from voxgrove._imaging.geometry.bounding_box import compute_bounding_box
from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.geometry.placement import Placement
from voxgrove._imaging.geometry.shear import Shear
from voxgrove._imaging.geometry.slice_placement import place_slices
from voxgrove._imaging.image import Image, InputType, check_size
from voxgrove._imaging.io.lazy_array import LazyArray
from voxgrove._imaging.io.readers import IMAGE_SUFFIX
from voxgrove._imaging.io.source_grid import get_frame_coordinates, get_slice_coordinates

_MAX_DEFAULT_ORIGIN_MM = 1.001  # files without a position have the origin 0, or 1 as from MATLAB


def locate_in_scan(labels: Image, scan: Image) -> Placement:
    """Call `check_same_grid` with the attributes of an opened `scan`."""
    return check_same_grid(labels, scan.name, scan.grid, scan.input_type, get_header(scan))


def check_same_grid(
    labels: Image, name: str, grid: CanonicalGrid, input_type: InputType, header: Any = None
) -> Placement:
    """Check that `labels` is on the lattice of the image `name`, and return its placement.

    `grid`, `input_type` and the nibabel `header` are those of the image. If either input has no
    affine, voxels are paired in storage order.
    """
    placement = _locate_labels(labels, name, grid, input_type, header)
    if np.any(placement.stop <= 0) or np.any(placement.start >= grid.shape):
        raise ValueError(_describe_mismatch(labels, name, grid, "They do not overlap."))
    return replace(
        placement,
        outside_message=f"{labels.name} has labels outside {name}, whose shape is "
        f"{grid.stored_shape[: labels.n_dims]}. Check that both are of the same case.",
        may_have_background=not _is_croppable(labels),
    )


def compute_union_grid(images: Sequence[Image]) -> tuple[Image, list[Placement]]:
    """Place label maps of one lattice in their bounding box.

    Returns
    -------
    reference : Image
        The one of `images` whose canonical orientation the box has.
    placements : list of Placement
    """
    reference = min(images, key=_rank_as_reference)
    target = reference.name, reference.grid, reference.input_type, get_header(reference)
    is_croppable = _is_croppable(reference)
    placements = [
        Placement.from_grid(image.grid)
        if image is reference
        else _locate_labels(image, *target, is_croppable)
        for image in images
    ]
    start = np.min([placement.start for placement in placements], axis=0)
    shape = tuple((np.max([placement.stop for placement in placements], axis=0) - start).tolist())
    check_size(shape, 1, f"The bounding box of {images[0].name} and {images[-1].name}")
    return reference, [replace(p, start=p.start - start, shape=shape) for p in placements]


def check_same_scan(images: Sequence[Image], placements: Sequence[Placement]) -> None:
    """Raise ValueError if the maps, placed by `compute_union_grid`, seem to be of two scans.

    One of them must span their bounding box, unless all are evidently crops.
    """
    if any(placement.source_grid.shape == placement.shape for placement in placements):
        return
    if not all(_is_croppable(image) or _is_cropped_to_foreground(image) for image in images):
        first, last = images[0], images[-1]
        raise ValueError(
            _describe_mismatch(last, first.name, first.grid, "Neither contains the other.")
        )


def find_reference_placement(labels: Image) -> Placement:
    """Place a Slicer file in the scan that its header describes, if it is a part of that scan."""
    own = Placement.from_grid(labels.grid)
    if not (geometry := get_extra(labels, "reference_geometry")):
        return own
    shape, affine = geometry
    scan = Placement.from_affine(shape, affine, labels.grid)
    if scan is None or np.any(scan.start > 0) or np.any(scan.stop < own.stop):
        return own
    check_size(shape, 1, f"The reference image of {labels.name}")
    return replace(own, start=-scan.start, shape=scan.source_grid.shape)


def create_lazy_labels(labels: Image, placement: Placement, read: Callable[[], NDArray]) -> Image:
    """Return a copy of `labels` on the target grid of its `placement`, in its own storage order.

    `read` returns the voxels (x, y, z) in canonical orientation.
    """
    shift = from_matvec(np.eye(3), -placement.start)
    grid = replace(labels.grid, shape=placement.shape, affine=labels.grid.affine @ shift)
    shape = grid.stored_shape[: labels.n_dims]

    def read_stored() -> NDArray:
        flips = tuple(slice(None, None, sign) for sign in grid.axis_signs)
        return read()[flips].transpose(np.argsort(grid.axes)).reshape(shape)

    affine = labels.affine
    if affine is not None and not placement.is_same_grid:
        affine = from_matvec(affine[:3, :3], grid.stored_affine[:3, 3])
    return replace(labels, data=LazyArray(shape, np.dtype(np.uint32), read_stored), affine=affine)


def get_header(image: Image) -> Any:
    """Return the nibabel header of `image`, or None."""
    return getattr(image.source, "header", None)


def get_extra(image: Image, key: str) -> Any:
    """Return a value that the reader of `image` stored in nibabel's `extra`, or None."""
    return getattr(image.source, "extra", {}).get(key)


def is_empty_placeholder(labels: Image) -> bool:
    """Return True for the single zero that Slicer writes if all segments are empty."""
    return prod(labels.shape) == 1 and not labels.read().any()


def _rank_as_reference(labels: Image) -> tuple[bool, ...]:
    """Return a key that is lowest for the label map that best describes the grid of the scan."""
    header = get_header(labels)
    frames = get_frame_coordinates(header)
    return (
        is_empty_placeholder(labels),
        get_slice_coordinates(header) is None,
        frames is not None,
        # The SEG of a radiograph may have neither a position nor a pixel spacing.
        frames is not None and not len(frames) and np.allclose(labels.grid.spacing[:2], 1),
        Shear.from_affine(labels.grid.shape, labels.grid.affine).is_negligible,
        # A prediction has both transforms of its scan, so it can locate a mask that has either.
        _get_itk_transform(header) is None,
    )


def _locate_labels(
    labels: Image,
    name: str,
    grid: CanonicalGrid,
    input_type: InputType,
    header: Any,
    is_croppable: bool = False,
) -> Placement:
    """See `check_same_grid`. `is_croppable` is `_is_croppable` of the image `name`."""
    if is_empty_placeholder(labels):
        return replace(Placement.from_grid(labels.grid), shape=grid.shape)
    frames, slices = get_frame_coordinates(get_header(labels)), get_slice_coordinates(header)
    has_affine = input_type not in ("array", "raster")
    if has_affine and (by_slice := place_slices(labels.shape, labels.affine, frames, grid, slices)):
        return by_slice
    if labels.affine is None or not has_affine:
        return _pair_in_storage_order(labels, name, grid, input_type)
    placement = _select_placement(labels, labels.affine, name, grid, header)
    if placement is None:
        raise ValueError(_describe_mismatch(labels, name, grid, "Their voxel centers differ."))
    if placement.is_same_grid:
        return placement
    # Only a file format that is cropped by design is evidence against the next two defects.
    is_croppable = is_croppable or _is_croppable(labels)
    if placement.source_grid.shape == grid.shape and not (
        is_croppable or _is_cropped_to_foreground(labels)
    ):
        raise ValueError(_describe_mismatch(labels, name, grid, "It is shifted, not cropped."))
    origin = labels.affine[:3, 3]
    is_located = is_croppable and not get_extra(labels, "reference_geometry")
    if not is_located and np.allclose(origin, grid.stored_affine[:3, 3], atol=1e-3):
        shape = placement.source_grid.shape
        if shape != grid.shape and sorted(shape) == sorted(grid.shape):
            cause = "It has the same origin, and seems to be transposed. Check the axis order."
            raise ValueError(_describe_mismatch(labels, name, grid, cause))
        differences = np.subtract(shape, grid.shape)
        is_corner_crop = _stores_origin(labels) and differences.min() * differences.max() >= 0
        if abs(origin).max() <= _MAX_DEFAULT_ORIGIN_MM and not is_corner_crop:
            cause = "Both have a default origin, which does not locate a cropped mask."
            raise ValueError(_describe_mismatch(labels, name, grid, cause))
        warnings.warn(
            f"{labels.name} has the origin of {name}, but another shape. Its position is wrong if "
            "its array was cropped without an update of its affine.",
            stacklevel=2,
        )
    return placement


def _is_croppable(labels: Image) -> bool:
    """Return True for a Slicer or DICOM segmentation, whose writers omit empty margins."""
    is_nifti = isinstance(get_header(labels), nib.Nifti1Header)
    return bool(get_extra(labels, "segment_names")) and not is_nifti


def _stores_origin(labels: Image) -> bool:
    """Return True for a NIfTI or ITK mask. A `Volume` or a stack may have only a spacing."""
    if get_extra(labels, "reference_geometry"):  # it already has the extent of its scan
        return False
    is_nifti = isinstance(get_header(labels), nib.Nifti1Header)
    return is_nifti or bool(IMAGE_SUFFIX.search(labels.path or ""))


def _is_cropped_to_foreground(labels: Image) -> bool:
    """Return True for a mask that is cropped to the bounding box of its nonzero voxels."""
    voxels = labels.read()[..., 0]
    is_full = compute_bounding_box(voxels != 0) == tuple(slice(0, n) for n in voxels.shape)
    return is_full and voxels.min() in (0, voxels.max())  # otherwise the background is not 0


def _select_placement(
    labels: Image, affine: NDArray[np.float64], name: str, grid: CanonicalGrid, header: Any
) -> Placement | None:
    """Locate `labels` by the affine of the image, or by the one that ITK reads from `header`."""
    placement = Placement.from_affine(labels.shape, affine, grid)
    transform, own_header = _get_itk_transform(header), get_header(labels)
    # ITK writes no sform_code other than 0 and 1.
    if transform is None or (
        isinstance(own_header, nib.Nifti1Header) and own_header["sform_code"] > 1
    ):
        return placement
    mm_per_unit = voxel_sizes(grid.stored_affine)[0] / voxel_sizes(header.get_best_affine())[0]
    transform[:3, 3] *= mm_per_unit
    itk_placement = Placement.from_affine(labels.shape, transform @ affine, grid)
    if placement is None or itk_placement is None:
        return placement or itk_placement

    def rank_placement(candidate: Placement) -> tuple[bool, bool]:
        source = candidate.source_grid
        has_same_axes = (source.axes, source.axis_signs) == (grid.axes, grid.axis_signs)
        return candidate.is_same_grid, has_same_axes

    is_tie = rank_placement(placement) == rank_placement(itk_placement)
    if is_tie and not np.array_equal(placement.start, itk_placement.start):
        raise ValueError(
            f"The qform and sform of {name} differ, and {labels.name} is cropped from either "
            "lattice. Set both to the correct affine, or save the mask without cropping."
        )
    return max(placement, itk_placement, key=rank_placement)


def _get_itk_transform(header: Any) -> NDArray[np.float64] | None:
    """Map the world coordinates that ITK reads from `header` to nibabel's; None if they are equal.

    nibabel uses any sform. ITK 5 prefers the qform, unless the sform has the code "scanner" and no
    shear, and it takes the voxel sizes from pixdim. Without either, it assumes LPS and origin 0.
    """
    if not isinstance(header, nib.Nifti1Header):
        return None
    if header["qform_code"] and not header["sform_code"]:
        return None
    sform = header.get_best_affine()
    directions = sform[:3, :3] / voxel_sizes(sform)
    is_sheared = not np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
    if not header["sform_code"]:
        affine = np.diag([-1, -1, 1, 1] * np.r_[voxel_sizes(sform), 1])
    elif header["qform_code"] and (header["sform_code"] != 1 or is_sheared):
        affine = header.get_qform()
    else:
        affine = from_matvec(directions * header["pixdim"][1:4], sform[:3, 3])
    if np.allclose(affine, sform, rtol=0, atol=1e-5) or not np.linalg.det(affine):
        return None
    return sform @ np.linalg.inv(affine)


def _pair_in_storage_order(
    labels: Image, name: str, grid: CanonicalGrid, input_type: InputType
) -> Placement:
    axes = grid.axes
    if {input_type, labels.input_type} == {"raster", "nibabel"}:
        nibabel_grid = grid if input_type == "nibabel" else labels.grid
        if (nibabel_grid.axes, nibabel_grid.axis_signs[:2]) != ((0, 1, 2), (-1, -1)):
            raise ValueError(
                f"One of {labels.name} and {name} is a raster image, and the other does not have "
                "ITK's orientation for raster images (LPS), so its first axis may be the rows or "
                "the columns. Pass both as arrays, or save both in the same format."
            )
        axes = 1, 0, 2  # ITK's first axis is the columns
    shape = tuple((*labels.shape, 1)[axis] for axis in axes)
    if shape != grid.shape:
        cause = (
            "Axes must be in the order (x, y, z, channels). To locate a crop, both need an affine: "
            "wrap an array as voxgrove.Volume(array, affine=...)."
        )
        raise ValueError(_describe_mismatch(labels, name, grid, cause, has_affines=False))
    return Placement.from_grid(CanonicalGrid(shape, grid.affine, axes, grid.axis_signs))


def _describe_mismatch(
    labels: Image, name: str, grid: CanonicalGrid, cause: str, has_affines: bool = True
) -> str:
    label_grid = replace(labels, reference_axes=grid.reference_axes).grid
    if has_affines and label_grid.shape == grid.shape:
        difference = f"is offset by up to {grid.compute_offset(label_grid):.4g} mm from {name}"
    else:
        shape = grid.stored_shape[: labels.n_dims]
        difference = f"has shape {labels.shape}, but {name} has shape {shape}"
    return (
        f"{labels.name} {difference}; expected the same grid, or a crop of it. {cause} Check that "
        "both are of the same case, then resample the labels or correct their affine. "
        f"{labels.orientation_warning or ''}"
    ).strip()
