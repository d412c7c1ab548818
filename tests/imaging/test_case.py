import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from voxgrove import Volume
from voxgrove._imaging import as_cases, format_case_name, to_object_array
from voxgrove.sarf import SARFSegmenter


def test_import_voxgrove_does_not_load_torch():
    code = "import sys, voxgrove; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("container", [list, tuple, to_object_array, np.stack])
def test_as_cases_converts_sequences_to_lists(container, voxels):
    cases = as_cases(container([voxels, voxels + 1]))
    assert isinstance(cases, list)
    assert_array_equal(cases, [voxels, voxels + 1])


def test_as_cases_reads_pandas_by_position():
    assert as_cases(pd.Series(["b.nii", "a.nii"], index=[1, 0])) == ["b.nii", "a.nii"]
    table = pd.DataFrame({"t1": ["a.nii"], "t2": ["b.nii"]})
    assert as_cases(table) == [{"t1": "a.nii", "t2": "b.nii"}]


@pytest.mark.parametrize(
    "case",
    [
        "a.nii",
        Path("a.nii"),
        {"t1": "a.nii"},
        np.ones((3, 4)),
        Volume(np.ones((3, 4, 5))),
        nib.Nifti1Image(np.ones((3, 4, 5)), np.eye(4)),
    ],
)
def test_as_cases_single_case_raises(case):
    with pytest.raises(ValueError, match=r"y must be a sequence.*\[case\]"):
        as_cases(case, "y")


def test_as_cases_rejects_empty_input():
    with pytest.raises(ValueError, match="X is empty"):
        as_cases([])
    with pytest.raises(TypeError, match="got NoneType"):
        as_cases(None)


def test_to_object_array_does_not_stack_equal_shapes(voxels):
    array = to_object_array([voxels, voxels])
    assert array.shape == (2,)
    assert array[1] is voxels


def test_format_case_name_uses_index_and_first_file(voxels):
    assert format_case_name(voxels, 3) == "case 3"
    assert format_case_name(np.array(["a.nii", "b.nii"]), 0) == "case 0 (a.nii)"


def test_channel_names_of_plain_list_are_inferred_from_file_names(phantom, tmp_path):
    cases, tags = [], ("t1", "t1ce", "t2", "flair")
    for name in "smith", "jones":
        cases.append([tmp_path / f"{name}_{tag}.nii" for tag in tags])
        for path, image in zip(cases[-1], nib.four_to_three(phantom.image), strict=True):
            nib.save(image, path)
    model = SARFSegmenter(2, stages=[(2, 1)], random_state=0)
    model.fit([cases[0], sorted(cases[1])], [phantom.labels] * 2)
    assert model.protocol_.channel_names == tags
    assert_array_equal(*(i.dataobj for i in model.predict([phantom.image, sorted(cases[0])])))
    cases[0][1] = cases[0][1].rename(tmp_path / "smith_gado.nii")
    with pytest.raises(ValueError, match="has the channels"):
        model.predict([sorted(cases[0])])
