import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine
from nibabel.spatialimages import SpatialHeader
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._imaging.io.nifti_writer import create_nifti_like
from voxgrove._imaging.io.source_grid import restore_source_grid


def test_create_nifti_like_copies_only_qform_and_sform(
    voxels, labels, affine, preprocess, tmp_path
):
    image = nib.Nifti1Image(voxels * 0.37, affine, dtype=np.int16)  # scaled when saved
    qform = np.diag([-1, 1.5, 2.5, 1])
    image.set_sform(affine, "mni")
    image.set_qform(qform, "scanner")
    image.header["descrip"] = "Jane Doe"
    image.to_filename(tmp_path / "in.nii")
    with pytest.warns(UserWarning, match="qform and sform") as caught:
        scan = preprocess(tmp_path / "in.nii")
    assert len(caught) == 1
    scan.resample_to_original(scan.read_labels(labels)[0], 0).to_filename(tmp_path / "out.nii")
    result = nib.load(tmp_path / "out.nii")
    assert_array_equal(np.asarray(result.dataobj), labels, strict=True)
    assert_allclose(result.get_sform(), affine)
    assert_allclose(result.get_qform(), qform)
    assert (result.header["sform_code"], result.header["qform_code"]) == (4, 1)
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()


def test_create_nifti_like_preserves_micron_units(voxels, preprocess):
    image = nib.Nifti1Image(voxels, np.diag([500, 500, 2000, 1]))
    image.header.set_xyzt_units("micron")
    scan = preprocess(image)
    result = scan.resample_to_original(scan.intensities, 0)
    assert_allclose(scan.spacing, [0.5, 0.5, 2])
    assert result.header.get_xyzt_units()[0] == "micron"
    assert_allclose(result.affine, image.affine)


@pytest.mark.parametrize("shear", [0.001, 0.5, -1.3])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image, nib.MGHImage])
def test_saved_sheared_result_has_same_positions_in_nibabel_and_itk(
    shear, image_class, affine, tmp_path
):
    affine[:2, 2], affine[0, 1] = shear * np.array([1, 1.5]), shear / 4
    values = np.arange(1, 61, dtype=np.int16).reshape(3, 4, 5)
    result = create_nifti_like(values, image_class(values, affine).header, affine, fill=-1)
    assert_allclose(result.affine, affine)
    nib.save(result, path := tmp_path / "result.nii.gz")
    saved, itk_image = nib.load(path), sitk.ReadImage(path)
    saved_values = np.asarray(saved.dataobj)
    assert_array_equal(np.sort(saved_values[saved_values != -1]), values.ravel())
    for index in np.argwhere(saved_values != -1):
        point = apply_affine(saved.affine, index)
        itk_point = itk_image.TransformIndexToPhysicalPoint(index.tolist())
        assert_allclose(np.multiply(itk_point, [-1, -1, 1]), point, atol=0.01)
        expected = apply_affine(affine, np.argwhere(values == saved_values[tuple(index)])[0])
        assert np.all(np.abs(point - expected) <= [0.501, 0.751, 0.001])
    restored = restore_source_grid(saved)
    assert_array_equal(restored.dataobj, values)
    assert_allclose(restored.affine, affine, atol=1e-6)
    assert restore_source_grid(cropped := saved.slicer[1:]) is cropped


def test_saved_coronal_2d_result_opens_in_itk(affine, tmp_path):
    result = create_nifti_like(np.ones((3, 4), np.uint8), SpatialHeader(), affine[[0, 2, 1, 3]], 2)
    result.to_filename(path := tmp_path / "result.nii")
    assert_allclose(sitk.ReadImage(path).TransformIndexToPhysicalPoint((1, 2, 0)), [6, -3, 14])
