import pytest
import torch
from numpy.testing import assert_allclose

from voxgrove.deepforest._networks import fork_seeded_rng
from voxgrove.deepforest._segmentation import ensemble, unet
from voxgrove.deepforest._segmentation.config import NetworkConfig

CPU = torch.device("cpu")


def build_network(config):
    with fork_seeded_rng(0):
        network = config.build_network(batch_norm=True)
        for _ in range(5):  # so that the running statistics are not trivial
            network(3 + torch.randn(2, config.n_inputs, *[16] * config.n_dims))
    return network.eval()


@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
def test_predict_proba_in_tiles_matches_reference(slice_axis, monkeypatch):
    config = NetworkConfig((1, 1, 1), slice_axis, 1 if slice_axis is None else 3, 2, 3, (8, 8))
    network = build_network(config)
    inputs = torch.randn(3, 72, 12, 28, generator=torch.Generator().manual_seed(0))
    if slice_axis is None:
        expected = network(inputs[None])[0].softmax(dim=0).movedim(0, 3)
    else:
        slices = list(inputs.unbind(1 + slice_axis))
        triples = zip(slices[:1] + slices[:-1], slices, slices[1:] + slices[-1:], strict=True)
        proba = network(torch.stack([torch.cat(triple) for triple in triples])).softmax(dim=1)
        expected = proba.movedim(1, 3).movedim(0, slice_axis)
    monkeypatch.setattr(ensemble, "_TILE_SIZES", {2: 16, 3: 16})
    monkeypatch.setattr(ensemble, "_MAX_BATCH_CELLS", 4000)
    networks = ensemble.NetworkEnsemble.from_networks([network] * 2, config)
    assert_allclose(
        networks.predict_proba(inputs.numpy(), CPU, 2).values, expected.detach(), atol=1e-5
    )


def test_move_space_to_channels_matches_pixel_unshuffle_and_is_inverted():
    images, volumes = torch.rand(2, 3, 4, 6), torch.rand(2, 3, 4, 6, 8)
    expected = torch.pixel_unshuffle(images, 2).movedim(1, -1)
    assert torch.equal(unet._move_space_to_channels(images), expected)
    for tensor in images, volumes:
        assert torch.equal(
            unet._move_channels_to_space(unet._move_space_to_channels(tensor)), tensor
        )
