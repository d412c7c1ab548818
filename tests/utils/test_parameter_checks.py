import numpy as np
import pytest

from voxgrove._utils.validation import check_choice, check_fraction


@pytest.mark.parametrize("value", [1, np.int64(1), True, 0.0, 1.5, np.nan, "sqrt"])
def test_check_fraction_accepts_only_floats_in_range(value):
    check_fraction(np.float32(1), "max_features")
    with pytest.raises(ValueError, match=r"max_features must be a float .* 1\.0"):
        check_fraction(value, "max_features")


def test_check_choice_accepts_numpy_scalars_of_the_same_kind():
    check_choice(np.int8(2), "n_dims", (2, 3))
    check_choice(np.True_, "calibrate", ("auto", True, False))
    with pytest.raises(ValueError, match="n_dims"):
        check_choice(np.float32(2), "n_dims", (2, 3))
