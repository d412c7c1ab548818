"""Fitting the preprocessing parameters to the training cases, and applying them to a case."""

import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from math import prod
from operator import ior
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging.case import (
    as_cases,
    check_labels_not_in_case,
    format_case_name,
    format_default_channel_name,
    get_orientation_warnings,
    has_default_names,
    open_case,
    resolve_channel_names,
)
from voxgrove._imaging.case_names import check_case_order
from voxgrove._imaging.geometry.bounding_box import compute_bounding_box
from voxgrove._imaging.geometry.canonical_grid import ReferenceAxes
from voxgrove._imaging.geometry.reference_axes import estimate_reference_axes
from voxgrove._imaging.geometry.resampling import SPACING_TOLERANCE, WorkingGrid
from voxgrove._imaging.image import Image, check_size
from voxgrove._imaging.label_checks import is_derived_from_labels
from voxgrove._imaging.label_grid import check_same_grid, get_header
from voxgrove._imaging.label_map import open_case_labels, read_values
from voxgrove._imaging.preprocessing import foreground_mask, normalization
from voxgrove._imaging.preprocessing.bias_field import can_estimate_bias_field, remove_bias_field
from voxgrove._imaging.preprocessing.field_of_view import crop_margins
from voxgrove._imaging.preprocessing.imputation import impute_missing_values
from voxgrove._imaging.preprocessing.input_shift import check_spacings
from voxgrove._imaging.preprocessing.normalization import Scaling, normalize_channels
from voxgrove._imaging.preprocessing.preprocessed_image import PreprocessedImage
from voxgrove._utils.executors import ThreadExecutor

# `fit` reads the voxels of as many cases as both limits allow, and of at least one.
_MAX_SAMPLED_CASES, _MAX_SAMPLED_VALUES = 8, 30_000_000
_MAX_SAMPLED_COLOR_CASES = 48  # 2D images are cheap, and a few slices do not show the gain


@dataclass(frozen=True)
class Preprocessor:
    """The preprocessing parameters that all cases of a model share. Contains no patient data.

    Attributes
    ----------
    n_dims : {2, 3}
    channel_names : tuple of str
        From a loader, dict keys or file names; otherwise "channel 0", "channel 1" and so on.
    spacing : tuple of 3 floats
        The median voxel size of the training cases along each canonical axis, in mm.
    has_geometry : bool
        False if the training cases have no affine.
    scalings : tuple of Scaling or None
        For each channel, its fixed scaling, or None if it is estimated per case.
    mask_background : bool
        Whether the mask excludes a constant background.
    expects_constant_background : bool
        Whether all sampled training cases have a constant background.
    reference_axes : ReferenceAxes or None
        The mean orientation of thick-slice training cases, which defines the canonical axes in
        `load_case`. None means RAS+.
    impute_missing : bool
        Whether non-finite values are interpolated from their neighbors before masking.
    bias_channels : tuple of int
        The channels from which a bias field is removed.
    feature_scale : int
        The unit of a segmenter's feature radii and supervoxel widths, in minimum spacings.
    min_extent : tuple of 3 floats, or empty
        The smallest field of view of the training cases along each canonical axis, in mm. With
        `mask_background`, replicated edges and air are cropped down to it. Empty disables that.
    """

    n_dims: int
    channel_names: tuple[str, ...]
    spacing: tuple[float, ...]
    has_geometry: bool
    scalings: tuple[Scaling | None, ...]
    mask_background: bool = True
    expects_constant_background: bool = False
    reference_axes: ReferenceAxes | None = None
    impute_missing: bool = False
    bias_channels: tuple[int, ...] = ()
    feature_scale: int = 1
    min_extent: tuple[float, ...] = ()

    @property
    def n_channels(self) -> int:
        """The number of channels per case."""
        return len(self.channel_names)

    @property
    def normalizes_within_mask(self) -> bool:
        """Whether the normalization depends on a constant background like that of training."""
        return self.expects_constant_background and None in self.scalings

    @classmethod
    def fit(cls, X: Any, y: Any, normalize: Any = "auto", n_dims: int = 3) -> Self:
        """Validate the headers of all training cases and label maps, and fit the parameters.

        Parameters
        ----------
        X : sequence of cases
        y : sequence of label maps, or None
        normalize : {"auto", "case", "absolute"}, or a list with one of these per channel
            "auto" means "absolute" for CT and evenly exposed color images, otherwise "case".
        n_dims : {2, 3}
            The number of spatial axes if `y` is None. Otherwise it is inferred from `y`.
        """
        X = as_cases(X)
        names = [format_case_name(case, index) for index, case in enumerate(X)]
        y = [] if y is None else as_cases(y, "y")
        check_case_order(X, y, "X", "y")
        label_maps = _open_label_maps(X, y, names) if y else []
        for case, label_map, name in zip(X, y, names, strict=False):
            check_labels_not_in_case(case, label_map, name)
        n_dims = label_maps[0].n_dims if label_maps else n_dims
        channel_names = resolve_channel_names(X)
        cases = [
            [image.release_headers() for image in open_case(case, name, n_dims, channel_names)]
            for case, name in zip(X, names, strict=True)
        ]

        n_channels = len(channel_names) or _infer_channel_count(cases)
        cases = [_match_channel_count(images, n_channels) for images in cases]

        label_grids = [
            check_same_grid(labels, "its image", image.grid, image.input_type, get_header(image))
            for labels, (image, *_) in zip(label_maps, cases, strict=False)
        ]
        channel_names = channel_names or tuple(map(format_default_channel_name, range(n_channels)))
        has_geometry = any(images[0].affine is not None for images in cases)
        for images, name in zip(cases, names, strict=True):
            _check_case(images, name, channel_names, has_geometry)
        modes = normalization.check_modes(normalize, n_channels)

        axes = estimate_reference_axes([images[0].grid for images in cases])
        grids = [replace(images[0], reference_axes=axes).grid for images in cases]

        order = _sort_by_checksum(cases)
        sample = _limit_sample(cases, order[:_MAX_SAMPLED_CASES])

        @lru_cache(len(sample))
        def read_case(index: int) -> list[NDArray]:
            return [image.read_intensities() for image in cases[index]]

        if label_maps:
            check_spacings(grids, names)
            read_values(label_maps[order[0]])  # raises if y contains intensity images
        arrays = list(map(read_case, sample))
        is_color = n_dims == 2 and n_channels in (3, 4)
        is_color &= all(len(images) == 1 and images[0].dtype == np.uint8 for images in arrays)
        if is_color and "auto" in modes:
            indices = _limit_sample(cases, order[:_MAX_SAMPLED_COLOR_CASES])
            color_images = (read_case(i)[0] for i in indices if len(cases[i]) == 1)
            is_color = normalization.has_stable_gain(color_images)
        scalings, has_background, bias_channels = _estimate_scalings(arrays, modes, is_color)
        if label_maps and n_channels > 1:
            labeled_cases = (
                (cases[i], read_case(i), label_grids[i].orient(read_values(label_maps[i])))
                for i in order
            )
            _check_no_channel_is_target(labeled_cases, channel_names)
        spacing = tuple(np.median([grid.spacing for grid in grids], 0).tolist())
        min_extent = tuple(np.min([grid.spacing * grid.shape for grid in grids], 0).tolist())
        return cls(
            n_dims,
            channel_names,
            spacing,
            has_geometry,
            scalings,
            expects_constant_background=has_background,
            reference_axes=axes,
            impute_missing=True,
            bias_channels=bias_channels,
            min_extent=min_extent,
        )

    def validate_case(self, case: Any, name: str) -> list[Image]:
        """Check that the headers of a case match the fitted parameters, and return its images."""
        images = open_case(case, name, self.n_dims, self.channel_names)
        images = _match_channel_count(images, self.n_channels)
        _check_case(images, name, self.channel_names, self.has_geometry)
        grid = images[0].grid
        if not self.has_geometry and (
            (grid.axes, grid.axis_signs) != ((0, 1, 2), (1, 1, 1))
            or np.abs(grid.spacing - 1).max() > SPACING_TOLERANCE
        ):
            raise ValueError(
                f"{name} has a spacing other than 1 mm or an orientation other than RAS, but the "
                "model was fitted on arrays without an affine. Pass an array with the layout of "
                "the training arrays, or fit on files or voxgrove.Volume objects."
            )
        return images

    def load_case(self, case: Any, name: str, n_threads: int = 1) -> PreprocessedImage:
        """Validate, read, crop, normalize and resample a case. `name` identifies it in messages."""
        images = self.validate_case(case, name)
        images = [replace(image, reference_axes=self.reference_axes) for image in images]
        first, source_grid = images[0], images[0].grid
        full_box = tuple(slice(0, length) for length in source_grid.shape)
        full_shape = WorkingGrid.from_spacing(source_grid, full_box, self.spacing).shape
        hint = f" Its spacing is {source_grid.spacing.round(3).tolist()} mm; check the units."
        check_size(full_shape, self.n_channels, f"At the model's spacing, {name}", hint)

        messages = get_orientation_warnings(images)
        read_and_mask = partial(_read_and_mask, first, self.impute_missing)
        results = ThreadExecutor(n_threads).map(read_and_mask, images)
        arrays, backgrounds, masks, imputed_counts = zip(*results, strict=True)
        if n_imputed := sum(imputed_counts):
            messages.append(
                f"{name} is missing {n_imputed} values (NaN or infinite). They are interpolated "
                "from their neighbors."
            )
        foreground = reduce(ior, masks)
        channels = [channel for array in arrays for channel in np.moveaxis(array, 3, 0)]
        box = compute_bounding_box(foreground)
        if box is None:
            messages.append(f"{name} is a constant image; all voxels are treated as background.")
            box, box_mask = (slice(0, 1),) * 3, np.zeros((1, 1, 1), dtype=bool)
        elif self.mask_background:
            if self.min_extent:
                min_shape = np.rint(self.min_extent / source_grid.spacing).astype(int).tolist()
                box = crop_margins(channels, np.concatenate(backgrounds).tolist(), box, min_shape)
            box_mask = foreground_mask.fill_holes(foreground[box])
        else:
            box, box_mask = full_box, np.ones(foreground.shape, bool)

        channels = [channel[box] for channel in channels]
        if indices := list(self.bias_channels):
            selected = [channels[index] for index in indices]
            origins = np.concatenate(backgrounds)[indices]
            corrected = remove_bias_field(selected, origins, box_mask, n_threads)
            for index, channel in zip(indices, corrected, strict=True):
                channels[index] = channel
        scalings, unit_warnings = self._resolve_scalings(channels, backgrounds, name)
        messages += unit_warnings
        intensities, n_missing = normalize_channels(channels, scalings, box_mask, n_threads)
        if n_missing and self.mask_background:  # otherwise they may be background voxels
            messages.append(
                f"{name} is missing {n_missing} values inside the foreground mask (NaN, infinite "
                "or outside a channel's field of view). They are set to the channel's center value."
            )
        grid = WorkingGrid.from_spacing(source_grid, box, self.spacing)
        intensities, mask = grid.resample_from_box(intensities), grid.resample_from_box(box_mask)
        if grid.is_resampled:
            intensities[~mask] = 0
        image = PreprocessedImage(
            name=name,
            intensities=intensities,
            mask=mask,
            grid=grid,
            box_mask=box_mask,
            scalings=tuple(scalings),
            n_dims=self.n_dims,
            input_type=first.input_type,
            stored_affine=getattr(first.source, "affine", first.affine),
            header=getattr(first.source, "header", None),
            warning_messages=tuple(messages),
        )
        image.warn()
        return image

    def _resolve_scalings(
        self, channels: list[NDArray], backgrounds: tuple[list[float], ...], name: str
    ) -> tuple[list[Scaling], list[str]]:
        """Return the fixed or per-case scaling of each channel, and any warning messages."""
        scalings, messages = [], []
        for index, background in enumerate(np.concatenate(backgrounds).tolist()):
            sample = normalization.sample_foreground(channels[index], background)
            if scaling := self.scalings[index]:
                channel_name = f"{self.channel_names[index]!r} of {name}"
                messages += normalization.check_units(sample, background, scaling, channel_name)
            scalings.append(scaling or normalization.estimate_robust_scaling(sample, background))
        return scalings, messages


def _read_and_mask(
    reference: Image, impute_missing: bool, image: Image
) -> tuple[NDArray, list[float], NDArray, int]:
    """Read `image` on `reference.grid`.

    Return its voxels, background values, foreground mask and number of imputed values.
    """
    voxels = image.read_intensities()
    channels = np.moveaxis(voxels, 3, 0)
    for index, channel in enumerate(channels):
        # Start at the central plane, which almost always contains a finite value.
        center = len(channel) // 2
        if not any(np.isfinite(channel[x - center]).any() for x in range(len(channel))):
            name = image.name if len(channels) == 1 else f"Channel {index} of {image.name}"
            raise ValueError(f"{name} contains only NaN or infinity; expected finite values.")
    voxels, n_imputed = impute_missing_values(voxels) if impute_missing else (voxels, 0)
    backgrounds = list(map(foreground_mask.detect_background_value, np.moveaxis(voxels, 3, 0)))
    voxels = reference.grid.resample_from(voxels, image.grid)
    return (
        voxels,
        backgrounds,
        foreground_mask.compute_foreground_mask(voxels, backgrounds),
        n_imputed,
    )


def _open_label_maps(X: list[Any], y: list[Any], names: list[str]) -> list[Image]:
    if len(y) != len(names):
        raise ValueError(
            f"X has {len(names)} cases, but y has {len(y)} label maps. Pass the channels of each "
            "case as a nested list."
        )
    label_maps = list(map(open_case_labels, X, y, (f"the label map of {n}" for n in names)))
    for labels in label_maps:
        if labels.n_dims != (n_dims := label_maps[0].n_dims):
            raise ValueError(f"{labels.name} is {labels.n_dims}D; expected {n_dims}D as in y[0].")
    return label_maps


def _infer_channel_count(cases: list[list[Image]]) -> int:
    """Return the first case's count. It includes alpha if all cases have it and one measures it."""
    n_first = sum(image.n_channels for image in cases[0])
    counts = {sum(image.n_channels for image in images) for images in cases}
    for count in sorted(counts, reverse=True) if len(counts) > 1 else ():
        matched = (_match_channel_count(images, count) for images in cases)
        if all(sum(image.n_channels for image in images) == count for images in matched):
            return count
    return n_first


def _match_channel_count(images: list[Image], n_channels: int) -> list[Image]:
    """Keep or drop the samples that may be alpha, if that gives the case `n_channels` channels."""
    if sum(image.n_channels for image in images) == n_channels:
        return images
    return [image.match_channel_count(n_channels // len(images)) for image in images]


def _check_case(
    images: list[Image], name: str, channel_names: tuple[str, ...], has_geometry: bool
) -> None:
    n_channels = sum(image.n_channels for image in images)
    if n_channels != len(channel_names):
        name_list = "" if has_default_names(channel_names) else f" ({', '.join(channel_names)})"
        raise ValueError(
            f"{name} has {n_channels} channel(s); expected {len(channel_names)}{name_list}. Pass "
            "channels on the last axis of an array, or as one list or directory per case."
        )
    if has_geometry and images[0].affine is None:
        raise ValueError(
            f"{name} is an array without an affine, but the model requires spacing and "
            "orientation. Pass a path, a nibabel image or voxgrove.Volume(array, affine=...)."
        )


def _sort_by_checksum(cases: list[list[Image]]) -> list[int]:
    """Return the indices of `cases`, in an order that depends only on the cases themselves."""

    def compute_checksum(index: int) -> int:
        image = cases[index][0]
        if image.path:
            return zlib.crc32(os.fsencode(os.path.basename(image.path)))
        slices = tuple(slice(None, None, max(1, length // 8)) for length in image.grid.shape)
        return zlib.crc32(image.grid.orient(image.read())[slices][..., 0].tobytes())

    return sorted(range(len(cases)), key=compute_checksum)


def _limit_sample(cases: list[list[Image]], indices: list[int]) -> list[int]:
    """Return as many of the first `indices` as `_MAX_SAMPLED_VALUES` allows, and at least one."""
    sizes = [sum(prod(image.data.shape) for image in cases[index]) for index in indices]
    return indices[: max(1, int(np.sum(np.cumsum(sizes) <= _MAX_SAMPLED_VALUES)))]


def _check_no_channel_is_target(
    cases: Iterable[tuple[list[Image], list[NDArray], NDArray]], channel_names: tuple[str, ...]
) -> None:
    """Raise ValueError for a channel that is derived from the label map in every case.

    `cases` yields the images, their voxels and the labels. It is consumed only until each channel
    differs from the labels in some case, which is usually the first one.
    """
    candidates, n_matches = set(range(len(channel_names))), 0
    for images, arrays, labels in cases:
        if labels.min() == labels.max():
            continue
        channels = [
            (i, c) for i, a in zip(images, arrays, strict=True) for c in np.moveaxis(a, 3, 0)
        ]
        candidates = {
            index
            for index, (image, channel) in enumerate(channels)
            if index in candidates
            and images[0].grid.matches(image.grid)
            and is_derived_from_labels(channel, labels)
        }
        n_matches += 1
        if not candidates:
            return
    # All channels of a noise-free phantom are derived from its labels.
    if n_matches and len(candidates) < len(channel_names):
        raise ValueError(
            f"{channel_names[min(candidates)]!r} of X is a re-encoded or smoothed copy of the "
            "label map in every case. Remove it from X. If it is a region that is also known at "
            "prediction, such as an organ, label only the structures within it in y."
        )


def _estimate_scalings(
    cases: list[list[NDArray]], modes: list[str], is_color: bool
) -> tuple[tuple[Scaling | None, ...], bool, tuple[int, ...]]:
    """Return the fields `scalings`, `expects_constant_background` and `bias_channels`.

    `cases` contains the voxels of each image of the sampled cases.
    """
    samples_by_channel: list[list[tuple[NDArray, float]]] = [[] for _ in modes]
    has_background = True
    for arrays in cases:
        channels = [channel for array in arrays for channel in np.moveaxis(array, 3, 0)]
        for channel, samples in zip(channels, samples_by_channel, strict=True):
            background = foreground_mask.detect_background_value(channel)
            has_background &= not np.isnan(background)
            samples.append((normalization.sample_foreground(channel, background), background))
    choose_scaling = partial(normalization.choose_scaling, is_color=is_color)
    scalings = tuple(map(choose_scaling, modes, samples_by_channel))
    bias_channels = tuple(
        index
        for index, samples in enumerate(samples_by_channel)
        if scalings[index] is None and can_estimate_bias_field(samples)
    )
    return scalings, has_background, bias_channels
