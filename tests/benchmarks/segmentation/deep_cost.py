"""Prediction time of DeepForestSegmenter on BraTS, and its peak memory on a large CT.

    VOXGROVE_DATA=... python -m tests.benchmarks.segmentation.deep_cost [NAME ...]

NAME is prediction or large_ct. The networks train for a few steps, so the out-of-bag comparison
would reject them. It is disabled here, in order to measure a model that has networks.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from monai.data.utils import dense_patch_slices
from monai.networks.nets import DynUNet

from tests.benchmarks.common import (
    N_JOBS,
    print_peak_memory,
    print_title,
    select_benchmarks,
    time_call,
)
from tests.benchmarks.runtime_overheads import make_ct, measure_median_time
from tests.benchmarks.segmentation.utils import list_brats_files, load_volumes, make_segmenters
from voxgrove._imaging import compute_bounding_box
from voxgrove.deepforest._segmentation import stacking

N_TRAIN, N_STEPS, WINDOW_SIZE = 6, 100, 128


def fit_with_networks(model, X, y):
    """Fit a DeepForestSegmenter, and return whether it has networks."""
    with patch.object(stacking, "_is_improvement", return_value=True):
        model.fit(X, y)
    if model.networks_ is None:
        print("DeepForestSegmenter: not measured, because networks_ is None")
    return model.networks_ is not None


@torch.inference_mode()
def estimate_dynunet_time(case):
    """Print and return the seconds of sliding-window inference on the cropped brain."""
    box = compute_bounding_box(np.logical_or.reduce([channel.array != 0 for channel in case]))
    shape = [max(edge.stop - edge.start, WINDOW_SIZE) for edge in box]
    n_windows = len(dense_patch_slices(shape, [WINDOW_SIZE] * 3, [WINDOW_SIZE // 2] * 3))
    torch.set_num_threads(N_JOBS)
    strides, filters = [1, 2, 2, 2, 2, 2], [32, 64, 128, 256, 320, 320]
    network = DynUNet(3, len(case), 3, [3] * 6, strides, strides[1:], filters).eval()
    window = torch.randn(1, len(case), *[WINDOW_SIZE] * 3)
    window_time = min(time_call(network, window)[1] for _ in range(2))
    print(
        f"DynUNet, untrained, one model without mirroring: {n_windows * window_time:.0f} s, "
        f"extrapolated from the faster of two windows ({window_time:.1f} s) to the {n_windows} "
        f"windows of {WINDOW_SIZE}³ voxels that cover {shape} with an overlap of 0.5"
    )
    return n_windows * window_time


def benchmark_prediction():
    print_title(f"One BraTS case without file I/O, median of 5; fitted on {N_TRAIN} other cases")
    X, y = load_volumes([paths[: N_TRAIN + 1] for paths in list_brats_files()])
    case, X, y = X[-1], X[:-1], y[:-1]
    sarf, deep = make_segmenters(n_steps=N_STEPS)
    sarf_time = measure_median_time(sarf.fit(X, y).predict, [case])
    dynunet_time = estimate_dynunet_time(case)
    print(f"SARFSegmenter: {sarf_time:.2f} s; speedup over DynUNet {dynunet_time / sarf_time:.0f}")
    if fit_with_networks(deep, X, y):
        seconds = measure_median_time(deep.predict, [case])
        print(
            f"DeepForestSegmenter: {seconds:.2f} s ({seconds / sarf_time:.1f}x SARFSegmenter); "
            f"speedup over DynUNet {dynunet_time / seconds:.0f}"
        )


def benchmark_large_ct():
    print_title("Peak memory of a new process that predicts a CT of 512 x 512 x 300 from a file")
    pairs = [make_ct((192, 192, 110), seed) for seed in range(4)]
    _, model = make_segmenters(n_steps=N_STEPS)
    if fit_with_networks(model, *zip(*pairs, strict=True)):
        print(model.networks_.config)
        with tempfile.TemporaryDirectory() as directory:
            make_ct((512, 512, 300), 9)[0].to_filename(path := Path(directory, "ct.nii"))
            for method in "predict", "predict_proba":
                print_peak_memory(model, method, [path])


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for benchmark in select_benchmarks(benchmark_prediction, benchmark_large_ct):
        benchmark()
