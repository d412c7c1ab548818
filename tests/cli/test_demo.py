import io
import re
from contextlib import redirect_stdout

import nibabel as nib
import numpy as np
import pytest
from matplotlib.image import imread

from voxgrove import Volume
from voxgrove._cli import demo
from voxgrove._cli.main import main
from voxgrove.datasets import make_gliomas
from voxgrove.metrics import dice_score

N_IMAGES, IMAGE_SHAPE = 6, (36, 42, 30)
FILE_NAMES = "demo.png", "scan.nii.gz", "segmentation.nii.gz"


@pytest.fixture(scope="module")
def demo_output(tmp_path_factory):
    """Run a reduced demo; return its default output directory and its stdout."""
    directory = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as stdout:
        patch.setattr(demo, "_N_IMAGES", N_IMAGES)
        patch.setattr(demo, "_IMAGE_SHAPE", IMAGE_SHAPE)
        patch.setattr(demo, "_N_CROPS", 150)
        patch.setattr(demo, "_N_DEEP_TREES", 1)
        patch.setattr(demo, "_N_STEPS", 120)
        patch.chdir(directory)
        assert main(["demo"]) == 0
    return directory / "voxgrove-demo", stdout.getvalue()


@pytest.fixture
def runs(monkeypatch):
    """Replace training with stubs whose results differ per run; return the list of results."""
    runs = []

    def stub_segmentation():
        labels = np.full((4, 3, 2), len(runs), dtype=np.uint8)
        runs.append(demo._SegmentationResult(Volume(labels), labels, labels, labels))
        return runs[-1]

    monkeypatch.setattr(demo, "_run_segmentation", stub_segmentation)
    monkeypatch.setattr(demo, "_run_classification", lambda: None)
    monkeypatch.setattr(demo, "_render_figure", lambda *results: b"figure %d" % len(runs))
    return runs


@pytest.mark.parametrize("row", ["whole tumor", "core", "enhancing", "malignancy"])
def test_demo_forests_outperform_best_threshold(demo_output, row):
    scores = re.search(rf"  {row} +(\S+) +(\S+)", demo_output[1]).groups()
    forest_score, threshold_score = map(float, scores)
    assert forest_score > max(threshold_score, 0.7)


def test_demo_writes_held_out_image_with_its_segmentation(demo_output):
    image, labels = (nib.load(demo_output[0] / name) for name in FILE_NAMES[1:])
    gliomas = make_gliomas(N_IMAGES, IMAGE_SHAPE, random_state=0)
    (index,) = (i for i in (4, 5) if np.array_equal(gliomas.images[i].array, image.dataobj))
    assert np.array_equal(image.affine, labels.affine)
    assert dice_score(gliomas.labels[index], labels) > 0.7


def test_demo_figure_contains_color(demo_output):
    pixels = imread(demo_output[0] / "demo.png")
    assert np.mean(np.ptp(pixels[..., :3], axis=2) > 0.3) > 0.01


def test_compute_threshold_dice_finds_dark_region_in_any_channel():
    image = np.random.default_rng(0).uniform(1, 2, (6, 5, 4, 2))
    y_true = 4 * (image[..., 1] < 1.3)
    assert demo._compute_threshold_dice([Volume(image)], [Volume(y_true)], [4]) == 1


def test_demo_rerun_writes_to_new_subdirectory(tmp_path, runs, capsys):
    (tmp_path / "notes.txt").write_text("user data")
    for number, directory in enumerate((tmp_path, tmp_path / "run-2", tmp_path / "run-3"), 1):
        assert main(["demo", "-o", str(tmp_path)]) == 0
        assert f"Wrote to {directory}:" in capsys.readouterr().out
        assert (directory / "demo.png").read_bytes() == b"figure %d" % number
    assert (tmp_path / "demo.png").read_bytes() == b"figure 1"
    assert (tmp_path / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("n_previous_runs", [0, 1])
def test_demo_preserves_user_created_or_edited_files(tmp_path, runs, name, n_previous_runs):
    for _ in range(n_previous_runs):
        main(["demo", "-o", str(tmp_path)])
    user_files = tmp_path / name, tmp_path / "run-2"
    for path in user_files:
        path.write_text("user data")
    assert main(["demo", "-o", str(tmp_path)]) == 0
    assert [path.read_text() for path in user_files] == ["user data"] * 2
    assert {path.name for path in (tmp_path / "run-3").iterdir()} == set(FILE_NAMES)


@pytest.mark.parametrize("output", ["file", "file/directory"])
def test_demo_with_invalid_output_directory_fails_before_training(tmp_path, runs, capsys, output):
    (tmp_path / "file").touch()
    assert main(["demo", "-o", str(tmp_path / output)]) == 1
    assert re.fullmatch("voxgrove: error: .*file.*\n", capsys.readouterr().err)
    assert not runs


def test_demo_on_keyboard_interrupt_exits_without_traceback(tmp_path, monkeypatch, capsys):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "_run_segmentation", raise_interrupt)
    assert main(["demo", "-o", str(tmp_path)]) == 130
    assert capsys.readouterr().err == "voxgrove: interrupted\n"
    assert not list(tmp_path.iterdir())
