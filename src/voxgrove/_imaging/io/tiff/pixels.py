"""Decoding of TIFF pages, and the meaning of their values according to TIFF 6.0."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF

# The stored axes (0: rows, 1: columns) that are reversed, by the value of the Orientation tag.
# From 5 on, rows and columns are then exchanged.
_REVERSED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (0,), 7: (0, 1), 8: (1,)}
# libtiff's conversion to RGB reverses these axes, and exchanges none.
_LIBTIFF_REVERSED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


def is_transposed(page: Any) -> bool:
    """Return True if the stored rows of `page` are displayed as columns."""
    return 5 <= _get_orientation(page) <= 8


def apply_orientation(samples: NDArray, page: Any) -> NDArray:
    """Convert `samples` (rows, columns, ...) from the stored to the displayed orientation."""
    samples = np.flip(samples, _REVERSED_AXES.get(_get_orientation(page), ()))
    return samples.swapaxes(0, 1) if is_transposed(page) else samples


def needs_rgb_conversion(page: Any) -> bool:
    """Return True for CMYK, and for YCbCr unless tifffile's JPEG decoder converts it."""
    is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel == 3
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4
    return page.bitspersample == 8 and (is_cmyk or (is_ycbcr and not is_jpeg))


def decode_series(series: Any, path: Path) -> NDArray:
    """Return the samples of a tifffile series. Converted RGB values are on the last axis."""
    page = series.keyframe
    as_rgb = needs_rgb_conversion(page)
    if not as_rgb and page.compression in TIFF.DECOMPRESSORS:
        return series.asarray(maxworkers=1)
    content = path.read_bytes()
    planes = [imagecodecs.tiff_decode(content, index=p.index, asrgb=as_rgb) for p in series]
    if as_rgb:
        axes = _LIBTIFF_REVERSED_AXES.get(_get_orientation(page), ())
        planes = [np.flip(plane[..., :3], axes) for plane in planes]
    return np.stack(planes)


def convert_to_intensities(samples: NDArray, page: Any, use_palette: bool) -> NDArray:
    """Convert stored `samples` (..., n_samples) to values that increase with the brightness."""
    if use_palette:
        # The entries have 16 bits, but some writers store 8-bit values.
        colors = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return colors.astype(np.uint8).take(samples[..., 0], axis=0)
    n_bits = page.bitspersample
    # A missing tag defaults to WhiteIsZero, which scientific cameras do not intend.
    is_declared = "PhotometricInterpretation" in page.tags or samples.itemsize == 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and is_declared:
        gray = samples[..., :1] if any(page.extrasamples) else samples
        if samples.dtype.kind == "u":
            np.subtract(2**n_bits - 1, gray, out=gray)
        else:
            (np.negative if samples.dtype.kind == "f" else np.invert)(gray, out=gray)
    return samples * np.uint8(255 // (2**n_bits - 1)) if n_bits in (2, 4) else samples


def _get_orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))
