import os
import shutil
from collections import Counter

import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV

from voxgrove import Volume, load, save
from voxgrove._imaging import Preprocessor
from voxgrove.datasets import load_brats
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy


@pytest.fixture
def call_counts(monkeypatch):
    """The number of calls that load or partition a case."""
    counts = Counter()

    def count_calls(cls, name, original):
        monkeypatch.setattr(cls, name, lambda *a: counts.update([name]) or original(*a))

    count_calls(Preprocessor, "load_case", Preprocessor.load_case)
    count_calls(Hierarchy, "build", Hierarchy.build)
    return counts


@pytest.mark.parametrize("seed", [0, None])
def test_memory_in_grid_search_loads_each_case_once(
    make_segmenter, blobs, call_counts, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("voxgrove.sarf._data.dataset._MIN_CASES_FOR_COPIES", 3)
    model = make_segmenter(stages=[(3, 2)], memory=tmp_path, random_state=seed)
    GridSearchCV(model, {"min_samples_leaf": [2, 5]}, cv=2).fit(*blobs)
    # An augmented copy depends on its case's index, which is another in one of the two folds.
    assert call_counts == {"load_case": 7, "build": 7 + 7 + 3}


def test_memory_does_not_change_predictions_and_is_not_saved(
    make_segmenter, model, blobs, tmp_path
):
    images, labels = blobs
    for _ in "cache miss", "cache hit":
        cached = make_segmenter(memory=tmp_path / "cache").fit(images[:5], labels[:5])
        assert_array_equal(*(m.predict_proba(images[5:6])[0] for m in (cached, model)))
    save(cached, tmp_path / "model")
    assert load(tmp_path / "model").memory is None


@pytest.mark.parametrize("edited", ["images", "labels"])
def test_memory_is_invalidated_by_edited_file(make_segmenter, brats_directory, tmp_path, edited):
    data = load_brats(shutil.copytree(brats_directory, tmp_path / "scans"))

    def fit(memory):
        model = make_segmenter(stages=[(3, 2)], memory=memory).fit(data.images[:2], data.labels[:2])
        return model.predict_proba(data.images[:1])[0].dataobj

    before = fit(tmp_path / "memory")
    target, *_, source = data.labels if edited == "labels" else (case[3] for case in data.images)
    status = target.stat()
    target.write_bytes(source.read_bytes())
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(after := fit(tmp_path / "memory"), fit(None))
    assert (after != before).any()


def test_memory_hit_repeats_warnings(make_segmenter, blobs, tmp_path):
    model = make_segmenter(stages=[(3, 2)], memory=tmp_path, on_shift="ignore").fit(
        blobs[0][:2], blobs[1][:2]
    )
    constant = Volume(blobs[0][0].array * 0, affine=blobs[0][0].affine)
    for _ in "cache miss", "cache hit":
        with pytest.warns(UserWarning, match="is a constant") as records:
            model.predict([constant])
        assert len(records) == 1
