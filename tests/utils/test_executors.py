import pytest
import sklearn
from joblib import parallel_config

from voxgrove._utils.executors import create_executor


def get_working_memory(_):
    return sklearn.get_config()["working_memory"]


@pytest.mark.parametrize("processes", [False, True])
def test_executor_propagates_sklearn_config(processes):
    with parallel_config(backend="threading"), sklearn.config_context(working_memory=7):
        assert create_executor(2, processes).map(get_working_memory, range(3)) == [7] * 3


def test_process_executor_supports_multiprocessing_backend():
    with parallel_config(backend="multiprocessing"):
        assert create_executor(2, processes=True).map(abs, [-1, -2, 3]) == [1, 2, 3]
