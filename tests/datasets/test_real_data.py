import os
from pathlib import Path

import numpy as np
import pytest

from voxgrove._imaging import Preprocessor
from voxgrove._imaging.preprocessing.normalization import HOUNSFIELD
from voxgrove.datasets import load_brats, load_decathlon, load_medmnist
from voxgrove.metrics import dice_score


def get_data_path(name):
    if not os.environ.get("VOXGROVE_DATA"):
        pytest.skip("VOXGROVE_DATA is not set")
    path = Path(os.environ["VOXGROVE_DATA"], name)
    if not path.exists():
        pytest.skip(f"VOXGROVE_DATA has no {name}")
    return path


def test_preprocessor_round_trips_brats_labels():
    data = load_brats(get_data_path("brats2018"))
    preprocessor = Preprocessor.fit(data.images, data.labels)
    assert (preprocessor.spacing, preprocessor.scalings) == ((1, 1, 1), (None,) * 4)
    scan = preprocessor.load_case(data.images[0], data.names[0])
    assert 1e6 < scan.mask.sum() < 2e6
    assert np.abs(np.median(scan.intensities[scan.mask], axis=0)).max() < 0.05
    restored = scan.resample_to_original(scan.read_labels(data.labels[0])[0], 0)
    assert dice_score(data.labels[0], restored) == 1


def test_preprocessor_hippocampus_crops_have_no_background():
    data = load_decathlon(get_data_path("Task04_Hippocampus"))
    assert len(data.images) == 260
    preprocessor = Preprocessor.fit(data.images, data.labels)
    for image, label in zip(data.images[::13], data.labels[::13], strict=True):
        labels, outside_mask_counts = preprocessor.load_case(image, image.name).read_labels(label)
        assert (np.unique(labels).tolist(), outside_mask_counts) == ([0, 1, 2], {})


def test_preprocessor_detects_lung_nodules_as_ct():
    paths = sorted(get_data_path("lidc/image").glob("*.nii.gz"))[:20]
    assert Preprocessor.fit(paths, None).scalings == (HOUNSFIELD,)


def test_load_medmnist_breastmnist_has_expected_shapes():
    data = load_medmnist(get_data_path("medmnist/breastmnist.npz"), "test")
    assert (data.images.shape, data.labels.shape) == ((156, 28, 28), (156,))
