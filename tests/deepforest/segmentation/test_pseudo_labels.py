import numpy as np
import torch

from voxgrove.deepforest._segmentation.pseudo_labels import propagate_scribbles


def test_propagate_scribbles_fills_regions_up_to_their_edges():
    expected = np.zeros((40, 33, 5), np.int16)
    expected[5:20, 6:25], expected[20:34, 6:25] = 1, 2
    image = expected + np.random.default_rng(0).normal(0, 0.05, expected.shape)
    scribbles = np.full_like(expected, -1)
    for stroke in np.s_[7, :], np.s_[30, :], np.s_[:, 2]:
        scribbles[stroke] = expected[stroke]
    tensors = torch.tensor(image[None]), torch.tensor(scribbles)
    labels = propagate_scribbles(*tensors, np.array([1.0, 1, 4]), 3).numpy()
    assert np.array_equal(labels[scribbles >= 0], scribbles[scribbles >= 0])
    assert np.mean(labels >= 0) > 0.7
    assert np.mean((labels == expected)[labels >= 0]) > 0.98
