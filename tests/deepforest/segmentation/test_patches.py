import numpy as np
import pytest
import torch

from voxgrove.deepforest._segmentation.config import NetworkConfig
from voxgrove.deepforest._segmentation.patches import DownsampledCase, PatchSampler
from voxgrove.deepforest._segmentation.trainer import compute_loss
from voxgrove.deepforest._segmentation.training_cases import downsample_labels, sample_cells


@pytest.mark.parametrize("slice_axis", [None, 1, 2])
def test_sample_batch_aligns_labels_and_keeps_left_and_right(slice_axis):
    labels = np.zeros((40, 21, 30), np.int16)
    labels[10:20, 5:15, 8:20], labels[20:30, 5:15, 8:20] = 1, 2
    foreground = sample_cells(labels, 0)
    case = DownsampledCase(
        100 * np.stack([labels] * 2).astype(np.float16), labels, foreground, foreground
    )
    config = NetworkConfig((1, 1, 1), slice_axis, 1, 1, 3, (8,))
    sampler, n_checked = (
        PatchSampler([case], config, np.array([False, True, True]), 0, torch.device("cpu")),
        0,
    )
    for inputs, patch in (
        pair for _ in range(8) for pair in zip(*sampler.sample_batch(), strict=True)
    ):
        assert (patch == -1).any()  # beyond the image
        if (patch == 1).sum() > 50 and (patch == 2).sum() > 50:
            left, right = (torch.nonzero(patch == label)[:, 0].float().mean() for label in (1, 2))
            background, first, second = (inputs[0][patch == label].median() for label in range(3))
            assert left < right
            assert (second - background) / (first - background) == pytest.approx(2, abs=0.05)
            n_checked += 1
    assert n_checked > 4


def test_downsample_labels_takes_majority_of_labeled_voxels():
    y_true = np.random.default_rng(0).choice(np.int16([-1, -1, -1, 0, 1, 2]), (9, 8, 3))
    labels = downsample_labels(y_true, np.array([2, 3, 1]), 3)
    assert set(labels.ravel()) == {-1, 0, 1, 2}
    for (x, y, z), label in np.ndenumerate(labels):
        counts = np.bincount(y_true[2 * x : 2 * x + 2, 3 * y : 3 * y + 3, z].ravel() + 1, None, 4)[
            1:
        ]
        assert counts[label] == counts.max() > 0 if label >= 0 else not counts.any()


def test_compute_loss_ignores_unlabeled_voxels():
    logits = torch.linspace(-2, 2, 2 * 3 * 20).reshape(2, 3, 4, 5).requires_grad_()
    labels = (torch.arange(40).reshape(2, 4, 5) % 4 - 1).float()
    compute_loss(logits, labels).backward()
    assert torch.equal(logits.grad.abs().sum(dim=1) > 0, labels >= 0)
    perfect = 50 * (labels[:, None] == torch.arange(3).view(3, 1, 1)).float()
    assert compute_loss(perfect, labels) == pytest.approx(0, abs=1e-6)
