"""The optimizer: Muon for convolution kernels, and AdamW for all other weights.

Muon (Jordan et al. 2024) approximately equalizes the singular values of a kernel's update.
Directions with small gradients then converge as fast as the others, so fewer steps are needed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing

_WARMUP_FRACTION = 0.15  # of the steps
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.5  # for AdamW only: Muon's updates are proportional to the kernel's norm
_KERNEL_RATE_FACTOR = 15  # norm(update) = factor * learning_rate * norm(kernel)
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315  # from Jordan et al.
_NEWTON_SCHULZ_ITERATIONS = 4


class MuonAdamW:
    """Updates trainable `weights` with 4 or more axes by Muon, and the others by AdamW.

    Stacked MLP weights have at most 3 axes, and AdamW is elementwise, so each MLP of a stack gets
    the same update as when it is trained separately.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        trainable = [weight for weight in weights if weight.requires_grad]
        self.momenta = {weight: torch.zeros_like(weight) for weight in trainable if weight.ndim > 3}
        self.adam = torch.optim.AdamW(
            [weight for weight in trainable if weight not in self.momenta],
            weight_decay=_WEIGHT_DECAY,
            fused=trainable[0].device.type in ("cpu", "cuda"),
        )

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        """Apply and clear the gradients. Graph capture requires the learning `rate` as a tensor."""
        is_capturing = isinstance(rate, Tensor) and rate.is_cuda and is_current_stream_capturing()
        self.adam.param_groups[0].update(lr=rate, capturable=is_capturing)
        self.adam.step()
        self.adam.zero_grad()
        for kernels in self._group_kernels():
            directions = [self._compute_nesterov_update(kernel) for kernel in kernels]
            updates = _orthogonalize_matrices(_stack_kernels(directions))
            # Without the lower bound, a kernel that is initialized to 0 would never change.
            kernel_norms = _compute_norms(_stack_kernels(kernels)).clamp_min(0.1)
            updates = updates * (kernel_norms / _compute_norms(updates))
            for kernel, padded_update in zip(kernels, updates, strict=True):
                update = padded_update[:, : kernel.shape[1:].numel()].view_as(kernel)
                if isinstance(rate, Tensor):
                    kernel.addcmul_(update, rate, value=-_KERNEL_RATE_FACTOR)
                else:
                    kernel.sub_(update, alpha=_KERNEL_RATE_FACTOR * rate)

    def reset_state(self) -> None:
        """Zero the state in place, because a captured graph refers to its memory addresses."""
        for state in self.momenta, *self.adam.state.values():
            for tensor in state.values():
                tensor.zero_()

    def _group_kernels(self) -> Iterable[list[Tensor]]:
        """Group by out_channels on a GPU, to save launches, but not on a CPU, to avoid padding."""
        groups = defaultdict(list)
        for index, kernel in enumerate(self.momenta):
            if kernel.grad is not None:
                groups[index if kernel.is_cpu else len(kernel)].append(kernel)
        return groups.values()

    def _compute_nesterov_update(self, kernel: Tensor) -> Tensor:
        """Move the gradient of `kernel` into its momentum, and return the Nesterov direction."""
        gradient, kernel.grad = cast(Tensor, kernel.grad), None
        return gradient.lerp_(self.momenta[kernel].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)


def _stack_kernels(kernels: Sequence[Tensor]) -> Tensor:
    """Flatten to (n_kernels, out_channels, max_fan_in). The zero padding changes no update."""
    matrices = [kernel.flatten(1) for kernel in kernels]
    if len(matrices) == 1:
        return matrices[0][None]
    max_fan_in = max(matrix.shape[1] for matrix in matrices)
    stacked = matrices[0].new_zeros(len(matrices), len(matrices[0]), max_fan_in)
    for padded, matrix in zip(stacked, matrices, strict=True):
        padded[:, : matrix.shape[1]] = matrix
    return stacked


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Map the singular values of each matrix to approximately 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT.contiguous()
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / _compute_norms(matrices)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def _compute_norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12


def compute_learning_rates(peak_rate: float, n_steps: int) -> list[float]:
    """Return the learning rate of each step: a linear warmup, followed by cosine annealing."""
    return [peak_rate * _compute_rate_factor((step + 0.5) / n_steps) for step in range(n_steps)]


def _compute_rate_factor(progress: float) -> float:
    if progress < _WARMUP_FRACTION:
        return progress / _WARMUP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2
