"""Augmented copies of training cases: rotated, cropped, and with a bias field.

A copy passes through the whole cascade, so later stages also learn to correct the errors that
these changes cause in earlier ones. Perturbing the features of a sample does not achieve that.
"""

from copy import copy
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from voxgrove._imaging import compute_bounding_box
from voxgrove._imaging.geometry.canonical_grid import find_slice_axis
from voxgrove._imaging.preprocessing.normalization import estimate_robust_scaling
from voxgrove.sarf._data.case_loader import LoadedCase

_ROTATION_STD = np.radians(14)  # about each axis
_CROP_PROBABILITY = 0.7  # per face of the image
_MAX_CROP_FRACTION = 2.5  # of the margin around the labels; above 1, the whole margin is removed
_CUT_PROBABILITY, _MAX_CUT_FRACTION = 0.5, 0.3  # per face, and of the image, regardless of labels
_MIN_LESION_LOG_VOLUME_STD = 0.5  # over the cases
_LOG_BIAS_STD = 0.2  # at the faces of the image, per axis
# Bounds on the median before centering, in standard deviations; the input may be centered already.
_MEDIAN_BOUNDS = 3, 10


def has_lesion_volumes(volumes: NDArray[np.integer]) -> bool:
    """Return True if the foreground `volumes` of the cases vary more than those of an organ."""
    return bool(np.log(volumes[volumes > 0]).std() > _MIN_LESION_LOG_VOLUME_STD)


def augment_case(
    case: LoadedCase, background_label: int, seed: int, cut_labels: bool = False
) -> LoadedCase:
    """Return a randomly transformed copy of a labeled case. It is never mirrored.

    With `cut_labels`, the crop may remove a part of the foreground.
    """
    rng, image = np.random.default_rng(seed), case.image
    shape = np.array(image.mask.shape)
    matrix = _draw_rotation(shape, image.spacing, rng)
    offset = (np.eye(3) - matrix) @ (shape - 1) / 2

    def transform_array(array: NDArray, start: NDArray, size: NDArray) -> NDArray:
        """Rotate `array` (x, y, z), and return the box of `size` voxels from the index `start`."""
        order = int(array.dtype.kind == "f")
        return ndimage.affine_transform(
            array, matrix, offset + matrix @ start, tuple(size), order=order, mode="nearest"
        )

    if cut_labels:
        crops = rng.uniform(0, _MAX_CUT_FRACTION, (2, 3)) * shape
        crops *= rng.random((2, 3)) < _CUT_PROBABILITY
    else:
        is_foreground = (case.labels != background_label) & (case.labels != case.ignore_label)
        crops = _draw_margin_crops(transform_array(is_foreground, 0 * shape, shape), rng)
    start, size = crops[0].astype(int), shape - crops.astype(int).sum(axis=0)
    if not (mask := transform_array(image.mask, start, size)).any():
        return case

    def transform_maps(maps: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.stack([transform_array(m, start, size) for m in np.moveaxis(maps, 3, 0)], axis=3)

    intensities = transform_maps(image.intensities)
    indices = np.ix_(*map(np.arange, start, start + size))
    positions = [2 * (index + 0.5) / n - 1 for index, n in zip(indices, shape, strict=True)]
    for index, scaling in enumerate(case.preprocessor.scalings):
        if scaling is None:
            slopes = rng.normal(0, _LOG_BIAS_STD, 3)
            field = np.exp(sum(slope * x for slope, x in zip(slopes, positions, strict=True)))
            center, scale, _ = image.scalings[index]
            channel = (intensities[..., index] + np.clip(center / scale, *_MEDIAN_BOUNDS)) * field
            center, scale, limit = estimate_robust_scaling(channel[mask])
            intensities[..., index] = ((channel - center) / scale).clip(-limit, limit)
    intensities[~mask] = 0

    augmented = copy(case)
    augmented.set_image(replace(image, intensities=intensities, mask=mask))
    augmented.labels = transform_array(case.labels, start, size)
    augmented.priors = None if case.priors is None else transform_maps(case.priors)
    return augmented


def _draw_rotation(
    shape: NDArray[np.int64], spacing: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return a rotation in voxel coordinates (3, 3). 2D images and thick slices rotate in-plane."""
    angles = rng.normal(0, _ROTATION_STD, 3)
    slice_axis = int(shape.argmin()) if shape.min() == 1 else find_slice_axis(spacing)
    if slice_axis is not None:
        angles[np.arange(3) != slice_axis] = 0
    return Rotation.from_rotvec(angles).as_matrix() * spacing / spacing[:, None]


def _draw_margin_crops(is_foreground: NDArray[np.bool_], rng: np.random.Generator) -> NDArray:
    """Return the voxels to crop before and after `is_foreground` on each axis: shape (2, 3)."""
    shape = np.array(is_foreground.shape)
    inner_box = compute_bounding_box(is_foreground) or tuple(slice(0, n) for n in shape)
    starts, stops = np.array([(bounds.start, bounds.stop) for bounds in inner_box]).T
    crops = rng.uniform(0, _MAX_CROP_FRACTION, (2, 3)).clip(max=1) * [starts, shape - stops]
    return crops * (rng.random((2, 3)) < _CROP_PROBABILITY)
