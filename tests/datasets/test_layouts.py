import re
from itertools import product

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from voxgrove._imaging.case_names import check_case_order, resolve_case_names
from voxgrove.datasets import load_case_folders, load_dataset


def get_file_names(paths):
    return [path.name for path in paths]


def test_load_dataset_detects_one_directory_per_case(tmp_path, create_files):
    create_files("1/T1.nii", "1/1_flair.mha", "1/Lesions.nii.gz", "1/scout.nii", "1/notes.txt")
    create_files(*(f"{case}/{file}.nii" for case in "23" for file in ("t1", "flair", "lesions")))
    data = load_dataset(tmp_path)
    assert (data.names, data.channels) == (["1", "2", "3"], ["flair", "t1"])
    assert get_file_names([*data.images[0], data.labels[0]]) == [
        "1_flair.mha",
        "T1.nii",
        "Lesions.nii.gz",
    ]
    assert get_file_names(load_case_folders(tmp_path, ["T1"]).images) == [
        "T1.nii",
        "t1.nii",
        "t1.nii",
    ]


def test_load_case_folders_excludes_second_label_map_from_channels(tmp_path, create_files):
    create_files("p/ct.nii", "p/seg.nii", "p/seg_rater2.nii")
    with pytest.raises(ValueError, match=r"Cannot identify the label map.*seg_rater2"):
        load_case_folders(tmp_path)
    assert load_case_folders(tmp_path, labels="seg").channels == ["ct"]
    assert load_case_folders(tmp_path, labelled=False).channels == ["ct"]


@pytest.mark.parametrize("values", [[0, 1], [0, 255], [1, 2], [0, 1, 1, 0.4], range(0, 60, 5)])
def test_load_dataset_recognizes_masks_by_content(tmp_path, values):
    mask = np.resize(np.float32(values), (12, 12, 12))
    scan = np.random.default_rng(0).integers(256, size=mask.shape, dtype=np.uint8)
    for case, wmh in ("p1", 0 * mask), ("p2", mask):
        (tmp_path / case).mkdir()
        for key, array in {"flair": scan, "brain": mask, "wmh": wmh}.items():
            nib.save(nib.Nifti1Image(array, np.eye(4)), tmp_path / case / f"{key}.nii")
    with pytest.raises(ValueError, match=r"labels \(--labels\) to one of \['brain', 'wmh'\]"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, labels="wmh").channels == ["flair"]
    assert load_dataset(tmp_path, labelled=False).channels == ["flair"]
    data = load_dataset(tmp_path, ["flair", "brain"])
    assert (data.channels, data.labels[0].name) == (["flair", "brain"], "wmh.nii")


def test_load_dataset_keeps_a_masked_scan_as_channel(tmp_path, create_files):
    create_files("p1/t1.nii", "p1/flair_masked.nii", "p1/seg.nii")
    assert load_dataset(tmp_path).channels == ["flair_masked", "t1"]


def test_load_dataset_labelled_false_includes_unlabeled_cases(tmp_path, create_files):
    create_files("images/a.nii", "images/b.nii", "labels/a.nii")
    with pytest.warns(UserWarning, match="b is missing labels"):
        assert load_dataset(tmp_path).incomplete == {"b": ["labels"]}
    assert load_dataset(tmp_path, labelled=False).names == ["a", "b"]
    assert load_dataset(tmp_path / "images").names == ["a", "b"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scans/{}.nii", "Masks/{}.nii"),
        ("image/{}.nii", "nodule_mask/{}_mask.nrrd"),
        ("images/{}.jpg", "labels/{}.png"),
    ],
)
def test_load_dataset_detects_alternative_directory_names(image, mask, tmp_path, create_files):
    create_files(*(pattern.format(name) for pattern in (image, mask) for name in "ab"))
    data = load_dataset(tmp_path)
    assert data.images == [tmp_path / image.format(name) for name in "ab"]
    assert data.labels == [tmp_path / mask.format(name) for name in "ab"]
    (tmp_path / "brain_masks").mkdir()
    with pytest.raises(ValueError, match="has both"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, labels=mask.split("/")[0]).labels == data.labels


@pytest.mark.parametrize(
    ("stems", "names", "channels"),
    [
        ("p0_t1 p0_t2 p0_seg p1_t1 p1_t2 p1_seg", "p0 p1", "t1 t2"),
        ("a-1-ct a-1-pet a-10-ct a-10-pet", "a-1 a-10", "ct pet"),
        ("p0_t1 p0_t1_ce p0_mask", "p0", "t1 t1_ce"),
        ("p0_water p0_fat p0_seg", "p0", "fat water"),
        ("p0__CT p0__PT", "p0", "ct pt"),
        ("p0 p0_Segmentation.seg", "p0", "image"),
        ("p0_ct p1_pet", "p0_ct p1_pet", ""),
        ("p0_post p0_pre", "p0_post p0_pre", ""),
        ("p0_t0 p0_t1 p0_t2", "p0_t0 p0_t1 p0_t2", ""),
        ("site1_ann site1_bob", "site1_ann site1_bob", ""),
        ("p0_ct p0_seg p1_ct p1_seg", "p0 p1", "ct"),
        ("p0 p0_tumor.seg", "p0", "image"),
        ("p0_ct p1_ct", "p0_ct p1_ct", ""),
        ("p0_ed p0_ed_gt p0_es p0_es_gt", "p0_ed p0_es", ""),
        ("p0_day1 p0_day2 p1_day1 p1_day2", "p0_day1 p0_day2 p1_day1 p1_day2", ""),
        ("scan_jones scan_smith", "scan_jones scan_smith", ""),
        ("a_0000 a_0001 a_seg b_0000 b_0001 b_seg", "a b", "channel 0 channel 1"),
    ],
)
def test_load_dataset_splits_flat_file_names(tmp_path, create_files, stems, names, channels):
    create_files(*(f"{stem}.nii.gz" for stem in stems.split()))
    data = load_dataset(tmp_path)
    assert (" ".join(data.names), " ".join(data.channels)) == (names, channels)
    assert (data.labels is None) == (not re.search("seg|mask|gt", stems))


@pytest.mark.parametrize(
    ("image", "mask", "is_default"),
    [
        ("{0}/ct", "{0}/segmentations/{1}", True),
        ("images/{0}", "labels/{0}/{1}", True),
        ("images/{0}", "labels/{1}/{0}", True),
        ("{0}/ct", "{0}/{1}_mask", False),
        ("{0}_ct", "{0}_{1}_seg", False),
    ],
)
def test_load_dataset_combines_masks_by_name(tmp_path, create_files, image, mask, is_default):
    for name in "s1", "s2":
        create_files(f"{image.format(name)}.nii")
        create_files(*(f"{mask.format(name, key)}.nii" for key in ("liver", "cyst")))
    data = load_dataset(tmp_path, labels=["liver", "cyst"])
    assert data.images[1] == tmp_path / f"{image.format('s2')}.nii"
    assert data.labels[1] == {k: tmp_path / f"{mask.format('s2', k)}.nii" for k in data.regions}
    assert data.label_names == {0: "background", 1: "cyst", 2: "liver"}
    assert load_dataset(tmp_path, labels="cyst").labels[1] == data.labels[1]["cyst"]
    if is_default:
        assert load_dataset(tmp_path).labels == data.labels
    else:
        with pytest.raises(ValueError, match="Set labels"):
            load_dataset(tmp_path)


@pytest.mark.parametrize("image_directory", [".", "CT"])
def test_load_dataset_reads_dicom_seg_as_label_map(tmp_path, create_files, image_directory):
    sop_classes = {f"{image_directory}/1.dcm": "2", "liver.dcm": "66.4", "rt/1.dcm": "481.3"}
    for name, sop_class in sop_classes.items():
        create_files(f"p1/{name}")
        content = f"DICM1.2.840.10008.5.1.4.1.1.{sop_class}".encode()
        (tmp_path / "p1" / name).write_bytes(bytes(128) + content)
    data = load_dataset(tmp_path)
    assert data.images == [tmp_path / "p1" / image_directory]
    assert data.labels == [tmp_path / "p1/liver.dcm"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/x_{}", "{}/x_{}_mask"),
        ("{}/images/{}", "{}/masks/{}"),
        ("images/{}/{}", "masks/{}/{}_mask"),
    ],
)
def test_load_dataset_stacks_slices_with_spacing(tmp_path, create_files, image, mask):
    for name, index, pattern in product("ab", (9, 10), (image, mask)):
        create_files(file := f"{pattern.format(name, index)}.png")
        Image.new("L", (5, 4), index - 9 if pattern == mask else 50 + index).save(tmp_path / file)
    with pytest.raises((OSError, ValueError), match="spacing"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path, spacing=(1, 2, 3))
    assert (data.names, data.images[0].shape) == (["a", "b"], (5, 4, 2))
    assert np.asarray(data.labels[1].dataobj)[0, 0].tolist() == [0, 1]


def test_load_dataset_unused_spacing_raises(tmp_path, create_files):
    create_files("a.nii")
    with pytest.raises(ValueError, match="applies only to directories of numbered 2D slices"):
        load_dataset(tmp_path, spacing=(1, 1, 5))


@pytest.mark.parametrize(
    "files",
    [
        ["train/a.nii", "train/b.nii"],
        ["site/p1.nii", "site/p2.nii"],
        ["x/a.nii", "y/b.nii", "z/c.nii"],
        ["a.nii", "b_seg.nii"],
        ["ct.nii", "pet.nii", "seg.nii"],
        ["images/a.nii", "labels/b.nii"],
        ["p1/frame1.nii", "p1/frame1_gt.nii", "p1/frame9.nii", "p1/frame9_gt.nii"],
        ["notes.docx"],
    ],
)
def test_load_dataset_without_layout_lists_files_and_suggests_table(tmp_path, create_files, files):
    create_files(*files)
    with pytest.raises((OSError, ValueError), match=f"such as {files[0]}.*image,mask,patient"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("visit", ["sub-01_ses-{}", "BraTS-GLI-00001-00{}"])
@pytest.mark.parametrize("pattern", ["{}/t1.nii", "{}_t1.nii", "images/{}_t1.nii"])
def test_load_dataset_groups_visits_in_any_layout(tmp_path, create_files, visit, pattern):
    create_files(*(pattern.format(visit.format(number)) for number in (1, 2)))
    data = load_dataset(tmp_path, ["t1"])
    assert len(data.groups) == 2
    assert set(data.groups) < {"sub-01", "BraTS-GLI-00001"}


def test_load_dataset_does_not_group_subjects_by_site(tmp_path, create_files):
    create_files("sub-NYU_1.nii", "sub-NYU_2.nii")
    assert load_dataset(tmp_path).groups == ["sub-NYU_1", "sub-NYU_2"]


def test_single_channel_keeps_its_file_name_as_output_name(tmp_path, create_files):
    create_files(*(f"{case}/{case}_{key}.nii" for case in ("p1", "p2") for key in ("t1", "seg")))
    data = load_dataset(tmp_path)
    assert resolve_case_names(data.images) == ["p1_t1", "p2_t1"]
    check_case_order(data.images, data.labels, "X", "y")
    with pytest.raises(ValueError, match="show different cases"):
        check_case_order(data.images, data.labels[::-1], "X", "y")
