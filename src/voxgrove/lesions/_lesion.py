"""The cropped mask of one lesion, with its volume and diameter."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import pdist

from voxgrove._imaging import compute_bounding_box
from voxgrove._imaging.geometry.bounding_box import Box
from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.image import Image
from voxgrove._imaging.label_grid import locate_in_scan
from voxgrove._imaging.label_map import open_labels, read_values
from voxgrove._utils.labels import find_background

MIN_COMPONENT_FRACTION = 0.01  # of the largest component; smaller ones are annotation errors
_MERGE_DISTANCE_MM = 10.0  # components within this distance belong to one lesion
_CONNECTIVITY = np.ones((3, 3, 3))
_PIXEL_EDGE_OFFSETS = np.array([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])


@dataclass(frozen=True, eq=False, repr=False)
class Lesion:
    """A boolean `mask` in canonical orientation, cropped to its bounding `box` in a scan's grid.

    `default_patient` is the patient ID that `split_lesions` derived from the case name, if any.
    """

    grid: CanonicalGrid
    box: Box
    mask: NDArray[np.bool_]
    n_dims: int
    default_patient: str | None = None

    @classmethod
    def from_mask(cls, mask: Any, scan: Image, name: str, background: int | None) -> Self:
        """Read a label map of `scan` whose foreground forms one lesion.

        `background` applies if the map has a single value. With None, the background is always 0.
        """
        labels = read_mask(mask, scan, name)
        if background is not None and (low := labels.min()) < (high := labels.max()):
            background = find_background((low, high))
        mask = labels != (background or 0)
        if (box := compute_bounding_box(mask)) is None:
            raise ValueError(f"The mask of {name} is empty; expected one lesion.")
        return cls.from_box(scan, box, _remove_small_components(mask[box], scan.grid.spacing, name))

    @classmethod
    def from_box(cls, scan: Image, box: Box, mask: NDArray[np.bool_]) -> Self:
        """Crop a nonempty `mask` that covers `box` in `scan`."""
        relative_box = compute_bounding_box(mask) or ()
        mask = np.array(mask[relative_box], order="C")
        return cls(scan.grid, compose_boxes(box, relative_box), mask, scan.n_dims)

    @property
    def start(self) -> NDArray[np.intp]:
        """The inclusive lower corner of `box`, in voxel coordinates."""
        return np.array([axis_slice.start for axis_slice in self.box])

    @property
    def stop(self) -> NDArray[np.intp]:
        """The exclusive upper corner of `box`, in voxel coordinates."""
        return self.start + self.mask.shape

    @property
    def volume(self) -> float:
        """The volume in ml. A 2D image has a thickness of 1 mm."""
        pixel_area = np.prod(self.grid.spacing[:2])
        voxel_volume = abs(np.linalg.det(self.grid.affine)) if self.n_dims == 3 else pixel_area
        return float(np.count_nonzero(self.mask) * voxel_volume / 1000)

    def find_widest_slice(self) -> tuple[int, float]:
        """Return the index of the axial slice of `mask` with the largest diameter, and that in mm.

        Ties are resolved by the largest area, and then by the median index.
        """
        planes, pixel_vectors = np.moveaxis(self.mask, 2, 0), self.grid.affine[:3, :2]
        diameters = np.array([_compute_feret_diameter(plane, pixel_vectors) for plane in planes])
        areas = self.mask.sum(axis=(0, 1)) * (diameters > diameters.max() * (1 - 1e-5))
        candidates = np.flatnonzero(areas == areas.max())
        return int(candidates[len(candidates) // 2]), float(diameters.max())

    def find_center(self) -> NDArray[np.float64]:
        """Return the centroid of the widest axial slice, in the voxel coordinates of the scan."""
        z, _ = self.find_widest_slice()
        return self.start + np.append(np.argwhere(self.mask[..., z]).mean(0), z)

    def __repr__(self) -> str:
        center = apply_affine(self.grid.affine, self.start + np.argwhere(self.mask).mean(0))
        return f"Lesion({self.volume:.3g} ml at {tuple(center.round().astype(int).tolist())} mm)"


def compose_boxes(outer: Box, inner: Box) -> Box:
    """Return the box for which ``array[box]`` equals ``array[outer][inner]``."""
    slice_pairs = zip(outer, inner, strict=True)
    return tuple(slice(a.start + b.start, a.start + b.stop) for a, b in slice_pairs)


def read_mask(mask: Any, scan: Image, name: str) -> NDArray[np.integer]:
    """Read a label map on the grid of `scan`, in canonical orientation."""
    labels = open_labels(mask, f"the mask of {name}", scan.n_dims)
    return locate_in_scan(labels, scan).orient(read_values(labels))


def _remove_small_components(
    mask: NDArray[np.bool_], spacing: NDArray[np.float64], name: str
) -> NDArray[np.bool_]:
    """Keep the largest cluster of nearby components. Raise ValueError if another one is large."""
    if ndimage.label(mask, _CONNECTIVITY)[1] == 1:
        return mask
    filter_size = 1 + np.ceil(_MERGE_DISTANCE_MM / spacing).astype(int)
    cluster_ids = ndimage.label(ndimage.maximum_filter(mask, filter_size), _CONNECTIVITY)[0] * mask
    sizes = np.bincount(cluster_ids[mask])
    if (n_lesions := np.count_nonzero(sizes > MIN_COMPONENT_FRACTION * sizes.max())) > 1:
        raise ValueError(
            f"The mask of {name} contains {n_lesions} lesions more than {_MERGE_DISTANCE_MM:.0f} "
            "mm apart; expected 1. Use voxgrove.lesions.split_lesions to get one row per lesion."
        )
    return cluster_ids == sizes.argmax()


def _compute_feret_diameter(plane: NDArray[np.bool_], pixel_vectors: NDArray[np.float64]) -> float:
    """Return the maximum distance between pixel edges, as scikit-image's regionprops does."""
    rows = np.flatnonzero(plane.any(axis=1))
    if not len(rows):
        return 0.0
    # Only the first and the last pixel of a row can be vertices of the convex hull.
    ends = plane[rows].argmax(axis=1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(axis=1)
    pixels = np.column_stack((np.tile(rows, 2), np.concatenate(ends)))
    edge_midpoints = (pixels[:, None] + _PIXEL_EDGE_OFFSETS).reshape(-1, 2)
    return float(pdist(edge_midpoints @ pixel_vectors.T).max())
