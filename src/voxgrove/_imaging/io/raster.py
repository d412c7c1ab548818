"""The channels of raster files, and the reader for PNG, JPEG and BMP."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# What a file declares about the samples that follow its gray value or its colors.
ExtraSamples = Literal["alpha", "premultiplied", "unspecified"]


@dataclass(frozen=True)
class Raster:
    """The content of a raster file, including samples that may be alpha.

    Attributes
    ----------
    samples : ndarray or LazyArray
        Of shape (rows, columns[, samples]) in 2D, or (columns, rows, slices[, samples]) in 3D.
    n_dims : {2, 3}
    spacing : tuple of 3 floats, or None
        The voxel size of a stack, in mm.
    n_colors : {1, 3}
        The number of samples before the `extra_samples`, if there are any.
    extra_samples : {"alpha", "premultiplied", "unspecified"} or None
    """

    samples: Any
    n_dims: int = 2
    spacing: tuple[float, ...] | None = None
    n_colors: int = 3
    extra_samples: ExtraSamples | None = None

    def select_channels(self, as_labels: bool) -> tuple[Any, NDArray | None]:
        """Return the voxels, and their alternative if there are extra samples.

        One of the two lacks the extra samples. Writers declare any fourth sample as alpha, so the
        values determine which comes first. Decoding is deferred if there is nothing to determine.
        """
        if self.samples.shape[self.n_dims :] == () or not (as_labels or self.extra_samples):
            return self.samples, None
        samples = np.asarray(self.samples)
        if self.extra_samples is None:
            return _merge_equal_channels(samples), None
        colors, extra = samples[..., : self.n_colors], samples[..., self.n_colors :]
        is_constant = extra.min() == extra.max()
        if self.extra_samples == "premultiplied" and samples.dtype == np.uint8:
            straight = colors.astype(np.uint16) * 255 // np.maximum(extra[..., :1], 1)
            colors = np.minimum(straight, 255).astype(np.uint8)
        if as_labels:
            if not is_constant and (colors == colors[(0,) * self.n_dims]).all():
                raise ValueError("only the alpha channel varies. Save the mask as a gray image")
            return _merge_equal_channels(colors), None
        colors = colors[..., 0] if self.n_colors == 1 else colors
        is_alpha = is_constant or (self.extra_samples != "unspecified" and _resembles_alpha(extra))
        return (colors, samples) if is_alpha else (samples, colors)


def read_raster(path: Path, as_labels: bool) -> Raster:
    """Read a PNG, JPEG or BMP file, with the EXIF orientation applied."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        if getattr(file, "n_frames", 1) > 1:
            raise ValueError("the file has multiple frames but no spacing. Pass a voxgrove.Volume")
        image: Any = ImageOps.exif_transpose(file)
    if image.mode == "CMYK" or (image.mode == "P" and not as_labels):
        image = image.convert("RGB")
    if image.mode in ("LA", "RGBA"):
        return Raster(np.asarray(image), n_colors=len(image.mode) - 1, extra_samples="alpha")
    return Raster(np.asarray(image))


def _merge_equal_channels(samples: NDArray) -> NDArray:
    return samples[..., 0] if (samples == samples[..., :1]).all() else samples


def _resembles_alpha(extra: NDArray) -> bool:
    """Return True for a single sample that is opaque more often than it is partly transparent."""
    opaque = np.iinfo(extra.dtype).max if extra.dtype.kind in "iu" else 1
    n_opaque = np.count_nonzero(extra == opaque)
    return extra.shape[-1] == 1 and bool(n_opaque > np.count_nonzero(extra) - n_opaque)
