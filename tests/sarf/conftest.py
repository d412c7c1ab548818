from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from voxgrove import Volume
from voxgrove._cache.disk_cache import Cache
from voxgrove._imaging import Preprocessor
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._data.case_loader import LoadedCase, LoaderConfig
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._prediction.probability_map import ElementPredictions
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy, HierarchyConfig

SHAPE, SPACING = (23, 18, 13), (1, 1.25, 1.5)


@pytest.fixture(scope="session")
def make_segmenter():
    """A factory of small, seeded segmenters."""
    return partial(SARFSegmenter, n_estimators=5, n_jobs=1, random_state=0)


@pytest.fixture(scope="session")
def blobs():
    """Seven read-only cases: a noisy two-channel ellipsoid, with label 3 around label 300."""
    rng = np.random.default_rng(0)
    positions = np.moveaxis(np.indices(SHAPE), 0, 3)
    foreground = np.linalg.norm((positions - [10, 9, 6]) / [10, 8, 5.8], axis=3) < 1
    images, labels = [], []
    for _ in range(7):
        radius = np.linalg.norm((positions - rng.uniform([6, 7, 5], [14, 11, 7])) * SPACING, axis=3)
        classes = foreground * np.digitize(radius, [rng.uniform(5, 6), rng.uniform(3, 3.5)])
        image = rng.normal(np.array([[100, 200], [130, 200], [130, 140]])[classes], [10, 20])
        images.append(Volume((image * foreground[..., None]).astype(np.float32), SPACING))
        labels.append(Volume(np.array([0, 3, 300], dtype=np.int16)[classes], SPACING))
        images[-1].array.flags.writeable = labels[-1].array.flags.writeable = False
    return images, labels


@pytest.fixture(scope="session")
def model(make_segmenter, blobs):
    """A segmenter fitted on the first five blobs."""
    images, labels = blobs
    return make_segmenter().fit(images[:5], labels[:5])


@pytest.fixture(scope="session")
def context(blobs):
    """The first-stage context of the first blob, with four scales."""
    image = blobs[0][0]
    preprocessor = replace(Preprocessor.fit([image], None), bias_channels=())  # as in published()
    case = LoadedCase(image, "blob", LoaderConfig(preprocessor, None, Cache()))
    hierarchy = Hierarchy.build(case.image, HierarchyConfig((2, 4, 8), compactness=0.5, seed=0))
    return StageContext(case, hierarchy, np.array([0, 3, 300]))


@pytest.fixture(scope="session")
def y_true(context, blobs):
    """The class index of each voxel of the first blob."""
    labels, _ = context.case.image.read_labels(blobs[1][0])
    return np.searchsorted(context.classes, labels).astype(np.int16)


@pytest.fixture(scope="session")
def get_element_voxels(context):
    """A function that returns the index arrays of an element's voxels, via its descendants."""

    def get_voxels(scale, element):
        elements = np.array([element], dtype=np.int32)
        for parent_scale in range(scale, 1, -1):
            elements, _ = context.hierarchy.get_children(parent_scale, elements)
        return np.unravel_index(context.hierarchy.voxels[elements], context.case.image.mask.shape)

    return get_voxels


@pytest.fixture(scope="session")
def make_next_stage_context(context):
    """A factory of the context that follows a stage that predicted the classes `y_pred`."""

    def make_context(y_pred):
        classes = y_pred.ravel()[context.hierarchy.voxels]
        values = np.c_[np.eye(3)[classes], np.ones(len(classes))].astype(np.float32)
        predictions = ElementPredictions(1, context.hierarchy.list_elements(1), values)
        return StageContext(context.case, context.hierarchy, context.classes, [predictions])

    return make_context


@pytest.fixture(scope="session")
def context_with_predictions(make_next_stage_context, y_true):
    return make_next_stage_context(y_true)
