import numpy as np
import pytest

from voxgrove import Volume, load, save
from voxgrove._imaging import Preprocessor
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._features.feature_scale import estimate_feature_scale


def make_rectangle(height, width):
    labels = np.zeros((110, 90), dtype=np.uint8)
    labels[5 : 5 + height, 8 : 8 + width] = 1
    return np.random.default_rng(0).normal(3 * labels), labels


@pytest.mark.parametrize(
    ("size", "spacing", "expected"),
    [((90, 20), (1, 1), 1), ((90, 20), (1, 1.5), 2), ((30, 70), (1, 1), 2), ((60, 50), (3, 3), 4)],
)
def test_feature_scale_follows_the_shortest_chord(size, spacing, expected):
    X, y = ([Volume(array, spacing)] for array in make_rectangle(*size))
    assert estimate_feature_scale(X, y, Preprocessor.fit(X, y), None) == expected


def test_feature_scale_follows_the_thinnest_label_except_ignore_label():
    image, labels = make_rectangle(60, 50)
    labels[100:103] = 7
    preprocessor = Preprocessor.fit([image], [labels])
    assert estimate_feature_scale([image], [labels], preprocessor, None) == 1
    assert estimate_feature_scale([image], [labels], preprocessor, 7) == 4


def test_scaled_model_predicts_at_full_resolution_after_loading(make_segmenter, tmp_path):
    image, labels = make_rectangle(61, 51)
    save(make_segmenter().fit([image], [labels]), tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.protocol_.feature_scale == 4
    assert model.score([image], [labels]) > 0.98
    published = SARFSegmenter.published(atlas=None, n_estimators=1).fit([image], [labels])
    assert published.protocol_.feature_scale == 1


def test_feature_scale_follows_a_thin_label_of_a_single_case():
    image, labels = make_rectangle(60, 50)
    X, y = [image] * 16, [labels.copy() for _ in range(16)]
    y[1][100:103] = 7
    assert estimate_feature_scale(X, y, Preprocessor.fit(X, y), None) == 1
