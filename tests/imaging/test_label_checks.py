"""Training data that `fit` and `audit` must reject, and similar data that they must accept."""

import numpy as np
import pytest
from scipy import ndimage

from voxgrove import Volume
from voxgrove._imaging import Preprocessor
from voxgrove.datasets import audit
from voxgrove.sarf import SARFSegmenter

SHAPE = 60, 52
RADII = np.hypot(*(np.indices(SHAPE) - np.array([28, 24])[:, None, None]))
MASK = np.uint8(RADII < 12)


def make_image(labels):
    return np.random.default_rng(0).normal(100 + 30.0 * labels, 8)


def make_scribbles(unlabeled, background, foreground):
    scribbles = np.full(SHAPE, unlabeled)
    scribbles[[7, 8, 48, 49], 2:50] = scribbles[14:44, [2, 3, 48, 49]] = background
    scribbles[27:29, 16:32] = foreground
    return scribbles


def fit_classes(image, labels, **params):
    model = SARFSegmenter(1, stages=[(2, 2)], n_jobs=1, random_state=0, **params)
    return model.fit([image], [labels]).classes_.tolist()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (make_scribbles(0, 1, 2), "pass ignore_label=0"),
        (make_scribbles(2, 0, 1), "pass ignore_label=2"),
        (255 - 255 * MASK, "white background"),
    ],
)
def test_fit_and_audit_reject_misinterpreted_labels_unless_confirmed(labels, message):
    image = make_image(MASK)
    with pytest.raises(ValueError, match=message):
        fit_classes(image, labels)
    assert message in audit([image], [labels]).problems.item()
    assert fit_classes(image, labels, ignore_label=9) == np.unique(labels).tolist()


@pytest.mark.parametrize(
    "labels",
    [
        make_scribbles(0, 1, 2),  # thin structures that are visible in the image
        np.select([RADII < 5, RADII < 31], [1, 2]),  # 2 covers most of the crop
        255 * np.uint8(RADII < 36),  # the background is only in the corners
    ],
)
def test_fit_and_audit_accept_labels_that_follow_the_image(labels):
    image = make_image(labels)
    assert fit_classes(image, labels) == np.unique(labels).tolist()
    assert audit([image], [labels]).problems.item() == ""


def test_audit_accepts_thick_structures_without_contrast():
    labels = MASK + 2 * np.uint8(RADII > 34)
    assert audit([make_image(0 * labels)], [labels]).problems.item() == ""


@pytest.mark.parametrize(
    "derive_channel",
    [
        lambda mask: 200 - 50 * mask,
        lambda mask: ndimage.gaussian_filter(mask, 2),
        lambda mask: np.rint(255 * ndimage.uniform_filter(mask, 3)),
    ],
)
def test_preprocessor_rejects_channel_derived_from_labels(derive_channel):
    case = {"t1": make_image(MASK), "extra": derive_channel(MASK.astype(float))}
    with pytest.raises(ValueError, match=r"'extra' of X is a re-encoded or smoothed copy"):
        Preprocessor.fit([case] * 2, [MASK, 0 * MASK])


def test_preprocessor_accepts_mask_channel_that_differs_from_labels_in_one_case():
    case = {"t1": make_image(MASK), "baseline": MASK.copy()}
    assert Preprocessor.fit([case] * 2, [MASK, RADII < 14]).channel_names == ("t1", "baseline")


@pytest.mark.parametrize("spacing", [0.1, 10, (1, 10)])
def test_preprocessor_rejects_training_case_with_wrong_spacing(spacing):
    images = [Volume(make_image(MASK), spacing=s) for s in (1, spacing, 1.2)]
    with pytest.raises(ValueError, match="case 1 has a spacing of"):
        Preprocessor.fit(images, [MASK] * 3)


def test_preprocessor_accepts_training_case_with_another_resolution_or_extent():
    subgrids = np.s_[:], np.s_[:], np.s_[::10], np.s_[:2]
    spacings = 1, 1, (10, 1), 1
    images = [Volume(make_image(MASK)[s], d) for s, d in zip(subgrids, spacings, strict=True)]
    assert Preprocessor.fit(images, [MASK[s] for s in subgrids]).spacing[:2] == (1, 1)
