import pytest
import torch

from voxgrove.deepforest._training.muon import MuonAdamW, _orthogonalize_matrices


@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16)])
def test_orthogonalize_matrices_keeps_singular_vectors_and_equalizes_values(shape):
    gradients = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradients, full_matrices=False)
    diagonal = left.mT @ _orthogonalize_matrices(1e-5 * gradients) @ right.mT
    torch.testing.assert_close(diagonal, diagonal * torch.eye(16), atol=1e-4, rtol=0)
    assert (diagonal.diagonal(dim1=1, dim2=2) - 1).abs().max() < 0.35


def test_step_with_tensor_rate_matches_float_rate_in_float64():
    def optimize_weights(rate):
        options = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
        shapes = (4, 2, 3, 3), (4,)  # one weight for Muon, and one for AdamW
        weights = [torch.randn(shape, **options).requires_grad_() for shape in shapes]
        optimizer = MuonAdamW(weights)
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, **options)
            optimizer.step(rate)
        return weights

    rate = 2**-8  # exactly representable in float32
    actual, expected = optimize_weights(torch.tensor(rate)), optimize_weights(rate)
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
