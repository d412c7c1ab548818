"""Selection and sampling of elements."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove.sarf._cascade.sampling import (
    Stage,
    collect_samples,
    sample_roots,
    select_uncertain_elements,
)


def test_select_uncertain_elements_keeps_only_boundaries_after_first_stage(
    context, context_with_predictions, y_true
):
    stage, elements = Stage(2, 1), context.hierarchy.list_elements(2)
    assert_array_equal(select_uncertain_elements(context, stage), elements)
    is_mixed = (
        np.count_nonzero(context.hierarchy.compute_histograms(2, elements, y_true, 3), axis=1) > 1
    )
    assert (
        set(elements[is_mixed])
        <= set(select_uncertain_elements(context_with_predictions, stage))
        < set(elements)
    )


def test_sample_roots_oversamples_rare_classes_with_unbiased_weights(context, y_true):
    counts = context.hierarchy.compute_histograms(2, context.hierarchy.list_elements(2), y_true, 3)
    rng = np.random.default_rng(0)
    draws = [sample_roots(context, y_true, Stage(2, 2), 60, rng) for _ in range(200)]
    roots, weights = map(np.concatenate, zip(*draws, strict=True))
    assert len(roots) / 200 == pytest.approx(60, rel=0.1)
    assert counts[roots, 2].mean() > 1.5 * counts[:, 2].mean()
    assert_allclose(weights @ counts[roots] / 200, counts.sum(axis=0), rtol=0.06)


def test_collect_samples_links_rows_to_labeled_list_children(context, y_true):
    scribbles = np.where(np.random.default_rng(0).random(y_true.shape) < 0.3, y_true, -1)
    elements = context.hierarchy.list_elements(3)
    counts = context.hierarchy.compute_histograms(3, elements, scribbles, 3)
    roots = elements[counts.any(axis=1)][::2].copy()
    weights = np.linspace(1, 2, len(roots))
    samples = collect_samples(context, scribbles, Stage(3, 1), "published", roots, weights)
    assert_allclose(samples.histograms[: len(roots)], counts[roots] * weights[:, None], rtol=1e-6)
    assert samples.histograms.any(axis=1).all()
    assert_array_equal(samples.n_children == 0, samples.scales == 1)
    for row in np.flatnonzero(samples.n_children):
        child_rows = row + samples.child_row_offsets[row] + np.arange(samples.n_children[row])
        assert set(samples.scales[child_rows]) == {samples.scales[row] - 1}
        assert_allclose(
            samples.histograms[child_rows].sum(axis=0), samples.histograms[row], rtol=1e-5
        )
