"""Fitting, batch prediction and `compare` on a Dask cluster of two worker processes."""

import os
import threading
import time
from collections import Counter
from functools import partial

import nibabel as nib
import pandas as pd
import pytest
import sklearn
from distributed import Client, LocalCluster, get_task_stream
from joblib import parallel_config
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from voxgrove import Volume
from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging import Preprocessor
from voxgrove._utils.executors import create_executor
from voxgrove._utils.records import serialize_record
from voxgrove.datasets import load_brats, make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.model_selection import compare
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._schema import ModelSchema

make_segmenter = partial(SARFSegmenter, 6, stages=[(3, 2), (2, 1)], random_state=0)
make_forest = partial(
    DeepRandomForestClassifier, 6, n_steps=8, max_depth=2, device="cpu", random_state=0
)


@pytest.fixture(scope="module")
def client():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def run_on_cluster(client):
    """Call a function with the Dask backend; return its result, task counts and workers."""

    def run_function(function, *arguments):
        with get_task_stream(client) as stream, parallel_config(backend="dask"):
            result = function(*arguments)
        tasks = [task for task in stream.data if isinstance(task["key"], tuple)]
        task_counts = Counter(task["key"][0].rpartition("-")[0] for task in tasks)
        return result, task_counts, {task["worker"] for task in tasks}

    return run_function


@pytest.fixture(scope="module")
def data(brats_directory):
    return load_brats(brats_directory)


@pytest.fixture(scope="module")
def local_model(data):
    return make_segmenter().fit(data.images, data.labels)


def hash_model(model):
    return compute_hash(serialize_record(ModelSchema, model._get_model()), model.oob_dice_)


def test_segmenter_fit_loads_cases_on_workers_and_equals_local_fit(
    run_on_cluster, data, local_model, monkeypatch
):
    monkeypatch.setattr(Preprocessor, "load_case", None)  # in this process only
    model, task_counts, workers = run_on_cluster(make_segmenter().fit, data.images, data.labels)
    assert hash_model(model) == hash_model(local_model)
    assert (task_counts, len(workers)) == (
        {"compute_statistics": 6, "process_case": 30, "build_tree": 12},
        2,
    )


def test_segmenter_fit_serializes_each_array_once(run_on_cluster, data, monkeypatch):
    images = [Volume(nib.load(case[3]).get_fdata(), spacing=4) for case in data.images]
    labels, serialized = [nib.load(path).get_fdata() for path in data.labels], []
    monkeypatch.setattr(
        Volume, "__getstate__", lambda v: serialized.append(v) or vars(v), raising=False
    )
    model, *_ = run_on_cluster(make_segmenter().fit, images, labels)
    assert serialized == images
    assert hash_model(model) == hash_model(make_segmenter().fit(images, labels))


def test_predict_to_folder_resolves_relative_paths_on_client(
    run_on_cluster, data, local_model, tmp_path, monkeypatch
):
    expected = local_model.predict_to_folder(data.images, tmp_path / "local")
    monkeypatch.chdir(tmp_path)
    cases = [[os.path.relpath(path) for path in case] for case in data.images]
    paths, task_counts, _ = run_on_cluster(local_model.predict_to_folder, cases, "out")
    assert task_counts["run_job"] == 6
    for path, expected_path in zip(paths, expected, strict=True):
        assert path.parent == tmp_path / "out"
        assert_array_equal(nib.load(path).dataobj, nib.load(expected_path).dataobj)


@pytest.mark.parametrize(("shape", "n_tasks"), [((12, 12), 6), ((144,), 1)])
def test_deep_forest_fit_on_cluster_equals_local_fit(run_on_cluster, shape, n_tasks):
    crops = make_lesions(60, size=12, random_state=0)
    arguments = crops.images.reshape(60, *shape), crops.labels
    fit_forest = partial(make_forest().fit, groups=crops.groups)
    model, task_counts, _ = run_on_cluster(fit_forest, *arguments)
    expected = make_forest().fit(*arguments, groups=crops.groups).predict_trees(arguments[0])
    assert_array_equal(model.predict_trees(arguments[0]), expected)
    assert task_counts == {"build_trees_in_worker": n_tasks}


def test_compare_on_cluster_equals_local_result(run_on_cluster):
    crops = make_lesions(36, size=8, random_state=0)
    models = {"linear": LogisticRegression(), "deep": make_forest()}
    run_comparison = partial(
        compare, models, crops.images.reshape(36, -1), crops.labels, crops.groups, 3, tol=0.1
    )
    result, task_counts, _ = run_on_cluster(run_comparison)
    pd.testing.assert_frame_equal(result.table, run_comparison().table)
    assert task_counts == {"predict_fold": 6}


def test_sklearn_config_reaches_workers(client):
    with parallel_config(backend="dask"), sklearn.config_context(working_memory=7):
        (config,) = create_executor(1).map(lambda _: sklearn.get_config(), [0])
    assert config["working_memory"] == 7


def test_fit_inside_task_submits_no_nested_tasks(run_on_cluster, data):
    compute_scores = partial(
        cross_val_score, make_segmenter(), data.images, data.labels, cv=2, n_jobs=2
    )
    scores, task_counts, _ = run_on_cluster(compute_scores)
    assert_array_equal(scores, compute_scores(n_jobs=1))
    assert not task_counts


def test_worker_error_propagates_to_client(run_on_cluster, data):
    labels = [*data.labels[:5], nib.load(data.images[5][0]).slicer[:]]
    with pytest.raises(ValueError, match=r"glioma_005.*swapped"):
        run_on_cluster(make_segmenter().fit, data.images, labels)


def test_killed_worker_repeats_only_its_own_tasks(client, run_on_cluster, data, local_model):
    initial_pids, start = client.run(os.getpid), time.time()

    def kill_worker_during_fit():
        for _ in range(3000):
            if len(finished_tasks := client.get_task_stream(start=start)) >= 22:
                os.kill(initial_pids[finished_tasks[-1]["worker"]], 9)
                return
            time.sleep(0.01)

    (thread := threading.Thread(target=kill_worker_during_fit)).start()
    model, task_counts, _ = run_on_cluster(make_segmenter().fit, data.images, data.labels)
    final_pids = client.run(os.getpid)
    thread.join()
    assert len(set(initial_pids.values()) & set(final_pids.values())) == 1
    assert hash_model(model) == hash_model(local_model)
    assert task_counts.total() <= 48 + 6  # at most one stage's unfetched results are repeated
