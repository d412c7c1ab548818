import pytest

from voxgrove._imaging import as_cases, check_case_order
from voxgrove._imaging.case import open_case
from voxgrove.datasets import audit
from voxgrove.lesions import LesionFeatures, split_lesions
from voxgrove.metrics import dice_score, evaluate_segmentation, hausdorff95
from voxgrove.sarf import SARFSegmenter

NUMBERS, NAMES = [0, 1, 2, 10], ["smith", "jones", "lee"]
SCHEMES = [
    ("volume-{}.nii", "segmentation-{}.nii", NUMBERS),
    ("p{}_t1.nii", "p{}_t2.nii", NUMBERS),
    ("p{}/t1.nii", "p{}/t2.nii", NUMBERS),
    ("mouse{}_t2.nii", "mouse{}_seg.nii", NUMBERS),
    ("mouse{}_t1.nii", "mouse{}_t2.nii", NUMBERS),
    ("mouse{}/t2.nii", "mouse{}/seg.nii", NUMBERS),
    ("images/mouse{}.nii", "labels/mouse{}.nii", NUMBERS),
    ("p{}/t1.nii", "masks/p{}.nii", NUMBERS),
    ("img_{:03d}.png", "label_{}.png", NUMBERS),
    ("liver_{:03d}_0000.nii", "liver_{:03d}_0001.nii", NUMBERS),
    ("images/liver_{}_0000.nii", "labels/liver_{}.nii", NUMBERS),
    ("images/{}_training.tif", "1st_manual/{}_manual1.png", [21, 22, 23]),
    ("glioma_{:03d}_t1.nii", "glioma_{:03d}_flair.nii", NUMBERS),
    ("sub-{0}/ses-1/sub-{0}_ses-1_T1w.nii", "sub-{0}/ses-2/sub-{0}_ses-2_T1w.nii", NUMBERS),
]


@pytest.mark.parametrize(("first", "second", "ids"), SCHEMES)
def test_check_case_order_compares_case_numbers(first, second, ids):
    images, labels = ([pattern.format(i) for i in ids] for pattern in (first, second))
    for rows in slice(None), slice(1):
        check_case_order(images[rows], labels[rows], "X", "y")
        with pytest.raises(ValueError, match="show different cases"):
            check_case_order(images[rows], labels[::-1][rows], "X", "y")


@pytest.mark.parametrize(
    ("first", "second", "ids"),
    [
        ("{}_t1.nii", "{}_t2.nii", NAMES),
        ("{}/ct.nii", "out/{}.nii", NAMES),
        ("ct_{}.nii", "liver_{}.nii", NUMBERS),
        ("p1_slice_{}.png", "p1_slice_{}_mask.png", NUMBERS),
    ],
)
def test_as_cases_rejects_channels_of_other_rows(first, second, ids):
    as_cases([[first.format(i), second.format(i)] for i in ids])
    with pytest.raises(ValueError, match="show different cases"):
        as_cases([[first.format(i), second.format(j)] for i, j in zip(ids, ids[::-1], strict=True)])


@pytest.mark.parametrize(
    "cases",
    [
        [("t1.nii", "t2.nii")],
        [("rater1/a.nii", "rater2/a.nii")],
        [("echo_1.nii", "echo_2.nii")],
        [("echo1_magnitude.nii", "echo2_phase.nii")],
        [("pet1.nii", "pet2.nii")],
        [("study1/smith_ct.nii", "study2/smith_pet.nii")],
        [("003_t1.nii", "005_flair.nii")],
        [("dwi_b500.nii", "dwi_b1000.nii")],
        [("image_0000.nii", "image_0001.nii")],
        [("case_0000.nii", "case_0001.nii")],
        [("p1_seg.nii", "mask_0.nii")],
        [("p1_seg.nii", "p1_of_3.nii")],
        [("a/4_t1.nii", "a/5_flair.nii")],
        [("a/4_t1.nii", "a/5_flair.nii"), ("b/5_t1.nii", "b/6_flair.nii")],
        [("VSD.MR_T1.684/VSD.MR_T1.684.mha", "VSD.MR_T2.687/VSD.MR_T2.687.mha")],
        [("1.png", "out/case_000.nii"), ("2.png", "out/case_001.nii")],
        [("a/p0.nii", "a/p1.nii"), ("b/p0.nii", "b/p1.nii")],
        [("40kev/a_40.nii", "70kev/a_70.nii"), ("40kev/b_40.nii", "70kev/b_70.nii")],
        [("a/003/x.nii", "a/005/x.nii"), ("b/004/x.nii", "b/007/x.nii")],
        [("site1_5.nii", "masks/5.nii"), ("site2_1.nii", "masks/1.nii")],
    ],
)
def test_as_cases_accepts_numbers_that_identify_no_case(cases):
    assert as_cases(cases) == cases


def test_as_cases_rejects_leading_numbers_that_have_both_channels(tmp_path):
    (tmp_path / "003_flair.nii").touch()
    with pytest.raises(ValueError, match="show different cases"):
        as_cases([[tmp_path / "003_t1.nii", tmp_path / "005_flair.nii"]])


def test_open_case_orders_channels_with_series_numbers_by_name(phantom, tmp_path):
    paths = [tmp_path / "003_t1.nii", tmp_path / "005_flair.nii"]
    for path in paths:
        phantom.labels.to_filename(path)
    images = open_case(paths, "case", 3, ["flair", "t1"])
    assert [image.path for image in images] == list(map(str, paths[::-1]))


def test_check_case_order_compares_directory_numbers():
    images = ["LUNG1-001/ct.nii", "LUNG1-003/ct.nii"]
    with pytest.raises(ValueError, match="LUNG1-004"):
        check_case_order(images, ["LUNG1-001/seg.nii", "LUNG1-004/seg.nii"], "X", "y")


def test_check_case_order_rejects_all_slices_of_another_patient():
    with pytest.raises(ValueError, match="show different cases"):
        check_case_order(["p1_1.png", "p1_2.png"], ["p2_1.png", "p2_2.png"], "X", "y")


def test_entry_points_reject_files_of_different_cases(phantom):
    for function in SARFSegmenter().fit, phantom.model.score, audit, split_lesions:
        with pytest.raises(ValueError, match="show different cases"):
            function(["volume-0.nii"], ["segmentation-3.nii"])
    with pytest.raises(ValueError, match="show different cases"):
        evaluate_segmentation(["p1_seg.nii"], ["p2.nii"])
    for function in dice_score, hausdorff95:
        with pytest.raises(ValueError, match="show different cases"):
            function("p1_seg.nii", "p2.nii")
    for function in phantom.model.predict, audit, LesionFeatures().fit:
        with pytest.raises(ValueError, match="show different cases"):
            function([("p0_t1.nii", "p1_t2.nii")])


def test_fit_rejects_a_copy_of_the_label_map_as_channel(phantom, tmp_path):
    paths = [tmp_path / name for name in ("a.nii", "b.nii", "seg.nii")]
    for image, path in zip((phantom.image, phantom.labels, phantom.labels), paths, strict=True):
        image.to_filename(path)
    with pytest.raises(ValueError, match=r"Image 1 of .* is its label map"):
        SARFSegmenter().fit([paths[:2]], paths[2:])
