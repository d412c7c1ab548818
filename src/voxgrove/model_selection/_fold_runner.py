"""Fitting and prediction of each estimator on each fold, in parallel and with a disk cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from joblib import cpu_count
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing

from voxgrove._cache.disk_cache import Cache
from voxgrove._cache.hashing import compute_hash
from voxgrove._tree import derive_seed
from voxgrove._utils.executors import create_executor
from voxgrove._utils.progress import Verbosity, create_progress_bar
from voxgrove.model_selection._group_routing import fit_with_groups
from voxgrove.model_selection._scorers import Columns, TargetScorer
from voxgrove.model_selection._split import Fold

Results = dict[tuple[str, int], Columns]  # by estimator name and fold index


@dataclass(frozen=True)
class FoldRunner:
    """The data and settings that all folds have in common. It is sent to the workers."""

    X: Any
    scorer: TargetScorer
    patients: NDArray[np.intp] | None
    cache: Cache
    seed: int

    def predict_folds(
        self, estimators: Mapping[str, Any], folds: list[Fold], n_jobs: Any, verbose: Verbosity
    ) -> Results:
        """Return the predictions of each estimator for the test rows of each fold."""
        executor = create_executor(n_jobs, processes=True)
        n_threads = max(1, cpu_count() // executor.n_threads) if executor.is_local else 1
        predict_fold = partial(self._predict_fold, n_threads)

        def run_tasks(indices: list[int], cache_keys: Mapping[str, str]) -> Results:
            tasks = {
                (name, index): (name, estimator, cache_keys.get(name), folds[index], index)
                for index in indices
                for name, estimator in estimators.items()
            }
            arguments = zip(*tasks.values(), strict=True)
            results = executor.map(predict_fold, *arguments, on_progress=bar.update)
            return dict(zip(tasks, results, strict=True))

        indices = list(range(len(folds)))
        with create_progress_bar(len(folds) * len(estimators), "Comparing", verbose) as bar:
            if not self.cache or len(folds) == 1:
                return run_tasks(indices, {})
            # No hash covers all code and global state that an estimator uses. One fold is
            # therefore always recomputed, and its predictions are part of the key of the others.
            check_index = indices.pop(int(np.argmax([len(test) for _, test in folds])))
            results = run_tasks([check_index], {})
            targets = self.scorer.target_columns
            data_hash = compute_hash(self.X, targets, self.patients, version("scikit-learn"))
            cache_keys = {
                name: compute_hash(data_hash, estimator, _round_columns(results[name, check_index]))
                for name, estimator in estimators.items()
            }
            return results | run_tasks(indices, cache_keys)

    def _predict_fold(
        self, n_threads: int, name: str, estimator: Any, key: str | None, fold: Fold, index: int
    ) -> Columns:
        """Fit on the training rows of `fold` and predict its test rows. A `key` enables caching."""
        (train, test), seed = fold, derive_seed(self.seed, index) % 2**31

        def fit_and_predict() -> Columns:
            X, y = (_safe_indexing(data, train) for data in (self.X, self.scorer.y))
            groups = None if self.patients is None else self.patients[train]
            model = fit_with_groups(estimator, X, y, groups, seed, n_threads)
            return self.scorer.predict_columns(model, _safe_indexing(self.X, test))

        columns = (self.cache if key else Cache()).get_or_compute(fit_and_predict, key, fold, seed)
        if pd.DataFrame(columns).isna().any(axis=None):
            raise ValueError(f"estimators[{name!r}] predicted NaN in a fold; expected numbers.")
        return columns


def _round_columns(columns: Columns) -> list[Any]:
    """Round to 7 digits, which removes the effect of the summation order of parallel threads."""
    return [np.char.mod("%.6e", v) if v.dtype.kind == "f" else v for v in columns.values()]
