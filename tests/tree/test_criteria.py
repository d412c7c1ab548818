import numpy as np
import pytest
from scipy.stats import entropy

from voxgrove._tree import CLASS_CRITERIA, CRITERIA
from voxgrove._tree.criteria import compute_split_gain


def compute_gain(criterion, left, right):
    left, right = np.array(left, dtype=float), np.array(right, dtype=float)
    return compute_split_gain(CRITERIA[criterion], left, left + right)


def compute_gini_impurity(counts):
    return 1 - np.sum((counts / counts.sum()) ** 2)


def reference_gini_coefficient(counts):
    """Return the mean absolute difference of the class fractions, divided by twice their mean."""
    fractions = counts / counts.sum()
    return np.abs(fractions[:, None] - fractions).mean() / (2 * fractions.mean())


@pytest.fixture(params=[2, 3, 7])
def splits(request):
    """Weighted class totals of two children, some of them 0."""
    rng = np.random.default_rng(0)
    totals = rng.random((40, 2, request.param)) * rng.integers(3, size=(40, 2, request.param))
    return totals[totals.any(axis=2).all(axis=1)]


@pytest.mark.parametrize(
    ("criterion", "impurity"), [("gini", compute_gini_impurity), ("entropy", entropy)]
)
def test_split_gain_equals_impurity_decrease(criterion, impurity, splits):
    for left, right in splits:
        child_impurity = np.average(
            [impurity(left), impurity(right)], weights=[left.sum(), right.sum()]
        )
        assert compute_gain(criterion, left, right) == pytest.approx(
            impurity(left + right) - child_impurity
        )


def test_gini_coefficient_gain_is_unweighted_sum_over_children(splits):
    for left, right in splits:
        expected = reference_gini_coefficient(left) + reference_gini_coefficient(right)
        assert compute_gain("gini_coefficient", left, right) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("criterion", "expected"), [("gini", 0.5), ("entropy", np.log(2)), ("gini_coefficient", 1)]
)
def test_split_gain_of_perfect_binary_split_matches_closed_form(criterion, expected):
    assert compute_gain(criterion, [4, 0], [0, 4]) == pytest.approx(expected)


def test_only_gini_coefficient_prefers_single_sample_split():
    unbalanced, balanced = ([1, 0], [49, 50]), ([35, 15], [15, 35])
    assert compute_gain("gini_coefficient", *unbalanced) > compute_gain(
        "gini_coefficient", *balanced
    )
    assert compute_gain("gini", *unbalanced) < compute_gain("gini", *balanced)
    assert compute_gain("entropy", *unbalanced) < compute_gain("entropy", *balanced)


@pytest.mark.parametrize("criterion", CLASS_CRITERIA)
def test_split_gain_with_empty_child_is_zero(criterion):
    assert compute_gain(criterion, [0, 0], [3, 1]) == compute_gain(criterion, [3, 1], [0, 0]) == 0


@pytest.mark.parametrize("criterion", CLASS_CRITERIA)
@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_split_gain_is_invariant_to_weight_scale(criterion, scale):
    left, right = np.array([5, 1, 0]), np.array([2, 3, 4])
    assert compute_gain(criterion, scale * left, scale * right) == pytest.approx(
        compute_gain(criterion, left, right)
    )


def test_variance_gain_equals_weighted_variance_decrease():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=30), rng.random(30)
    totals = np.column_stack((weights, weights * values))

    def compute_squared_error(rows):
        return np.cov(values[rows], aweights=weights[rows], ddof=0) * weights[rows].sum()

    for n_left in range(2, 29):
        left, right = slice(n_left), slice(n_left, None)
        expected = (
            compute_squared_error(slice(None))
            - compute_squared_error(left)
            - compute_squared_error(right)
        ) / weights.sum()
        assert compute_gain("variance", totals[left].sum(0), totals[right].sum(0)) == pytest.approx(
            expected
        )
