"""Loading of one case, including all the preprocessing that the `memory` parameter caches."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._cache.disk_cache import Cache
from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import PreprocessedImage, Preprocessor
from voxgrove.sarf._atlas.priors import Atlas
from voxgrove.sarf._features.intensity_pyramid import IntensityPyramid
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy, HierarchyConfig, get_min_spacing


@dataclass(frozen=True)
class LoaderConfig:
    """The settings with which cases are loaded. It can be pickled and sent to Dask workers."""

    preprocessor: Preprocessor
    atlas: Atlas | None
    cache: Cache
    ignore_label: int | None = None


class LoadedCase:
    """A preprocessed image with its feature maps and, in training, its labels.

    Attributes
    ----------
    image : PreprocessedImage
    is_empty : bool
        Whether the image is constant, so that its mask is empty.
    pyramid : IntensityPyramid
        None if `is_empty`.
    priors : ndarray of shape (x, y, z, n_priors) or None
        The atlas priors, registered to the image.
    labels, outside_mask_counts
        Set by `load_labels`; see `PreprocessedImage.read_labels`.
    """

    def __init__(self, source: Any, name: str, config: LoaderConfig, n_threads: int = 1) -> None:
        preprocessor, atlas = config.preprocessor, config.atlas
        self.preprocessor, self.min_spacing_mm = preprocessor, get_min_spacing(preprocessor)
        self.prior_names = atlas.names if atlas else ()
        is_cache_hit = True

        def preprocess() -> tuple[PreprocessedImage, Any, NDArray[np.float32] | None]:
            nonlocal is_cache_hit
            is_cache_hit = False
            image = preprocessor.load_case(source, name, n_threads)
            if not image.mask.any():
                return image, None, None
            pyramid = IntensityPyramid.from_image(image, self.min_spacing_mm, n_threads)
            priors = atlas.interpolate_priors(image, atlas.register(image)) if atlas else None
            return image, pyramid, priors

        self._cache, self.ignore_label = config.cache, config.ignore_label
        self._key = compute_hash(source, repr(preprocessor), atlas) if self._cache else ""
        image, pyramid, self.priors = self._cache.get_or_compute(preprocess, self._key)
        if is_cache_hit:
            image.warn()
        self.image, self.is_empty = replace(image, name=name), pyramid is None
        self.pyramid: IntensityPyramid = pyramid
        self._last_hierarchy: dict[HierarchyConfig, Hierarchy] = {}

    def load_labels(self, source: Any) -> None:
        """Read the label map `source`, and resample it to the grid of `image`."""
        self.labels, self.outside_mask_counts = self._cache.get_or_compute(
            lambda: self.image.read_labels(source, self.ignore_label),
            self._key,
            source,
            self.ignore_label,
        )

    def set_image(self, image: PreprocessedImage) -> None:
        """Replace `image` by a non-empty one, and update all that is derived from it."""
        self.image, self.pyramid = image, IntensityPyramid.from_image(image, self.min_spacing_mm)
        self._key = compute_hash(self._key, image.intensities, image.mask) if self._cache else ""
        self._last_hierarchy = {}

    def encode_labels(self, classes: NDArray[np.int64]) -> NDArray[np.int16]:
        """Return the index in `classes` of each voxel's label, or -1 for `ignore_label`."""
        default_label = classes[0] if self.ignore_label is None else self.ignore_label
        y_true = np.full(self.labels.shape, 0 if self.ignore_label is None else -1, dtype=np.int16)
        is_other = self.labels != default_label  # usually few voxels
        y_true[is_other] = np.searchsorted(classes, self.labels[is_other])
        return y_true

    def get_hierarchy(self, config: HierarchyConfig, n_threads: int = 1) -> Hierarchy:
        """Return the supervoxels, which are built unless `config` equals that of the last call."""
        if config not in self._last_hierarchy:
            self._last_hierarchy.clear()
            self._last_hierarchy[config] = self._cache.get_or_compute(
                lambda: Hierarchy.build(self.image, config, n_threads), self._key, config
            )
        return self._last_hierarchy[config]
