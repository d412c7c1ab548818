import matplotlib
import nibabel as nib
import pytest

from voxgrove.datasets import make_gliomas

matplotlib.use("agg")


@pytest.fixture(scope="session")
def brats_directory(tmp_path_factory):
    """Six small phantoms, stored as in BraTS 2018. Tests that modify files must use a copy."""
    directory = tmp_path_factory.mktemp("brats")
    data = make_gliomas(6, (30, 36, 26), spacing=(4, 4, 5), random_state=0)
    for name, image, labels in zip(data.names, data.images, data.labels, strict=True):
        (directory / name).mkdir()
        arrays = dict(zip(data.channels, image.array.transpose(3, 0, 1, 2), strict=True))
        for suffix, array in (arrays | {"seg": labels.array}).items():
            nifti = nib.Nifti1Image(array, image.affine).as_reoriented([[0, -1], [1, -1], [2, 1]])
            nifti.to_filename(directory / name / f"{name}_{suffix}.nii.gz")
    return directory
