"""Ordering of frames by position, and of the frames at one position as channels."""

from itertools import islice
from typing import Any

import numpy as np

from voxgrove._imaging.io.dicom.files import iter_stored_frames
from voxgrove._imaging.io.dicom.frames import Frame, as_list

_POSITION_TOLERANCE = 0.02  # mm; headers round the positions
_COMPONENT_RANKS = {"REAL": 1, "R": 1, "IMAGINARY": 2, "I": 2, "PHASE": 3, "P": 3}  # magnitude: 0

# Attributes with their functional groups, in order of precedence.
_CONTRAST_KEYS = (
    ("EffectiveEchoTime", "MREchoSequence"),
    ("EchoTime", None),
    ("EchoNumbers", None),
)
_TIME_KEYS = (
    ("TemporalPositionIndex", "FrameContentSequence"),
    ("TemporalPositionIdentifier", None),
    ("NominalCardiacTriggerDelayTime", "CardiacSynchronizationSequence"),
    ("TriggerTime", None),
    ("FrameReferenceTime", None),
)
_B_VALUE_KEY = "DiffusionBValue", "MRDiffusionSequence"
_ACQUISITION_KEYS = (
    ("InversionTime", None),
    ("DimensionIndexValues", "FrameContentSequence"),
    ("AcquisitionNumber", None),
    ("AcquisitionDate", None),
    ("AcquisitionTime", None),
    ("InstanceNumber", None),
)


def group_by_position(frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames at each distinct position, in ascending order along the normal."""
    if frames[0].position is None:
        return [frames]
    offsets = np.array([frame.position for frame in frames]) @ frames[0].normal
    order = np.argsort(offsets, kind="stable")
    starts = np.flatnonzero(np.diff(offsets[order]) > _POSITION_TOLERANCE) + 1
    return [[frames[index] for index in indices] for indices in np.split(order, starts)]


def arrange_frames(frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames as ``slices[z][volume]``, without duplicates.

    The volumes are sorted by complex component (magnitude, real, imaginary, phase), then by echo,
    time point and b-value, and finally in order of acquisition.
    """
    slices = [_sort_volumes(group) for group in group_by_position(frames)]
    fewest, most = min(slices, key=len), max(slices, key=len)
    if len(fewest) != len(most):
        raise ValueError(
            f"there are {len(most)} frames at the position of {most[0].file_name}, but "
            f"{len(fewest)} at that of {fewest[0].file_name}. Slices of a volume are missing, or "
            "acquisitions overlap"
        )
    for index, volume in enumerate(zip(*slices, strict=True)):
        # The echo time of a single volume may vary by slice, but its echo number may not.
        keys = (*_CONTRAST_KEYS, _B_VALUE_KEY) if len(most) > 1 else _CONTRAST_KEYS[2:]
        for keyword, macro in *keys, ("Units", None):
            if len(values := {str(frame.get_value(keyword, macro)) for frame in volume}) > 1:
                raise ValueError(
                    f"the slices of volume {index} have different values of {keyword}: "
                    f"{sorted(values)}. Slices of several volumes are mixed"
                )
    return slices


def _sort_volumes(frames: list[Frame]) -> list[Frame]:
    if len(frames) == 1:
        return frames
    unique: dict[tuple[Any, ...], Frame] = {}
    for frame in frames:
        other = unique.setdefault(_get_sort_key(frame), frame)
        if other is not frame and not _is_duplicate(frame, other):
            raise ValueError(
                f"{other.file_name} and {frame.file_name} have different pixels, but the same "
                "position, echo, time and InstanceNumber, so their order is undefined"
            )
    return [unique[key] for key in sorted(unique)]


def _get_sort_key(frame: Frame) -> tuple[Any, ...]:
    component = frame.get_value("ComplexImageComponent", "MRImageFrameTypeSequence")
    terms = [component] if component else frame.image_type[2:]
    rank = max((_COMPONENT_RANKS.get(term, 0) for term in terms), default=0)
    keys = *_CONTRAST_KEYS, *_TIME_KEYS, _B_VALUE_KEY, *_ACQUISITION_KEYS
    return rank, *(tuple(as_list(frame.get_value(*key))) for key in keys), frame.index


def _is_duplicate(frame: Frame, other: Frame) -> bool:
    """Return True for a copy of a frame. Some exporters assign a new UID to each copy."""
    instance_uid = frame.header.get("SOPInstanceUID")
    if instance_uid and instance_uid == other.header.get("SOPInstanceUID"):
        return True
    first, second = (
        next(islice(iter_stored_frames(f.header), f.index, None)) for f in (frame, other)
    )
    return np.array_equal(first, second)
