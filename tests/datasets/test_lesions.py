import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from voxgrove.datasets import make_lesions


def test_make_lesions_is_determined_by_seed():
    assert_array_equal(*(make_lesions(4, random_state=0).images for _ in range(2)))


@pytest.mark.parametrize("n_dims", [2, 3])
def test_make_lesions_groups_crops_by_patient(n_dims):
    data = make_lesions(8, size=12, n_dims=n_dims, random_state=0)
    assert (data.images.shape, data.images.dtype) == ((8, *[12] * n_dims), np.float32)
    assert data.groups.tolist() == [0, 0, 0, 1, 1, 1, 2, 2]
    assert data.labels.tolist() == [0, 0, 0, 1, 1, 1, 0, 0]


def test_make_lesions_class_depends_on_texture_not_brightness_or_size():
    data = make_lesions(900, random_state=0)
    images, spatial_axes = data.images, (1, 2)
    centered = images - np.median(images, axis=spatial_axes, keepdims=True)
    for feature in (
        images.mean(spatial_axes),
        images.std(spatial_axes),
        (centered > 0.2).sum(spatial_axes),
    ):
        assert abs(roc_auc_score(data.labels, feature) - 0.5) < 0.12
    fine, coarse = (ndimage.gaussian_filter(images, s, axes=spatial_axes) for s in (0.8, 1.6))
    detail = (fine - coarse).std(spatial_axes) / coarse.std(spatial_axes)
    assert roc_auc_score(data.labels, detail) > 0.7


@pytest.mark.parametrize(("name", "value"), [("size", 4), ("n_dims", 1)])
def test_make_lesions_invalid_parameter_raises(name, value):
    with pytest.raises(ValueError, match=name):
        make_lesions(**{name: value})
