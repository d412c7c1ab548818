import pickle

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import resolve_case_names
from voxgrove._imaging.image import Image
from voxgrove._imaging.io.slices import open_slices
from voxgrove.datasets import audit
from voxgrove.datasets._slices import find_slice_case

SPACING = 0.5, 2, 5
SLICES = np.random.default_rng(0).integers(0, 256, (11, 4, 6, 3), np.uint8)
MASKS = np.uint8(SLICES[..., 0] > 200) * 255


def write_slice(path, array):
    PIL.Image.fromarray(array).save(path)


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "site_12"
    directory.mkdir()
    for number, (image, mask) in enumerate(zip(SLICES, MASKS, strict=True), 1):
        write_slice(directory / f"x_12_{number}.tif", image)
        write_slice(directory / f"x_12_{number}_mask.png", mask)
    for name in "Thumbs.db", "._x_12_1.tif", "preview.png":
        (directory / name).touch()
    return directory


def test_slices_are_stacked_in_numeric_order_with_columns_first(directory):
    image, labels = find_slice_case(directory, SPACING)
    assert_array_equal(image.get_fdata(), SLICES.swapaxes(0, 2))
    assert_array_equal(labels.dataobj[:], MASKS.T)
    assert_array_equal(image.affine, np.diag([-0.5, -2, 5, 1]))
    row = audit([image], [labels], n_jobs=1).iloc[0]
    assert (row.name, row.channels, row.problems) == ("site_12", 3, "")
    assert row["volume 255"] == pytest.approx(np.count_nonzero(MASKS) * 5 / 1000)


def test_slices_are_lazy_and_independent_of_the_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    image = pickle.loads(pickle.dumps(open_slices("site_12", SPACING)))
    monkeypatch.chdir(directory)
    original_hash = compute_hash(image)
    assert compute_hash(open_slices(directory, SPACING)) == original_hash
    assert compute_hash(open_slices(directory, (1, 1, 1))) != original_hash
    write_slice(directory / "x_12_7.tif", SLICES[0])
    assert compute_hash(image) != original_hash


def test_paths_are_sorted_and_named_without_their_number(directory):
    labels = open_slices(directory.glob("*_mask.png"), SPACING, as_labels=True)
    assert resolve_case_names([labels]) == ["x_12"]
    nib.save(labels, directory / "labels.nii")
    assert_array_equal(nib.load(directory / "labels.nii").dataobj, MASKS.T)


def test_masks_are_optional(directory):
    for path in directory.glob("*_mask.png"):
        path.unlink()
    assert find_slice_case(directory, SPACING)[1] is None
    assert find_slice_case(directory.parent, SPACING) is None


@pytest.mark.parametrize(
    ("deleted", "added", "message"),
    [
        (["4.tif", "4_mask.png"], {}, "Slice 4 is missing between .*x_12_3.tif and x_12_5.tif"),
        (["11_mask.png"], {}, "Slice 11 has no mask"),
        (["1.tif"], {}, "Slice 1 has no image"),
        ([], {"03.tif": SLICES[0]}, "x_12_03.tif and x_12_3.tif are both slice 3"),
        ([], {"3_flair.tif": SLICES[0]}, "x_12_3_flair.tif must differ only in a slice number"),
        ([], {"3.tif": SLICES[0, 1:]}, r"x_12_3.tif has shape \(3, 6, 3\)"),
        ([], {"3_mask.png": MASKS[0] > 0}, "x_12_3_mask.png is a 1-bit mask"),
    ],
)
def test_defects_are_named(deleted, added, message, directory):
    for suffix in deleted:
        (directory / f"x_12_{suffix}").unlink()
    for suffix, array in added.items():
        write_slice(directory / f"x_12_{suffix}", array)
    with pytest.raises(ValueError, match=message):
        [image.get_fdata() for image in find_slice_case(directory, SPACING)]


@pytest.mark.parametrize("spacing", [None, 1, (1, 1), (1, 0, 1), "1,1,5"])
def test_spacing_needs_three_positive_sizes(spacing, directory):
    with pytest.raises(ValueError, match="spacing must be the 3 positive distances"):
        open_slices(directory, spacing)


def test_directory_path_as_a_case_asks_for_the_spacing(directory):
    with pytest.raises(ValueError, match=r"load_dataset\(root, spacing="):
        Image.open(directory, "case 0")
