"""Dice and time of both segmenters, the networks alone and a MONAI U-Net, on ten tasks.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.tasks TASK... [--validate] [--unet]

--validate scores every third training case instead of the test split, and trains on the others.
--unet runs the U-Net on the first fold instead, for twice the CPU time that DeepForestSegmenter's
fit took in the last run without that option.

SARFSegmenter is the model that DeepForestSegmenter fits first, so both are timed in one fit. Times
exclude reading NIfTI files. With several regions, the last column is their mean.
"""

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from tests.benchmarks.common import N_JOBS, get_data_path, print_title, time_call
from tests.benchmarks.segmentation.ms_lesions import list_ms_files
from tests.benchmarks.segmentation.unet_baseline import UNetSegmenter, upsample_to_labels
from tests.benchmarks.segmentation.utils import (
    BRATS_REGIONS,
    HIPPOCAMPUS_REGIONS,
    cross_validate,
    format_means,
    list_brats_files,
    list_hippocampus_files,
    load_volumes,
    make_folds,
    make_region_scorer,
    make_segmenters,
    select_items,
    warm_up_kernels,
)
from voxgrove.datasets import load_dataset
from voxgrove.deepforest._segmentation import segmenter
from voxgrove.deepforest._segmentation.ensemble import NetworkEnsemble

RESULTS_DIRECTORY = Path("build/benchmarks")
# By task, as a user would choose them: the resolution follows the size of the structures, and
# anatomy with a fixed orientation is not mirrored.
PARAMS_2D = {"patch_size": 128, "strides": (2, 2, 2, 2)}
UNET_PARAMS = {
    "atrium": {"downsampling": 2, "mirror": False},
    "fetal_head": {"downsampling": 4, **PARAMS_2D},
    "vessels": {"patch_size": 64, "strides": (1, 2, 2)},
    "cardiac_scribbles": {"downsampling": 2, "mirror": False, **PARAMS_2D},
    "glioma_flair": {"downsampling": 2, **PARAMS_2D},
    "lung_tumor": {"downsampling": 2},
    "hippocampus": {"mirror": False},
    "brats": {"downsampling": 2},
    "ms_lesions": {"patch_size": 32, "strides": (1, 2, 2)},
    "hippocampus_3": {"mirror": False},
}
REGIONS = {
    "cardiac_scribbles": {f"label {label}": label for label in (1, 2, 3)},
    "hippocampus": HIPPOCAMPUS_REGIONS,
    "hippocampus_3": HIPPOCAMPUS_REGIONS,
    "brats": BRATS_REGIONS,
}
IGNORE_LABELS = {"cardiac_scribbles": 4}


def split_for_validation(indices):
    return np.delete(indices, np.s_[::3]), indices[::3]


def list_task_files(task, validate):
    """Return the images, the label maps and the folds of `task`."""
    if task in ("brats", "ms_lesions"):
        X, y = list_brats_files() if task == "brats" else list_ms_files()
        if validate and task == "brats":
            return X, y, [split_for_validation(np.arange(len(X)))]
        return X, y, make_folds(len(X))
    if task in ("hippocampus", "hippocampus_3"):
        X, y = list_hippocampus_files()
        train, test = make_folds(len(X))[0]
        train, test = split_for_validation(train) if validate else (train, test)
        return X, y, [(train, test) if task == "hippocampus" else (train[:3], test[:30])]
    train = load_dataset(get_data_path("segmentation") / task / "train")
    if validate:
        return train.images, train.labels, [split_for_validation(np.arange(len(train.images)))]
    test = load_dataset(get_data_path("segmentation") / task / "test")
    X, y = [*train.images, *test.images], [*train.labels, *test.labels]
    return X, y, [np.split(np.arange(len(X)), [len(train.images)])]


def predict_with_networks(model, case):
    """Return the argmax of the networks' probabilities, as the cascade receives them."""
    outputs, predict_proba = [], NetworkEnsemble.predict_proba

    def record_output(*arguments):
        grid = predict_proba(*arguments)
        outputs.append((torch.tensor(grid.values).movedim(3, 0), grid.factors))
        return grid

    with patch.object(NetworkEnsemble, "predict_proba", record_output):
        model.predict([case])
    image = model.protocol_.load_case(case, "case", N_JOBS)
    return upsample_to_labels(*outputs[0], image, model.classes_)


def print_scores(name, scores, suffix=""):
    if scores.shape[1] > 1:
        scores = np.column_stack([scores, scores.mean(axis=1)])
    print(f"{name}: {format_means(scores)}{suffix}")


def fit_segmenters(X, y, ignore_label):
    """Return both fitted segmenters, their fit times, and the CPU time of DeepForestSegmenter."""
    (sarf, deep), fit_model, times = (
        make_segmenters(ignore_label=ignore_label),
        segmenter.fit_model,
        [],
    )

    def record_baseline(*arguments):
        result, seconds = time_call(fit_model, *arguments)
        sarf._set_fit_result(result)
        times.append(seconds)
        return result

    cpu_start = time.process_time()
    with patch.object(segmenter, "fit_model", record_baseline):
        times.append(time_call(deep.fit, X, y)[1])
    return (sarf, deep), times, time.process_time() - cpu_start


def benchmark_segmenters(task, X, y, folds, scorer, results_path):
    ignore_label = IGNORE_LABELS.get(task)
    warm_up_kernels(make_segmenters(n_estimators=2, n_steps=4, ignore_label=ignore_label)[1], X, y)
    results, network_scores = defaultdict(list), []
    for train, test in folds:
        X_train, y_train = select_items(X, train), select_items(y, train)
        (sarf, deep), fit_times, cpu_time = fit_segmenters(X_train, y_train, ignore_label)
        results["fit_times"].append(fit_times)
        results["cpu_times"].append(cpu_time)
        for index in test:
            calls = [time_call(model.predict, [X[index]]) for model in (sarf, deep)]
            results["scores"].append([scorer(y[index], labels) for (labels,), _ in calls])
            results["predict_times"].append([seconds for _, seconds in calls])
            if deep.networks_ is not None:
                network_scores.append(scorer(y[index], predict_with_networks(deep, X[index])))
    np.savez(results_path, **results)

    scores = np.swapaxes(results["scores"], 0, 1)
    fit, predict = np.median(results["fit_times"], 0), np.mean(results["predict_times"], 0)
    for i, name in enumerate(["SARFSegmenter", "DeepForestSegmenter"]):
        suffix = f"; fit {fit[i]:.1f} s ({fit[i] / fit[0]:.1f}x)"
        suffix += f", {predict[i]:.3f} s per case ({predict[i] / predict[0]:.1f}x)"
        print_scores(name, scores[i], suffix)
    print_scores("  minus SARFSegmenter", scores[1] - scores[0])
    print(f"  networks used for {len(network_scores)} of {scores.shape[1]} cases")
    if network_scores:
        print_scores("  networks alone", np.array(network_scores))


def benchmark_unet(task, X, y, folds, scorer, results_path):
    results = np.load(results_path)
    seconds = 2 * results["cpu_times"][0]
    unet = UNetSegmenter(seconds, ignore_label=IGNORE_LABELS.get(task), **UNET_PARAMS[task])
    scores, *_ = cross_validate(unet, X, y, scorer, folds[:1])
    print_scores("UNetSegmenter", scores, f"; {unet.n_steps_} steps in {seconds:.0f} CPU seconds")
    gains = results["scores"][: len(scores), 1] - scores
    print_scores("DeepForestSegmenter minus UNetSegmenter", gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=UNET_PARAMS)
    parser.add_argument("--unet", action="store_true", help="run the MONAI U-Net instead")
    parser.add_argument("--validate", action="store_true", help="hold out training cases instead")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    benchmark = benchmark_unet if arguments.unet else benchmark_segmenters
    for task in arguments.tasks:
        X, y, folds = list_task_files(task, arguments.validate)
        regions = REGIONS.get(task, {"foreground": 1})
        scorer = make_region_scorer(regions, IGNORE_LABELS.get(task))
        path = RESULTS_DIRECTORY / f"{task}_{'validation' if arguments.validate else 'test'}.npz"
        print_title(f"{task}, {len(folds)} fold(s): Dice {' | '.join(regions)}")
        benchmark(task, *load_volumes((X, y)), folds, scorer, path)


if __name__ == "__main__":
    main()
