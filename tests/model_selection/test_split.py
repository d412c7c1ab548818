import numpy as np
import pytest
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import cross_val_score

from voxgrove.model_selection import RepeatedStratifiedGroupKFold

RNG = np.random.default_rng(0)
GROUPS = np.arange(80).repeat(RNG.integers(1, 9, 80))
RISK = RNG.normal(size=80)[GROUPS]
IS_HIGH_RISK = np.quantile(RISK, 0.8) < RISK
TARGETS = {
    "classes": np.where(IS_HIGH_RISK, "dead", "alive"),
    "continuous": RISK,
    "survival": np.rec.fromarrays([IS_HIGH_RISK, np.exp(-RISK)]),
}


@pytest.mark.parametrize("target_type", TARGETS)
def test_split_repeats_are_distinct_stratified_group_partitions(target_type):
    cv = RepeatedStratifiedGroupKFold(4, 3, random_state=0)
    folds = list(cv.split(GROUPS, TARGETS[target_type], GROUPS))
    assert len({test.tobytes() for _, test in folds}) == cv.get_n_splits() == 12
    for start in 0, 4, 8:
        test_rows = np.concatenate([test for _, test in folds[start : start + 4]])
        assert sorted(test_rows) == list(range(len(GROUPS)))
    for train, test in folds:
        assert not set(GROUPS[train]) & set(GROUPS[test])
        assert len(train) + len(test) == len(GROUPS)
        assert len(test) == pytest.approx(len(GROUPS) / 4, rel=0.15)
        assert np.mean(IS_HIGH_RISK[test]) == pytest.approx(np.mean(IS_HIGH_RISK), abs=0.08)
    repeated_folds = cv.split(GROUPS, TARGETS[target_type], GROUPS)
    assert all(np.array_equal(a[1], b[1]) for a, b in zip(folds, repeated_folds, strict=True))


def test_get_n_splits_defaults_to_100():
    assert RepeatedStratifiedGroupKFold().get_n_splits() == 100


@pytest.mark.parametrize("y", [None, [np.zeros((3, i + 2)) for i in range(4)], list("abcd")])
def test_split_accepts_label_maps_and_paths(y):
    folds = RepeatedStratifiedGroupKFold(2, 1).split(range(4), y, ["p", "q", "p", "q"])
    assert sorted(test.tolist() for _, test in folds) == [[0, 2], [1, 3]]


def test_split_rejects_missing_or_too_few_groups():
    cv = RepeatedStratifiedGroupKFold(5)
    with pytest.raises(ValueError, match="number of groups, 3; got 5"):
        next(cv.split(range(30), [0, 1] * 15, np.arange(30) % 3))
    with pytest.raises(ValueError, match=r"groups must .* got None"):
        next(cv.split(range(30), [0, 1] * 15))


def test_split_requests_groups_with_metadata_routing():
    with config_context(enable_metadata_routing=True):
        cv, y = RepeatedStratifiedGroupKFold(2, 2), TARGETS["classes"]
        assert len(cross_val_score(DummyClassifier(), y, y, cv=cv, params={"groups": GROUPS})) == 4
