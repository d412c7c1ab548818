"""A segmenter rejects a case that is unlike its training cases, and no other."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from voxgrove import Volume, load, save

SHAPE = 36, 40, 32
RADII = np.linalg.norm((np.moveaxis(np.indices(SHAPE), 0, 3) - np.divide(SHAPE, 2)) / SHAPE, axis=3)
BRAIN_MASK = RADII < 0.38


def make_brain(seed):
    """Return a stripped scan with three channels of the same random tissue, and a label map."""
    rng = np.random.default_rng(seed)
    tissue = ndimage.gaussian_filter(rng.normal(0, 200, SHAPE), 1.5)
    image = rng.normal(100 + tissue[..., None] * [1, -1, 0.7], 1) * BRAIN_MASK[..., None]
    return image, np.uint8(BRAIN_MASK & (tissue > 20))


@pytest.fixture(scope="module")
def brain_model(make_segmenter):
    images, labels = zip(*map(make_brain, range(2)), strict=True)
    return make_segmenter(n_estimators=1, stages=[(2, 2)]).fit(list(map(Volume, images)), labels)


def add_air_noise(image):
    noise = np.random.default_rng(0).rayleigh(3, image.shape)
    return Volume(np.where(BRAIN_MASK[..., None], image, noise))


def add_skull(image):
    return Volume(image + 160 * ((RADII > 0.41) & (RADII < 0.47))[..., None])


def replace_channel(image):
    return Volume(np.where([False, True, False], make_brain(9)[0], image))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image: Volume(image * [1, 0, 1]), "'channel 1' has a normalized standard dev"),
        (lambda image: Volume(image, spacing=(0.1, 0.1, 0.1)), "spacing"),
        (lambda image: Volume(image, spacing=(1, 1, 10)), "spacing"),
        (lambda image: Volume(0 * image), "constant"),
        (replace_channel, "edges of 'channel 1'"),
        (add_air_noise, "skull stripping"),
        (add_skull, "skull stripping"),
    ],
)
def test_predict_rejects_shifted_case_unless_requested(brain_model, change, cause):
    case = change(make_brain(2)[0])
    with pytest.raises(ValueError, match=f"case 0 is unlike .*{cause}.* on_shift"):
        brain_model.predict([case])
    with pytest.warns(UserWarning, match=cause):
        copy(brain_model).set_params(on_shift="warn").predict([case])
    assert copy(brain_model).set_params(on_shift="ignore").predict([case])[0].shape == SHAPE


@pytest.mark.parametrize(
    "change",
    [
        lambda image: Volume(image * [4, 1, 0.1]),
        lambda image: Volume(image[:, 12:, 8:]),
        lambda image: Volume(image[:, :, ::6], spacing=(1, 1, 6)),
        lambda image: Volume(image, spacing=(1.2, 1.2, 1.2)),
    ],
)
def test_predict_accepts_other_gain_field_of_view_resolution_and_size(brain_model, change):
    case = change(make_brain(2)[0])
    assert brain_model.predict([case])[0].shape == case.array.shape[:3]


@pytest.mark.parametrize("gains", [(-1, -1), (1, -1)])
def test_predict_rejects_inverted_contrast(make_segmenter, gains):
    images, labels = zip(*map(make_brain, range(4)), strict=True)
    # Like MRI, these have bright details on a darker, flatter image.
    images = [BRAIN_MASK[..., None] * np.exp(image[..., :2] / 15 - 5) for image in images]
    model = make_segmenter(n_estimators=1, stages=[(2, 2)]).fit(images[:3], labels[:3])
    assert model.predict(images[3:])[0].shape == SHAPE
    with pytest.raises(ValueError, match=r"'channel 1' has a polarity .* inverted"):
        model.predict([BRAIN_MASK[..., None] * (500 + images[3] * gains)])


def test_loaded_model_rejects_shifted_case_and_writes_the_others(brain_model, tmp_path):
    save(brain_model, tmp_path / "model")
    cases = [add_skull(make_brain(2)[0]), Volume(make_brain(2)[0])]
    with pytest.raises(ValueError, match=r"1 of 2 cases failed.*skull"):
        load(tmp_path / "model").predict_to_folder(cases, tmp_path, names=["skull", "stripped"])
    assert [path.name for path in tmp_path.glob("*.gz")] == ["stripped.nii.gz"]


def test_version_1_model_only_warns_about_missing_background():
    model = load(Path(__file__).parents[1] / "persistence/v1/segmenter.voxgrove")
    model.protocol_ = replace(model.protocol_, expects_constant_background=True)
    image = np.random.default_rng(0).normal(100, 10, (12, 12, 12, model.protocol_.n_channels))
    with pytest.warns(UserWarning, match="no constant background"):
        model.predict([Volume(image, spacing=model.protocol_.spacing)])
