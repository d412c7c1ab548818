"""Small estimators of every supported class, with their training data."""

import numpy as np
import pandas as pd
import pytest
import transformers
from sklearn.pipeline import make_pipeline
from torch import nn

from voxgrove import Volume
from voxgrove.deepforest import (
    Augmentation,
    DeepRandomForestClassifier,
    DeepRandomForestRegressor,
    DeepRandomSurvivalForest,
    NodeNetwork,
)
from voxgrove.lesions import LesionCropper, LesionFeatures
from voxgrove.sarf import SARFSegmenter


def build_custom_network(shape, n_outputs):
    top = nn.Sequential(nn.Flatten(), nn.LazyLinear(6), nn.ReLU())
    return NodeNetwork(nn.Conv2d(shape[0], 2, 3), top, nn.Linear(6, n_outputs))


def make_atlas_case(rng):
    """Return an ellipsoid on a zero background, with one bright and one dark sphere as labels."""
    coordinates = np.moveaxis(np.indices((22, 19, 15)), 0, 3) - rng.uniform(-1, 1, 3)
    foreground = np.linalg.norm((coordinates - [10, 9, 7]) / [9, 7, 5], axis=3) < 1
    bright, dark = (np.linalg.norm(coordinates - c, axis=3) < 3 for c in ([6, 9, 7], [13, 7, 7]))
    image = foreground * rng.normal(10 + 5 * bright - 5 * dark, 0.5)
    return Volume(image, (2, 2, 3)), np.uint8(bright)


@pytest.fixture(scope="session")
def estimator_cases(tmp_path_factory):
    """Map each fixture name to (unfitted estimator, X, y, most informative prediction method).

    The files in v1/ were fitted on this data, so it must never change. NumPy guarantees that the
    stream of RandomState is stable.
    """
    rng = np.random.RandomState(0)
    coordinates = np.moveaxis(np.indices((16, 13, 9)), 0, 3)
    radii = [np.linalg.norm(coordinates - rng.uniform(4, 6, 3), axis=3) for _ in range(24)]
    masks = [np.uint8([5, 2, 0])[np.digitize(r, [2, 3 + i % 2])] for i, r in enumerate(radii)]
    images = [Volume(rng.normal(10 + mask[..., None] * [1, -1]), (1, 1, 2)) for mask in masks]
    y = np.arange(24) % 2
    crops = rng.normal(y[:, None, None], 3, (24, 6, 5))
    table = pd.DataFrame(
        {"image": list(crops), "age": 40 + y * rng.rand(24), "sex": list("ffm" * 8)}
    )
    flat_table = pd.DataFrame(crops[:, 0], columns=list("abcde"))
    times = np.rec.fromarrays([np.arange(24) % 5 > 0, rng.exponential(1 + y)])
    settings = {"n_steps": 4, "max_depth": 1, "min_samples_leaf": 4, "n_jobs": 1, "random_state": 0}
    segmenter = SARFSegmenter(3, min_samples_leaf=10, n_jobs=1, random_state=0)
    classifier = DeepRandomForestClassifier(
        1, augmentation=Augmentation(mirror=(0,)), class_weight={"no": 2.0}, **settings
    )
    pairs = list(zip(images, masks, strict=True))
    crop_classifier = DeepRandomForestClassifier(1, network="mlp", **settings)
    ellipsoids, spheres = zip(*(make_atlas_case(rng) for _ in range(3)), strict=True)
    atlas = {"template": ellipsoids[0], "priors": {"sphere": Volume(spheres[0], (2, 2, 3))}}
    atlas_segmenter = SARFSegmenter(
        3, stages=[(2, 1)], features="published", atlas=atlas, n_jobs=1, random_state=0
    )
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    transformers.Dinov2Model(config).save_pretrained(backbone := tmp_path_factory.mktemp("dinov2"))
    backbone_forest = DeepRandomForestClassifier(
        1, backbone=backbone, views=["backbone"], **settings
    )
    custom_forest = DeepRandomForestClassifier(1, network=build_custom_network, **settings)
    return {
        "segmenter": (segmenter, images[:3], masks[:3], "predict_proba"),
        "classifier": (classifier, table, np.array(["no", "yes"])[y], "predict_proba"),
        "regressor": (
            DeepRandomForestRegressor(2, **settings),
            flat_table,
            100.0 * y + flat_table.a,
            "predict",
        ),
        "survival": (DeepRandomSurvivalForest(1, **settings), crops[:, 0], times, "predict"),
        "cropper": (
            make_pipeline(LesionCropper(6, extent=12), crop_classifier),
            pairs,
            y > 0,
            "predict_proba",
        ),
        "features": (LesionFeatures(["recist", "aerts"]), pairs[:2], None, "transform"),
        "atlas": (atlas_segmenter, ellipsoids, spheres, "predict_proba"),
        "backbone": (backbone_forest, crops, y, "predict_proba"),
        "custom_network": (custom_forest, crops, y, "predict_proba"),
    }
