"""Anatomical priors: maps in the space of a template that is registered to each case."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray

from voxgrove._imaging import PreprocessedImage, Preprocessor, Volume, compute_bounding_box
from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid
from voxgrove._imaging.image import Image
from voxgrove._utils.validation import require_extra
from voxgrove.sarf._atlas.registration import RegistrationImage, register_template
from voxgrove.sarf._features.pyramid import FeatureGrid, average_pool, compute_downsampling_factors


@dataclass(frozen=True, eq=False, repr=False)
class Atlas:
    """A template and its priors, held in memory with no reference to their files.

    Attributes
    ----------
    names : tuple of str
        One per prior.
    maps : float16 ndarray of shape (x, y, z, n_priors)
        The zero-padded priors. The spacing is 2 mm for a human brain.
    affine : ndarray of shape (4, 4)
        Maps indices of `maps` to the template's world coordinates in mm.
    """

    names: tuple[str, ...]
    template: RegistrationImage
    maps: NDArray[np.float16]
    affine: NDArray[np.float64]

    def register(self, image: PreprocessedImage) -> NDArray[np.float64]:
        """Return the affine (4, 4) from the template's world space to the image's.

        Raises ValueError if the registration fails or its result is implausible.
        """
        require_extra("SimpleITK", "atlas", "The atlas")  # the model may be from another machine
        return register_template(self.template, image)

    def interpolate_priors(
        self, image: PreprocessedImage, transform: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return the priors on the grid of `image`: shape (x, y, z, n_priors).

        `transform` is the result of `register`. Outside the atlas, the priors are 0.
        """
        grid = FeatureGrid(self.maps.astype(np.float32))
        to_maps = np.linalg.solve(transform @ self.affine, image.affine)
        first_plane = np.indices((1, *image.mask.shape[1:])).reshape(3, -1).T
        positions = np.ascontiguousarray(apply_affine(to_maps, first_plane), dtype=np.float32)
        priors = np.empty((*image.mask.shape, len(self.names)), dtype=np.float32)
        for x, plane in enumerate(priors):
            shift = (x * to_maps[:3, 0]).astype(np.float32)
            plane[:] = grid.interpolate(positions, shift=shift).reshape(plane.shape)
        return priors


def load_atlas(atlas: Any, preprocessor: Preprocessor) -> Atlas:
    """Validate the parameter `atlas` against the cases' `preprocessor`, and read its images.

    `atlas` is "mni152", the `Atlas` of a loaded model, or a dict with a "template" image and
    "priors", a dict of images by name. Priors may have any grid in the template's world space. A
    prior that exceeds 1 is divided by its maximum.
    """
    is_mni = isinstance(atlas, str) and atlas == "mni152"
    if not (is_mni or isinstance(atlas, Atlas)):
        _check_atlas_dict(atlas)
    if preprocessor.n_dims != 3:
        raise ValueError("atlas requires 3D cases, but X is 2D. Pass atlas=None.")
    if not preprocessor.has_geometry:
        raise ValueError(
            "atlas requires spacing and orientation, but X holds arrays without an affine. Pass "
            "paths, nibabel images or voxgrove.Volume(array, affine=...), or atlas=None."
        )
    require_extra("SimpleITK", "atlas", "The atlas")
    if is_mni:
        require_extra("nilearn", "atlas", "The atlas")
        return _load_mni152()
    return atlas if isinstance(atlas, Atlas) else _read_atlas(atlas["template"], atlas["priors"])


def _check_atlas_dict(atlas: Any) -> None:
    if not isinstance(atlas, Mapping):
        received = repr(atlas) if isinstance(atlas, str) else f"a {type(atlas).__name__}"
    elif set(atlas) != {"template", "priors"}:
        received = f"a dict with the keys {list(atlas)}"
    elif not isinstance(atlas["priors"], Mapping) or not atlas["priors"]:
        received = '"priors" that are empty or not a dict'
    else:
        return
    expected = 'None, "mni152" or a dict {"template": image, "priors": {name: image, ...}}'
    raise ValueError(f"atlas must be {expected}; got {received}.")


@cache
def _load_mni152() -> Atlas:
    """Read the skull-stripped T1 template and the tissue maps that nilearn's wheel contains."""
    from nilearn import datasets

    template = datasets.load_mni152_template()
    brain = np.asarray(datasets.load_mni152_brain_mask().dataobj, dtype=np.float32)
    white = np.asarray(datasets.load_mni152_wm_template().dataobj, dtype=np.float32)
    gray = np.asarray(datasets.load_mni152_gm_template().dataobj, dtype=np.float32)
    tissues = {"white matter": white, "grey matter": gray, "CSF": (brain - white - gray).clip(0)}
    priors = {name: Volume(tissue, affine=template.affine) for name, tissue in tissues.items()}
    return _read_atlas(template, priors)


def _read_atlas(source: Any, priors: Mapping[Any, Any]) -> Atlas:
    name = "the atlas template"
    image = _open_image(source, name)
    grid = image.grid
    preprocessor = Preprocessor(3, ("template",), tuple(grid.spacing), True, scalings=(None,))
    preprocessed = preprocessor.load_case(source, name)
    if not preprocessed.intensities.any():
        raise ValueError(f"{image.name} is constant, so it cannot be registered.")
    template = RegistrationImage.from_image(preprocessed)

    factors = compute_downsampling_factors(template.size / 60, grid.spacing, grid.shape)
    maps = np.concatenate([_read_prior(p, str(key), grid, factors) for key, p in priors.items()], 3)
    box = compute_bounding_box(np.any(maps, axis=3))
    assert box is not None  # no prior is empty
    first_cell = np.array([bounds.start - 1 for bounds in box])
    maps = np.ascontiguousarray(np.pad(maps[box], [(1, 1)] * 3 + [(0, 0)]), dtype=np.float16)
    affine = grid.affine @ from_matvec(np.diag(1.0 * factors), (first_cell + 0.5) * factors - 0.5)
    return Atlas(tuple(map(str, priors)), template, maps, affine)


def _read_prior(
    source: Any, name: str, template_grid: CanonicalGrid, factors: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Resample a prior to `template_grid`, and downsample it by `factors`: shape (x, y, z, 1)."""
    image = _open_image(source, f"the atlas prior {name!r}")
    values = template_grid.resample_from(image.grid.orient(image.read()), image.grid)
    values = np.where(np.isfinite(values), values, 0).astype(np.float32, order="C")
    if not values.any():
        raise ValueError(
            f"{image.name} is 0 on the whole template grid. Both must be in the same world space."
        )
    values /= max(1, np.abs(values).max())
    return average_pool(values, factors).values


def _open_image(source: Any, name: str) -> Image:
    image = Image.open(source, name, n_dims=3)
    if image.affine is None:
        raise ValueError(
            f"{image.name} is an array without an affine. Pass a path, a nibabel image or "
            "voxgrove.Volume(array, affine=...)."
        )
    if image.n_channels != 1:
        raise ValueError(f"{image.name} must have one channel; got {image.n_channels}.")
    return image
