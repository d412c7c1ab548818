from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from voxgrove import Volume
from voxgrove._imaging import Preprocessor


def get_world_coordinates(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def make_preprocessor(spacing, n_channels=2):
    names = tuple(map(str, range(n_channels)))
    return Preprocessor(3, names, spacing, True, (None,) * n_channels)


@pytest.mark.parametrize("spacing", [(1, 1.5, 2.5), (1.3, 1.5, 1.25)])
def test_load_case_all_48_storage_orders_agree(voxels, labels, affine, spacing):
    oblique = from_matvec(Rotation.from_rotvec([0.1, -0.2, 0.15]).as_matrix()) @ affine
    image, label_map = nib.Nifti1Image(voxels, oblique), nib.Nifti1Image(labels, oblique)
    preprocessor = make_preprocessor(spacing)
    expected = preprocessor.load_case(image, "")
    working = expected.read_labels(label_map)[0]
    restored = expected.resample_to_original(working, 0)
    for axes, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        order = np.column_stack([axes, signs])
        scan = preprocessor.load_case(image.as_reoriented(order), "")
        assert_array_equal(scan.intensities, expected.intensities)
        assert_allclose(scan.affine, expected.affine, atol=1e-9)
        reoriented = label_map.as_reoriented(order)
        for label in (label_map, reoriented, np.asarray(reoriented.dataobj)):
            assert_array_equal(scan.read_labels(label)[0], working)
        result = scan.resample_to_original(working, 0)
        assert_array_equal(result.dataobj, restored.as_reoriented(order).dataobj)
        assert_allclose(result.affine, reoriented.affine)


def test_resample_to_original_inverts_cropping(voxels, labels, brain, affine, preprocess):
    scan = preprocess(Volume(voxels, affine=affine))
    assert scan.mask.shape == (11, 9, 7)
    assert_allclose(scan.affine[:3, 3], apply_affine(affine, [2, 3, 1]))
    assert_array_equal(
        scan.resample_to_original(scan.read_labels(labels)[0], 0), labels, strict=True
    )
    proba = scan.resample_to_original(np.full((11, 9, 7, 2), 0.5, dtype=np.float32), [1, 0])
    assert proba.dtype == np.float32
    assert_array_equal(proba[0, 0, 0], [1, 0])
    assert_array_equal(proba[brain], 0.5)
    with pytest.raises(ValueError, match="expected spatial shape"):
        scan.resample_to_original(labels, 0)


def test_working_grid_resamples_only_axes_beyond_tolerance(voxels, affine):
    volume = Volume(voxels, affine=affine)
    assert not make_preprocessor((1.04, 1.45, 2.5)).load_case(volume, "").is_resampled
    scan = make_preprocessor((1.04, 3, 0.5)).load_case(volume, "")
    assert scan.is_resampled
    assert_allclose(scan.spacing, [1, 3, 0.5])
    assert scan.mask.shape == (11, 4, 35)
    assert not scan.intensities[~scan.mask].any()


def test_working_grid_preserves_world_coordinates_of_ramp(affine):
    slope, inner = [1, 2, -3], np.s_[2:-2, 2:-2, 2:-2]
    ramp = get_world_coordinates((17, 14, 11), affine) @ slope
    grid = make_preprocessor((1.7, 1.1, 1), 1).load_case(Volume(ramp, affine=affine), "").grid
    working = grid.resample_from_box(ramp)
    assert_allclose(
        working[inner], (get_world_coordinates(grid.shape, grid.affine) @ slope)[inner], atol=1e-9
    )
    assert_allclose(grid.resample_to_box(working)[inner], ramp[inner], atol=1e-9)


def test_resample_to_original_round_trips_upsampled_labels(voxels, labels, affine):
    scan = make_preprocessor((0.7, 1, 1)).load_case(Volume(voxels, affine=affine), "")
    assert_array_equal(scan.resample_to_original(scan.read_labels(labels)[0], 0), labels)


def test_resample_argmax_to_original_matches_argmax_of_resampled_scores(voxels, affine):
    scan = make_preprocessor((2, 1, 1.5)).load_case(Volume(voxels, affine=affine), "")
    proba = np.random.default_rng(0).random((*scan.mask.shape, 3), dtype=np.float32)
    values = np.array([7, 100, 300], dtype=np.int16)
    expected = values[scan.resample_to_original(proba, [1, 0, 0]).argmax(axis=3)]
    assert_array_equal(
        scan.resample_argmax_to_original(np.moveaxis(proba, 3, 0), values, 7), expected, strict=True
    )
