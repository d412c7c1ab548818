import nibabel as nib
import numpy as np
import pytest

from voxgrove.datasets import load_brats, load_dataset

TAGS = ("flair", "seg", "t1", "t1ce", "t2")
TAGS_2023 = ("seg", "t1c", "t1n", "t2f", "t2w")


def get_file_names(paths):
    return [path.name for path in paths]


def test_load_brats_ignores_unrelated_files(tmp_path, create_files):
    create_files(*(f"HGG/b_1/b_1_{tag}.nii.gz" for tag in TAGS))
    create_files(*(f"LGG/a_1/a_1_{tag.upper()}.NII" for tag in TAGS))
    create_files("HGG/b_1/._b_1_t1.nii.gz", ".DS_Store", "HGG/b_1/b_1_mask.nii", ".old/c_t1.nii")
    data = load_brats(tmp_path)
    assert data.names == ["a_1", "b_1"]
    assert get_file_names(data.images[1]) == [
        f"b_1_{tag}.nii.gz" for tag in ("t1", "t1ce", "t2", "flair")
    ]
    assert get_file_names(data.labels) == ["a_1_SEG.NII", "b_1_seg.nii.gz"]
    assert data.label_names[4] == "enhancing"


def test_load_brats_2023_uses_its_tags_and_labels(tmp_path, create_files):
    create_files(*(f"a-000/a-000-{tag}.nii" for tag in TAGS_2023))
    data = load_brats(tmp_path)
    assert get_file_names(data.images[0]) == [
        f"a-000-{tag}.nii" for tag in ("t1n", "t1c", "t2w", "t2f")
    ]
    assert data.label_names[3] == "enhancing"
    create_files(*(f"b_{tag}.nii" for tag in TAGS))
    with pytest.raises(ValueError, match="mixes cases"):
        load_brats(tmp_path)


def test_load_brats_incomplete_cases_warn(tmp_path, create_files):
    create_files(*(f"{case}_{tag}.nii" for case in "abc" for tag in TAGS))
    (tmp_path / "a_t2.nii").unlink()
    (tmp_path / "c_seg.nii").unlink()
    with pytest.warns(UserWarning, match="a is missing t2; c is missing labels"):
        assert load_brats(tmp_path).names == ["b"]


def test_load_brats_without_label_maps_returns_none(tmp_path, create_files):
    create_files(*(f"a_{tag}.nii" for tag in TAGS if tag != "seg"))
    assert load_brats(tmp_path).labels is None


def test_load_brats_invalid_directory_raises(tmp_path, create_files):
    with pytest.raises(FileNotFoundError, match="not a directory"):
        load_brats(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="no complete case"):
        load_brats(tmp_path)
    create_files("a_t1.nii", "a_t1.nii.gz")
    with pytest.raises(ValueError, match="two files for t1"):
        load_brats(tmp_path)


def test_load_dataset_detects_brats_before_2017(tmp_path, create_files):
    tags = "T1", "T1C", "T2", "FLAIR", "truth"
    create_files(*(f"2012/BRATS_HG0001/BRATS_HG0001_{tag}.mha" for tag in tags))
    data = load_dataset(tmp_path / "2012")
    assert (data.names, data.label_names[1]) == (["BRATS_HG0001"], "oedema")

    stems = [f"VSD.Brain.XX.O.MR_{tag}" for tag in ("T1", "T1c", "T2", "Flair")]
    for case in "HG/0001", "LG/0001", "HGG/brats_tcia_pat153_0002", "HGG/brats_tcia_pat153_0109":
        for stem in *stems, "VSD.Brain_3more.XX.XX.OT":
            create_files(f"2015/{case}/{stem}.684/{stem}.684.mha")
    create_files(f"2015/HG/0001/{stems[0]}.684/{stems[0]}.684_N4ITK.mha")
    data = load_dataset(tmp_path / "2015")
    assert data.groups == ["HG_0001", "LG_0001", "brats_tcia_pat153", "brats_tcia_pat153"]
    assert get_file_names(data.images[0]) == [f"{stem}.684.mha" for stem in stems]
    assert data.regions["core"] == (1, 3, 4)


@pytest.mark.parametrize(
    ("directory", "case", "expected_names"),
    [
        ("data", "BraTS-GLI-00005-001", {3: "enhancing", 4: None}),
        ("data", "BraTS-GLI-00005-100", {3: "enhancing", 4: "resection cavity"}),
        ("BraTS2023-PED", "BraTS-PED-00005-000", {3: "enhancing", 4: None}),
        ("BraTS-PEDs2024_Training", "BraTS-PED-00005-000", {1: "enhancing", 4: "oedema"}),
    ],
)
def test_load_brats_label_names_depend_on_year(
    tmp_path, directory, case, expected_names, create_files
):
    create_files(*(f"{directory}/{case}/{case}-{tag}.nii.gz" for tag in TAGS_2023))
    data = load_brats(tmp_path / directory)
    assert {value: data.label_names.get(value) for value in expected_names} == expected_names
    assert data.groups == [case[:-4]]


def test_load_brats_pediatric_dataset_without_year_raises(tmp_path, create_files):
    create_files(*(f"BraTS-PED-00005-000-{tag}.nii.gz" for tag in TAGS_2023))
    with pytest.raises(ValueError, match="Pass year="):
        load_brats(tmp_path)
    assert load_brats(tmp_path, year=2025).regions["enhancing"] == (1,)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 1], None), ([0, 1, 2], (3,)), ([0, 1, 2, 4], (4,)), ([0, 1, 2, 3, 4], None)],
)
def test_load_brats_regions_follow_label_values(tmp_path, create_files, values, expected):
    create_files(*(f"a-000-{tag}.nii" for tag in TAGS_2023))
    nib.save(nib.Nifti1Image(np.uint8([[values]]), np.eye(4)), tmp_path / "a-000-seg.nii")
    data = load_brats(tmp_path)
    assert (data.regions and data.regions["enhancing"]) == expected
    assert bool(data.label_names) == bool(expected)


def test_load_brats_finds_the_misnamed_label_map_of_2020(tmp_path, create_files):
    case = "BraTS20_Training_355"
    create_files(*(f"{case}/{case}_{tag}.nii" for tag in TAGS if tag != "seg"))
    create_files(f"{case}/W39_1998.09.19_Segm.nii")
    assert get_file_names(load_dataset(tmp_path).labels) == ["W39_1998.09.19_Segm.nii"]
