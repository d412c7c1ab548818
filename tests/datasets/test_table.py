import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from voxgrove._imaging import as_cases, check_case_order
from voxgrove.datasets import load_dataset, load_table

HEADER = "image,mask,patient\n"


@pytest.fixture
def write_table(tmp_path, create_files):
    create_files(*(f"{directory}/{name}.nii" for directory in ("ct", "m", "pet") for name in "abc"))

    def write_table(text, encoding="utf-8"):
        (tmp_path / "cases.csv").write_bytes(text.encode(encoding))
        return tmp_path / "cases.csv"

    return write_table


@pytest.mark.parametrize(
    "text",
    [
        "image,mask,patient,age\nct/b.nii,m/b.nii,007,61.5\nct/a.nii,m/a.nii,NA,\n",
        "\ufeffimage;mask;patient;age\r\nct\\b.nii;m\\b.nii;007;61,5\r\nct\\a.nii;m\\a.nii;NA;NA",
        "Cohort, 2024\n\n Image \tMask\tPatient\tage\t\n\t\t\t\t\n"
        '"""ct/b.nii"""\t m/b.nii\xa0\t007 \t61.5\t\n\nct/a.nii\tm/a.nii\tNA\n',
    ],
)
def test_load_table_reads_spreadsheet_exports(write_table, tmp_path, text):
    data = load_table(write_table(text))
    assert data.images == [tmp_path / "ct/b.nii", tmp_path / "ct/a.nii"]
    assert data.labels == [tmp_path / "m/b.nii", tmp_path / "m/a.nii"]
    assert data.groups == data.names == data.table.iloc[:, 2].tolist() == ["007", "NA"]
    np.testing.assert_array_equal(data.table["age"], [61.5, np.nan])


@pytest.mark.parametrize("values", [["1.200", "61,5"], ["1,200", "61"], ["007", "8"]])
def test_load_table_keeps_ambiguous_numbers_as_text(write_table, values):
    path = write_table("image;dose\nct/a.nii;{}\nct/b.nii;{}".format(*values))
    assert load_table(path).table["dose"].tolist() == values


def test_load_table_reads_merged_and_zero_padded_cells(write_table, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("cases")
    for row in ["Title"], ["who", "scan"], [7, "ct/a.nii"], [None, "ct/b.nii"], [8, "ct/c.nii"]:
        sheet.append(row)
    sheet.merge_cells("A3:A4")
    sheet["A3"].number_format = "000"
    workbook.save(tmp_path / "cases.xlsx")
    data = load_table(tmp_path / "cases.xlsx", groups="who")
    assert (data.names, data.groups, data.labels) == (["a", "b", "c"], ["007", "007", "8"], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "ct/a.nii,m/a.nii,7\nct/b.nii,m/b.nii,", "an empty cell in row 3"),
        (HEADER + "ct/a.nii,m/a.nii,P07\nct/b.nii,m/b.nii,p7", "which have similar IDs"),
        (HEADER + "ct/a.nii,m/a.nii,1\nct/a.nii,m/b.nii,2", "which have the same image"),
        (HEADER + "ct/a.nii,m/a.nii,1.2E+11", "expected a patient ID"),
        (HEADER + "ct/a.nii,m/a.nii,1\n" * 2, "Row 3 .* repeats"),
        (HEADER + "ct/a.nii,m/x.nii,1", r"'m/x.nii' \(row 2, column 'mask'\)"),
        (HEADER + "ct/a.nii,m/a.nii,Doe, J", "Row 2 .* has 4 cells"),
        (HEADER + 'ct/a.nii,m/a.nii,"1\nct/b.nii,m/b.nii,2', "misplaced quote"),
        (HEADER + "ct/a.nii,m/a.nii,Müller", "not encoded in UTF-8"),
        (HEADER + "ct/a.nii,m/a.nii,", "an empty cell in row 2"),
        ("id,image\n1,ct/a.nii\n1,ct/b.nii", "repeats '1'. Set groups"),
        (HEADER, "no rows"),
        ("ct/a.nii,m/a.nii", "no header"),
        ("image,image\nct/a.nii,m/a.nii", "several columns named 'image'"),
        ("image,seg1,seg2\nct/a.nii,m/a.nii,m/b.nii", r"Set labels .*\['seg1', 'seg2'\]"),
        ("id,age\n1,60", "no column of image paths"),
    ],
)
def test_load_table_names_the_cause_of_an_error(write_table, text, message):
    with pytest.raises((OSError, ValueError), match=message):
        load_table(write_table(text, "cp1252"))


def test_load_table_aligns_table_with_complete_cases(write_table):
    path = write_table(
        "id,pet,ct,seg,label\n1,,ct/a.nii,m/a.nii,0\n2,pet/b.nii,ct/b.nii,,1\n"
        "3,pet/c.nii,ct/c.nii,m/c.nii,2"
    )
    with pytest.warns(UserWarning, match="row 2 is missing pet; 2 is missing seg"):
        data = load_table(path)
    assert (data.names, data.channels, data.table["label"][0]) == (["3"], ["pet", "ct"], 2)
    assert load_dataset(path, ["ct"], labelled=False).names == ["1", "2", "3"]
    with pytest.raises(ValueError, match="images names the column 'mr'"):
        load_table(path, images="mr")


def test_load_table_combines_mask_columns_of_dataframe(write_table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"ct": ["ct/a.nii", "ct/b.nii"], "liver": ["m/a.nii", "m/b.nii"]}
    frame = pd.DataFrame(columns | {"cyst": [None, "pet/b.nii"], "subject": [4.0, 4.0]}, [9, 5])
    with pytest.warns(UserWarning, match="read as absent: cyst of a"):
        data = load_table(frame, images="ct", labels=["liver", "cyst"])
    assert data.labels[0] == {"liver": tmp_path / "m/a.nii", "cyst": None}
    assert (data.groups, data.regions) == (["4", "4"], {"cyst": (1,), "liver": (2,)})
    pd.testing.assert_frame_equal(data.table, frame.reset_index(drop=True))


def test_load_table_pairs_files_by_row(write_table, create_files):
    create_files("img_1.nii", "img_2.nii", "seg_8.nii", "seg_9.nii", "p1.nii", "p2.nii")
    with pytest.warns(UserWarning, match="Row 2 .* show different cases"):
        data = load_table(write_table("image,mask\nimg_1.nii,seg_9.nii\nimg_2.nii,seg_8.nii"))
    check_case_order(data.images, data.labels, "X", "y")
    as_cases(list(zip(data.images, data.labels, strict=True)))
    with pytest.raises(ValueError, match="Check the order of the column 'mask'"):
        load_table(write_table("image,mask\np1.nii,p2.nii\np2.nii,p1.nii"))


def test_load_table_opens_directories_of_slices(write_table, tmp_path):
    for index in range(3):
        Image.new("L", (5, 4), 9).save(tmp_path / f"ct/{index}.png")
        Image.new("L", (5, 4), index).save(tmp_path / f"m/{index}.png")
    path = write_table(HEADER + "ct,m,1")
    with pytest.raises(ValueError, match="spacing is None"):
        load_table(path)
    data = load_table(path, spacing=(1, 2, 3))
    assert data.images[0].shape == (5, 4, 3)
    assert np.asarray(data.labels[0].dataobj)[0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("first_column", ["case_id", "age"])
def test_load_table_warns_about_unrecognized_patient_column(write_table, first_column):
    path = write_table(f"{first_column},image,animal\n1,ct/a.nii,x\n2,ct/b.nii,x\n3,ct/c.nii,y")
    with pytest.warns(UserWarning, match="values repeat in the columns animal. Set groups"):
        load_table(path)
    assert load_table(path, groups="animal").groups == ["x", "x", "y"]
    assert len(set(load_table(path, groups=None).groups)) == 3


def test_load_table_groups_bids_sessions_without_patient_column(write_table):
    path = write_table("case,image\nsub-1_ses-1,ct/a.nii\nsub-1_ses-2,ct/b.nii")
    assert load_table(path).groups == ["sub-1", "sub-1"]
