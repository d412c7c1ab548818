"""Leave-one-out cross-validation on three multiple sclerosis cases (Lesjak et al. 2017).

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.ms_lesions

A lesion is a 26-connected component, and is detected if it overlaps the other map.
"""

import numpy as np
from scipy import ndimage

from tests.benchmarks.common import N_JOBS, get_data_path, print_title
from tests.benchmarks.segmentation.baselines import BASELINES
from tests.benchmarks.segmentation.utils import cross_validate, load_volumes, make_folds
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter


def list_ms_files():
    directories = sorted(get_data_path("ms_lesions").iterdir())
    channels = "t1", "t1post", "t2", "flair"
    images = [[directory / f"{name}.nii.gz" for name in channels] for directory in directories]
    return images, [directory / "lesions.nii.gz" for directory in directories]


def compute_detected_fraction(lesions, other_mask):
    components, n_lesions = ndimage.label(lesions, np.ones((3, 3, 3)))
    return np.count_nonzero(np.unique(components[other_mask > 0])) / max(n_lesions, 1)


def compute_scores(y_true, y_pred):
    recall = compute_detected_fraction(y_true.array, y_pred)
    precision = compute_detected_fraction(y_pred, y_true.array)
    return dice_score(y_true, y_pred), recall, precision


def main():
    X, y = load_volumes(list_ms_files())
    print_title("Mean (each case) of Dice | lesion-wise recall | lesion-wise precision")
    models = {"voxgrove": SARFSegmenter(n_jobs=N_JOBS, random_state=0)}
    models |= {name: make_baseline(N_JOBS) for name, make_baseline in BASELINES.items()}
    for name, model in models.items():
        scores, *_ = cross_validate(model, X, y, compute_scores, make_folds(len(X)))
        print(f"{name}:", " | ".join(f"{s.mean():.3f} {s.round(2)}" for s in scores.T))


if __name__ == "__main__":
    main()
