"""A preprocessed case, and the transforms between its working grid and its original grid."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import Nifti1Image
from nibabel.spatialimages import SpatialHeader
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging.geometry.canonical_grid import LPS_TO_RAS
from voxgrove._imaging.geometry.resampling import WorkingGrid
from voxgrove._imaging.geometry.stored_slices import find_nearest_planes, find_nearest_slices
from voxgrove._imaging.image import InputType
from voxgrove._imaging.io.nifti_writer import create_nifti_like
from voxgrove._imaging.io.source_grid import get_slice_coordinates
from voxgrove._imaging.label_grid import check_same_grid
from voxgrove._imaging.label_map import count_values, open_labels, read_values
from voxgrove._imaging.preprocessing.normalization import Scaling


@dataclass(frozen=True, eq=False, repr=False)
class PreprocessedImage:
    """A case on its working grid: 3D, in canonical orientation, and cropped to the foreground.

    Attributes
    ----------
    intensities : float32 ndarray of shape (x, y, z, n_channels)
        Normalized, finite, C-contiguous, and 0 outside `mask`.
    mask : bool ndarray of shape (x, y, z)
        The foreground mask; C-contiguous.
    box_mask : bool ndarray
        The foreground mask after cropping and before resampling.
    scalings : tuple of Scaling
        The normalization that was applied to each channel.
    name, n_dims, input_type, stored_affine, header
        Copied from the input. The affine of its first image is in the units of the header.
    warning_messages : tuple of str
        Emitted whenever the case is used, also if it is loaded from a cache.
    """

    name: str
    intensities: NDArray[np.float32]
    mask: NDArray[np.bool_]
    grid: WorkingGrid
    box_mask: NDArray[np.bool_]
    scalings: tuple[Scaling, ...]
    n_dims: int
    input_type: InputType
    stored_affine: NDArray[np.float64] | None
    header: SpatialHeader | None
    warning_messages: tuple[str, ...]

    def warn(self) -> None:
        """Emit `warning_messages`."""
        for message in self.warning_messages:
            warnings.warn(message, stacklevel=3)

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The working voxel size along each axis, in mm."""
        return self.grid.source_grid.spacing * self.grid.zoom_factors

    @property
    def affine(self) -> NDArray[np.float64]:
        """The transform (4, 4) from working voxel indices to world coordinates in mm."""
        return self.grid.affine

    @property
    def is_resampled(self) -> bool:
        """Whether the working spacing differs from the original spacing."""
        return self.grid.is_resampled

    def read_labels(
        self, label_map: Any, ignore_label: int | None = None
    ) -> tuple[NDArray[np.integer], dict[int, int]]:
        """Read the label map of the case, and resample it to the working grid.

        Returns
        -------
        labels : integer ndarray of shape (x, y, z)
            The original label values, in a new C-contiguous array.
        outside_mask_counts : dict
            The number of original voxels outside the mask for each value found there, including 0.
        """
        image = open_labels(label_map, f"the label map of {self.name}", self.n_dims)
        target = "its image", self.grid.source_grid, self.input_type, self.header
        values = check_same_grid(image, *target).orient(read_values(image))
        cropped = np.array(values[self.grid.box], order="C")
        inside_counts = count_values(cropped[self.box_mask])
        outside_counts = {v: n - inside_counts.get(v, 0) for v, n in count_values(values).items()}
        labels = self.grid.resample_from_box(cropped)
        if ignore_label is not None and self.grid.zoom_factors.max() > 1:
            # Nearest-neighbor downsampling can skip a thin scribble.
            sources = np.nonzero(cropped != ignore_label)
            targets = self.grid.find_nearest_voxels(sources)
            is_unlabeled = labels[targets] == ignore_label
            labels[targets] = np.where(is_unlabeled, cropped[sources], labels[targets])
        return labels, {value: count for value, count in outside_counts.items() if count}

    def resample_to_original(self, array: NDArray, fill: ArrayLike) -> Nifti1Image | NDArray:
        """Resample `array` to the original grid and orientation of the case.

        Parameters
        ----------
        array : ndarray of shape (x, y, z) or (x, y, z, k)
            On the working grid. Interpolation is linear for floats, otherwise nearest-neighbor.
        fill : scalar or array-like of shape (k,)
            The value outside the working grid.

        Returns
        -------
        nibabel image or ndarray
            An image if the input has a header. The result for a 2D case has no z axis.
        """
        return self._to_output_type(self.grid.resample_to_box(array), fill)

    def resample_argmax_to_original(
        self, scores: Iterable[NDArray[np.float32]], values: NDArray, fill: ArrayLike
    ) -> Nifti1Image | NDArray:
        """Return the label map ``values[argmax(scores)]`` on the original grid.

        `scores` has one map per value. Each is interpolated before the argmax, which gives
        smoother boundaries than resampling the labels. The first class wins a tie.
        """
        labels = np.full(self.grid.box_shape, values[0], dtype=values.dtype)
        max_score = np.full(labels.shape, -np.inf, dtype=np.float32)
        for value, score in zip(values, map(self.grid.resample_to_box, scores), strict=True):
            labels[score > max_score] = value
            np.maximum(max_score, score, out=max_score)
        return self._to_output_type(labels, fill)

    def to_nifti(self, result: Nifti1Image | NDArray, fill: ArrayLike = 0) -> Nifti1Image:
        """Convert a result on the original grid, with `fill` outside it, to a NIfTI image."""
        if isinstance(result, Nifti1Image):
            return result
        if self.input_type == "raster":  # use the geometry that ITK assigns to raster images
            return create_nifti_like(
                result.swapaxes(0, 1), SpatialHeader(), LPS_TO_RAS, self.n_dims
            )
        return create_nifti_like(result, SpatialHeader(), self.stored_affine, self.n_dims, fill)

    def _to_output_type(self, cropped: NDArray, fill: ArrayLike) -> Nifti1Image | NDArray:
        stored = self.grid.pad_to_original(cropped, fill)
        if self.n_dims == 2:
            stored = stored[:, :, 0]
        elif (coordinates := get_slice_coordinates(self.header)) is not None:
            # A result has one value per acquired voxel, like a mask or a DICOM SEG of the series.
            stored = stored[
                :, :, find_nearest_planes(coordinates)[find_nearest_slices(coordinates)]
            ]
        if self.header is None:
            return stored
        return create_nifti_like(stored, self.header, self.stored_affine, self.n_dims, fill)
