"""The disk cache of the parameter `memory`, keyed by the content of the inputs."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from joblib import Memory

from voxgrove._cache.hashing import compute_hash

MemoryLike: TypeAlias = str | os.PathLike[str] | Memory | None
Result = TypeVar("Result")


@dataclass(frozen=True)
class Cache:
    """An optional `joblib.Memory`. Its truth value is False if caching is disabled."""

    memory: Memory | None = None

    @classmethod
    def open(cls, memory: MemoryLike) -> Self:
        """Validate the parameter `memory` and create its cache."""
        if isinstance(memory, str | os.PathLike):
            memory = Memory(os.path.abspath(os.path.expanduser(memory)), verbose=0)
        if not (memory is None or isinstance(memory, Memory)):
            raise TypeError(f"memory must be a directory, a joblib.Memory or None; got {memory!r}.")
        return cls(memory if memory is not None and memory.location is not None else None)

    def __bool__(self) -> bool:
        return self.memory is not None

    def get_or_compute(self, compute: Callable[[], Result], *inputs: Any) -> Result:
        """Return ``compute()``, which must depend only on `inputs` and voxgrove's source code."""
        if self.memory is None:
            return compute()
        cached_function = self.memory.cache(_compute_entry, ignore=["compute"], verbose=0)
        return cached_function(compute_hash(inputs, _hash_package_sources()), compute)


def _compute_entry(key: str, compute: Callable[[], Result]) -> Result:
    return compute()


@cache
def _hash_package_sources() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()
