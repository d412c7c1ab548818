"""A thread pool in which every thread runs torch on one core."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_THREAD_COUNT_LOCK = threading.Lock()


class TorchThreadPool(ThreadPoolExecutor):
    """Runs torch on one core per thread, so that no reduction depends on `n_threads`.

    The threads do not inherit the caller's ``no_grad`` or ``autocast`` context. Leaving the
    ``with`` block, also on an error or on Ctrl-C, cancels the pending tasks and sets the event
    `cancelled`, which long-running tasks must poll.
    """

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads, initializer=_disable_intra_op_parallelism)
        self.cancelled = threading.Event()

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        self.shutdown(cancel_futures=True)

    def run_task(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in the pool. In the caller's thread, torch would ignore `n_jobs`."""
        return self.submit(function, *arguments).result()


def _disable_intra_op_parallelism() -> None:
    # `set_num_threads` sets the count of the current thread, and also the default for new threads.
    # A temporary thread restores the default, so that the rest of the process is unaffected.
    with _THREAD_COUNT_LOCK:
        restorer = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restorer.start()
        restorer.join()
