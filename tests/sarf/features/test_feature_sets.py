"""The feature sets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.feature_sets import FEATURE_SETS, compute_features, list_feature_names


@pytest.mark.parametrize("feature_set", FEATURE_SETS)
@pytest.mark.parametrize("scale", [1, 3])
def test_compute_features_on_subset_matches_full_table(
    context_with_predictions, feature_set, scale
):
    elements = context_with_predictions.hierarchy.list_elements(scale)
    table = compute_features(ElementBatch(context_with_predictions, scale, elements), feature_set)
    for column in range(table.shape[1]):
        subset = compute_features(
            ElementBatch(context_with_predictions, scale, elements[3:8]),
            feature_set,
            np.array([column]),
        )
        assert_allclose(subset[:, 0], table[3:8, column], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("feature_set", FEATURE_SETS)
def test_compute_features_without_foreground_is_finite_with_unique_names(
    context, make_next_stage_context, y_true, feature_set
):
    batch = ElementBatch(make_next_stage_context(0 * y_true), 2, context.hierarchy.list_elements(2))
    table = compute_features(batch, feature_set)
    assert table.shape == (
        len(batch.indices),
        len(set(list_feature_names(batch.context, feature_set))),
    )
    assert np.isfinite(table).all()


@pytest.mark.parametrize("scale", [1, 3])
def test_compute_features_matches_feature_names(
    context_with_predictions, y_true, get_element_voxels, scale
):
    batch = ElementBatch(
        context_with_predictions,
        scale,
        context_with_predictions.hierarchy.list_elements(scale)[::3].copy(),
    )
    table = dict(
        zip(
            list_feature_names(batch.context, "context"),
            compute_features(batch, "context").T,
            strict=True,
        )
    )
    image = context_with_predictions.case.image
    maps = {
        "channel 1: mean": image.intensities[..., 1],
        "channel 0: less channel 1": image.intensities @ [1, -1],
        "relative y": (np.indices(y_true.shape)[1] + 0.5) / y_true.shape[1],
        "P(label 300)": y_true == 2,
    }
    voxels = [get_element_voxels(scale, element) for element in batch.indices]
    for name, values in maps.items():
        assert_allclose(table[name], [values[v].mean() for v in voxels], atol=1e-5, err_msg=name)
