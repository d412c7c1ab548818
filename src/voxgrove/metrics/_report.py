"""Tables of segmentation metrics per case and region, and their summary and export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from voxgrove._imaging import LabelPair, compute_bounding_box, read_label_pair, resolve_case_names
from voxgrove._imaging.image import create_io_executor
from voxgrove._imaging.label_map import open_labels
from voxgrove._tree import encode_groups
from voxgrove._utils.atomic_write import PathLike, write_atomically
from voxgrove._utils.labels import list_foreground
from voxgrove.metrics._bootstrap import Bootstrap, sum_by_group
from voxgrove.metrics._overlap import assign_pool_ids, compute_dice, pool_scores
from voxgrove.metrics._regions import (
    PairCounts,
    RegionsLike,
    check_regions,
    get_region_masks,
    match_pairs,
    pair_cases,
    resolve_regions,
)
from voxgrove.metrics._surface_distance import compute_surface_distances

_SUMMARY_METRICS = ["dice", "hd95", "mean_surface_distance", "sensitivity", "precision"]
_FORMULA_START = r"^(?=[=+\-@\t\r])"  # matches text that a spreadsheet evaluates as a formula


def evaluate_segmentation(
    y_true: Any,
    y_pred: Any,
    regions: RegionsLike = None,
    *,
    names: Sequence[str] | None = None,
    ignore_label: int | None = None,
    n_jobs: int | None = -1,
) -> pd.DataFrame:
    """Compute overlap, surface distance, volume and detection metrics per case and region.

    Parameters
    ----------
    y_true, y_pred : sequence of label maps
        Paths, nibabel images, Volumes or arrays, in the same order. If both maps of a case are
        arrays, the voxel spacing is 1 mm. Named segments are matched by name, and get the values of
        the predictions, or of the `regions` with their names.
    regions : str, dict or sequence of ints, optional
        By default, each label value but the lowest, which is the background. A dict maps region
        names to label values, like a loader's `regions`. The presets are "brats" (2017 to 2022),
        "brats2012", "brats2013", "brats2023", "brats2024" and "brats2024-paediatric".
    names : sequence of str, optional
        The case names. By default, they are derived from the file names of `y_true`.
    ignore_label : int, optional
        Voxels with this value in `y_true` are excluded.
    n_jobs : int or None, default=-1
        The number of cases that are evaluated concurrently.

    Returns
    -------
    DataFrame
        One row per case and region, with the columns:

        - ``case``, ``region``;
        - ``dice``, ``sensitivity``, ``precision``: the last two are NaN where they would be 0 / 0;
        - ``hd95``, ``mean_surface_distance``: in mm, with empty regions as in `hausdorff95`;
        - ``true_volume``, ``predicted_volume``: in ml;
        - ``lesions``, ``lesions_found``, ``false_lesions``: the number of true 26-connected
          components, of those that overlap the prediction, and of predicted ones without overlap;
        - ``lesion_sensitivity``, ``lesion_precision``: the corresponding fractions;
        - ``both_empty``: whether the region is empty in both maps, in which case Dice is 1;
        - ``n_dims``: 2 for a single slice, otherwise 3.
    """
    cases, requested_regions = pair_cases(y_true, y_pred), check_regions(regions) or {}
    names = resolve_case_names([true_map for true_map, _ in cases], names)
    cases = match_pairs(cases, regions)
    crop = ignore_label != 0 and not any(0 in values for values in requested_regions.values())

    def score_case(index: int, case_regions: dict[Any, list[int]]) -> tuple[Any, ...]:
        pair = read_label_pair(*cases[index], f" of {names[index]}", crop)
        counts = PairCounts.from_pair(pair)
        foreground = list_foreground(counts.true | counts.pred, ignore_label)
        case_regions = case_regions or {value: [value] for value in foreground}
        scores = {key: _score_region(pair, case_regions[key], ignore_label) for key in case_regions}
        return counts, scores, 2 if 1 in pair.shape else 3

    executor = create_io_executor(n_jobs, open_labels(cases[0][0], f"y_true of {names[0]}"))
    results = executor.map(score_case, range(len(cases)), [requested_regions] * len(cases))
    counts = {name: result[0] for name, result in zip(names, results, strict=True)}
    all_regions = resolve_regions(regions, counts, ignore_label)
    empty_map = np.zeros((1, 1, 1), dtype=np.uint8)
    empty_scores = _score_region(LabelPair(empty_map, empty_map, np.eye(3), (1, 1, 1)), [1], None)
    rows = []
    for index, ((true_counts, pred_counts, _), scores, n_dims) in enumerate(results):
        # In a case without background, the lowest value is a region that is not scored yet.
        if not requested_regions and (all_regions.keys() - scores) & {*true_counts, *pred_counts}:
            scores = score_case(index, all_regions)[1]
        rows += [
            {"case": names[index], "region": key, **scores.get(key, empty_scores), "n_dims": n_dims}
            for key in all_regions or ["foreground"]
        ]
    return pd.DataFrame(rows)


def _score_region(pair: LabelPair, region: list[int], ignore_label: int | None) -> dict[str, Any]:
    true_mask, pred_mask = get_region_masks(pair, region, ignore_label)
    if ignore_label is None and (box := compute_bounding_box(true_mask | pred_mask)):
        true_mask, pred_mask = true_mask[box].copy(), pred_mask[box].copy()
    overlap = true_mask & pred_mask
    n_true, n_pred, n_overlap = map(np.count_nonzero, (true_mask, pred_mask, overlap))
    n_true_lesions, n_detected_lesions = _count_lesions(true_mask, overlap)
    n_pred_lesions, n_matched_predictions = _count_lesions(pred_mask, overlap)
    hd95, mean_distance = compute_surface_distances(pair, true_mask, pred_mask, ignore_label)
    voxel_volume_ml = abs(np.linalg.det(pair.voxel_vectors)) / 1000
    return {
        "dice": float(compute_dice(n_overlap, n_true + n_pred)),
        "hd95": hd95,
        "mean_surface_distance": mean_distance,
        "sensitivity": n_overlap / (n_true or np.nan),
        "precision": n_overlap / (n_pred or np.nan),
        "true_volume": n_true * voxel_volume_ml,
        "predicted_volume": n_pred * voxel_volume_ml,
        "lesions": n_true_lesions,
        "lesions_found": n_detected_lesions,
        "false_lesions": n_pred_lesions - n_matched_predictions,
        "lesion_sensitivity": n_detected_lesions / (n_true_lesions or np.nan),
        "lesion_precision": n_matched_predictions / (n_pred_lesions or np.nan),
        "both_empty": not (n_true or n_pred),
    }


def _count_lesions(mask: NDArray[np.bool_], overlap: NDArray[np.bool_]) -> tuple[int, int]:
    """Count the connected components of `mask`, and those that intersect `overlap`."""
    component_ids, n_components = ndimage.label(mask, np.ones((3, 3, 3)))
    return n_components, int(np.count_nonzero(np.bincount(component_ids[overlap])))


def summarize_report(report: pd.DataFrame, groups: ArrayLike | None = None) -> pd.DataFrame:
    """Average a report of `evaluate_segmentation` over its cases, with 95% confidence intervals.

    Parameters
    ----------
    report : DataFrame
    groups : array-like of shape (n_cases,), optional
        The patient of each case, in the order of `report`. The bootstrap resamples patients.
        The 2D cases of a patient count as one case, with the overlap metrics of all their pixels
        and the mean of their distances.

    Returns
    -------
    DataFrame
        One row per region: ``cases`` and ``both_empty`` are case counts, and ``dice``,
        ``dice_low`` and ``dice_high`` are the mean and its interval. Likewise for ``hd95``,
        ``mean_surface_distance``, ``sensitivity`` and ``precision``. Means skip NaN, and the
        ``both_empty`` cases, in which the region is in neither map.
    """
    case_indices, names = pd.factorize(report["case"])
    patients = encode_groups(groups, len(names))[case_indices]
    summary = {}
    for region, rows in report.groupby("region", sort=False).indices.items():
        scores, pool_patients = _pool_cases(report.iloc[rows], patients[rows])
        summary[region] = {"cases": len(scores), "both_empty": scores["dice"].isna().sum()}
        summary[region] |= _bootstrap_means(scores, pool_patients)
    return pd.DataFrame.from_dict(summary, orient="index").rename_axis("region")


def _pool_cases(
    rows: pd.DataFrame, patients: NDArray[np.intp]
) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """Return the metrics of each pool of cases, NaN if its region is empty, and its patient."""
    true_ml, pred_ml = rows["true_volume"], rows["predicted_volume"]
    weights = pd.DataFrame(dict.fromkeys(_SUMMARY_METRICS, ~rows["both_empty"]), dtype=float)
    weights = weights.assign(dice=true_ml + pred_ml, sensitivity=true_ml, precision=pred_ml)
    pool_ids = assign_pool_ids(patients, rows.get("n_dims", 3) == 2)
    scores = pool_scores(rows[_SUMMARY_METRICS].to_numpy(float), weights, pool_ids)
    first_rows = np.unique(pool_ids, return_index=True)[1]
    return pd.DataFrame(scores, columns=_SUMMARY_METRICS), patients[first_rows]


def _bootstrap_means(scores: pd.DataFrame, patients: NDArray[np.intp]) -> dict[str, float]:
    # Patients without a score must not count toward the degrees of freedom of the interval.
    if (has_score := scores["dice"].notna().to_numpy()).any():
        scores, patients = scores[has_score], patients[has_score]
    patients = np.unique(patients, return_inverse=True)[1]
    sums, sizes = sum_by_group(scores.fillna(0), patients), sum_by_group(scores.notna(), patients)
    means = Bootstrap.from_statistic(lambda n: (sums @ n) / (sizes @ n), patients.max() + 1, seed=0)
    return means.to_columns(list(scores))


def format_intervals(table: pd.DataFrame, digits: int = 3) -> pd.DataFrame:
    """Merge the columns ``x``, ``x_low`` and ``x_high`` into strings: ``0.61 [0.58, 0.64]``."""
    template = f"{{:.{digits}f}} [{{:.{digits}f}}, {{:.{digits}f}}]"
    formatted = table.copy()
    for name in table:
        if f"{name}_low" in table:
            low, high = formatted.pop(f"{name}_low"), formatted.pop(f"{name}_high")
            formatted[name] = list(map(template.format, table[name], low, high))
    return formatted


def write_report(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table as a CSV file, with spreadsheet formulas escaped.

    Text that a spreadsheet would evaluate, such as ``=1+1``, is prefixed with an apostrophe. The
    file is UTF-8 with a byte order mark, which Excel requires. Only a named index is written.
    """
    if str(path).lower().endswith((".xls", ".xlsx")):
        raise ValueError(f"path must end with .csv, since reports are written as CSV; got {path}.")
    table = table.reset_index(drop=not any(table.index.names))
    table = table.replace(_FORMULA_START, "'", regex=True)
    table.columns = table.columns.astype(str).str.replace(_FORMULA_START, "'", regex=True)
    with write_atomically(path) as file:
        table.to_csv(file, index=False, encoding="utf-8-sig")
