import pytest

from voxgrove.datasets import load_dataset, load_decathlon


def get_file_names(paths):
    return [path.name for path in paths]


def test_load_decathlon_invalid_dataset_json_raises(tmp_path, write_dataset_json):
    write_dataset_json(name="empty")
    with pytest.raises(ValueError, match="must define"):
        load_decathlon(tmp_path)


def test_load_decathlon_reads_one_file_per_case(tmp_path, create_files, write_dataset_json):
    write_dataset_json(modality={"1": "ADC", "0": "T2"}, labels={"0": "background", "1": "zone"})
    create_files(*(f"{f}Tr/p_000{i}.nii.gz" for f in ("images", "labels") for i in (1, 0)))
    data = load_decathlon(tmp_path)
    assert (
        get_file_names(data.images)
        == get_file_names(data.labels)
        == ["p_0000.nii.gz", "p_0001.nii.gz"]
    )
    assert (data.channels, data.label_names) == (["T2", "ADC"], {0: "background", 1: "zone"})


def test_load_decathlon_reads_nnunet_channels_and_regions(
    tmp_path, create_files, write_dataset_json
):
    regions = {"background": 0, "core": [2], "whole": [1, 2]}
    write_dataset_json(channel_names={"0": "T2", "1": "ADC"}, labels=regions)
    create_files("imagesTr/p_7_0001.nii", "imagesTr/p_7_0000.nii", "labelsTr/p_7.nii")
    data = load_decathlon(tmp_path)
    assert data.names == ["p_7"]
    assert get_file_names(data.images[0]) == ["p_7_0000.nii", "p_7_0001.nii"]
    assert data.label_names == {0: "background", 1: "whole", 2: "core"}


def test_load_dataset_reads_nnunet_test_split_and_ignore_label(
    tmp_path, create_files, write_dataset_json
):
    labels = {"background": 0, "liver": 1, "ignore": 2}
    write_dataset_json(channel_names={"0": "zscore", "1": "zscore"}, labels=labels)
    create_files("imagesTs/q_0000.nrrd", "imagesTs/q_0001.nrrd", "labelsTr/p.nrrd")
    data = load_dataset(tmp_path / "imagesTs")
    assert (data.names, data.labels, data.channels) == (["q"], None, ["zscore 0", "zscore 1"])
    assert (data.regions, data.ignore_label) == ({"liver": (1,)}, 2)


def test_load_decathlon_reads_the_dataset_key(tmp_path, create_files, write_dataset_json):
    create_files("x/9.nii", "x/2.nii", "y/5.nii", "imagesTr/other_0000.nii")
    cases = {
        "a": {"images": ["x/9.nii", str(tmp_path / "x/2.nii")], "label": "y/5.nii"},
        "b": {"images": ["x/9.nii", "x/absent.nii"], "label": "y/5.nii"},
    }
    write_dataset_json(channel_names={"0": "T2", "1": "ADC"}, labels={"zone": 1}, dataset=cases)
    with pytest.warns(UserWarning, match="b is missing channel 1"):
        data = load_dataset(tmp_path)
    assert (data.names, data.channels) == (["a"], ["T2", "ADC"])
    assert get_file_names([*data.images[0], *data.labels]) == ["9.nii", "2.nii", "5.nii"]
