"""The training cases. Those that do not fit in memory are loaded again for every stage."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxgrove._imaging import count_values, format_case_name
from voxgrove._imaging.case import make_paths_absolute
from voxgrove._imaging.label_checks import LabelSummary, find_label_problems
from voxgrove._imaging.preprocessing.input_shift import CaseStatistics, TrainingRange
from voxgrove._utils.executors import Result, ThreadExecutor
from voxgrove._utils.labels import raise_first_problem
from voxgrove._utils.limits import MAX_CLASSES
from voxgrove.sarf._data.augmentation import augment_case, has_lesion_volumes
from voxgrove.sarf._data.case_loader import LoadedCase, LoaderConfig
from voxgrove.sarf._supervoxels.hierarchy import HierarchyConfig, compute_extent

_CACHE_LIMIT_BYTES = 1.7e9  # for cases that stay in memory between stages
_MAX_AUGMENTED_VOXELS = 2_000_000  # over all copies; this adds a few seconds to a fit
_MIN_COPIES = 3  # fewer would only overweight their patients
_MIN_CASES_FOR_COPIES = 5  # with fewer, copies cost accuracy on unshifted cases
_MAX_OUTSIDE_MASK_FRACTION = 0.01  # of a class; manual contours extend slightly beyond the mask


class TrainingDataset:
    """Labeled cases with common preprocessing. The constructor loads and validates all of them.

    Attributes
    ----------
    config : LoaderConfig
        Its preprocessor masks the constant background, unless that contains foreground labels.
    classes : ndarray of shape (n_classes,)
        The label values in ascending order. The first is the background.
    class_counts : ndarray of shape (n_cases, n_classes)
        The number of labeled voxels in each case's mask.
    is_sparsely_labeled : ndarray of shape (n_cases,)
        Whether less than half of a case's mask is labeled, as with scribbles.
    is_2d : ndarray of shape (n_cases,)
        Whether a case is a single slice.
    extents, n_voxels : ndarray of shape (n_cases,)
        The length of each case's longest edge in mm, and the number of voxels in its mask.
    """

    def __init__(
        self,
        images: Sequence[Any],
        labels: Sequence[Any],
        config: LoaderConfig,
        executor: ThreadExecutor,
        on_progress: Callable[[], object],
    ) -> None:
        pairs = list(zip(images, labels, strict=True))
        self._names = [format_case_name(image, index) for index, image in enumerate(images)]
        if not executor.is_local:
            pairs = [(make_paths_absolute(x), make_paths_absolute(y)) for x, y in pairs]
        self._pairs = [executor.broadcast_value(pair) for pair in pairs]
        self.executor, self._on_progress = executor, on_progress
        self._cached_copies: dict[int, LoadedCase] | None = {} if executor.is_local else None
        counts, outside_counts = self._load_cases(config)
        if not self.n_voxels.any():
            raise ValueError(f"All {len(self)} cases in X are constant; expected varying values.")
        n_outside = outside_counts[self.n_voxels > 0].sum(axis=0)
        if np.any(n_outside[1:] > _MAX_OUTSIDE_MASK_FRACTION * counts.sum(axis=0)[1:]):
            preprocessor = replace(config.preprocessor, mask_background=False)
            counts, _ = self._load_cases(replace(config, preprocessor=preprocessor))
        if not counts.any():
            raise ValueError(
                f"y has no labeled voxel inside the foreground mask of any of the {len(self)} "
                "cases. Check that X and y are aligned and that "
                f"ignore_label={config.ignore_label} is correct."
            )
        self.class_counts, self.is_sparsely_labeled = counts, counts.sum(axis=1) < self.n_voxels / 2

    def __len__(self) -> int:
        return len(self._pairs)

    def compute_training_range(self) -> TrainingRange:
        """Return the range of the statistics of the non-constant cases."""
        return TrainingRange.from_cases(self._statistics)

    def select_augmented_cases(self) -> list[int]:
        """Return the indices of evenly spaced labeled cases, as many as the voxel budget allows."""
        indices = np.flatnonzero(self.class_counts.any(axis=1))
        n_copies = min(len(indices), int(_MAX_AUGMENTED_VOXELS / self.n_voxels[indices].mean()))
        if n_copies < _MIN_COPIES or len(indices) < _MIN_CASES_FOR_COPIES:
            return []
        return indices[np.arange(n_copies) * len(indices) // n_copies].tolist()

    def map_cases(
        self,
        function: Callable[..., Result],
        hierarchy_config: HierarchyConfig,
        arguments_by_case: dict[int, Any],
        augment: bool = False,
    ) -> dict[int, Result]:
        """Call ``function(index, case, hierarchy, y_true, argument)`` on the executor.

        `y_true` is the result of `LoadedCase.encode_labels`. Unlabeled cases are skipped. With
        `augment`, each case is replaced by its augmented copy, which is the same in every call.
        """
        # The task may be pickled for a Dask worker, so it must not refer to self.
        config, classes, cached_cases = self.config, self.classes, self._cached_cases
        cached_copies = self._cached_copies if augment else None
        # An organ may extend beyond the field of view. Cutting lesions only costs accuracy.
        cut_labels = not (
            self.is_sparsely_labeled.any() or has_lesion_volumes(self.class_counts[:, 1:].sum(1))
        )

        def process_case(
            index: int, pair: tuple[Any, Any], n_threads: int, argument: Any
        ) -> Result:
            case = cached_copies.get(index) if cached_copies else None
            if case is None:
                case = cached_cases.get(index) if cached_cases else None
                case = case or _load_labeled_case(index, pair, config, n_threads)
                case = augment_case(case, classes[0], index, cut_labels) if augment else case
                if cached_copies is not None:
                    cached_copies[index] = case
            hierarchy = case.get_hierarchy(hierarchy_config, n_threads)
            return function(index, case, hierarchy, case.encode_labels(classes), argument)

        indices = [index for index in arguments_by_case if self.class_counts[index].any()]
        arguments = [arguments_by_case[index] for index in indices]
        results = self._run_tasks(process_case, indices, arguments, report_progress=not augment)
        return dict(zip(indices, results, strict=True))

    def _load_cases(self, config: LoaderConfig) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Load all cases and set `classes`. Return class counts inside and outside the masks."""
        cached_cases = _CaseCache(len(self)) if self.executor.is_local else None
        self.config, self._cached_cases, ignore_label = config, cached_cases, config.ignore_label

        def compute_statistics(
            index: int, pair: tuple[Any, Any], n_threads: int
        ) -> tuple[Any, ...]:
            case = _load_labeled_case(index, pair, config, n_threads)
            if cached_cases is not None:
                cached_cases.put_if_fits(index, case)
            counts = count_values(case.labels[case.image.mask])
            is_2d = 1 in case.image.grid.source_grid.shape
            statistics = None if case.is_empty else CaseStatistics.from_image(case.image)
            outside = case.outside_mask_counts
            channels = list(np.moveaxis(case.image.intensities, 3, 0))
            summary = LabelSummary.from_labels(
                case.labels,
                Counter(counts) + Counter(outside),
                channels if ignore_label is None else [],
                case.image.mask,
            )
            return statistics, compute_extent(case.image), is_2d, counts, outside, summary

        statistics, extents, is_2d, inside, outside, summaries = zip(
            *self._run_tasks(compute_statistics, range(len(self))), strict=True
        )
        self.extents, self.is_2d = np.array(extents), np.array(is_2d)
        self._statistics = list(filter(None, statistics))
        self.n_voxels = np.array([sum(counts.values()) for counts in inside])
        values = sorted(set().union(*inside, *outside) - {ignore_label})
        if not 2 <= len(values) <= MAX_CLASSES:
            hint = f" besides ignore_label={ignore_label}. Label some background too"
            raise ValueError(
                f"y must have between 2 and {MAX_CLASSES} label values, including the background; "
                f"got {values if len(values) < 2 else len(values)}"
                f"{'' if ignore_label is None else hint}."
            )
        names = (f"y of {name}" for name in self._names)
        summaries_by_name = dict(zip(names, summaries, strict=True))
        raise_first_problem(find_label_problems(summaries_by_name, ignore_label))
        self.classes = np.array(values, dtype=np.int64)
        table = np.array([[counts.get(v, 0) for v in values] for counts in inside + outside])
        return table[: len(self)], table[len(self) :]

    def _run_tasks(
        self,
        task: Callable[..., Result],
        indices: Sequence[int],
        *arguments: Sequence[Any],
        report_progress: bool = True,
    ) -> list[Result]:
        """Map ``task(index, (image, labels), n_threads, *arguments)`` over the cases `indices`."""
        max_concurrency, n_threads = self.executor.allocate_threads(max(len(indices), 1))
        columns = indices, [self._pairs[i] for i in indices], [n_threads] * len(indices), *arguments
        on_progress = self._on_progress if report_progress else lambda: None
        return self.executor.map(
            task, *columns, max_concurrency=max_concurrency, on_progress=on_progress
        )


def _load_labeled_case(
    index: int, pair: tuple[Any, Any], config: LoaderConfig, n_threads: int
) -> LoadedCase:
    case = LoadedCase(pair[0], format_case_name(pair[0], index), config, n_threads)
    case.load_labels(pair[1])
    return case


class _CaseCache(dict[int, LoadedCase]):
    """The cases that stay in memory between stages, by index."""

    def __init__(self, n_cases: int) -> None:
        self._n_cases, self._remaining_bytes, self._lock = n_cases, _CACHE_LIMIT_BYTES, Lock()

    def put_if_fits(self, index: int, case: LoadedCase) -> None:
        # An estimate that includes the pyramid and the supervoxels.
        n_bytes = 1.4 * case.image.intensities.nbytes + 6 * case.image.mask.size
        n_bytes += 0 if case.priors is None else case.priors.nbytes
        with self._lock:
            # Caching a small part of a large dataset saves little, and its samples need the memory.
            if n_bytes <= min(self._remaining_bytes, 4 * _CACHE_LIMIT_BYTES / self._n_cases):
                self._remaining_bytes -= n_bytes
                self[index] = case
