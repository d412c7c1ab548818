"""Cascade training. Each stage is fitted on the out-of-bag predictions of the earlier stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import derive_seed
from voxgrove._utils.executors import Result
from voxgrove.sarf._cascade import sample_weights
from voxgrove.sarf._cascade.holdout import HoldoutAssignment
from voxgrove.sarf._cascade.model import Cascade
from voxgrove.sarf._cascade.sampling import collect_samples, sample_roots, select_uncertain_elements
from voxgrove.sarf._cascade.stage_builder import StageTrainingSet, fit_stage_forest
from voxgrove.sarf._cascade.stage_forest import StageForest
from voxgrove.sarf._cascade.tree_builder import MultiscaleSamples
from voxgrove.sarf._config import CascadeConfig
from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._data.dataset import TrainingDataset
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.feature_sets import list_feature_names
from voxgrove.sarf._features.learned_maps import LearnedMaps
from voxgrove.sarf._features.pyramid import FeatureGrid
from voxgrove.sarf._features.stage_context import StageContext
from voxgrove.sarf._prediction.decision_rule import OutOfBagEvaluation
from voxgrove.sarf._prediction.probability_map import ElementPredictions, ProbabilityMap
from voxgrove.sarf._prediction.smoothing import smooth_probabilities
from voxgrove.sarf._supervoxels.hierarchy import MAX_SCALE, Hierarchy, HierarchyConfig

_OVERSAMPLING_FACTOR = 3  # the size of a stage's training set, in multiples of max_samples
_MAX_COPY_WEIGHT = 3  # of an augmented copy; up to this, copies get a third of the total weight
# SLIC uses the keys up to MAX_SCALE.
_HOLDOUT_SEED_KEY, _SAMPLING_SEED_KEY, _FOREST_SEED_KEY = range(MAX_SCALE + 1, MAX_SCALE + 4)

_CaseSamples = tuple[list[str], MultiscaleSamples, NDArray[np.intp], list[ElementPredictions]]


class LearnedInputs(NamedTuple):
    """What an external model contributes to one training case, on its own grid.

    Attributes
    ----------
    proba : FeatureGrid
        Out-of-bag class probabilities, of any float dtype.
    pseudo_labels : ndarray of shape (x, y, z) or None
        Class indices, or -1, with which to train where the case is unlabeled.
    """

    proba: FeatureGrid
    pseudo_labels: NDArray[np.int16] | None


class _CaseState(NamedTuple):
    """The out-of-bag `predictions` of the stages so far, and the inputs of later stages."""

    predictions: list[ElementPredictions]
    learned_inputs: LearnedInputs | None = None


class _Checkpoint(NamedTuple):
    """The forests before a stage, and the resulting states of the cases and of their copies."""

    forests: tuple[StageForest, ...]
    states: dict[int, _CaseState]
    copy_states: dict[int, _CaseState]


class CascadeTrainer:
    """Fits one cascade. `groups`, of shape (n_cases,), holds the patient index of each case."""

    def __init__(
        self,
        dataset: TrainingDataset,
        groups: NDArray[np.intp],
        config: CascadeConfig,
        hierarchy_config: HierarchyConfig,
        seed: int,
    ) -> None:
        self.dataset, self.groups, self.seed = dataset, groups, seed
        self._hierarchy_config = hierarchy_config
        holdout_seed = derive_seed(seed, _HOLDOUT_SEED_KEY)
        holdout = HoldoutAssignment(groups, config.max_cases, config.n_trees, holdout_seed)
        weights = sample_weights.compute_case_class_weights(dataset.class_counts)
        self._processor = _CaseProcessor(
            config, seed, holdout, dataset.classes, weights, dataset.is_sparsely_labeled
        )
        self._states = {index: _CaseState([]) for index in range(len(dataset))}
        # Spatial blocks of a copy would overlap other blocks of its case, which are out of bag.
        use_copies = config.augment and holdout.is_grouped_by_patient
        copy_indices = dataset.select_augmented_cases() if use_copies else []
        self._copy_states = {index: _CaseState([]) for index in copy_indices}
        self._checkpoints: list[_Checkpoint] = []  # before each stage so far
        self.forests: tuple[StageForest, ...] = ()

    def fit(self, on_progress: Callable[[], object]) -> Cascade:
        """Fit each remaining stage that has samples, and call `on_progress` after each tree."""
        processor, config = self._processor, self._processor.config
        for stage_index in range(len(self._checkpoints), len(config.stages)):
            processor.stage_index = stage_index
            training_set, forest = self._sample_training_set(), None
            self._checkpoints.append(_Checkpoint(self.forests, self._states, self._copy_states))
            if training_set.in_bag_mask.size:
                seed = derive_seed(self.seed, _FOREST_SEED_KEY, stage_index)
                executor = self.dataset.executor
                forest = fit_stage_forest(training_set, config, seed, executor, on_progress)
                self.forests += (forest,)
            processor.pending_forest = forest
        return Cascade(self._hierarchy_config, self.forests, config.apply_smoothing)

    def count_forests_before(self, stage_index: int) -> int:
        """Return the number of forests before a stage; a stage without samples has none."""
        return len(self._checkpoints[stage_index].forests)

    def rewind(
        self,
        stage_index: int,
        predict_proba: Callable[..., FeatureGrid],
        pseudo_labels: dict[int, NDArray[np.int16]],
    ) -> dict[int, FeatureGrid]:
        """Discard the stages from `stage_index` on, so that `fit` repeats them with more inputs.

        `predict_proba` is called as in `map_cases`, also on the augmented copies, and its results
        for the cases are returned. See `LearnedInputs`.
        """
        self.forests, states, copy_states = self._checkpoints[stage_index]
        proba = self.map_cases(predict_proba, stage_index)
        self._states = {
            i: _CaseState(state.predictions, LearnedInputs(proba[i], pseudo_labels.get(i)))
            for i, state in states.items()
        }
        self._copy_states = {
            i: _CaseState(copy_states[i].predictions, LearnedInputs(grid, None))
            for i, grid in self.map_cases(predict_proba, stage_index, augment=True).items()
        }
        self._processor.pending_forest = None
        del self._checkpoints[stage_index:]
        return proba

    def map_cases(
        self, function: Callable[..., Result], stage_index: int = 0, augment: bool = False
    ) -> dict[int, Result]:
        """Call ``function(index, case, hierarchy, y_true, predictions)`` for each labeled case.

        `predictions` are the out-of-bag ones from before the stage `stage_index`. With `augment`,
        the augmented copies replace the cases.
        """
        _, states, copy_states = self._checkpoints[stage_index]
        predictions = {i: s.predictions for i, s in (copy_states if augment else states).items()}
        return self.dataset.map_cases(function, self._hierarchy_config, predictions, augment)

    def evaluate_out_of_bag(self) -> dict[int, OutOfBagEvaluation]:
        """After `fit`, evaluate each held-out case with the trees not trained on its patient."""
        processor = self._processor
        held_out = {i: s for i, s in self._states.items() if processor.holdout.is_held_out(i)}
        return self.dataset.map_cases(processor.evaluate_case, self._hierarchy_config, held_out)

    def _sample_training_set(self) -> StageTrainingSet:
        """Sample the current stage's training set, and update the out-of-bag predictions."""
        processor = self._processor
        results, self._states = self._sample_cases(processor, self._states, augment=False)
        if self._copy_states:
            weight = np.clip(len(self._states) / (2 * len(self._copy_states)), 1, _MAX_COPY_WEIGHT)
            copy_results, self._copy_states = self._sample_cases(
                replace(processor, case_weight=weight), self._copy_states, augment=True
            )
            results += copy_results
        names, samples, group_ids, _ = zip(*results, strict=True)
        in_bag_mask = processor.holdout.assign_in_bag_mask(np.concatenate(group_ids))
        stage = processor.config.stages[processor.stage_index]
        return StageTrainingSet(stage, names[0], list(samples), in_bag_mask)

    def _sample_cases(
        self, processor: "_CaseProcessor", states: dict[int, _CaseState], augment: bool
    ) -> tuple[list[_CaseSamples], dict[int, _CaseState]]:
        """Sample the cases in `states` or their copies. Also return their updated states."""
        results = self.dataset.map_cases(
            processor.sample_case, self._hierarchy_config, states, augment
        )
        states = {i: states[i]._replace(predictions=result[3]) for i, result in results.items()}
        return list(results.values()), states


@dataclass
class _CaseProcessor:
    """The per-case steps of training. It is sent to Dask workers, so it holds no images.

    Attributes
    ----------
    class_weights : ndarray of shape (n_cases, n_classes)
    is_sparsely_labeled : ndarray of shape (n_cases,)
    pending_forest : StageForest or None
        The forest of the previous stage, whose out-of-bag predictions have not been computed yet.
    case_weight : float
        A factor on the number of samples per case, and on their total weight.
    """

    config: CascadeConfig
    seed: int
    holdout: HoldoutAssignment
    classes: NDArray[np.int64]
    class_weights: NDArray[np.float64]
    is_sparsely_labeled: NDArray[np.bool_]
    stage_index: int = 0
    pending_forest: StageForest | None = None
    case_weight: float = 1.0

    def sample_case(
        self,
        index: int,
        case: LoadedCase,
        hierarchy: Hierarchy,
        y_true: NDArray[np.int16],
        state: _CaseState,
    ) -> _CaseSamples:
        """Return the feature names, the samples, their roots' groups and all predictions."""
        config, stage = self.config, self.config.stages[self.stage_index]
        predictions, learned_maps = self._predict_out_of_bag(index, case, hierarchy, state)
        context = StageContext(case, hierarchy, self.classes, predictions, 1, learned_maps)
        is_sparsely_labeled = self.is_sparsely_labeled[index]
        if (inputs := state.learned_inputs) and inputs.pseudo_labels is not None:
            cells = np.ix_(
                *(
                    np.arange(n) // f
                    for n, f in zip(y_true.shape, inputs.proba.factors, strict=True)
                )
            )
            y_true = np.where(y_true < 0, inputs.pseudo_labels[cells], y_true)
            is_sparsely_labeled = False
        stage_seed = derive_seed(self.seed, _SAMPLING_SEED_KEY, self.stage_index)
        rng = np.random.default_rng(derive_seed(stage_seed, index))
        n_samples = _OVERSAMPLING_FACTOR * config.max_samples / len(self.class_weights)
        roots, weights = sample_roots(context, y_true, stage, self.case_weight * n_samples, rng)
        weights *= self.case_weight
        voxel_weights = None
        if config.reweight and is_sparsely_labeled:
            batch = ElementBatch(context, stage.coarsest, roots)
            weights *= sample_weights.compute_label_density_weights(batch, y_true)
        elif config.reweight:
            voxel_weights = sample_weights.compute_component_size_weights(y_true)
        names = list_feature_names(context, config.feature_set)
        samples = collect_samples(
            context, y_true, stage, config.feature_set, roots, weights, voxel_weights
        )
        if config.reweight:
            samples.histograms[:] *= self.class_weights[index]
        if config.contrast_jitter:
            max_std = sample_weights.compute_within_class_std(case.image.intensities, y_true)
            std = min(config.contrast_jitter, max_std)
            sample_weights.apply_contrast_jitter(
                samples.features, names, case.preprocessor, std, rng
            )
        group_ids = self.holdout.get_group_ids(index, context, stage.coarsest, roots)
        return names, samples, group_ids, predictions

    def evaluate_case(
        self,
        index: int,
        case: LoadedCase,
        hierarchy: Hierarchy,
        y_true: NDArray[np.int16],
        state: _CaseState,
    ) -> OutOfBagEvaluation:
        """Compare the case's out-of-bag segmentation with `y_true`."""
        predictions, _ = self._predict_out_of_bag(index, case, hierarchy, state)
        proba_map = ProbabilityMap.from_predictions(predictions, hierarchy)
        if self.config.apply_smoothing:
            proba_map = smooth_probabilities(proba_map, case.image)
        return OutOfBagEvaluation.from_probabilities(proba_map, y_true, len(self.class_weights))

    def _predict_out_of_bag(
        self, index: int, case: LoadedCase, hierarchy: Hierarchy, state: _CaseState
    ) -> tuple[list[ElementPredictions], LearnedMaps | None]:
        """Return the predictions in `state` and those of `pending_forest`, and the learned maps."""
        predictions, learned_maps = list(state.predictions), None
        if inputs := state.learned_inputs:
            values, factors = inputs.proba
            learned_maps = LearnedMaps(FeatureGrid(values.astype(np.float32), factors))
        if forest := self.pending_forest:
            context = StageContext(case, hierarchy, self.classes, predictions, 1, learned_maps)
            forest.check_feature_names(context)
            elements = select_uncertain_elements(context, forest.stage)
            group_ids = self.holdout.get_group_ids(index, context, forest.stage.coarsest, elements)
            for group in np.flatnonzero(np.bincount(group_ids)).tolist():
                tree_mask = self.holdout.get_out_of_bag_trees(group)
                predictions += forest.predict_elements(
                    context, elements[group_ids == group], tree_mask
                )
        return predictions, learned_maps
