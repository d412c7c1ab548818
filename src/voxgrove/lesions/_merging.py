"""Detection of the parts of one lesion: nested label values, and fragments beside a component."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

# How the label values of one mask relate. "nested" may be an organ with lesions, or subregions.
Layout = Literal["separate", "subregions", "nested"]

_MIN_CONTACT_FRACTION = 0.25  # of the surface; adjacent lesions touch over a smaller area
_MIN_SUBREGION_FRACTION = 0.2  # of the foreground volume; lesions fill less of an organ
_MAX_FRAGMENT_FRACTION = 0.1  # of the volume of the lesion to which a fragment belongs


def classify_layout(labels: NDArray[np.integer], background: int) -> Layout:
    """Classify how the less frequent foreground values lie relative to the other values."""
    values, counts = np.unique(labels[labels != background], return_counts=True)
    if len(values) < 2:
        return "separate"
    padded, largest = np.pad(labels, 1, constant_values=background).ravel(), values[counts.argmax()]
    indices = np.flatnonzero((padded != background) & (padded != largest))
    strides = np.cumprod([1, labels.shape[2] + 2, labels.shape[1] + 2])
    strides = strides[np.greater(labels.shape[::-1], 1)]  # a single slice has no surface along z
    neighbors = np.array([padded[indices + offset] for offset in (*strides, *-strides)])
    surface = neighbors[neighbors != padded[indices]]  # the value beyond each voxel face
    contacts = surface[surface != background]
    if len(contacts) < _MIN_CONTACT_FRACTION * max(len(surface), 1):
        return "separate"
    is_multilayered = np.mean(contacts != largest) >= _MIN_CONTACT_FRACTION
    is_large = len(indices) >= _MIN_SUBREGION_FRACTION * counts.sum()
    return "subregions" if is_multilayered or is_large else "nested"


def merge_fragments(
    component_ids: NDArray[np.integer],
    values: NDArray[np.integer | np.bool_],
    spacing: NDArray[np.float64],
    max_distance: float,
) -> NDArray[np.integer]:
    """Give each component the ID of a much larger one of equal value within `max_distance` mm."""
    boxes, sizes = ndimage.find_objects(component_ids), np.bincount(component_ids.ravel())
    sizes[0], merged_ids = 0, np.arange(len(sizes))
    margins = (max_distance / spacing).astype(int)
    for fragment in np.argsort(-sizes, kind="stable")[1:-1]:  # by descending size
        bounds = zip(boxes[fragment - 1], margins, strict=True)
        box = tuple(slice(max(s.start - margin, 0), s.stop + margin) for s, margin in bounds)
        ids = component_ids[box]
        is_merge_target = _MAX_FRAGMENT_FRACTION * sizes[ids] > sizes[fragment]
        is_merge_target &= values[box] == values[box][ids == fragment][0]
        if is_merge_target.any():
            distances = ndimage.distance_transform_edt(ids != fragment, spacing)
            is_merge_target &= distances <= max_distance
            target = max(ids[is_merge_target], key=sizes.item, default=fragment)
            merged_ids[fragment] = merged_ids[target]
    return merged_ids[component_ids]
