"""The steps of a fit, from the user's cases to a `SegmentationModel`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxgrove._cache.disk_cache import Cache
from voxgrove._imaging import Preprocessor, as_cases, match_segments
from voxgrove._tree import encode_groups
from voxgrove._utils.executors import create_executor
from voxgrove._utils.progress import create_progress_bar
from voxgrove._utils.seeding import draw_seeds
from voxgrove.sarf._atlas.priors import load_atlas
from voxgrove.sarf._cascade.trainer import CascadeTrainer
from voxgrove.sarf._config import CascadeConfig
from voxgrove.sarf._data.case_loader import LoaderConfig
from voxgrove.sarf._data.dataset import TrainingDataset
from voxgrove.sarf._features.feature_scale import estimate_feature_scale
from voxgrove.sarf._prediction.decision_rule import (
    DecisionRule,
    OutOfBagEvaluation,
    tune_decision_rule,
)
from voxgrove.sarf._prediction.prediction import SegmentationModel
from voxgrove.sarf._supervoxels.hierarchy import HierarchyConfig, compute_supervoxel_widths


class FitResult(NamedTuple):
    """A model, its `evaluations` by case index, and the `trainer` of its last cascade."""

    model: SegmentationModel
    evaluations: dict[int, OutOfBagEvaluation]
    trainer: CascadeTrainer

    def score_cases(self) -> dict[int, float]:
        """Estimate each case's out-of-bag Dice score after the decision rule."""
        return {i: e.score_rule(self.model.decision_rule) for i, e in self.evaluations.items()}


def fit_model(params: dict[str, Any], X: Any, y: Any, groups: ArrayLike | None) -> FitResult:
    """Fit a model with the `params` of a `SARFSegmenter`."""
    images, (labels, segment_values) = as_cases(X), match_segments(as_cases(y, "y"))
    n_cases, config = len(images), CascadeConfig.from_params(params, len(images))
    n_trees, is_shared = params["n_estimators"], params["shared_hierarchy"]
    executor, cache = create_executor(params["n_jobs"]), Cache.open(params["memory"])
    seeds = draw_seeds(params["random_state"], n_trees // config.n_trees).tolist()
    group_codes = encode_groups(groups, n_cases)
    preprocessor = Preprocessor.fit(images, labels, params["normalize"])
    if config.adapt_preprocessor:
        ignore_label, n_threads = params["ignore_label"], executor.n_threads
        scale = estimate_feature_scale(images, labels, preprocessor, ignore_label, n_threads)
        preprocessor = replace(preprocessor, feature_scale=scale)
    else:
        preprocessor = replace(preprocessor, bias_channels=())
    atlas = None if params["atlas"] is None else load_atlas(params["atlas"], preprocessor)

    def count_steps(n_stages: int) -> int:
        """Count the trees, and the tasks that load, sample or evaluate a case."""
        return n_stages * (len(seeds) * n_cases + n_trees) + 2 * n_cases

    with create_progress_bar(count_steps(4), "Fitting", params["verbose"]) as bar:
        loader_config = LoaderConfig(preprocessor, atlas, cache, params["ignore_label"])
        dataset = TrainingDataset(images, labels, loader_config, executor, bar.update)
        preprocessor, classes = dataset.config.preprocessor, dataset.classes
        widths = compute_supervoxel_widths(preprocessor, dataset.extents.max())
        config = config.resolve_stages(float(np.median(dataset.n_voxels)), len(widths) + 1)
        widths = widths[: max(1, *(stage.coarsest - 1 for stage in config.stages))]
        bar.total = bar.n - n_cases + count_steps(len(config.stages))
        # Unseeded fits use the same supervoxels, so that they can share the cache too.
        use_fixed_seed = params["random_state"] is None and is_shared
        cascades = []
        for seed in seeds:
            slic_config = HierarchyConfig(
                widths, params["compactness"], 0 if use_fixed_seed else seed
            )
            trainer = CascadeTrainer(dataset, group_codes, config, slic_config, seed)
            cascades.append(trainer.fit(bar.update))
        evaluations = trainer.evaluate_out_of_bag() if is_shared else {}
        rule = DecisionRule(np.ones(len(classes), dtype=np.float32))
        if params["postprocess"]:
            rule = tune_on_dense_cases(trainer, evaluations)
        bar.update(bar.total - bar.n)
    training_range = dataset.compute_training_range()
    # The name of an empty segment may be an annotator's note, and prediction does not need it.
    segment_values = {name: value for name, value in segment_values.items() if value in classes}
    if segment_values:  # label maps without names may have further classes
        unnamed = set(classes[classes > 0].tolist()) - set(segment_values.values())
        segment_values |= {f"label {value}": value for value in sorted(unnamed)}
    model = SegmentationModel(
        preprocessor, atlas, classes, cascades, rule, training_range, segment_values or None
    )
    return FitResult(model, evaluations, trainer)


def tune_on_dense_cases(
    trainer: CascadeTrainer, evaluations: dict[int, OutOfBagEvaluation]
) -> DecisionRule:
    """Tune a decision rule. Sparse labels cannot measure its effect on the unlabeled voxels."""
    dense = [
        e for index, e in evaluations.items() if not trainer.dataset.is_sparsely_labeled[index]
    ]
    return tune_decision_rule(dense, len(trainer.dataset.classes), trainer.groups.max() + 1)
