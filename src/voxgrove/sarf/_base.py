"""The base class of segmenters: prediction, scoring and fitted state."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from voxgrove._cache.disk_cache import Cache, MemoryLike
from voxgrove._imaging import as_cases, format_case_name, to_object_array
from voxgrove._utils.atomic_write import PathLike
from voxgrove._utils.executors import ThreadExecutor, create_executor, resolve_n_jobs
from voxgrove._utils.progress import Verbosity, create_progress_bar
from voxgrove._utils.validation import ON_SHIFT_CHOICES, OnShift, check_choice
from voxgrove.metrics import make_dice_scorer
from voxgrove.metrics._overlap import assign_pool_ids, pool_scores
from voxgrove.sarf._cascade.stage_forest import compute_scale_importances
from voxgrove.sarf._fitting import FitResult
from voxgrove.sarf._prediction.batch_prediction import write_predictions
from voxgrove.sarf._prediction.output_formats import FILE_FORMATS, OPTIONAL_OUTPUTS, FileFormat
from voxgrove.sarf._prediction.prediction import Prediction, SegmentationModel


class BaseSegmenter(BaseEstimator):
    """A subclass has the parameters annotated below, and a `fit` that sets the result."""

    on_shift: OnShift
    memory: MemoryLike
    n_jobs: int | None
    verbose: Verbosity

    def predict(self, X: Any) -> NDArray[np.object_]:
        """Segment the cases `X`, which have the same forms as in `fit`.

        Returns
        -------
        object ndarray of shape (n_cases,)
            One label map per case, on its original grid and with the values of `classes_`: a
            nibabel image for paths and images, and otherwise an ndarray.
        """
        return self._predict_cases(X, Prediction.compute_labels)

    def predict_proba(self, X: Any) -> NDArray[np.object_]:
        """Like `predict`, but return float32 probabilities, with `classes_` on the last axis."""
        return self._predict_cases(X, Prediction.compute_probabilities)

    def predict_scale(self, X: Any) -> NDArray[np.object_]:
        """Like `predict`, but return the scale at which each voxel was classified.

        The scale is a float32 mean over the trees of the last stage that classified the voxel, and
        0 in the constant background.
        """
        return self._predict_cases(X, Prediction.compute_scales)

    def predict_uncertainty(self, X: Any) -> NDArray[np.object_]:
        """Like `predict`, but return the entropy of the probabilities, normalized to [0, 1]."""
        return self._predict_cases(X, Prediction.compute_uncertainty)

    def predict_to_folder(
        self,
        X: Any,
        folder: PathLike,
        *,
        names: Sequence[str] | None = None,
        probabilities: bool = False,
        scales: bool = False,
        uncertainty: bool = False,
        overwrite: bool = False,
        file_format: FileFormat = "nifti",
    ) -> list[Path]:
        """Segment any number of cases into ``<folder>/<name>.nii.gz``, with bounded memory.

        After an interruption, the same call writes only the missing outputs. Files are written
        atomically, and input files are never replaced. Calls with the same `folder` run in turn.

        Parameters
        ----------
        X : sequence of cases
        folder : path
            The output directory.
        names : sequence of str, optional
            By default, cases are named after their files, or else their directories.
        probabilities, scales, uncertainty : bool, default=False
            Whether to write these maps too, each into a subdirectory with the parameter's name.
        overwrite : bool, default=False
            Whether to recompute all outputs, and replace existing files.
        file_format : {"nifti", "dicom-seg"}, default="nifti"
            The format of the label maps; the other maps are always NIfTI. "dicom-seg" writes
            ``<name>.dcm``, which refers to the case's DICOM series or multi-frame file, and copies
            its patient and study attributes.

        Returns
        -------
        list of Path
            The label maps, in the order of `X`.

        Raises
        ------
        FileExistsError
            Before any prediction, if an existing file is not this model's output for its case.
        ValueError
            If cases cannot be read. It names them, and is raised after all others are written.
            Before any prediction, if a case or the labels do not permit `file_format`.
        """
        check_choice(file_format, "file_format", FILE_FORMATS)
        outputs = list(compress(OPTIONAL_OUTPUTS, (probabilities, scales, uncertainty)))
        model, cases, executor = self._get_model(), as_cases(X), create_executor(self.n_jobs)
        with (
            threadpool_limits(1),
            create_progress_bar(len(cases), "Predicting", self.verbose) as bar,
        ):
            return write_predictions(
                model,
                cases,
                names,
                folder,
                outputs,
                file_format,
                overwrite,
                self.on_shift,
                executor,
                bar.update,
            )

    __metadata_request__score: ClassVar = {"groups": True}

    def score(self, X: Any, y: Any, groups: ArrayLike | None = None) -> float:
        """Return the Dice score of each foreground label, averaged over the labels and the cases.

        A label that is absent from both maps of a case is omitted. With `groups`, the patient of
        each case, the 2D cases of a patient are pooled into one case.
        """
        check_is_fitted(self)
        return make_dice_scorer()(self, X, y, groups)

    @property
    def scale_importances_(self) -> pd.DataFrame:
        """The fraction of the total gain, with a row per feature and a column per scale."""
        return compute_scale_importances([f for c in self._get_model().cascades for f in c.forests])

    @property
    def feature_importances_(self) -> pd.Series:
        """The fraction of the total gain by feature name, in descending order."""
        return self.scale_importances_.sum(axis=1)

    def _set_model(self, model: SegmentationModel) -> None:
        self.protocol_, self.atlas_, self.classes_ = model.preprocessor, model.atlas, model.classes
        self.cascades_, self.decision_ = model.cascades, model.decision_rule
        self.training_range_, self.segment_values_ = model.training_range, model.segment_values

    def _get_model(self) -> SegmentationModel:
        check_is_fitted(self)
        check_choice(self.on_shift, "on_shift", ON_SHIFT_CHOICES)  # it may be set after fit
        return SegmentationModel(
            self.protocol_,
            self.atlas_,
            self.classes_,
            self.cascades_,
            self.decision_,
            self.training_range_,
            self.segment_values_,
        )

    def _set_fit_result(self, result: FitResult) -> None:
        self._set_model(result.model)
        dataset = result.trainer.dataset
        dice, size_sums = np.zeros((2, len(dataset), len(self.classes_) - 1))
        for index, evaluation in result.evaluations.items():
            # Scribbles avoid the boundaries, where most errors are, so their Dice is too high.
            if not dataset.is_sparsely_labeled[index]:
                dice[index], size_sums[index] = evaluation.dice, evaluation.size_sums
        pool_ids = assign_pool_ids(result.trainer.groups, dataset.is_2d)
        pooled_dice = pool_scores(dice, size_sums, pool_ids)
        self.oob_dice_ = pooled_dice[pool_ids]
        self.oob_score_ = float(np.nanmean(pooled_dice)) if size_sums.any() else np.nan

    def _predict_cases(
        self, X: Any, compute_output: Callable[[Prediction], Any]
    ) -> NDArray[np.object_]:
        """Validate the headers of all cases, then apply `compute_output` to each prediction."""
        model, cases = self._get_model(), as_cases(X)
        names = [format_case_name(case, index) for index, case in enumerate(cases)]
        for case, name in zip(cases, names, strict=True):
            model.preprocessor.validate_case(case, name)

        executor, cache = ThreadExecutor(resolve_n_jobs(self.n_jobs)), Cache.open(self.memory)
        max_concurrency, n_threads = executor.allocate_threads(len(cases))

        def predict_case(case: Any, name: str) -> Any:
            return compute_output(model.predict(case, name, cache, n_threads, self.on_shift))

        with (
            threadpool_limits(1),
            create_progress_bar(len(cases), "Predicting", self.verbose) as bar,
        ):
            results = executor.map(
                predict_case, cases, names, max_concurrency=max_concurrency, on_progress=bar.update
            )
        return to_object_array(results)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags
