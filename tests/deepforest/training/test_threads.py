import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from voxgrove.deepforest._objectives.base import ClassificationObjective


def test_fit_is_independent_of_threads_and_torch_context(small_forest, crops):
    images, labels, _ = crops

    def fit_predict(**parameters):
        return small_forest(**parameters).fit(images, labels).predict_proba(images)

    expected = fit_predict(n_jobs=1)
    np.testing.assert_array_equal(fit_predict(n_jobs=3), expected)
    assert not np.array_equal(fit_predict(random_state=1), expected)
    with ThreadPoolExecutor(2) as executor:
        for future in [executor.submit(fit_predict, n_jobs=2) for _ in range(2)]:
            np.testing.assert_array_equal(future.result(), expected)
    for mode in torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"):
        with mode:
            np.testing.assert_array_equal(fit_predict(), expected)


def test_fit_preserves_global_random_state(small_forest, crops):
    def get_rng_states():
        return pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    expected = get_rng_states()
    small_forest(random_state=None, n_jobs=2).fit(*crops[:2]).predict(crops[0])
    assert get_rng_states() == expected


def test_fit_uses_one_core_per_thread_and_restores_thread_count(small_forest, crops, monkeypatch):
    thread_counts, compute_loss = set(), ClassificationObjective.compute_loss

    def spy_compute_loss(*arguments):
        thread_counts.add((threading.get_ident(), torch.get_num_threads()))
        return compute_loss(*arguments)

    monkeypatch.setattr(ClassificationObjective, "compute_loss", spy_compute_loss)
    torch.set_num_threads(3)
    small_forest(n_jobs=1).fit(*crops[:2])
    with ThreadPoolExecutor(1) as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 3
    assert [count for _, count in thread_counts] == [1]


@pytest.fixture
def default_sigint_handler():
    """Handle SIGINT even in a shell's background job, which ignores it by default."""
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original)


@pytest.mark.usefixtures("default_sigint_handler")
def test_fit_on_sigint_stops_threads_and_keeps_previous_model(small_forest, crops, monkeypatch):
    images, labels, _ = crops
    forest = small_forest(n_jobs=2).fit(images, labels)
    expected, threads = forest.predict_proba(images), set(threading.enumerate())
    first_step_lock, compute_loss = threading.Lock(), ClassificationObjective.compute_loss

    def send_sigint_once(*arguments):
        if first_step_lock.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return compute_loss(*arguments)

    monkeypatch.setattr(ClassificationObjective, "compute_loss", send_sigint_once)
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        forest.set_params(n_steps=50_000, augmentation=None).fit(images, labels + 10)
    assert time.monotonic() - start < 10
    assert set(threading.enumerate()) <= threads
    np.testing.assert_array_equal(forest.predict_proba(images), expected)
