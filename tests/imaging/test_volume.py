import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove import Volume
from voxgrove._imaging.image import Image


def test_volume_accepts_spacing_or_affine(voxels, affine):
    assert Volume(voxels, affine=affine).spacing == (1, 1.5, 2.5)
    assert Volume(voxels, (1, 1.5, 2.5), affine).array is voxels
    assert_array_equal(Volume(voxels, spacing=2).affine, np.diag([2, 2, 2, 1]))
    assert Volume(np.ones((3, 4)), spacing=(2, 3)).spacing == (2, 3, 1)


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"spacing": (1, 0, 1)}, "positive"),
        ({"spacing": np.eye(4)}, "positive"),
        ({"affine": np.eye(3)}, "4 x 4"),
        ({"affine": np.diag([1, 0, 1, 1])}, "invertible"),
        ({"spacing": 2, "affine": np.eye(4)}, "only one"),
    ],
)
def test_volume_invalid_geometry_raises(voxels, geometry, message):
    with pytest.raises(ValueError, match=message):
        Volume(voxels, **geometry)


@pytest.mark.parametrize("shape", [(6, 5, 4), (6, 5, 4, 2)])
@pytest.mark.parametrize("channel_first", [False, True])
def test_meta_tensor_keeps_affine_and_gets_channels_last(shape, channel_first, affine, tmp_path):
    from monai.transforms import LoadImage

    voxels = np.random.default_rng(0).random(shape, np.float32)
    nib.save(nib.Nifti1Image(voxels, affine), tmp_path / "scan.nii")
    tensor = LoadImage(ensure_channel_first=channel_first)(tmp_path / "scan.nii")
    image = Image.open(tensor, "scan")
    np.testing.assert_array_equal(image.data, voxels, strict=True)
    np.testing.assert_allclose(image.affine, affine, atol=1e-4)
