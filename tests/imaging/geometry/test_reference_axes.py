import numpy as np
import pytest
from nibabel.affines import from_matvec
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from voxgrove import Volume
from voxgrove._imaging import Preprocessor

VOXELS = np.random.default_rng(0).normal(size=(12, 10, 4)).astype(np.float32)
LABELS = np.uint8(VOXELS > 0)


def make_affine(azimuth, elevation=75):
    """Return the affine of a stack whose normal has these spherical coordinates, in degrees."""
    rotation = Rotation.from_euler("ZY", [azimuth, elevation], degrees=True).as_matrix()
    return from_matvec(rotation * [1, 1, 5])


def fit_preprocessor(affines):
    X = [Volume(VOXELS, affine=affine) for affine in affines]
    return Preprocessor.fit(X, [Volume(LABELS, affine=affine) for affine in affines])


def test_oblique_stacks_on_both_sides_of_45_degrees_get_one_orientation():
    affines = [make_affine(azimuth) for azimuth in (-30, -38, -42, -50, -68)]
    preprocessor = fit_preprocessor(affines)
    assert preprocessor == fit_preprocessor(affines[::-1])
    assert_allclose(sorted(preprocessor.spacing), [1, 1, 5])
    expected = preprocessor.load_case(Volume(VOXELS, affine=affines[0]), "first")
    for affine in affines:
        flipped = affine[:, [1, 0, 2, 3]] @ from_matvec(np.diag([1, 1, -1]), [0, 0, 3])
        for array, matrix in (VOXELS, affine), (VOXELS.swapaxes(0, 1)[..., ::-1], flipped):
            image = preprocessor.load_case(Volume(array, affine=matrix), "case")
            assert not image.is_resampled
            assert_array_equal(image.intensities, expected.intensities)
            labels, _ = image.read_labels(Volume(LABELS, affine=affine))
            assert_array_equal(image.resample_to_original(labels, 0), array > 0)


@pytest.mark.parametrize(("elevation", "expected"), [(0, 2), (50, 2), (90, 0)])
def test_slice_axis_follows_axial_training_cases_unless_the_stack_is_sagittal(elevation, expected):
    preprocessor = fit_preprocessor([make_affine(0, 0), make_affine(5, 0), make_affine(0, 90)])
    image = preprocessor.load_case(Volume(VOXELS, affine=make_affine(0, elevation)), "case")
    assert image.grid.source_grid.spacing.argmax() == expected


def test_isotropic_cases_have_no_reference_axes():
    assert fit_preprocessor([make_affine(-40) * [1, 1, 0.2, 1]]).reference_axes is None
