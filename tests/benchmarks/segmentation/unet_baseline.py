"""The baseline for DeepForestSegmenter: MONAI's U-Net, with standard training and a time budget.

It uses voxgrove's reader, orientation, spacing and foreground crop, so that both methods start from
the same grid. Normalization, sampling, augmentation, training and inference are its own.
"""

import time
from dataclasses import dataclass

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from torch.nn import functional

from tests.benchmarks.common import N_JOBS
from voxgrove._imaging import Preprocessor

LEARNING_RATE, WARMUP_FRACTION, WEIGHT_DECAY = 0.005, 0.03, 0.01
BATCH_SIZES = {2: 8, 3: 2}  # by the number of spatial axes of the network
MAX_3D_ANISOTROPY = 3
# The last decoder level of MONAI's UNet is only as wide as its output, so it outputs features to a
# 1 x 1 convolution. The initial bias of that convolution approximates the class prior.
N_OUTPUT_FEATURES, BACKGROUND_LOGIT = 8, 2.5


def upsample_to_labels(proba, factors, image, classes):
    """Interpolate `proba` (n_classes, x, y, z) by `factors`, and return the label map of `image`.

    `image` is a PreprocessedImage. Voxels outside its mask are background.
    """
    scale_factors = tuple(map(float, factors))
    scores = functional.interpolate(proba[None], scale_factor=scale_factors, mode="trilinear")
    scores = scores[0, :, *map(slice, image.mask.shape)].numpy() * image.mask
    return image.resample_argmax_to_original(scores, classes.astype(np.uint8), classes[0])


def compute_loss(logits, targets):
    """Return cross-entropy plus batch Dice loss. `targets` sum to 0 in unlabeled voxels."""
    log_proba, weights = logits.log_softmax(dim=1), targets.sum(dim=1, keepdim=True)
    cross_entropy = -(targets * log_proba).sum() / weights.sum().clamp(min=1)
    proba, targets, axes = log_proba[:, 1:].exp(), targets[:, 1:], (0, 2, 3, 4)
    dice = (2 * (proba * targets).sum(axes) + 1) / ((proba * weights + targets).sum(axes) + 1)
    return cross_entropy + 1 - dice.mean()


def warp_patch(patch, rng):
    """Rotate, scale and shift `patch` (n_channels, depth, height, width) in its last two axes."""
    angle, scale = np.radians(rng.uniform(-15, 15)), rng.uniform(0.85, 1.15)
    cos, sin, aspect = scale * np.cos(angle), scale * np.sin(angle), np.divide(*patch.shape[2:])
    shift = rng.uniform(-0.1, 0.1, 2)
    matrix = torch.tensor([[[cos, -sin * aspect, shift[0]], [sin / aspect, cos, shift[1]]]])
    planes = patch.flatten(0, 1)[None]
    grid = functional.affine_grid(matrix.float(), planes.shape, align_corners=False)
    return functional.grid_sample(planes, grid, align_corners=False).view(patch.shape)


@dataclass
class UNetSegmenter:
    """Trains on one thread for `training_seconds` of CPU time, which exclude preprocessing.

    `downsampling` and `patch_size` apply to the axes of the network, which is 2D for 2D images and
    thick slices. `mirror` enables random flips.
    """

    training_seconds: float
    downsampling: int = 1
    patch_size: int = 48
    strides: tuple[int, ...] = (2, 2, 2)
    mirror: bool = True
    ignore_label: int | None = None

    def fit(self, X, y):
        torch.set_num_threads(1)  # more threads would spend CPU time waiting for each other
        torch.manual_seed(0)
        self.preprocessor_ = preprocessor = Preprocessor.fit(X, y)
        spacing = np.array(preprocessor.spacing)
        is_thick = spacing.max() >= MAX_3D_ANISOTROPY * spacing.min()
        self.n_dims_ = 2 if is_thick else preprocessor.n_dims
        slice_axis = int(spacing.argmax()) if is_thick else 2
        self.first_axis_ = 1 + slice_axis  # of a tensor with channels; it is moved to index 1
        self.factors_ = [self.downsampling] * 3
        if self.n_dims_ == 2:
            self.factors_[slice_axis] = 1
        self._train_network(self._prepare_cases(X, y))
        return self

    @torch.no_grad()
    def predict(self, X):
        predictions = []
        for case in X:
            image = self.preprocessor_.load_case(case, "case", N_JOBS)
            inputs = self._downsample(self._normalize(image))[None]
            logits = sliding_window_inference(
                inputs, self.patch_shape_, 8, self._compute_logits, overlap=0.5, mode="gaussian"
            )
            proba = logits[0].softmax(dim=0).movedim(1, self.first_axis_)
            predictions.append(upsample_to_labels(proba, self.factors_, image, self.classes_))
        return predictions

    def _prepare_cases(self, X, y):
        """Return per case a tensor of inputs and soft targets, and each class's voxel indices."""
        images = [self.preprocessor_.load_case(case, "case", N_JOBS) for case in X]
        label_maps = [
            image.read_labels(labels, self.ignore_label)[0]
            for image, labels in zip(images, y, strict=True)
        ]
        values = {0}.union(*(np.unique(labels).tolist() for labels in label_maps))
        self.classes_, self.ct_window_ = np.array(sorted(values - {self.ignore_label})), None
        if self.preprocessor_.n_dims == 3 and None not in self.preprocessor_.scalings:
            foreground = np.concatenate(
                [
                    image.intensities[np.isin(labels, self.classes_[1:])]
                    for image, labels in zip(images, label_maps, strict=True)
                ]
            )
            self.ct_window_ = np.quantile(foreground, [0.005, 0.995]).tolist()

        tensors = []
        while images:  # releases each full-resolution image
            inputs, labels = self._normalize(images.pop()), label_maps.pop()
            one_hot = labels[..., None] == self.classes_
            tensors.append(torch.cat([self._downsample(inputs), self._downsample(one_hot)]))
        stride, shape = np.prod(self.strides), np.median([t.shape[1:] for t in tensors], axis=0)
        self.patch_shape_ = [int(min(self.patch_size, -(-n // stride) * stride)) for n in shape]
        if self.n_dims_ == 2:
            self.patch_shape_[0] = 1

        cases = []
        for tensor in tensors:
            deficits = np.maximum(np.subtract(self.patch_shape_, tensor.shape[1:]), 0).tolist()
            tensor = functional.pad(tensor, [n for size in deficits[::-1] for n in (0, size)])
            targets = tensor[self.preprocessor_.n_channels + 1 :].numpy()
            cases.append((tensor, [np.flatnonzero(target) for target in targets if target.any()]))
        return cases

    def _normalize(self, image):
        """Window a CT as nnU-Net does, or z-score each channel within the mask."""
        if self.ct_window_:
            low, high = self.ct_window_
            return 4 * (image.intensities.clip(low, high) - low) / (high - low) - 2
        values = image.intensities[image.mask]
        mean, std = (f(values, axis=0, dtype=float).astype("f4") for f in (np.mean, np.std))
        return (image.intensities - mean) / (std + 1e-6) * image.mask[..., None]

    def _downsample(self, array):
        tensor = torch.from_numpy(array).float().movedim(3, 0)
        tensor = functional.avg_pool3d(tensor, self.factors_, ceil_mode=True)
        return tensor.movedim(self.first_axis_, 1).contiguous()

    def _sample_patch(self, case, on_foreground, rng):
        tensor, indices_by_class = case
        shape, size = np.array(tensor.shape[1:]), np.array(self.patch_shape_)
        center = rng.integers(shape)
        if on_foreground and indices_by_class:
            indices = indices_by_class[rng.integers(len(indices_by_class))]
            jitter = rng.integers(-(size // 4), size // 4 + 1)
            center = np.unravel_index(rng.choice(indices), shape) + jitter
        start = np.clip(center - size // 2, 0, shape - size)
        patch = tensor[:, *map(slice, start, start + size)].clone()
        if rng.random() < 0.5:
            axis = 1 if self.n_dims_ == 2 else int(rng.integers(1, 4))
            patch = warp_patch(patch.movedim(axis, 1), rng).movedim(1, axis)
        if self.mirror:
            patch = patch.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
        for channel in patch[: self.preprocessor_.n_channels]:
            channel.mul_(rng.uniform(0.9, 1.1)).add_(rng.uniform(-0.1, 0.1))
        return patch

    def _compute_logits(self, inputs):
        """Apply the network to `inputs` (n, n_channels, depth, height, width); depth is 1 in 2D."""
        batch = inputs[:, :, 0] if self.n_dims_ == 2 else inputs
        with torch.autocast("cpu", enabled=torch.cpu.get_capabilities().get("avx512_bf16", False)):
            logits = self.network_(batch.contiguous(memory_format=self.memory_format_))
        return logits.float().contiguous().view(len(inputs), -1, *inputs.shape[2:])

    def _train_network(self, cases):
        n_channels, rng = self.preprocessor_.n_channels, np.random.default_rng(0)
        widths = [min(16 * 2**level, 128) for level in range(len(self.strides) + 1)]
        arguments = self.n_dims_, n_channels, N_OUTPUT_FEATURES, widths, self.strides
        unet = UNet(*arguments, num_res_units=2, act="relu", norm="batch")
        convolution = torch.nn.Conv2d if self.n_dims_ == 2 else torch.nn.Conv3d
        head = convolution(N_OUTPUT_FEATURES, len(self.classes_), 1)
        head.bias.data[0] = BACKGROUND_LOGIT
        self.network_ = torch.nn.Sequential(unet, head)
        self.memory_format_ = torch.channels_last if self.n_dims_ == 2 else torch.channels_last_3d
        self.network_.to(memory_format=self.memory_format_)
        parameters = list(self.network_.parameters())
        optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
        self.n_steps_, start = 0, time.process_time()
        while (progress := (time.process_time() - start) / self.training_seconds) < 1:
            schedule = min(progress / WARMUP_FRACTION, 1) * (1 + np.cos(np.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = float(LEARNING_RATE * schedule)
            indices = rng.integers(len(cases), size=BATCH_SIZES[self.n_dims_])
            batch = torch.stack(
                [self._sample_patch(cases[i], k % 2 == 0, rng) for k, i in enumerate(indices)]
            )
            optimizer.zero_grad()
            logits = self._compute_logits(batch[:, :n_channels])
            compute_loss(logits, batch[:, n_channels:]).backward()
            optimizer.step()
            self.n_steps_ += 1
        self.network_.eval()
