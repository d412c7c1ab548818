import numpy as np
import pytest
import torch

from voxgrove.deepforest import Augmentation
from voxgrove.deepforest._data.augmentation import apply_transforms


def augment_image(augmentation, image, n_images=40):
    images = torch.tensor(image, dtype=torch.float32).expand(n_images, 1, *image.shape)
    transforms = augmentation.draw(n_images, image.shape, np.random.default_rng(0))
    return apply_transforms(images, *transforms)[:, 0].numpy()


@pytest.mark.parametrize(("spatial_shape", "axis"), [((5, 8), 0), ((5, 8), 1), ((5, 6, 7), 0)])
def test_mirror_flips_only_specified_axis(spatial_shape, axis):
    image = np.arange(np.prod(spatial_shape)).reshape(spatial_shape)
    results = augment_image(Augmentation(shift=0, rotation=0, zoom=0, mirror=(axis,)), image)
    flipped = [np.array_equal(result, np.flip(image, axis)) for result in results]
    unchanged = [np.array_equal(result, image) for result in results]
    assert np.logical_xor(flipped, unchanged).all()
    assert 10 < sum(flipped) < 30


def test_rotation_in_non_square_image_preserves_distances():
    rows, columns = np.ogrid[-20:21, -40:41]
    radius = np.hypot(rows, columns)
    for result in augment_image(Augmentation(shift=0, rotation=180, zoom=0), radius):
        assert np.abs(result - radius)[radius < 18].max() < 0.75


def test_shift_reaches_its_limit():
    image = np.zeros((21, 41))
    image[10, 20] = 1
    results = augment_image(Augmentation(shift=0.2, rotation=0, zoom=0), image, 200)
    offsets = np.argwhere(results)[:, 1:] - (10, 20)
    assert offsets.max(axis=0).tolist() == (-offsets.min(axis=0)).tolist() == [4, 8]


def test_default_augmentation_preserves_pixel_values():
    image = np.random.default_rng(0).normal(size=(12, 9, 7)).astype(np.float32)
    results = augment_image(Augmentation(), image)
    assert np.isin(results, image).all()
    assert len(np.unique(results, axis=0)) == len(results)


def test_intensity_applies_one_gain_and_offset_per_image():
    image = np.array([[0, 1, 2]])
    results = augment_image(Augmentation(0, 0, 0, intensity=0.5), image, 500)[:, 0]
    offsets, gains = results[:, 0], results[:, 1] - results[:, 0]
    np.testing.assert_allclose(results[:, 2], offsets + 2 * gains, atol=1e-5)
    for values in offsets, np.log(gains):
        assert [values.min(), values.max()] == pytest.approx([-0.5, 0.5], abs=0.02)
