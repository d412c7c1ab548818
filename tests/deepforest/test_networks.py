from functools import partial

import pytest
import torch
from torch import nn

from voxgrove.deepforest import ConvNet, NodeNetwork, ResNet
from voxgrove.deepforest._networks import MLP, FilterNet, StridedNet


def find_layers(network, cls):
    return [layer for layer in network.modules() if isinstance(layer, cls)]


@pytest.mark.parametrize("shape", [(1, 9, 12), (3, 1, 2), (2, 5, 6, 7), (1, 70, 45)])
@pytest.mark.parametrize("factory", [ConvNet, ResNet, StridedNet, FilterNet, MLP])
def test_backward_gives_gradient_for_every_weight(factory, shape):
    network = factory(shape, 3)
    outputs = network(torch.randn(4, *shape))
    assert outputs.shape == (4, 3)
    outputs.square().sum().backward()
    assert all(weights.grad.any() for weights in network.parameters())


def test_convnet_has_three_pooled_blocks():
    classes = nn.Conv2d, nn.BatchNorm2d, nn.LeakyReLU, nn.MaxPool2d
    network = ConvNet((1, 64, 64), 2)
    assert tuple(map(type, find_layers(network, classes))) == classes * 3
    assert {layer.kernel_size for layer in find_layers(network, nn.Conv2d)} == {(3, 3)}


def test_resnet_has_three_blocks_of_five_convolutions_and_a_strided_one():
    network = ResNet((1, 8, 8, 8), 2)
    assert [layer.stride[0] for layer in find_layers(network, nn.Conv3d)] == [1, 1, 1, 1, 1, 2] * 3
    assert not find_layers(network, nn.MaxPool3d)


def test_resnet_has_skip_connections():
    network = ResNet((1, 8, 8), 2).eval()
    for index, convolution in enumerate(find_layers(network, nn.Conv2d)):
        if index % 6 in (1, 2, 3, 4):
            nn.init.zeros_(convolution.weight)
    first, second = network(100 * torch.randn(2, 1, 8, 8))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("shape", [(1, 64, 64), (1, 224, 224), (1, 28, 28, 28), (1, 64, 64, 64)])
def test_strided_net_downsamples_large_images_in_trunk(shape):
    maps = StridedNet(shape, 2).trunk(torch.zeros(2, *shape))
    assert maps[0, 0].numel() <= 512


def test_fit_with_factory_uses_its_widths(small_forest, crops):
    forest = small_forest(network=partial(ConvNet, widths=(4, 9))).fit(*crops[:2])
    assert forest.forest_.trees[0].nodes[0].network.head.in_features == 9


def test_convnet_rejects_flat_shape():
    with pytest.raises(ValueError, match="2D or 3D"):
        ConvNet((10,), 2)


def test_fit_with_custom_network_learns_labels(small_forest, crops):
    def factory(shape, n_outputs):
        top = nn.Sequential(nn.Flatten(), nn.LazyLinear(9), nn.Tanh())
        return NodeNetwork(nn.Conv2d(shape[0], 2, 3), top, nn.Linear(9, n_outputs))

    images, labels, _ = crops
    images = images + 30 * labels[:, None, None]
    forest = small_forest(network=factory, n_steps=100).fit(images[:60], labels[:60])
    assert forest.score(images[60:], labels[60:]) > 0.8


@pytest.mark.parametrize(
    ("top", "n_outputs", "message"), [(nn.Identity(), 3, "one row"), (nn.Flatten(), 4, "n_outputs")]
)
def test_fit_rejects_network_with_wrong_output_shape(small_forest, crops, top, n_outputs, message):
    network = NodeNetwork(nn.Identity(), top, nn.Linear(108, n_outputs))
    with pytest.raises(ValueError, match=message):
        small_forest(network=lambda *_: network).fit(*crops[:2])


def test_fit_with_dropout_is_reproducible_and_keeps_frozen_layers(small_forest, crops):
    def factory(shape, n_outputs, dropout_rate=0.5):
        top = nn.Sequential(nn.Flatten(), nn.Dropout(dropout_rate))
        trunk = nn.Sequential(nn.Conv2d(1, 1, 1).requires_grad_(False), nn.Conv2d(1, 1, 1))
        return NodeNetwork(trunk, top, nn.Linear(108, n_outputs))

    images, labels, _ = crops
    initial_state = torch.get_rng_state()
    first, second, without_dropout = (
        small_forest(network=network, share_trunk=False, n_jobs=n_jobs).fit(images, labels)
        for network, n_jobs in [(factory, 1), (factory, 2), (partial(factory, dropout_rate=0), 1)]
    )
    assert torch.equal(initial_state, torch.get_rng_state())
    assert (first.predict_proba(images) == second.predict_proba(images)).all()
    assert (first.predict_proba(images) != without_dropout.predict_proba(images)).all()
    root, child = (node.network.trunk for node in first.forest_.trees[0].nodes[:2])
    assert root[0].weight == child[0].weight
    assert root[1].weight != child[1].weight


def test_fit_rejects_factory_that_reuses_network(small_forest, crops):
    network = ConvNet((1, 9, 12), 3)
    with pytest.raises(ValueError, match="new network at each call"):
        small_forest(network=lambda *_: network).fit(*crops[:2])
