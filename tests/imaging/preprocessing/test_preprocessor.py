import pickle

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove import Volume
from voxgrove._imaging import Preprocessor


def save_nifti(array, affine, path):
    nib.save(nib.Nifti1Image(array, affine), path)
    return path


def test_load_case_all_input_types_give_same_result(voxels, affine, preprocess, tmp_path):
    channels = np.moveaxis(voxels, 3, 0)
    nib.save(nib.MGHImage(voxels, affine), tmp_path / "big_endian.mgz")
    cases = [
        save_nifti(voxels, affine, tmp_path / "plain.nii"),
        str(save_nifti(voxels[:, :, :, None], affine, tmp_path / "ITK.NII.GZ")),
        tmp_path / "big_endian.mgz",
        [
            save_nifti(channel, affine, tmp_path / f"{c}.nii.gz")
            for c, channel in enumerate(channels)
        ],
        nib.Nifti2Image(voxels, affine),
        Volume(np.asfortranarray(voxels, dtype=np.float32), affine=affine),
        Volume(voxels.astype(np.float16), affine=affine),
        {"a": Volume(channels[0], affine=affine), "b": Volume(channels[1], affine=affine)},
    ]
    expected = preprocess(Volume(voxels, affine=affine))
    for case in cases:
        scan = preprocess(case)
        assert_array_equal(scan.intensities, expected.intensities, strict=True)
        assert_array_equal(scan.mask, expected.mask, strict=True)
        assert_allclose(scan.affine, expected.affine)
        assert scan.intensities.flags.c_contiguous
        assert scan.mask.flags.c_contiguous


def test_load_case_is_independent_of_thread_count():
    case = list(np.random.default_rng(0).random((3, 60, 50, 40), dtype=np.float32))
    preprocessor = Preprocessor.fit([case], None)
    assert_array_equal(
        preprocessor.load_case(case, "", 2).intensities,
        preprocessor.load_case(case, "").intensities,
    )


def test_load_case_does_not_modify_input(voxels, affine, preprocess, tmp_path):
    image = nib.load(save_nifti(voxels, affine, tmp_path / "a.nii.gz"))
    original = voxels.copy()
    preprocess(image), preprocess(voxels)
    assert not image.in_memory
    assert voxels.flags.writeable
    assert_array_equal(voxels, original)


def test_fit_stores_median_spacing_and_no_paths(voxels, tmp_path):
    X = [save_nifti(voxels, np.diag([1, 2, z, 1]), tmp_path / f"patient{z}.nii") for z in (9, 3, 4)]
    preprocessor = Preprocessor.fit(X, None)
    assert preprocessor.spacing == (1, 2, 4)
    assert preprocessor.channel_names == ("channel 0", "channel 1")
    assert b"patient" not in pickle.dumps(preprocessor)
    assert pickle.loads(pickle.dumps(preprocessor)) == preprocessor


def test_fit_is_independent_of_case_order(voxels):
    X = [voxels * gain for gain in range(1, 21)]
    assert Preprocessor.fit(X, None, "absolute") == Preprocessor.fit(X[::-1], None, "absolute")


def test_fit_infers_n_dims_from_labels(voxels, labels):
    fitted_2d = Preprocessor.fit([voxels[:, :, 4]], [labels[:, :, 4]])
    fitted_3d = Preprocessor.fit([voxels[..., 0]], [labels[..., None]])
    assert (fitted_2d.n_dims, fitted_2d.n_channels, fitted_3d.n_dims, fitted_3d.n_channels) == (
        2,
        2,
        3,
        1,
    )


def test_load_case_reorders_named_channels(voxels, labels):
    t1, t2 = np.moveaxis(voxels, 3, 0)
    preprocessor = Preprocessor.fit([{"t1": t1, "t2": t2}], [labels])
    scan = preprocessor.load_case({"t2": t2, "t1": t1}, "")
    assert_array_equal(scan.intensities, preprocessor.load_case(voxels, "").intensities)
    with pytest.raises(ValueError, match=r"\['t1', 'pd'\]; expected \['t1', 't2'\]"):
        preprocessor.load_case({"t1": t1, "pd": t2}, "")


def test_fit_inconsistent_cases_raise(voxels, labels, affine):
    volume = Volume(voxels, affine=affine)
    for X, y, message in [
        ([voxels] * 2, [labels], "2 cases, but y has 1"),
        ([voxels, voxels[..., :1]], [labels] * 2, "case 1 has 1 channel.* expected 2"),
        ([voxels, volume], [labels] * 2, "case 0 is an array without an affine"),
        ([voxels] * 2, [labels, labels[1:]], r"case 1 has shape \(16, 14, 11\).*\(17, 14, 11\)"),
        ([voxels] * 2, [labels, labels[..., 0]], "case 1 is 2D"),
        (
            [[voxels, voxels[1:]]],
            [labels],
            r"spatial shape \(16, 14, 11\); expected \(17, 14, 11\)",
        ),
        ([[voxels, volume]], [labels], "with and without an affine"),
        ([[]], [labels], "no images"),
        ([labels], [voxels], "swapped"),
        ([labels], [[voxels[..., 0], voxels[..., 1]]], "swapped"),
        ([labels], [voxels[..., 0]], "swapped"),
    ]:
        with pytest.raises(ValueError, match=message):
            Preprocessor.fit(X, y)


@pytest.mark.parametrize("case", [None, np.ones((3, 4, 5), complex)])
def test_fit_non_image_input_raises(case):
    with pytest.raises(TypeError, match="case 0 must"):
        Preprocessor.fit([case], None)


def test_load_case_geometry_mismatch_with_training_raises(voxels, affine):
    volume = Volume(voxels, affine=affine)
    with pytest.raises(ValueError, match=r"voxgrove\.Volume"):
        Preprocessor.fit([volume], None).load_case(voxels, "")
    array_preprocessor = Preprocessor.fit([voxels], None)
    with pytest.raises(ValueError, match="fitted on arrays without an affine"):
        array_preprocessor.load_case(volume, "")
    assert_array_equal(
        array_preprocessor.load_case(Volume(voxels), "").intensities,
        array_preprocessor.load_case(voxels, "").intensities,
    )


@pytest.mark.parametrize("name", ["short.nii", "short.nii.gz"])
@pytest.mark.parametrize("fraction", [0, 0.03, 0.7])
def test_load_case_truncated_file_error_names_path(
    voxels, affine, preprocess, tmp_path, name, fraction
):
    path = save_nifti(voxels, affine, tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        preprocess(path)


def test_load_case_missing_file_error_names_path(preprocess, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"case 0 .*absent\.nii"):
        preprocess(tmp_path / "absent.nii")
