"""Conversion of stored pixel values to real-world values.

Section numbers refer to part 3 of the DICOM standard. Display windows (VOI LUTs) are not applied.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut

from voxgrove._imaging.io.dicom.frames import Frame, as_list

# For these, MONOCHROME1 affects only the display: inversion would destroy the physical unit.
_QUANTITATIVE_MODALITIES = "CT", "NM", "PT", "RTDOSE"


@dataclass(frozen=True)
class ValueTransform:
    """The transform of one frame: a lookup, if any, followed by ``slope * value + intercept``.

    Attributes
    ----------
    lookup : {"palette", "modality", "real-world"} or None
    dtype : numpy.dtype
        Represents all results.
    """

    frame: Frame
    dtype: np.dtype
    lookup: str | None = None
    slope: float = 1
    intercept: float = 0

    @classmethod
    def from_frame(cls, frame: Frame, as_labels: bool) -> Self:
        """Select the transform. A label map keeps its palette indices, and is not inverted."""
        header, float32 = frame.header, np.dtype(np.float32)
        interpretation = header.get("PhotometricInterpretation")
        if interpretation == "PALETTE COLOR" and not as_labels:
            return cls(frame, np.dtype(np.uint8), "palette")
        slope, intercept = _get_rescale(frame)
        if not as_labels and (scale_slope := _get_philips_scale_slope(frame)):
            return cls(frame, float32, None, 1 / scale_slope, intercept / (slope * scale_slope))
        # A real-world value mapping applies to the stored values, instead of the modality LUT
        # (C.7.6.16.2.11).
        if frame.get_value("RealWorldValueMappingSequence"):
            return cls(frame, float32, "real-world")

        n_bits = header.get("BitsStored") or header.BitsAllocated
        bounds = np.array([0, 2**n_bits - 1], dtype=np.float64)
        bounds -= 2 ** (n_bits - 1) if header.get("PixelRepresentation") else 0
        if lookup := "modality" if header.get("ModalityLUTSequence") else None:
            slope, intercept = 1, 0
            bounds = apply_modality_lut(bounds.astype(np.int64), header).astype(np.float64)
        bounds = bounds * slope + intercept
        is_inverted = interpretation == "MONOCHROME1" and not as_labels
        if is_inverted and header.get("Modality") not in _QUANTITATIVE_MODALITIES:
            slope, intercept = -slope, float(bounds.sum()) - intercept
        if "PixelData" not in header or slope % 1 or intercept % 1 or np.ptp(bounds) >= 2**32:
            return cls(frame, float32, lookup, slope, intercept)
        low, high = int(bounds.min()), int(bounds.max())
        dtype = np.min_scalar_type(high if low >= 0 else min(low, -high - 1))
        return cls(frame, dtype, lookup, int(slope), int(intercept))

    @property
    def n_samples(self) -> int:
        """The number of values per pixel: 3 for color."""
        return 3 if self.lookup == "palette" else self.frame.header.get("SamplesPerPixel") or 1

    def convert_pixels(self, stored: NDArray) -> NDArray:
        """Return the values of stored pixels, with shape (rows, columns[, 3])."""
        header = self.frame.header
        if self.lookup == "palette":
            colors = apply_color_lut(stored, header)[..., :3]
            return colors >> 8 if colors.max() > 255 else colors
        if self.lookup == "real-world":
            return _apply_mappings(stored, self.frame.get_value("RealWorldValueMappingSequence"))
        if self.lookup == "modality":
            stored = apply_modality_lut(stored, header)
        if (self.slope, self.intercept) == (1, 0):
            return stored
        values = stored.astype(np.result_type(self.dtype, stored.dtype, np.int32))
        values *= self.slope
        values += self.intercept
        return values


def _get_rescale(frame: Frame) -> tuple[float, float]:
    """Return the slope and the intercept of the linear modality transform."""
    if dose_scaling := frame.header.get("DoseGridScaling"):
        return float(dose_scaling), 0
    slope = frame.get_value("RescaleSlope", "PixelValueTransformationSequence") or 1
    intercept = frame.get_value("RescaleIntercept", "PixelValueTransformationSequence") or 0
    return float(slope), float(intercept)


def _get_philips_scale_slope(frame: Frame) -> float | None:
    """Return the private factor by which a Philips MR scanner multiplied its floating-point values.

    The standard attributes give display values, whose scale differs between the series of a study.
    dcm2niix also removes this factor.
    """

    def get_private_value(dataset: Dataset, block_number: int, offset: int) -> Any:
        creator = f"Philips MR Imaging DD {block_number:03d}"
        try:
            return dataset.get_private_item(0x2005, offset, creator).value
        except KeyError:
            return None

    if frame.header.get("Modality") != "MR":
        return None
    items = [item for group in frame.groups for item in get_private_value(group, 5, 0x0F) or ()]
    for dataset in *items, frame.header:
        if isinstance(dataset, Dataset) and isinstance(
            slope := get_private_value(dataset, 1, 0x0E), float
        ):
            return slope
    return None


def _apply_mappings(stored: NDArray, mappings: list[Dataset]) -> NDArray[np.float64]:
    """Apply the first mapping, and outside its range any other mapping to the same unit."""
    first, *others = mappings
    values, is_mapped = _apply_mapping(stored, first)
    for mapping in others:
        if mapping.get("MeasurementUnitsCodeSequence") == first.get("MeasurementUnitsCodeSequence"):
            other_values, is_in_range = _apply_mapping(stored, mapping)
            values = np.where(is_in_range & ~is_mapped, other_values, values)
            is_mapped |= is_in_range
    return values


def _apply_mapping(stored: NDArray, mapping: Dataset) -> tuple[NDArray[np.float64], Any]:
    """Return the real-world values, and a mask of the pixels in the range of `mapping`."""
    low = mapping.get("RealWorldValueFirstValueMapped") or 0
    high = mapping.get("RealWorldValueLastValueMapped", np.inf)
    if table := as_list(mapping.get("RealWorldValueLUTData")):
        values = np.take(table, stored.astype(np.int64) - low, mode="clip")
    else:
        values = stored * float(mapping.RealWorldValueSlope)
        values += mapping.get("RealWorldValueIntercept") or 0
    return values, (stored >= low) & (stored <= high)
