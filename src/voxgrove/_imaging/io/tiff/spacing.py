"""The voxel size of a stack, from nnU-Net's JSON file or from OME or ImageJ metadata."""

import json
import warnings
from math import isfinite
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_REMEDY = 'Put {"spacing": [z, y, x]}, in mm, in a .json file with the name of the TIFF file'
_MM_PER_UNIT = {
    name: millimeters
    for names, millimeters in [
        ("pm", 1e-9),
        ("å a \\u00c5 \\u212b angstrom", 1e-7),  # ImageJ escapes characters other than ASCII
        ("nm nanometer nanometre", 1e-6),
        ("\u00b5m \u03bcm \\u00b5m \\u03bcm um micron micrometer micrometre", 1e-3),
        ("mm millimeter millimetre", 1.0),
        ("cm centimeter centimetre", 10.0),
        ("in inch inches", 25.4),
        ("dm", 100.0),
        ("m meter metre", 1000.0),
    ]
    for name in names.split()
}
_UNCALIBRATED_UNITS = "", "pixel", "pixels", "px", "reference frame"


def read_spacing_file(path: Path) -> tuple[float, ...]:
    """Return the spacing (x, y, z) from a JSON file, which lists it in the order (z, y, x)."""
    try:
        z, y, x = json.loads(path.read_bytes())["spacing"]
        if all(isfinite(size) and size > 0 for size in (x, y, z)):
            return float(x), float(y), float(z)
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f'{path} must be JSON with a "spacing" of 3 positive numbers, [z, y, x]')


def read_embedded_spacing(tiff: Any, page: Any) -> tuple[float, ...] | None:
    """Return the spacing (x, y, z) in mm of the stack in `tiff` that begins with `page`.

    The result is None without a calibration. The resolution tags alone are none: writers fill them
    with defaults such as 72 dpi, and they have no slice distance.
    """
    if tiff.is_ome:
        lengths = _get_ome_lengths(tiff.ome_metadata, page)
    elif tiff.is_imagej:
        lengths = _get_imagej_lengths(tiff.imagej_metadata, page)
    else:
        return None
    sizes = [_convert_to_mm(size, unit) for size, unit in lengths]
    if None not in sizes:
        return tuple(filter(None, sizes))
    if any(sizes) or any(size not in (None, 1) for size, _ in lengths):
        warnings.warn(
            f"{tiff.filehandle.path} lacks a voxel size or its unit along an axis, so it is read "
            f"as an array with unit spacing. {_REMEDY}.",
            stacklevel=2,
        )
    return None


def _get_ome_lengths(xml: str, page: Any) -> list[tuple[Any, str]]:
    elements = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")
    pixels = next((e.attrib for e in elements if e.get("SizeX") == str(page.imagewidth)), {})
    keys = [f"PhysicalSize{axis}" for axis in "XYZ"]
    return [(float(pixels.get(key, 0)) or None, pixels.get(f"{key}Unit", "um")) for key in keys]


def _get_imagej_lengths(metadata: dict[str, Any], page: Any) -> list[tuple[Any, str]]:
    # The resolution tags are in pixels per unit. ImageJ omits a slice distance of 1 unit.
    resolutions = [page.tags.valueof(f"{axis}Resolution", (1, 1)) for axis in "XY"]
    sizes = [length / n_pixels if n_pixels else None for n_pixels, length in resolutions]
    sizes.append(abs(float(metadata.get("spacing") or 1)))
    units = [str(metadata.get(f"{axis}unit", metadata.get("unit", ""))) for axis in ("", "y", "z")]
    return list(zip(sizes, units, strict=True))


def _convert_to_mm(size: float | None, unit: str) -> float | None:
    name = unit.strip().lower()
    if not size or name in _UNCALIBRATED_UNITS:
        return None
    if (factor := _MM_PER_UNIT.get(name) or _MM_PER_UNIT.get(name.removesuffix("s"))) is None:
        raise ValueError(f"the unit of the voxel size, {unit!r}, is unknown. {_REMEDY}")
    if not (isfinite(size) and size > 0):
        raise ValueError(f"the voxel size {size} is not a positive number. {_REMEDY}")
    return size * factor
