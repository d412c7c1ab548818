"""Distances between the surfaces of two label maps."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from voxgrove._imaging import LabelPair
from voxgrove.metrics._regions import get_region_masks, read_region


def hausdorff95(
    y_true: Any, y_pred: Any, labels: ArrayLike | None = None, ignore_label: int | None = None
) -> float:
    """Compute the 95th-percentile Hausdorff distance of one region in two label maps of one case.

    Distances are measured from each surface voxel of one map to the nearest surface voxel of the
    other. The result is the maximum of the 95th percentiles of both directions, as in MONAI.

    Parameters
    ----------
    y_true, y_pred : path, nibabel image, Volume or array of shape (x, y[, z])
        As for `dice_score`. If both are arrays, the voxel spacing is 1 mm; for another spacing,
        pass ``Volume(array, spacing=...)``.
    labels : int or sequence of ints, optional
        The label values whose union is the region. By default, all but the background.
    ignore_label : int, optional
        Voxels with this value in `y_true` are excluded, and a boundary with them is not a surface.

    Returns
    -------
    float
        In mm. It is 0 if the region is empty in both maps. If it is empty in only one, it is the
        image diagonal, which is the maximum possible distance.
    """
    pair, region = read_region(y_true, y_pred, labels, ignore_label)
    masks = get_region_masks(pair, region, ignore_label)
    return compute_surface_distances(pair, *masks, ignore_label)[0]


def compute_surface_distances(
    pair: LabelPair, true_mask: NDArray, pred_mask: NDArray, ignore_label: int | None
) -> tuple[float, float]:
    """Return HD95 and the mean surface distance, in mm, of two boolean masks of `pair`."""
    if not (true_mask.any() and pred_mask.any()):
        extent = np.linalg.norm(pair.voxel_vectors, axis=0) * pair.shape * np.greater(pair.shape, 1)
        distance = float(np.linalg.norm(extent)) if true_mask.any() or pred_mask.any() else 0.0
        return distance, distance
    ignored = False if ignore_label is None else pair.true == ignore_label
    surfaces = [mask & ~_erode_mask(mask | ignored, pair.shape) for mask in (true_mask, pred_mask)]
    indices = [np.flatnonzero(surface) for surface in surfaces]
    if not all(map(len, indices)):
        return np.nan, np.nan  # the scribbles contain no boundary
    points = [
        np.transpose(np.unravel_index(i, true_mask.shape)) @ pair.voxel_vectors.T for i in indices
    ]
    distances = [np.zeros(len(flat_indices)) for flat_indices in indices]
    for source, target in (0, 1), (1, 0):
        is_nonzero = ~surfaces[target].ravel()[indices[source]]
        tree = KDTree(points[target], leafsize=32, balanced_tree=False, compact_nodes=False)
        distances[source][is_nonzero] = tree.query(points[source][is_nonzero])[0]
    hd95 = max(np.percentile(directed_distances, 95) for directed_distances in distances)
    return float(hd95), float(np.concatenate(distances).mean())


def _erode_mask(mask: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Apply a binary erosion with 6-connectivity, about ten times as fast as scipy."""
    eroded = mask.copy()
    for axis in np.flatnonzero(np.greater(shape, 1)):  # a 2D image has no neighbors along z
        source, target = np.moveaxis(mask, axis, 0), np.moveaxis(eroded, axis, 0)
        target[1:] &= source[:-1]
        target[:-1] &= source[1:]
        target[0] = target[-1] = False
    return eroded
