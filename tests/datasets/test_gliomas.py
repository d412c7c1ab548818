import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import precision_recall_curve

from voxgrove.datasets import make_gliomas


@pytest.fixture(scope="module")
def gliomas():
    return make_gliomas(4, random_state=0)


def compute_max_dice(y_true, score):
    precision, recall, _ = precision_recall_curve(y_true, score)
    return np.max(2 * precision * recall / (precision + recall + 1e-12))


def test_make_gliomas_matches_brats_format(gliomas):
    assert len(gliomas.names) == 4
    for image, labels in zip(gliomas.images, gliomas.labels, strict=True):
        assert (image.shape, image.spacing) == ((64, 76, 56, 4), (2, 2, 2))
        assert_array_equal(image.affine, labels.affine)
        assert set(np.unique(labels.array)) == set(gliomas.label_names) == {0, 1, 2, 4}
        brain = image.array.all(axis=3)
        assert 0.2 < brain.mean() < 0.5
        assert not image.array[~brain].any()
        assert not labels.array[~brain].any()


@pytest.mark.parametrize("region", [(1, 2, 4), (1, 4), (4,)])
def test_make_gliomas_per_case_threshold_has_low_dice(gliomas, region):
    scores = []
    for image, labels in zip(gliomas.images, gliomas.labels, strict=True):
        brain = image.array[..., 0] > 0
        values, y_true = image.array[brain][::5], np.isin(labels.array[brain][::5], region)
        scores.append(max(compute_max_dice(y_true, sign * v) for v in values.T for sign in (1, -1)))
    assert np.mean(scores) < 0.6


def test_make_gliomas_healthy_tissue_is_roughly_symmetric(gliomas):
    t2 = gliomas.images[0].array[..., 2]
    healthy = (t2 > 0) & (gliomas.labels[0].array == 0)
    healthy_pairs = healthy & healthy[::-1]
    assert 0.5 < np.corrcoef(t2[healthy_pairs], t2[::-1][healthy_pairs])[0, 1] < 0.95


def test_make_gliomas_is_determined_by_seed():
    one_case, two_cases, other_seed = (
        make_gliomas(n, (12, 14, 10), (1, 2, 3), seed) for n, seed in [(1, 0), (2, 0), (1, 1)]
    )
    assert one_case.images[0].spacing == (1, 2, 3)
    assert_array_equal(one_case.images[0].array, two_cases.images[0].array)
    assert not np.array_equal(one_case.images[0].array, other_seed.images[0].array)


@pytest.mark.parametrize(("name", "value"), [("n_cases", 0), ("shape", (32, 32)), ("spacing", -1)])
def test_make_gliomas_invalid_parameter_raises(name, value):
    with pytest.raises(ValueError, match=name):
        make_gliomas(**{name: value})
