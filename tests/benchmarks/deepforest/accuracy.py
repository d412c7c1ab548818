"""AUC and Brier score of the default deep forest and of its bagged root networks.

    VOXGROVE_DATA=... python -m tests.benchmarks.deepforest.accuracy [OPTIONS] [DATASET ...]

The MedMNIST datasets are fitted on their training split and scored on their test split. LIDC has no
such splits, and is cross-validated by patient.
"""

import argparse

import numpy as np
from sklearn.metrics import roc_auc_score

from tests.benchmarks.common import N_JOBS, print_title, time_call
from tests.benchmarks.deepforest.utils import (
    BACKBONE,
    fit_rows,
    format_score,
    load_lidc,
    load_medmnist_split,
    predict_out_of_fold,
    print_scores,
)
from voxgrove.deepforest import DeepRandomForestClassifier

DATASETS = "breastmnist", "pneumoniamnist", "vesselmnist3d", "lidc"


def predict_with_roots(forest, images):
    """Return P(label 1) of the forest, and of its bagged roots."""
    root_proba = forest.predict_trees(images, max_depth=0).mean(axis=0)
    return np.array([forest.predict_proba(images)[:, 1], root_proba[:, 1]])


def score_test_split(forest, name):
    _, seconds = time_call(fit_rows, forest, load_medmnist_split(name))
    print(f"{name}: fit {seconds:.0f} s, {forest.n_networks_.mean():.1f} networks per tree")
    test = load_medmnist_split(name, "test")
    forest_proba, root_proba = predict_with_roots(forest, test.images)
    print_scores("forest", test, forest_proba)
    print_scores("minus bagged roots", test, forest_proba, root_proba)


def cross_validate_lidc(forest, data):
    def fit_and_predict(train, test):
        return predict_with_roots(fit_rows(forest, data, train), data.images[test])

    (forest_proba, root_proba), seconds = time_call(predict_out_of_fold, fit_and_predict, data)
    print(f"lidc: {seconds / 5:.0f} s per fold, {forest.n_networks_.mean():.1f} networks per tree")
    print_scores("forest", data, forest_proba)
    print_scores("minus bagged roots", data, forest_proba, root_proba)
    auc_arguments = roc_auc_score, data.labels, data.groups
    print(f"  AUC of the diameter {format_score(*auc_arguments, data.diameters)}")
    difference = format_score(*auc_arguments, forest_proba, data.diameters)
    print(f"  forest minus diameter {difference}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "datasets", nargs="*", default=DATASETS, help=f"any of {', '.join(DATASETS)}"
    )
    parser.add_argument("--backbone", action="store_const", const=BACKBONE)
    parser.add_argument("--trees", type=int, default=30)
    arguments = parser.parse_args()
    forest = DeepRandomForestClassifier(
        arguments.trees, backbone=arguments.backbone, n_jobs=N_JOBS, random_state=0
    )
    print_title(repr(forest))
    for name in arguments.datasets:
        if name == "lidc":
            cross_validate_lidc(forest, load_lidc())
        else:
            score_test_split(forest, name)


if __name__ == "__main__":
    main()
