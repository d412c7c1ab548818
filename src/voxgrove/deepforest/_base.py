"""The base class of the deep forests: fitting, traversal and inspection, for any objective."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, _safe_indexing, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from voxgrove._tree import encode_groups
from voxgrove._utils.covariates import Fields, check_identifiers
from voxgrove._utils.executors import resolve_n_jobs
from voxgrove._utils.patients import PatientGuard, get_patient_columns, resolve_groups
from voxgrove._utils.seeding import draw_seeds
from voxgrove._utils.shift import ShiftDetector, Statistics, report_shifts, summarize_shifts
from voxgrove._utils.validation import get_field_names
from voxgrove.deepforest._config import (
    DeepForestParameters,
    check_parameters,
    check_prediction_parameters,
    copy_parameters,
)
from voxgrove.deepforest._data.covariates import StandardizingEncoder, split_fields
from voxgrove.deepforest._data.shift import compute_statistics
from voxgrove.deepforest._data.validation import (
    Standardizer,
    as_array_like,
    bind_fit_arguments,
    check_sample_weight,
    get_channel_axis,
)
from voxgrove.deepforest._encoders.views import NetworkInputs
from voxgrove.deepforest._ensemble.forest import DeepForest
from voxgrove.deepforest._ensemble.forest_builder import ForestBuilder
from voxgrove.deepforest._ensemble.occlusion import compute_occlusion_map
from voxgrove.deepforest._objectives.base import FloatArray, Objective
from voxgrove.deepforest._schema import hash_training_data
from voxgrove.deepforest._training.device import disable_tf32, resolve_device
from voxgrove.deepforest._training.threads import TorchThreadPool

_MAX_BATCH_VALUES = 2**20  # bounds the memory of each thread's activations during prediction
# A warm start requires the same `network`, and these parameters, which the stored hash covers.
_WARM_START_PARAMETERS = "backbone", "views", "bootstrap", "channel_axis"


class EncodedTargets(NamedTuple):
    """An objective, with targets of shape (n_samples, ...) and weights of shape (n_samples,)."""

    objective: Objective
    targets: NDArray[Any]
    weights: FloatArray


class BaseDeepForest(
    DeepForestParameters, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC
):
    """A deep forest for any `Objective`."""

    _criteria: ClassVar[tuple[str, ...]]
    _oob_attribute: ClassVar[str] = "oob_prediction_"
    _patient_guard = PatientGuard()  # a model file has no patients, so a loaded forest keeps this

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @abstractmethod
    def _encode_targets(self, y: Any, weights: FloatArray, groups: Any) -> EncodedTargets:
        """Validate and encode `y`, and set the attributes that `_postprocess_outputs` requires.

        `groups` has the patient index of each sample, or is None if the patients are unknown.
        """

    @abstractmethod
    def _postprocess_outputs(self, values: FloatArray) -> FloatArray:
        """Convert the objective's values, on the last axis, to the estimator's predictions."""

    @abstractmethod
    def _score_predictions(self, y: Any, predictions: FloatArray, weights: FloatArray) -> float:
        """Compute the metric of `score` from encoded targets and postprocessed predictions."""

    @abstractmethod
    def _serialize_targets(self) -> Any:
        """Return the attributes that `_encode_targets` has set, as plain data."""

    @abstractmethod
    def _deserialize_targets(self, data: Any) -> Objective:
        """Validate and restore the result of `_serialize_targets`, and return the objective."""

    def _should_calibrate(self, has_groups: bool) -> bool:
        return False

    def _fit_calibration(self, values: FloatArray, targets: NDArray, weights: FloatArray) -> None:
        """Calibrate the predictions on out-of-bag `values`, if `_should_calibrate` is True."""

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *args: ArrayLike | None,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Build the trees and train their networks.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
            Feature vectors, or 2D or 3D images with channels first, last or absent; any real dtype.
            Or a structured array or DataFrame with these in the field "image", and covariates.
        y : array-like of shape (n_samples,)
        *args
            `groups`, and then `sample_weight`. scikit-learn has `sample_weight` in the third
            position, so numbers that could be weights are accepted only by keyword.
        groups : array-like of shape (n_samples,), optional
            The patient ID of each sample, an integer or a string. The bootstrap then resamples
            entire patients. The default is the patient column of X, which is never a covariate,
            or the patients that a lesion transformer has attached to its output.
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        groups, sample_weight = bind_fit_arguments(args, groups, sample_weight)
        check_parameters(self, self._criteria)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        working_copy = copy.copy(self)  # a failed or interrupted fit must not modify `self`
        for name in "oob_score_", self._oob_attribute:
            working_copy.__dict__.pop(name, None)
        working_copy._fit(X, y, groups, sample_weight)
        self.__dict__ = working_copy.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: ArrayLike | None, sample_weight: Any) -> None:
        device, n_threads = resolve_device(self.device), resolve_n_jobs(self.n_jobs)
        images, fields = split_fields(X)
        images = validate_data(self, as_array_like(images), allow_nd=True)
        sample_weight = check_sample_weight(sample_weight, len(images))
        groups = resolve_groups(X, groups)
        patients = encode_groups(groups, len(images))
        check_identifiers(get_field_names(X))
        known_patients = None if groups is None else patients
        objective, targets, weights = self._encode_targets(y, sample_weight, known_patients)
        rows = np.flatnonzero(weights)  # samples of weight 0 must not affect the bootstrap either
        group_indices = encode_groups(patients[rows], len(rows))
        channel_axis = get_channel_axis(X, images.shape[1:], self.channel_axis)
        if len(rows) < len(images):
            X = _safe_indexing(X, rows) if get_patient_columns(X) else None
            images, fields = images[rows], _select_rows(fields, rows)
        self._patient_guard = PatientGuard.fit(X, images)
        self.standardizer_ = Standardizer.fit(images, channel_axis)
        row_groups = None if groups is None else np.asarray(groups)[rows]
        self.covariates_ = StandardizingEncoder.fit(fields, len(rows), row_groups)
        statistics = self._compute_statistics(images, fields)
        self.shift_detector_ = ShiftDetector.fit(statistics, group_indices.max() + 1)
        inputs = self._standardize_inputs(images, fields)
        target_data = targets[rows], objective, weights[rows], group_indices
        previous = self._get_warm_start_forest(inputs, target_data)
        seeds = [tree.seed for tree in previous.trees]
        seeds += draw_seeds(self.random_state, self.n_estimators)[len(seeds) :].tolist()

        builder = ForestBuilder(copy_parameters(self), *target_data)
        n_training_threads = n_threads if device.type == "cpu" else 1
        with disable_tf32(device), TorchThreadPool(n_training_threads) as threads:
            forest, encoded = builder.build_forest(inputs.to(device), previous, seeds, threads)
        self.forest_, should_calibrate = forest, self._should_calibrate(groups is not None)
        if self.oob_score or should_calibrate:
            values = np.full((len(weights), len(forest.trees[0].nodes[0].prior)), np.nan)
            with TorchThreadPool(n_threads) as threads:
                values[rows] = builder.predict_out_of_bag(forest.trees, encoded, threads)
            has_oob = ~np.isnan(values[:, 0])
            if should_calibrate and has_oob.any():
                self._fit_calibration(values[has_oob], targets[has_oob], weights[has_oob])
            if self.oob_score:  # the score is weighted by sample_weight, but not by class_weight
                self._set_oob_attributes(values, targets, sample_weight, len(rows))

    def _get_warm_start_forest(self, inputs: NetworkInputs, target_data: tuple) -> DeepForest:
        """Update the hash of the training data, and return the forest to extend, possibly empty."""
        parameters = [getattr(copy_parameters(self), name) for name in _WARM_START_PARAMETERS]
        arrays = inputs.values.numpy(), inputs.covariates.numpy()
        previous_hash = getattr(self, "_training_hash", None)
        self._training_hash = hash_training_data((arrays, target_data, parameters))
        if not self.warm_start or previous_hash is None:
            self._fitted_network = self.network
            return DeepForest([], {})
        if self.network != self._fitted_network:
            raise ValueError(
                f"warm_start=True requires network={self._fitted_network!r}, as in the previous "
                f"fit; got {self.network!r}. Set warm_start=False."
            )
        if previous_hash != self._training_hash:
            raise ValueError(
                "warm_start=True requires the same X, y, groups, sample and class weights, "
                f"{', '.join(_WARM_START_PARAMETERS)} as the previous fit. Set warm_start=False."
            )
        if self.n_estimators < len(self.forest_.trees):
            raise ValueError(
                f"With warm_start=True, n_estimators must be at least {len(self.forest_.trees)}, "
                f"the number of fitted trees; got {self.n_estimators}."
            )
        return self.forest_

    def _set_oob_attributes(
        self, values: FloatArray, targets: NDArray, weights: FloatArray, n_samples: int
    ) -> None:
        predictions = self._postprocess_outputs(values)
        rows = np.flatnonzero(~np.isnan(values[:, 0]))
        if len(rows) < n_samples:
            warnings.warn(
                f"{n_samples - len(rows)} of {n_samples} samples are in every tree's bag, so "
                f"oob_score_ omits them. Increase n_estimators (currently {self.n_estimators}).",
                stacklevel=4,
            )
        setattr(self, self._oob_attribute, predictions)
        arguments = targets[rows], predictions[rows], weights[rows]
        self.oob_score_ = self._score_predictions(*arguments) if len(rows) else np.nan

    @property
    def n_networks_(self) -> NDArray[np.intp]:
        """The number of trained networks in each tree, of shape (n_estimators,)."""
        return np.array([len(curves) for curves in self.loss_curves_])

    @property
    def loss_curves_(self) -> list[dict[int, NDArray[np.float32]]]:
        """For each tree, the training loss at each step, by node index. Node 0 is the root."""
        check_is_fitted(self)
        return [
            {index: node.losses for index, node in enumerate(tree.nodes) if len(node.losses)}
            for tree in self.forest_.trees
        ]

    def predict_trees(self, X: ArrayLike, max_depth: int | None = None) -> FloatArray:
        """Return the predictions of each tree: probabilities, values or risks.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        max_depth : int, optional
            Truncate the trees at this depth. With 0, only the root networks are used.

        Returns
        -------
        ndarray of shape (n_estimators, n_samples) or (n_estimators, n_samples, n_classes)
        """
        if max_depth is not None:
            check_scalar(max_depth, "max_depth", Integral, min_val=0)
        values = self._predict_tree_values(self._iter_input_batches(X), max_depth)
        return self._postprocess_outputs(values)

    def transform(self, X: ArrayLike) -> NDArray[np.float32]:
        """Return the learned features: the penultimate layers of the root networks, concatenated.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        batches = self._iter_input_batches(X)
        with TorchThreadPool(resolve_n_jobs(self.n_jobs)) as threads:
            return np.concatenate([self.forest_.compute_features(b, threads) for b in batches])

    @property
    def _n_features_out(self) -> int:
        networks = (tree.nodes[0].network for tree in self.forest_.trees)
        return sum(network.head.in_features for network in networks if network is not None)

    def predict_spread(self, X: ArrayLike) -> FloatArray:
        """Return the standard deviation of `predict_trees` over the trees."""
        return self.predict_trees(X).std(axis=0)

    def apply(self, X: ArrayLike) -> NDArray[np.intp]:
        """Return each sample's leaf index in each tree, of shape (n_samples, n_estimators)."""
        # A child has a higher index than its parent, so the leaf has the highest on the path.
        paths = self._compute_node_indicators(X)
        return np.column_stack([(path * np.arange(path.shape[1])).max(axis=1) for path in paths])

    def decision_path(self, X: ArrayLike) -> tuple[sparse.csr_matrix, NDArray[np.intp]]:
        """Return the nodes on the path of each sample, in the format of scikit-learn's forests.

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Tree i has the columns ``n_nodes_ptr[i]:n_nodes_ptr[i + 1]``.
        """
        paths = self._compute_node_indicators(X)
        n_nodes_ptr = np.cumsum([0, *(path.shape[1] for path in paths)])
        return sparse.csr_matrix(np.hstack(paths), dtype=np.int64), n_nodes_ptr

    def saliency(self, X: ArrayLike) -> FloatArray:
        """Compute an occlusion sensitivity map for each image, using a sliding window.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
            Images. Each requires 81 predictions in 2D, and 125 in 3D.

        Returns
        -------
        ndarray of shape (n_samples, ...), the shape of X without its channel axis
            The decrease in the predicted class's probability, the value or the risk when a pixel's
            neighborhood is replaced by the image's median. An increase gives a negative value.
        """

        def predict_batch(batch: NetworkInputs) -> FloatArray:
            values = self._predict_tree_values([batch]).mean(axis=0)
            return self._postprocess_outputs(values).reshape(len(batch), -1)

        def compute_map(sample: NetworkInputs) -> FloatArray:
            if sample.values.ndim == 2:
                raise ValueError("saliency requires images; the forest was fitted on flat data.")
            column = predict_batch(sample).argmax()
            return compute_occlusion_map(sample, lambda batch: predict_batch(batch)[:, column])

        return np.array([compute_map(sample) for sample in self._iter_input_batches(X, 1)])

    def _predict_mean(self, X: ArrayLike) -> FloatArray:
        """Return the mean of the trees' values, of shape (n_samples, n_values)."""
        return self._predict_tree_values(self._iter_input_batches(X)).mean(axis=0)

    def _predict_tree_values(
        self, batches: Iterable[NetworkInputs], max_depth: int | None = None
    ) -> FloatArray:
        """Return the values of each tree, of shape (n_trees, n_samples, n_values)."""
        values = np.array(self._traverse_trees(batches, "predictions", max_depth))
        if not np.isfinite(values).all():
            raise ValueError("The predictions for X overflow. Refit with a lower learning_rate.")
        return values

    def _compute_node_indicators(self, X: ArrayLike) -> list[NDArray[np.bool_]]:
        return self._traverse_trees(self._iter_input_batches(X), "node_indicator")

    def _traverse_trees(
        self, batches: Iterable[NetworkInputs], attribute: str, max_depth: int | None = None
    ) -> list[NDArray[Any]]:
        """Return one `attribute` of each tree's `TraversalResult`, concatenated over `batches`."""
        with TorchThreadPool(resolve_n_jobs(self.n_jobs)) as threads:
            by_batch = (self.forest_.traverse(batch, threads, max_depth) for batch in batches)
            arrays = [[getattr(result, attribute) for result in results] for results in by_batch]
        return [np.concatenate(tree_arrays) for tree_arrays in zip(*arrays, strict=True)]

    def _iter_input_batches(self, X: ArrayLike, size: int | None = None) -> Iterator[NetworkInputs]:
        """Validate `X` immediately, and standardize it lazily in batches of `size` samples."""
        check_is_fitted(self)
        check_prediction_parameters(self)
        fitted_names = *self.covariates_.encodings, *getattr(self, "feature_names_in_", ())
        images, fields = split_fields(X, fitted_names)
        images = as_array_like(images)
        self.standardizer_.check_shape(images)
        images = validate_data(self, images, reset=False, allow_nd=True)
        self.covariates_.check_names(fields)
        if not self.allow_training_patients:
            self._patient_guard.check_overlap(X, images)
        if self.on_shift != "ignore":
            self._check_shift(images, fields)
        size = size or max(32, _MAX_BATCH_VALUES // images[0].size)
        slices = (slice(start, start + size) for start in range(0, len(images), size))
        return (self._standardize_inputs(images[s], _select_rows(fields, s)) for s in slices)

    def _check_shift(self, images: NDArray[Any], fields: Fields) -> None:
        detector = self.shift_detector_
        shifts = detector.describe_shifts(self._compute_statistics(images, fields))
        shifts += self.covariates_.describe_shifts(fields, detector.samples_per_patient)
        report_shifts(summarize_shifts(shifts), self.on_shift)

    def _compute_statistics(self, images: NDArray[Any], fields: Fields) -> list[Statistics]:
        numbers = self.covariates_.select_numbers(fields)
        return compute_statistics(images, self.standardizer_, numbers)

    def _standardize_inputs(self, images: NDArray[Any], fields: Fields) -> NetworkInputs:
        covariates = self.covariates_.transform(fields, len(images))
        return NetworkInputs(self.standardizer_.transform(images), covariates)


def _select_rows(fields: Fields, rows: NDArray[np.intp] | slice) -> Fields:
    return {name: values.iloc[rows] for name, values in fields.items()}
