"""Selection of the training device, the precision and the number of concurrent networks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from voxgrove.deepforest._networks import MLP

_MAX_STACK_SIZE, _MAX_STREAMS = 16, 8
_GPU_LOCK = threading.Lock()


def resolve_device(device: str | torch.device) -> torch.device:
    """Convert the parameter `device` to an available torch device."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # The device of a tensor has an explicit index, so it is the same device in every thread.
        return torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        message = f"device must be 'auto' or an available torch device; got {device!r}."
        raise ValueError(message) from error


def choose_stack_size(network: nn.Module, device: torch.device) -> int:
    """Return the maximum number of networks of this architecture to train together with vmap."""
    # Stacking reduces the per-call overhead, which dominates only for MLPs on a CPU.
    return _MAX_STACK_SIZE if device.type == "cpu" and isinstance(network, MLP) else 1


def choose_stream_count(networks: Sequence[nn.Module], device: torch.device) -> int:
    """Return the maximum number of CUDA graphs to replay concurrently, or 0 to train eagerly."""
    # A factory may return a different architecture per tree, and a graph supports only one.
    return _MAX_STREAMS if device.type == "cuda" and len({*map(repr, networks)}) == 1 else 0


def should_use_bfloat16(network: nn.Module, example: Tensor) -> bool:
    """Return True if `network` should train in mixed precision on batches like `example`."""
    sizes: list[int] = []  # the spatial sizes of the inputs of all convolutions
    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                hook = layer.register_forward_pre_hook(lambda _, x: sizes.extend(x[0].shape[2:]))
                hooks.enter_context(hook)
        network.eval()(example)
    # Only convolutions are faster in bfloat16. If a spatial size is below 3, the CPU kernels return
    # incorrect weight gradients, including NaN (observed in torch 2.13).
    min_size = 3 if example.is_cpu else 1
    return min(sizes, default=0) >= min_size and _has_native_bfloat16(example.device)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return True for hardware support. Emulated bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # older torch
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Disable TF32 in cuDNN, so that a split found on a GPU routes samples identically on a CPU.

    A lock serializes GPU fits: the flags are global, and a process captures one graph at a time.
    """
    with ExitStack() as contexts:
        if device.type == "cuda":
            contexts.enter_context(_GPU_LOCK)
            flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
            contexts.enter_context(flags)
        yield
