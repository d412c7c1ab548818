"""Affine registration of a template to an image of unknown contrast, with SimpleITK.

If both show the same organ on a constant background, as after skull stripping, their masks are
registered first, which is robust to contrast and tumors. Otherwise a seeded random search locates
the template. Mutual information with the most similar channel then refines the transform.

All steps use each image's *normalized space*: its preprocessed axes, with the origin at its
centroid and about the template's radius as the unit. There, all parameters have similar scales.
"""

import threading
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, gaussian_filter
from scipy.spatial.transform import Rotation

from voxgrove._imaging import PreprocessedImage
from voxgrove.sarf._features.pyramid import FeatureGrid, average_pool, compute_downsampling_factors

_N_CELLS_PER_AXIS = 30  # across the template, which gives 4 mm cells for a human brain
_UNIT_FRACTION = 0.4  # the unit of normalized space, as a fraction of the template's size
_N_BINS = 16
_PADDING = 4  # cells of zeros around a RegistrationImage
_MIN_SCALING, _MAX_SCALING = 0.5, 1.5  # of a valid transform, in any direction
_MIN_DICE = 0.85
_MIN_CORRELATION_RATIO = 0.25
_ITK_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class RegistrationImage:
    """An image that is downsampled for registration.

    Attributes
    ----------
    maps : float32 ndarray of shape (x, y, z, 1 + n_channels)
        The mask fraction of each cell, then the channels in [0, 1], with a background of 0.
    spacing, origin : ndarray of shape (3,)
        The cell size and the position of the first cell, in normalized space.
    to_world : ndarray of shape (4, 4)
        Maps normalized space to world coordinates in mm.
    size : float
        The cube root of the mask's volume, in mm.
    has_foreground_mask : bool
        Whether the mask delimits the subject rather than the field of view.
    """

    maps: NDArray[np.float32]
    spacing: NDArray[np.float64]
    origin: NDArray[np.float64]
    to_world: NDArray[np.float64]
    size: float
    has_foreground_mask: bool

    @classmethod
    def from_image(cls, image: PreprocessedImage, template_size: float | None = None) -> Self:
        """Downsample a non-constant image. `template_size`, in mm, defaults to its own size."""
        n_voxels, shape = np.count_nonzero(image.mask), image.mask.shape
        size = float(np.cbrt(n_voxels * image.spacing.prod()))
        template_size = template_size or size
        factors = compute_downsampling_factors(
            template_size / _N_CELLS_PER_AXIS, image.spacing, shape
        )
        fraction = average_pool(image.mask[..., None].astype(np.float32), factors).values
        channels = average_pool(image.intensities, factors).values
        is_tissue = fraction[..., 0] >= fraction.max() / 2
        low, high = np.quantile(channels[is_tissue] / fraction[is_tissue], [0.01, 0.99], axis=0)
        channels = np.clip((channels - low * fraction) / np.maximum(high - low, 1e-6), 0, 1)
        maps = np.concatenate([fraction, channels], axis=3, dtype=np.float32)
        maps = np.pad(maps, [(_PADDING, _PADDING)] * 3 + [(0, 0)])

        has_mask = bool(n_voxels < 0.8 * image.mask.size)
        weights = maps[..., 0] if has_mask else maps[..., 1:].sum(axis=3) + 1e-6 * maps[..., 0]
        center_cell = np.average(np.argwhere(weights), axis=0, weights=weights[weights != 0])
        center_voxel = (center_cell - _PADDING + 0.5) * factors - 0.5
        voxel_size = image.spacing / (_UNIT_FRACTION * template_size)
        to_world = image.affine @ from_matvec(np.diag(1 / voxel_size), center_voxel)
        spacing = factors * voxel_size
        return cls(maps, spacing, -center_cell * spacing, to_world, size, has_mask)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The cells that are mostly foreground."""
        return self.maps[..., 0] >= 0.5

    @property
    def metric_mask(self) -> NDArray[np.bool_]:
        """The cells whose intensities are compared: `mask`, and any adjacent background."""
        return binary_dilation(self.mask) if self.has_foreground_mask else self.mask

    def sample_points(self, mask: NDArray[np.bool_], n_points: int) -> NDArray[np.float64]:
        """Sample up to `n_points` cells of `mask`: shape (n, 3), in normalized space."""
        cells = np.argwhere(mask)
        cells = cells[np.random.default_rng(0).permutation(len(cells))[:n_points]]
        return cells * self.spacing + self.origin

    def interpolate(self, points: NDArray[np.float64]) -> NDArray[np.float32]:
        """Interpolate all maps at `points` (n, 3) in normalized space."""
        cells = np.ascontiguousarray((points - self.origin) / self.spacing, dtype=np.float32)
        return FeatureGrid(self.maps).interpolate(cells)


def register_template(template: RegistrationImage, image: PreprocessedImage) -> NDArray[np.float64]:
    """Estimate and validate the affine (4, 4) from the template's world space to the image's."""

    def create_error(reason: str) -> ValueError:
        return ValueError(
            f"Cannot register the atlas to {image.name}: {reason}. Check that the case contains "
            'the whole anatomy of the template (for "mni152" a whole brain, preferably '
            "skull-stripped), and that its spacing and orientation are correct. For other anatomy, "
            "pass atlas=None or a custom atlas."
        )

    if not image.intensities.any():
        raise create_error("the case is constant")
    target = RegistrationImage.from_image(image, template.size)
    if target.size < _MIN_SCALING * template.size:
        fraction, minimum = (target.size / template.size) ** 3, _MIN_SCALING**3
        raise create_error(
            f"it has {fraction:.1%} of the template's volume; expected at least {minimum:.1%}"
        )

    # A mask that is much larger than the template's includes other structures, such as the skull.
    use_masks = template.has_foreground_mask and target.has_foreground_mask
    use_masks = use_masks and target.size < 1.12 * template.size
    try:
        affine = (_register_masks if use_masks else _search_initial_pose)(template, target)
        affine = _register_intensities(template, target, affine, use_masks)
    except RuntimeError as error:
        raise create_error("the optimizer moved the template out of the field of view") from error

    high, _, low = np.linalg.svdvals(affine[:3, :3])
    if low < _MIN_SCALING or high > _MAX_SCALING:
        expected = f"{_MIN_SCALING} to {_MAX_SCALING}"
        raise create_error(f"the scaling is {low:.2f} to {high:.2f}; expected {expected}")
    if use_masks and (dice := _estimate_mask_dice(template, target, affine)) < _MIN_DICE:
        raise create_error(f"the masks have a Dice score of {dice:.2f}; expected >= {_MIN_DICE}")
    if not use_masks:
        ratio = _compute_correlation_ratios(template, target, affine[None]).max()
        if ratio < _MIN_CORRELATION_RATIO:
            expected = f">= {_MIN_CORRELATION_RATIO}"
            raise create_error(f"the correlation ratio is {ratio:.2f}; expected {expected}")
    return target.to_world @ affine @ np.linalg.inv(template.to_world)


def _estimate_mask_dice(
    template: RegistrationImage, target: RegistrationImage, affine: NDArray[np.float64]
) -> float:
    volume = np.linalg.det(affine) * template.size**3
    points = apply_affine(affine, template.sample_points(template.mask, 4000))
    overlap_fraction = np.mean(target.interpolate(points)[:, 0] >= 0.5)
    return float(2 * overlap_fraction * volume / (volume + target.size**3))


def _compute_correlation_ratios(
    template: RegistrationImage, target: RegistrationImage, affines: NDArray, n_points: int = 4000
) -> NDArray[np.float64]:
    """Return the fraction of each channel's variance that the template's intensity explains.

    This measure is valid for any contrast. `affines` has shape (n_affines, 4, 4), and the result
    has shape (n_affines, n_channels).
    """
    points = template.sample_points(template.metric_mask, n_points)
    n_bins = min(_N_BINS, len(points))
    order = np.argsort(template.interpolate(points)[:, 1], kind="stable")
    points = points[order[: len(points) // n_bins * n_bins]]  # consecutive bins of equal size
    transformed = points @ affines[:, :3, :3].mT + affines[:, None, :3, 3]
    values = target.interpolate(transformed.reshape(-1, 3)).T[1:]
    values = np.ascontiguousarray(values).reshape(len(values), len(affines), n_bins, -1)
    return (values.mean(axis=3).var(axis=2) / (values.var(axis=(2, 3)) + 1e-6)).T


def _search_initial_pose(template: RegistrationImage, target: RegistrationImage) -> NDArray:
    """Locate the template in a larger field of view, by sampling around the best poses so far."""
    rng = np.random.default_rng(0)
    # A pose is a rotation vector, a translation and a scale. The neck lowers the head's centroid.
    poses = np.array([[0, 0, 0, 0, 0, 0.25, 0.93]])
    std = np.array([0.3, 0.25, 0.25, 0.1, 0.2, 0.25, 0.05])
    for n_poses, n_best in ((3000, 100), (1500, 50), (800, 20), (400, 10), (200, 3), (100, 1)):
        candidates = np.resize(poses, (n_poses, 7)) + rng.normal(0, std, (n_poses, 7))
        poses = np.vstack([poses, candidates])
        affines = np.tile(np.eye(4), (len(poses), 1, 1))
        affines[:, :3, :3] = Rotation.from_rotvec(poses[:, :3]).as_matrix() * poses[:, 6:, None]
        affines[:, :3, 3] = poses[:, 3:6]
        scores = _compute_correlation_ratios(template, target, affines, 480).max(axis=1)
        order = np.argsort(-scores, kind="stable")
        poses, std = poses[order[:n_best]], 0.6 * std
    return affines[order[0]]


def _register_masks(template: RegistrationImage, target: RegistrationImage) -> NDArray:
    """Fit rotation, translation and three scales. With shear, an ellipsoid's pose is ambiguous."""
    import SimpleITK as sitk

    fixed, moving = (gaussian_filter(image.maps[..., 0], 1.2) for image in (template, target))
    transform = sitk.ScaleVersor3DTransform()
    transform.SetScale([target.size / template.size] * 3)
    boundary = (fixed > 0.2) & (fixed < 0.8)
    method = _create_registration_method(template, boundary, n_points=1000, step=0.08)
    method.SetMetricAsMeanSquares()
    return _run_optimizer(method, transform, _to_itk(template, fixed), _to_itk(target, moving))


def _register_intensities(
    template: RegistrationImage, target: RegistrationImage, affine: NDArray, use_masks: bool
) -> NDArray[np.float64]:
    """Refine `affine` by the mutual information of the template and the most similar channel."""
    import SimpleITK as sitk

    channel = 1 + _compute_correlation_ratios(template, target, affine[None]).argmax()
    fixed, moving = template.maps[..., 1], target.maps[..., channel]
    if use_masks:  # give the background a distinct intensity, so that the masks stay aligned
        fixed, moving = fixed + template.maps[..., 0], moving + target.maps[..., 0]
    transform = sitk.AffineTransform(affine[:3, :3].ravel().tolist(), affine[:3, 3].tolist())
    method = _create_registration_method(template, template.metric_mask, n_points=3000, step=0.02)
    method.SetMetricAsMattesMutualInformation(2 * _N_BINS)
    return _run_optimizer(method, transform, _to_itk(template, fixed), _to_itk(target, moving))


def _create_registration_method(
    template: RegistrationImage, mask: NDArray[np.bool_], n_points: int, step: float
) -> Any:
    """Configure seeded gradient descent, with an initial `step`, on about `n_points` of `mask`."""
    import SimpleITK as sitk

    method = sitk.ImageRegistrationMethod()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetMetricFixedMask(_to_itk(template, mask.astype(np.uint8)))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, n_points / np.count_nonzero(mask)), seed=1)
    # Gradients at the sampled points are cheaper than gradient images.
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetOptimizerAsRegularStepGradientDescent(
        learningRate=step,
        minStep=0.002,
        numberOfIterations=80,
        relaxationFactor=0.7,
        gradientMagnitudeTolerance=1e-12,
    )
    return method


def _run_optimizer(method: Any, transform: Any, fixed: Any, moving: Any) -> NDArray[np.float64]:
    """Run `method` from `transform`, and return the result as a matrix of shape (4, 4).

    ITK's sums depend on its thread count, and its internal filters use the global default, so that
    is set to 1. The lock prevents one caller from restoring it while another is running.
    """
    from SimpleITK import ProcessObject

    method.SetInitialTransform(transform, inPlace=True)
    method.SetNumberOfThreads(1)  # its constructor copied the global default
    with _ITK_LOCK:
        previous_n_threads = ProcessObject.GetGlobalDefaultNumberOfThreads()
        ProcessObject.SetGlobalDefaultNumberOfThreads(1)
        try:
            method.Execute(fixed, moving)
        finally:
            ProcessObject.SetGlobalDefaultNumberOfThreads(previous_n_threads)
    return from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), transform.GetTranslation())


def _to_itk(reference: RegistrationImage, values: NDArray) -> Any:
    """Convert `values`, one per cell of `reference`, to an ITK image in normalized space."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(np.ascontiguousarray(values.T))  # ITK's x is NumPy's last axis
    image.SetSpacing(reference.spacing.tolist())
    image.SetOrigin(reference.origin.tolist())
    return image
