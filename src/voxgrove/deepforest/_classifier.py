"""The deep forest for classification."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_scalar, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from voxgrove._tree import CLASS_CRITERIA
from voxgrove._utils.records import check_condition, deserialize_record, serialize_record
from voxgrove._utils.validation import check_choice
from voxgrove.deepforest._base import BaseDeepForest, EncodedTargets
from voxgrove.deepforest._data.validation import check_sample_weight
from voxgrove.deepforest._objectives.base import ClassificationObjective, FloatArray
from voxgrove.deepforest._schema import ClassificationSchema

_LOG_TEMPERATURE_PRIOR_STD = 0.3  # shrinks the temperature toward 1 for small datasets


@dataclass(eq=False, repr=False, kw_only=True)
class DeepRandomForestClassifier(ClassifierMixin, BaseDeepForest):
    """A random forest with a neural network in every node, for small image datasets.

    Each tree draws a bootstrap sample. Every node trains a network on the samples that reach it,
    initialized with its parent's weights, and splits on the best of a random subset of the features
    of the penultimate layer [1]_. `published` has the paper's settings; the defaults train faster.

    Parameters
    ----------
    n_estimators : int, default=30
        The number of trees.
    network : {"auto", "convnet", "resnet", "mlp"} or callable, default="auto"
        "auto" selects a small network per view; "convnet" and "resnet" are those of the paper. For
        flat data and backbone features, every name selects "mlp". A callable takes the shape of a
        sample, channels first, and the number of outputs, and returns a `NodeNetwork`.
    backbone : str or path, optional
        A Hugging Face vision model, such as "facebook/dinov2-small", or a directory that contains
        one. It is frozen, and evaluated once per image. If None, nothing is downloaded.
    views : "auto", str or tuple of str, default="auto"
        The network inputs, assigned to the trees round-robin: "pixels", "filters" (fixed edge and
        ridge filters) or "backbone". "auto" is ("filters", "pixels", "filters"), or with a backbone
        ("backbone", "filters", "pixels"). If `network` is set, it is only "pixels" or "backbone".
    criterion : {"gini", "entropy", "gini_coefficient"}, default="gini"
        The split criterion. The last is equation 1 of the paper, and favors very uneven splits.
    max_depth : int, default=3
        The root has depth 0, so 3 gives up to 15 networks per tree, and 0 gives bagged networks.
    min_samples_leaf : int, default=8
        The minimum number of distinct samples in each child of a split.
    bootstrap : bool, default=True
        Whether each tree draws samples, or groups, with replacement. If False, it uses all samples.
    n_steps : int or "auto", default="auto"
        The number of optimizer steps of a root. "auto" is proportional to ``sqrt(n_samples)``.
        The nodes of each deeper level take a quarter as many in total.
    share_trunk : bool, default=True
        Whether children reuse the early layers of their root, and retrain only the last block.
    average_path : bool, default=True
        Whether a tree averages the networks on a sample's path, or uses only that of the leaf.
    undo_reweighting : bool, default=True
        Nodes are trained with balanced class weights. If True, their probabilities are corrected
        for the actual class frequencies.
    class_weight : dict or "balanced", optional
        Multiplies `sample_weight`, which increases the probabilities of highly weighted classes.
    calibrate : bool or "auto", default="auto"
        Whether to fit a temperature to the out-of-bag probabilities. "auto" does so only with
        `groups` or a patient column, because otherwise a crop of the same patient may be in-bag.
    batch_size : int, default=32
    learning_rate : float, default=0.004
        The peak of a root's one-cycle schedule. The factor is 0.5 for children, 0.1 for a backbone.
    augmentation : "auto", Augmentation or None, default="auto"
        "auto" is ``Augmentation()``: small shifts, rotations and zooms, and noise for flat data.
    channel_axis : "auto", int or None, default="auto"
        The channel axis of X: 1, -1, or None if there is none. "auto" selects the first or last
        axis of the images if its length is at most 4.
    on_shift : {"raise", "warn", "ignore"}, default="raise"
        What prediction does if X is unlike the training set: images at another gain or offset, a
        blank channel, covariates in other units, or many unknown categories. It can be changed
        without a new fit.
    allow_training_patients : bool, default=False
        Whether to predict for new samples of training patients, if X has a patient column. By
        default this raises an error, because it indicates a split by row instead of by patient.
    oob_score : bool, default=False
        Whether to predict each training sample with the trees for which its group is out-of-bag.
    warm_start : bool, default=False
        Whether another fit on the same data keeps the existing trees, and adds new ones. `network`,
        `backbone`, `views`, `bootstrap`, `channel_axis` and the class weighting must not change.
    device : str or torch.device, default="auto"
        The training device; "auto" selects CUDA if it is available. Prediction runs on the CPU.
    n_jobs : int or None, default=-1
        The number of threads; -1 uses all cores. It does not affect the model. Under joblib's Dask
        backend, CPU training is distributed over the cluster.
    random_state : int, RandomState or None, default=None
    verbose : bool or "auto", default="auto"
        Whether to show a progress bar; "auto" shows one in terminals and notebooks.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_networks_ : ndarray of shape (n_estimators,)
        The number of trained networks per tree. If all are 1, the model is close to plain bagging.
    loss_curves_ : list of dict
        For each tree, the training loss at each step, by node index.
    temperature_ : float
        The divisor of the logarithms of the mean probabilities. It is 1 without calibration.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes)
    oob_score_ : float
        With `oob_score`: the out-of-bag probabilities, and their accuracy.
    forest_ : DeepForest
        The trees and their networks.
    standardizer_ : Standardizer
        The layout of the samples, and the mean and standard deviation of each channel.
    covariates_ : StandardizingEncoder
        The encoding and scale of each covariate.
    shift_detector_ : ShiftDetector
        The bounds for `on_shift`.
    n_features_in_ : int
        ``X.shape[1]``, following scikit-learn's convention.
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only after a fit on flat data with named columns.

    References
    ----------
    .. [1] A. Katzmann et al., "Deep Random Forests for Small Sample Size Prediction with Medical
       Imaging Data", ISBI 2020.
    """

    criterion: str = "gini"
    class_weight: dict[Any, float] | Literal["balanced"] | None = None
    undo_reweighting: bool = True
    calibrate: bool | Literal["auto"] = "auto"

    _criteria = tuple(CLASS_CRITERIA)
    _oob_attribute = "oob_decision_function_"

    @classmethod
    def published(cls, **overrides: Any) -> Self:
        """Return the forest of Katzmann et al., with any parameters changed by `overrides`.

        The paper specifies no optimizer, step count or augmentation, so these keep their defaults.
        """
        parameters: dict[str, Any] = {
            "n_estimators": 30,
            "network": "resnet",
            "criterion": "gini_coefficient",
            "max_depth": 3,
            "min_samples_leaf": 1,
            "share_trunk": False,
            "average_path": False,
            "undo_reweighting": False,
            "calibrate": False,
        }
        return cls(**parameters | overrides)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the most probable class of each sample, of shape (n_samples,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the trees' mean probabilities, calibrated, of shape (n_samples, n_classes)."""
        return self._postprocess_outputs(self._predict_mean(X))

    def _encode_targets(self, y: Any, weights: FloatArray, groups: Any) -> EncodedTargets:
        check_scalar(self.undo_reweighting, "undo_reweighting", (bool, np.bool_))
        check_choice(self.calibrate, "calibrate", ("auto", True, False))
        if self.calibrate not in ("auto", False) and not self.bootstrap:
            raise ValueError("calibrate=True requires bootstrap=True; got bootstrap=False.")
        labels = check_array(y, input_name="y", dtype=None, ensure_2d=False)
        labels = column_or_1d(labels, warn=True)
        check_consistent_length(weights, labels)
        check_classification_targets(labels)
        self.classes_, targets = np.unique(labels, return_inverse=True)
        self.temperature_ = 1.0
        if self.class_weight == "balanced":
            totals = np.bincount(targets, weights)
            class_weights = 1 / np.where(totals, totals, 1)
        else:
            class_weights = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
            check_array([class_weights], input_name="class_weight", ensure_non_negative=True)
            if np.ptp(class_weights) and not self.undo_reweighting:
                raise ValueError("class_weight requires undo_reweighting=True; got False.")
        objective = ClassificationObjective(len(self.classes_), bool(self.undo_reweighting))
        weights = check_sample_weight(weights * class_weights[targets], len(targets))
        return EncodedTargets(objective, targets, weights)

    def _serialize_targets(self) -> Any:
        dtype = self.classes_.dtype
        values = self.classes_.astype(str) if dtype.kind in "SM" else self.classes_
        record = serialize_record(ClassificationSchema, self.forest_.trees[0].objective)
        dtype_code = dtype.str if dtype.kind in "biufM" else dtype.kind  # strings need no width
        return [serialize_record(list, values.tolist()), dtype_code, self.temperature_, record]

    def _deserialize_targets(self, data: Any) -> ClassificationObjective:
        values, dtype, self.temperature_, record = data
        objective = deserialize_record(ClassificationSchema, record, "targets[3]").to_runtime()
        is_supported = re.fullmatch(r"[OSU]|[<>|][biufM]\d(\[\w+\])?", dtype)
        check_condition(is_supported, "targets[1]", f"is {dtype!r}; expected a dtype of labels")
        self.classes_ = np.array(values, dtype)
        is_valid = objective.n_classes > 0 and self.classes_.shape == (objective.n_classes,)
        check_condition(
            is_valid, "targets[0]", f"must list n_classes={objective.n_classes} > 0 labels"
        )
        message = f"is {self.temperature_}; expected a temperature in (0.001, 1000)"
        check_condition(1e-3 < self.temperature_ < 1e3, "targets[2]", message)
        return objective

    def _should_calibrate(self, has_groups: bool) -> bool:
        # Without groups, a crop of the same patient may be in-bag, which causes overconfidence.
        return has_groups and self.bootstrap if self.calibrate == "auto" else bool(self.calibrate)

    def _fit_calibration(self, values: FloatArray, targets: NDArray, weights: FloatArray) -> None:
        rows, counts = np.arange(len(values)), weights / weights.mean()

        def compute_loss(log_temperature: float) -> float:
            likelihoods = _apply_temperature(values, np.exp(log_temperature))[rows, targets]
            penalty = (log_temperature / _LOG_TEMPERATURE_PRIOR_STD) ** 2 / 2
            return penalty - counts @ np.log(likelihoods + 1e-6)

        self.temperature_ = float(np.exp(minimize_scalar(compute_loss, bounds=(-2, 2)).x))

    def _postprocess_outputs(self, values: FloatArray) -> FloatArray:
        return _apply_temperature(values, self.temperature_)

    def _score_predictions(self, y: Any, predictions: FloatArray, weights: FloatArray) -> float:
        return float(np.average(predictions.argmax(axis=1) == y, weights=weights))


def _apply_temperature(probabilities: FloatArray, temperature: float) -> FloatArray:
    with np.errstate(divide="ignore"):
        return softmax(np.log(probabilities) / temperature, axis=-1)
