import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove import Volume
from voxgrove._imaging import Preprocessor
from voxgrove.sarf import SARFSegmenter


@pytest.fixture
def scan(voxels, affine, preprocess):
    return preprocess(Volume(voxels, affine=affine))


def round_trip_labels(scan, labels):
    working = scan.read_labels(labels)[0]
    assert working.dtype.kind in "iu"
    assert working.flags.c_contiguous
    return scan.resample_to_original(working, 0)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([0, 100, 300], [0, 100, 300]),
        ([0, 100.0, 70000.0], [0, 100, 70000]),
        ([0, -1.0, 128.0], [0, -1, 128]),
        ([False, True, True], [0, 1, 1]),
        ([0.004, 0.9882, 2.0235], [0, 1, 2]),
        ([0.0, 0.0, 0.0], [0, 0, 0]),
    ],
)
def test_read_labels_round_trips_values(scan, labels, stored, expected):
    index = np.minimum(labels, 2)
    assert_array_equal(round_trip_labels(scan, np.array(stored)[index]), np.array(expected)[index])


@pytest.mark.parametrize("value", [0.5, np.inf])
def test_read_labels_non_integer_error_names_path(scan, labels, affine, tmp_path, value):
    nib.save(nib.Nifti1Image(np.where(labels == 4, value, labels), affine), tmp_path / "seg.nii")
    with pytest.raises(ValueError, match=rf"seg\.nii\) contains the value {value}"):
        scan.read_labels(tmp_path / "seg.nii")


def test_read_labels_accepts_atlas_and_scribbles_with_many_values(scan, brain):
    x, y, _ = np.indices(brain.shape)
    atlas = (x * 20 + y) * brain
    scribbles = atlas * (np.indices(brain.shape).sum(axis=0) % 7 == 0)
    assert_array_equal(round_trip_labels(scan, atlas), atlas)
    assert_array_equal(round_trip_labels(scan, scribbles), scribbles)


def test_check_same_grid_accepts_rounded_affine(scan, labels, affine):
    affine[:3] += 1e-5
    assert_array_equal(round_trip_labels(scan, Volume(labels, affine=affine)), labels)


def test_check_same_grid_offset_error_names_both_paths(voxels, labels, affine, tmp_path):
    nib.save(nib.Nifti1Image(voxels, affine), tmp_path / "t1.nii")
    affine[1, 3] += 10
    nib.save(nib.Nifti1Image(labels, affine), tmp_path / "seg.nii")
    with pytest.raises(ValueError, match=r"t1\.nii.*seg\.nii.* 10 mm"):
        Preprocessor.fit([tmp_path / "t1.nii"], [tmp_path / "seg.nii"])


def test_check_same_grid_identity_affine_raises(scan, labels):
    with pytest.raises(ValueError, match="offset"):
        scan.read_labels(nib.Nifti1Image(labels, np.eye(4)))


def test_read_labels_counts_voxels_outside_mask(scan, labels, brain):
    labels[0, 0, :3] = 9  # outside the box
    labels[2, 3, 1] = 4  # inside the box but outside the mask
    assert scan.read_labels(labels)[1] == {0: (~brain).sum() - 4, 4: 1, 9: 3}


def test_fit_2d_image_accepts_labels_with_singleton_axis(phantom):
    image = Volume(phantom.image.dataobj[:, :, 11, 3], spacing=(4.5, 4))
    labels = Volume(np.uint8(image.array > 1000)[..., None], spacing=(4.5, 4))
    assert SARFSegmenter(2).fit([image], [labels]).score([image], [labels]) > 0.8


def test_read_labels_downsampling_preserves_thin_scribble():
    thick = Volume(np.random.default_rng(0).normal(size=(9, 8, 4)), spacing=(1, 1, 5))
    thin = Volume(thick.array.repeat(5, axis=2))
    scribbles = np.full(thin.shape, 255)
    scribbles[2, 3:6, 6] = 1
    scan = Preprocessor.fit([thick], None).load_case(thin, "thin")
    assert_array_equal(
        np.argwhere(scan.read_labels(scribbles, 255)[0] == 1), [[2, y, 1] for y in (3, 4, 5)]
    )
