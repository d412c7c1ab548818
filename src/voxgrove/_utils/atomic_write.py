"""Atomic file writes: a crash or a full disk never leaves a partial file at the target path."""

import errno
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

PathLike = str | os.PathLike[str]


@contextmanager
def hold_lock(lock_path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Exclude other threads and processes. The operating system releases the lock after a crash."""
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # a file system without locks
            raise
    try:
        yield
    finally:
        # filelock does not accept a lock on an unlinked file. Windows cannot unlink an open one.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Open a hidden temporary file in the directory of `path`; rename it to `path` on success.

    Concurrent writers of one path run one after the other.
    """
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: {path.parent} is not a directory.")
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with hold_lock(_get_lock_path(path)):
            with temporary_path.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(paths: Iterable[Path]) -> None:
    """Remove the temporary files left by a process that was killed while writing `paths`."""
    targets = set(paths)
    for directory in {path.parent for path in targets}:
        for temporary_path in directory.glob(".*.????????.part"):
            if (path := directory / temporary_path.name[1:].rsplit(".", 2)[0]) in targets:
                with hold_lock(_get_lock_path(path)):  # waits for a writer that is still running
                    temporary_path.unlink(missing_ok=True)


def _get_lock_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")
