"""Weights and contrast augmentation of training samples."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._imaging.preprocessing.normalization import HOUNSFIELD
from voxgrove.sarf._cascade.sample_weights import (
    apply_contrast_jitter,
    compute_case_class_weights,
    compute_component_size_weights,
    compute_label_density_weights,
)
from voxgrove.sarf._features.element_batch import ElementBatch


def make_batch(context, scale):
    return ElementBatch(context, scale, context.hierarchy.list_elements(scale))


def test_compute_component_size_weights_upweights_small_lesions_up_to_limit():
    classes = np.zeros((14, 9, 7), dtype=np.int16)
    classes[:4, :4, :4], classes[6:8, :4, :2], classes[12, 7, 5] = 1, 2, 1
    weights = compute_component_size_weights(classes)[..., 0]
    assert_allclose(weights[[0, 6, 12, 10], [0, 0, 7, 0], [0, 0, 5, 0]], [1, 2, 30**0.5, 1])


def test_compute_case_class_weights_balances_cases_and_upweights_rare_class():
    weights = compute_case_class_weights(np.array([[960, 40], [9600, 400], [990, 10], [0, 0]]))
    assert_allclose(weights[0], 10 * weights[1])
    assert weights[2, 1] == pytest.approx(2 * weights[0, 1])
    assert np.isfinite(weights).all()


def test_compute_label_density_weights_downweights_dense_scribbles(context):
    shape, batch = context.case.image.mask.shape, make_batch(context, 1)
    density = np.where(np.arange(shape[0]) < shape[0] // 2, 0.5, 0.02)[:, None, None]
    classes = np.where(np.random.default_rng(0).random(shape) < density, 0, -1)
    weights, x = compute_label_density_weights(batch, classes), batch.positions[:, 0]
    assert weights[x > shape[0] - 4].mean() > 2 * weights[x < 3].mean()
    assert_allclose(compute_label_density_weights(batch, 0 * classes), 1, rtol=1e-5)


def test_apply_contrast_jitter_varies_by_channel_and_skips_absolute_scales(context):
    preprocessor = replace(context.case.preprocessor, scalings=(None, HOUNSFIELD))
    names = ["channel 0: mean", "channel 0: maximum", "channel 1: mean", "relative x"]
    features = np.ones((5000, 4), dtype=np.float32)
    apply_contrast_jitter(features, names, preprocessor, 0.2, np.random.default_rng(0))
    assert_array_equal(features[:, 0], features[:, 1])
    assert np.log(features[:, 0]).std() == pytest.approx(0.2, rel=0.05)
    assert_array_equal(features[:, 2:], 1)
