"""Lazy imports of large dependencies."""

import subprocess
import sys


def list_loaded_modules(code):
    """Run code in a new interpreter; return the names of the modules that it loaded."""
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_import_sarf_loads_no_large_dependency():
    modules = list_loaded_modules("import voxgrove.sarf, voxgrove.datasets, voxgrove.metrics")
    assert "voxgrove.sarf._segmenter" in modules
    assert not modules & {"torch", "matplotlib", "numba"}


def test_cli_help_loads_no_large_dependency():
    modules = list_loaded_modules("from voxgrove._cli.main import main; main(['demo', '--help'])")
    assert "voxgrove._cli.main" in modules
    assert not modules & {"torch", "matplotlib", "sklearn"}
