import numpy as np
import pytest
from nibabel.affines import from_matvec
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove import Volume


def test_canonical_grid_reorients_coronal_2d_image_in_plane(voxels, labels, preprocess):
    image_2d, label_map = voxels[:, :, 4], labels[:, :, 4]
    coronal = np.array([[1, 0, 0, 0], [0, 0, 9, 0], [0, 2, 0, 0], [0, 0, 0, 1]])
    scan = preprocess(Volume(image_2d, affine=coronal), n_dims=2)
    reoriented = preprocess(
        Volume(image_2d.swapaxes(0, 1), affine=coronal[:, [1, 0, 2, 3]]), n_dims=2
    )
    assert scan.intensities.shape == (11, 9, 1, 2)
    assert_allclose(scan.spacing, [1, 2, 2])
    assert_array_equal(reoriented.intensities, scan.intensities)
    assert_array_equal(
        reoriented.resample_to_original(scan.read_labels(label_map)[0], 0), label_map.T
    )


def test_resample_from_aligns_channels_with_first(voxels, affine, preprocess):
    first = Volume(voxels[..., 0], affine=affine)
    shifted = affine @ from_matvec(np.eye(3), [1, 2, 0])
    scan = preprocess([first, Volume(voxels[1:-1, 2:-1, :-1, 1], affine=shifted)])
    assert_array_equal(scan.intensities, preprocess(Volume(voxels, affine=affine)).intensities)
    with pytest.warns(UserWarning, match="field of view"):
        preprocess([first, Volume(voxels[:, :8, :, 1], affine=affine)])
    with pytest.raises(ValueError, match="does not overlap"):
        preprocess([first, Volume(voxels[..., 1], affine=from_matvec(np.eye(3), [500, 0, 0]))])
