"""Selection of each tree's training samples. Groups, such as patients, are never split."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

_MAX_DISTINCT_WEIGHTS = 5


def encode_groups(groups: ArrayLike | None, n_samples: int) -> NDArray[np.intp]:
    """Validate `groups` and encode them as integers from 0. None means one group per sample."""
    if groups is None:
        return np.arange(n_samples)
    names = check_array(
        groups, input_name="groups", ensure_2d=False, dtype=None, ensure_all_finite=False
    )
    if names.shape != (n_samples,):
        raise ValueError(f"groups must have shape ({n_samples},), like X; got {names.shape}.")
    if any(name is None or name != name for name in names):
        raise ValueError("groups contains None or NaN. Assign each such sample a unique group.")
    distinct, indices = np.unique(names, return_inverse=True)
    # pandas can convert integer IDs to floats, but class weights have a few values, including 1.
    if floats := [name for name in distinct.tolist() if isinstance(name, float)]:
        is_fractional = not all(name.is_integer() for name in floats)
        are_few = len(floats) <= min(_MAX_DISTINCT_WEIGHTS, n_samples / 4)
        if is_fractional or (are_few and 1 in floats):
            raise ValueError(
                f"groups must contain patient IDs, as integers or strings; got floats such as "
                f"{floats[:3]}. The third argument of fit is groups, not sample_weight: pass "
                "weights as sample_weight= to an estimator that supports them."
            )
    return indices


def draw_bootstrap(groups: NDArray[np.intp], seed: int) -> NDArray[np.intp]:
    """Resample the groups with replacement; return each sample's count, shape (n_samples,)."""
    n_groups = groups.max() + 1
    sampled_groups = np.random.default_rng(seed).integers(n_groups, size=n_groups)
    return np.bincount(sampled_groups, minlength=n_groups)[groups]


def draw_subsets(n_groups: int, fraction: float, n_trees: int, seed: int) -> NDArray[np.bool_]:
    """Sample a `fraction` of the groups for each tree, without replacement.

    Returns the in-bag mask, of shape (n_trees, n_groups). Each tree holds out the groups with the
    lowest holdout counts so far, so that all groups have about equally many out-of-bag trees.
    """
    n_held_out = n_groups - max(1, int(fraction * n_groups + 0.5))
    rng = np.random.default_rng(seed)
    in_bag = np.ones((n_trees, n_groups), dtype=bool)
    holdout_counts = np.zeros(n_groups)
    for tree_in_bag in in_bag:
        held_out = np.argsort(holdout_counts + rng.random(n_groups))[:n_held_out]
        tree_in_bag[held_out] = False
        holdout_counts[held_out] += 1
    return in_bag
