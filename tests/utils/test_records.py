import numpy as np
import pytest

from voxgrove._tree import LEAF, TreeArrays
from voxgrove._tree.schema import TreesSchema
from voxgrove._utils.records import deserialize_record, serialize_record

ANNOTATION = dict[str, tuple[TreesSchema | None, ...]]


@pytest.fixture
def data():
    indices, values = np.int32([[0], [LEAF], [-1]]), np.zeros(1, np.float32)
    tree = TreeArrays(indices[0], indices[1], values, indices[2], values, values[None])
    return serialize_record(ANNOTATION, {"trees": (tree, None)})


def test_serialize_record_in_containers_uses_stored_keys(data):
    assert list(data["trees"][0]) == ["roots", "feature", "threshold", "child", "gain", "totals"]
    record, missing = deserialize_record(ANNOTATION, data, "state")["trees"]
    assert (record.to_runtime().left_child.tolist(), missing) == ([-1], None)


def test_deserialize_record_with_wrong_dtype_names_the_field(data):
    data["trees"][0]["child"] = np.zeros(1)
    with pytest.raises(ValueError, match=r"state\.trees\.child .* float64; expected int32"):
        deserialize_record(ANNOTATION, data, "state")


def test_serialize_record_converts_numpy_scalars_and_tuples():
    assert repr(serialize_record(list, (np.int64(1), [np.str_("a")]))) == "[1, ['a']]"
