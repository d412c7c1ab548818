import shutil

import pytest

from voxgrove._cli.main import main


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty directory; return its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture(scope="session")
def model_path(brats_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "glioma.voxgrove"
    options = "--method", "sarf", "--trees", "4"
    assert main(["fit", str(brats_directory), "-o", str(path), *options]) == 0
    return path


@pytest.fixture
def data_directory(brats_directory, tmp_path):
    """A copy of the dataset that the test may modify."""
    return shutil.copytree(brats_directory, tmp_path / "scans")
