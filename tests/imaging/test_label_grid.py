"""Label maps that are cropped, padded, or written with another convention than their scan."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib import pyplot
from nibabel.affines import from_matvec
from numpy.testing import assert_array_equal
from PIL import Image as PillowImage

from voxgrove import Volume
from voxgrove._imaging import Preprocessor
from voxgrove._imaging.image import Image
from voxgrove.datasets import audit
from voxgrove.lesions import LesionFeatures, split_lesions
from voxgrove.lesions._lesion import read_mask
from voxgrove.metrics import dice_score, evaluate_segmentation
from voxgrove.plotting import plot_overlay

ROTATION = from_matvec(nib.eulerangles.euler2mat(np.pi / 4, 0.2, 0.1), [3, 1, 2])


def translate_affine(affine, start):
    return affine @ from_matvec(np.eye(3), start)


def place_mask(mask, scan):
    return read_mask(mask, Image.open(scan, "the scan"), "the case")


@pytest.mark.parametrize("rotation", [np.eye(4), ROTATION])
@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_cropped_and_padded_mask_is_placed(rotation, orientation, labels, affine):
    scan = nib.Nifti1Image(labels, rotation @ affine)
    array = np.pad(labels, [(0, 0), (2, 0), (0, 9)])[4:10, :11, 2:]
    mask = nib.Nifti1Image(array, translate_affine(scan.affine, [4, -2, 2]))
    assert_array_equal(place_mask(mask.as_reoriented(orientation), scan), place_mask(scan, scan))


def test_entry_points_cropped_mask_matches_full_mask(phantom, entry_points):
    indices = np.argwhere(phantom.labels.dataobj)
    box = tuple(map(slice, indices.min(0), indices.max(0) + 1))
    cropped = phantom.labels.slicer[box].as_reoriented([[1, -1], [2, 1], [0, 1]])
    for name in entry_points.keys() - {"predict"}:
        actual, expected = (entry_points[name](phantom.image, m) for m in (cropped, phantom.labels))
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), 1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("start", "zoom", "message"),
    [
        ([2.5, 2, 2], 1, "voxel centers differ"),
        ([2, 2, 2], 2, "voxel centers differ"),
        ([14, 2, 2], 1, "has labels outside"),
        ([17, 2, 2], 1, "do not overlap"),
    ],
)
def test_mask_of_other_lattice_or_position_raises(start, zoom, message, labels, affine):
    mask_affine = translate_affine(affine, start) @ np.diag([zoom, 1, 1, 1])
    with pytest.raises(ValueError, match=message):
        place_mask(Volume(np.ones((4, 3, 2)), affine=mask_affine), Volume(labels, affine=affine))


@pytest.mark.parametrize("origin", [0, 1])
def test_smaller_mask_with_default_origin_raises(origin, labels):
    affine = translate_affine(np.eye(4), [origin] * 3)
    with pytest.raises(ValueError, match="default origin"):
        place_mask(Volume(labels[:-2], affine=affine), Volume(labels, affine=affine))


def test_smaller_mask_with_origin_of_scan_warns(labels, affine):
    with pytest.warns(UserWarning, match="without an update of its affine"):
        placed = place_mask(Volume(labels[:-2], affine=affine), Volume(labels, affine=affine))
    assert_array_equal(placed, labels)


@pytest.mark.parametrize(("shape", "expected"), [((4, 3, 2), 0.75), ((3, 3, 2), 6 / 7)])
def test_metrics_unite_different_crops(shape, expected, affine):
    true = Volume(np.ones((4, 3, 2)), affine=affine)
    pred = Volume(np.ones(shape), affine=translate_affine(affine, [1, 0, 0]))
    report = evaluate_segmentation([true], [pred])
    assert report[["dice", "hd95", "true_volume"]].to_numpy()[0] == pytest.approx(
        [expected, 1, 0.09]
    )


@pytest.mark.filterwarnings("ignore:The qform and sform")
@pytest.mark.parametrize(
    "transform",
    [
        np.eye(4),
        ROTATION,
        from_matvec(np.eye(3), [2, 0, 0]),
        from_matvec(np.diag([-1, 1, 1]), [2, 0, 0]),  # a mirror image with the same field of view
        np.eye(4) + 0.1 * np.eye(4, k=1),
    ],
)
def test_itk_mask_of_scan_with_aligned_sform(transform, voxels, labels, affine, tmp_path):
    scan_path, mask_path = tmp_path / "scan.nii", tmp_path / "mask.nii"
    scan = nib.Nifti1Image(voxels[..., 0], transform @ affine)
    scan.set_qform(affine, "scanner")
    scan.to_filename(scan_path)
    mask = sitk.GetImageFromArray(labels.T)
    mask.CopyInformation(sitk.ReadImage(scan_path))
    sitk.WriteImage(mask, mask_path)
    prediction = nib.Nifti1Image(labels, scan.affine, scan.header)
    assert_array_equal(place_mask(mask_path, scan_path), place_mask(prediction, scan_path))
    assert dice_score(mask_path, prediction) == dice_score(prediction, mask_path) == 1
    image = Preprocessor.fit([scan_path], [mask_path]).load_case(scan_path, "the case")
    assert_array_equal(image.read_labels(mask_path)[0], image.read_labels(prediction)[0])


def test_crop_that_fits_qform_and_sform_raises(labels, affine):
    scan = nib.Nifti1Image(labels, translate_affine(affine, [2, 0, 0]))
    scan.set_qform(affine, "scanner")
    with pytest.raises(ValueError, match="cropped from either"):
        place_mask(Volume(labels[3:], affine=translate_affine(affine, [3, 0, 0])), scan)


@pytest.mark.parametrize("color_shape", [(), (3,)])
def test_png_with_single_slice_mask(color_shape, labels, tmp_path):
    png_path, mask_path = tmp_path / "scan.png", tmp_path / "mask.nii"
    pixels = np.random.default_rng(0).integers(9, 250, (17, 14, *color_shape), np.uint8)
    PillowImage.fromarray(pixels).save(png_path)
    mask = (labels[..., 3] == 1).astype(np.uint8)
    nib.Nifti1Image(mask.T[..., None], np.diag([-1, -1, 1, 1])).to_filename(mask_path)
    assert Preprocessor.fit([png_path] * 2, [mask_path, mask]).n_dims == 2
    assert audit([png_path], [mask_path])["problems"].item() == ""
    assert split_lesions([png_path], [mask_path])["mask"].item().box[:2] == np.s_[4:8, 5:9]
    assert LesionFeatures("volume").fit_transform([(png_path, mask_path)]) == pytest.approx(0.016)
    assert len(plot_overlay(png_path, mask_path)) == 1
    pyplot.close("all")


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
def test_itk_mask_of_scan_without_qform_and_sform(suffix, labels, tmp_path):
    scan_path, mask_path = tmp_path / "scan.nii", tmp_path / f"mask{suffix}"
    scan = nib.Nifti1Image(labels, None)
    scan.header.set_zooms((1, 1.5, 2.5))
    scan.to_filename(scan_path)
    sitk.WriteImage(sitk.ReadImage(scan_path), mask_path)
    assert_array_equal(place_mask(mask_path, scan_path), place_mask(scan_path, scan_path))
    assert dice_score(mask_path, scan_path) == dice_score(scan_path, mask_path) == 1


def test_nifti_mask_cropped_at_zero_origin_is_placed(labels):
    scan = nib.Nifti1Image(labels, np.eye(4))
    with pytest.warns(UserWarning, match="without an update of its affine"):
        assert_array_equal(place_mask(scan.slicer[:12, :11], scan), labels)
    with pytest.warns(UserWarning, match="without an update of its affine"):
        assert dice_score(scan.slicer[:12, :11], scan) == 1


def test_transposed_mask_with_affine_of_scan_raises(labels, affine):
    mask = nib.Nifti1Image(labels.swapaxes(0, 1), affine)
    with pytest.raises(ValueError, match="Check the axis order"):
        place_mask(mask, nib.Nifti1Image(labels, affine))


@pytest.mark.filterwarnings("ignore:.*without an update of its affine")
def test_metrics_unite_crops_with_same_origin(affine):
    true, pred = (Volume(np.ones(shape), affine=affine) for shape in [(4, 3, 2), (3, 5, 2)])
    assert dice_score(true, pred) == pytest.approx(2 / 3)


def test_metrics_reject_maps_of_scans_that_only_share_a_lattice(labels, affine):
    pred = Volume(labels[:-2], affine=translate_affine(affine, [5, 0, 0]))
    with pytest.raises(ValueError, match="Neither contains the other"):
        dice_score(Volume(labels, affine=affine), pred)


def test_cropped_mask_with_nonzero_background_raises(labels, affine):
    mask = Volume(labels[1:, 1:] + 1, affine=translate_affine(affine, [1, 1, 0]))
    with pytest.raises(ValueError, match="background value 1"):
        place_mask(mask, Volume(labels, affine=affine))
