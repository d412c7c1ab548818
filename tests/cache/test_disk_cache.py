from pathlib import Path

import voxgrove
from voxgrove._cache import disk_cache
from voxgrove._cache.disk_cache import Cache


def test_source_hash_depends_on_every_module_of_the_package(monkeypatch):
    sources = list(Path(voxgrove.__file__).parent.rglob("*.py"))
    assert len(sources) > 100
    contents = {path: path.read_bytes() for path in sources}
    monkeypatch.setattr(Path, "read_bytes", lambda path: contents[path])
    hash_sources = disk_cache._hash_package_sources.__wrapped__  # bypasses functools.cache
    hashes = {hash_sources()}
    for path in sources:
        contents[path] += b"# edited"
        hashes.add(hash_sources())
    assert len(hashes) == len(sources) + 1


def test_get_or_compute_recomputes_when_source_hash_changes(tmp_path, monkeypatch):
    cache = Cache.open(tmp_path)
    assert cache.get_or_compute(lambda: "first", 1) == "first"
    assert cache.get_or_compute(lambda: "second", 1) == "first"
    monkeypatch.setattr(disk_cache, "_hash_package_sources", lambda: b"edited")
    assert cache.get_or_compute(lambda: "second", 1) == "second"
