"""Executors for threads, processes, and the Dask cluster of joblib's active backend."""

import pickle
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from numbers import Integral
from threading import Semaphore
from typing import Any, TypeVar

from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn import config_context, get_config
from sklearn.utils import check_scalar

Result = TypeVar("Result")

_MAX_CONCURRENT_CASES = 8  # each case keeps its volumes in memory


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Validate `n_jobs` and convert it to a number of local threads, as joblib does."""
    if n_jobs is not None and check_scalar(n_jobs, "n_jobs", Integral) == 0:
        raise ValueError("n_jobs must not be 0; use 1 for one core or -1 for all cores.")
    if not hasattr(get_active_backend()[0], "client"):
        return int(effective_n_jobs(n_jobs))
    if n_jobs is None or _is_dask_task():  # Dask allocates one thread per task
        return 1
    return int(n_jobs if n_jobs > 0 else max(1, cpu_count() + 1 + n_jobs))


def split_into_slices(n_items: int, max_size: int) -> list[slice]:
    """Split ``range(n_items)`` into near-equal slices of at most `max_size` items."""
    n_slices = -(-n_items // max_size)
    if n_slices > 1:
        n_slices += n_slices % 2  # an even number balances the load across threads
    bounds = sorted({n_items * index // max(n_slices, 1) for index in range(n_slices + 1)})
    return list(map(slice, bounds, bounds[1:]))


def map_threads(function: Callable[..., Result], items: Iterable, n_threads: int) -> list[Result]:
    """Apply `function` to `items` on `n_threads` threads, and return the results in order."""
    return ThreadExecutor(n_threads).map(function, items)


def create_executor(n_jobs: int | None, processes: bool = False) -> "ThreadExecutor":
    """Return a `DaskExecutor` under ``parallel_config(backend="dask")``, else a local executor."""
    backend, n_threads = get_active_backend()[0], resolve_n_jobs(n_jobs)
    if hasattr(backend, "client") and not _is_dask_task():
        return DaskExecutor(n_threads, backend)
    return ProcessExecutor(n_threads) if processes else ThreadExecutor(n_threads)


class ThreadExecutor:
    """Runs functions on threads of this process; also the base class of the other executors.

    To run on any executor, a function must be picklable and its side effects must not be needed.
    """

    is_local = True

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    def broadcast_value(self, value: Any) -> Any:
        """Send `value` to the workers once, and return a handle for several calls of `map`."""
        return value

    def allocate_threads(self, n_cases: int) -> tuple[int, int]:
        """Return the number of concurrent cases and the number of threads per case."""
        max_concurrency = min(self.n_threads, n_cases, _MAX_CONCURRENT_CASES)
        return max_concurrency, self.n_threads // max_concurrency

    def create_semaphore(self, max_concurrency: int) -> AbstractContextManager[Any]:
        """Return a context manager that admits at most `max_concurrency` threads at a time."""
        return Semaphore(max_concurrency)

    def map(
        self,
        function: Callable[..., Result],
        *iterables: Iterable[Any],
        max_concurrency: int | None = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> list[Result]:
        """Return ``list(map(function, *iterables))``, calling `on_progress` after each result."""
        tasks, results = list(zip(*iterables, strict=True)), []
        n_workers = min(max_concurrency or self.n_threads, len(tasks))
        with closing(self._run_tasks(function, tasks, n_workers)) as iterator:
            for result in iterator:
                results.append(result)
                on_progress()
        return results

    def _run_tasks(self, function: Callable, tasks: list[tuple], n_workers: int) -> Generator:
        """Yield ``function(*task)`` for each of `tasks`, in order."""
        if n_workers <= 1:
            yield from (function(*task) for task in tasks)
            return
        # joblib polls every 10 ms, which is too slow for the short tasks within one case.
        pool = ThreadPoolExecutor(n_workers)
        function = _bind_config(function)
        try:
            yield from pool.map(lambda task: function(*task), tasks)
        except Exception:
            pool.shutdown(cancel_futures=True)  # wait, so that no task writes after the error
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # do not block on KeyboardInterrupt


class ProcessExecutor(ThreadExecutor):
    """Runs functions on joblib's active backend, which uses processes by default."""

    def _run_tasks(self, function: Callable, tasks: list[tuple], n_workers: int) -> Generator:
        is_lazy = get_active_backend()[0].supports_return_generator  # unlike "multiprocessing"
        parallel = Parallel(n_workers, return_as="generator" if is_lazy else "list")
        delayed_function = delayed(_bind_config(function))
        yield from parallel(delayed_function(*task) for task in tasks)


class DaskExecutor(ThreadExecutor):
    """Runs functions on the workers of joblib's Dask `backend`. `n_threads` is for local work.

    joblib would scatter large arguments, and scattered data is lost if its worker fails. Here every
    value is the result of a task, which Dask can recompute. Values are sent pickled, so that Dask
    does not traverse them for futures, and no two tasks share an object.
    """

    is_local = False

    def __init__(self, n_threads: int, backend: Any) -> None:
        super().__init__(n_threads)
        self._client, self._options = backend.client, backend.submit_kwargs

    def broadcast_value(self, value: Any) -> Any:
        """Return a future of the pickled `value`."""
        return self._submit_task(f"voxgrove-shared-{uuid.uuid4().hex}", bytes, _pickle_value(value))

    def allocate_threads(self, n_cases: int) -> tuple[int, int]:
        """Submit all cases concurrently, with one thread each."""
        return n_cases, 1

    def create_semaphore(self, max_concurrency: int) -> AbstractContextManager[Any]:
        """Return a no-op context manager, because the Dask scheduler limits concurrency."""
        return nullcontext()

    def _run_tasks(self, function: Callable, tasks: list[tuple], n_workers: int) -> Generator:
        from distributed import Future

        handle, futures = self.broadcast_value(_bind_config(function)), []
        name = f"{getattr(function, 'func', function).__name__.strip('_')}-{uuid.uuid4().hex}"
        try:
            for index, task in enumerate(tasks):
                arguments = (x if isinstance(x, Future) else _pickle_value(x) for x in task)
                futures.append(self._submit_task((name, index), _call_pickled, handle, *arguments))
            while futures:
                yield pickle.loads(futures.pop(0).result())
        finally:
            self._client.cancel(futures)

    def _submit_task(self, key: Any, function: Callable[..., bytes], *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # it recommends scattering
            return self._client.submit(function, *arguments, key=key, **self._options)


def _bind_config(function: Callable[..., Result]) -> Callable[..., Result]:
    """Make `function` run with this thread's scikit-learn configuration, which is thread-local."""
    return partial(_call_with_config, get_config(), function)


def _call_with_config(config: dict, function: Callable[..., Result], *args: Any) -> Result:
    with config_context(**config):
        return function(*args)


def _pickle_value(value: Any) -> bytes:
    import cloudpickle  # installed with Dask; supports objects defined in a notebook

    return cloudpickle.dumps(value)


def _call_pickled(function: bytes, *arguments: bytes) -> bytes:
    return _pickle_value(pickle.loads(function)(*map(pickle.loads, arguments)))


def _is_dask_task() -> bool:
    from distributed import get_worker

    with suppress(ValueError):
        return bool(get_worker())
    return False
