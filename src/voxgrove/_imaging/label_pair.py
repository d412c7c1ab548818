"""A true and a predicted label map on a common grid."""

from collections import Counter
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.case import SegmentSelection
from voxgrove._imaging.geometry.bounding_box import compute_bounding_box
from voxgrove._imaging.label_grid import check_same_scan, compute_union_grid
from voxgrove._imaging.label_map import count_values, open_labels, read_values

_MIN_OWN_FRACTION = 0.1  # of a segment, that has its own value if the numberings agree


class LabelPair(NamedTuple):
    """Two label maps of one case, cropped to the bounding box of their nonzero voxels.

    Attributes
    ----------
    true, pred : integer ndarray of shape (x, y, z)
        C-contiguous and voxel-aligned, with the axes in the memory order of the true map.
    voxel_vectors : ndarray of shape (3, 3)
        Column i is the world displacement in mm per voxel along axis i; 1 mm without an affine.
    shape : tuple of 3 ints
        The shape before cropping. Maps with negative values are not cropped.
    """

    true: NDArray[np.integer]
    pred: NDArray[np.integer]
    voxel_vectors: NDArray[np.float64]
    shape: tuple[int, ...]

    def count_labels(self) -> tuple[dict[int, int], dict[int, int]]:
        """Return the voxel count of each value in the true and the predicted map, uncropped."""
        cropped = Counter({0: prod(self.shape) - self.true.size})
        true, pred = (Counter(count_values(array)) + cropped for array in (self.true, self.pred))
        return dict(true), dict(pred)


def read_label_pair(y_true: Any, y_pred: Any, suffix: str = "", crop: bool = True) -> LabelPair:
    """Read two label maps on one lattice. `suffix` is appended to their names in messages.

    Segments are not matched by name: pass the results of `match_segments`.
    """
    images = [open_labels(y_true, f"y_true{suffix}"), open_labels(y_pred, f"y_pred{suffix}")]
    if images[0].n_dims != images[1].n_dims:  # one has a third axis, which must have length 1
        images = [open_labels(y_true, images[0].name, 2), open_labels(y_pred, images[1].name, 2)]
    reference, placements = compute_union_grid(images)
    check_same_scan(images, placements)
    arrays = [p.orient(read_values(image)) for p, image in zip(placements, images, strict=True)]
    affine = next((i.affine for i in (reference, *images) if i.affine is not None), np.eye(4))
    grid, shape = reference.grid, arrays[0].shape
    crop = crop and all(array.dtype.kind == "u" or array.min() >= 0 for array in arrays)
    box = (compute_bounding_box(np.logical_or(*arrays)) or (slice(0, 1),) * 3) if crop else ()
    # Iterating in memory order is several times faster than in index order.
    order = np.argsort(-np.abs(arrays[0].strides), kind="stable")
    true_crop, pred_crop = (np.ascontiguousarray(array[box].transpose(order)) for array in arrays)
    if not isinstance(y_pred, SegmentSelection) and getattr(y_true, "is_inferred", False):
        _check_same_numbering(true_crop, pred_crop, y_true.values, images[1].name)
    voxel_vectors = affine[:3, np.take(grid.axes, order)] * np.take(grid.axis_signs, order)
    return LabelPair(true_crop, pred_crop, voxel_vectors, tuple(shape[axis] for axis in order))


def _check_same_numbering(true: NDArray, pred: NDArray, values: dict[str, int], name: str) -> None:
    """Raise ValueError if two true segments have other values in `pred`, which has no names."""
    renumbered = []
    for segment, value in values.items():
        predicted = pred[true == value]
        is_other_segment = np.mean(predicted != 0) > 0.5 if predicted.size else False
        if is_other_segment and np.mean(predicted == value) < _MIN_OWN_FRACTION:
            renumbered.append(segment)
    if len(renumbered) > 1:
        raise ValueError(
            f"{name} has no segment names, and has other values for {renumbered} than the true "
            f"label map, {values}. Pass the true maps through voxgrove.select_segments(label_maps, "
            "values), with the values of the prediction: a segmenter's segment_values_."
        )
