"""Lazy compilation and disk caching of numba kernels."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

# numba invalidates a cached kernel only if its own file changes. The only kernels that are called
# from other files are in `_tree`, so a hash of those sources is part of every cache key.
_TREE_SOURCES = sorted((Path(__file__).parents[1] / "_tree").rglob("*.py"))
_TREE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _TREE_SOURCES))).hexdigest()[:8]

_log_once = cache(logging.getLogger("voxgrove").warning)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as a serial kernel that releases the GIL and is cached on disk.

    Callers manage their own threads: numba's ``parallel=True`` is unsafe after a fork and inside
    other threads. Kernels do not check array bounds.
    """
    return _LazyDispatcher(function)


class _LazyDispatcher:
    """Proxy for numba's dispatcher, which defers the import of numba until the first call."""

    def __init__(self, function: Any) -> None:
        self.py_func = function

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """The type that numba looks up when another kernel calls this one."""
        return self.dispatcher._numba_type_

    @cached_property
    def dispatcher(self) -> Any:
        numba = _import_numba()
        # numba names the cache file after __qualname__, and its own key ignores BOUNDSCHECK.
        suffix = "_checked" if numba.config.BOUNDSCHECK else ""
        self.py_func.__qualname__ = f"{self.py_func.__name__}_{_TREE_HASH}{suffix}"
        dispatcher = numba.njit(nogil=True, error_model="numpy")(self.py_func)
        with suppress(RuntimeError):  # no writable cache directory: every process recompiles
            dispatcher.enable_caching()
        return dispatcher


@cache
def _import_numba() -> Any:
    import numba
    from numba.core.event import Listener, register

    class CompileListener(Listener):
        """Logs the first compilation. Loading a kernel from the disk cache emits no event."""

        def on_start(self, event: Any) -> None:
            if _TREE_HASH in getattr(event.data["dispatcher"], "__qualname__", ""):
                _log_once("voxgrove is compiling kernels. This takes up to 30 seconds, once.")

        def on_end(self, event: Any) -> None:
            pass

    register("numba:compile", CompileListener())
    return numba
