import os
from pathlib import Path

import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from voxgrove import Volume
from voxgrove._imaging import Preprocessor
from voxgrove.datasets import load_brats
from voxgrove.sarf._features.intensity_pyramid import IntensityPyramid
from voxgrove.sarf._features.symmetry import Plane

CENTER = np.array([104.0, 109.0, 83.0])  # in mm, in a field of view of 190 x 230 x 180


def fit_plane(case, n_dims=3):
    image = Preprocessor.fit([case], None, n_dims=n_dims).load_case(case, "the case")
    return image, IntensityPyramid.from_image(image, image.spacing[:n_dims].min()).plane


def make_head(spacing, yaw, roll, noisy_background=False):
    """Return an ovoid with two ventricles and a lesion, and the normal of its plane."""
    n_dims = len(spacing)
    rotation = Rotation.from_euler("zy", [yaw, roll], degrees=True).as_matrix()
    axes = [np.arange(0, n, step) for n, step in zip((190, 230, 180), spacing, strict=False)]
    offsets = np.ix_(*(axis - c for axis, c in zip(axes, CENTER, strict=False)))
    x, y, z = (sum(w * o for w, o in zip(column, offsets, strict=False)) for column in rotation.T)

    head = (x / (60 - 0.1 * y)) ** 2 + (y / 80) ** 2 + (z / 55) ** 2 < 1
    ventricles = ((abs(x) - 14) / 8) ** 2 + (y / 30) ** 2 + ((z - 5) / 14) ** 2 < 1
    lesion = (x - 30) ** 2 + (y + 25) ** 2 + (z - 8) ** 2 < 18**2
    tissue = 10 + np.cos(x / 7) * np.sin(y / 9 + z / 11) - 5 * ventricles + 6 * lesion
    noise = np.random.default_rng(0).normal(0, 0.4, head.shape)
    image = np.abs(head * tissue + noise) if noisy_background else head * (tissue + noise)
    assert image.ndim == n_dims
    return Volume(image.astype(np.float32), spacing), rotation[:, 0]


@pytest.mark.parametrize("noisy_background", [False, True])
@pytest.mark.parametrize(
    ("spacing", "yaw", "roll"),
    [
        ((2, 2, 2), 0, 0),
        ((2, 2, 2), 30, -30),
        ((1.5, 2, 4), -30, 7),
        ((3, 1.5, 2), 17, 30),
        ((1, 1), 30, 0),
        ((0.8, 1.7), -19, 0),
    ],
)
def test_fit_midsagittal_plane_recovers_tilted_off_center_plane(
    spacing, yaw, roll, noisy_background
):
    case, normal = make_head(spacing, yaw, roll, noisy_background)
    image, plane = fit_plane(case, len(spacing))
    center = apply_affine(np.linalg.inv(image.affine), CENTER[None]).astype(np.float32)

    assert np.degrees(np.arccos(min(plane.normal @ normal, 1))) < 1.5
    assert abs(plane.compute_distances(center)[0]) < 1


def test_plane_distances_and_reflections_use_mm():
    plane = Plane(np.array([0.8, 0.6, 0]), 10.0, np.array([2.0, 1.0, 3.0]))
    positions = np.array([[10, 15, 4], [4, 6, 1]], dtype=np.float32)

    np.testing.assert_allclose(plane.compute_distances(positions), [15, 0], atol=1e-5)
    np.testing.assert_allclose(plane.reflect(positions), [[-2, -3, 4], [4, 6, 1]], atol=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 7), (2, 3, 1), (3, 2, 40), (24, 30, 17)])
@pytest.mark.parametrize("noise", [0, 1])
def test_fit_midsagittal_plane_on_tiny_or_constant_image_is_valid(shape, noise):
    image = np.pad(5 + np.random.default_rng(0).normal(0, noise, shape), 1)
    _, plane = fit_plane(Volume(image, (1, 1, 1)))

    assert np.linalg.norm(plane.normal) == pytest.approx(1)
    assert plane.normal[0] > 0.5
    assert np.isfinite(plane.offset)


def test_fit_midsagittal_plane_on_aligned_brain_is_near_array_center():
    directory = Path(os.environ.get("VOXGROVE_DATA", ""), "brats2018")
    if "VOXGROVE_DATA" not in os.environ or not directory.exists():
        pytest.skip("VOXGROVE_DATA is not set, or has no brats2018")
    image, plane = fit_plane(load_brats(directory).images[0])
    center = apply_affine(
        np.linalg.inv(image.affine), image.grid.source_grid.corners.mean(axis=0)[None]
    )

    assert np.degrees(np.arccos(plane.normal[0])) < 4
    assert abs(plane.compute_distances(center.astype(np.float32))[0]) < 3
