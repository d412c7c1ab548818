"""The accuracy of the default parameters on a range of synthetic tasks."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from voxgrove import Volume
from voxgrove.datasets import make_gliomas
from voxgrove.metrics import dice_score
from voxgrove.sarf import SARFSegmenter


@pytest.fixture(scope="module")
def gliomas():
    return make_gliomas(7, shape=(36, 42, 30), spacing=(3, 3.2, 3.5), random_state=0)


@pytest.fixture(scope="module")
def glioma_model(make_segmenter, gliomas):
    return make_segmenter(n_estimators=8).fit(gliomas.images[:5], gliomas.labels[:5])


def fit_and_score(model, images, labels):
    """Fit on all cases but the last two, and score on those."""
    return model.fit(images[:-2], labels[:-2]).score(images[-2:], labels[-2:])


def make_random_regions(rng, shape, sigma, quantiles):
    field = ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return np.digitize(field, np.quantile(field, quantiles))


def test_fit_on_gliomas_reaches_minimum_dice(glioma_model, gliomas):
    assert glioma_model.score(gliomas.images[5:], gliomas.labels[5:]) > 0.85


def test_predict_scale_on_gliomas_is_mostly_above_voxel_scale(glioma_model, gliomas):
    scale = glioma_model.predict_scale(gliomas.images[5:6])[0]
    assert np.mean(scale[scale > 0] >= 2) > 0.7


def test_published_on_blobs_reaches_minimum_dice(blobs):
    model = SARFSegmenter.published(atlas=None, n_estimators=5, n_jobs=1, random_state=0)
    assert fit_and_score(model, *blobs) > 0.8


def test_fit_on_one_case_generalizes(make_segmenter, gliomas):
    """A voxel forest on Gaussian filters scores 0.48 on the unseen cases."""
    pairs = zip(gliomas.images[:5], gliomas.labels[:5], strict=True)
    models = [make_segmenter(n_estimators=8).fit([image], [labels]) for image, labels in pairs]
    assert np.mean([model.score(gliomas.images[5:], gliomas.labels[5:]) for model in models]) > 0.45
    for model, image, labels in zip(models, gliomas.images, gliomas.labels, strict=False):
        assert model.score([image], [labels]) > 0.8  # low, because the foreground is upweighted


@pytest.mark.parametrize("ignore_label", [3, -1])
def test_fit_on_scribbles_reaches_minimum_dice(make_segmenter, gliomas, ignore_label):
    scribbles = [np.full(labels.shape, ignore_label) for labels in gliomas.labels[:5]]
    for scribble, labels in zip(scribbles, gliomas.labels, strict=False):
        scribble[:, ::4, ::4] = labels.array[:, ::4, ::4]
    scribbles = [Volume(scribble, affine=gliomas.labels[0].affine) for scribble in scribbles]
    model = make_segmenter(n_estimators=8, ignore_label=ignore_label).fit(
        gliomas.images[:5], scribbles
    )
    assert model.classes_.tolist() == [0, 1, 2, 4]
    assert model.score(gliomas.images[5:], gliomas.labels[5:]) > 0.85


def test_score_excludes_ignore_label(make_segmenter, blobs):
    image, labels = blobs[0][0].array, blobs[1][0].array
    model = make_segmenter(stages=[(2, 1)], ignore_label=9).fit([image], [labels])
    image, labels = blobs[0][1].array, blobs[1][1].array
    correct_labels = np.where(model.predict([image])[0] == labels, labels, 9)
    assert model.score([image], [labels]) < model.score([image], [correct_labels]) == 1


@pytest.mark.parametrize(
    "colors", [[100, 130], [(130, 100, 110), (105, 125, 110)]], ids=["gray", "color"]
)
def test_fit_on_noisy_2d_images_without_background_reaches_minimum_dice(make_segmenter, colors):
    rng = np.random.default_rng(0)
    labels = [make_random_regions(rng, (70 + i, 53), 5, [0.7]) for i in range(5)]
    images = [
        rng.normal(np.array(colors)[case], 20).clip(0, 255).astype(np.uint8) for case in labels
    ]
    assert (
        fit_and_score(make_segmenter(), images, labels) > 0.92
    )  # a per-pixel classifier scores < 0.75


def test_fit_on_thick_slices_reaches_minimum_dice(make_segmenter):
    rng, spacing = np.random.default_rng(0), (0.8, 5, 0.9)
    labels = [make_random_regions(rng, (34, 6, 29), (4, 0.5, 4), [0.7]) for _ in range(5)]
    images = [Volume(rng.normal(10 + case, 0.6), spacing) for case in labels]
    assert fit_and_score(make_segmenter(), images, [Volume(case, spacing) for case in labels]) > 0.9


def test_fit_on_ct_uses_absolute_intensities(make_segmenter):
    """An organ fills most of the body, and only its density determines its class."""
    rng, images, labels = np.random.default_rng(0), [], []
    for label in [1, 2] * 4:
        image, case = np.full((24, 19, 14), -1000.0), np.zeros((24, 19, 14), dtype=int)
        case[2:-2, 2:-2, 2:-2] = label
        image[case > 0] = 40 * label
        images.append(rng.normal(image, 10).astype(np.int16))
        labels.append(case)
    assert fit_and_score(make_segmenter(), images, labels) > 0.95


def test_fit_on_24_position_dependent_classes_reaches_minimum_dice(make_segmenter):
    rng, images, labels = np.random.default_rng(0), [], []
    for _ in range(5):
        boundaries = [np.arange(1, n) * 6 + rng.integers(-1, 2, n - 1) for n in (4, 3, 2)]
        x, y, z = np.ix_(*(np.digitize(range(6 * len(c) + 6), c) for c in boundaries))
        labels.append(6 * x + 2 * y + z)
        images.append(rng.normal((x + y + z) % 2, 0.15))
    model = make_segmenter(n_estimators=8)
    assert fit_and_score(model, images, labels) > 0.93
    assert len(model.classes_) == 24


def test_predict_detects_small_lesions_next_to_large_lesion(make_segmenter):
    rng, images, labels = np.random.default_rng(0), [], []
    for _ in range(8):
        lesions = np.zeros((40, 34, 28), dtype=bool)
        for x, y, z in rng.integers(1, [37, 31, 25], (12, 3)):
            lesions[x : x + 2, y : y + 2, z] = True
        x, y, z = rng.integers(2, [28, 22, 16])
        lesions[x : x + 10, y : y + 9, z : z + 8] = True
        images.append(rng.normal(10 + 5 * lesions))
        labels.append(lesions)
    model = make_segmenter(n_estimators=8).fit(images[:6], labels[:6])
    for lesions, prediction in zip(labels[6:], model.predict(images[6:]), strict=True):
        components, n_lesions = ndimage.label(lesions)
        is_detected = ndimage.maximum(prediction, components, range(1, n_lesions + 1))
        assert np.mean(is_detected) > 0.8
        assert dice_score(lesions, prediction) > 0.93


def test_feature_importances_rank_informative_channel_first(make_segmenter, blobs):
    rng, labels = np.random.default_rng(0), [volume.array > 0 for volume in blobs[1][:3]]
    images = [{"noise": rng.normal(size=v.shape), "signal": rng.normal(3 * v)} for v in labels]
    importances = make_segmenter(stages=[(2, 1)]).fit(images, labels).feature_importances_
    signal, noise = (
        importances.filter(regex=f"^{name}(:| batch)").sum() for name in ("signal", "noise")
    )
    assert signal > max(0.5, 5 * noise)


def test_importances_are_fractions_by_feature_and_scale(glioma_model):
    by_feature, by_scale = glioma_model.feature_importances_, glioma_model.scale_importances_
    assert by_feature.sum() == pytest.approx(1)
    assert by_feature.index.is_unique
    assert by_feature.is_monotonic_decreasing
    assert_allclose(by_scale.sum(axis=1)[by_feature.index], by_feature)
    assert by_scale.min(axis=None) >= 0
    assert (by_scale[[1, 2]].sum() > 0.05).all()


@pytest.mark.parametrize("preset", [SARFSegmenter, SARFSegmenter.published])
def test_fit_with_atlas_uses_priors_and_pickles(preset):
    data = make_gliomas(3, random_state=0)
    settings = {"atlas": "mni152", "n_estimators": 1, "n_kept_features": None, "random_state": 0}
    model = preset(**settings).fit(data.images[:2], data.labels[:2])
    assert model.feature_importances_["prior of white matter"] > 0
    restored = pickle.loads(pickle.dumps(model))
    assert_allclose(
        restored.predict_proba(data.images[2:])[0], model.predict_proba(data.images[2:])[0]
    )


@pytest.mark.parametrize("has_organ", [False, True])
def test_predict_detects_lesion_of_a_thousandth_of_the_image(make_segmenter, has_organ):
    rng, images, labels = np.random.default_rng(0), [], []
    for _ in range(7):
        case = np.zeros((44, 38, 30), dtype=int)
        case[:14] = 2 * has_organ
        x, y, z = rng.integers([18, 2, 2], [38, 32, 25])
        case[x : x + 4, y : y + 4, z : z + 3] = 1
        images.append(rng.normal(np.array([10, 14, 6])[case]))
        labels.append(case)
    predictions = make_segmenter(n_estimators=8).fit(images[:5], labels[:5]).predict(images[5:])
    assert min(map(dice_score, labels[5:], predictions, [1, 1])) > 0.85


def test_fit_with_labeled_constant_case_keeps_background_mask(make_segmenter, blobs):
    images, labels = blobs[0][:3], blobs[1][:4]
    constant = Volume(0 * images[0].array, affine=images[0].affine)
    with pytest.warns(UserWarning, match="case 3 is a constant"):
        assert make_segmenter().fit([*images, constant], labels).protocol_.mask_background
    with (
        pytest.warns(UserWarning, match="is a constant image"),
        pytest.raises(ValueError, match="constant"),
    ):
        make_segmenter().fit([constant], labels[:1])


def test_fit_on_scribbles_keeps_objects_without_a_stroke(make_segmenter):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((64, 64))
    discs = [
        np.hypot(rows - y, columns - x) < r for y, x, r in ((14, 14, 9), (50, 16, 6), (40, 50, 6))
    ]
    labels = np.any(discs, axis=0).astype(int)
    scribbles = np.where((rows == 14) | (rows == 28), labels, 255)
    X = [rng.normal(5 * labels) for _ in range(7)]
    model = make_segmenter(ignore_label=255).fit(X[:6], [scribbles] * 6)
    assert all(model.predict(X[6:])[0][disc].mean() > 0.8 for disc in discs)


@pytest.mark.parametrize(("n_cases", "min_score"), [(1, 0.75), (3, 0.9)])
def test_segmenter_finds_100_well_separated_labels(make_segmenter, n_cases, min_score):
    labels = np.kron(np.arange(100).reshape(5, 5, 4), np.ones((4, 4, 4), int))
    rng = np.random.default_rng(0)
    image, *X = (rng.normal(10 * labels + 5) for _ in range(n_cases + 1))
    assert make_segmenter().fit(X, [labels] * n_cases).score([image], [labels]) > min_score
