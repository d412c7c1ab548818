"""Label encodings at fit, and the scores of slices and scribbles."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, cross_val_score

from voxgrove.metrics import dice_score, make_dice_scorer

PATIENTS = np.repeat(range(4), 3)


@pytest.fixture(scope="module")
def slices():
    """Three noisy slices per patient: with a large, a tiny and no object."""
    masks = np.zeros((12, 16, 16), np.uint8)
    masks[::3, 4:12, 4:12] = masks[1::3, 1, 1] = 1
    return np.random.default_rng(0).normal(masks * 2.0 + 10), masks


@pytest.fixture
def segmenter(make_segmenter):
    return make_segmenter(n_estimators=4, stages=[(2, 1)])


def test_fit_rejects_ambiguous_label_maps(segmenter, slices):
    image, mask = slices[0][0], slices[1][0]
    with pytest.raises(ValueError, match=r"case 1 has the label values \[0, 255\], but .*case 0"):
        segmenter.fit([image] * 2, [mask, 255 * mask])
    with pytest.raises(ValueError, match="pass ignore_label=4"):
        segmenter.fit([image], [np.where(np.eye(16), mask, 4)])
    with pytest.raises(ValueError, match="Image 1 of case 0 is its label map"):
        segmenter.fit([[image, mask]], [mask])


def test_oob_score_on_scribbles_is_nan(segmenter, slices):
    images, masks = slices[0][::3], slices[1][::3]
    segmenter.set_params(ignore_label=4).fit(images, np.where(np.eye(16), masks, 4))
    assert np.isnan([segmenter.oob_score_, *segmenter.oob_dice_.ravel()]).all()


def test_scores_pool_slices_per_patient(segmenter, slices):
    images, masks = slices
    segmenter.fit(images, masks, PATIENTS)
    assert_allclose(segmenter.oob_dice_[:, 0], segmenter.oob_dice_[::3, 0].repeat(3))
    assert segmenter.oob_score_ == pytest.approx(np.nanmean(segmenter.oob_dice_))
    volumes = (np.reshape(list(maps), (4, -1, 16)) for maps in (masks, segmenter.predict(images)))
    expected = np.mean(list(map(dice_score, *volumes)))
    assert segmenter.score(images, masks, PATIENTS) == pytest.approx(expected)
    assert segmenter.score(images, masks) != pytest.approx(expected)


@pytest.mark.parametrize("scoring", [None, make_dice_scorer()])
def test_metadata_routing_passes_groups_to_score(segmenter, slices, scoring):
    images, masks = slices
    cv = [next(GroupKFold(2).split(images, groups=PATIENTS))]
    with sklearn.config_context(enable_metadata_routing=True):
        segmenter.set_fit_request(groups=True)
        (score,) = cross_val_score(
            segmenter, images, masks, scoring=scoring, cv=cv, params={"groups": PATIENTS}
        )
    train, test = ((images[rows], masks[rows], PATIENTS[rows]) for rows in cv[0])
    assert score == segmenter.fit(*train).score(*test) != segmenter.score(*test[:2])
