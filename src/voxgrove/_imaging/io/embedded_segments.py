"""The segment names of a predicted label map, stored with its voxels.

They let an evaluation match a prediction to true label maps that number their segments otherwise.
"""

from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.io.nifti_extensions import create_json_extension, read_json_extension

_PREFIX, _PRESENT_PREFIX = b"voxgrove segments ", b"voxgrove values "


class _NamedArray(np.ndarray):
    """An array with `segment_values`. Other than copies, arrays derived from it have none."""

    segment_values: dict[str, int] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if array.ndim == 0 else np.asarray(array)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return embed_segment_values(np.asarray(self).copy(*args, **kwargs), self.segment_values)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        array = np.asarray(self).astype(*args, **kwargs)
        return array if array.dtype == bool else embed_segment_values(array, self.segment_values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return embed_segment_values, (np.asarray(self), self.segment_values)


def embed_segment_values(labels: nib.Nifti1Image | NDArray, values: dict[str, int] | None) -> Any:
    """Return `labels` with `values`, which map names to label values. An image is modified."""
    if not values:
        return labels
    if isinstance(labels, np.ndarray):
        array = labels.view(_NamedArray)
        array.segment_values = values
        return array
    present = _list_present_values(np.asarray(labels.dataobj))
    labels.header.extensions.append(create_json_extension(_PREFIX, values))
    labels.header.extensions.append(create_json_extension(_PRESENT_PREFIX, present))
    labels.extra["segment_names"] = {value: name for name, value in reversed(values.items())}
    return labels


def read_segment_values(labels: Any) -> dict[str, int]:
    """Return the segment values of a nibabel image or an array; empty without any."""
    if isinstance(labels, _NamedArray):
        return labels.segment_values or {}
    return dict(read_json_extension(getattr(labels, "header", None), _PREFIX) or {})


def check_embedded_values(header: Any, voxels: NDArray) -> None:
    """Raise ValueError if the `header` of a prediction was reused for `voxels` of other values."""
    expected = read_json_extension(header, _PRESENT_PREFIX)
    if expected is not None and (present := _list_present_values(voxels)) not in (expected, []):
        raise ValueError(
            f"it has the values {present}, but its header has the segment names of a prediction "
            f"with the values {expected}. Remove the names with image.header.extensions.clear()"
        )


def _list_present_values(voxels: NDArray) -> list[int]:
    return np.unique(voxels[voxels != 0]).tolist()
