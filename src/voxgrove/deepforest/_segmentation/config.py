"""The resolution, dimensionality and size of the networks, as chosen from the training cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging import Preprocessor, compute_bounding_box
from voxgrove.deepforest._segmentation.unet import UNet
from voxgrove.sarf._data.augmentation import has_lesion_volumes

# By the number of dimensions of the network.
WIDTHS = {2: (24, 32, 48, 64), 3: (16, 32, 48)}
PATCH_SIZES = {2: 64, 3: 32}
BATCH_SIZES = {2: 6, 3: 2}

_MAX_3D_ANISOTROPY = 3  # slices that are thicker, relative to their pixels, get 2D networks
_FOREGROUND_CELLS = {2: 54, 3: 44}  # the extent of the foreground: about one patch
_MAX_IMAGE_CELLS = {2: 1.5e6, 3: 6e5}  # bounds the cost of prediction
_MIN_THICKNESS_CELLS = 7
_MIN_THIN_EXTENT = 40  # in thicknesses; about 70 for retinal vessels, and under 10 for organs
_MAX_OUTPUT_VALUES = 1e8  # cells times classes; it bounds memory, and overrides the thickness
_MIN_SIDE_FRACTION = 0.2  # of the cases, in which a class must be on its less frequent side


class CaseGeometry(NamedTuple):
    """The sizes of a labeled case, in voxels.

    Attributes
    ----------
    shape, foreground_shape : ndarray of shape (3,)
        Of the image, and of the bounding box of the foreground, which is NaN if there is none.
    volumes : ndarray of shape (n_classes - 1,)
        The size of each foreground class.
    face_counts : ndarray of shape (n_classes - 1, 3)
        The number of voxel faces along each axis between a class and another labeled class.
    centroids : ndarray of shape (n_classes - 1, 3)
        Relative to the center of the image; NaN for an absent class.
    """

    shape: NDArray[np.float64]
    foreground_shape: NDArray[np.float64]
    volumes: NDArray[np.int64]
    face_counts: NDArray[np.int64]
    centroids: NDArray[np.float64]

    @classmethod
    def from_labels(cls, y_true: NDArray[np.int16], n_classes: int) -> Self:
        """Measure the class indices `y_true`, which are -1 where there is no label."""
        box = compute_bounding_box(y_true > 0)
        sizes = [edge.stop - edge.start for edge in box] if box else [np.nan] * 3
        labels = y_true[tuple(slice(max(s.start - 1, 0), s.stop + 1) for s in box or ())]
        face_counts = []
        for axis in range(3):
            planes = np.moveaxis(labels, axis, 0)
            before, after = planes[:-1], planes[1:]
            is_face = (before != after) & (before >= 0) & (after >= 0)
            classes = np.r_[before[is_face], after[is_face]]
            face_counts.append(np.bincount(classes, minlength=n_classes)[1:])
        voxels, shape = np.nonzero(y_true > 0), np.array(y_true.shape, float)
        volumes, *sums = (np.bincount(y_true[voxels], w, n_classes)[1:] for w in (None, *voxels))
        centroids = np.transpose(sums / np.where(volumes > 0, volumes, np.nan)) - (shape - 1) / 2
        return cls(shape, np.array(sizes), volumes, np.transpose(face_counts), centroids)


def choose_mirror_axes(cases: Sequence[CaseGeometry]) -> NDArray[np.bool_]:
    """Return for each of the three axes whether training may mirror it.

    Mirroring keeps networks from overfitting lesions, but costs accuracy on anatomy, whose volume
    varies far less. An axis is never mirrored if a class keeps to one side of the image or of the
    other classes, as a left-versus-right label does.
    """
    cases = [case for case in cases if case.volumes.any()]
    volumes, centroids = (
        np.array([c.volumes for c in cases]),
        np.array([c.centroids for c in cases]),
    )
    is_mirrored = np.full(3, has_lesion_volumes(volumes.sum(axis=1)))
    offsets = centroids - np.nanmean(centroids, axis=1, keepdims=True)
    offsets[np.count_nonzero(volumes, axis=1) < 2] = np.nan
    for positions in centroids, offsets:
        counts = np.array([(positions < 0).sum(axis=0), (positions > 0).sum(axis=0)])
        is_mirrored &= (counts.min(axis=0) >= _MIN_SIDE_FRACTION * counts.sum(axis=0)).all(axis=0)
    return is_mirrored


@dataclass(frozen=True)
class NetworkConfig:
    """The architecture of the networks, and the grid on which they operate.

    Attributes
    ----------
    factors : tuple of 3 int
        The number of voxels per cell of the grid, along each axis.
    slice_axis : int or None
        The axis along which 2D networks are applied slice by slice. None selects 3D networks.
    n_slices : int
        The number of adjacent slices that a 2D network receives as channels. It is odd.
    n_channels, n_classes : int
    widths : tuple of int
        See `UNet`.
    high_pass : bool
        Whether the inputs are high-pass filtered, which suits thin structures such as vessels.
    """

    factors: tuple[int, ...]
    slice_axis: int | None
    n_slices: int
    n_channels: int
    n_classes: int
    widths: tuple[int, ...]
    high_pass: bool = False

    @classmethod
    def from_cases(cls, cases: Sequence[CaseGeometry], preprocessor: Preprocessor) -> Self:
        """Choose a resolution at which a patch holds the foreground, unless that hides details."""
        shapes, extents, volumes, face_counts, _ = map(np.array, zip(*cases, strict=True))
        spacing, shape = np.array(preprocessor.spacing), np.median(shapes, axis=0)
        slice_axis = None
        if shape.min() < PATCH_SIZES[3] / 4:
            slice_axis = 2 - int(shape[::-1].argmin())
        elif spacing.max() >= _MAX_3D_ANISOTROPY * spacing.min():
            slice_axis = int(spacing.argmax())
        axes = [axis for axis in range(3) if axis != slice_axis]
        n_dims, min_spacing = len(axes), spacing[axes].min()

        extent = np.nanmedian((extents * spacing)[:, axes].mean(axis=1))
        min_size = (shape.prod() * spacing[axes].prod() / _MAX_IMAGE_CELLS[n_dims]) ** (1 / n_dims)
        min_size = np.ceil(min_size / min_spacing) * min_spacing
        cell_size = max(extent / _FOREGROUND_CELLS[n_dims], min_size)
        # Volume over surface, scaled to the diameter of a ball. Scribbles have hardly any surface.
        surfaces = (face_counts.sum(axis=0) / spacing)[:, axes].sum(axis=1)
        thicknesses = 3 * n_dims * volumes.sum(axis=0)[surfaces > 0] / surfaces[surfaces > 0]
        cell_size = min(cell_size, thicknesses.min(initial=np.inf) / _MIN_THICKNESS_CELLS)
        n_channels, n_classes = preprocessor.n_channels, 1 + volumes.shape[1]
        min_factor = np.ceil((shape.prod() * n_classes / _MAX_OUTPUT_VALUES) ** (1 / n_dims))
        cell_size = max(cell_size, min_factor * min_spacing)
        factors = [max(1, round(cell_size / spacing[a])) if a in axes else 1 for a in range(3)]
        n_slices = 3 if slice_axis is not None and shape[slice_axis] > 1 else 1
        is_thin = bool(0 < thicknesses.max(initial=0) < extent / _MIN_THIN_EXTENT)
        sizes = n_slices, n_channels, n_classes, WIDTHS[n_dims]
        return cls(tuple(factors), slice_axis, *sizes, high_pass=is_thin)

    @property
    def n_dims(self) -> int:
        """The number of spatial axes of the networks."""
        return 3 if self.slice_axis is None else 2

    @property
    def n_inputs(self) -> int:
        """The number of input channels of the networks; see `compute_inputs`."""
        return self.n_slices * (self.n_channels + 1)

    def build_network(self, batch_norm: bool) -> UNet:
        """Build a network with random weights."""
        return UNet(self.n_dims, self.n_inputs, self.n_classes, self.widths, batch_norm)
