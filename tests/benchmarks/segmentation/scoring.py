"""Time of `evaluate_segmentation`, MONAI and MedPy on BraTS's three regions.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.scoring

All three use in-memory arrays and one thread. The baselines compute only Dice and two distances.
"""

import numpy as np
import torch
from medpy.metric import binary
from monai import metrics

from tests.benchmarks.common import time_call
from tests.benchmarks.segmentation.utils import BRATS_REGIONS, list_brats_files, load_volumes
from voxgrove.metrics import evaluate_segmentation
from voxgrove.sarf import SARFSegmenter


def score_with_monai(y_true, y_pred):
    masks = [
        torch.tensor(np.stack([np.isin(m, r) for r in BRATS_REGIONS.values()]))[None]
        for m in (y_pred, y_true)
    ]
    return np.transpose(
        [
            metrics.compute_dice(*masks)[0],
            metrics.compute_hausdorff_distance(*masks, True, percentile=95)[0],
            metrics.compute_average_surface_distance(*masks, True, symmetric=True)[0],
        ]
    )


def score_with_medpy(y_true, y_pred):
    pairs = ((np.isin(y_pred, r), np.isin(y_true, r)) for r in BRATS_REGIONS.values())
    return [[metric(*pair) for metric in (binary.dc, binary.hd95, binary.assd)] for pair in pairs]


def main():
    torch.set_num_threads(1)
    images, labels = list_brats_files()
    model = SARFSegmenter(10, random_state=0).fit(images[:5], labels[:5])
    predictions = [np.asarray(image.dataobj) for image in model.predict(images[5:10])]
    label_maps = [volume.array for volume in load_volumes(labels[5:10])]
    report, voxgrove_time = time_call(
        lambda: evaluate_segmentation(label_maps, predictions, "brats", n_jobs=1)
    )
    actual = report[["dice", "hd95", "mean_surface_distance"]].to_numpy()
    print(f"voxgrove: {voxgrove_time / len(label_maps):.3f} s per case")
    for name, baseline, n_cases in ("MONAI", score_with_monai, 5), ("MedPy", score_with_medpy, 1):
        expected, seconds = time_call(list, map(baseline, label_maps[:n_cases], predictions))
        differences = np.abs(np.concatenate(expected) - actual[: 3 * n_cases]).max(axis=0)
        ratio = seconds / n_cases / (voxgrove_time / len(label_maps))
        print(f"{name}: {seconds / n_cases:.2f} s, {ratio:.1f}x; maximum errors {differences}")


if __name__ == "__main__":
    main()
