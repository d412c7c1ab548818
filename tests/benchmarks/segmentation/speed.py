"""Time and peak memory of the segmenter on BraTS 2018, compared with the baselines.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.speed [NAME ...]

NAME is files, unsampled, hierarchy or memory. brats.py measures the times without file I/O.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.segmentation import slic

from tests.benchmarks.common import (
    N_JOBS,
    print_peak_memory,
    print_title,
    select_benchmarks,
    time_call,
)
from tests.benchmarks.segmentation.baselines import BASELINES, make_unsampled_forest
from tests.benchmarks.segmentation.utils import (
    BRATS_REGIONS,
    format_means,
    list_brats_files,
    load_volumes,
    warm_up_kernels,
)
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy

N_TRAIN = 16


def make_segmenter():
    return SARFSegmenter(n_jobs=N_JOBS, random_state=0)


def benchmark_files(X, y):
    print_title(f"With file I/O: a fit on {N_TRAIN} cases, and the median time of the other cases")
    warm_up_kernels(SARFSegmenter(4), X, y)
    times = {}
    with tempfile.TemporaryDirectory() as output_directory:

        def write_prediction(model, case):
            model.predict([case])[0].to_filename(Path(output_directory, "labels.nii.gz"))

        models = {"voxgrove": make_segmenter()}
        models |= {name: make_baseline(N_JOBS) for name, make_baseline in BASELINES.items()}
        for name, model in models.items():
            _, fit_time = time_call(model.fit, X[:N_TRAIN], y[:N_TRAIN])
            runs = [time_call(write_prediction, model, case)[1] for case in 2 * X[N_TRAIN:]]
            predict_time = np.median(runs)
            times[name] = np.array([fit_time, predict_time])
            ratios = (times[name] / times["voxgrove"]).round(1)
            print(f"{name}: fit {fit_time:.1f} s, {predict_time:.2f} s per case; ratios {ratios}")


def benchmark_unsampled(X, y):
    print_title("The voxel forest on every brain voxel, extrapolated from 2 trees of 4 cases")
    X, y = load_volumes(X[:N_TRAIN]), load_volumes(y[:N_TRAIN])
    warm_up_kernels(SARFSegmenter(4), X, y)
    _, voxgrove_time = time_call(make_segmenter().fit, X, y)
    baseline = make_unsampled_forest(N_JOBS, N_JOBS)
    samples, feature_time = time_call(baseline.sample_voxels, X[:4], y[:4])
    _, tree_time = time_call(baseline.classifier.fit, *samples)
    # Training time is superlinear in the number of samples, so this is a lower bound.
    total_time = (feature_time + tree_time * 50 / N_JOBS) * N_TRAIN / 4
    print(f"50 trees on {N_TRAIN} cases: {total_time:.0f} s")
    print(f"voxgrove: {voxgrove_time:.1f} s, speedup {total_time / voxgrove_time:.0f}")


def compute_achievable_dice(supervoxels, labels, brain):
    """Return the Dice per region if each supervoxel is assigned its most frequent label."""
    supervoxel_ids, y_true = supervoxels[brain].astype(np.int64), labels[brain]
    histograms = np.bincount(
        supervoxel_ids * 5 + y_true, minlength=5 * supervoxel_ids.max() + 5
    ).reshape(-1, 5)
    y_pred = histograms.argmax(axis=1)[supervoxel_ids]
    return [dice_score(y_true[None], y_pred[None], region) for region in BRATS_REGIONS.values()]


def benchmark_hierarchy(X, y, scale=3):
    print_title(f"All scales against one level of skimage's SLIC, compared at scale {scale}")
    SupervoxelHierarchy().fit(X[0])
    results = {}
    for case, labels in zip(load_volumes(X[::5]), load_volumes(y[::5]), strict=True):
        hierarchy, seconds = time_call(SupervoxelHierarchy(n_jobs=N_JOBS, random_state=0).fit, case)
        supervoxels, n_supervoxels = hierarchy.label_map(scale), len(hierarchy.sizes(scale))
        (box,) = ndimage.find_objects((supervoxels >= 0).view(np.uint8))
        brain, y_true = supervoxels[box] >= 0, labels.array[box]
        results.setdefault("voxgrove", []).append(
            [seconds, n_supervoxels, *compute_achievable_dice(supervoxels[box], y_true, brain)]
        )

        channels = np.stack([image.array[box] for image in case], axis=3).astype(np.float32)
        channels = ((channels - channels[brain].mean(0)) / channels[brain].std(0)).clip(-5, 5)
        # These are skimage's fastest settings: with a mask, it initializes by a slow k-means.
        for compactness in 0.03, 0.1, 0.3:
            params = {"n_segments": brain.size // 4**3, "enforce_connectivity": False}
            slic_labels, seconds = time_call(
                partial(slic, compactness=compactness, **params), channels
            )
            row = [
                seconds,
                len(np.unique(slic_labels[brain])),
                *compute_achievable_dice(slic_labels, y_true, brain),
            ]
            results.setdefault(f"skimage, compactness {compactness}", []).append(row)
    for name, rows in results.items():
        seconds, n_supervoxels = np.mean(rows, axis=0)[:2]
        dice = format_means(np.array(rows)[:, 2:])
        print(f"{name}: {seconds:.2f} s, {n_supervoxels:.0f} supervoxels, achievable Dice {dice}")


def benchmark_memory(X, y):
    print_title("Peak resident memory of a new process; the 200 cases are 10 copies of the 20")
    model = make_segmenter().fit(X[:N_TRAIN], y[:N_TRAIN])
    print_peak_memory(model, "predict", X[-1:])
    print_peak_memory(make_segmenter(), "fit", 10 * X, 10 * y, 10 * [*range(20)])


if __name__ == "__main__":
    for benchmark in select_benchmarks(
        benchmark_files, benchmark_unsampled, benchmark_hierarchy, benchmark_memory
    ):
        benchmark(*list_brats_files())
