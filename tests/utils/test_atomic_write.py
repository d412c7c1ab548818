import time

from voxgrove._utils.atomic_write import hold_lock, remove_temporary_files, write_atomically
from voxgrove._utils.executors import map_threads


def test_concurrent_writers_of_one_path_succeed(tmp_path):
    path = tmp_path / "model"

    def write_file(index):
        with write_atomically(path) as file:
            time.sleep(0.002)
            file.write(bytes([index]) * 100)
        remove_temporary_files([path])

    map_threads(write_file, range(12), 3)
    assert list(tmp_path.iterdir()) == [path]
    assert len(set(path.read_bytes())) == 1


def test_hold_lock_excludes_other_threads_despite_stale_file(tmp_path):
    (tmp_path / "lock").touch()
    events = []

    def record_events(_):
        with hold_lock(tmp_path / "lock"):
            events.append("enter")
            time.sleep(0.002)
            events.append("exit")

    map_threads(record_events, range(12), 3)
    assert events == ["enter", "exit"] * 12
