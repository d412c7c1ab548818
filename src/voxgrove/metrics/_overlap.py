"""The Dice coefficient of two label maps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.metadata_routing import MetadataRequest

from voxgrove._imaging import Volume, as_cases, read_label_pair
from voxgrove._imaging.case import split_case
from voxgrove._tree import encode_groups
from voxgrove.metrics._bootstrap import sum_by_group
from voxgrove.metrics._regions import (
    PairCounts,
    RegionsLike,
    check_regions,
    get_region_masks,
    match_pairs,
    pair_cases,
    read_region,
    resolve_regions,
)


def dice_score(
    y_true: Any, y_pred: Any, labels: ArrayLike | None = None, ignore_label: int | None = None
) -> float:
    """Compute the Dice coefficient of one region in two label maps of one case.

    Parameters
    ----------
    y_true, y_pred : path, nibabel image, Volume or array of shape (x, y[, z])
        They must have the same lattice, but may differ in cropping and storage orientation. An
        array without an affine is assumed to have the orientation of the other map. Named segments
        are matched by name; see `voxgrove.select_segments`.
    labels : int or sequence of ints, optional
        The label values whose union is the region. By default, all but the background, which is
        the lowest value of both maps.
    ignore_label : int, optional
        Voxels with this value in `y_true` are excluded.

    Returns
    -------
    float
        Between 0 and 1. It is 1 if the region is empty in both maps.

    Examples
    --------
    >>> dice_score(np.array([[0, 1, 4, 4]]), np.array([[0, 0, 1, 4]]), labels=[1, 4])
    0.8
    """
    pair, region = read_region(y_true, y_pred, labels, ignore_label)
    return float(compute_dice(*_count_overlap(*get_region_masks(pair, region, ignore_label))))


def compute_dice(intersections: ArrayLike, size_sums: ArrayLike) -> NDArray[np.float64]:
    """Return ``2 * intersections / size_sums`` elementwise, and 1 where `size_sums` is 0."""
    numerators, sums = np.broadcast_arrays(2 * np.asarray(intersections, np.float64), size_sums)
    return np.divide(numerators, sums, out=np.ones(sums.shape), where=sums != 0)


def _count_overlap(true_mask: NDArray[np.bool_], pred_mask: NDArray[np.bool_]) -> tuple[int, int]:
    """Return the size of the intersection of two masks, and the sum of their sizes."""
    size_sum = np.count_nonzero(true_mask) + np.count_nonzero(pred_mask)
    return int(np.count_nonzero(true_mask & pred_mask)), int(size_sum)


def assign_pool_ids(patients: NDArray[np.intp], is_2d: ArrayLike) -> NDArray[np.intp]:
    """Assign each case to a pool with one score: a patient's 2D cases, or a single 3D case."""
    keys = np.where(is_2d, patients, -1 - np.arange(len(patients)))
    return np.unique(keys, return_inverse=True)[1]


def pool_scores(
    scores: ArrayLike, weights: ArrayLike, pool_ids: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Average `scores` (n_cases, k) within each pool, into (n_pools, k); NaN without any weight.

    For Dice scores with the size sums as `weights`, this is the Dice score of all pooled voxels.
    """
    weights = np.where(np.isnan(scores), 0, weights)
    sums, totals = (sum_by_group(v, pool_ids).T for v in (np.nan_to_num(scores) * weights, weights))
    return np.divide(sums, totals, out=np.full(sums.shape, np.nan), where=totals > 0)


def make_dice_scorer(regions: RegionsLike = None, ignore_label: int | None = None) -> "DiceScorer":
    """Create a scikit-learn scorer for the Dice coefficient, averaged over regions and cases.

    A region that is empty in both maps of a case is omitted; if all are, the score is 1. With
    `groups`, the 2D cases of a patient are pooled into one case.

    Parameters
    ----------
    regions : str, dict or sequence of ints, optional
        As for `evaluate_segmentation`. By default, each foreground label of the segmenter or of
        the true label maps.
    ignore_label : int, optional
        By default, the `ignore_label` of the segmenter.

    Returns
    -------
    callable
        ``scorer(estimator, X, y, groups=None)``. It requests `groups` under metadata routing.

    Examples
    --------
    >>> GridSearchCV(SARFSegmenter(), grid, scoring=make_dice_scorer("brats"))  # doctest: +SKIP
    """
    check_regions(regions)
    return DiceScorer(regions, ignore_label)


@dataclass(frozen=True)
class DiceScorer:
    """See `make_dice_scorer`."""

    regions: RegionsLike = None
    ignore_label: int | None = None

    def __call__(self, estimator: Any, X: Any, y: Any, groups: ArrayLike | None = None) -> float:
        """Segment `X`, and return the mean Dice coefficient with respect to `y`."""
        segmenter = estimator
        while hasattr(segmenter, "best_estimator_") or hasattr(segmenter, "steps"):
            segmenter = segmenter[-1] if hasattr(segmenter, "steps") else segmenter.best_estimator_
        ignore_label = getattr(segmenter, "ignore_label", None)
        ignore_label = ignore_label if self.ignore_label is None else self.ignore_label
        classes = np.ravel(getattr(segmenter, "classes_", [])).tolist()
        requested = (check_regions(self.regions) or {}).values()
        crop = not any(0 in values for values in (classes[1:], *requested))

        patients = encode_groups(groups, len(pair_cases(y, X)))  # before the expensive prediction
        predictions = list(map(_attach_affine, estimator.predict(X), as_cases(X)))
        cases = match_pairs(pair_cases(y, predictions), self.regions)
        pairs = {
            f"case {index}": read_label_pair(*maps, f" of case {index}", crop)
            for index, maps in enumerate(cases)
        }
        counts = {name: PairCounts.from_pair(pair) for name, pair in pairs.items()}
        regions = resolve_regions(self.regions, counts, ignore_label, classes).values()
        overlaps = [
            [_count_overlap(*get_region_masks(pair, region, ignore_label)) for region in regions]
            for pair in pairs.values()
        ]
        if not np.any(overlaps):
            return 1.0
        intersections, size_sums = np.moveaxis(np.array(overlaps), 2, 0)
        pool_ids = assign_pool_ids(patients, [1 in pair.shape for pair in pairs.values()])
        dice = pool_scores(compute_dice(intersections, size_sums), size_sums, pool_ids)
        return float(np.nanmean(dice))

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `groups` from scikit-learn's cross-validation."""
        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="groups", alias=True)
        return request


def _attach_affine(prediction: Any, case: Any) -> Any:
    """Give the array predicted for `Volume` inputs their affine, which locates a cropped mask."""
    items = split_case(case)
    if not (items and isinstance(prediction, np.ndarray)):
        return prediction
    is_on_grid = all(
        isinstance(item, Volume)
        and item.shape[: prediction.ndim] == prediction.shape
        and np.allclose(item.affine, items[0].affine)
        for item in items
    )
    return Volume(prediction, affine=items[0].affine) if is_on_grid else prediction
