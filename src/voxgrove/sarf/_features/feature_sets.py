"""The features of supervoxels and voxels.

A feature group is a generator that takes an `ElementBatch` and yields blocks. A block is a list of
feature names and a function that computes them, which is called only if a forest uses one of them.
To add a group, define it here and list it in `FEATURE_SETS`. Model files store the indices and the
names of features, so neither may change. Lengths are multiples of `get_min_spacing`, so that one
feature set suits every resolution. The name prefix "<channel>: " marks a feature that is
proportional to that channel's contrast, and to which training applies contrast jitter.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, pairwise

import numpy as np
from numpy.typing import NDArray

from voxgrove._utils.jit import kernel
from voxgrove.sarf._features import kernels
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.intensity_pyramid import PYRAMID_RADII
from voxgrove.sarf._features.stage_context import StageContext

Block = tuple[Sequence[str], Callable[[], NDArray[np.float32]]]  # values: (n_elements, n_names)
FeatureGroup = Callable[[ElementBatch], Iterator[Block]]

_N_OFFSETS = 48


def iter_published_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the paper's intensity features: the median, and the maximum of the reflection."""
    intensities, plane = batch.case.image.intensities, batch.case.pyramid.plane
    names = batch.format_channel_names("{}: median")
    yield names, lambda: kernels.compute_medians(intensities, batch.voxel_ranges)
    names = batch.format_channel_names("{}: mirrored maximum")
    yield names, lambda: kernels.compute_mirrored_maxima(intensities, plane, batch.voxel_ranges)


def iter_prior_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the median of each atlas prior."""
    if batch.case.priors is not None:
        names = [f"prior of {name}" for name in batch.case.prior_names]
        yield names, lambda: kernels.compute_medians(batch.case.priors, batch.voxel_ranges)


def iter_intensity_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the element's mean intensities, and the differences between channels."""
    means, names = batch.means, batch.format_channel_names("{}")
    yield batch.format_channel_names("{}: mean"), lambda: means
    channels = range(len(names))
    for a, b in combinations(channels, 2) if len(channels) < 6 else pairwise(channels):
        yield [f"{names[a]}: less {names[b]}"], lambda: (means[:, a] - means[:, b])[:, None]


def iter_texture_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the element's extrema, statistics of adjacent voxels, and local standard deviations."""
    intensities, n_channels = batch.case.image.intensities, batch.means.shape[1]
    names = batch.format_channel_names("{}: minimum", "{}: maximum")
    yield names, lambda: kernels.compute_min_max(intensities, batch.voxel_ranges)
    statistics = "mean", "minimum", "maximum", "gradient"
    names = batch.format_channel_names(*(f"{{}}: adjacent {name}" for name in statistics))
    yield names, lambda: kernels.compute_neighbor_statistics(intensities, batch.positions)
    for radius in PYRAMID_RADII[:3]:
        names = batch.format_channel_names(f"{{}}: deviation within {batch.format_length(radius)}")
        grid = batch.case.pyramid.grids[radius]
        yield names, lambda: grid.interpolate(batch.positions, 1 + n_channels, n_channels)


def iter_context_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield smoothed intensities, and the element's differences from them."""
    for radius in PYRAMID_RADII:
        names = batch.format_channel_names(f"{{}}: mean within {batch.format_length(radius)}")
        yield names, lambda: batch.get_local_means(radius)
    for radius in PYRAMID_RADII[::2]:
        names = batch.format_channel_names(f"{{}}: contrast within {batch.format_length(radius)}")
        yield names, lambda: batch.means - batch.get_local_means(radius)


def iter_derivative_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the first and second central differences of the intensities along each axis."""
    channels, grid = np.arange(batch.means.shape[1]), batch.case.pyramid.grids[2]
    for axis, step in zip(batch.axes, np.eye(3, dtype=np.float32), strict=False):

        def compute_differences(radius: int) -> NDArray[np.float32]:
            if radius == 1:
                center, offsets = batch.means, np.tile(step, (len(channels), 1))
                after = batch.voxel_grid.sample_at_offsets(batch.positions, offsets, channels)
                before = batch.voxel_grid.sample_at_offsets(batch.positions, -offsets, channels)
            else:
                center, shift = batch.get_local_means(2), step * grid.factors.astype(np.float32)
                after = grid.interpolate(batch.positions, 1, len(channels), shift)
                before = grid.interpolate(batch.positions, 1, len(channels), -shift)
            return np.hstack((after - before, after + before - 2 * center))

        for radius in 1, 2:
            suffix = f"along {axis} within {batch.format_length(radius)}"
            names = batch.format_channel_names(f"{{}}: slope {suffix}", f"{{}}: curvature {suffix}")
            yield names, lambda: compute_differences(radius)


def iter_symmetry_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the differences from the reflection in the mid-sagittal plane."""
    mirrored = batch.mirrored_positions
    for radius in PYRAMID_RADII[:3]:
        names = batch.format_channel_names(f"{{}}: asymmetry within {batch.format_length(radius)}")
        grid, n_maps = batch.case.pyramid.grids[radius], len(names)
        yield names, lambda: batch.get_local_means(radius) - grid.interpolate(mirrored, 1, n_maps)


def iter_position_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the position in the bounding box, the local mask fraction and the midline distance."""
    shape, (grids, plane) = np.array(batch.case.image.mask.shape, np.float32), batch.case.pyramid
    yield [f"relative {axis}" for axis in batch.axes], lambda: (batch.positions + 0.5) / shape
    for radius in PYRAMID_RADII[1::2]:
        names = [f"share of the mask within {batch.format_length(radius)}"]
        yield names, lambda: grids[radius].interpolate(batch.positions, 0, 1)
    names = ["distance to the midline"]
    yield names, lambda: np.abs(plane.compute_distances(batch.positions))[:, None]


def iter_shift_tolerant_position_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the distance to the image's center and, for masked images, the position in the mask.

    The distance suffices to find a structure on which the images are centered. Unlike coordinates
    in the bounding box, it cannot replace appearance in telling adjacent structures apart.
    """
    image, (grids, plane) = batch.case.image, batch.case.pyramid
    offsets_mm = (batch.positions - (np.array(image.mask.shape) - 1) / 2) * image.spacing
    yield ["distance to the center"], lambda: np.linalg.norm(offsets_mm, axis=1, keepdims=True)
    if batch.case.preprocessor.expects_constant_background:
        for radius in PYRAMID_RADII[1::2]:
            names = [f"mask fraction within {batch.format_length(radius)}"]
            yield names, lambda: grids[radius].interpolate(batch.positions, 0, 1)
        names = ["distance to the midline"]
        yield names, lambda: np.abs(plane.compute_distances(batch.positions))[:, None]


def iter_intensity_offset_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield intensities at fixed random offsets, half of them relative to the element's mean."""
    smoothed, map_names = batch.case.pyramid.grids[2], batch.format_channel_names("{}: value")
    absolute, relative = slice(_N_OFFSETS // 2), slice(_N_OFFSETS // 2, None)
    for grid, first_map, std in (batch.voxel_grid, 0, 1.5), (smoothed, 1, 4), (smoothed, 1, 9):
        names, offsets, maps = _get_offsets(batch, map_names, std)

        def sample_maps(half: slice) -> NDArray[np.float32]:
            return grid.sample_at_offsets(batch.positions, offsets[half], maps[half] + first_map)

        yield names[absolute], lambda: sample_maps(absolute)
        names = [f"{name}, less here" for name in names[relative]]
        yield names, lambda: sample_maps(relative) - batch.means.take(maps[relative], axis=1)


def iter_probability_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the earlier stages' probabilities, averaged over the element and smoothed."""
    maps, hierarchy = batch.context.auto_context, batch.context.hierarchy
    names = batch.format_class_names("P({})")
    yield names, lambda: maps.proba_map.average_per_element(hierarchy, batch.scale, batch.indices)
    for radius in PYRAMID_RADII[:3]:
        names = batch.format_map_names(f"P({{}}) within {batch.format_length(radius)}")
        yield names, lambda: maps.grids[radius].interpolate(batch.positions)


def iter_enclosure_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the values of `compute_enclosure_maps`."""
    names = [*batch.format_map_names("P({}) all around"), "enclosure", "relative component size"]
    yield names, lambda: batch.context.auto_context.enclosure_maps.interpolate(batch.positions)


def iter_centroid_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the offsets from the centroid of each predicted foreground class."""
    centroids = batch.context.auto_context.centroids
    for name, centroid in zip(batch.format_class_names("{}")[1:], centroids[1:], strict=True):
        names = [f"{axis} from the centroid of {name}" for axis in batch.axes]
        yield names, lambda: batch.positions - centroid


def iter_probability_offset_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the earlier stages' probabilities at fixed random offsets."""
    names, offsets, maps = _get_offsets(batch, batch.format_map_names("P({})"), 4)
    grid = batch.context.auto_context.grids[2]
    yield names, lambda: grid.sample_at_offsets(batch.positions, offsets, maps)


def iter_learned_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the values of the context's `LearnedMaps`, if it has any."""
    if (maps := batch.context.learned_maps) is None:
        return
    names = batch.format_map_names("network: log-odds of {}")
    yield names, lambda: maps.log_odds.interpolate(batch.positions)
    for radius, grid in maps.grids.items():
        names = batch.format_map_names(f"network: P({{}}) within {radius} cells")
        yield names, lambda: grid.interpolate(batch.positions)
    names = *batch.format_map_names("network: P({}) all around"), "network: enclosure"
    names += ("network: relative component size",)
    yield names, lambda: maps.enclosure_maps.interpolate(batch.positions)


def iter_class_gaussian_features(batch: ElementBatch) -> Iterator[Block]:
    """Yield the intensities relative to the Gaussians fitted to this case's predicted classes."""
    means, whitening = batch.context.auto_context.means, batch.context.auto_context.whitening
    for name, mean in zip(batch.format_class_names("{}"), means, strict=True):
        names = batch.format_channel_names(f"{{}}: less the mean of {name}")
        yield names, lambda: batch.means - mean
    names = batch.format_class_names("likelihood of {}")
    yield names, lambda: kernels.compute_log_odds(batch.means, means, whitening)
    names = batch.format_class_names(f"likelihood of {{}} within {batch.format_length(2)}")
    yield names, lambda: kernels.compute_log_odds(batch.get_local_means(2), means, whitening)


def _get_offsets(
    batch: ElementBatch, map_names: tuple[str, ...], std: float
) -> tuple[list[str], NDArray[np.float32], NDArray[np.int64]]:
    """Return feature names, offsets in voxels, and map indices, which are assigned round-robin."""
    case = batch.case
    names, offsets_mm, maps = _generate_offsets(
        map_names, std, case.min_spacing_mm, len(batch.axes)
    )
    return names, (offsets_mm / case.image.spacing).astype(np.float32), maps


@cache
def _generate_offsets(
    map_names: tuple[str, ...], std: float, min_spacing: float, n_dims: int
) -> tuple[list[str], NDArray[np.float64], NDArray[np.int64]]:
    # Saved models depend on these offsets, and NumPy guarantees a stable RandomState stream.
    offsets = np.random.RandomState(round(10 * std)).normal(0, std * min_spacing, (_N_OFFSETS, 3))
    offsets[:, n_dims:] = 0
    maps = np.arange(_N_OFFSETS) % len(map_names)
    coordinates = [", ".join(f"{mm:.1f}" for mm in offset[:n_dims]) for offset in offsets]
    names = [f"{map_names[m]} at ({text}) mm" for m, text in zip(maps, coordinates, strict=True)]
    return names, offsets, maps


FEATURE_SETS: dict[str, tuple[FeatureGroup, ...]] = {
    "published": (iter_published_features, iter_prior_features),
    "context_v2": (
        iter_intensity_features,
        iter_texture_features,
        iter_context_features,
        iter_derivative_features,
        iter_symmetry_features,
        iter_shift_tolerant_position_features,
        iter_intensity_offset_features,
        iter_prior_features,
    ),
    "context": (  # only for models of format version 1
        iter_intensity_features,
        iter_texture_features,
        iter_context_features,
        iter_derivative_features,
        iter_symmetry_features,
        iter_position_features,
        iter_intensity_offset_features,
        iter_prior_features,
    ),
}
# Every stage except the first appends these groups to its feature set.
AUTO_CONTEXT_GROUPS: tuple[FeatureGroup, ...] = (
    iter_probability_features,
    iter_enclosure_features,
    iter_centroid_features,
    iter_probability_offset_features,
    iter_class_gaussian_features,
)


def _iter_blocks(batch: ElementBatch, feature_set: str) -> Iterator[Block]:
    extra_groups = () if batch.context.is_first_stage else AUTO_CONTEXT_GROUPS
    for group in (*FEATURE_SETS[feature_set], *extra_groups, iter_learned_features):
        yield from group(batch)


def list_feature_names(context: StageContext, feature_set: str) -> list[str]:
    """Return the names of all features in `feature_set`, which are the same at every scale."""
    empty_batch = ElementBatch(context, 2, np.empty(0, dtype=np.int32))
    return [name for names, _ in _iter_blocks(empty_batch, feature_set) for name in names]


def compute_features(
    batch: ElementBatch, feature_set: str, indices: NDArray[np.int64] | None = None
) -> NDArray[np.float32]:
    """Compute all features, or those with valid, ascending `indices`: (n_elements, n_features)."""
    if indices is None:
        indices = np.arange(len(list_feature_names(batch.context, feature_set)))
    features = np.empty((len(batch.indices), len(indices)), dtype=np.float32)
    block_offset = start = 0
    for names, compute_block in _iter_blocks(batch, feature_set):
        stop = int(indices.searchsorted(block_offset + len(names)))
        if stop > start:
            values = np.ascontiguousarray(compute_block(), dtype=np.float32)
            _copy_columns(values, indices[start:stop] - block_offset, features, start)
        block_offset, start = block_offset + len(names), stop
    return features


@kernel
def _copy_columns(
    source: NDArray[np.float32], columns: NDArray[np.int64], target: NDArray[np.float32], start: int
) -> None:
    for j in range(len(columns)):
        source_column, target_column = np.uint64(columns[j]), np.uint64(start + j)
        for i in range(len(source)):
            target[i, target_column] = source[i, source_column]
