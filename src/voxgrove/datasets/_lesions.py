"""Phantoms of crops around benign and malignant lesions."""

from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch, check_scalar

from voxgrove._utils.seeding import RandomStateLike, spawn_generators
from voxgrove._utils.validation import check_choice
from voxgrove.datasets._bunch import Dataset
from voxgrove.datasets._random_fields import apply_ramp, sample_field

_CROPS_PER_PATIENT = 3


def make_lesions(
    n_samples: int = 300, size: int = 28, n_dims: int = 2, random_state: RandomStateLike = None
) -> Bunch:
    """Generate crops around lesions of two classes, three from each patient.

    Malignant lesions have, on average, a more irregular margin and a more heterogeneous texture;
    the classes overlap slightly. Size, contrast and brightness are independent of the class. The
    crops of a patient have one class and are correlated, so unbiased evaluation requires `groups`.

    Parameters
    ----------
    n_samples : int
    size : int
        The edge length of a crop in pixels; at least 8.
    n_dims : {2, 3}
    random_state : int, RandomState or None

    Returns
    -------
    Bunch
        images : float32 ndarray of shape (n_samples, size, size[, size])
        labels : int ndarray of shape (n_samples,). 0 is benign, 1 malignant; patients alternate.
        groups : int ndarray of shape (n_samples,), the patient ID of each crop
    """
    check_scalar(n_samples, "n_samples", Integral, min_val=1)
    check_scalar(size, "size", Integral, min_val=8)
    check_choice(n_dims, "n_dims", (2, 3))
    groups = np.arange(n_samples) // _CROPS_PER_PATIENT
    patients = [
        _generate_crops(rng, (size,) * n_dims, is_malignant=patient % 2 == 1)
        for patient, rng in enumerate(spawn_generators(random_state, groups[-1] + 1))
    ]
    return Dataset(images=np.concatenate(patients)[:n_samples], labels=groups % 2, groups=groups)


def _generate_crops(
    rng: np.random.Generator, shape: tuple[int, ...], is_malignant: bool
) -> NDArray[np.float32]:
    """Generate the crops of one patient. Lengths are in units of half the crop's edge length."""
    axes = np.ix_(*(np.linspace(-1, 1, length) for length in shape))

    def sample_noise(sigma: float) -> NDArray[np.float32]:
        return sample_field(rng, shape, max(sigma * shape[0] / 2, 0.6))

    irregularity, heterogeneity = np.clip(rng.normal(0.75 if is_malignant else 0.25, 0.17, 2), 0, 1)
    radii = rng.uniform(0.38, 0.62) * rng.uniform(0.85, 1.15, len(shape))
    contrast, baseline = rng.uniform(0.35, 0.6), rng.uniform(0.15, 0.35)
    background, lobes = sample_noise(0.25), sample_noise(0.4)

    crops = np.empty((_CROPS_PER_PATIENT, *shape), dtype=np.float32)
    for crop in crops:
        offsets = zip(axes, rng.normal(0, 0.06, len(shape)), radii, strict=True)
        level_set = 1 - np.sqrt(sum(((axis - center) / r) ** 2 for axis, center, r in offsets))
        level_set = level_set + 0.08 * lobes + 0.22 * irregularity * sample_noise(0.08)
        intensity = contrast * (1 + 0.3 * heterogeneity * sample_noise(0.08))
        lesion = apply_ramp(level_set, 0.2) * intensity
        crop[:] = baseline + 0.05 * background + lesion + rng.normal(0, 0.04, shape)
    return crops
