"""Crops of a fixed physical size, centered on lesions."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import check_scalar

from voxgrove._imaging import to_object_array
from voxgrove._imaging.preprocessing.normalization import HOUNSFIELD
from voxgrove._utils.patients import attach_patients
from voxgrove._utils.validation import OnShift, check_choice, check_finite
from voxgrove.lesions._base import LesionTransformer, round_significant
from voxgrove.lesions._channel import Channel
from voxgrove.lesions._lesion import Lesion
from voxgrove.lesions._table import LesionTable, check_target_leakage

WINDOWS = {"lung": (-1350, 150), "soft tissue": (-160, 240), "liver": (-25, 175), "brain": (0, 80)}
_DEFAULT_CT_WINDOW = -1000, 1000  # HU: from air to dense bone
# The spatial axes of each plane of a crop.
_AXES_BY_MODE = {"2d": [[0, 1]], "2.5d": [[0, 1], [0, 2], [1, 2]], "3d": [[0, 1, 2]]}
_PUBLISHED_EXTENT_MM = 80.0


class LesionCropper(LesionTransformer):
    """Transform (scan, mask) pairs into fixed-size crops for the deep forests.

    As in Katzmann et al. 2020, a crop is the masked lesion in 64 x 64 pixels, at the axial slice
    with its largest diameter, centered on its centroid in that slice. For any storage orientation,
    ``imshow`` displays a crop upright, with the subject's left on the left.
    The last axis of a 3D crop points in the superior direction.

    Parameters
    ----------
    size : int, default=64
        The edge length of a crop, in pixels.
    extent : float or "auto", default="auto"
        The edge length of a crop, in mm. "auto" is the paper's 80 mm, enlarged until the training
        lesions fit, except for outliers, and reduced if they would fill less than a quarter of it.
    mode : {"2d", "2.5d", "3d"}, default="2d"
        The axial plane; the axial, coronal and sagittal planes as three channels; or a cube.
    masked : bool, default=True
        Whether to set the pixels outside the lesion to the background value.
    window : str or (float, float), optional
        The intensity range to which scans are clipped: (min, max), or for CT "lung", "soft tissue",
        "liver" or "brain". The minimum is also the background value. By default, CT is clipped to
        (-1000, 1000) HU, and other scans have a background value of 0.
    normalize : {"auto", "case", "absolute"} or list of them, default="auto"
        "case" scales a channel to a tissue median of 1000 in each scan, as MRI requires. "absolute"
        keeps its values. "auto" is "absolute" for CT, for color images whose brightness varies
        little between the training scans, and if `window` is set.
    on_shift : {"raise", "warn", "ignore"}, default="raise"
        What `transform` does if a scan is unlike the training scans: it has other units, a constant
        channel, or a spacing that differs by a factor above 5. It can be changed after `fit`.
    allow_training_patients : bool, default=False
        Whether `transform` accepts new lesions of the patients in `fit`. By default it raises
        ValueError, because a test set that was split by row would give a biased score.
    n_jobs : int or None, default=-1
        The number of scans that are read concurrently.

    Attributes
    ----------
    extent_ : float
        The edge length of a crop, in mm.
    protocol_ : Preprocessor
        The dimensionality and channels of the scans, and which channels have an absolute scale.
    """

    def __init__(
        self,
        size: int = 64,
        *,
        extent: float | str = "auto",
        mode: str = "2d",
        masked: bool = True,
        window: str | tuple[float, float] | None = None,
        normalize: Any = "auto",
        on_shift: OnShift = "raise",
        allow_training_patients: bool = False,
        n_jobs: int | None = -1,
    ) -> None:
        self.size = size
        self.extent = extent
        self.mode = mode
        self.masked = masked
        self.window = window
        self.normalize = normalize
        self.on_shift = on_shift
        self.allow_training_patients = allow_training_patients
        self.n_jobs = n_jobs

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice(self.mode, "mode", _AXES_BY_MODE)
        max_size = 256 if self.mode == "3d" else 4096
        check_scalar(self.size, "size", Integral, min_val=5, max_val=max_size)
        if self.extent != "auto":
            check_finite(self.extent, "extent", allow_zero=False)
        check_scalar(self.masked, "masked", (bool, np.bool_))
        window = self.window
        if isinstance(window, str):
            check_choice(window, "window", WINDOWS)
        elif not (window is None or (np.shape(window) == (2,) and -np.inf < window[0] < window[1])):
            raise ValueError(f"window must be (min, max) with -inf < min < max; got {window!r}.")

    def _resolve_normalization(self) -> Any:
        is_absolute = self.window is not None and self.normalize == "auto"
        return "absolute" if is_absolute else self.normalize

    def _fit_lesions(self, table: LesionTable, sample_groups: list[list[int]], y: Any) -> None:
        check_target_leakage(table.covariates, y)
        if self.extent != "auto":
            self.extent_ = float(self.extent)
            return
        extents = self._map_lesions(
            table, self._measure_extent, read_channels=False, check_scans=False
        )
        # Leave a margin for larger test lesions. An outlier must not reduce the resolution of all.
        required = min(1.15 * max(extents), 1.6 * float(np.quantile(extents, 0.9)))
        self.extent_ = round_significant(np.clip(_PUBLISHED_EXTENT_MM, required, 4 * required))

    def _measure_extent(self, _: list[Channel], lesion: Lesion) -> float:
        """Return the edge length in mm of the smallest crop that does not truncate `lesion`."""
        center = lesion.find_center()
        radii = np.maximum(center - lesion.start + 0.5, lesion.stop - 0.5 - center)
        n_axes = 2 if self.mode == "2d" else 3
        return float(2 * (radii * lesion.grid.spacing)[:n_axes].max())

    def transform(self, X: Any) -> Any:
        """Crop each lesion.

        Returns
        -------
        float32 ndarray of shape (n_samples, size, size[, size][, n_channels])
            The channel axis exists for several channels or planes. The array also has the patient
            of each row, which deep forests and `compare` use. If X has covariate fields, the
            result is a table of the same type, with these fields, the patient columns, and the
            crops as "image". A default patient ID is replaced by the path or a hash of the scan.
        """
        table = self._validate_table(X)
        crops = np.array(self._map_lesions(table, self._crop_lesion))
        resolved_ids = table.resolve_patients()
        # From the shape alone, a forest would take more than four channels for a spatial axis.
        has_channels = crops.ndim - 1 > len(_AXES_BY_MODE[self.mode][0])
        attrs = {"channels_last_shape": crops.shape[1:]} if has_channels else {}
        if not (names := list(table.covariates)):
            return attach_patients(crops, resolved_ids, **attrs)
        patients = {name: resolved_ids[name].to_numpy() for name in table.patients or resolved_ids}
        if isinstance(X, pd.DataFrame):
            frame = X[names].assign(**patients, image=to_object_array(list(crops)))
            frame.attrs = attrs
            return frame
        columns = {"image": crops, **table.covariates, **patients}
        result = np.empty(len(crops), [(n, c.dtype, c.shape[1:]) for n, c in columns.items()])
        for name, column in columns.items():
            result[name] = column
        return result

    def _crop_lesion(self, channels: list[Channel], lesion: Lesion) -> NDArray[np.float32]:
        if lesion.n_dims == 2 and self.mode != "2d":
            raise ValueError(f"mode={self.mode!r} requires 3D scans; got a 2D scan.")
        center = lesion.find_center()
        window = WINDOWS[self.window] if isinstance(self.window, str) else self.window
        ct_window = _DEFAULT_CT_WINDOW if window is None else window
        windows = [ct_window if s == HOUNSFIELD else window for s in self.protocol_.scalings]
        planes = [
            self._resample_channel(channel, lesion, center, axes, channel_window)
            for axes in _AXES_BY_MODE[self.mode]
            for channel, channel_window in zip(channels, windows, strict=True)
        ]
        crop = np.stack(planes, axis=-1, dtype=np.float32).swapaxes(0, 1)[::-1]
        return crop if crop.shape[-1] > 1 else crop[..., 0]

    def _resample_channel(
        self,
        channel: Channel,
        lesion: Lesion,
        center: NDArray[np.float64],
        axes: list[int],
        window: tuple[float, float] | None,
    ) -> NDArray[np.float64]:
        """Resample the plane or cube that spans `axes` around `center`, in voxel coordinates."""
        is_spanned = np.isin(range(3), axes)
        steps = np.where(is_spanned, self.extent_ / self.size / lesion.grid.spacing, 1)
        radius = is_spanned * (steps * self.size / 2) + np.maximum(steps, 1)
        limits: Any = (lesion.start, lesion.stop) if self.masked else (0, lesion.grid.shape)
        start, stop = np.rint([center - radius, center + radius + 1]).clip(*limits).astype(int)

        background = 0.0 if window is None else window[0]
        values = channel.extract_box(start, stop)
        values = np.nan_to_num((values if window is None else values.clip(*window)) - background)
        if self.masked:
            values *= lesion.mask[*map(slice, start - lesion.start, stop - lesion.start)]
        for axis in range(3):  # each tensordot moves the first axis to the end
            n_pixels = self.size if is_spanned[axis] else 1
            positions = center[axis] + steps[axis] * (np.arange(n_pixels) - (n_pixels - 1) / 2)
            weights = _compute_triangle_weights(positions, steps[axis], start[axis], stop[axis])
            values = np.tensordot(values, weights, (0, 1))
        return values.reshape((self.size,) * len(axes)) + background


def _compute_triangle_weights(
    positions: NDArray[np.float64], step: float, start: int, stop: int
) -> NDArray[np.float64]:
    """Return the weights of the voxels `start` to `stop`, of shape (n_positions, n_voxels).

    This is linear interpolation. If `step` > 1, the kernel is widened so that no voxel is skipped.
    """
    width = max(step, 1)
    support = np.floor(positions)[:, None] + np.arange(-np.ceil(width), np.ceil(width) + 1)
    totals = (1 - np.abs(positions[:, None] - support) / width).clip(0).sum(axis=1, keepdims=True)
    return (1 - np.abs(positions[:, None] - np.arange(start, stop)) / width).clip(0) / totals
