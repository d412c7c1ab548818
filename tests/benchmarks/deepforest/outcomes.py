"""Five-fold regression and survival scores, compared with scikit-learn and scikit-survival.

    VOXGROVE_DATA=... python -m tests.benchmarks.deepforest.outcomes [NAME ...]

NAME is ratings, tabular or phantoms.
"""

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.utils import Bunch
from sksurv import datasets
from sksurv.ensemble import RandomSurvivalForest
from sksurv.preprocessing import encode_categorical

from tests.benchmarks.common import N_JOBS, print_title, select_benchmarks
from tests.benchmarks.deepforest.utils import fit_rows, format_score, load_lidc, predict_out_of_fold
from voxgrove.deepforest import DeepRandomForestRegressor, DeepRandomSurvivalForest
from voxgrove.metrics import concordance_index

COMMON_PARAMS = {"n_jobs": N_JOBS, "random_state": 0}
N_IMAGE_TREES = 9
TABULAR_DATASETS = {
    "veterans": datasets.load_veterans_lung_cancer,
    "whas500": datasets.load_whas500,
    "gbsg2": datasets.load_gbsg2,
    "aids": datasets.load_aids,
    "breast cancer": datasets.load_breast_cancer,
}


def benchmark_ratings():
    print_title(f"LIDC's malignancy rating, from 1 to 5, with {N_IMAGE_TREES} trees")
    data = load_lidc()
    diameters = data.diameters[:, None]

    def predict_fold(train, test):
        forest = fit_rows(
            DeepRandomForestRegressor(N_IMAGE_TREES, **COMMON_PARAMS), data, train, "ratings"
        )
        baseline = RandomForestRegressor(min_samples_leaf=20, **COMMON_PARAMS)
        baseline.fit(diameters[train], data.ratings[train])
        return [forest.predict(data.images[test]), baseline.predict(diameters[test])]

    predictions = predict_out_of_fold(predict_fold, data)
    for metric in r2_score, mean_absolute_error:
        print_comparison(metric.__name__, metric, data.ratings, data.groups, *predictions)


def print_comparison(name, metric, y_true, groups, y_forest, y_baseline):
    forest, baseline, difference = (
        format_score(metric, y_true, groups, *predictions)
        for predictions in ([y_forest], [y_baseline], [y_forest, y_baseline])
    )
    print(f"{name}: voxgrove {forest}, baseline {baseline}, difference {difference}", flush=True)


def compare_survival_forests(name, X, y, n_trees=30):
    def predict_fold(train, test):
        forest = DeepRandomSurvivalForest(n_trees, **COMMON_PARAMS).fit(X[train], y[train])
        X_flat = X.reshape(len(X), -1)
        baseline = RandomSurvivalForest(min_samples_leaf=15, **COMMON_PARAMS).fit(
            X_flat[train], y[train]
        )
        risks = np.array([forest.predict(X[test]), baseline.predict(X_flat[test])])
        # The baseline's risk sums over its fold's event times, so only ranks can be pooled.
        return (risks.argsort().argsort() + 0.5) / len(test)

    data = Bunch(images=X, labels=y[y.dtype.names[0]], groups=None)
    print_comparison(
        name, concordance_index, y, np.arange(len(y)), *predict_out_of_fold(predict_fold, data)
    )


def benchmark_tabular():
    print_title("Concordance on scikit-survival's tabular datasets")
    for name, loader in TABULAR_DATASETS.items():
        X, y = loader()
        compare_survival_forests(name, encode_categorical(X).to_numpy(dtype=float), y)


def benchmark_phantoms(n_samples=400):
    print_title(
        f"Concordance on discs whose size and contrast set the hazard; {N_IMAGE_TREES} trees"
    )
    rng = np.random.default_rng(0)
    size, contrast, x, y = rng.uniform(-1, 1, (4, n_samples, 1, 1))
    rows, columns = np.ogrid[-14:14, -14:14]
    discs = np.hypot(rows - 5 * x, columns - 5 * y) < 6 + 2 * size
    images = discs * (1 + 0.4 * contrast) + rng.normal(0, 0.5, discs.shape)
    risk = 1.5 * (size - contrast).ravel()
    times, censoring_times = rng.exponential(np.exp(-risk)), rng.uniform(0, 5, n_samples)
    outcomes = np.rec.fromarrays([times <= censoring_times, np.minimum(times, censoring_times)])
    print(f"concordance of the true hazard: {concordance_index(outcomes, risk):.3f}")
    compare_survival_forests("phantoms", images, outcomes, N_IMAGE_TREES)


if __name__ == "__main__":
    for benchmark in select_benchmarks(benchmark_ratings, benchmark_tabular, benchmark_phantoms):
        benchmark()
