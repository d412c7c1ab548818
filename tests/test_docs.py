"""Run every Python block and voxgrove command in the README and the manual, one page per test."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import dask_jobqueue
import nibabel as nib
import pandas as pd
import pytest
from distributed import LocalCluster
from matplotlib import pyplot

from voxgrove._cli.main import main
from voxgrove.datasets import make_gliomas
from voxgrove.deepforest import DeepForestSegmenter, DeepRandomForestClassifier, _config
from voxgrove.deepforest._segmentation import stacking
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._data import dataset

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE_BLOCK_PATTERN.search(p.read_text("utf-8"))
]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Phantoms, stored at the paths that the manual's examples read."""
    root, data = tmp_path_factory.mktemp("user"), make_gliomas(20, (24, 28, 20), 6, random_state=0)
    for directory in "scans", "masks":
        (root / directory).mkdir()
    for i, (name, image, labels) in enumerate(
        zip(data.names, data.images, data.labels, strict=True)
    ):
        (case := root / "BraTS2018" / name).mkdir(parents=True)
        arrays = *image.array.transpose(3, 0, 1, 2), labels.array
        for tag, array in zip((*data.channels, "seg"), arrays, strict=True):
            nib.save(nib.Nifti1Image(array, image.affine), case / f"{name}_{tag}.nii.gz")
        shutil.copytree(case, root / ("train" if i < 6 else "test") / name)
        shutil.copy(case / f"{name}_flair.nii.gz", root / f"scans/{name}.nii.gz")
        shutil.copy(case / f"{name}_seg.nii.gz", root / f"masks/{name}.nii.gz")
    cohort = {"scan": data.names, "patient": [i // 2 for i in range(20)], "died": [0, 0, 1, 1] * 5}
    pd.DataFrame(cohort).to_csv(root / "cohort.csv", index=False)
    return root


def create_local_cluster(n_workers, **job):
    """Replace `SLURMCluster`, after checking that dask-jobqueue accepts the job settings."""
    assert "#SBATCH" in dask_jobqueue.slurm.SLURMJob("tcp://127.0.0.1:1", **job).job_script()
    return LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_code_blocks_run_without_errors(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    if page.name != "segmentation.md":  # the only page that indexes 20 cases
        for case_directory in sorted(Path("BraTS2018").iterdir())[4:]:
            shutil.rmtree(case_directory)
    monkeypatch.setattr(dataset, "_MAX_AUGMENTED_VOXELS", 0)
    monkeypatch.setattr(dask_jobqueue, "SLURMCluster", create_local_cluster)
    monkeypatch.setattr(_config, "_STEP_LIMITS", (4, 4))
    monkeypatch.setattr(stacking, "choose_step_count", lambda *_: 4)
    for estimator_class in SARFSegmenter, DeepForestSegmenter, DeepRandomForestClassifier:
        monkeypatch.setattr(estimator_class.__init__, "__defaults__", (4,))  # n_estimators
    namespace = {}
    for language, block in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        else:  # `make package` tests the installation commands and the demo
            for arguments in re.findall(r"^voxgrove (?!demo)(.*)", block, re.M):
                assert main(shlex.split(arguments, comments=True)) == 0
    pyplot.close("all")


def test_api_reference_lists_every_public_name():
    sections = re.split(r"currentmodule:: ", (ROOT / "docs/api.rst").read_text("utf-8"))[1:]
    assert len(sections) == 8
    for section in sections:
        listed = re.findall(r"^   (\w+)$", section, re.M)
        assert sorted(listed) == sorted(import_module(section.split()[0]).__all__)
