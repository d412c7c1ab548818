import numpy as np
import pytest

from voxgrove._imaging import Preprocessor
from voxgrove.deepforest._segmentation.config import CaseGeometry, NetworkConfig, choose_mirror_axes


def choose_config(shape, spacing, radius, thickness=np.inf):
    """Return the configuration for a ball of `radius` mm, or for its shell of a `thickness`."""
    offsets = (np.moveaxis(np.indices(shape), 0, 3) - np.array(shape) // 2) * spacing
    distances = np.linalg.norm(offsets, axis=3)
    y_true = ((distances < radius) & (distances > radius - thickness)).astype(np.int16)
    preprocessor = Preprocessor(2 if shape[2] == 1 else 3, ("t1",), spacing, True, (None,))
    cases = [CaseGeometry.from_labels(labels, 2) for labels in (y_true, 0 * y_true)]
    return NetworkConfig.from_cases(cases, preprocessor)


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((40, 44, 48), (1, 1, 2), (None, 1)),
        ((20, 60, 64), (5, 1, 1), (0, 3)),
        ((60, 4, 64), (1, 1, 1), (1, 3)),
        ((60, 64, 1), (1, 1, 1), (2, 1)),
    ],
)
def test_from_cases_uses_2d_networks_for_thick_or_few_slices(shape, spacing, expected):
    config = choose_config(shape, spacing, radius=12)
    assert (config.slice_axis, config.n_slices) == expected


def test_from_cases_downsamples_large_structures_unless_they_are_thin():
    assert choose_config((500, 480, 1), (1, 1, 1), radius=200).factors >= (6, 6, 1)
    assert choose_config((500, 480, 1), (1, 1, 1), radius=200, thickness=2).factors == (1, 1, 1)
    assert choose_config((40, 44, 48), (1, 1, 1), radius=10).factors == (1, 1, 1)


def test_from_cases_filters_only_thin_and_extended_structures():
    assert choose_config((500, 480, 1), (1, 1, 1), radius=200, thickness=2).high_pass
    assert not choose_config((500, 480, 1), (1, 1, 1), radius=200).high_pass
    assert not choose_config((500, 480, 1), (1, 1, 1), radius=2).high_pass


@pytest.mark.parametrize(
    ("max_size", "x_starts", "shift", "expected"),
    [
        (6, [16], 12, [True, True, True]),
        (2, [16], 12, [False, False, False]),  # constant volumes, as in anatomy
        (6, [6], 4, [False, True, True]),  # one side only
        (6, [12, 20], 12, [False, True, True]),  # a left and a right label, off center
    ],
)
def test_choose_mirror_axes_spares_anatomy_and_lateral_labels(max_size, x_starts, shift, expected):
    rng, cases = np.random.default_rng(0), []
    for _ in range(40):
        y_true, x_shift = np.zeros((40, 30, 24), np.int16), rng.integers(-shift, shift)
        for label, x in enumerate(x_starts, start=1):
            start = np.array([x + x_shift, *rng.integers([24, 18])])
            y_true[*map(slice, start, start + rng.integers(2, max_size + 1))] = label
        cases.append(CaseGeometry.from_labels(y_true, 1 + len(x_starts)))
    assert choose_mirror_axes(cases).tolist() == expected
