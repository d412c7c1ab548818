import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from voxgrove import _tree
from voxgrove._utils import jit


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """A module with one kernel. It can be cached only in its own or a temporary home directory."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for variable in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    path = tmp_path / "doubling.py"
    path.write_text(
        "from voxgrove._utils.jit import kernel\n@kernel\ndef double(x): return 2 * x\n"
    )
    return path


def test_kernel_is_cached_next_to_its_source(module_path):
    assert runpy.run_path(str(module_path))["double"](21) == 42
    assert list(module_path.parent.glob("__pycache__/*.nbc"))


def test_kernel_compiles_and_logs_only_in_first_process(module_path):
    command = [sys.executable, "-c", "import doubling; doubling.double(21)"]
    first, second = (
        subprocess.run(command, cwd=module_path.parent, capture_output=True, check=True)
        for _ in range(2)
    )
    assert (first.stderr.count(b"is compiling"), second.stderr) == (1, b"")


def test_kernel_runs_without_writable_cache_directory(module_path):
    for name in "__pycache__", "home":  # a regular file blocks mkdir, even for root
        module_path.with_name(name).touch()
    double = runpy.run_path(str(module_path))["double"]
    assert double(21) == 42
    assert double.dispatcher.stats.cache_path is None


def test_compile_listener_supports_user_numba_code(module_path):
    runpy.run_path(str(module_path))["double"](21)

    @numba.njit
    def count_items():
        with numba.objmode(n="intp"):
            n = len({1, 2})
        return n

    assert count_items() == 2


def test_kernel_cache_key_covers_every_tree_source():
    expected = set(Path(_tree.__file__).parent.rglob("*.py"))
    assert len(expected) > 5
    assert set(jit._TREE_SOURCES) == expected
