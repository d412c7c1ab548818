"""Fit time, prediction time and AUC of the default deep forest and two PyTorch baselines.

    VOXGROVE_DATA=... python -m tests.benchmarks.deepforest.speed [breastmnist] [lidc]

All models are fitted on the same two thirds of the patients, and scored on the rest; no test split
is read. A slow baseline has fewer than 30 members. Its times are then extrapolated, and its AUC is
compared with that of the same number of voxgrove trees.
"""

import sys

import numpy as np
from sklearn.metrics import roc_auc_score

from tests.benchmarks.common import N_JOBS, print_title, time_call
from tests.benchmarks.deepforest.baselines import BASELINES, BaggedEnsemble
from tests.benchmarks.deepforest.utils import (
    fit_rows,
    format_score,
    get_groups,
    load_crops,
    make_folds,
)
from voxgrove.deepforest import DeepRandomForestClassifier

N_TREES, N_BULK_IMAGES = 30, 10_000
N_MEMBERS = {"breastmnist": (30, 4), "lidc": (6, 2)}  # one count per baseline


def measure_times(model, data, train):
    """Return the seconds to fit, to predict one image, and to predict `N_BULK_IMAGES`."""
    fit_time = time_call(fit_rows, model, data, train)[1]
    single_time = np.median([time_call(model.predict_proba, data.images[:1])[1] for _ in range(9)])
    bulk_images = data.images[np.arange(N_BULK_IMAGES) % len(data.images)]
    return np.array([fit_time, single_time, time_call(model.predict_proba, bulk_images)[1]])


def format_times(seconds):
    return "fit {:.0f} s, one image {:.3f} s, 10,000 images {:.1f} s".format(*seconds)


def compare_on_dataset(name):
    data = load_crops(name)
    train, test = make_folds(data, n_folds=3)[0]
    print_title(f"{name}: {len(train)} images to fit, {len(test)} to score")
    groups = np.unique(get_groups(data)[test], return_inverse=True)[1]
    auc_arguments = roc_auc_score, data.labels[test], groups
    fit_rows(DeepRandomForestClassifier(3, n_steps=5), data, train)  # loads the split kernels
    forest = DeepRandomForestClassifier(N_TREES, n_jobs=N_JOBS, random_state=0)
    forest_times = measure_times(forest, data, train)
    tree_proba = forest.predict_trees(data.images[test])[..., 1]
    auc = format_score(*auc_arguments, tree_proba.mean(axis=0))
    print(f"voxgrove: {format_times(forest_times)}, AUC {auc}", flush=True)
    for (label, fit_member), n_members in zip(BASELINES.items(), N_MEMBERS[name], strict=True):
        baseline = BaggedEnsemble(fit_member, n_members, N_JOBS)
        baseline_times = measure_times(baseline, data, train) * N_TREES / n_members
        proba = baseline.predict_proba(data.images[test])[:, 1]
        print(f"{label}, from {n_members} members: {format_times(baseline_times)}")
        auc = format_score(*auc_arguments, proba)
        print(f"  ratios {(baseline_times / forest_times).round(1)}, AUC {auc}")
        difference = format_score(*auc_arguments, tree_proba[:n_members].mean(axis=0), proba)
        print(f"  AUC of {n_members} voxgrove trees minus baseline: {difference}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or N_MEMBERS:
        compare_on_dataset(name)
