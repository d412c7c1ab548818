import pickle
import time

import nibabel as nib
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from joblib import parallel_config
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from voxgrove import Volume, load, save
from voxgrove.datasets import make_gliomas
from voxgrove.deepforest._segmentation import stacking, trainer
from voxgrove.sarf import SARFSegmenter


def predict_proba(model, X):
    return np.stack(model.predict_proba(X))


def test_fit_on_shapes_beats_sarf(model, shapes):
    X, y = shapes
    forest = SARFSegmenter(4, n_jobs=1, random_state=0).fit(X[:12], y[:12])
    assert model.score(X[12:], y[12:]) > max(0.7, forest.score(X[12:], y[12:]) + 0.03)
    assert model.oob_score_ > forest.oob_score_
    assert model.feature_importances_.filter(like="network: ").sum() > 0.1


def test_fit_with_useless_networks_equals_sarf(make_segmenter, shapes, monkeypatch):
    monkeypatch.setattr(stacking, "_is_improvement", lambda *_: False)
    X, y = shapes[0][:4], shapes[1][:4]
    model, forest = make_segmenter().fit(X, y), SARFSegmenter(4, random_state=0).fit(X, y)
    assert (model.networks_, model.n_steps_) == (None, 4)
    assert_array_equal(predict_proba(model, X), predict_proba(forest, X))
    assert_array_equal(model.oob_dice_, forest.oob_dice_)


@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 1, 1]])
def test_fit_below_three_patients_trains_no_network(make_segmenter, shapes, groups):
    X, y = shapes[0][:4], shapes[1][:4]
    model = make_segmenter().fit(X, y, groups)
    assert (model.networks_, model.n_steps_) == (None, 0)
    expected = predict_proba(SARFSegmenter(4, random_state=0).fit(X, y, groups), X)
    assert_array_equal(predict_proba(model, X), expected)


@pytest.mark.usefixtures("always_keep_networks")
def test_fit_does_not_depend_on_n_jobs_or_cluster(make_segmenter, shapes):
    X, y = shapes[0][:4], shapes[1][:4]
    rng_state = torch.get_rng_state()
    expected = predict_proba(make_segmenter().fit(X, y), X)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_array_equal(predict_proba(make_segmenter(n_jobs=3).fit(X, y), X), expected)
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **settings) as cluster, Client(cluster):
        with parallel_config(backend="dask"):
            model = make_segmenter().fit(X, y)
        assert_array_equal(predict_proba(model, X), expected)


@pytest.mark.usefixtures("always_keep_networks")
@pytest.mark.parametrize(
    ("shape", "spacing", "slice_axis"), [((30, 36, 26), 5, None), ((9, 40, 44), (16, 4, 4), 0)]
)
def test_predict_on_volumes_returns_their_grid(make_segmenter, shape, spacing, slice_axis):
    data = make_gliomas(5, shape, spacing=spacing, random_state=0)
    model = make_segmenter().fit(data.images[:4], data.labels[:4])
    assert model.networks_.config.slice_axis == slice_axis
    assert model.score(data.images[4:], data.labels[4:]) > 0.3
    resampled = Volume(data.images[4].array[::2], np.multiply(spacing, [2, 1, 1]))
    assert model.predict([resampled])[0].shape == resampled.array.shape[:3]


@pytest.mark.usefixtures("always_keep_networks")
def test_fit_on_scribbles_trains_on_pseudo_labels(make_segmenter, shapes, monkeypatch):
    X, y = shapes
    rows, columns = np.indices(y[0].shape)
    is_stroke = (rows % 6 == 3) | (columns % 9 == 0)
    scribbles = [np.where(is_stroke, labels, 255) for labels in y[:12]]
    labeled_fractions, compute_loss = [], trainer.compute_loss

    def record_labels(logits, labels):
        labeled_fractions.append((labels >= 0).float().mean())
        return compute_loss(logits, labels)

    monkeypatch.setattr(trainer, "compute_loss", record_labels)
    model = make_segmenter(n_steps=40, ignore_label=255).fit(X[:12], scribbles)
    assert np.mean(labeled_fractions) > 2 * is_stroke.mean()
    assert model.score(X[12:], y[12:]) > 0.6


def test_pickle_and_model_file_predict_the_same(model, shapes, tmp_path):
    X = shapes[0][12:]
    save(model, tmp_path / "model")
    for restored in pickle.loads(pickle.dumps(model)), load(tmp_path / "model"):
        assert_array_equal(predict_proba(restored, X), predict_proba(model, X))
        assert (repr(restored), restored.oob_score_) == (repr(model), model.oob_score_)


def test_save_replaces_gpu_device_by_auto(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "device", "cuda:3")
    save(model, tmp_path / "model")
    assert load(tmp_path / "model").device == "auto"


def test_predict_to_folder_fingerprint_covers_the_networks(model, shapes, tmp_path):
    X, other = shapes[0][12:13], pickle.loads(pickle.dumps(model))
    (path,) = model.predict_to_folder(X, tmp_path, names=["case"])
    assert_array_equal(np.squeeze(nib.load(path).dataobj), model.predict(X)[0])
    assert other.predict_to_folder(X, tmp_path, names=["case"]) == [path]
    other.networks_.weights[0]["head.bias"] += 1
    with pytest.raises(FileExistsError):
        other.predict_to_folder(X, tmp_path, names=["case"])


def test_grid_search_refits_with_each_step_count(make_segmenter, shapes):
    search = GridSearchCV(make_segmenter(), {"n_steps": [1, 2]}, cv=2, error_score="raise")
    search.fit(shapes[0][:6], shapes[1][:6])
    assert search.best_estimator_.n_steps_ == search.best_params_["n_steps"]
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(shapes[0][:1])


@pytest.mark.parametrize(
    "params", [{"n_steps": 0}, {"n_steps": "long"}, {"device": "tpu"}, {"n_estimators": 0}]
)
def test_fit_with_invalid_parameter_names_it(make_segmenter, shapes, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        make_segmenter(**params).fit(*shapes)


def test_fit_interrupt_stops_the_other_network(make_segmenter, shapes, monkeypatch):
    jobs, steps = [], []

    def interrupt(*_):
        if len(steps) > 2:
            raise KeyboardInterrupt

    def create_job(network, *arguments):
        network.register_forward_pre_hook((lambda *_: steps.append(1)) if jobs else interrupt)
        jobs.append(trainer.TrainingJob(network, *arguments))
        return jobs[-1]

    monkeypatch.setattr(stacking, "TrainingJob", create_job)
    model = make_segmenter(n_steps=2000, n_jobs=2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(shapes[0][:4], shapes[1][:4])
    time.sleep(1)
    n_steps_after_stop = len(steps)
    time.sleep(0.5)
    assert len(steps) == n_steps_after_stop < 100
    assert not hasattr(model, "classes_")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fit_on_cuda_learns_and_predicts_as_on_cpu(make_segmenter, shapes):
    X, y = shapes
    model = make_segmenter(n_steps=100, device="auto").fit(X[:12], y[:12])
    on_gpu, score = np.stack(model.predict(X[12:])), model.score(X[12:], y[12:])
    assert model.networks_ is not None
    assert score > 0.7
    assert np.mean(np.stack(model.set_params(device="cpu").predict(X[12:])) == on_gpu) > 0.999
