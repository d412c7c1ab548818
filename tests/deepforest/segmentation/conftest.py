from functools import partial

import numpy as np
import pytest

from voxgrove.deepforest import DeepForestSegmenter


@pytest.fixture(scope="session")
def make_segmenter():
    return partial(
        DeepForestSegmenter, n_estimators=4, n_steps=4, device="cpu", n_jobs=1, random_state=0
    )


@pytest.fixture(scope="session")
def shapes():
    """Sixteen images of rings and crossed rings. Only the area inside the former is labeled."""
    rng = np.random.default_rng(0)
    images, labels = rng.normal(0, 0.3, (16, 60, 72)), np.zeros((16, 60, 72), np.uint8)
    for image, label_map in zip(images, labels, strict=True):
        for index, center in enumerate(rng.permutation([[15, 18], [15, 54], [45, 18], [45, 54]])):
            offsets = np.indices(image.shape) - (center + rng.uniform(-3, 3, 2))[:, None, None]
            radius, distance = rng.uniform(7, 11), np.hypot(*offsets)
            image += abs(distance - radius) < 1
            if index < 2:
                label_map[distance < radius] = 7
            else:
                image += (distance < radius - 1) & (abs(offsets[index - 2]) < 1.2)
    return list(images), list(labels)


@pytest.fixture(scope="session")
def model(make_segmenter, shapes):
    """A segmenter with networks, fitted on the first twelve images."""
    model = make_segmenter(n_steps=100, n_jobs=2).fit(shapes[0][:12], shapes[1][:12])
    assert model.networks_ is not None
    return model


@pytest.fixture
def always_keep_networks(monkeypatch):
    """Keep networks that are trained too briefly to help."""
    target = "voxgrove.deepforest._segmentation.stacking._is_improvement"
    monkeypatch.setattr(target, lambda *_: True)
