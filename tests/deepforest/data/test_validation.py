import copy

import numpy as np
import pytest
import torch

from voxgrove.deepforest._data.validation import resolve_channel_axis


@pytest.fixture(scope="module")
def make_stump(small_forest):
    return lambda **parameters: small_forest(n_estimators=1, max_depth=1, **parameters)


@pytest.fixture(scope="module")
def fitted_stump(make_stump, crops):
    return make_stump().fit(*crops[:2])


def create_memory_map(images, directory):
    np.save(directory / "images.npy", images)
    return np.load(directory / "images.npy", mmap_mode="r")


CONVERTERS = {
    "float64": lambda images, _: images.astype(np.float64),
    "float16": lambda images, _: images.astype(np.float16),
    "uint8": lambda images, _: images.astype(np.uint8),
    "big-endian": lambda images, _: images.astype(">i2"),
    "Fortran order": lambda images, _: np.asfortranarray(images),
    "negative strides": lambda images, _: images[:, ::-1].copy()[:, ::-1],
    "read-only file": create_memory_map,
    "tensor": lambda images, _: torch.tensor(images, requires_grad=True),
    "bfloat16 tensors": lambda images, _: list(torch.tensor(images).bfloat16()),
    "list": lambda images, _: list(images),
    "object array": lambda images, _: np.fromiter(images, dtype=object),
    "channels first": lambda images, _: images[:, None],
    "channels last": lambda images, _: images[..., None],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("input_format", CONVERTERS)
def test_fit_is_invariant_to_input_format(input_format, make_stump, fitted_stump, crops, tmp_path):
    images, labels, _ = crops
    images_copy = images.copy()
    X = CONVERTERS[input_format](images_copy, tmp_path)
    probabilities = make_stump().fit(X, labels).predict_proba(X)
    np.testing.assert_array_equal(probabilities, fitted_stump.predict_proba(images))
    np.testing.assert_array_equal(images_copy, images)


@pytest.mark.parametrize("spatial_shape", [(6, 7), (5, 6, 7)])
def test_fit_is_invariant_to_channel_axis(make_stump, spatial_shape):
    channels_first = np.random.default_rng(0).normal(size=(20, 3, *spatial_shape))
    channels_last, labels = np.moveaxis(channels_first, 1, -1), np.arange(20) % 2
    np.testing.assert_array_equal(
        make_stump().fit(channels_first, labels).predict_proba(channels_first),
        make_stump().fit(channels_last, labels).predict_proba(channels_last),
    )


@pytest.mark.parametrize(
    ("shape", "channel_axis", "expected"),
    [
        ((9, 3), "auto", 1),
        ((9, 3, 8), "auto", None),
        ((9, 4, 8, 8), "auto", 1),
        ((9, 8, 8, 4), "auto", 3),
        ((9, 5, 8, 8), "auto", None),
        ((9, 8, 8, 8, 2), "auto", 4),
        ((9, 3, 8, 8), None, None),
        ((9, 8, 8, 7), -1, 3),
        ((9, 3, 8, 3), 1, 1),
    ],
)
def test_resolve_channel_axis_returns_expected_axis(shape, channel_axis, expected):
    assert resolve_channel_axis(shape, channel_axis) == expected


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((9, 3, 8, 4), "auto"),
        ((9, 5, 8, 8, 8), "auto"),
        ((9, 1, 8, 8, 8), None),
        ((9, 8, 8), 1),
        ((9, 3, 8, 8), 0),
        ((9, 8, 3, 8), 2),
    ],
)
def test_resolve_channel_axis_rejects_ambiguous_or_invalid_axis(shape, channel_axis):
    with pytest.raises(ValueError, match="channel_axis"):
        resolve_channel_axis(shape, channel_axis)


@pytest.mark.parametrize("names", [["a", "b", "c"], [100, 101, 300]])
def test_predict_returns_original_labels(make_stump, fitted_stump, crops, names):
    images, labels, _ = crops
    with pytest.warns(UserWarning, match="column-vector"):
        forest = make_stump().fit(images, np.array(names)[labels, None])
    assert forest.classes_.tolist() == names
    np.testing.assert_array_equal(
        forest.predict(images), np.array(names)[fitted_stump.predict(images)]
    )


@pytest.mark.parametrize("shape", [(12, 9), (9, 13), (108,), (9, 12, 2)])
def test_predict_with_wrong_shape_reports_both_shapes(fitted_stump, shape):
    with pytest.raises(ValueError, match="fitted on samples") as error:
        fitted_stump.predict(np.zeros((5, *shape)))
    assert str(shape) in str(error.value)
    assert "(9, 12)" in str(error.value)


def test_fit_rejects_ragged_crops(make_stump):
    with pytest.raises(ValueError, match=r"X\[0\] has \(8, 8\) and X\[1\] has \(8, 9\)"):
        make_stump().fit([np.zeros((8, 8)), np.zeros((8, 9))], [0, 1])


@pytest.mark.parametrize(
    ("name", "value"),
    [("groups", [0, 1]), ("sample_weight", [1, 2]), ("sample_weight", [-1] + [1] * 89)],
)
def test_fit_rejects_invalid_groups_and_weights(make_stump, crops, name, value):
    with pytest.raises(ValueError, match=name):
        make_stump().fit(*crops[:2], **{name: value})


def test_fit_ignores_samples_with_zero_weight(make_stump, crops):
    images, labels, groups = crops
    is_included = groups % 4 > 0
    weighted_forest = make_stump().fit(
        images, labels, groups=groups, sample_weight=is_included * 7.0
    )
    subset_forest = make_stump().fit(
        images[is_included], labels[is_included], groups=groups[is_included]
    )
    np.testing.assert_array_equal(
        weighted_forest.predict_proba(images), subset_forest.predict_proba(images)
    )


def test_predict_proba_is_independent_of_batch(small_forest, crops):
    images, labels, _ = crops
    forest = small_forest().fit(images, labels)
    single_predictions = np.concatenate(
        [forest.predict_proba(image[None]) for image in images[:40]]
    )
    batch_predictions = forest.predict_proba(
        np.tile(images[:40], (250, 1, 1))
    )  # exceeds one input batch
    np.testing.assert_allclose(batch_predictions, np.tile(single_predictions, (250, 1)), atol=1e-6)


@pytest.mark.parametrize(
    "labels", [[0, 1], [0] * 15 + [1] * 2, [0, 1] * 8 + [2], [5] * 17], ids=str
)
def test_fit_on_tiny_imbalanced_dataset_gives_valid_probabilities(small_forest, crops, labels):
    forest = small_forest(n_estimators=6, min_samples_leaf=1).fit(crops[0][: len(labels)], labels)
    probabilities = forest.predict_proba(crops[0])
    assert probabilities.shape == (90, len(set(labels)))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_constant_and_extreme_images_give_valid_probabilities(make_stump, fitted_stump, crops):
    constant_forest = make_stump().fit(np.full((90, 9, 12), 0.1), crops[1])
    assert len(constant_forest.forest_.trees[0].nodes) == 1
    for forest in constant_forest, fitted_stump:
        forest = copy.copy(forest).set_params(on_shift="ignore")
        np.testing.assert_allclose(forest.predict_proba(crops[0] * 1e30).sum(axis=1), 1)


def test_fit_detects_weights_passed_as_groups(small_forest, crops):
    images, labels, groups = crops
    forest = small_forest(n_estimators=1, max_depth=0)
    for weights in np.linspace(0.5, 2, 90), labels + 1, np.arange(90) % 7, labels > 0:
        with pytest.raises(ValueError, match="sample_weight="):
            forest.fit(images, labels, weights)
    assert forest.fit(images, labels, groups).shift_detector_.samples_per_patient == 3
    with pytest.raises(TypeError, match="several values"):
        forest.fit(images, labels, groups, groups=groups)
    assert forest.fit(images, labels, groups=labels > 0).shift_detector_.samples_per_patient == 45
    with pytest.raises(ValueError, match=r"groups .*None"):
        forest.fit(images, labels, groups=[None] + ["a"] * 89)
