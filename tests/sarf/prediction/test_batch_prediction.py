import copy
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import voxgrove
from voxgrove.datasets import load_brats, load_case_folders
from voxgrove.sarf._prediction import batch_prediction
from voxgrove.sarf._prediction.prediction import SegmentationModel


@pytest.fixture(scope="module")
def fitted_model(make_segmenter, brats_directory):
    data = load_brats(brats_directory)
    return make_segmenter().fit(data.images[:3], data.labels[:3])


@pytest.fixture
def cases(brats_directory, tmp_path):
    return load_brats(shutil.copytree(brats_directory, tmp_path / "scans")).images[3:]


@pytest.fixture
def predicted_cases(monkeypatch):
    """The cases that have been predicted."""
    calls, predict = [], SegmentationModel.predict
    monkeypatch.setattr(
        SegmentationModel, "predict", lambda m, case, *a: calls.append(case) or predict(m, case, *a)
    )
    return calls


def test_predict_to_folder_matches_predict(fitted_model, cases, tmp_path):
    paths = fitted_model.predict_to_folder(cases, tmp_path / "out", probabilities=True, scales=True)
    assert paths == [tmp_path / f"out/glioma_00{i}.nii.gz" for i in (3, 4, 5)]
    methods = {
        "": fitted_model.predict,
        "probabilities": fitted_model.predict_proba,
        "scales": fitted_model.predict_scale,
    }
    for subdirectory, method in methods.items():
        (expected,), actual = (
            method(cases[1:2]),
            nib.load(tmp_path / "out" / subdirectory / paths[1].name),
        )
        assert_array_equal(np.asarray(actual.dataobj), np.asarray(expected.dataobj), strict=True)
        assert_array_equal(actual.affine, nib.load(cases[1][0]).affine)


def test_predict_to_folder_preserves_affine_of_in_memory_cases(model, blobs, tmp_path):
    (path,) = model.predict_to_folder(blobs[0][5:6], tmp_path, names=["Müller 1"])
    assert path.name == "Müller 1.nii.gz"
    assert_array_equal(nib.load(path).affine, blobs[0][5].affine)
    assert_array_equal(nib.load(path).dataobj, model.predict(blobs[0][5:6])[0])


def test_predict_to_folder_overlaps_io_with_computation(fitted_model, cases, tmp_path, monkeypatch):
    """The barrier opens only if job 1 writes, job 2 predicts and job 3 reads concurrently."""
    barrier = threading.Barrier(3, timeout=20)

    def block_call(target, name, call_number):
        original, calls = getattr(target, name), itertools.count(1)

        def wrapper(*arguments):
            if next(calls) == call_number:
                barrier.wait()
            return original(*arguments)

        monkeypatch.setattr(target, name, wrapper)

    block_call(batch_prediction, "write_atomically", 1)
    block_call(SegmentationModel, "predict", 2)
    block_call(batch_prediction.PredictionJob, "compute_fingerprint", 3)
    monkeypatch.setattr(fitted_model, "n_jobs", 1)
    assert all(path.exists() for path in fitted_model.predict_to_folder(cases, tmp_path / "out"))


def test_predict_to_folder_resumes_with_missing_cases_only(
    fitted_model, cases, tmp_path, predicted_cases
):
    fitted_model.predict_to_folder(cases[:2], tmp_path / "out")
    voxgrove.save(fitted_model, tmp_path / "model")
    voxgrove.load(tmp_path / "model").predict_to_folder(cases, tmp_path / "out")
    assert sorted(predicted_cases) == cases


@pytest.mark.parametrize("n_removed_bytes", [4, 3000])
def test_predict_to_folder_rewrites_truncated_output(model, blobs, tmp_path, n_removed_bytes):
    model.predict_to_folder(blobs[0][:1], tmp_path, probabilities=True)
    path = tmp_path / "probabilities/case_000.nii.gz"
    expected = path.read_bytes()
    path.write_bytes(expected[:-n_removed_bytes])
    model.predict_to_folder(blobs[0][:1], tmp_path, probabilities=True)
    assert path.read_bytes() == expected


def test_predict_to_folder_overwrite_updates_earlier_optional_outputs(model, blobs, tmp_path):
    model.predict_to_folder(blobs[0][:1], tmp_path, scales=True)
    model.predict_to_folder(blobs[0][1:2], tmp_path, overwrite=True)
    actual = nib.load(tmp_path / "scales/case_000.nii.gz").dataobj
    assert_array_equal(actual, model.predict_scale(blobs[0][1:2])[0])


@pytest.mark.filterwarnings("ignore:Waiting for another call")
def test_predict_to_folder_excludes_concurrent_model(model, blobs, tmp_path):
    other = copy.copy(model)
    other.decision_ = model.decision_._replace(min_component_fraction=0.5)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(m.predict_to_folder, blobs[0][:2], tmp_path) for m in (model, other)]
    assert {type(future.exception()) for future in futures} == {type(None), FileExistsError}
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "case_000.nii.gz",
        "case_001.nii.gz",
    ]


def test_predict_to_folder_accepts_other_cases_of_another_model(model, blobs, tmp_path):
    """The folds of a cross-validation share one output directory."""
    other = copy.copy(model)
    other.decision_ = model.decision_._replace(min_component_fraction=0.5)
    paths = model.predict_to_folder(blobs[0][:1], tmp_path, names=["a"])
    paths += other.predict_to_folder(blobs[0][1:2], tmp_path, names=["b"])
    assert sorted(tmp_path.iterdir()) == paths


def test_predict_to_folder_continues_after_corrupted_case(
    fitted_model, cases, tmp_path, predicted_cases
):
    original_bytes = cases[0][2].read_bytes()
    cases[0][2].write_bytes(original_bytes[:5000])
    with pytest.raises(ValueError, match=r"1 of 3 cases failed.*glioma_003_t2\.nii\.gz"):
        fitted_model.predict_to_folder(cases, tmp_path / "out")
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        f"glioma_00{i}.nii.gz" for i in (4, 5)
    ]
    cases[0][2].write_bytes(original_bytes)
    fitted_model.predict_to_folder(cases, tmp_path / "out")
    assert (sorted(predicted_cases[:3]), predicted_cases[3:]) == (cases, cases[:1])


@pytest.mark.parametrize("change", ["model", "scan", "result"])
def test_predict_to_folder_rejects_existing_file_with_other_fingerprint(
    fitted_model, cases, tmp_path, change, monkeypatch
):
    (path,) = fitted_model.predict_to_folder(cases[2:], tmp_path / "out")
    if change == "model":
        monkeypatch.setattr(
            fitted_model, "decision_", fitted_model.decision_._replace(min_component_fraction=0.5)
        )
    else:
        shutil.copy(cases[0][0], cases[2][0] if change == "scan" else path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match=r"glioma_005\.nii\.gz exists"):
        fitted_model.predict_to_folder(cases, tmp_path / "out")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)
    fitted_model.predict_to_folder(cases, tmp_path / "out", overwrite=True)
    assert path.read_bytes() != before


def test_predict_to_folder_rejects_input_file_as_output(fitted_model, cases, tmp_path):
    (tmp_path / "link").symlink_to(cases[0][0].parent)
    with pytest.raises(FileExistsError, match="is an input"):
        fitted_model.predict_to_folder(
            cases[:1], tmp_path / "link", names=["glioma_003_t2"], overwrite=True
        )


@pytest.mark.parametrize("names", [["a", "a"], ["a", "A"], ["a", "../b"], ["a", ""], ["a"], "ab"])
def test_predict_to_folder_rejects_invalid_names(fitted_model, cases, tmp_path, names):
    with pytest.raises(ValueError, match="name"):
        fitted_model.predict_to_folder(cases[:2], tmp_path / "out", names=names)


def test_predict_to_folder_names_identical_file_names_by_directory(fitted_model, cases, tmp_path):
    renamed_cases = [
        [path.rename(path.with_name(path.name[11:])) for path in case] for case in cases[:2]
    ]
    paths = fitted_model.predict_to_folder(renamed_cases, tmp_path / "out")
    assert [path.name for path in paths] == ["glioma_003.nii.gz", "glioma_004.nii.gz"]


def test_predict_reorders_channels_from_another_loader(fitted_model, brats_directory):
    sorted_by_name, training_order = (
        f(brats_directory).images[4] for f in (load_case_folders, load_brats)
    )
    assert sorted_by_name != training_order
    actual, expected = fitted_model.predict([sorted_by_name, training_order])
    assert_array_equal(actual.dataobj, expected.dataobj)
