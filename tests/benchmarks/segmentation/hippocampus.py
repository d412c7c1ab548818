"""The default segmenter on five folds of the Decathlon's Hippocampus task.

VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.hippocampus
"""

from tests.benchmarks.common import N_JOBS, get_data_path, print_title
from tests.benchmarks.segmentation.utils import (
    cross_validate,
    format_means,
    make_folds,
    make_region_scorer,
    warm_up_kernels,
)
from voxgrove.datasets import load_decathlon
from voxgrove.sarf import SARFSegmenter

REGIONS = {"anterior": 1, "posterior": 2}


def main():
    data = load_decathlon(get_data_path("Task04_Hippocampus"))
    X, y = data.images, data.labels
    warm_up_kernels(SARFSegmenter(4), X, y)
    print_title(f"Dice {' | '.join(REGIONS)}; times include reading the files")
    model = SARFSegmenter(n_jobs=N_JOBS, random_state=0)
    scores, fit_time, predict_time = cross_validate(
        model, X, y, make_region_scorer(REGIONS), make_folds(len(X))
    )
    print(f"voxgrove: {format_means(scores)}; fit {fit_time:.1f} s, {predict_time:.3f} s per case")


if __name__ == "__main__":
    main()
