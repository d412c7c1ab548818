import nibabel as nib
import numpy as np
import pytest

from voxgrove.datasets import load_dataset


@pytest.fixture
def create_bids_files(create_files):
    def create_bids_files(*keys, root=".", sessions=("sub-01", "sub-02"), datatype="anat"):
        for session in sessions:
            directory = f"{root}/{session.replace('_', '/')}/{datatype}"
            create_files(*(f"{directory}/{session}_{key}.nii" for key in keys))

    return create_bids_files


def test_sessions_are_cases_and_contrasts_are_channels(tmp_path, create_bids_files):
    sessions = ["sub-01_ses-a", "sub-01_ses-b", "sub-02_ses-a"]
    create_bids_files("T1w", "ce-gad_T1w", "FLAIR", "defacemask", sessions=sessions)
    create_bids_files("task-rest_bold", sessions=sessions, datatype="func")
    derived = "label-lesion_mask", "space-MNI305_label-lesion_mask", "desc-preproc_T1w"
    create_bids_files(*derived, root="derivatives/manual", sessions=sessions)
    data = load_dataset(tmp_path)
    assert (data.names, data.groups) == (sessions, ["sub-01", "sub-01", "sub-02"])
    assert data.channels == ["ce-gad_T1w", "FLAIR", "T1w"]
    assert data.images[1][2].name == "sub-01_ses-b_T1w.nii"
    assert data.labels[1].name == "sub-01_ses-b_label-lesion_mask.nii"
    assert load_dataset(tmp_path, ["bold"], labelled=False).labels is None


def test_repeated_runs_require_channels(tmp_path, create_bids_files):
    create_bids_files("run-01_T1w", "run-02_T1w", sessions=["sub-01"])
    create_bids_files("run-01_mask", "run-02_mask", sessions=["sub-01"], root="derivatives/a")
    create_bids_files("T1w", sessions=["sub-02"])
    create_bids_files("mask", sessions=["sub-02"], root="derivatives/a")
    with pytest.raises(ValueError, match=r"sub-01 has several T1w .* channels=\['run-01_T1w'\]"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path, ["run-2_T1w"])
    assert data.channels == ["T1w"]
    assert [path.stem for path in data.images] == ["sub-01_run-02_T1w", "sub-02_T1w"]
    assert [path.stem for path in data.labels] == ["sub-01_run-02_mask", "sub-02_mask"]


def test_several_masks_require_labels(tmp_path, create_bids_files):
    create_bids_files("T1w", root="rawdata")
    create_bids_files("label-cord_mask", "label-lesion_mask", root="derivatives/manual")
    create_bids_files("label-lesion_mask", root="derivatives/auto")
    for labels in None, "lesion":
        with pytest.raises(ValueError, match=r"Set labels .*'auto/label-lesion_mask', 'manual/"):
            load_dataset(tmp_path, labels=labels)
    assert "auto" in load_dataset(tmp_path, labels="auto").labels[0].parts
    data = load_dataset(tmp_path, labels=["manual/lesion", "cord"])
    assert data.label_names == {0: "background", 1: "cord", 2: "lesion"}
    assert data.labels[1]["cord"].name == "sub-02_label-cord_mask.nii"


def test_first_channel_has_the_grid_of_the_named_label_map(tmp_path, create_bids_files):
    create_bids_files("FLAIR", "T1w")
    create_bids_files("dseg", root="derivatives/manual")
    for path in tmp_path.rglob("*.nii"):
        shape = (2, 3, 2) if "FLAIR" in path.name else (2, 3, 4)
        nib.save(nib.Nifti1Image(np.zeros(shape, np.uint8), np.eye(4)), path)
    (tmp_path / "derivatives/manual/dseg.tsv").write_text("index\tname\n1\tGM\n2\tWM\n")
    data = load_dataset(tmp_path)
    assert (data.channels, data.regions) == (["T1w", "FLAIR"], {"GM": (1,), "WM": (2,)})


@pytest.mark.parametrize("key", ["tumor", "T1w_gt", "lesion-msk", "wmh"])
def test_masks_with_other_suffixes_are_not_channels(tmp_path, create_bids_files, key):
    create_bids_files("T1w", key)
    for path in tmp_path.rglob("*_wmh.nii"):
        nib.save(nib.Nifti1Image(np.pad(np.ones((4, 4, 4), np.uint8), 2), np.eye(4)), path)
    data = load_dataset(tmp_path)
    assert (data.channels, data.labels[0].stem) == (["T1w"], f"sub-01_{key}")


def test_sessions_without_datatype_are_not_channels(tmp_path, create_bids_files):
    create_bids_files("ct", sessions=["sub-01_ses-a", "sub-01_ses-b"], datatype=".")
    assert load_dataset(tmp_path).groups == ["sub-01", "sub-01"]


def test_acquisitions_may_differ_between_subjects(tmp_path, create_bids_files):
    for subject, key in ("sub-01", "acq-ax_T2w"), ("sub-02", "acq-sag_T2w"):
        create_bids_files(key, sessions=[subject])
        create_bids_files(f"{key}_seg", sessions=[subject], root="derivatives/manual")
    assert load_dataset(tmp_path).labels[1].stem == "sub-02_acq-sag_T2w_seg"


def test_masks_in_another_space_are_ignored_with_a_warning(tmp_path, create_bids_files):
    create_bids_files("T1w")
    create_bids_files("space-MNI305_mask", root="derivatives/manual")
    with pytest.warns(UserWarning, match="Ignoring masks such as .*MNI305"):
        assert load_dataset(tmp_path).labels is None
