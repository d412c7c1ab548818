"""Dice on BraTS 2018 when training on scribbles on 1% of the brain, or on a single case.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.few_labels

The scribbles are simulated from the true labels, in two ways. Strokes are straight lines of up to
20 voxels along a random axis, and end at the boundary of their label.

- "anywhere": each stroke starts at a random voxel of the brain.
- "half in the tumor": half of the strokes do, and the others start in the tumor, in each of its
  labels equally often.
"""

import numpy as np

from tests.benchmarks.common import N_JOBS, print_title
from tests.benchmarks.segmentation.utils import (
    BRATS_REGIONS,
    cross_validate,
    format_means,
    list_brats_files,
    load_volumes,
    make_folds,
    make_region_scorer,
)
from voxgrove import Volume
from voxgrove.sarf import SARFSegmenter

UNLABELED, LABELED_FRACTION, MAX_STROKE_LENGTH = 255, 0.01, 20


def simulate_scribbles(case, labels, tumor_fraction, rng):
    y_true, brain = labels.array, np.logical_or.reduce([image.array != 0 for image in case])
    brain_voxels = np.argwhere(brain)
    voxels_by_label = [np.argwhere(y_true == label) for label in np.unique(y_true)[1:]]
    scribbles = np.full(y_true.shape, UNLABELED, dtype=np.uint8)
    n_remaining = LABELED_FRACTION * len(brain_voxels)
    while n_remaining > 0:
        starts = (
            voxels_by_label[rng.integers(len(voxels_by_label))]
            if rng.random() < tumor_fraction
            else brain_voxels
        )
        voxel, axis = starts[rng.integers(len(starts))], rng.integers(3)
        line = tuple(
            slice(i, i + MAX_STROKE_LENGTH) if a == axis else i for a, i in enumerate(voxel)
        )
        stroke = np.logical_and.accumulate(brain[line] & (y_true[line] == y_true[tuple(voxel)]))
        n_remaining -= np.count_nonzero(scribbles[line][stroke] == UNLABELED)
        scribbles[line][stroke] = y_true[tuple(voxel)]
    return Volume(scribbles, affine=labels.affine)


def main():
    X, y = load_volumes(list_brats_files())
    print_title(f"Dice {' | '.join(BRATS_REGIONS)}")
    model = SARFSegmenter(ignore_label=UNLABELED, n_jobs=N_JOBS, random_state=0)
    arguments = model, X, y, make_region_scorer(BRATS_REGIONS)
    dense_scores, *_ = cross_validate(*arguments, make_folds(len(X)))
    print(f"full labels, five-fold: {format_means(dense_scores)}")
    for name, tumor_fraction in ("anywhere", 0), ("half in the tumor", 0.5):
        rng = np.random.default_rng(0)
        scribbles = [
            simulate_scribbles(*pair, tumor_fraction, rng) for pair in zip(X, y, strict=True)
        ]
        scores, *_ = cross_validate(*arguments, make_folds(len(X)), scribbles)
        print(f"scribbles {name}: {format_means(scores)}")
        print(f"  decrease from full labels: {format_means(dense_scores - scores)}")

    scores, fit_time, _ = cross_validate(*arguments, [([i - 7], [i]) for i in range(len(X))])
    print(f"one training case per test case: {format_means(scores)}; fit {fit_time:.1f} s")


if __name__ == "__main__":
    main()
