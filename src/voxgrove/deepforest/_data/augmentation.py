"""Random image transforms, which are presampled on the host and applied on the device."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample


@dataclass(frozen=True)
class Augmentation:
    """The ranges of the random transforms. Each amount is sampled uniformly, with either sign.

    The defaults preserve intensity, laterality and approximate size, which may determine the label.

    Parameters
    ----------
    shift : float, default=0.08
        Along each axis, as a fraction of its length.
    rotation : float, default=10
        In each plane of two axes, in degrees. The angle is multiplied by the plane's aspect ratio
        (shorter to longer axis), so that a thin volume is not rotated out of the field of view.
    zoom : float, default=0.08
        Along each axis, as the logarithm of the factor.
    mirror : tuple of int, default=()
        The spatial axes, counted from 0, along which half of the images are flipped.
    intensity : float, default=0
        An offset, in standard deviations of the training set, and the logarithm of a gain.
    noise : float, default=2
        For flat data and a backbone's features, as their only augmentation: Gaussian noise of
        ``noise * sqrt(n_features / n_samples)`` standard deviations, and at most `noise`.
    """

    shift: float = 0.08
    rotation: float = 10.0
    zoom: float = 0.08
    mirror: tuple[int, ...] = ()
    intensity: float = 0.0
    noise: float = 2.0

    def check(self, n_dims: int) -> None:
        """Raise ValueError if a parameter is invalid for images with `n_dims` spatial axes."""
        limits = {"shift": 1, "rotation": 180, "zoom": 1, "intensity": 3, "noise": 100}
        for name, limit in limits.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= limit):
                raise ValueError(f"{name} must be a number from 0 to {limit}; got {value!r}.")
        if not isinstance(self.mirror, tuple | list) or not set(self.mirror) <= set(range(n_dims)):
            raise ValueError(
                f"mirror must be a tuple of axes in [0, {n_dims}); got {self.mirror!r}."
            )

    def draw(
        self, n_images: int, sides: tuple[int, ...], rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Sample one random transform per image, for images of the spatial shape `sides`.

        Returns
        -------
        affines : Tensor of shape (n_images, n_dims, n_dims + 1), float32
        intensities : Tensor of shape (n_images, 2), float32
            The logarithm of the gain, and the offset.
        """
        n_dims = len(sides)
        aspect_ratios = np.divide.outer(sides, sides)
        limits = np.triu(
            np.radians(self.rotation) * np.minimum(aspect_ratios, aspect_ratios.T), k=1
        )
        angles = rng.uniform(-1, 1, (n_images, n_dims, n_dims)) * limits
        rotations = torch.linalg.matrix_exp(torch.from_numpy(angles - angles.mT)).numpy()
        scales = np.exp(rng.uniform(-1, 1, (n_images, 1, n_dims)) * self.zoom)
        scales[..., list(self.mirror)] *= rng.choice([-1, 1], (n_images, 1, len(self.mirror)))
        shifts = rng.uniform(-2, 2, (n_images, n_dims, 1)) * self.shift
        # torch's coordinates span [-1, 1] on every axis, and are listed in reverse axis order.
        linear = rotations * scales * aspect_ratios.T
        affines = np.concatenate((linear[:, ::-1, ::-1], shifts), axis=2)
        intensities = rng.uniform(-1, 1, (n_images, 2)) * self.intensity
        return torch.from_numpy(affines).float(), torch.from_numpy(intensities).float()


def apply_transforms(images: Tensor, affines: Tensor, intensities: Tensor) -> Tensor:
    """Apply the result of `Augmentation.draw` to (n_images, n_channels, *spatial_shape)."""
    grid = affine_grid(affines, list(images.shape), align_corners=False)
    # Linear interpolation would smooth the noise, so that training and test images would differ.
    warped = grid_sample(images, grid, "nearest", padding_mode="border", align_corners=False)
    log_gain, offset = intensities.T.reshape(2, -1, *[1] * (images.ndim - 1))
    return warped.mul_(log_gain.exp()).add_(offset)
