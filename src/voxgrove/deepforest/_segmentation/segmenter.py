"""The scikit-learn estimator."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, Self

import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from threadpoolctl import threadpool_limits

from voxgrove._cache.disk_cache import MemoryLike
from voxgrove._utils.progress import Verbosity
from voxgrove._utils.seeding import RandomStateLike
from voxgrove._utils.validation import OnShift, check_choice
from voxgrove.deepforest._segmentation.model import DeepSegmentationModel
from voxgrove.deepforest._segmentation.stacking import add_networks
from voxgrove.deepforest._training.device import resolve_device
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._base import BaseSegmenter
from voxgrove.sarf._fitting import fit_model
from voxgrove.sarf._prediction.prediction import SegmentationModel


class DeepForestSegmenter(BaseSegmenter):
    """Segments multichannel 2D or 3D images with a forest cascade on features learned by U-Nets.

    It fits the cascade of `~voxgrove.sarf.SARFSegmenter`, trains two small U-Nets, and fits the
    fine stages again with the networks' out-of-bag outputs beside the fixed features. If that does
    not improve the out-of-bag Dice score, or with fewer than three patients, the result equals that
    of a `SARFSegmenter` with the same parameters. Inputs and outputs are the same as there.

    The resolution of the networks follows the size of the labeled structures. They are 2D for 2D
    images and for thick slices, and otherwise 3D.

    Parameters
    ----------
    n_estimators : int, default=30
        The number of trees in each stage.
    n_steps : int or "auto", default="auto"
        The number of training steps of each network. More steps take longer and are more accurate.
        "auto" spends a FLOP budget that grows with the dataset, and is larger on a GPU.
    normalize : {"auto", "case", "absolute"} or list of them, default="auto"
        Whether a channel is scaled per case, or identically in all cases. "auto" is absolute for CT
        and for evenly exposed color images.
    ignore_label : int or None, default=None
        The value of unlabeled voxels. In a case that is mostly unlabeled, as with scribbles, a
        random walker extends the labels for training.
    device : "auto", str or torch.device, default="auto"
        Where the networks train and predict. "auto" is a CUDA device if there is one.
    on_shift : {"raise", "warn", "ignore"}, default="raise"
        What prediction does with a case that is unlike the training cases, such as one with an
        empty channel, a wrong spacing or an additional skull. It can be changed after `fit`.
    memory : path or joblib.Memory, optional
        A cache of preprocessed cases, for a grid search. It contains patient images, so apply the
        same access controls as for the source data.
    n_jobs : int or None, default=-1
        The number of threads; -1 is all cores. The model does not depend on it. Under joblib's
        Dask backend, `fit` and `predict_to_folder` run on the cluster.
    random_state : int, RandomState or None, default=None
    verbose : bool or "auto", default="auto"
        Whether to show progress bars. "auto" shows them for long jobs in a terminal or a notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The label values in ascending order. The first is the background.
    segment_values_ : dict or None
        The label value of each segment name, if `y` has names; see `voxgrove.select_segments`.
    networks_ : NetworkEnsemble or None
        None if the model uses no networks.
    n_steps_ : int
        The value of `n_steps` that was used, or 0 if no network was trained.
    oob_dice_ : ndarray of shape (n_cases, n_classes - 1)
        The Dice score of each training case and foreground label, from trees and a network that
        were not trained on its patient. See `~voxgrove.sarf.SARFSegmenter`.
    oob_score_ : float
        Its mean. It is approximate: the final networks are trained longer and on all patients,
        and all cases took part in the selection of features and of the model.
    feature_importances_ : pandas.Series
        The names of learned features start with "network: ".
    scale_importances_, decision_, protocol_, cascades_
        As in `SARFSegmenter`.
    """

    def __init__(
        self,
        n_estimators: int = 30,
        *,
        n_steps: int | Literal["auto"] = "auto",
        normalize: str | Sequence[str] = "auto",
        ignore_label: int | None = None,
        device: str | torch.device = "auto",
        on_shift: OnShift = "raise",
        memory: MemoryLike = None,
        n_jobs: int | None = -1,
        random_state: RandomStateLike = None,
        verbose: Verbosity = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.n_steps = n_steps
        self.normalize = normalize
        self.ignore_label = ignore_label
        self.device = device
        self.on_shift = on_shift
        self.memory = memory
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, groups: ArrayLike | None = None) -> Self:
        """Fit the segmenter on labeled cases.

        Parameters
        ----------
        X : sequence of cases
            A case is a path, a nibabel image, a `Volume` or an array with its channels last, or a
            list or dict of these with one per channel.
        y : sequence of label maps
            One per case, on its grid or cropped from it, in the same forms, or a dict with one mask
            per structure. The lowest value other than `ignore_label` is the background.
        groups : array-like of shape (n_cases,), optional
            The patient of each case. Trees and networks then hold out whole patients.
        """
        params = self.get_params(deep=False)
        n_steps, device = params.pop("n_steps"), resolve_device(params.pop("device"))
        if isinstance(n_steps, str):
            check_choice(n_steps, "n_steps", ["auto"])
        else:
            check_scalar(n_steps, "n_steps", Integral, min_val=1)
        with threadpool_limits(1):
            baseline = fit_model(SARFSegmenter(**params).get_params(deep=False), X, y, groups)
            n_steps = None if n_steps == "auto" else int(n_steps)
            result = add_networks(baseline, n_steps, device, self.verbose)
        self._set_fit_result(result.fit)
        self.networks_, self.n_steps_ = result.networks, result.n_steps
        return self

    def _get_model(self) -> SegmentationModel:
        model = super()._get_model()
        if self.networks_ is None:
            return model
        return DeepSegmentationModel(**vars(model), networks=self.networks_, device=self.device)
