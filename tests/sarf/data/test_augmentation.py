import numpy as np
from numpy.testing import assert_array_equal

from voxgrove._cache.disk_cache import Cache
from voxgrove._imaging import Preprocessor
from voxgrove.sarf._data.augmentation import augment_case, has_lesion_volumes
from voxgrove.sarf._data.case_loader import LoadedCase, LoaderConfig


def test_augment_case_transforms_image_and_labels_together(blobs):
    images, labels = blobs
    case = LoadedCase(images[0], "case", LoaderConfig(Preprocessor.fit(*blobs), None, Cache()))
    case.load_labels(labels[0])
    original_intensities, shapes = case.image.intensities.copy(), set()
    for seed in range(5):
        augmented = augment_case(case, 0, seed)
        shapes.add(augmented.labels.shape)
        channel = augmented.image.intensities[..., 1]
        assert channel[augmented.labels == 300].mean() < channel[augmented.labels == 3].mean() - 0.5
        assert 0.8 < np.count_nonzero(augmented.labels) / np.count_nonzero(case.labels) < 1.2
        assert_array_equal(augment_case(case, 0, seed).image.intensities[..., 1], channel)
    assert len(shapes) > 1
    assert_array_equal(case.image.intensities, original_intensities)


def test_augment_case_cuts_labels_only_on_request():
    labels = np.pad(np.ones((16, 16, 16), np.uint8), 2)
    image = np.random.default_rng(0).normal(100 + 50 * labels)
    case = LoadedCase(
        image, "case", LoaderConfig(Preprocessor.fit([image], [labels]), None, Cache())
    )
    case.load_labels(labels)
    kept, cut = (
        np.mean([augment_case(case, 0, seed, cut_labels).labels.sum() for seed in range(5)])
        for cut_labels in (False, True)
    )
    assert cut < 0.85 * labels.sum() < kept


def test_has_lesion_volumes_ignores_cases_without_foreground():
    assert not has_lesion_volumes(np.array([0, 900, 1000, 1300]))
    assert has_lesion_volumes(np.array([0, 100, 1000, 5000]))
