"""Adds networks to a fitted cascade, so that every stage trains on out-of-bag inputs.

1. Each of two networks trains on half of the patients, and predicts the other half.
2. The fine stages of the cascade are fitted again, with those predictions as further features.
3. If that improves the out-of-bag Dice, both networks continue to train on all patients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import t as student_t

from voxgrove._tree import derive_seed
from voxgrove._utils.progress import Verbosity, create_progress_bar
from voxgrove.deepforest._networks import fork_seeded_rng
from voxgrove.deepforest._segmentation.config import CaseGeometry, NetworkConfig, choose_mirror_axes
from voxgrove.deepforest._segmentation.ensemble import NetworkEnsemble
from voxgrove.deepforest._segmentation.inputs import compute_inputs
from voxgrove.deepforest._segmentation.patches import DownsampledCase
from voxgrove.deepforest._segmentation.trainer import TrainingJob, count_step_flops, train_networks
from voxgrove.deepforest._segmentation.training_cases import downsample_case, sample_cells
from voxgrove.deepforest._segmentation.unet import UNet
from voxgrove.sarf._cascade.model import N_COARSE_STAGES
from voxgrove.sarf._data.augmentation import has_lesion_volumes
from voxgrove.sarf._data.case_loader import LoadedCase
from voxgrove.sarf._data.dataset import TrainingDataset
from voxgrove.sarf._features.pyramid import FeatureGrid
from voxgrove.sarf._fitting import FitResult, tune_on_dense_cases
from voxgrove.sarf._prediction.probability_map import ProbabilityMap
from voxgrove.sarf._supervoxels.hierarchy import Hierarchy

_N_NETWORKS = 2
_FIRST_PHASE_FRACTION = 0.55  # of the steps
_LEARNING_RATES = 0.003, 0.0015  # of the two phases
_MAX_TRAINING_BYTES = 1e9  # of downsampled images; a random subset of the cases is used beyond it
# The significance level, and the minimum gain in standard deviations over the patients. They
# share the randomness of one fit, so on lesions a significant gain can vanish with another seed.
_ORGAN_CRITERIA, _LESION_CRITERIA = (0.1, 0.0), (0.025, 0.5)
_NETWORK_SEED_KEY = 100  # distinct from the keys of the cascade

# The budget per network follows the time of the cascade, whose sample count grows sublinearly.
_FLOPS_PER_SQRT_VOXEL, _MAX_FLOPS, _MIN_STEPS = 3.4e8, 6e12, 100
_GPU_BUDGET_FACTOR = 4


def choose_step_count(config: NetworkConfig, dataset: TrainingDataset, device: torch.device) -> int:
    """Return the number of steps per network that spends the FLOP budget for `dataset`."""
    flops = min(_FLOPS_PER_SQRT_VOXEL * np.sqrt(dataset.n_voxels.sum()), _MAX_FLOPS)
    flops *= 1 if device.type == "cpu" else _GPU_BUDGET_FACTOR
    return max(int(flops / count_step_flops(config)), _MIN_STEPS)


class StackingResult(NamedTuple):
    """The better `fit`, its `networks` if it has any, and the number of steps per network."""

    fit: FitResult
    networks: NetworkEnsemble | None
    n_steps: int


def add_networks(
    baseline: FitResult, n_steps: int | None, device: torch.device, verbose: Verbosity
) -> StackingResult:
    """Try to improve `baseline` with networks. If `n_steps` is None, it is chosen."""
    trainer, n_classes = baseline.trainer, len(baseline.model.classes)

    def measure_case(
        index: int, case: Any, hierarchy: Any, y_true: NDArray, _: Any
    ) -> CaseGeometry:
        return CaseGeometry.from_labels(y_true, n_classes)

    geometries = trainer.map_cases(measure_case)
    volumes = np.zeros(trainer.groups.max() + 1)  # of each patient's foreground
    np.add.at(
        volumes, trainer.groups[list(geometries)], [g.volumes.sum() for g in geometries.values()]
    )
    # A coarse stage is skipped if the previous one leaves nothing uncertain.
    is_complete = trainer.count_forests_before(N_COARSE_STAGES) == N_COARSE_STAGES
    if not (baseline.evaluations and is_complete and np.count_nonzero(volumes) >= _N_NETWORKS):
        return StackingResult(baseline, None, 0)
    # Patients alternate in the order of their foreground volume, which stratifies the folds.
    folds = (np.argsort(np.argsort(-volumes, kind="stable")) % _N_NETWORKS)[trainer.groups]
    config = NetworkConfig.from_cases(list(geometries.values()), baseline.model.preprocessor)
    n_steps = n_steps or choose_step_count(config, trainer.dataset, device)
    with create_progress_bar(_N_NETWORKS * n_steps, "Training networks", verbose) as bar:
        stacker = _NetworkStacker(baseline, geometries, folds, config, device, bar.update)
        result = stacker.fit(n_steps)
        bar.update(bar.total - bar.n)
    return result


@dataclass
class _NetworkStacker:
    """The steps of `add_networks`. `folds` holds the index of the network that holds out a case."""

    baseline: FitResult
    geometries: dict[int, CaseGeometry]
    folds: NDArray[np.intp]
    config: NetworkConfig
    device: torch.device
    on_progress: Callable[[], object]

    def fit(self, n_steps: int) -> StackingResult:
        trainer = self.baseline.trainer
        n_first_steps = max(1, round(_FIRST_PHASE_FRACTION * n_steps))
        cases = self._downsample_cases()
        with fork_seeded_rng(self._derive_seed(0)):
            networks = [self.config.build_network(batch_norm=True) for _ in range(_N_NETWORKS)]
        case_sets = [
            [c for i, c in cases.items() if self.folds[i] != k] for k in range(_N_NETWORKS)
        ]
        networks = self._train_networks(networks, case_sets, n_first_steps, phase=0)

        proba = self._rewind_cascade(networks, cases)
        cascade, evaluations = trainer.fit(lambda: None), trainer.evaluate_out_of_bag()
        rule = tune_on_dense_cases(trainer, evaluations)
        model = replace(self.baseline.model, cascades=[cascade], decision_rule=rule)
        stacked = FitResult(model, evaluations, trainer)
        is_lesion = has_lesion_volumes(trainer.dataset.class_counts[:, 1:].sum(axis=1))
        scores = self.baseline.score_cases(), stacked.score_cases()
        if not _is_improvement(*scores, trainer.groups, is_lesion):
            return StackingResult(self.baseline, None, n_steps)

        all_cases = [
            case._replace(errors=sample_cells(case.labels, proba[index].values.argmax(axis=3)))
            for index, case in cases.items()
        ]
        case_sets = [all_cases] * _N_NETWORKS
        networks = self._train_networks(networks, case_sets, n_steps - n_first_steps, phase=1)
        ensemble = NetworkEnsemble.from_networks(networks, self.config)
        return StackingResult(stacked, ensemble, n_steps)

    def _derive_seed(self, *keys: int) -> int:
        return derive_seed(self.baseline.trainer.seed, _NETWORK_SEED_KEY, *keys)

    @cached_property
    def _is_scribbled(self) -> NDArray[np.bool_]:
        """A mask of the sparse cases to pseudo-label. A single class would fill the whole image."""
        dataset = self.baseline.trainer.dataset
        has_background, has_foreground = dataset.class_counts[:, 0], dataset.class_counts[:, 1:]
        return dataset.is_sparsely_labeled & (has_background > 0) & has_foreground.any(axis=1)

    def _downsample_cases(self) -> dict[int, DownsampledCase]:
        """Downsample the labeled cases, as many as fit in memory and at least one per fold."""
        trainer, config, geometries = self.baseline.trainer, self.config, self.geometries
        order = np.random.default_rng(self._derive_seed(1)).permutation(list(geometries))
        n_cells = np.array([geometries[i].shape.prod() for i in order]) / np.prod(config.factors)
        is_selected = np.cumsum(2 * (config.n_channels + 2) * n_cells) <= _MAX_TRAINING_BYTES
        is_selected[np.unique(self.folds[order], return_index=True)[1]] = True
        selected, is_sparse = set(order[is_selected].tolist()), self._is_scribbled

        def prepare_case(index: int, *arguments: Any) -> DownsampledCase | None:
            if index not in selected:
                return None
            return downsample_case(*arguments, config=config, is_sparsely_labeled=is_sparse[index])

        cases = trainer.map_cases(prepare_case, N_COARSE_STAGES)
        return {index: case for index, case in cases.items() if case is not None}

    def _train_networks(
        self, networks: list[UNet], case_sets: list[list[DownsampledCase]], n_steps: int, phase: int
    ) -> list[UNet]:
        """Train each network on its set of cases, concurrently."""
        executor, rate = self.baseline.trainer.dataset.executor, _LEARNING_RATES[phase]
        settings = self.config, choose_mirror_axes(list(self.geometries.values())), n_steps, rate
        jobs = [
            TrainingJob(network, cases, *settings, self._derive_seed(2, phase, k), self.device)
            for k, (network, cases) in enumerate(zip(networks, case_sets, strict=True))
        ]
        if executor.is_local:
            return train_networks(jobs, executor.n_threads, self.on_progress)
        return [network for (network,) in executor.map(train_networks, [[job] for job in jobs])]

    def _rewind_cascade(
        self, networks: list[UNet], cases: dict[int, DownsampledCase]
    ) -> dict[int, FeatureGrid]:
        """Give the fine stages each case's probabilities from the network that held it out."""
        # The task may be pickled for a Dask worker, so it must not refer to self.
        trainer, config, folds, device = self.baseline.trainer, self.config, self.folds, self.device
        ensembles = [NetworkEnsemble.from_networks([network], config) for network in networks]

        def predict_case(
            index: int, case: LoadedCase, hierarchy: Hierarchy, _: Any, predictions: Any
        ) -> FeatureGrid:
            coarse_proba = ProbabilityMap.from_predictions(predictions, hierarchy)
            inputs = compute_inputs(case.image, coarse_proba, config)
            values, factors = ensembles[folds[index]].predict_proba(inputs, device)
            return FeatureGrid(values.astype(np.float16), factors)

        pseudo_labels = {i: case.labels for i, case in cases.items() if self._is_scribbled[i]}
        return trainer.rewind(N_COARSE_STAGES, predict_case, pseudo_labels)


def _is_improvement(
    before: dict[int, float],
    after: dict[int, float],
    groups: NDArray[np.intp],
    is_lesion: bool,
) -> bool:
    """Return True if a one-sided t-test over patients finds a large enough gain in the scores."""
    indices = sorted(before.keys() & after.keys())
    patients = np.unique(groups[indices], return_inverse=True)[1]
    case_gains = [after[i] - before[i] for i in indices]
    gains = np.bincount(patients, case_gains) / np.bincount(patients)
    if len(gains) < 2:
        return False
    level, min_effect_size = _LESION_CRITERIA if is_lesion else _ORGAN_CRITERIA
    threshold = student_t.isf(level, len(gains) - 1) / np.sqrt(len(gains))
    return bool(gains.mean() > max(threshold, min_effect_size) * gains.std(ddof=1))
