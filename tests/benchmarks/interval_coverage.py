"""Coverage of the 95% confidence intervals of `compare`, in simulated studies.

    python -m tests.benchmarks.interval_coverage

Each patient has three near-duplicate samples. Only the first feature can depend on the class. The
true value is the AUC of the folds' models on 4,000 new patients.
"""

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import roc_auc_score

from voxgrove.model_selection import RepeatedStratifiedGroupKFold, compare

N_STUDIES = 500
SCENARIOS = [  # patients, effect, repeats, features
    *((30, 1.2, 1, 5), (100, 1.2, 1, 5), (100, 1.2, 10, 5), (100, 0.5, 1, 5)),
    *((100, 0, 1, 5), (100, 0, 10, 5), (100, 1.2, 1, 50), (100, 0, 1, 50)),
]


class NearestMeanClassifier(ClassifierMixin, BaseEstimator):
    """Predicts the class with the nearest mean. Fitting takes microseconds."""

    def fit(self, X, y):
        self.classes_ = np.arange(2)
        mean_0, mean_1 = X[y == 0].mean(axis=0), X[y == 1].mean(axis=0)
        self.direction_, self.midpoint_ = mean_1 - mean_0, (mean_1 + mean_0) / 2
        return self

    def decision_function(self, X):
        return (X - self.midpoint_) @ self.direction_

    def predict(self, X):
        return (self.decision_function(X) > 0).astype(int)


def simulate_patients(rng, n_patients, effect, n_copies, n_features):
    y, groups = np.arange(n_patients) % 2, np.arange(n_patients).repeat(n_copies)
    X = rng.normal(size=(n_patients, n_features)) + effect * np.outer(y, np.eye(n_features)[0])
    return X[groups] + rng.normal(0, 0.05, (len(groups), n_features)), y[groups], groups


def run_study(seed, n_patients, effect, n_repeats, n_features):
    rng = np.random.default_rng(seed)
    X, y, groups = simulate_patients(rng, n_patients, effect, 3, n_features)
    X_test, y_test, _ = simulate_patients(rng, 4000, effect, 1, n_features)
    folds = list(RepeatedStratifiedGroupKFold(5, n_repeats, seed).split(X, y, groups))
    table = compare({"model": NearestMeanClassifier()}, X, y, groups, folds, tol=0.01).table.iloc[0]
    scores = [
        NearestMeanClassifier().fit(X[rows], y[rows]).decision_function(X_test)
        for rows, _ in folds[:5]
    ]
    true_auc = roc_auc_score(np.tile(y_test, 5), np.concatenate(scores))
    return (
        table.auc,
        table.auc_high - table.auc_low,
        table.auc_low > true_auc,
        table.auc_high < true_auc,
    )


if __name__ == "__main__":
    print("patients | effect | repeats | features | AUC | width | coverage | too high | too low")
    for scenario in SCENARIOS:
        studies = Parallel(2)(delayed(run_study)(seed, *scenario) for seed in range(N_STUDIES))
        auc, width, high, low = np.mean(studies, axis=0)
        fractions = (f"{fraction:.1%}" for fraction in (1 - high - low, high, low))
        print(*scenario, f"{auc:.3f}", f"{width:.3f}", *fractions, sep=" | ", flush=True)
