"""The frames of a series or a multi-frame file as a lazily decoded volume."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from voxgrove._imaging.geometry.stored_slices import find_nearest_slices
from voxgrove._imaging.io.dicom.channels import arrange_frames
from voxgrove._imaging.io.dicom.files import iter_stored_frames
from voxgrove._imaging.io.dicom.frames import Frame
from voxgrove._imaging.io.dicom.slice_geometry import fit_grid
from voxgrove._imaging.io.dicom.values import ValueTransform
from voxgrove._imaging.io.source_grid import StackImage
from voxgrove._utils.limits import MAX_CHANNELS


@dataclass(frozen=True, eq=False, repr=False)
class SeriesProxy:
    """A lazily loaded array (columns, rows, slices[, channels]), like nibabel's `ArrayProxy`.

    Attributes
    ----------
    transforms : list of list of ValueTransform
        For each stored slice, one per volume.
    coordinates : ndarray of shape (n_stored_slices,) or None
        The coordinate of each stored slice along the third axis, if they are unequally spaced.
    is_labels : bool
        Whether unequally spaced slices are resampled by nearest neighbor instead of linearly.
    """

    transforms: list[list[ValueTransform]]
    coordinates: NDArray[np.float64] | None
    is_labels: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, with a channel axis only if there are several volumes or colors."""
        first = self.transforms[0][0]
        n_channels = len(self.transforms[0]) * first.n_samples
        depth = len(self.transforms) if self.coordinates is None else int(self.coordinates[-1]) + 1
        shape = *first.frame.shape[::-1], depth
        return shape if n_channels == 1 else (*shape, n_channels)

    @property
    def dtype(self) -> np.dtype:
        """A dtype that represents the values of all frames."""
        dtype = np.result_type(*{t.dtype for volumes in self.transforms for t in volumes})
        is_interpolated = self.coordinates is not None and not self.is_labels
        return np.dtype(np.float32) if is_interpolated or dtype.kind == "f" else dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        slices = self._read_slices()
        if self.coordinates is not None:
            slices = self._resample_slices(slices, self.coordinates)
        voxels = slices.reshape(len(slices), -1, *slices.shape[3:]).transpose(3, 2, 0, 1)
        return np.asarray(voxels if len(self.shape) == 4 else voxels[..., 0], dtype)

    def _read_slices(self) -> NDArray:
        """Return the values (stored slices, volumes, samples, rows, columns)."""
        first = self.transforms[0][0]
        shape = len(self.transforms), len(self.transforms[0]), first.n_samples, *first.frame.shape
        slices = np.empty(shape, self.dtype)
        # For each file, and each index of a frame in it: the transforms and their destinations.
        targets: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        headers = {}
        for volumes, outputs in zip(self.transforms, slices, strict=True):
            for transform, output in zip(volumes, outputs, strict=True):
                header = headers[id(transform.frame.header)] = transform.frame.header
                targets[id(header)][transform.frame.index].append((transform, output))
        for key, header in headers.items():
            for index, stored in enumerate(iter_stored_frames(header)):
                for transform, output in targets[key][index]:
                    values = transform.convert_pixels(stored[transform.frame.tile])
                    output[:] = np.moveaxis(np.atleast_3d(values), 2, 0)
        return slices

    def _resample_slices(self, slices: NDArray, coordinates: NDArray[np.float64]) -> NDArray:
        if self.is_labels:
            return slices[find_nearest_slices(coordinates)]
        resampled = np.empty((self.shape[2], *slices.shape[1:]), slices.dtype)
        indices = np.interp(np.arange(len(resampled)), coordinates, np.arange(len(slices)))
        for index, output in zip(indices.tolist(), resampled, strict=True):
            lower, weight = int(index), index % 1
            output[:] = slices[lower]
            if weight:
                output += weight * (slices[lower + 1] - slices[lower])
        return resampled


def load_series(frames: list[Frame], as_labels: bool) -> SpatialImage:
    """Arrange parallel frames as a volume, with one channel per frame at a position and color."""
    slices = arrange_frames(frames)
    affine, coordinates = fit_grid(slices)
    transforms = [[ValueTransform.from_frame(f, as_labels) for f in volumes] for volumes in slices]
    if len({transform.n_samples for volumes in transforms for transform in volumes}) > 1:
        raise ValueError("the series has both grayscale and color images; expected one kind")
    proxy: Any = SeriesProxy(transforms, coordinates, as_labels)
    if len(slices[0]) * transforms[0][0].n_samples > MAX_CHANNELS:
        raise ValueError(
            f"it has {len(slices[0])} time points or volumes, which exceed the limit of "
            f"{MAX_CHANNELS} channels. Pass the frames to use as arrays or as a voxgrove.Volume"
        )
    image = StackImage(proxy, affine)
    image.header.slice_coordinates = coordinates
    return image
