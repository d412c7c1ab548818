import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, train_test_split

from voxgrove._imaging import check_case_order, resolve_case_names
from voxgrove.datasets import load_dataset, make_lesions


@pytest.fixture
def data(tmp_path, create_files):
    create_files(*(f"{name}/{key}.nii" for name in "abcd" for key in ("ct", "seg")))
    return load_dataset(tmp_path)


def test_lists_take_index_arrays_and_masks(data):
    assert isinstance(data.names, list)
    assert data.names[np.array([3, 0])] == data.names[[-1, 0]] == ["d", "a"]
    assert data.names[pd.Series([True, False, True, False])][[1]] == ["c"]
    assert (data.names[np.int64(1)], data.names[1:][[0]], data.names[[]]) == ("b", ["b"], [])
    with pytest.raises(IndexError):
        data.names[np.array([True, False])]


def test_lists_work_with_splitters_and_pickle(data):
    _, test = next(GroupKFold(4).split(data.images, data.labels, data.groups))
    assert train_test_split(data.names, shuffle=False) == [["a", "b", "c"], ["d"]]
    copy = pickle.loads(pickle.dumps(data))
    assert copy == data
    assert resolve_case_names(copy.labels[test]) == data.names[test]
    with pytest.raises(ValueError, match="show different cases"):
        check_case_order(copy.images, copy.labels[::-1], "X", "y")


def test_repr_summarizes_each_field(data):
    assert "images=<4 cases>,\n    labels=<4 cases>,\n    names=['a', 'b', ...]," in repr(data)
    assert "labels=<ndarray of shape (3,)>" in repr(make_lesions(3))
