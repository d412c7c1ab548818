"""Datasets, cross-validation and confidence intervals for the segmentation benchmarks."""

from pathlib import Path

import nibabel as nib
import numpy as np
from sklearn.model_selection import KFold

from tests.benchmarks.common import N_JOBS, get_data_path, time_call
from voxgrove import Volume
from voxgrove.datasets import load_brats, load_decathlon
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter

BRATS_REGIONS = {"whole": (1, 2, 4), "core": (1, 4), "enhancing": (4,)}
HIPPOCAMPUS_REGIONS = {"anterior": 1, "posterior": 2}


def list_brats_files():
    data = load_brats(get_data_path("brats2018"))
    return data.images, data.labels


def list_hippocampus_files():
    data = load_decathlon(get_data_path("Task04_Hippocampus"))
    return data.images, data.labels


def load_volumes(paths):
    """Read paths, in lists nested to any depth, into Volumes. PNG files remain paths."""
    if isinstance(paths, list | tuple):
        return [load_volumes(path) for path in paths]
    if Path(paths).suffix == ".png":
        return paths
    image = nib.load(paths)
    return Volume(np.asarray(image.dataobj), affine=image.affine)


def select_items(items, indices):
    return [items[index] for index in indices]


def make_folds(n_cases, n_folds=5):
    return list(KFold(min(n_folds, n_cases), shuffle=True, random_state=0).split(range(n_cases)))


def make_segmenters(n_steps="auto", **params):
    """Return a SARFSegmenter and a DeepForestSegmenter with the same `params`, on the CPU."""
    from voxgrove.deepforest import DeepForestSegmenter  # other benchmarks run without torch

    params = {"n_jobs": N_JOBS, "random_state": 0, "verbose": False} | params
    return SARFSegmenter(**params), DeepForestSegmenter(n_steps=n_steps, device="cpu", **params)


def make_region_scorer(regions, ignore_label=None):
    return lambda y_true, y_pred: [
        dice_score(y_true, y_pred, region, ignore_label) for region in regions.values()
    ]


def cross_validate(model, X, y, scorer, folds, training_labels=None, on_fold=None):
    """Return the test scores in case order, the median fit time and the mean time per prediction.

    Times are in seconds. `on_fold` is called with each fitted model and its test cases, untimed.
    """
    scores, fit_times, predict_time = {}, [], 0
    for train, test in folds:
        X_train, y_train = select_items(X, train), select_items(training_labels or y, train)
        fit_times.append(time_call(model.fit, X_train, y_train)[1])
        for index in test:
            (prediction,), seconds = time_call(model.predict, [X[index]])
            scores[index] = scorer(y[index], prediction)
            predict_time += seconds
        if on_fold:
            on_fold(model, select_items(X, test))
    table = np.array([scores[index] for index in sorted(scores)])
    return table, np.median(fit_times), predict_time / len(scores)


def format_means(scores):
    """Format the mean of each column, with a 95% bootstrap interval over the cases."""
    resamples = np.random.default_rng(0).integers(len(scores), size=(5000, len(scores)))
    bounds = np.quantile(scores[resamples].mean(axis=1), [0.025, 0.975], axis=0)
    means = zip(scores.mean(axis=0), *bounds, strict=True)
    return " | ".join(f"{mean:.3f} [{low:.3f}, {high:.3f}]" for mean, low, high in means)


def warm_up_kernels(model, X, y):
    """Load the compiled kernels, so that later timings exclude loading them."""
    model.fit(X[:3], y[:3]).predict(X[:1])
