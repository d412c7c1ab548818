"""Every supported file format gives the same result as the in-memory image at every entry point."""

import gzip
import json
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._cli.main import main
from voxgrove._imaging.image import Image
from voxgrove.datasets import audit, load_dataset
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter

NIBABEL_DATA = Path(nib.__file__).with_name("tests") / "data"
LPS = np.diag([-1.0, -1, 1, 1])


def write_nibabel(
    image, stem, suffix=".nii", image_class=nib.Nifti1Image, modify=lambda image: None
):
    stored = image_class(np.array(image.dataobj), image.affine)
    modify(stored)
    nib.save(stored, path := stem.with_suffix(suffix))
    return path


def to_itk(image):
    array, affine = np.asarray(image.dataobj), LPS @ image.affine
    stored = sitk.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    spacing = nib.affines.voxel_sizes(affine)
    stored.SetSpacing(spacing.tolist())
    stored.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    stored.SetOrigin(affine[:3, 3].tolist())
    return stored


def write_itk(image, stem, suffix):
    sitk.WriteImage(sitk.DICOMOrient(to_itk(image), "LPS"), path := stem.with_suffix(suffix), True)
    return path


def write_dicom(image, stem):
    """Write one series per channel, with file names that have no suffix and are out of order."""
    if image.ndim == 4:
        channels = enumerate(nib.four_to_three(image))
        return [write_dicom(channel, Path(f"{stem}{c}")) for c, channel in channels]
    volume, writer = sitk.DICOMOrient(to_itk(image), "LPS"), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    stem.mkdir()
    for z in range(volume.GetDepth()):
        plane = volume[:, :, z]
        for tag, value in {
            "0008|0060": "MR",
            "0020|000e": "1.2.826.0.1.3680043.2.1125.7",
            "0020|0032": "\\".join(map(str, volume.TransformIndexToPhysicalPoint((0, 0, z)))),
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(stem / f"IM{z * 7 % 23}"))
        writer.Execute(plane)
    return stem


def make_renaming_writer(write, suffix):
    return lambda image, stem: write(image, stem).rename(stem.with_suffix(suffix))


def write_channel_files(image, stem):
    """Write one file per channel, each in a different orientation."""
    parts = nib.four_to_three(image) if image.ndim == 4 else [image]
    orientations = [[2, -1], [0, 1], [1, -1]]
    return [
        write_nibabel(part.as_reoriented(np.roll(orientations, c, axis=0)), Path(f"{stem}{c}"))
        for c, part in enumerate(parts)
    ]


def write_scaled(image, stem):
    stored = nib.Nifti1Image(2 * np.asarray(image.dataobj).astype(np.int16) + 6, image.affine)
    stored.header.set_slope_inter(0.5, -3)
    stored.to_filename(path := stem.with_suffix(".nii"))
    return path


def write_big_endian(image, stem):
    header = image.header.as_byteswapped(">")
    nib.Nifti1Image(image.dataobj, image.affine, header).to_filename(path := f"{stem}.nii.gz")
    return path


def write_multi_member_gzip(image, stem):
    """Write a multi-member gzip file, as bgzip does."""
    content, path = image.to_bytes(), stem.with_suffix(".nii.gz")
    path.write_bytes(
        b"".join(gzip.compress(content[i : i + 9000]) for i in range(0, len(content), 9000))
    )
    return path


def write_meter_units(image, stem):
    stored = nib.Nifti2Image(image.dataobj, np.diag([0.001] * 3 + [1]) @ image.affine)
    stored.header.set_xyzt_units("meter")
    stored.to_filename(path := stem.with_suffix(".nii"))
    return path


def keep_only_qform(image):
    image.set_qform(image.affine, "scanner")
    image.set_sform(None)


def write_zero_sform(image, stem):
    path = write_nibabel(image, stem, modify=keep_only_qform)
    header = nib.load(path).header
    header["sform_code"], header["vox_offset"] = 1, 352
    header["srow_x"] = header["srow_y"] = header["srow_z"] = 0
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    return path


def write_trailing_axes(image, stem):
    array = np.asarray(image.dataobj, np.float64).reshape(*image.shape[:3], 1, -1)
    return write_nibabel(nib.Nifti1Image(array, image.affine), stem)


WRITERS = {
    "nii.gz": partial(write_nibabel, suffix=".nii.gz"),
    "nii.bz2": partial(write_nibabel, suffix=".nii.bz2"),
    "NIfTI-2": partial(write_nibabel, image_class=nib.Nifti2Image),
    "hdr and img": partial(write_nibabel, suffix=".hdr", image_class=nib.Nifti1Pair),
    "mgz": partial(write_nibabel, suffix=".mgz", image_class=nib.MGHImage),
    "only a qform": partial(write_nibabel, modify=keep_only_qform),
    **{
        f"ITK's {s}": partial(write_itk, suffix=s)
        for s in (".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr")
    },
    "Nii.GZ": make_renaming_writer(partial(write_nibabel, suffix=".nii.gz"), ".Nii.GZ"),
    "MGZ": make_renaming_writer(
        partial(write_nibabel, suffix=".mgz", image_class=nib.MGHImage), ".MGZ"
    ),
    "MHA": make_renaming_writer(partial(write_itk, suffix=".mha"), ".MHA"),
    "NRRD": make_renaming_writer(partial(write_itk, suffix=".nrrd"), ".NRRD"),
    "uncompressed with .gz suffix": make_renaming_writer(write_nibabel, ".nii.gz"),
    "compressed without .gz suffix": make_renaming_writer(
        partial(write_nibabel, suffix=".nii.gz"), ".nii"
    ),
    **{
        write.__name__: write
        for write in (
            write_dicom,
            write_channel_files,
            write_scaled,
            write_big_endian,
            write_multi_member_gzip,
            write_meter_units,
            write_zero_sform,
            write_trailing_axes,
        )
    },
}


@pytest.fixture(scope="module")
def expected(phantom, entry_points):
    return {name: call(phantom.image, phantom.labels) for name, call in entry_points.items()}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("file_format", WRITERS)
def test_entry_points_every_format_matches_in_memory_result(
    file_format, phantom, entry_points, expected, tmp_path
):
    (directory := tmp_path / "Müller, 2.5 T").mkdir()
    case, labels = (
        WRITERS[file_format](phantom.image, directory / "scan"),
        WRITERS[file_format](phantom.labels, directory / "seg"),
    )
    # These two are slow, and load a case as "predict" and "features" do.
    skipped = () if file_format in list(WRITERS)[::5] else ("fit", "hierarchy")
    for name in (name for name in entry_points if name not in skipped):
        assert_allclose(entry_points[name](case, labels), expected[name], 1e-5, 1e-3, err_msg=name)
    (path,) = phantom.model.predict_to_folder([case], tmp_path / "out")
    assert dice_score(phantom.model.predict([phantom.image])[0], path) == 1


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".mgz"])
def test_predict_to_folder_oblique_geometry_matches_in_nibabel_and_itk(suffix, phantom, tmp_path):
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.15), [3, 4, 5])
    scan = nib.Nifti1Image(phantom.image.dataobj, rotation @ phantom.image.affine)
    scan = scan.as_reoriented([[1, -1], [2, 1], [0, 1]])
    if suffix == ".mgz":
        path = write_nibabel(scan, tmp_path / "scan", suffix, nib.MGHImage)
    else:
        sitk.WriteImage(to_itk(scan), path := tmp_path / f"scan{suffix}")
    (labels,) = phantom.model.predict_to_folder([path], tmp_path / "out", probabilities=True)
    assert dice_score(phantom.model.predict([scan])[0], labels) > 0.99
    for result in labels, labels.parent / "probabilities" / labels.name:
        assert_allclose(nib.load(result).affine, scan.affine, atol=1e-4)
        actual, reference = sitk.ReadImage(result), to_itk(scan)
        for corner in (0, 0, 0), (5, 7, 11):
            point = actual.TransformIndexToPhysicalPoint((*corner, 0)[: actual.GetDimension()])
            assert_allclose(point[:3], reference.TransformIndexToPhysicalPoint(corner), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        *("anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"),
        *("reoriented_anat_moved.nii", "resampled_anat_moved.nii", "standard.nii.gz", "test.mgz"),
        *("tiny.mnc", "minc1_1_scale.mnc", "example4d+orig.HEAD", "scaled+tlrc.HEAD"),
        "phantom_varscale.PAR",
    ],
)
@pytest.mark.filterwarnings("ignore:.*is missing .* values")
def test_image_read_matches_nibabel_on_sample_files(name):
    reference, image = nib.load(NIBABEL_DATA / name), Image.open(NIBABEL_DATA / name, name)
    values = reference.get_fdata().reshape(*reference.shape[:3], -1)
    assert_allclose(image.read(), values, rtol=1e-6)
    labels = values[..., 0] > np.nanmean(values[..., 0])
    model = SARFSegmenter(2, stages=[(1, 1)], random_state=0).fit([NIBABEL_DATA / name], [labels])
    (actual,) = model.predict([NIBABEL_DATA / name])
    assert_allclose(actual.affine, reference.affine)
    assert dice_score(labels, actual) > 0.7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("row_major.dconn.nii", "expected a voxel grid"),
        ("0.dcm", "mosaic"),
        ("nifti1.hdr", "nifti1.img, a part"),
    ],
)
def test_audit_non_volume_file_reports_cause(name, message):
    assert message in audit([NIBABEL_DATA / name]).problems.item()


def test_predict_series_with_missing_slice_raises(phantom, tmp_path):
    series = write_dicom(phantom.image, tmp_path / "scan")
    (series[1] / "IM14").unlink()
    with pytest.raises(ValueError, match=r"scan1\): the slice spacing ranges from 5 to 10 mm"):
        phantom.model.predict([series])


def test_load_dataset_raster_images_in_nnunet_layout_match_arrays(tmp_path):
    rng = np.random.default_rng(0)
    masks = [np.uint8(np.hypot(*np.indices((30, 22)) - rng.uniform(8, 14)) < 5) for _ in range(4)]
    color_images = [np.uint8(rng.normal(90 + mask[..., None] * [70, 0, -30], 8)) for mask in masks]
    for directory in "imagesTr", "labelsTr":
        (tmp_path / directory).mkdir()
    for i, mode in enumerate(("L", "P", "RGB", "RGBA")):
        image = PIL.Image.fromarray(color_images[i]).convert("RGBA" if i % 2 else "RGB")
        image.save(tmp_path / f"imagesTr/cell{i}_0000.png")
        PIL.Image.fromarray(masks[i]).convert(mode).save(tmp_path / f"labelsTr/cell{i}.png")
    description = {"channel_names": {"0": "R", "1": "G", "2": "B"}, "file_ending": ".png"}
    (tmp_path / "dataset.json").write_text(
        json.dumps(description | {"labels": {"bg": 0, "cell": 1}})
    )
    data, model = load_dataset(tmp_path), SARFSegmenter(2, random_state=0)
    actual = model.fit(data.images, data.labels).predict(data.images)
    assert_array_equal(list(actual), list(model.fit(color_images, masks).predict(color_images)))


@pytest.mark.parametrize("shape", [(30, 30), (30, 22)])
def test_check_same_grid_pairs_raster_and_nifti_as_itk_does(shape, tmp_path):
    mask = np.zeros(shape, np.uint8)
    mask[3:9, 10:20] = 1
    raster, itk_mask, row_major_mask = (
        tmp_path / "a.png",
        tmp_path / "a_seg.nii",
        tmp_path / "rows.nii",
    )
    PIL.Image.fromarray(np.uint8(np.random.default_rng(0).normal(90 + 80.0 * mask, 5))).save(raster)
    PIL.Image.fromarray(mask).save(tmp_path / "mask.png")
    sitk.WriteImage(sitk.GetImageFromArray(mask), itk_mask)
    model = SARFSegmenter(4, random_state=0).fit([raster], [itk_mask])
    assert dice_score(mask, model.predict([raster])[0]) > 0.9

    (result,) = model.predict_to_folder([raster], tmp_path / "out")
    for y_true in itk_mask, tmp_path / "mask.png":
        assert dice_score(y_true, result) == dice_score(result, y_true) > 0.9
    # ITK raises if the two images have different geometries.
    intersection = sitk.And(*(sitk.ReadImage(path) for path in (result, tmp_path / "mask.png")))
    assert sitk.GetArrayFromImage(intersection).sum() > 50

    nib.Nifti1Image(mask, np.eye(4)).to_filename(row_major_mask)
    with pytest.raises(ValueError, match="the rows or the columns"):
        model.fit([raster], [row_major_mask])


def test_cli_reads_images_and_labels_from_one_directory(phantom, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in "scans", "truth":
        Path(directory).mkdir()
        write_nibabel(phantom.labels, Path(directory, "p7_seg"))
    write_itk(phantom.image, Path("scans/p7"), ".nrrd")
    for command in (
        "fit scans -o model --trees 2 --method sarf",
        "predict model scans/p7.nrrd -o out",
        "evaluate out truth --region brats",
    ):
        assert main(command.split()) == 0
    assert "enhancing" in capsys.readouterr().out
    Path("scans/p7.nrrd").rename("scans/t1.nrrd")
    assert main(["audit", "scans"]) == 1
    assert "load_table" in capsys.readouterr().err
