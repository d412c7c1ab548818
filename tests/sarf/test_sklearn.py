"""The segmenter as a scikit-learn estimator.

scikit-learn's checks that need no data run unchanged. The others fit on tabular data, so each is
replaced by a test on images:

=================================================  ==============================================
check_estimators_fit_returns_self,                 test_fit_adds_only_fitted_attributes
check_dont_overwrite_parameters,
check_estimators_overwrite_params,
check_fit_check_is_fitted
check_estimators_unfitted                          test_unfitted_model_raises_not_fitted_error
check_fit_idempotent                               test_refit_discards_earlier_state
check_dict_unchanged                               test_predict_does_not_modify_model
check_estimators_pickle                            test_pickle_preserves_predictions
check_methods_sample_order_invariance,             test_predict_is_independent_of_batch
check_methods_subset_invariance
check_readonly_memmap_input,                       test_predict_ignores_layout_and_dtype
check_estimators_dtypes, check_f_contiguous_*
check_pipeline_consistency,                        test_pipeline_accepts_ragged_cases
check_fit_score_takes_y
check_estimators_empty_data_messages,              test_fit_rejects_invalid_data
check_requires_y_none, check_fit1d,
check_complex_data, check_dtype_object,
check_estimators_nan_inf, check_estimator_sparse_*
check_n_features_in, check_n_features_in_after_*,  test_predict_rejects_incompatible_cases
check_fit2d_predict1d
check_fit2d_1sample, check_fit2d_1feature          test_fit_accepts_tiny_cases
=================================================  ==============================================
"""

import copy
import io
import pickle
import sys

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from voxgrove import Volume
from voxgrove._utils import progress
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy
from voxgrove.sarf._data import dataset
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy

METHODS = "predict", "predict_proba", "predict_scale", "predict_uncertainty"


@pytest.fixture
def small_segmenter(make_segmenter):
    return make_segmenter(stages=[(2, 1)], n_estimators=3, n_kept_features=None, max_samples=1000)


@pytest.fixture
def fail_on_partition(monkeypatch):
    """Fail if any case is partitioned."""
    monkeypatch.setattr(
        Hierarchy,
        "build",
        lambda *arguments: pytest.fail("A case was partitioned before validation."),
    )


def assert_same_model(first, second, image):
    assert_array_equal(first.predict_proba([image])[0], second.predict_proba([image])[0])
    assert_array_equal(first.predict([image])[0], second.predict([image])[0])
    assert_array_equal(first.oob_dice_, second.oob_dice_)


@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_mixin_order",
        "check_valid_tag_types",
        "check_estimator_tags_renamed",
    ],
)
@pytest.mark.parametrize("cls", [SARFSegmenter, SupervoxelHierarchy])
def test_estimator_passes_data_free_sklearn_checks(cls, check):
    getattr(estimator_checks, check)(cls.__name__, cls())


def test_published_can_be_overridden_and_cloned():
    model = clone(SARFSegmenter.published(n_estimators=2))
    assert (model.n_estimators, model.transitions, model.atlas) == (2, "published", "mni152")


def test_fit_adds_only_fitted_attributes(small_segmenter, blobs):
    before = copy.deepcopy(vars(small_segmenter))
    assert small_segmenter.fit(blobs[0][:1], blobs[1][:1]) is small_segmenter
    assert small_segmenter.get_params() == before
    assert all(
        name.endswith("_") or name.startswith("_") for name in vars(small_segmenter).keys() - before
    )
    assert vars(clone(small_segmenter)) == before


def test_unfitted_model_raises_not_fitted_error(small_segmenter, blobs):
    for method in METHODS:
        with pytest.raises(NotFittedError):
            getattr(small_segmenter, method)(blobs[0])
    with pytest.raises(NotFittedError):
        small_segmenter.score(*blobs)
    assert not hasattr(small_segmenter, "feature_importances_")


def test_refit_discards_earlier_state(model, blobs):
    images, labels = blobs
    other = clone(model).fit([images[0].array[..., 0]], [labels[0].array > 0])
    assert_same_model(other.fit(images[:5], labels[:5]), model, images[6])


def test_predict_does_not_modify_model(model, blobs):
    model = copy.deepcopy(model)
    before = joblib.hash(model)
    for method in METHODS:
        getattr(model, method)(blobs[0][6:])
    assert joblib.hash(model) == before


def test_pickle_preserves_predictions(model, blobs, tmp_path):
    assert_same_model(pickle.loads(pickle.dumps(model)), model, blobs[0][6])
    joblib.dump(model, tmp_path / "model")
    assert_same_model(joblib.load(tmp_path / "model", mmap_mode="r"), model, blobs[0][6])


def test_predict_is_independent_of_batch(model, blobs):
    images = blobs[0]
    assert_array_equal(model.predict_proba(images[4:])[2], model.predict_proba(images[6:])[0])


def test_predict_ignores_layout_and_dtype(model, blobs, tmp_path):
    array, affine = blobs[0][6].array.round(), blobs[0][6].affine
    np.save(tmp_path / "case.npy", array)
    variants = [
        array,
        array.astype(np.float64),
        array.astype(">u2"),
        np.asfortranarray(array),
        array[::-1].copy()[::-1],
        np.load(tmp_path / "case.npy", mmap_mode="r"),
    ]
    first, *others = model.predict_proba([Volume(variant, affine=affine) for variant in variants])
    for other in others:
        assert_array_equal(other, first)


def test_pipeline_accepts_ragged_cases(small_segmenter, blobs):
    images, labels = ([v.array[i:] for i, v in enumerate(volumes[:3])] for volumes in blobs)
    first_channel = FunctionTransformer(lambda cases: [case[..., 0] for case in cases])
    pipeline = make_pipeline(first_channel, clone(small_segmenter)).fit(images, labels)
    reduced = first_channel.transform(images)
    assert pipeline.score(images, labels) == small_segmenter.fit(reduced, labels).score(
        reduced, labels
    )


def test_cross_validation_matches_manual_loop(small_segmenter, blobs):
    images, labels = ([v.array[i:] for i, v in enumerate(volumes[:4])] for volumes in blobs)
    scores = cross_val_score(small_segmenter, images, labels, cv=2, error_score="raise")
    predictions = cross_val_predict(small_segmenter, images, labels, cv=KFold(2))
    small_segmenter.fit(images[:2], labels[:2])
    assert scores[1] == small_segmenter.score(images[2:], labels[2:]) > 0
    assert_array_equal(predictions[3], small_segmenter.predict(images[3:])[0])
    assert [p.shape for p in predictions] == [label.shape for label in labels]


def test_grid_search_in_two_processes_matches_serial_scores(small_segmenter, blobs):
    images, labels = blobs[0][:4], blobs[1][:4]
    grid = {"min_samples_leaf": [100_000, 5]}
    search = GridSearchCV(small_segmenter, grid, cv=2, n_jobs=2, error_score="raise").fit(
        images, labels
    )
    assert search.best_params_ == {"min_samples_leaf": 5}
    assert (
        search.best_score_ == cross_val_score(search.best_estimator_, images, labels, cv=2).mean()
    )


def test_metadata_routing_passes_groups_once_requested(small_segmenter, blobs):
    images, labels, groups = blobs[0][:6], blobs[1][:6], np.repeat(["a", "b", "c"], 2)
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(ValueError, match="set_fit_request"):
            cross_validate(
                small_segmenter, images, labels, cv=GroupKFold(3), params={"groups": groups}
            )
        small_segmenter.set_fit_request(groups=True)
        results = cross_validate(
            small_segmenter,
            images,
            labels,
            cv=GroupKFold(3),
            params={"groups": groups},
            return_estimator=True,
        )
    # Each fold has four cases but two patients, which are too few for an out-of-bag score.
    assert all(np.isnan(fitted.oob_score_) for fitted in results["estimator"])
    assert small_segmenter.fit(images[:4], labels[:4]).oob_score_ > 0.5


@pytest.mark.parametrize(("n_cases", "n_jobs"), [(5, 2), (1, 3)])
def test_fit_does_not_depend_on_n_jobs(make_segmenter, blobs, n_cases, n_jobs):
    images, labels = blobs[0][:n_cases], blobs[1][:n_cases]
    serial, parallel = (make_segmenter(n_jobs=n).fit(images, labels) for n in (1, n_jobs))
    assert_same_model(serial, parallel, blobs[0][6])


def test_unseeded_fits_differ_and_preserve_global_state_and_input(small_segmenter, blobs):
    image, labels = blobs[0][0].array.copy(), blobs[1][0].array.copy()
    before = joblib.hash((np.random.get_state(), image, labels))  # noqa: NPY002
    small_segmenter.set_params(random_state=None)
    first, second = (
        small_segmenter.fit([image], [labels]).predict_proba([image])[0] for _ in range(2)
    )
    assert not np.array_equal(first, second)
    assert joblib.hash((np.random.get_state(), image, labels)) == before  # noqa: NPY002


@pytest.mark.parametrize("limit_bytes", [0, 150_000])
def test_fit_does_not_depend_on_cache_limit(model, blobs, monkeypatch, limit_bytes):
    monkeypatch.setattr(dataset, "_CACHE_LIMIT_BYTES", limit_bytes)
    assert_same_model(clone(model).fit(blobs[0][:5], blobs[1][:5]), model, blobs[0][6])


@pytest.mark.parametrize("name", SARFSegmenter().get_params())
def test_fit_with_invalid_type_names_parameter(small_segmenter, blobs, fail_on_partition, name):
    invalid_value = 1.5 if name == "memory" else "invalid"  # any string is a valid path
    with pytest.raises((TypeError, ValueError), match=f"{name}|RandomState"):
        small_segmenter.set_params(**{name: invalid_value}).fit(*blobs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_estimators", 0),
        ("n_estimators", 2.5),
        ("stages", []),
        ("stages", (3, 1)),
        ("stages", [(1, 2)]),
        ("stages", [(8, 1)]),
        ("stages", [(3, 0)]),
        ("max_features", 0),
        ("max_features", 2),
        ("max_cases", np.nan),
        ("max_samples", 0),
        ("n_kept_features", 0),
        ("n_thresholds", 0),
        ("min_samples_leaf", 0),
        ("compactness", np.nan),
        ("normalize", ["case"] * 3),
        ("shared_hierarchy", False),
        ("ignore_label", 0.5),
        ("n_jobs", 0),
    ],
)
def test_fit_with_out_of_range_value_names_parameter(
    make_segmenter, blobs, fail_on_partition, name, value
):
    with pytest.raises((TypeError, ValueError), match=name):
        make_segmenter(**{name: value}).fit(*blobs)


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda X, y: ([], []), "empty|no case|at least"),
        (lambda X, y: (X, None), r"\by\b"),
        (lambda X, y: (X, y[:1]), "2 cases, but y has 1"),
        (lambda X, y: (X, y, [0, 1, 2]), "groups"),
        (lambda X, y: (y, X), "swap|order"),
        (lambda X, y: (X, [y[0], y[1][1:]]), r"\(22, 18, 13\)"),
        (lambda X, y: ([X[0], X[1][..., :1]], y), "1 channel"),
        (lambda X, y: (X, [y[0], y[1] / 2]), "whole|integer"),
        (lambda X, y: (X, [0 * y[0], 0 * y[1]]), "label values"),
        (lambda X, y: ([X[0], X[1] * np.nan], y), "NaN"),
        (lambda X, y: ([X[0], X[1] * 1j], y), "complex"),
        (lambda X, y: ([X[0], X[1].astype(str)], y), "dtype|numbers"),
        (lambda X, y: (np.ones(2), np.arange(2)), "shape|case"),
        (lambda X, y: (sparse.eye_array(2).tocsr(), y), "csr|sparse"),
    ],
)
def test_fit_rejects_invalid_data(
    small_segmenter, blobs, fail_on_partition, corrupt_input, message
):
    X, y = ([volume.array for volume in volumes[:2]] for volumes in blobs)
    with pytest.raises((TypeError, ValueError), match=message):
        small_segmenter.fit(*corrupt_input(X, y))


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda case: Volume(case.array[..., 0], affine=case.affine), "1 channel.* 2"),
        (lambda case: case.array, "Volume"),
        (lambda case: case.array[0, 0, 0], "shape"),
        (lambda case: "missing.nii.gz", "missing.nii.gz"),
    ],
)
def test_predict_rejects_incompatible_cases(
    model, blobs, fail_on_partition, corrupt_input, message
):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        model.predict([blobs[0][0], corrupt_input(blobs[0][1])])


def test_score_rejects_mismatched_case_counts(model, blobs, fail_on_partition):
    with pytest.raises(ValueError, match="2 true label maps, but 7 cases"):
        model.score(blobs[0], blobs[1][:2])


@pytest.mark.parametrize("shape", [(2, 2), (9, 2), (4, 3, 2)])
@pytest.mark.parametrize("preset", [SARFSegmenter, SARFSegmenter.published])
def test_fit_accepts_tiny_cases(preset, shape):
    image = np.random.default_rng(0).normal(size=shape)
    model = preset(n_estimators=2, atlas=None, n_jobs=1, random_state=0)
    proba = model.fit([image], [image > np.median(image)]).predict_proba([image])[0]
    assert proba.sum(axis=-1) == pytest.approx(np.ones(shape))


def test_interrupted_refit_preserves_earlier_state(model, blobs, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    refitted = copy.deepcopy(model)
    with monkeypatch.context() as patch:
        patch.setattr(Hierarchy, "build", interrupt)
        with pytest.raises(KeyboardInterrupt):
            refitted.fit([blobs[0][0].array[..., 0]], [blobs[1][0].array > 0])
    assert_same_model(refitted, model, blobs[0][6])


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "is_shown"),
    [(True, False, True), ("auto", True, True), ("auto", False, False), (False, True, False)],
)
def test_progress_bar_follows_verbose_and_tty(
    small_segmenter, blobs, monkeypatch, verbose, is_terminal, is_shown
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
    small_segmenter.set_params(verbose=verbose).fit(blobs[0][:1], blobs[1][:1]).predict(
        blobs[0][:1]
    )
    text = stream.getvalue()
    assert ("Fitting" in text, "Predicting" in text, bool(text)) == (is_shown,) * 3


@pytest.mark.parametrize("n_cases", [1, 3])
@pytest.mark.parametrize("preset", [SARFSegmenter, SARFSegmenter.published])
def test_progress_bar_ends_at_100_percent(blobs, capsys, preset, n_cases):
    model = preset(n_estimators=3, atlas=None, n_jobs=1, random_state=0, verbose=True)
    model.fit(blobs[0][:n_cases], blobs[1][:n_cases])
    assert capsys.readouterr().err.split("\r")[-1].startswith("Fitting: 100%")
