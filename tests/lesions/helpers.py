"""Synthetic lesions for the tests in this directory."""

import numpy as np

from voxgrove import Volume
from voxgrove.lesions import LesionFeatures

SHAPE, SPACING = (70, 56, 24), (0.8, 1.0, 2.0)
COORDINATES = np.moveaxis(np.indices(SHAPE), 0, 3) * SPACING


def make_ellipsoid(center=(24, 30, 22), radii=(15, 8, 10)):
    return np.linalg.norm((COORDINATES - center) / radii, axis=3) < 1


def make_ct_pair(mask, seed=0):
    lung = np.random.default_rng(seed).normal(-850, 20, SHAPE)
    return Volume(np.where(mask, lung + 900, lung).astype(np.int16), SPACING), Volume(mask, SPACING)


def compute_features(scan, mask, **parameters):
    transformer = LesionFeatures(**parameters).set_output(transform="pandas")
    return transformer.fit_transform([(scan, mask)]).iloc[0]
