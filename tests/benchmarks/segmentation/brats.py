"""The default segmenter and both baselines on the same five folds of BraTS 2018.

VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.brats
"""

import numpy as np

from tests.benchmarks.common import N_JOBS, print_title
from tests.benchmarks.segmentation.baselines import BASELINES
from tests.benchmarks.segmentation.utils import (
    BRATS_REGIONS,
    cross_validate,
    format_means,
    list_brats_files,
    load_volumes,
    make_folds,
    make_region_scorer,
    warm_up_kernels,
)
from voxgrove.sarf import SARFSegmenter


def main():
    X, y = load_volumes(list_brats_files())
    warm_up_kernels(SARFSegmenter(4), X, y)
    print_title(f"Dice {' | '.join(BRATS_REGIONS)}; times exclude file I/O")
    arguments = X, y, make_region_scorer(BRATS_REGIONS), make_folds(len(X))
    models = {"voxgrove": SARFSegmenter(n_jobs=N_JOBS, random_state=0)}
    models |= {name: make_baseline(N_JOBS) for name, make_baseline in BASELINES.items()}
    for name, model in models.items():
        scores, *times = cross_validate(model, *arguments)
        print(f"{name}: {format_means(scores)}; fit {times[0]:.1f} s, {times[1]:.2f} s per case")
        if name == "voxgrove":
            voxgrove_scores, voxgrove_times = scores, times
        else:
            fit_speedup, predict_speedup = np.divide(times, voxgrove_times)
            print(f"  voxgrove minus baseline: {format_means(voxgrove_scores - scores)}")
            print(f"  speedup of voxgrove: fit {fit_speedup:.1f}, predict {predict_speedup:.1f}")


if __name__ == "__main__":
    main()
