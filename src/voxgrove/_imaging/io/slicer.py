"""The header fields of 3D Slicer's ``.seg.nrrd`` files.

A file has one or more layers, on its channel axis. A segment is the voxels of its layer that have
its label value. Files from before Slicer 4.11 have neither field, and one layer per segment.
``Segmentation_ReferenceImageExtentOffset`` is not used, because the origin already includes it.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray

_SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:ID|Name|LabelValue|Layer)")
_SEGMENTATION_SUFFIX = re.compile(r"\.seg\.(nrrd|nhdr)$", re.I)
_REFERENCE_GEOMETRY = re.compile(r"Reference image geometry\|((?:[-+.\deE]+;){21}[-+\d]+)")


def parse_segmentation_fields(
    fields: Mapping[str, str], path: Path, n_layers: int
) -> dict[str, Any]:
    """Describe the segments of a NRRD file. The result is empty if it is no segmentation.

    Returns
    -------
    dict
        - ``segment_names``: {value: name}. A value is the segment's label value, or an unused one
          if a segment of another layer has it.
        - ``segment_layers``: {value: (layer, label value)}. None selects all nonzero voxels.
        - ``reference_geometry``: the shape and the affine of the segmented scan, or None.
    """
    indices = sorted({int(match[1]) for key in fields if (match := _SEGMENT_KEY.fullmatch(key))})
    if not indices and _SEGMENTATION_SUFFIX.search(path.name) and n_layers > 1:
        indices = list(range(n_layers))
    if not indices:
        return {}
    keys = "Segmentation_SourceRepresentation", "Segmentation_MasterRepresentation"
    if "Fractional labelmap" in map(fields.get, keys):
        raise ValueError("the file has a fractional labelmap. Save it as a binary labelmap")

    locations = [_locate_segment(fields, index, n_layers) for index in indices]
    segment_counts = Counter(layer for layer, _ in locations)
    if len(set(locations)) < len(locations) or any(
        label_value is None and segment_counts[layer] > 1 for layer, label_value in locations
    ):
        raise ValueError("several segments have the same Layer, and no distinct LabelValue")
    label_values = {label_value for _, label_value in locations}
    names: dict[int, str] = {}
    layers = {}
    for index, (layer, label_value) in zip(indices, locations, strict=True):
        value = label_value or 1
        if label_value is None or value in names:
            value = min(set(range(1, 2 * len(indices) + 1)) - label_values - names.keys())
        name = fields.get(f"Segment{index}_Name") or fields.get(f"Segment{index}_ID")
        names[value] = _decode_name(name or f"Segment_{index + 1}")
        layers[value] = layer, label_value
    geometry = _parse_reference_geometry(fields.get("Segmentation_ConversionParameters", ""))
    return {"segment_names": names, "segment_layers": layers, "reference_geometry": geometry}


def _locate_segment(fields: Mapping[str, str], index: int, n_layers: int) -> tuple[int, int | None]:
    """Return the layer of a segment, and its label value if the header has one."""
    layer = int(fields.get(f"Segment{index}_Layer", index if n_layers > 1 else 0))
    label_value = fields.get(f"Segment{index}_LabelValue")
    return layer, None if label_value is None else int(label_value)


def _decode_name(name: str) -> str:
    """Decode a name as UTF-8, or else as Latin-1. SimpleITK escapes invalid bytes."""
    encoded = name.encode(errors="surrogateescape")
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("latin-1")


def _parse_reference_geometry(parameters: str) -> tuple[tuple[int, ...], NDArray] | None:
    """Parse a row-major IJK-to-RAS matrix, followed by the first and last index of each axis."""
    if not (match := _REFERENCE_GEOMETRY.search(parameters)):
        return None
    numbers = np.array(match[1].split(";"), dtype=float)
    matrix, (first, last) = numbers[:16].reshape(4, 4), numbers[16:].astype(int).reshape(3, 2).T
    if np.any(last < first) or not np.linalg.det(matrix):
        return None
    return tuple((last - first + 1).tolist()), matrix @ from_matvec(np.eye(3), first)
