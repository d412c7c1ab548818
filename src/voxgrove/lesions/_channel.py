"""One channel of a scan, with the gain that normalizes it."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.preprocessing.field_of_view import estimate_air_threshold
from voxgrove._imaging.preprocessing.foreground_mask import detect_background_value
from voxgrove._imaging.preprocessing.normalization import sample_foreground

_TARGET_MEDIAN = 1000.0  # of normalized tissue; gives contrasts of about the same size as in HU
_MAX_AIR_RATIO = 0.2  # of the lower quartile to the 95th percentile, if the former is air


class Channel(NamedTuple):
    """Canonically oriented `voxels` of shape (x, y, z), and the `gain` that normalizes them.

    `sample` has some of the finite values other than `background`, which is NaN if there is none.
    """

    voxels: NDArray[Any]
    gain: float
    sample: NDArray[np.float64]
    background: float

    @classmethod
    def from_voxels(cls, voxels: NDArray[Any], is_absolute: bool, exclude_air: bool) -> Self:
        """Sample `voxels`, and estimate the gain unless `is_absolute`."""
        background = detect_background_value(voxels)
        sample = sample_foreground(voxels, background)
        median = None if is_absolute else estimate_tissue_median(sample, exclude_air)
        return cls(voxels, _TARGET_MEDIAN / median if median else 1.0, sample, background)

    @property
    def is_constant(self) -> bool:
        """Whether all finite voxels have the background value."""
        return not len(self.sample) and not np.isnan(self.background)

    def extract_box(self, start: NDArray[np.intp], stop: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return a box of voxels times `gain`. Out-of-bounds and infinite voxels are NaN."""
        low, high = np.maximum(start, 0), np.minimum(stop, self.voxels.shape)
        values = np.full(stop - start, np.nan)
        values[*map(slice, low - start, high - start)] = self.voxels[*map(slice, low, high)]
        values[np.isinf(values)] = np.nan
        return values * self.gain


def estimate_tissue_median(sample: NDArray[np.float64], exclude_air: bool) -> float | None:
    """Return the median magnitude of the nonzero values in `sample`, or None if there are none."""
    if not len(magnitudes := np.abs(sample[sample != 0])):
        return None
    return float(np.median(_remove_air(magnitudes) if exclude_air else magnitudes))


def _remove_air(magnitudes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the values of a non-empty, positive sample that are brighter than air."""
    # The threshold is relative to the minimum, so that is set to the level of air: 0 without air.
    low, high = np.quantile(magnitudes, [0.25, 0.95])
    air_level = low if low < _MAX_AIR_RATIO * high else 0
    sample = np.pad(magnitudes, (0, len(magnitudes) // 100 + 1)).clip(air_level)
    return magnitudes[magnitudes >= estimate_air_threshold(sample)]
