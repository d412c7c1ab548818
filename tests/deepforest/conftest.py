from functools import partial

import numpy as np
import pytest
import torch

from voxgrove.deepforest import DeepRandomForestClassifier


@pytest.fixture(autouse=True)
def single_torch_thread():
    """Disable intra-op parallelism, whose overhead dominates the small torch calls of the tests."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(n_threads)


@pytest.fixture(scope="session")
def small_forest():
    """A factory for forests whose networks underfit, so that the trees have several levels."""
    return partial(
        DeepRandomForestClassifier,
        n_estimators=2,
        n_steps=8,
        batch_size=16,
        min_samples_leaf=4,
        device="cpu",
        n_jobs=1,
        random_state=0,
    )


@pytest.fixture(scope="session")
def crops():
    """90 non-square images of three imbalanced, overlapping classes, with three per patient."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 90, p=[0.5, 0.3, 0.2])
    images = rng.integers(100, size=(90, 9, 12)) + 4 * labels[:, None, None]
    return images.astype(np.float32), labels, np.arange(90) // 3
