"""GPU training time of `published()` on 1,282 crops of 64 x 64, with CUDA graphs and eagerly.

    python -m tests.benchmarks.deepforest.gpu

The crops are phantoms. The eager loop trains one network at a time for a few trees, and its time is
extrapolated by the number of steps. Its AUC is compared with that of the same trees trained with
CUDA graphs. The default forest is timed on the same crops.
"""

from unittest.mock import patch

import torch

from tests.benchmarks.common import time_call
from tests.benchmarks.deepforest.utils import print_scores
from voxgrove.datasets import make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.deepforest._ensemble import forest_builder

N_TRAIN, N_TEST, N_EAGER_TREES = 1282, 600, 3


def count_steps(forest):
    return sum(len(losses) for tree in forest.loss_curves_ for losses in tree.values())


def main(device="cuda"):
    if device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark requires a CUDA device.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    train = make_lesions(N_TRAIN, size=64, random_state=0)
    test = make_lesions(N_TEST, size=64, random_state=1)

    def fit_forest(name, factory=DeepRandomForestClassifier.published, **parameters):
        forest = factory(device=device, random_state=0, **parameters)
        _, seconds = time_call(forest.fit, train.images, train.labels, train.groups)
        summary = f"{forest.n_networks_.mean():.1f} networks per tree, {count_steps(forest)} steps"
        print(f"{name}: {seconds:.1f} s, {forest.n_estimators} trees, {summary}")
        return forest, seconds

    fit_forest("CUDA initialization and JIT compilation", n_estimators=2, n_steps=5)
    published, seconds = fit_forest("published")
    tree_probabilities = published.predict_trees(test.images)[..., 1]
    print_scores("published", test, tree_probabilities.mean(axis=0))

    with patch.object(forest_builder, "choose_stream_count", return_value=0):
        eager, eager_seconds = fit_forest("eager", n_estimators=N_EAGER_TREES)
    total_seconds = eager_seconds * count_steps(published) / count_steps(eager)
    speedup = total_seconds / seconds
    print(f"  extrapolated to all trees: {total_seconds:.0f} s, {speedup:.1f} times as long")
    probabilities = (
        tree_probabilities[:N_EAGER_TREES].mean(axis=0),
        eager.predict_proba(test.images)[:, 1],
    )
    print_scores(f"published minus eager, {N_EAGER_TREES} trees", test, *probabilities)
    print(f"  maximum probability difference: {abs(probabilities[0] - probabilities[1]).max():.1g}")

    default, _ = fit_forest("default", DeepRandomForestClassifier)
    print_scores("default", test, default.predict_proba(test.images)[:, 1])


if __name__ == "__main__":
    main()
