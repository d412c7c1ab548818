"""The unit of feature radii and supervoxel widths, which follows the size of the structures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxgrove._imaging import Preprocessor, count_values, format_case_name
from voxgrove._imaging.label_grid import locate_in_scan
from voxgrove._imaging.label_map import open_labels, read_values
from voxgrove._utils.executors import map_threads

FEATURE_SCALES = (1, 2, 4)
_MIN_CHORD_LENGTH = 12  # of the thinnest label, in units; a shorter one needs the finer unit
_MAX_SAMPLED_CASES = 8


def estimate_feature_scale(
    X: Sequence[Any],
    y: Sequence[Any],
    preprocessor: Preprocessor,
    ignore_label: int | None,
    n_threads: int = 1,
) -> int:
    """Return the largest of `FEATURE_SCALES` that resolves the thinnest label in `y`.

    A label's thickness is its mean chord length: the mean length of its runs of voxels, along the
    axis on which that is shortest. Scribbles are thin, so they get the scale 1.
    """

    def measure_chords(index: int) -> dict[int, float]:
        name = format_case_name(X[index], index)
        image = open_labels(y[index], f"the label map of {name}", preprocessor.n_dims)
        scan = preprocessor.validate_case(X[index], name)[0]
        labels = locate_in_scan(image, scan).orient(read_values(image))
        spacing = preprocessor.spacing if scan.affine is None else scan.grid.spacing
        counts = count_values(labels)
        lengths = dict.fromkeys(counts, np.inf)
        for axis in range(preprocessor.n_dims):
            slices = np.moveaxis(labels, axis, 0)
            run_starts = np.r_[slices[0].ravel(), slices[1:][slices[1:] != slices[:-1]]]
            for label, n_runs in count_values(run_starts).items():
                lengths[label] = min(lengths[label], spacing[axis] * counts[label] / n_runs)
        return lengths

    def choose_scale(indices: range) -> int:
        lengths_by_label: dict[int, list[float]] = {}
        for lengths in map_threads(measure_chords, indices, n_threads):
            for label in set(lengths) - {ignore_label}:
                lengths_by_label.setdefault(label, []).append(lengths[label])
        medians = (np.median(lengths_by_label[label]) for label in sorted(lengths_by_label)[1:])
        n_voxels = min(medians, default=0) / min(preprocessor.spacing[: preprocessor.n_dims])
        return max((s for s in FEATURE_SCALES if n_voxels >= s * _MIN_CHORD_LENGTH), default=1)

    # A sample usually settles on 1. A coarser scale must also suit the labels that it lacks.
    step = -(-len(y) // _MAX_SAMPLED_CASES)
    scale = choose_scale(range(0, len(y), step))
    return choose_scale(range(len(y))) if scale > 1 and step > 1 else scale
