"""Small, randomly initialized models replace pretrained ones, so nothing is downloaded."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from voxgrove.deepforest._encoders.backbones import Backbone

TRANSFORMER_OPTIONS = {"hidden_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2}
CONFIGS = {
    "dinov2": lambda: transformers.Dinov2Config(**TRANSFORMER_OPTIONS, image_size=28),
    "vit": lambda: transformers.ViTConfig(**TRANSFORMER_OPTIONS, intermediate_size=8),
    "resnet": lambda: transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1]),
    "swin": lambda: transformers.SwinConfig(embed_dim=4, depths=[1] * 4, num_heads=[1] * 4),
    "large swin": lambda: transformers.SwinConfig(
        embed_dim=4, depths=[1, 1], num_heads=[1, 1], image_size=256, patch_size=16, window_size=8
    ),
    "gray": lambda: transformers.ViTConfig(
        **TRANSFORMER_OPTIONS, num_channels=1, intermediate_size=8
    ),
    "mae": lambda: transformers.ViTMAEConfig(**TRANSFORMER_OPTIONS, intermediate_size=8),
    "bert": lambda: transformers.BertConfig(
        **TRANSFORMER_OPTIONS, intermediate_size=8, vocab_size=9
    ),
}


@pytest.fixture
def save_backbone(tmp_path):
    def save_backbone(name, **processor):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            transformers.AutoModel.from_config(CONFIGS[name]()).save_pretrained(tmp_path / name)
        if processor:
            (tmp_path / name / "preprocessor_config.json").write_text(json.dumps(processor))
        return tmp_path / name

    return save_backbone


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("dinov2", (9, 12)),
        ("dinov2", (9, 12, 3)),
        ("dinov2", (2, 9, 12)),
        ("dinov2", (5, 6, 7)),
        ("vit", (9, 12)),
        ("resnet", (9, 12)),
        ("gray", (9, 12)),
    ],
)
def test_fit_with_backbone_learns_labels(small_forest, save_backbone, name, shape):
    labels = np.arange(60) % 2
    images = (np.random.default_rng(0).normal(size=(*shape, 60)) + 2 * labels).transpose(
        -1, *range(len(shape))
    )
    forest = small_forest(backbone=save_backbone(name, size=32), views="backbone", n_steps=60)
    assert forest.fit(images[:40], labels[:40]).score(images[40:], labels[40:]) >= 0.9


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("swin", (1, 9, 12)),
        ("large swin", (1, 9, 12)),
        ("gray", (3, 9, 12)),
        ("gray", (1, 5, 6, 7)),
    ],
)
def test_backbone_without_processor_encodes_and_round_trips(save_backbone, name, shape):
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    backbone = Backbone.from_pretrained(save_backbone(name), images)
    features = backbone(images)
    assert not torch.equal(*features)
    torch.testing.assert_close(Backbone.from_state(backbone.get_state())(images), features)


@pytest.mark.parametrize(
    ("processor", "size", "black", "white"),
    [
        ({"size": 20, "image_mean": [0, 0.5, 1], "image_std": 0.5}, 20, [0, -1, -2], [2, 1, 0]),
        ({"size": {"height": 24, "width": 24}, "do_normalize": False}, 24, [0] * 3, [1] * 3),
        (
            {"size": {"shortest_edge": 40}, "crop_size": 32, "do_rescale": False}
            | {"image_mean": 5, "image_std": 5},
            32,
            [-1] * 3,
            [50] * 3,
        ),
    ],
)
def test_backbone_uses_size_and_range_of_processor(save_backbone, processor, size, black, white):
    images, inputs = torch.arange(2.0).reshape(2, 1, 1, 1).expand(2, 1, 8, 8), []
    backbone = Backbone.from_pretrained(save_backbone("resnet", **processor), images)
    backbone.model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    backbone(images)
    expected = torch.tensor([black, white]).float()[..., None, None].expand(2, 3, size, size)
    torch.testing.assert_close(inputs[0], expected, atol=1e-4, rtol=1e-4)


def test_backbone_runs_once_per_image_and_stays_frozen(
    small_forest, crops, save_backbone, monkeypatch
):
    directory, batch_sizes, forward = save_backbone("dinov2"), [], Backbone.forward
    monkeypatch.setattr(
        Backbone,
        "forward",
        lambda *arguments: batch_sizes.append(len(arguments[1])) or forward(*arguments),
    )
    images, labels, groups = (array[:88] for array in crops)
    forest = small_forest(n_estimators=4, backbone=str(directory)).fit(
        images, labels, groups=groups
    )
    assert sum(batch_sizes) == 88 + 2  # the determinism check encodes one image twice
    assert [tree.view_name for tree in forest.forest_.trees] == [
        "backbone",
        "filters",
        "pixels",
        "backbone",
    ]
    expected_state = transformers.AutoModel.from_pretrained(directory).state_dict()
    torch.testing.assert_close(
        forest.forest_.views["backbone"].encoder.model.state_dict(), expected_state
    )


def test_pickle_embeds_backbone(small_forest, crops, save_backbone):
    images, labels, _ = crops
    directory = save_backbone("dinov2")
    forest = small_forest(backbone=directory).fit(images, labels)
    expected, pickled = forest.predict_proba(images), pickle.dumps((forest, images[7:8]))
    directory.rename(directory.with_name("renamed"))
    code = (
        "import pickle, sys; forest, images = pickle.load(sys.stdin.buffer);"
        "print(*forest.predict_proba(images)[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickled)
    np.testing.assert_allclose([*map(float, output.split())], expected[7], 1e-5)


def test_backbone_pools_four_layers(save_backbone):
    images = torch.arange(2 * 28 * 28.0).reshape(2, 1, 28, 28).sin()
    backbone, layers = Backbone.from_pretrained(save_backbone("dinov2"), images), []
    for layer in backbone.model.encoder.layer[1::2]:
        layer.register_forward_hook(lambda _, __, tokens: layers.append(tokens))
    actual = backbone(images).view(2, 4, 3, 16)
    for pooled, tokens in zip(actual.unbind(1), layers[::-1], strict=True):
        tokens = tokens[0] if isinstance(tokens, tuple) else tokens  # as in transformers 4
        expected = tokens[:, 0], tokens[:, 1:].mean(dim=1), tokens[:, 1:].amax(dim=1)
        torch.testing.assert_close(pooled, torch.stack(expected, dim=1))


def test_fit_rejects_unsupported_backbones(
    small_forest, crops, save_backbone, tmp_path, monkeypatch
):
    images, labels, _ = crops
    with pytest.raises(ValueError, match="must be a vision model"):
        small_forest(backbone=save_backbone("bert")).fit(images, labels)
    with pytest.raises(ValueError, match="not deterministic"):
        small_forest(backbone=save_backbone("mae")).fit(images, labels)
    with pytest.raises(ValueError, match="Cannot load backbone="):
        small_forest(backbone=tmp_path).fit(images, labels)
    with pytest.raises(ValueError, match="X is flat"):
        small_forest(backbone=tmp_path).fit(images[:, 0], labels)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"\[pretrained\]"):
        small_forest(backbone=tmp_path).fit(images, labels)


def test_fit_without_backbone_does_not_import_transformers():
    code = (
        "import sys, numpy; from voxgrove.deepforest import DeepRandomForestClassifier as Forest;"
        "Forest(2, n_steps=2).fit(numpy.ones((4, 8, 8)), [0, 1, 0, 1]);"
        "print({'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
