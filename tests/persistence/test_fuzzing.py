import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from voxgrove import load


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
@pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") != "1", reason="needs NUMBA_BOUNDSCHECK=1")
def test_corrupt_files_cause_no_crash_hang_or_memory_exhaustion(estimator_cases, tmp_path):
    inputs = {name: (X[:2], method) for name, (_, X, _, method) in estimator_cases.items()}
    del inputs["custom_network"]  # loading it needs the factory
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    script = Path(__file__).with_name("fuzzing.py")
    command = [sys.executable, script, "0", "1500", tmp_path / "inputs"]
    outcomes = json.loads(subprocess.check_output(command))
    assert set(outcomes) <= {"load rejected", "prediction rejected", "predicted"}
    assert min(outcomes["load rejected"], outcomes["predicted"]) > 100


def test_load_rejects_zip_bomb_before_decompression(tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", "never parsed")
        archive.writestr("arrays/0.npy", bytes(2**25))
    with pytest.raises(ValueError, match="exceeds the limit"):
        load(tmp_path / "model")


@pytest.mark.parametrize(("name", "value"), [("memory", "cache_directory"), ("n_jobs", 1.5)])
def test_load_rejects_stored_memory_or_invalid_n_jobs(name, value, tmp_path):
    source = Path(__file__).with_name("v1") / "segmenter.voxgrove"
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(tmp_path / "model", "w") as modified:
        manifest = json.loads(original.read("manifest.json"))
        manifest["model"]["parameters"][name] = value
        for member in original.namelist():
            is_manifest = member == "manifest.json"
            modified.writestr(
                member, json.dumps(manifest) if is_manifest else original.read(member)
            )
    with pytest.raises(ValueError, match=name):
        load(tmp_path / "model")
