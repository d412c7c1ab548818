"""Shape, intensity and texture features of lesions, for classical baseline models."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import marching_cubes, mesh_surface_area, perimeter_crofton
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from voxgrove._imaging.io.readers import IMAGE_SUFFIX
from voxgrove._imaging.preprocessing.normalization import HOUNSFIELD, check_modes
from voxgrove._utils.covariates import Fields, check_identifiers, convert_to_days, fit_encoder
from voxgrove._utils.patients import attach_patients, resolve_groups
from voxgrove._utils.shift import (
    ShiftDetector,
    Statistics,
    compute_magnitudes,
    report_shifts,
    summarize_shifts,
)
from voxgrove._utils.validation import OnShift, check_choice, check_finite
from voxgrove.lesions._base import LesionTransformer, round_significant
from voxgrove.lesions._channel import Channel, estimate_tissue_median
from voxgrove.lesions._lesion import Lesion
from voxgrove.lesions._table import LesionTable, check_target_leakage

_SHAPE_FEATURES = {
    "diameter": lambda lesion: lesion.find_widest_slice()[1],
    "volume": lambda lesion: lesion.volume,
    "compactness": lambda lesion: _compute_compactness(lesion),
}
_INTENSITY_FEATURES = {name: getattr(np, name) for name in ("mean", "std", "min", "median", "max")}
_INTENSITY_FEATURES["energy"] = lambda values: values @ values
_TEXTURE_FEATURES = "nonuniformity", "wavelet_nonuniformity"
_PRESETS = {
    "all": (*_SHAPE_FEATURES, *_INTENSITY_FEATURES, *_TEXTURE_FEATURES),
    "recist": ("diameter",),
    "aerts": ("energy", "compactness", *_TEXTURE_FEATURES),
}

_PUBLISHED_BIN_WIDTH = 25.0  # in HU
_N_GRAY_LEVELS = 32  # of the median training lesion
_MAX_LOG_GAIN_STD = 0.25  # between the scans of a channel that has fixed units
_MAX_SUV = 20  # of the median tissue; MRI has higher values, unless it is already normalized

# The filters of the Coiflet 1 wavelet, in closed form.
_COIFLET = np.array([1, 5, 14, 14, 1, -3]) + np.sqrt(7) * np.array([-1, 1, 2, -2, -1, 1])
_LOW_PASS = _COIFLET[::-1] / (16 * np.sqrt(2))
_HIGH_PASS = _LOW_PASS[::-1] * [-1, 1, -1, 1, -1, 1]
_FILTER_RADIUS = len(_LOW_PASS) // 2
_RUN_DIRECTIONS = [offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]


class LesionFeatures(LesionTransformer):
    """Transform (scan, mask) pairs into shape, intensity and radiomic features of each lesion.

    The features are computed on the voxel grid of the scan, without resampling:

    ========================= ==================================================================
    ``diameter``              RECIST: the longest distance within an axial slice, in mm
    ``volume``                In ml
    ``compactness``           36 pi V² / A³ of the surface mesh; 4 pi A / P² in 2D
    ``mean`` ... ``max``      ``mean``, ``std``, ``min``, ``median``, ``max`` of the intensities
    ``energy``                The sum of the squared intensities
    ``nonuniformity``         Run-length gray-level nonuniformity, averaged over 13 directions
    ``wavelet_nonuniformity`` The same, of the undecimated Coiflet 1 band HLH
    ========================= ==================================================================

    Parameters
    ----------
    features : {"all", "recist", "aerts"} or list of names, default="all"
        "recist" is the diameter. "aerts" is the signature of Aerts et al. 2014: energy,
        compactness and the two nonuniformities.
    bin_width : float or "auto", default="auto"
        The intensity range of one gray level, for the nonuniformities. "auto" is the paper's 25 HU
        for CT. For other channels, it gives the median training lesion about 32 gray levels.
    covariates : bool, default=True
        Whether the covariate fields of a table follow the features. They are encoded as for a deep
        forest: numbers are mean-imputed, text is one-hot encoded, and constant columns are dropped.
    normalize : {"auto", "case", "absolute"} or list of them, default="auto"
        "absolute" keeps the units of the scan. "case" scales each scan to a tissue median of 1000.
        "auto" is "case" if that median varies by over 25% between the training scans, as in MRI,
        except for CT and for a median below 20, as in SUV.
    on_shift : {"raise", "warn", "ignore"}, default="raise"
        What `transform` does if a scan is unlike the training scans: it has other units, a constant
        channel, or a spacing that differs by a factor above 5. A covariate in other units, or with
        many unknown categories, also counts. It can be changed after `fit`.
    allow_training_patients : bool, default=False
        Whether `transform` accepts new lesions of the patients in `fit`. By default it raises
        ValueError, because a test set that was split by row would give a biased score.
    n_jobs : int or None, default=-1
        The number of scans that are read concurrently.

    Attributes
    ----------
    bin_widths_ : list of float
        The bin width of each channel. With "auto", it is fitted only if `features` need it.
    covariates_ : CovariateEncoder
        Its `encodings` has the mean or the sorted categories of each covariate. The output column
        ``sex_0`` indicates the first category of ``sex``.
    protocol_ : Preprocessor
        The dimensionality and channels of the scans, and which channels have an absolute scale.
    """

    def __init__(
        self,
        features: str | Sequence[str] = "all",
        *,
        bin_width: float | str = "auto",
        covariates: bool = True,
        normalize: Any = "auto",
        on_shift: OnShift = "raise",
        allow_training_patients: bool = False,
        n_jobs: int | None = -1,
    ) -> None:
        self.features = features
        self.bin_width = bin_width
        self.covariates = covariates
        self.normalize = normalize
        self.on_shift = on_shift
        self.allow_training_patients = allow_training_patients
        self.n_jobs = n_jobs

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_scalar(self.covariates, "covariates", (bool, np.bool_))
        if self.bin_width != "auto":
            check_finite(self.bin_width, "bin_width", allow_zero=False)
        for name in self._list_features() or [""]:
            check_choice(name, "features", [*_PRESETS, *_PRESETS["all"]])

    def _resolve_normalization(self) -> Any:
        # `_fit_scalings` then removes the fixed scaling of the channels with arbitrary units.
        if isinstance(self.normalize, list | tuple):
            return ["absolute" if mode == "auto" else mode for mode in self.normalize]
        return "absolute" if self.normalize == "auto" else self.normalize

    def _fit_lesions(self, table: LesionTable, sample_groups: list[list[int]], y: Any) -> None:
        covariates = table.covariates if self.covariates else {}
        check_target_leakage(covariates, y)
        fields = _convert_to_fields(covariates)
        groups = resolve_groups(table.resolve_patients())
        check_identifiers(fields)
        self.covariates_ = fit_encoder(fields, len(groups), IMAGE_SUFFIX, groups)
        self._covariate_detector: ShiftDetector | None = None
        if statistics := self._compute_covariate_statistics(fields, len(groups)):
            self._covariate_detector = ShiftDetector.fit(statistics, len(np.unique(groups)))
        self._fit_scalings(table, sample_groups)
        self._fit_bin_widths(table, sample_groups)

    def _fit_scalings(self, table: LesionTable, sample_groups: list[list[int]]) -> None:
        """Resolve ``normalize="auto"`` to "case" for each channel with arbitrary units."""
        scalings = list(self.protocol_.scalings)
        modes = check_modes(self.normalize, len(scalings))
        indices = [
            i for i, mode in enumerate(modes) if mode == "auto" and scalings[i] != HOUNSFIELD
        ]
        if not (indices and self._needs_intensities()):
            return
        first_rows = [rows[:1] for rows in sample_groups]
        medians = self._map_lesions(table, _measure_tissue_medians, first_rows, check_scans=False)
        for index in indices:
            values = [value for row in medians if (value := row[index])]
            if values and np.median(values) > _MAX_SUV and np.log(values).std() > _MAX_LOG_GAIN_STD:
                scalings[index] = None
        self.protocol_ = replace(self.protocol_, scalings=tuple(scalings))

    def _fit_bin_widths(self, table: LesionTable, sample_groups: list[list[int]]) -> None:
        is_auto, scalings = self.bin_width == "auto", self.protocol_.scalings
        self.bin_widths_ = [_PUBLISHED_BIN_WIDTH if is_auto else float(self.bin_width)] * len(
            scalings
        )
        indices = [index for index, scaling in enumerate(scalings) if scaling != HOUNSFIELD]
        if is_auto and indices and set(self._list_features()) & set(_TEXTURE_FEATURES):
            ranges = np.array(
                self._map_lesions(
                    table, _measure_intensity_ranges, sample_groups, check_scans=False
                )
            )
            for index in indices:
                if len(nonzero_ranges := ranges[ranges[:, index] > 0, index]):
                    self.bin_widths_[index] = round_significant(
                        np.median(nonzero_ranges) / _N_GRAY_LEVELS
                    )

    def _list_features(self) -> list[str]:
        items: Any = self.features if isinstance(self.features, list | tuple) else [self.features]
        return list(dict.fromkeys(name for item in items for name in _PRESETS.get(item, [item])))

    def _needs_intensities(self) -> bool:
        return not set(self._list_features()) <= set(_SHAPE_FEATURES)

    def _list_columns(self) -> list[tuple[str, int]]:
        """Return the feature name and the channel index of each output column."""
        return [
            (name, index)
            for name in self._list_features()
            for index in range(1 if name in _SHAPE_FEATURES else self.protocol_.n_channels)
        ]

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the column names: ``"<channel>: <feature>"`` for one of several channels."""
        check_is_fitted(self)
        channels = self.protocol_.channel_names
        names = [
            name if name in _SHAPE_FEATURES or len(channels) == 1 else f"{channels[index]}: {name}"
            for name, index in self._list_columns()
        ]
        return np.array(names + self.covariates_.list_columns(), dtype=object)

    def transform(self, X: Any) -> NDArray[np.float64]:
        """Return the features, then the covariates of `fit`, of shape (n_samples, n_columns).

        The array also has the patient of each row, which deep forests and `compare` use.
        """
        table = self._validate_table(X)
        covariates = self._encode_covariates(table)
        rows = self._map_lesions(table, self._compute_row, read_channels=self._needs_intensities())
        features = np.column_stack((np.array(rows, dtype=np.float64), covariates))
        return attach_patients(features, table.resolve_patients())

    def _encode_covariates(self, table: LesionTable) -> NDArray[np.float64]:
        encoder, n_rows = self.covariates_, len(table.scans)
        covariates = {n: v for n, v in table.covariates.items() if str(n) in encoder.encodings}
        encoder.check_names(fields := _convert_to_fields(covariates))
        if fields and self.on_shift != "ignore":
            n_patients = len(np.unique(resolve_groups(table.resolve_patients())))
            shifts = encoder.describe_shifts(fields, n_rows / n_patients)
            if detector := self._covariate_detector:
                shifts += detector.describe_shifts(
                    self._compute_covariate_statistics(fields, n_rows)
                )
            report_shifts(summarize_shifts(shifts), self.on_shift)
        return encoder.encode(fields, n_rows)

    def _compute_covariate_statistics(self, fields: Fields, n_rows: int) -> list[Statistics]:
        numbers = self.covariates_.select_numbers(fields)
        return [compute_magnitudes(numbers, np.empty((n_rows, 0)))] if numbers else []

    def _compute_row(self, channels: list[Channel], lesion: Lesion) -> list[float]:
        columns = self._list_columns()
        return [self._compute_feature(name, channels, index, lesion) for name, index in columns]

    def _compute_feature(
        self, name: str, channels: list[Channel], index: int, lesion: Lesion
    ) -> float:
        if name in _SHAPE_FEATURES:
            return _SHAPE_FEATURES[name](lesion)
        channel, bin_width = channels[index], self.bin_widths_[index]
        values = channel.extract_box(lesion.start, lesion.stop)
        valid_mask = lesion.mask & ~np.isnan(values)
        if name in _INTENSITY_FEATURES:
            return _INTENSITY_FEATURES[name](values[valid_mask])
        if name == "wavelet_nonuniformity":
            values = _compute_wavelet_hlh(channel, lesion)
        # Round first, or floating-point errors would split a constant lesion into two gray levels.
        return _compute_nonuniformity(np.floor((values / bin_width).round(6)), valid_mask)


def _convert_to_fields(covariates: dict[Any, Any]) -> Fields:
    return {str(name): convert_to_days(pd.Series(values)) for name, values in covariates.items()}


def _measure_tissue_medians(channels: list[Channel], _: Lesion) -> list[float | None]:
    return [estimate_tissue_median(channel.sample, exclude_air=True) for channel in channels]


def _measure_intensity_ranges(channels: list[Channel], lesion: Lesion) -> list[float]:
    """Return the range of the central 99% of the intensities in `lesion`, for each channel."""
    samples = (channel.extract_box(lesion.start, lesion.stop)[lesion.mask] for channel in channels)
    return [float(np.ptp(np.nanquantile(sample, [0.005, 0.995]))) for sample in samples]


def _compute_compactness(lesion: Lesion) -> float:
    if lesion.n_dims == 2:
        aspect = lesion.grid.spacing[:2] / lesion.grid.spacing[:2].min()
        plane = ndimage.zoom(lesion.mask[..., 0], aspect, order=0, mode="nearest", grid_mode=True)
        return float(4 * np.pi * plane.sum() / perimeter_crofton(plane) ** 2)
    vertices, faces, _, _ = marching_cubes(np.pad(lesion.mask, 1), 0.5, method="lorensen")
    vertices = vertices @ lesion.grid.affine[:3, :3].T
    volume = np.linalg.det(vertices[faces]).sum() / 6
    return float(36 * np.pi * volume**2 / mesh_surface_area(vertices, faces) ** 3)


def _compute_wavelet_hlh(channel: Channel, lesion: Lesion) -> NDArray[np.float64]:
    """Filter the bounding box of `lesion`: high-pass along x and z, and low-pass along y."""
    start = np.maximum(lesion.start - _FILTER_RADIUS, 0)
    stop = np.minimum(lesion.stop + _FILTER_RADIUS, lesion.grid.shape)
    values = channel.extract_box(start, stop)
    values = np.nan_to_num(values, nan=np.nanmedian(values))
    for axis, weights in enumerate((_HIGH_PASS, _LOW_PASS, _HIGH_PASS)):
        if lesion.grid.shape[axis] > 1:
            values = ndimage.convolve1d(values, weights, axis)
    return values[*map(slice, lesion.start - start, lesion.stop - start)]


def _compute_nonuniformity(gray_levels: NDArray[np.float64], mask: NDArray[np.bool_]) -> float:
    """Return sum(n_runs**2) / sum(n_runs) over the gray levels, averaged over the directions."""
    padded = np.pad(np.where(mask, gray_levels, np.nan), 1, constant_values=np.nan)
    voxel_indices = np.flatnonzero(np.pad(mask, 1))
    voxel_levels = padded.ravel()[voxel_indices]
    level_indices = np.unique(voxel_levels, return_inverse=True)[1]
    strides = np.array([padded[0].size, padded.shape[2], 1])
    nonuniformities = []
    for offset in _RUN_DIRECTIONS:
        if offset[2] == 0 or mask.shape[2] > 1:  # a single slice has four directions
            is_run_start = padded.ravel()[voxel_indices - strides @ offset] != voxel_levels
            n_runs = np.bincount(level_indices[is_run_start])
            nonuniformities.append(n_runs @ n_runs / n_runs.sum())
    return float(np.mean(nonuniformities))
