"""The parameters and the training of `SARFSegmenter`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from voxgrove._cache.disk_cache import MemoryLike
from voxgrove._utils.progress import Verbosity
from voxgrove._utils.validation import OnShift
from voxgrove.sarf._base import BaseSegmenter
from voxgrove.sarf._fitting import fit_model
from voxgrove.sarf._supervoxels.hierarchy import (
    MAX_SCALE,
)


class SARFSegmenter(BaseSegmenter):
    """Segments multi-channel 2D or 3D images, coarse to fine over nested supervoxels.

    A Spatially Adaptive Random Forest (Geremia, Menze and Ayache, ISBI 2013) classifies
    supervoxels, and replaces them by finer ones where their labels are mixed. The default is a
    cascade of such forests: each stage uses the earlier stages' probabilities as features, and
    reclassifies only the uncertain elements. `published` returns the method of the paper.

    Scale 1 is the voxels, supervoxels of scale 2 are twice as wide as the minimum spacing, each
    further scale doubles the width, and scale 7 is the whole image. For thick structures, all
    widths are multiplied by ``protocol_.feature_scale``.

    Parameters
    ----------
    n_estimators : int, default=30
        The number of trees per stage.
    stages : "auto" or list of (int, int), default="auto"
        For each stage, the scale of its roots and the finest scale to which it may refine. "auto"
        is ``[(3, 3), (3, 3), (3, 2), (2, 1)]``, followed by two stages ``(1, 1)`` if the median
        training case has at most 250,000 voxels outside the constant background.
    features : {"context", "published"}, default="context"
        The feature set: intensity, texture, symmetry, position and intensities at fixed offsets; or
        the paper's medians and mirrored maxima. Later stages add auto-context features.
        "context" also trains on augmented copies of small cases, and scales radii to the labels.
    n_kept_features : int or None, default=64
        The number of features per stage, selected by their gain in four trees. None keeps all.
    max_features : float, default=0.5
        The fraction of the selected features that a node evaluates.
    n_thresholds : int, default=1
        The number of random thresholds that a node evaluates per feature.
    criterion : {"gini", "entropy", "gini_coefficient"}, default="gini"
    min_samples_leaf : int, default=3
        The minimum number of supervoxels or voxels in a leaf.
    max_samples : "auto", int or None, default="auto"
        The approximate number of training elements per tree, at its stage's finest scale. "auto" is
        16,000 plus 800 per case, up to 200,000. None uses all. A root is sampled with all its
        descendants, so a stage that spans many scales can exceed this number.
    max_cases : float, default=0.7
        The fraction of the cases, or of the groups, on which a tree trains. The others are out of
        bag. With one or two groups, trees sample spatial blocks instead.
    reweight : bool, default=True
        Whether to weight all cases equally, upweight small lesions, and downweight dense scribbles.
        Otherwise all labeled voxels have the same weight.
    contrast_jitter : float, default=0.15
        The maximum standard deviation of the logarithm of a random gain on training features. It is
        not applied to channels with an absolute scale, such as CT.
    transitions : {"early", "published"}, default="early"
        "early" counts voxels, and refines a node once a quarter of its error is within supervoxels.
        "published" counts supervoxels, and refines once they all have the same majority class.
    compactness : float, default=0.5
        See `SupervoxelHierarchy`. ``inf`` gives cubes.
    shared_hierarchy : bool, default=True
        Whether all trees use the same supervoxels. False builds one hierarchy per tree, and allows
        only one stage.
    postprocess : bool, default=True
        Whether to apply edge-preserving smoothing to the probabilities, and to tune `decision_`.
        With False, `predict` returns the most probable class. With one or two patients,
        `decision_` has a fixed weight of 3 for the foreground classes.
    atlas : None, "mni152" or dict, default=None
        Priors to register to each case: white matter, gray matter and CSF, or custom ones as
        ``{"template": image, "priors": {name: image}}``. Requires the ``atlas`` extra.
    normalize : {"auto", "case", "absolute"} or list of them, default="auto"
        Whether a channel is scaled per case, or identically in all cases. "auto" is "absolute" for
        CT and for evenly exposed color images.
    ignore_label : int or None, default=None
        The value of unlabeled voxels, which are excluded from training and from scores.
    on_shift : {"raise", "warn", "ignore"}, default="raise"
        What prediction does with a case that is unlike the training cases, such as one with an
        empty channel, a wrong spacing or an additional skull. It can be changed after `fit`.
    memory : path or joblib.Memory, optional
        A cache of preprocessed, registered and partitioned cases, keyed by their content, for a
        grid search. It contains patient images, so apply the same access controls as for those.
    n_jobs : int or None, default=-1
        The number of threads; -1 uses all cores. The model does not depend on it. Under joblib's
        Dask backend, `fit` and `predict_to_folder` run on the cluster.
    random_state : int, RandomState or None, default=None
    verbose : bool or "auto", default="auto"
        Whether to show a progress bar. "auto" shows it for long jobs in a terminal or a notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The label values, in ascending order. The first is the background.
    segment_values_ : dict or None
        The label value of each segment name, if `y` has names; see `voxgrove.select_segments`.
    oob_dice_ : ndarray of shape (n_cases, n_classes - 1)
        The Dice score per training case and foreground label, before `decision_`, from the trees
        not trained on the case's group. 2D cases are pooled per group. NaN without such trees, for
        scribbles, and for a label in neither map. Low scores suggest label errors.
    oob_score_ : float
        The mean of `oob_dice_`. It is approximate, because feature selection uses all cases. NaN
        with fewer than three groups, with no out-of-bag case, or with ``shared_hierarchy=False``.
    feature_importances_ : pandas.Series
    scale_importances_ : pandas.DataFrame
    decision_ : DecisionRule
        The class weights and the component filters that `predict` applies to probabilities.
    protocol_ : Preprocessor
        The dimensions, channels, spacing and normalization with which cases are loaded.
    training_range_ : TrainingRange or None
        The statistics with which `on_shift` compares a case. None for a file of format version 1.
    atlas_ : Atlas or None
    cascades_ : list of Cascade
        One cascade, or one per tree with ``shared_hierarchy=False``.
    """

    def __init__(
        self,
        n_estimators: int = 30,
        *,
        stages: Sequence[tuple[int, int]] | str = "auto",
        features: str = "context",
        n_kept_features: int | None = 64,
        max_features: float = 0.5,
        n_thresholds: int = 1,
        criterion: str = "gini",
        min_samples_leaf: int = 3,
        max_samples: int | str | None = "auto",
        max_cases: float = 0.7,
        reweight: bool = True,
        contrast_jitter: float = 0.15,
        transitions: str = "early",
        compactness: float = 0.5,
        shared_hierarchy: bool = True,
        postprocess: bool = True,
        atlas: Any = None,
        normalize: str | Sequence[str] = "auto",
        ignore_label: int | None = None,
        on_shift: OnShift = "raise",
        memory: MemoryLike = None,
        n_jobs: int | None = -1,
        random_state: int | np.random.RandomState | None = None,
        verbose: Verbosity = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.stages = stages
        self.features = features
        self.n_kept_features = n_kept_features
        self.max_features = max_features
        self.n_thresholds = n_thresholds
        self.criterion = criterion
        self.min_samples_leaf = min_samples_leaf
        self.max_samples = max_samples
        self.max_cases = max_cases
        self.reweight = reweight
        self.contrast_jitter = contrast_jitter
        self.transitions = transitions
        self.compactness = compactness
        self.shared_hierarchy = shared_hierarchy
        self.postprocess = postprocess
        self.atlas = atlas
        self.normalize = normalize
        self.ignore_label = ignore_label
        self.on_shift = on_shift
        self.memory = memory
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @classmethod
    def published(cls, **overrides: Any) -> Self:
        """Return the forest of Geremia et al. 2013; `overrides` replace any of its parameters."""
        settings: dict[str, Any] = {
            "n_estimators": 5,
            "stages": ((MAX_SCALE, 1),),
            "features": "published",
            "n_kept_features": None,
            "max_features": 1.0,
            "n_thresholds": 5,
            "criterion": "entropy",
            "min_samples_leaf": 1,
            "max_samples": None,
            "max_cases": 1.0,
            "reweight": False,
            "contrast_jitter": 0.0,
            "transitions": "published",
            "shared_hierarchy": False,
            "postprocess": False,
            "atlas": "mni152",
        }
        return cls(**settings | overrides)

    def fit(self, X: Any, y: Any, groups: ArrayLike | None = None) -> Self:
        """Fit the segmenter on labeled cases.

        Parameters
        ----------
        X : sequence of cases
            A case is a path, a nibabel image, a `Volume` or an array with its channels last, or a
            list or dict of these with one per channel.
        y : sequence of label maps
            One per case, on its grid or cropped from it, in the same forms, or a dict with one mask
            per structure. Their shape determines whether the cases are 2D or 3D. The lowest value
            other than `ignore_label` is the background.
        groups : array-like of shape (n_cases,), optional
            The patient of each case. Trees then sample whole patients, so that no other scan of
            the same patient leaks into out-of-bag results.
        """
        with threadpool_limits(1):
            self._set_fit_result(fit_model(self.get_params(deep=False), X, y, groups))
        return self
