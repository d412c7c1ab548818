import nibabel as nib
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from voxgrove._cache.hashing import compute_hash


class Selector(BaseEstimator):
    def __init__(self, columns):
        self.columns = columns


def test_compute_hash_of_estimator_with_columns_depends_on_parameters():
    assert (
        compute_hash(Selector(["a"]))
        == compute_hash(Selector(["a"]))
        != compute_hash(Selector(["b"]))
    )


def test_compute_hash_of_table_depends_on_dtypes_and_column_names():
    table = pd.DataFrame({"a": [1, 2]})
    structured_arrays = (np.array([(None,)], [(name, object)]) for name in "ab")
    values = table, table.astype("category"), table.rename(columns=str.upper), *structured_arrays
    assert len(set(map(compute_hash, values))) == len(values)


def test_compute_hash_distinguishes_strings_that_name_equal_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "rbf", "linear", "a.nii", "b.nii":
        (tmp_path / name).write_text("equal content")
    assert compute_hash(Selector("rbf")) != compute_hash(Selector("linear"))
    assert compute_hash("a.nii") == compute_hash("b.nii")  # a renamed image is the same case


def test_compute_hash_of_header_depends_on_sidecar_files(tmp_path):
    hashes = set()
    for sign in 1, -1:
        image = nib.Spm2AnalyzeImage(np.ones((3, 3, 3), np.uint8), np.diag([sign, 1, 1, 1]))
        image.to_filename(tmp_path / "a.hdr")
        hashes.add(compute_hash(tmp_path / "a.hdr"))
    (tmp_path / "b.mhd").write_text("ElementDataFile = slice%d.raw 1 1 1\n")
    for content in "01":
        (tmp_path / "slice1.raw").write_text(content)
        hashes.add(compute_hash(tmp_path / "b.mhd"))
    assert len(hashes) == 4
