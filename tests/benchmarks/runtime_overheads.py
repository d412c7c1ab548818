"""Startup time, thread scaling, memory on a large CT, caching in a grid search, and lower bounds.

    VOXGROVE_DATA=... python -m tests.benchmarks.runtime_overheads [NAME ...]

NAME is startup, threads, large_ct, grid_search or lower_bounds.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numba
import numpy as np
import torch
from sklearn.model_selection import GridSearchCV

from tests.benchmarks.common import (
    N_JOBS,
    print_peak_memory,
    print_title,
    select_benchmarks,
    time_call,
)
from tests.benchmarks.segmentation.utils import list_brats_files, load_volumes, warm_up_kernels
from voxgrove._cache.disk_cache import Cache
from voxgrove._tree import TreeArrays
from voxgrove.datasets import make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._data import case_loader

FIRST_USE_SCRIPT = """
import time
from numba.core import event
from voxgrove import datasets, sarf
data, start = datasets.make_gliomas(5, (24, 28, 22), random_state=0), time.perf_counter()
with event.install_recorder("numba:compile") as compiled:
    sarf.SARFSegmenter().fit(data.images, data.labels).predict(data.images)
print(f"{time.perf_counter() - start:.1f} s, {len(compiled.buffer) // 2} functions compiled")
"""


def measure_median_time(function, *arguments, n_runs=5):
    return np.median([time_call(function, *arguments)[1] for _ in range(n_runs)])


def measure_best_time(function, *arguments):
    return min(time_call(function, *arguments)[1] for _ in range(30))


def benchmark_startup():
    print_title("Startup time of a new process, median of 9 runs")
    run_process = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    modules = "sklearn", "sklearn.ensemble", "voxgrove.sarf", "voxgrove.deepforest"
    commands = [[sys.executable, "-c", f"import {module}"] for module in modules]
    commands.append([Path(sys.executable).with_name("voxgrove"), "--help"])
    times = [[time_call(run_process, command)[1] for command in commands] for _ in range(9)]
    for command, seconds in zip(commands, np.median(times, axis=0), strict=True):
        print(f"{command[-1]}: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as cache_directory:
        for title in "first", "second":
            print(f"A small fit and prediction in the {title} process:", flush=True)
            run_process(
                [sys.executable, "-c", FIRST_USE_SCRIPT],
                stdout=None,
                env=os.environ | {"NUMBA_CACHE_DIR": cache_directory},
            )


def benchmark_threads():
    print_title("Time with one and with two threads")
    X, y = load_volumes(list_brats_files())
    warm_up_kernels(SARFSegmenter(4), X, y)
    crops = make_lesions(300, 32, random_state=71)
    segmenter = SARFSegmenter(random_state=0)
    forest = DeepRandomForestClassifier(12, device="cpu", random_state=0)
    forest.set_params(n_steps=5).fit(crops.images, crops.labels).set_params(n_steps="auto")
    for title, model, call, n_runs in (
        ("Fit 16 BraTS cases", segmenter, lambda: segmenter.fit(X[:16], y[:16]), 1),
        ("Predict 4 cases", segmenter, lambda: [segmenter.predict([x]) for x in X[16:]], 15),
        ("Fit 12 deep trees", forest, lambda: forest.fit(crops.images, crops.labels), 1),
        ("Predict 300 crops", forest, lambda: forest.predict(crops.images), 7),
        ("Predict one crop", forest, lambda: forest.predict(crops.images[:1]), 21),
    ):
        times = np.empty((n_runs, 2))
        for run_index, n_jobs in product(range(n_runs), (1, 2)):
            model.set_params(n_jobs=n_jobs)
            times[run_index, n_jobs - 1] = time_call(call)[1]
        serial, parallel = np.median(times, axis=0)
        print(f"{title}: {serial:.3f} s and {parallel:.3f} s, {serial / parallel:.2f}x", flush=True)


def make_ct(shape, seed):
    """Return a noisy CT phantom and its labels: an organ of 5% of the volume, with a lesion."""
    rng = np.random.default_rng(seed)
    x, y, z = (
        np.float32(axis / n - 0.5)
        for axis, n in zip(np.ogrid[*map(slice, shape)], shape, strict=True)
    )
    radius = np.sqrt((x - rng.uniform(0.05, 0.12)) ** 2 + y**2 + z**2)
    labels = np.uint8(radius < 0.23) + (radius < 0.06)
    tissue = np.select(
        [labels == 2, labels == 1, np.hypot(x, 1.3 * y) < 0.43],
        np.int16([45, 90, 20]),
        np.int16(-1000),
    )
    hu = tissue + np.int16(25 * rng.standard_normal(shape, np.float32))
    return [nib.Nifti1Image(array, np.diag([0.8, 0.8, 1.5, 1])) for array in (hu, labels)]


def benchmark_large_ct():
    print_title("Peak memory of a new process that predicts a CT of 512 x 512 x 300 from a file")
    pairs = [make_ct((192, 192, 110), seed) for seed in range(4)]
    model = SARFSegmenter(n_jobs=N_JOBS, random_state=0).fit(*zip(*pairs, strict=True))
    with tempfile.TemporaryDirectory() as directory:
        make_ct((512, 512, 300), 9)[0].to_filename(path := Path(directory, "ct.nii"))
        for method in "predict", "predict_proba":
            print_peak_memory(model, method, [path])


def benchmark_grid_search():
    print_title("Six candidates in three folds, on 20 BraTS cases from files, with one thread")
    X, y = list_brats_files()
    warm_up_kernels(SARFSegmenter(4), X, y)
    durations = []

    def record_duration(function):
        def wrapper(*arguments):
            result, seconds = time_call(function, *arguments)
            durations.append(seconds)
            return result

        return wrapper

    grid = {"min_samples_leaf": [2, 3, 5], "max_features": [0.3, 0.5]}
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(Cache, "get_or_compute", record_duration(Cache.get_or_compute)),
        patch.object(case_loader, "compute_hash", record_duration(case_loader.compute_hash)),
    ):
        model = SARFSegmenter(memory=directory, n_jobs=1, random_state=0)
        _, seconds = time_call(GridSearchCV(model, grid, cv=3, refit=False).fit, X, y)
        size = sum(path.stat().st_size for path in Path(directory).rglob("*")) / len(X)
    print(
        f"{seconds:.0f} s, {sum(durations) / seconds:.1%} of it to hash, preprocess or load cases"
    )
    print(f"Cache size: {size / 1e6:.0f} MB per case")


@numba.njit
def sum_lookups(table, indices):
    total = np.uint32(0)
    for index in indices:
        total = np.uint32(total + table[index])
    return total


def count_node_visits(model, X):
    """Count the splits that are evaluated, over all elements and trees."""
    visits, route_samples = [], TreeArrays.route_samples

    def route_and_count(trees, features, nodes):
        parents, children = trees.list_edges()
        depths = np.zeros(len(trees.feature), dtype=int)
        while not np.array_equal(depths[children], child_depths := depths[parents] + 1):
            depths[children] = child_depths
        initial_depth = depths[nodes].sum()
        route_samples(trees, features, nodes)
        visits.append(depths[nodes].sum() - initial_depth)

    with patch.object(TreeArrays, "route_samples", route_and_count):
        model.predict(X)
    return sum(visits)


def count_flops(call):
    """Count the FLOPs of all convolutions, multiplied by 3 if they have a backward pass."""
    flops = []

    def count_layer_flops(layer, _, output):
        if isinstance(layer, torch.nn.Conv2d):
            flops.append(
                2 * output.numel() * layer.weight[0].numel() * (1 + 2 * output.requires_grad)
            )

    with torch.nn.modules.module.register_module_forward_hook(count_layer_flops):
        call()
    return sum(flops)


def benchmark_lower_bounds():
    print_title("Measured time, and the lower bound at the peak throughput of two cores")
    X, y = load_volumes(list_brats_files())
    model = SARFSegmenter(n_jobs=N_JOBS, random_state=0).fit(X[:16], y[:16])
    predict_time = measure_median_time(lambda: [model.predict([case]) for case in X[16:]]) / 4
    visits = count_node_visits(model, X[16:]) / 4
    table = indices = np.random.default_rng(0).integers(4096, size=2**18, dtype=np.uint32)
    # A visit reads a node's feature, threshold and child, and the element's value.
    traversal_time = (
        4 * visits * measure_best_time(sum_lookups, table, indices) / len(indices) / N_JOBS
    )
    # One pass over the stored voxels, and one over the float32 brain for SLIC and for each stage.
    scan = model.protocol_.load_case(X[16], "")
    n_bytes = sum(v.array.nbytes for v in X[16]) + 5 * scan.intensities.nbytes
    buffer = np.ones(2**28, dtype=np.uint8)
    memory_time = n_bytes * measure_best_time(buffer.max) / buffer.size / N_JOBS
    print(f"A BraTS case: {visits / 1e6:.0f} million visits in {traversal_time:.3f} s")
    print(f"  and {n_bytes / 1e6:.0f} MB in {memory_time:.3f} s")
    lower_bound = traversal_time + memory_time
    print(f"  measured {predict_time:.2f} s, ratio {predict_time / lower_bound:.1f}")

    crops = make_lesions(300, 32, random_state=71)
    forest = DeepRandomForestClassifier(12, n_jobs=N_JOBS, device="cpu", random_state=0)
    torch.set_num_threads(N_JOBS)
    fit_dtype = torch.bfloat16 if torch.cpu.get_capabilities()["avx512_bf16"] else torch.float32
    for title, call, dtype in (
        ("Fit 12 deep trees", partial(forest.fit, crops.images, crops.labels), fit_dtype),
        ("Predict 1,500 crops", partial(forest.predict, crops.images.repeat(5, 0)), torch.float32),
    ):
        inputs, weights = (
            torch.ones(shape, dtype=dtype).to(memory_format=torch.channels_last)
            for shape in ((16, 256, 34, 34), (256, 256, 3, 3))
        )
        flops_per_second = (
            2 * 16 * 32**2 * weights.numel() / measure_best_time(torch.conv2d, inputs, weights)
        )
        flops, seconds = count_flops(call), time_call(call)[1]
        print(f"{title}: {flops / 1e9:.0f} GFLOP at {flops_per_second / 1e9:.0f} GFLOP/s, {dtype}")
        print(f"  measured {seconds:.1f} s, ratio {seconds * flops_per_second / flops:.1f}")


if __name__ == "__main__":
    for benchmark in select_benchmarks(
        benchmark_startup,
        benchmark_threads,
        benchmark_large_ct,
        benchmark_grid_search,
        benchmark_lower_bounds,
    ):
        benchmark()
