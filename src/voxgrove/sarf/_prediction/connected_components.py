"""The connected components of a label map's foreground."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from voxgrove._imaging import compute_bounding_box


def find_components(
    foreground: NDArray[np.bool_],
) -> tuple[tuple[slice, ...], NDArray[np.int32], NDArray[np.float64]]:
    """Label the 26-connected components of a non-empty `foreground` mask.

    Returns
    -------
    box : tuple of slice
        The bounding box of the foreground.
    components : ndarray of the box's shape
        The component index of each voxel, starting at 1; 0 in the background.
    relative_sizes : ndarray of shape (n_components + 1,)
        The size of each component, relative to the largest.
    """
    box = compute_bounding_box(foreground) or ()
    components = ndimage.label(foreground[box], np.ones((3, 3, 3)))[0]
    sizes = np.bincount(components[foreground[box]])
    return box, components, sizes / sizes.max()


def compute_relative_distances(
    components: NDArray[np.int32], y_pred: NDArray[np.uint8], n_classes: int
) -> NDArray[np.float64]:
    """Return the distance of each component from the one that has most voxels of each class.

    A distance is the widest gap between the two bounding boxes along an axis, relative to the
    length of the main one. The result has shape (n_components + 1, n_classes); it is 0 for the
    background, and for a class that is not in `y_pred`, which has the shape of `components`.
    """
    bounds = np.array(
        [[(s.start, s.stop) for s in box] for box in ndimage.find_objects(components)]
    )
    starts, stops, mask = bounds[..., 0], bounds[..., 1], components > 0
    component_indices, class_indices = components[mask] - 1, y_pred[mask]
    distances = np.zeros((len(bounds) + 1, n_classes))
    for class_index in np.flatnonzero(np.bincount(class_indices)):
        main = np.bincount(component_indices[class_indices == class_index]).argmax()
        gaps = np.maximum(starts - stops[main], starts[main] - stops).clip(0)
        distances[1:, class_index] = (gaps / (stops[main] - starts[main])).max(axis=1)
    return distances
