import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove.datasets import load_medmnist


def test_load_medmnist_returns_split_with_flat_labels(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.savez(tmp_path / "set.npz", val_images=images, val_labels=np.uint8([[1], [0]]))
    data = load_medmnist(tmp_path / "set.npz", "val")
    assert_array_equal(data.images, images, strict=True)
    assert data.labels.tolist() == [1, 0]
    with pytest.raises(ValueError, match="expected MedMNIST"):
        load_medmnist(tmp_path / "set.npz")
    with pytest.raises(ValueError, match="split must be"):
        load_medmnist(tmp_path / "set.npz", "validation")
