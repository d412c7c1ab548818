import numpy as np
import pytest
import torch

from voxgrove.deepforest import ConvNet
from voxgrove.deepforest._networks import MLP
from voxgrove.deepforest._training.device import choose_stack_size, choose_stream_count

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_choose_stream_count_requires_gpu_and_identical_architectures():
    networks = [MLP((5,), 2, width) for width in (8, 8, 9)]
    assert choose_stream_count(networks[:2], GPU) > 1
    assert choose_stream_count(networks, GPU) == choose_stream_count(networks[:2], CPU) == 0


def test_choose_stack_size_stacks_only_mlps_on_cpu():
    mlp, convnet = MLP((1, 8, 8), 2), ConvNet((1, 8, 8), 2)
    assert choose_stack_size(mlp, CPU) > 1
    assert choose_stack_size(mlp, GPU) == choose_stack_size(convnet, CPU) == 1


@pytest.mark.parametrize(
    ("has_bfloat16", "spatial_shape", "expected"),
    [
        (True, (9, 12), torch.bfloat16),
        (False, (9, 12), torch.float32),
        (True, (7, 9, 12), torch.float32),  # downsampled to a depth of 2: incorrect gradients
    ],
)
def test_fit_uses_bfloat16_only_if_supported(
    small_forest, monkeypatch, has_bfloat16, spatial_shape, expected
):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16}, raising=False
    )
    training_dtypes, evaluation_dtypes = set(), set()

    def record_dtype(module, _, outputs):
        if isinstance(module, torch.nn.Linear):
            (training_dtypes if outputs.requires_grad else evaluation_dtypes).add(outputs.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        small_forest(n_estimators=1, views="pixels", max_depth=0, n_steps=2).fit(
            np.zeros((20, *spatial_shape)), [0, 1] * 10
        )
    assert training_dtypes == {expected}
    assert evaluation_dtypes == {torch.float32}
