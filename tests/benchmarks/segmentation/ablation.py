"""Ablation from `published()` to the default segmenter, with five folds on BraTS 2018.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.ablation [ROW ...]

As in the paper, labels 1 and 4 are merged into one core. Each row adds one change to the previous
row, except that the last two each modify the default.
"""

import sys

import numpy as np

from tests.benchmarks.common import N_JOBS, print_title
from tests.benchmarks.segmentation.utils import (
    cross_validate,
    list_brats_files,
    load_volumes,
    make_folds,
    make_region_scorer,
    warm_up_kernels,
)
from voxgrove import Volume
from voxgrove.sarf import SARFSegmenter

REGIONS = {"whole": (1, 2), "edema": 2, "core": 1}
DEFAULT_PARAMS = SARFSegmenter().get_params()

CUMULATIVE_CHANGES = {
    "Roots at scale 3, and a sample of them": ["max_samples", {"stages": [(3, 1)]}],
    "One hierarchy for 30 trees": ["shared_hierarchy", "n_estimators"],
    "No atlas": ["atlas"],
    "Voxel counts and early transitions": ["transitions"],
    "Gini, one threshold on half the features, leaves of 3": [
        "criterion",
        "n_thresholds",
        "max_features",
        "min_samples_leaf",
    ],
    "Context features": ["features"],
    "A cascade on out-of-bag predictions": ["stages", "max_cases"],
    "Feature selection": ["n_kept_features"],
    "Weights for cases and small lesions": ["reweight"],
    "Contrast jitter": ["contrast_jitter"],
    "Smoothing and a tuned decision rule: the default": ["postprocess"],
}
VARIANTS = {
    "The default with cubes": {"compactness": np.inf},
    "The default without transitions": {"stages": [(3, 3), (3, 3), (2, 2), (1, 1)]},
}


def iter_configurations():
    params = SARFSegmenter.published().get_params()
    yield "published()", params
    for name, changes in CUMULATIVE_CHANGES.items():
        for change in changes:
            params = params | (
                change if isinstance(change, dict) else {change: DEFAULT_PARAMS[change]}
            )
        yield name, params
    assert params == DEFAULT_PARAMS, "CUMULATIVE_CHANGES must cover every changed parameter"
    for name, changes in VARIANTS.items():
        yield name, DEFAULT_PARAMS | changes


def evaluate_configuration(name, params, X, y):
    counts = np.zeros(4)

    def count_scales(model, cases):
        (scales,) = model.predict_scale(cases[:1])
        counts[:] += np.bincount(
            np.rint(scales[scales > 0]).clip(1, 4).astype(int) - 1, minlength=4
        )

    model = SARFSegmenter(**params | {"n_jobs": N_JOBS, "random_state": 0})
    scores, fit_time, predict_time = cross_validate(
        model, X, y, make_region_scorer(REGIONS), make_folds(len(X)), on_fold=count_scales
    )
    dice = " / ".join(f"{mean:.3f}" for mean in scores.mean(axis=0))
    percentages = " / ".join(f"{percentage:.0f}" for percentage in 100 * counts / counts.sum())
    print(f"| {name} | {dice} | {fit_time:.1f} | {predict_time:.2f} | {percentages} |", flush=True)


def main():
    X, y = load_volumes(list_brats_files())
    y = [Volume(np.where(v.array == 4, 1, v.array), affine=v.affine) for v in y]
    warm_up_kernels(SARFSegmenter(4, atlas="mni152"), X, y)
    print_title(f"Dice {' / '.join(REGIONS)} | fit, s | case, s | % at scale 1 / 2 / 3 / coarser")
    configurations = list(iter_configurations())
    for row in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(configurations)):
        evaluate_configuration(*configurations[row], X, y)


if __name__ == "__main__":
    main()
