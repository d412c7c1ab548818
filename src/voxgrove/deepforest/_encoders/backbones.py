"""Pretrained vision models as frozen encoders of grayscale, multichannel and 3D images."""

import inspect
import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from voxgrove._utils.records import ModelFileError, check_condition
from voxgrove._utils.validation import require_extra
from voxgrove.deepforest._networks import fork_seeded_rng

MAX_INPUT_SIZE = 1024  # in pixels
# The defaults for a model without a processor configuration.
_DEFAULT_INPUT_SIZE = 224
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_N_POOLED_LAYERS = 4
_UNSAFE_CONFIG_KEYS = re.compile(
    "^_|name_or_path|implementation|auto_map|quantiz|kernels|^backbone|pretrained_b"
)
_COUNT_CONFIG_KEYS = re.compile("num_.*(layers|blocks|stages|labels)$|^depths?$")


@dataclass(frozen=True)
class BackboneState:
    """A `Backbone` as plain data. `class_name` names a model class of transformers."""

    class_name: str
    config_json: str
    weights: dict[str, NDArray[Any]]
    input_size: int
    window_min: NDArray[np.float32]
    window_width: NDArray[np.float32]
    input_min: NDArray[np.float32]
    input_width: NDArray[np.float32]


class Backbone(nn.Module):
    """Encodes each image as one vector, using a Hugging Face vision model.

    A 2D image with three channels is treated as RGB; otherwise each channel is a separate grayscale
    image. A volume yields one RGB image per axis: its mean, central slice and maximum on that axis.
    A model with another number of input channels than three receives these as grayscale images.

    Parameters
    ----------
    input_size : int
        The height and width to which images are resized, in pixels.
    window_min, window_width : Tensor of shape (n_channels, 1, ...)
        The intensity window that is mapped to the input range of `model`.
    input_min, input_width : Tensor of shape (n_model_channels, 1, 1)
        That input range.
    """

    window_min: Tensor
    window_width: Tensor
    input_min: Tensor
    input_width: Tensor

    def __init__(
        self,
        model: nn.Module,
        input_size: int,
        window_min: Tensor,
        window_width: Tensor,
        input_min: Tensor,
        input_width: Tensor,
    ):
        super().__init__()
        self.model, self.input_size = model.float().eval().requires_grad_(False), input_size
        # Some transformers require this option for any size other than that of their pretraining.
        parameters = inspect.signature(self.model.forward).parameters
        self.forward_kwargs = {
            name: True for name in ["interpolate_pos_encoding"] if name in parameters
        }
        self.register_buffer("window_min", window_min)
        self.register_buffer("window_width", window_width)
        self.register_buffer("input_min", input_min)
        self.register_buffer("input_width", input_width)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], images: Tensor) -> "Backbone":
        """Load a model from the Hub or a directory, and fit the intensity window to `images`."""
        model, processor = _load_pretrained_model(os.fspath(name))
        values = images[:: -(-len(images) // 256)].movedim(1, 0).flatten(1).cpu().numpy()
        bounds = torch.tensor(np.quantile(values, [0.0005, 0.9995], axis=1)).float()
        low, high = bounds.reshape(2, -1, *[1] * (images.ndim - 2))
        width = torch.where(high > low, high - low, 1)
        input_range = _get_input_range(processor, getattr(model.config, "num_channels", 3))
        size = _get_input_size(processor, model.config)
        backbone = cls(model, size, low, width, *input_range)
        try:
            with fork_seeded_rng(0):
                first, second = backbone(images[:1].cpu()), backbone(images[:1].cpu())
        except (RuntimeError, ValueError) as error:
            message = f"backbone={name!r} fails on images of {size} x {size} pixels: {error}"
            raise ValueError(message) from error
        if not torch.equal(first, second):
            raise ValueError(
                f"backbone={name!r} is not deterministic in eval mode: two forward passes on "
                "the same image differ. Models with random patch masking are not supported."
            )
        return backbone

    def get_state(self) -> BackboneState:
        """Return the data from which `from_state` rebuilds this backbone without a download."""
        model: Any = self.model
        config_json = json.dumps(_remove_unsafe_keys(model.config.to_dict()))
        weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        ranges = (buffer.numpy() for buffer in self.buffers(recurse=False))
        return BackboneState(type(model).__name__, config_json, weights, self.input_size, *ranges)

    @classmethod
    def from_state(cls, state: BackboneState) -> "Backbone":
        """Rebuild a backbone. The class, the configuration and the weights are validated."""
        ranges = state.window_min, state.window_width, state.input_min, state.input_width
        return cls(_rebuild_model(state), state.input_size, *map(torch.tensor, ranges))

    def __reduce__(self) -> tuple[Any, ...]:
        # transformers registers closures as hooks on the layers, and closures cannot be pickled.
        return self.from_state, (self.get_state(),)

    def forward(self, images: Tensor) -> Tensor:
        """Map (n_images, n_channels, *spatial_shape) to (n_images, n_features)."""
        windowed = ((images - self.window_min) / self.window_width).clamp(0, 1)
        planes = self.input_min + self.input_width * _extract_planes(windowed, len(self.input_min))
        planes = interpolate(planes, (self.input_size,) * 2, mode="bicubic", antialias=True)
        states = self.model(planes, output_hidden_states=True, **self.forward_kwargs).hidden_states
        # On medical images, the texture features of middle layers are as informative as the last.
        states = states[: 0 : -math.ceil((len(states) - 1) / _N_POOLED_LAYERS)]
        return torch.cat([*map(_pool_hidden_state, states)], dim=1).reshape(len(images), -1)


def _pool_hidden_state(state: Tensor) -> Tensor:
    """Pool the feature maps or tokens of one layer to (n_planes, n_features)."""
    if state.ndim == 4:
        return torch.cat((state.mean(dim=(2, 3)), state.amax(dim=(2, 3))), dim=1)
    # The token order of most transformers. Swin has no class token, and may end with one patch.
    class_token, patches = state[:, 0], state[:, 1:] if state.shape[1] > 1 else state
    return torch.cat((class_token, patches.mean(dim=1), patches.amax(dim=1)), dim=1)


def _get_input_size(processor: dict[str, Any], config: Any) -> int:
    """Return the image size of the processor, or else one that the model accepts."""
    has_crop = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = processor.get("crop_size" if has_crop else "size")
    if isinstance(size, dict):
        size = size.get("shortest_edge") or size.get("height")
    # DINOv2's `image_size` of 518 is slow, but windowed attention fails on a reduced size.
    limit = MAX_INPUT_SIZE if size or hasattr(config, "window_size") else _DEFAULT_INPUT_SIZE
    return min(int(np.min(size or getattr(config, "image_size", _DEFAULT_INPUT_SIZE))), limit)


def _get_input_range(processor: dict[str, Any], n_channels: int) -> tuple[Tensor, Tensor]:
    """Return the processor's output for black, and the distance to white: (n_channels, 1, 1)."""

    def get_channel_values(key: str, default: tuple[float, ...]) -> Tensor:
        values = torch.tensor(default if processor.get(key) is None else processor[key]).float()
        values = values if values.numel() == n_channels else values.mean().repeat(n_channels)
        return values.reshape(-1, 1, 1)

    mean = get_channel_values("image_mean", _IMAGENET_MEAN)
    std = get_channel_values("image_std", _IMAGENET_STD)
    if not processor.get("do_normalize", True):
        mean, std = torch.zeros_like(mean), torch.ones_like(std)
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    return -mean / std, 255 * scale / std


def _load_pretrained_model(name: str) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the configuration of its image processor, which may be empty."""
    require_extra("transformers", "pretrained", "A backbone")
    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import get_image_processor_config

    try:
        model = AutoModel.from_pretrained(name, trust_remote_code=False)
        processor = get_image_processor_config(name)  # a processor object may require torchvision
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load backbone={name!r}: {error}") from error
    model = getattr(model, "vision_model", model)  # the image encoder of CLIP-like models
    if model.main_input_name != "pixel_values":
        raise ValueError(f"backbone={name!r} must be a vision model; got {type(model).__name__}.")
    return model, processor


def _remove_unsafe_keys(config: Any) -> Any:
    """Remove the keys that contain paths, or that make transformers download code or weights."""
    if not isinstance(config, dict):
        return config
    safe_keys = [key for key in config if not _UNSAFE_CONFIG_KEYS.search(str(key))]
    return {key: _remove_unsafe_keys(config[key]) for key in safe_keys}


def _rebuild_model(state: BackboneState) -> nn.Module:
    require_extra("transformers", "pretrained", "A backbone")
    import transformers

    cls = getattr(transformers, state.class_name)
    is_model = issubclass(cls, transformers.PreTrainedModel) and "Timm" not in state.class_name
    message = f"is {state.class_name!r}; expected a vision model of transformers, without timm"
    check_condition(is_model and cls.main_input_name == "pixel_values", "backbone.kind", message)
    config = _remove_unsafe_keys(json.loads(state.config_json))
    # Bound the numbers of layers and labels, which cost time to build even on the meta device.
    limit = 10 * len(state.weights)
    for key, value in config.items():
        if _COUNT_CONFIG_KEYS.search(key) and value is not None:
            message = f"is {value}; expected at most {limit}"
            check_condition(np.abs(value).sum() <= limit, f"backbone.config.{key}", message)
    with torch.device("meta"):
        meta_weights = cls(cls.config_class(**config)).state_dict()
    expected_shapes = {name: tuple(weight.shape) for name, weight in meta_weights.items()}
    if {name: weight.shape for name, weight in state.weights.items()} != expected_shapes:
        raise ModelFileError(
            "backbone.weights does not match backbone.config. The file is corrupt, or requires "
            f"the version of transformers that saved it, {config.get('transformers_version')}"
        )
    with fork_seeded_rng(0):
        model = cls(cls.config_class(**config))
    model.load_state_dict({name: torch.tensor(weight) for name, weight in state.weights.items()})
    return model


def _extract_planes(images: Tensor, n_channels: int) -> Tensor:
    """Return the shape (n_images * n_planes, n_channels, height, width), ordered by image."""
    if images.ndim == 5:
        images = _project_volumes(images.flatten(0, 1))
    if images.shape[1] == n_channels:
        return images
    return images.flatten(0, 1)[:, None].repeat(1, n_channels, 1, 1)


def _project_volumes(volumes: Tensor) -> Tensor:
    """Return one RGB image per volume and axis, of shape (n_volumes * 3, 3, size, size)."""
    size, projections = max(volumes.shape[1:]), []
    for axis in 1, 2, 3:
        central_slice = volumes.select(axis, volumes.shape[axis] // 2)
        rgb = torch.stack((volumes.mean(axis), central_slice, volumes.amax(axis)), dim=1)
        projections.append(interpolate(rgb, (size, size), mode="bilinear"))
    return torch.stack(projections, dim=1).flatten(0, 1)
