import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from voxgrove import Volume
from voxgrove._imaging import Preprocessor
from voxgrove.datasets import load_brats, load_decathlon, make_gliomas
from voxgrove.sarf._atlas.priors import load_atlas

sitk = pytest.importorskip("SimpleITK")
pytest.importorskip("nilearn")

PREPROCESSOR = Preprocessor(3, ("T1",), (1, 1, 1), has_geometry=True, scalings=(None,))
SHAPE, AFFINE = (90, 84, 62), from_matvec(np.diag([-2.5, 3, 3.5]), [130, -150, -80])
LANDMARKS = np.array([[50, 0, 0], [-50, -40, 20], [0, 50, 10], [0, -80, 0], [0, -20, 60]])


def preprocess(case):
    return Preprocessor.fit([case], None).load_case(case, "case 7")


def get_real_data_directory(name):
    directory = Path(os.environ.get("VOXGROVE_DATA", ""), name)
    if "VOXGROVE_DATA" not in os.environ or not directory.exists():
        pytest.skip(f"VOXGROVE_DATA is not set, or has no {name}")
    return directory


def make_transform(degrees):
    rotation = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    return from_matvec(rotation * [0.88, 0.97, 0.92], [25, -12, 18])


def make_head(atlas, transform, brightness=(9, 6, 2), has_skull=False):
    """Render the atlas's tissues under `transform`, and add a tumor."""
    to_maps = np.linalg.inv(transform @ atlas.affine) @ AFFINE
    tissues = [
        ndimage.affine_transform(tissue, to_maps, output_shape=SHAPE, order=1)
        for tissue in np.moveaxis(atlas.maps.astype(np.float32), 3, 0)
    ]
    brain = sum(tissues) > 0.5
    image = np.stack(tissues, axis=3) @ brightness / np.maximum(sum(tissues), 0.5)
    image[28:40, 40:52, 30:40] = 12
    noise = np.random.default_rng(0).normal(0, 0.3, SHAPE)
    if not has_skull:
        return Volume(brain * (image + noise), affine=AFFINE)
    depth = ndimage.distance_transform_edt(~brain, (2.5, 3, 3.5))
    head = np.select([brain, depth < 7, depth < 14], [image, 1, 11])
    return Volume(np.abs(head + noise), affine=AFFINE)


def compute_error_mm(actual, expected):
    return np.linalg.norm(apply_affine(actual - expected, LANDMARKS), axis=1).max()


@pytest.fixture(scope="module")
def mni():
    return load_atlas("mni152", PREPROCESSOR)


@pytest.fixture(scope="module")
def head_image(mni):
    return preprocess(make_head(mni, make_transform([10, -5, 8])))


def test_mni152_has_expected_tissue_at_landmarks(mni):
    centrum_semiovale, putamen, ventricle = [26, -12, 36], [26, 4, 0], [-8, 6, 16]
    cells = apply_affine(np.linalg.inv(mni.affine), [centrum_semiovale, putamen, ventricle])

    assert mni.names == ("white matter", "grey matter", "CSF")
    assert mni.maps[tuple(cells.round().astype(int).T)].argmax(axis=1).tolist() == [0, 1, 2]
    assert len(pickle.dumps(mni)) < 5e6


@pytest.mark.parametrize(
    ("degrees", "brightness", "has_skull"),
    [
        ((25, 0, 0), (9, 6, 2), False),
        ((-14, 14, -14), (3, 5, 10), False),
        ((0, -25, 0), (5, 7, 1), False),
        ((12, -8, 15), (9, 6, 2), True),
    ],
)
def test_register_recovers_known_transform(mni, degrees, brightness, has_skull):
    actual = mni.register(
        preprocess(make_head(mni, make_transform(degrees), brightness, has_skull))
    )
    assert compute_error_mm(actual, make_transform(degrees)) < 3


def test_register_is_deterministic_and_restores_thread_count(mni, head_image):
    before = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
    expected = mni.register(head_image)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(3)
    try:
        with ThreadPoolExecutor(3) as executor:
            transforms = list(
                executor.map(pickle.loads(pickle.dumps(mni)).register, [head_image] * 6)
            )
        assert sitk.ProcessObject.GetGlobalDefaultNumberOfThreads() == 3
    finally:
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(before)
    np.testing.assert_array_equal(transforms, [expected] * 6)


def test_interpolate_priors_matches_scipy(mni, head_image):
    transform = make_transform([10, -5, 8])
    priors = mni.interpolate_priors(head_image, transform)
    to_maps = np.linalg.inv(transform @ mni.affine) @ head_image.affine

    assert priors.dtype == np.float32
    assert priors.flags.c_contiguous
    for k, tissue in enumerate(np.moveaxis(mni.maps.astype(np.float32), 3, 0)):
        expected = ndimage.affine_transform(
            tissue, to_maps, output_shape=head_image.mask.shape, order=1
        )
        np.testing.assert_allclose(priors[..., k], expected, atol=1e-3)


def test_custom_atlas_needs_no_files_and_accepts_priors_on_any_grid(mni, head_image, tmp_path):
    path = tmp_path / "template.nii"
    nib.Nifti1Image(make_head(mni, make_transform([0, 0, 0])).array, AFFINE).to_filename(path)
    white = Volume(
        255 * mni.maps[..., 0].astype(float), affine=make_transform([0, 0, 0]) @ mni.affine
    )
    atlas = load_atlas({"template": path, "priors": {"white": white}}, PREPROCESSOR)
    path.unlink()

    priors, expected = (
        atlas.interpolate_priors(head_image, atlas.register(head_image)),
        mni.interpolate_priors(head_image, make_transform([10, -5, 8])),
    )
    assert atlas.names == ("white",)
    assert np.abs(priors[..., 0] - expected[..., 0])[head_image.mask].mean() < 0.08


def test_register_succeeds_on_phantoms(mni):
    for case in make_gliomas(4, random_state=0).images:
        head_image = preprocess(case)
        assert (
            mni.interpolate_priors(head_image, mni.register(head_image))
            .sum(axis=3)[head_image.mask]
            .mean()
            > 0.8
        )


@pytest.mark.parametrize(
    ("shape", "margin", "reason"),
    [
        ((40, 45, 40), 0, "correlation ratio is"),
        ((9, 12, 9), 0, "of the template's volume"),
        ((1, 200, 200), 0, ""),
        ((28, 28, 28), 3, "correlation ratio is"),
    ],
)
def test_register_on_noise_raises_with_case_name(mni, shape, margin, reason):
    noise = np.pad(np.random.default_rng(0).normal(9, 1, shape), margin)
    with pytest.raises(ValueError, match=f"atlas to case 7: .*{reason}.*atlas=None"):
        mni.register(preprocess(Volume(noise, 4.0)))


def test_register_on_different_mask_shape_raises(mni):
    x, y, z = np.indices((50, 50, 24)) - np.reshape([25, 25, 12], (3, 1, 1, 1))
    ring = (np.hypot(x, y) - 14) ** 2 + z**2 < 64
    with pytest.raises(ValueError, match=r"case 7: (the masks|the scaling)"):
        mni.register(preprocess(Volume(ring * (40 + x), 4.0)))


def test_register_on_constant_case_raises(mni):
    with pytest.warns(UserWarning, match="is a constant image"):
        constant = preprocess(Volume(np.zeros((4, 5, 6)), 1.0))
    with pytest.raises(ValueError, match="case 7: the case is constant"):
        mni.register(constant)


RAMP = Volume(np.arange(120.0).reshape(4, 5, 6), 1.0)
DISJOINT_RAMP = Volume(RAMP.array, affine=from_matvec(np.eye(3), [99, 0, 0]))


@pytest.mark.parametrize(
    ("atlas", "message"),
    [
        ("mni", "got 'mni'"),
        (np.zeros((2, 2, 2)), "got a ndarray"),
        ({"template": RAMP}, "the keys"),
        ({"template": RAMP, "priors": [RAMP]}, "not a dict"),
        ({"template": RAMP.array, "priors": {"a": RAMP}}, "template is an array without an affine"),
        ({"template": Volume(np.ones((4, 5, 6, 2)), 1.0), "priors": {"a": RAMP}}, "one channel"),
        (
            {"template": RAMP, "priors": {"a": DISJOINT_RAMP}},
            "prior 'a' is 0 on the whole template grid",
        ),
    ],
)
def test_load_atlas_rejects_malformed_atlas(atlas, message):
    with pytest.raises(ValueError, match=message):
        load_atlas(atlas, PREPROCESSOR)


@pytest.mark.parametrize(
    ("change", "message"), [({"n_dims": 2}, "3D cases"), ({"has_geometry": False}, "Volume")]
)
def test_load_atlas_rejects_incompatible_cases(change, message):
    with pytest.raises(ValueError, match=message):
        load_atlas("mni152", replace(PREPROCESSOR, **change))


@pytest.mark.parametrize("package", ["SimpleITK", "nilearn"])
def test_load_atlas_without_extra_names_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'{package}.*pip install "voxgrove\[atlas\]"'):
        load_atlas("mni152", PREPROCESSOR)


def test_import_does_not_load_optional_dependencies():
    code = "import sys, voxgrove.sarf; print({'SimpleITK', 'nilearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_priors_cover_real_brain(mni):
    head_image = preprocess(load_brats(get_real_data_directory("brats2018")).images[0])
    assert (
        mni.interpolate_priors(head_image, mni.register(head_image))
        .sum(axis=3)[head_image.mask]
        .mean()
        > 0.9
    )


def test_register_on_hippocampus_crop_raises(mni):
    head_image = preprocess(load_decathlon(get_real_data_directory("Task04_Hippocampus")).images[0])
    with pytest.raises(ValueError, match=r"case 7: .* of the template's volume"):
        mni.register(head_image)
