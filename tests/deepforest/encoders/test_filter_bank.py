import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage

from voxgrove.deepforest._encoders.filter_bank import FilterBank

DIRECTIONS = {
    2: [(1, 0), (0, 1), (1, 1), (1, -1)],
    3: [(1, 0, 0), (0, 1, 0), (0, 0, 1), *((1, *s) for s in itertools.product((1, -1), repeat=2))],
}


def pool_to_grid(image, grid_shape, reduce=np.mean):
    shape = [
        n
        for size, count in zip(image.shape, grid_shape, strict=True)
        for n in (count, size // count)
    ]
    return reduce(image.reshape(shape), axis=tuple(range(1, len(shape), 2)))


def reference_filter_bank(image, grid_shape, n_scales):
    maps = [
        pool_to_grid(image, grid_shape),
        pool_to_grid(image, grid_shape, np.max),
        pool_to_grid(-image, grid_shape, np.max),
    ]
    levels = [(image, 1)]
    for _ in range(1, n_scales):
        smoothed = image
        for axis in range(image.ndim):
            smoothed = ndimage.correlate1d(smoothed, [0.25, 0.5, 0.25], axis, mode="nearest")
        levels.append((smoothed, 2))
        image = pool_to_grid(image, [size // 2 for size in image.shape])
    for level, stride in levels:
        responses = []
        for direction in np.array(DIRECTIONS[level.ndim]):
            forward, backward = (
                ndimage.shift(level, s, order=0, mode="nearest") for s in (-direction, direction)
            )
            responses += [forward - backward, forward - 2 * level + backward]
        for sign, response in itertools.product((1, -1), responses):
            sampled = response[(slice(None, None, stride),) * level.ndim]
            maps.append(np.sqrt(2 * pool_to_grid(np.maximum(sign * sampled, 0), grid_shape)))
    return maps


@pytest.mark.parametrize(
    ("spatial_shape", "grid_shape"), [((24, 32), (6, 8)), ((8, 10, 12), (4, 5, 6))]
)
def test_filter_bank_matches_reference(spatial_shape, grid_shape):
    images = np.random.default_rng(0).normal(size=(3, 2, *spatial_shape)).astype(np.float32)
    bank = FilterBank(spatial_shape)
    expected = [
        np.concatenate(
            [reference_filter_bank(channel, grid_shape, bank.n_scales) for channel in image]
        )
        for image in images
    ]
    np.testing.assert_allclose(bank(torch.from_numpy(images)), expected, atol=2e-3)


@pytest.mark.parametrize("spatial_shape", [(1, 1), (2, 45), (225, 97), (5, 63, 64)])
def test_filter_bank_bounds_grid_size_for_any_shape(spatial_shape):
    maps = FilterBank(spatial_shape)(torch.randn(2, 1, *spatial_shape))
    assert maps.isfinite().all()
    assert maps[0, 0].numel() <= 400
