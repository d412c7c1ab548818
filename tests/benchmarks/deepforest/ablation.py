"""Ablation of the default deep forest, by cross-validation on training data.

    VOXGROVE_DATA=... python -m tests.benchmarks.deepforest.ablation [OPTIONS] [DATASET ...]

Each row changes one setting of the default. Its scores are paired differences from bagging, which
averages the default forest's root networks.
"""

import argparse
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from tests.benchmarks.common import N_JOBS, print_title, time_call
from tests.benchmarks.deepforest.utils import (
    fit_rows,
    load_crops,
    predict_out_of_fold,
    print_scores,
)
from voxgrove.deepforest import DeepRandomForestClassifier

VARIANTS = {
    "pixels only": {"views": "pixels"},
    "filters only": {"views": "filters"},
    "leaf network only": {"average_path": False},
    "equation 1": {"criterion": "gini_coefficient", "min_samples_leaf": 1},
    "children retrain all layers": {"share_trunk": False},
}


def predict_fold(forest, data, train, test):
    """Return P(label 1), of shape (2, n_trees, n_samples): for the trees and for their roots."""
    fit_rows(forest, data, train)
    return np.array([forest.predict_trees(data.images[test], depth)[..., 1] for depth in (None, 0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="*", default=("breastmnist", "lidc"))
    parser.add_argument("--trees", type=int, default=6)
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(VARIANTS)))
    arguments = parser.parse_args()

    def cross_validate(data, **params):
        forest = DeepRandomForestClassifier(
            arguments.trees, calibrate=False, n_jobs=N_JOBS, random_state=0, **params
        )
        (trees, roots), seconds = time_call(
            predict_out_of_fold, partial(predict_fold, forest, data), data
        )
        summary = f"{seconds / 5:.0f} s per fold, {forest.n_networks_.mean():.1f} networks per tree"
        return trees.mean(axis=0), roots, summary

    for name in arguments.datasets:
        print_title(f"{name}, five folds, {arguments.trees} trees")
        data = load_crops(name)
        forest_proba, roots, summary = cross_validate(data)
        bagged_proba = roots.mean(axis=0)
        root_aucs = [roc_auc_score(data.labels, root) for root in roots]
        print(f"  AUC per root network: mean {np.mean(root_aucs):.3f}, best {max(root_aucs):.3f}")
        print_scores("bagged roots", data, bagged_proba)
        print_scores(f"forest ({summary})", data, forest_proba)
        print_scores("forest minus bagging", data, forest_proba, bagged_proba)
        for row in arguments.rows:
            label, params = list(VARIANTS.items())[row]
            forest_proba, _, summary = cross_validate(data, **params)
            print_scores(f"{label} ({summary})", data, forest_proba, bagged_proba)


if __name__ == "__main__":
    main()
