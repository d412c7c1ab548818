"""Detection of a case that is unlike the training cases, from the range of a few statistics.

The margins are wide. They separate a wrong input from anatomy that a few training cases missed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion

from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.preprocessing.field_of_view import estimate_air_threshold
from voxgrove._imaging.preprocessing.normalization import COLOR, HOUNSFIELD
from voxgrove._imaging.preprocessing.preprocessed_image import PreprocessedImage

_SAMPLE_SIZE = 20_000  # voxels of the regular subgrid on which the statistics are computed
_MIN_VOXELS = 200  # of the subgrid; a statistic of fewer is NaN

MAX_RATIO = 5  # of a length or a standard deviation to the range of the training cases
_MIN_FACTOR_RATIO = 3  # of both the voxel size and the extent, for a training case
# Noise lowers the alignments of all channels, so the limit is relative to the highest one.
_MIN_RELATIVE_ALIGNMENT, _ALIGNMENT_LIMIT_BOUNDS, _MIN_TRAINING_ALIGNMENT = 0.2, (0.03, 0.07), 0.1
_POLARITY_RADIUS = 4  # in voxels
_POLARITY_MARGIN, _POLARITY_SAMPLE_MARGIN = 0.3, 5  # the second is divided by the number of cases
_MIN_POLARITY = 0.4  # a lower magnitude has no reliable sign
_MAX_POLARITY_EXCESS = 2.5  # beyond the margins; a lesion or a crop can cause a smaller one
_VOLUME_MARGIN = 0.5  # divided by the number of cases: brains differ by up to this fraction
_MAX_STRIPPED_AIR_FRACTION = 0.1  # in all training cases
# Air or a skull around a stripped scan exceeds both limits of a pair.
_MAX_AIR_FRACTION, _MAX_AIR_VOLUME_RATIO = 0.3, 1.5
_MAX_SURFACE_OFFSET, _MAX_SKULL_VOLUME_RATIO = 0.4, 1.1


class CaseStatistics(NamedTuple):
    """The statistics of a preprocessed case. NaN marks one that is undefined.

    Attributes
    ----------
    lengths : tuple of 3 floats
        See `compute_lengths`. A wrong spacing changes both of its factors, while another resolution
        or field of view changes only one.
    stds : tuple of n_channels floats
        The standard deviation of the normalized intensities.
    alignments : tuple of n_channels floats
        The highest `compute_alignments` with another channel.
    polarities : tuple of n_channels floats
        See `compute_polarities`.
    surface_means : tuple of n_channels floats
        The mean normalized intensity at the surface of the mask.
    volume, air_fraction : tuple of 1 float
        The size of the mask in mm³, and the fraction of it that is dark in all channels.
    """

    lengths: tuple[float, ...]
    stds: tuple[float, ...]
    alignments: tuple[float, ...]
    polarities: tuple[float, ...]
    surface_means: tuple[float, ...]
    volume: tuple[float, ...]
    air_fraction: tuple[float, ...]

    @classmethod
    def from_image(cls, image: PreprocessedImage) -> Self:
        """Measure a non-empty `image`."""
        shape, n_channels = np.array(image.mask.shape), image.intensities.shape[3]
        step = max(1, round((shape.prod() / _SAMPLE_SIZE) ** (1 / max(1, (shape > 1).sum()))))
        subgrid = (slice(None, None, step),) * 3
        mask, maps = image.mask[subgrid], image.intensities[subgrid]
        interior = binary_erosion(mask, border_value=1)
        values, surface = maps[mask], maps[mask & ~interior]
        stds = alignments = polarities = surface_means = np.full(n_channels, np.nan)
        air_fraction = np.nan
        if len(values) >= _MIN_VOXELS:
            stds = values.std(axis=0)
            air_fraction = (values < list(map(estimate_air_threshold, values.T))).all(1).mean()
        if len(surface) >= _MIN_VOXELS:
            surface_means = surface.mean(axis=0)
        if len(voxels := step * np.argwhere(interior)) >= _MIN_VOXELS:
            neighbors = _sample_neighbors(image.intensities, voxels, _POLARITY_RADIUS)
            polarities = compute_polarities(maps[interior], neighbors[:, :, shape > 1])
            if n_channels > 1:
                gradients = np.subtract(*_sample_neighbors(image.intensities, voxels, 1))
                alignments = compute_alignments(gradients).max(axis=1)
        lengths = compute_lengths(image.grid.source_grid.spacing, image.grid.box_shape)
        volume = np.count_nonzero(image.mask) * image.spacing.prod()
        fields = lengths, stds, alignments, polarities, surface_means, [volume], [air_fraction]
        return cls(*(tuple(map(float, field)) for field in fields))


def compute_lengths(spacing: NDArray[np.float64], shape: Sequence[int]) -> NDArray[np.float64]:
    """Return the geometric mean of the voxel size and the extent along each axis, in mm."""
    return spacing * np.sqrt(shape)


def _sample_neighbors(
    intensities: NDArray[np.float32], voxels: NDArray[np.intp], distance: int
) -> NDArray[np.float32]:
    """Return the values after and before `voxels` (n, 3) on each axis: (2, n, 3, n_channels)."""
    last, offsets = np.array(intensities.shape[:3]) - 1, distance * np.eye(3, dtype=int)
    indices = (voxels[:, None] + np.array([offsets, -offsets])[:, None]).clip(0, last)
    return intensities[*np.moveaxis(indices, 3, 0)]


def compute_polarities(values: NDArray, neighbors: NDArray) -> NDArray[np.float64]:
    """Return a score per channel that is positive for bright details on a darker, flatter image.

    It sums three statistics whose sign an inversion changes: the skewness of `values`
    (n, n_channels), that of their differences from the `neighbors` (2, n, n_axes, n_channels), and
    the correlation of the local mean with the local standard deviation.
    """

    def standardize_columns(array: NDArray) -> NDArray[np.float64]:
        array = array.astype(float).clip(*np.quantile(array, [0.01, 0.99], axis=0))
        return (array - array.mean(axis=0)) / (array.std(axis=0) + 1e-6)

    means, stds = neighbors.mean(axis=(0, 2)), neighbors.std(axis=(0, 2))
    values, details, means, stds = map(standardize_columns, (values, values - means, means, stds))
    return np.mean(
        values * values * values + details * details * details + 2 * means * stds, axis=0
    )


def compute_alignments(gradients: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return how parallel the edges of each two channels are: (n_channels, n_channels).

    This is the correlation of the outer products of normalized `gradients` (n, 3, n_channels), so
    the sign of a contrast is irrelevant. It is about 0 for unrelated images, and 0 on the diagonal.
    """
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    directions = gradients / (np.hypot(norms, 2 * norms.mean(axis=0)) + 1e-12)
    products = directions * np.roll(directions, 1, axis=1)  # xz, yx and zy
    products = (products - products.mean(axis=0)).reshape(-1, gradients.shape[2])
    products /= np.linalg.norm(products, axis=0) + 1e-12
    return products.T @ products * (1 - np.eye(gradients.shape[2], dtype=np.float32))


class TrainingRange(NamedTuple):
    """The minimum and the maximum of each statistic over the training cases."""

    low: CaseStatistics
    high: CaseStatistics

    @classmethod
    def from_cases(cls, cases: Sequence[CaseStatistics]) -> Self:
        """Reduce the statistics of at least one case, ignoring NaN, and add the margins."""
        fields = list(zip(*cases, strict=True))
        low, high = (
            CaseStatistics(*(tuple(ufunc.reduce(field).tolist()) for field in fields))
            for ufunc in (np.fmin, np.fmax)
        )
        volume = high.volume[0] * (1 + _VOLUME_MARGIN / len(cases))
        margin = _POLARITY_MARGIN + _POLARITY_SAMPLE_MARGIN / len(cases)
        low = low._replace(polarities=tuple(value - margin for value in low.polarities))
        high = high._replace(polarities=tuple(value + margin for value in high.polarities))
        return cls(low, high._replace(volume=(volume,)))

    def describe_shifts(
        self, image: PreprocessedImage, channel_names: Sequence[str], is_masked: bool
    ) -> Iterator[str]:
        """Yield a sentence for each way in which `image` is out of range.

        `is_masked` says that the training cases are normalized within a constant background.
        """
        if not image.mask.any():
            if image.n_dims == 3:  # the slices at the ends of a volume may be empty
                yield "All of its channels are constant."
            return
        case = CaseStatistics.from_image(image)
        yield from self._describe_spacing(case, image)
        yield from self._describe_contrast(case, image, channel_names)
        yield from self._describe_polarity(case, image, channel_names)
        if COLOR not in image.scalings:
            yield from self._describe_alignment(case, channel_names)
        if is_masked and self.high.air_fraction[0] < _MAX_STRIPPED_AIR_FRACTION:
            yield from self._describe_masking(case, image.n_dims)

    def _describe_spacing(self, case: CaseStatistics, image: PreprocessedImage) -> Iterator[str]:
        if _exceeds_ratio(case.lengths, self.low.lengths, self.high.lengths).any():
            spacing = image.grid.source_grid.spacing
            yield (
                f"Its spacing of {spacing.round(3).tolist()} mm makes it far larger or "
                "smaller; check the spacing and its unit."
            )

    def _describe_contrast(
        self, case: CaseStatistics, image: PreprocessedImage, channel_names: Sequence[str]
    ) -> Iterator[str]:
        low, high = self.low.stds, self.high.stds
        is_shifted = _exceeds_ratio(case.stds, low, high)
        # `check_units` covers standard units, in which a tile without contrast is valid.
        is_missing = np.equal(case.stds, 0) & ~is_shifted.all()
        is_shifted &= is_missing | [s not in (COLOR, HOUNSFIELD) for s in image.scalings]
        for index in np.flatnonzero(is_shifted).tolist():
            std, name = case.stds[index], channel_names[index]
            yield (
                f"{name!r} has a normalized standard deviation of {std:.2g}, expected "
                f"{low[index]:.2g} to {high[index]:.2g}; it is missing or in other units."
            )

    def _describe_polarity(
        self, case: CaseStatistics, image: PreprocessedImage, channel_names: Sequence[str]
    ) -> Iterator[str]:
        low, high = self.low.polarities, self.high.polarities
        signs = np.sign(np.add(low, high))
        values = signs * case.polarities  # positive for the polarity of the training cases
        excesses = np.minimum(signs * low, signs * high) - values
        # The polarity of a CT crop depends on how much air and bone it includes.
        is_consistent = (values < 0).all() and HOUNSFIELD not in image.scalings
        limit = 0 if is_consistent else _MAX_POLARITY_EXCESS
        for index in np.flatnonzero((values < -_MIN_POLARITY) & (excesses > limit)).tolist():
            yield (
                f"{channel_names[index]!r} has a polarity of {case.polarities[index]:.1f}, "
                f"expected {low[index]:.1f} to {high[index]:.1f}; its contrast is inverted, or "
                "it is another sequence."
            )

    def _describe_alignment(
        self, case: CaseStatistics, channel_names: Sequence[str]
    ) -> Iterator[str]:
        limit = np.clip(_MIN_RELATIVE_ALIGNMENT * max(case.alignments), *_ALIGNMENT_LIMIT_BOUNDS)
        for name, value, std, expected in zip(
            channel_names, case.alignments, case.stds, self.low.alignments, strict=True
        ):
            if std > 0 and expected > _MIN_TRAINING_ALIGNMENT and value < limit:
                yield (
                    f"The edges of {name!r} match those of no other channel (correlation "
                    f"{value:.2f}, expected at least {expected:.2f}); it is another patient's "
                    "image, or is not registered."
                )

    def _describe_masking(self, case: CaseStatistics, n_dims: int) -> Iterator[str]:
        means, max_means = case.surface_means, self.high.surface_means
        volume_ratio = case.volume[0] / self.high.volume[0]
        is_bright = np.subtract(means, max_means) > _MAX_SURFACE_OFFSET
        has_air = case.air_fraction[0] > _MAX_AIR_FRACTION and volume_ratio > _MAX_AIR_VOLUME_RATIO
        has_skull = is_bright.any() and volume_ratio > _MAX_SKULL_VOLUME_RATIO
        # The surface of a stripped brain is dark in some channel; scalp fat is bright in all.
        has_skull |= len(means) > 1 and min(max_means) < 0 < min(means)
        if has_air or (has_skull and n_dims == 3):  # the area of 2D images varies too much
            yield (
                f"Its non-constant region has {volume_ratio:.1f} times the maximum expected "
                "volume, and includes air or a bright outer layer; apply the same masking, such as "
                "skull stripping."
            )


def check_spacings(grids: Sequence[CanonicalGrid], names: Sequence[str]) -> None:
    """Raise ValueError for a training case whose spacing is far from that of the median case.

    A wrong spacing changes both the voxel size and the extent along an axis. Another resolution or
    field of view changes only one of them.
    """
    spacings, shapes = np.array([g.spacing for g in grids]), np.array([g.shape for g in grids])
    logs = np.log([spacings, spacings * shapes])  # (2, n_cases, 3)
    medians = np.quantile(logs, 0.5, axis=1, method="lower", keepdims=True)
    offsets = logs - medians
    is_outlier = (abs(offsets.mean(axis=0)) > np.log(MAX_RATIO)) & (shapes > 1)
    is_outlier &= (abs(offsets) > np.log(_MIN_FACTOR_RATIO)).all(axis=0)
    for index in np.flatnonzero(is_outlier.any(axis=1)).tolist():
        raise ValueError(
            f"{names[index]} has a spacing of {spacings[index].round(3).tolist()} mm, but the "
            f"median is {np.exp(medians[0, 0]).round(3).tolist()} mm, and its extent differs "
            "likewise. Correct its header or pass voxgrove.Volume(array, spacing=...). If the "
            "spacing is correct, resample the cases to a similar spacing."
        )


def _exceeds_ratio(
    values: Sequence[float], low: Sequence[float], high: Sequence[float]
) -> NDArray[np.bool_]:
    return (np.multiply(values, MAX_RATIO) < low) | (np.divide(values, MAX_RATIO) > high)
