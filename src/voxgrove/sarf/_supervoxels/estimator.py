"""The public estimator for the supervoxel hierarchy of one image."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from voxgrove._imaging import Preprocessor, format_case_name
from voxgrove._utils.executors import resolve_n_jobs
from voxgrove._utils.seeding import draw_seeds
from voxgrove._utils.validation import check_choice
from voxgrove.sarf._supervoxels.hierarchy import (
    MAX_SCALE,
    Hierarchy,
    HierarchyConfig,
    check_compactness,
    compute_extent,
    compute_supervoxel_widths,
)


class SupervoxelHierarchy(BaseEstimator):
    """Nested multi-channel SLIC supervoxels of one image.

    Scale 1 is the voxels. Each further scale groups the elements of the previous one into
    supervoxels twice as wide, so every supervoxel is an exact union of finer ones. The last scale
    is the whole image. Voxels of a constant background belong to no supervoxel.

    Parameters
    ----------
    n_scales : int, default=7
        The maximum number of scales, from 2 to 7. A small image has fewer.
    compactness : float, default=0.12
        The intensity difference, in standard deviations, that is equivalent to a distance of one
        supervoxel width. Lower values follow edges more closely; ``inf`` gives cubes.
    normalize : {"auto", "case", "absolute"} or list of them, default="auto"
        As for `SARFSegmenter`.
    n_dims : {2, 3}, default=3
        The number of spatial axes, if `fit` receives no label map to infer it from.
    n_jobs : int or None, default=-1
        The number of threads. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Determines the SLIC grid offset and the initial centroids.

    Attributes
    ----------
    n_scales_ : int
    widths_ : dict of scale to float
        The nominal width of the supervoxels in mm, from scale 2 on; ``inf`` for the whole image.
    classes_ : ndarray of shape (n_classes,)
        The label values; empty if `fit` received no label map.

    Examples
    --------
    >>> hierarchy = SupervoxelHierarchy(random_state=0).fit(image, labels)  # doctest: +SKIP
    >>> hierarchy.label_map(3), hierarchy.histograms(3)  # doctest: +SKIP
    """

    def __init__(
        self,
        n_scales: int = MAX_SCALE,
        *,
        compactness: float = 0.12,
        normalize: Any = "auto",
        n_dims: int = 3,
        n_jobs: int | None = -1,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_scales = n_scales
        self.compactness = compactness
        self.normalize = normalize
        self.n_dims = n_dims
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Partition one case.

        Parameters
        ----------
        X : path, nibabel image, Volume or array, or a list of these with one per channel
        y : path, nibabel image, Volume or array, optional
            Its label map, for `histograms`. The partition does not depend on it.
        """
        check_scalar(self.n_scales, "n_scales", Integral, min_val=2, max_val=MAX_SCALE)
        check_compactness(self.compactness)
        check_choice(self.n_dims, "n_dims", (2, 3))
        n_threads = resolve_n_jobs(self.n_jobs)
        label_maps = None if y is None else [y]
        preprocessor = Preprocessor.fit([X], label_maps, self.normalize, self.n_dims)
        image = preprocessor.load_case(X, format_case_name(X, 0), n_threads)
        widths = compute_supervoxel_widths(preprocessor, compute_extent(image))[: self.n_scales - 1]
        seed = int(draw_seeds(self.random_state, 1)[0])
        config = HierarchyConfig(widths, self.compactness, seed, n_iterations=(3, 5))
        hierarchy = Hierarchy.build(image, config, n_threads)

        self.classes_, self._y_true = np.empty(0, dtype=int), None
        if y is not None:
            labels, _ = image.read_labels(y)
            self.classes_ = np.unique(labels)
            self._y_true = np.searchsorted(self.classes_, labels).astype(np.int16)
        self._image, self._hierarchy = image, hierarchy
        self.n_scales_, self.widths_ = len(widths) + 1, dict(enumerate(widths, 2))
        return self

    def label_map(self, scale: int) -> Any:
        """Return the index of each voxel's element, or -1 in the constant background.

        The result is on the original grid of `X`: a nibabel image for paths and images, and
        otherwise an array. The indices refer to the results of the other methods.
        """
        indices = np.repeat(self._list_elements(scale), self.sizes(scale))
        volume = np.full(self._image.mask.shape, -1, dtype=np.int32)
        volume.ravel()[self._hierarchy.voxels] = indices
        return self._image.resample_to_original(volume, -1)

    def sizes(self, scale: int) -> NDArray[np.int32]:
        """Return the number of voxels in each element of a scale."""
        elements = self._list_elements(scale)
        _, starts, stops = self._hierarchy.get_voxel_ranges(scale, elements)
        return stops - starts

    def parents(self, scale: int) -> NDArray[np.int32]:
        """Return the supervoxel of ``scale + 1`` that contains each element of `scale`."""
        check_is_fitted(self)
        check_scalar(scale, "scale", Integral, min_val=1, max_val=self.n_scales_ - 1)
        n_children = np.diff(self._hierarchy.child_offsets[scale + 1])
        return np.repeat(self._list_elements(scale + 1), n_children)

    def histograms(self, scale: int) -> NDArray[np.int32]:
        """Count each element's voxels by label: shape (n_elements, n_classes), as in `classes_`."""
        elements = self._list_elements(scale)
        if self._y_true is None:
            raise ValueError("histograms requires a label map, but fit got y=None. Call fit(X, y).")
        return self._hierarchy.compute_histograms(scale, elements, self._y_true, len(self.classes_))

    def _list_elements(self, scale: int) -> NDArray[np.int32]:
        check_is_fitted(self)
        check_scalar(scale, "scale", Integral, min_val=1, max_val=self.n_scales_)
        return self._hierarchy.list_elements(scale)
