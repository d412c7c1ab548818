"""Dice scores of both segmenters on phantoms that are acquired differently than in training."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy import ndimage

from voxgrove import Volume
from voxgrove.deepforest import DeepForestSegmenter
from voxgrove.deepforest._segmentation import stacking
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter

SHAPE = 30, 38, 26
MAX_DICE_LOSS = 0.03
# Moving the invisible boundary in `make_anatomy` by one voxel costs 0.06.
MAX_BOUNDARY_DICE_LOSS = 0.08


def make_anatomy(rng):
    """Return an unmasked image with a centered ellipsoid, whose two halves look the same."""
    x, y, z = np.indices(SHAPE) - rng.normal(np.array(SHAPE) / 2, 0.7).reshape(3, 1, 1, 1)
    is_inside = (x / 7) ** 2 + (y / 12) ** 2 + (z / 6) ** 2 < 1
    texture = ndimage.gaussian_filter(rng.normal(0, 100, SHAPE), 2)
    return rng.normal(100 + 60 * is_inside + texture, 6), np.uint8(is_inside * (1 + (y > 0)))


def make_lesion(rng):
    """Return a masked image with a bright sphere at a random position."""
    offsets = np.moveaxis(np.indices(SHAPE), 0, 3) - np.array(SHAPE) / 2
    mask = np.linalg.norm(offsets / [14, 18, 12], axis=3) < 1
    labels = np.uint8(np.linalg.norm(offsets - rng.uniform(-1, 1, 3) * [5, 8, 3], axis=3) < 6)
    return mask * rng.normal(100 + 25 * labels, 8), labels


def crop_margins(image, labels):
    box = tuple(slice(min(indices.min(), 6), None) for indices in np.nonzero(labels))
    return image[box], labels[box]


def pad_edges(image, labels):
    return np.pad(image, 8, "edge"), np.pad(labels, 8)


def pad_zeros(image, labels):
    return np.pad(image, 8), np.pad(labels, 8)


def add_noise(image, labels):
    return np.random.default_rng(0).normal(image, 8) * (image != 0), labels


def thicken_slices(image, labels):
    """Average three slices within the mask, since masking follows the acquisition."""
    sums, counts = (ndimage.convolve1d(a, np.ones(3), axis=2) for a in (image, 1.0 * (image != 0)))
    image = sums / counts.clip(1) * (image != 0)
    return Volume(image[:, :, 1::3], (1, 1, 3)), labels[:, :, 1::3]


def apply_bias_field(image, labels):
    return image * np.linspace(0.7, 1.3, SHAPE[1])[:, None], labels


def rotate_15_degrees(image, labels):
    return [ndimage.rotate(a, 15, reshape=False, order=0, mode="nearest") for a in (image, labels)]


def score_cases(model, cases):
    images, labels = zip(*cases, strict=True)
    return model.score([x if isinstance(x, Volume) else Volume(x) for x in images], labels)


# The maximum loss of Dice for anatomy, and for a lesion.
SHIFTS = {
    crop_margins: (MAX_DICE_LOSS, MAX_DICE_LOSS),
    pad_edges: (MAX_DICE_LOSS, MAX_DICE_LOSS),
    pad_zeros: (MAX_DICE_LOSS, MAX_DICE_LOSS),
    add_noise: (MAX_DICE_LOSS, MAX_DICE_LOSS),
    thicken_slices: (0.05, 0.08),  # a lesion spans only four slices
    apply_bias_field: (MAX_BOUNDARY_DICE_LOSS, MAX_DICE_LOSS),
    rotate_15_degrees: (0.05, MAX_DICE_LOSS),  # also resamples the boundary in the labels
}


def measure_missing_slice_loss(model, image, labels):
    """Return the loss of Dice on the other slices."""
    is_missing = np.arange(SHAPE[2]) == int(np.nonzero(labels)[2].mean())
    with pytest.warns(UserWarning, match="interpolated"):
        results = model.predict([Volume(image), Volume(np.where(is_missing, np.nan, image))])
    y_true = np.where(is_missing, 9, labels)
    before, after = (dice_score(y_true, y, 1, ignore_label=9) for y in results)
    return before - after


# All shifts share one test, because a fixture would be fitted again on each xdist worker.
@pytest.mark.parametrize("task", ["anatomy", "lesion", "anatomy with networks"])
def test_domain_shifts_cost_little_dice(task):
    rng, params = np.random.default_rng(0), {"n_estimators": 8, "n_jobs": 1, "random_state": 0}
    cases = [(make_lesion if task == "lesion" else make_anatomy)(rng) for _ in range(16)]
    model = SARFSegmenter(max_samples=5000, **params)
    if "networks" in task:
        model = DeepForestSegmenter(n_steps=80, device="cpu", **params | {"n_estimators": 4})
    with patch.object(stacking, "_is_improvement", return_value=True):
        model.fit([Volume(image) for image, _ in cases[:10]], [labels for _, labels in cases[:10]])

    unshifted_score = score_cases(model, cases[10:])
    assert unshifted_score > 0.9
    for shift, max_losses in SHIFTS.items():
        score = score_cases(model, [shift(*case) for case in cases[10:]])
        assert score > unshifted_score - max_losses[task == "lesion"], shift.__name__
    assert measure_missing_slice_loss(model, *cases[10]) < MAX_BOUNDARY_DICE_LOSS
