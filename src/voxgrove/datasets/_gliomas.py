"""Phantoms of brain MRI with a glioma."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Bunch, check_scalar

from voxgrove._imaging import Volume
from voxgrove._utils.seeding import RandomStateLike, spawn_generators
from voxgrove.datasets._bunch import Dataset
from voxgrove.datasets._layouts.brats import CHANNELS, get_label_metadata
from voxgrove.datasets._random_fields import apply_ramp, sample_field

# Relative intensity in T1, contrast-enhanced T1, T2 and FLAIR. Each tumor tissue has a healthy
# tissue of similar intensity, from which it differs only in shape, location and context.
_TISSUES = {
    "white matter": (1.0, 1.0, 0.8, 0.9),
    "gray matter": (0.78, 0.82, 1.1, 1.15),
    "fluid": (0.35, 0.38, 1.9, 0.45),
    "white matter spots": (0.82, 0.84, 1.4, 1.5),
    "vessels": (0.8, 1.65, 1.2, 1.3),
    "edema": (0.82, 0.84, 1.4, 1.45),
    "enhancing": (0.76, 1.55, 1.3, 1.35),
    "necrosis": (0.5, 0.55, 1.8, 0.85),
}


def make_gliomas(
    n_cases: int = 12,
    shape: Sequence[int] = (64, 76, 56),
    spacing: ArrayLike = 2.0,
    random_state: RandomStateLike = None,
) -> Bunch:
    """Generate skull-stripped brains with a tumor, in four channels and labeled as in BraTS.

    The healthy tissues are roughly mirror-symmetric, and include spots and vessels as bright as
    the tumor. Each channel has independent contrast, gain, bias field and noise. No intensity
    threshold can segment the tumor.

    Parameters
    ----------
    n_cases : int
    shape : sequence of 3 ints
        The voxel counts along the right, anterior and superior axes; at least 8 each. The brain is
        scaled to fill most of the volume.
    spacing : float or sequence of 3 floats
        The voxel size in mm.
    random_state : int, RandomState or None

    Returns
    -------
    Bunch
        images : list of float32 Volumes of shape (x, y, z, 4), which are 0 outside the brain
        labels : list of uint8 Volumes of shape (x, y, z), with the values 0, 1, 2 and 4
        names, channels, label_names, regions : as from `load_brats`
    """
    check_scalar(n_cases, "n_cases", Integral, min_val=1)
    if np.shape(shape) != (3,) or not all(isinstance(n, Integral) and n >= 8 for n in shape):
        raise ValueError(f"shape must be three integers of at least 8; got {shape!r}.")
    sizes = np.array(Volume(np.empty(shape), spacing).spacing)
    affine = from_matvec(np.diag(sizes), -sizes * (np.array(shape) - 1) / 2)
    cases = [_generate_case(rng, tuple(shape)) for rng in spawn_generators(random_state, n_cases)]
    return Dataset(
        images=[Volume(image, affine=affine) for image, _ in cases],
        labels=[Volume(labels, affine=affine) for _, labels in cases],
        names=[f"glioma_{index:03d}" for index in range(n_cases)],
        channels=list(CHANNELS),
        **get_label_metadata(2017),
    )


def _generate_case(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[NDArray, NDArray]:
    """Generate an image and its labels. Lengths are in brain radii; the midline is at x = 0."""
    radii = np.array(shape) / 2 * rng.uniform(0.8, 0.9, 3)  # in voxels
    axes = [np.arange(n) - (n - 1) / 2 for n in shape]
    x, y, z = np.ix_(*((axis / r).astype(np.float32) for axis, r in zip(axes, radii, strict=True)))

    def sample_noise(sigma: float, symmetry: float = 0) -> NDArray[np.float32]:
        field = sample_field(rng, shape, np.maximum(sigma * radii, 0.7))
        return (field + symmetry * field[::-1]) / (1 + symmetry**2) ** 0.5 if symmetry else field

    depth = 1 - np.sqrt(x**2 + y**2 + z**2) + 0.015 * sample_noise(0.25, 0.9)
    brain = depth > 0
    folds, spots = sample_noise(0.06, 0.8), sample_noise(0.05, 0.7)
    ventricles = 1 - np.sqrt(((abs(x) - 0.14) / 0.1) ** 2 + (y / 0.42) ** 2 + (z / 0.17) ** 2)

    # The tumor consists of nested level sets around a point in one hemisphere.
    center = rng.uniform([0.25, -0.45, -0.3], [0.5, 0.45, 0.3]) * [rng.choice([-1, 1]), 1, 1]
    extent = rng.uniform(0.3, 0.45) * rng.uniform(0.8, 1.2, 3)
    offsets = zip((x, y, z), center.tolist(), extent.tolist(), strict=True)
    level_set = 1 - np.sqrt(sum(((axis - c) / r) ** 2 for axis, c, r in offsets))
    core_noise = sample_noise(0.1)
    edema = level_set + 0.13 * sample_noise(0.11) - 0.04 * folds
    core = np.minimum(level_set + 0.07 * core_noise - rng.uniform(0.25, 0.4), edema)
    necrosis = core - rng.uniform(0.2, 0.27) + 0.04 * spots
    labels = np.select([~brain, core <= 0, necrosis > 0], [0, 2 * (edema > 0), 1], 4)

    fractions = {
        "gray matter": apply_ramp(0.22 + 0.13 * folds - depth, 0.08),
        "fluid": apply_ramp(np.maximum(0.06 * folds - 0.02 - depth, 0.1 * ventricles), 0.04),
        "white matter spots": apply_ramp(np.minimum(spots - 1.4, 8 * (depth - 0.25)), 0.5),
        "vessels": apply_ramp(np.minimum(-spots - 1.4, 8 * (0.3 - depth)), 0.5),
        "edema": apply_ramp(edema, 0.25),
        "enhancing": apply_ramp(core, 0.1),
        "necrosis": apply_ramp(np.minimum(core, necrosis), 0.1),
    }
    means = {name: rng.normal(mean, 0.05).astype(np.float32) for name, mean in _TISSUES.items()}
    tissue = np.tile(means["white matter"][:, None], np.count_nonzero(brain))
    for name, fraction in fractions.items():  # alpha-blended in this order
        tissue += fraction[brain] * (means[name][:, None] - tissue)

    image = np.zeros((*shape, len(CHANNELS)), dtype=np.float32)
    for channel, values in enumerate(tissue):
        bias_field = np.exp(0.08 * sample_noise(0.6)[brain])
        measured = values * bias_field + rng.normal(0, 0.09, len(values))
        image[..., channel][brain] = rng.lognormal(6, 0.5) * np.maximum(measured, 0.01)
    return image, labels.astype(np.uint8)
