"""A killed process or a full disk preserves existing files, and a rerun completes the output."""

import signal
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest
from numpy.testing import assert_array_equal

from voxgrove import load, save
from voxgrove.datasets import load_brats
from voxgrove.sarf import SARFSegmenter

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and signals")

# A write beyond RLIMIT_FSIZE fails as on a full disk if SIGXFSZ is ignored. Otherwise the signal
# kills the process during the write.
SCRIPT = """
import resource, signal, sys
from voxgrove import datasets, load, save
model, cases = load("new"), datasets.load_brats(sys.argv[1]).images
model.predict_to_folder(cases[:2], "out")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[2] == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
if sys.argv[3] == "save":
    save(model, "old")
model.predict_to_folder(cases, "out", overwrite=True)
"""


@pytest.fixture(scope="module")
def model(brats_directory):
    data = load_brats(brats_directory)
    return SARFSegmenter(2, n_jobs=1, random_state=0).fit(data.images[:2], data.labels[:2])


@pytest.fixture(params=["kill", "full disk"])
def run_interrupted(request, model, brats_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(model, "new")

    def run_interrupted(operation, expected_path):
        command = [sys.executable, "-c", SCRIPT, brats_directory, request.param, operation]
        process = subprocess.run(command, capture_output=True, text=True)
        temporary_files = list(Path().rglob("*.part"))
        if request.param == "kill":
            assert (process.returncode, bool(temporary_files)) == (-signal.SIGXFSZ, True)
        else:
            assert expected_path in process.stderr.splitlines()[-1]
            assert (process.returncode, temporary_files) == (1, [])

    return run_interrupted


def test_interrupted_save_preserves_existing_file(run_interrupted, model):
    original = (Path(__file__).with_name("v1") / "segmenter.voxgrove").read_bytes()
    Path("old").write_bytes(original)
    run_interrupted("save", "old")
    assert Path("old").read_bytes() == original
    save(model, "old")
    assert repr(load("old")) == repr(model)
    assert not list(Path().glob("*.part"))


def test_interrupted_predict_to_folder_resumes(run_interrupted, model, brats_directory):
    run_interrupted("predict", "glioma_00")
    assert len(list(Path("out").glob("*.nii.gz"))) == 2
    cases = load_brats(brats_directory).images
    paths = model.predict_to_folder(cases, "out")
    assert sorted(map(Path.resolve, Path("out").iterdir())) == [path.resolve() for path in paths]
    for path, expected in zip(paths, model.predict(cases), strict=True):
        assert_array_equal(nib.load(path).dataobj, expected.dataobj)
