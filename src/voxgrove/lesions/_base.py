"""Base class of the lesion transformers: input validation and image loading."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted

from voxgrove._imaging import Preprocessor, count_values, format_case_name
from voxgrove._imaging.case import emit_orientation_warnings
from voxgrove._imaging.image import Image, create_io_executor
from voxgrove._imaging.label_map import open_case_labels
from voxgrove._utils.labels import find_background
from voxgrove._utils.patients import PatientGuard
from voxgrove._utils.shift import report_shifts
from voxgrove._utils.validation import ON_SHIFT_CHOICES, OnShift, check_choice
from voxgrove.lesions._channel import Channel
from voxgrove.lesions._lesion import Lesion, read_mask
from voxgrove.lesions._shift import ScanReference
from voxgrove.lesions._table import LesionTable

Result = TypeVar("Result")

_MAX_FIT_SCANS = 16  # number of scans whose voxels `fit` may read


class LesionTransformer(TransformerMixin, BaseEstimator, ABC):
    """Base class of transformers that process each lesion independently."""

    normalize: Any
    on_shift: OnShift
    allow_training_patients: bool
    n_jobs: int | None
    protocol_: Preprocessor
    _background: int | None  # of a mask with a single value; None means 0 for every mask
    _exclude_air: bool  # from the tissue that determines the gain
    _scan_reference: ScanReference
    _patient_guard = PatientGuard()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags

    def _check_parameters(self) -> None:
        check_scalar(self.allow_training_patients, "allow_training_patients", (bool, np.bool_))
        check_choice(self.on_shift, "on_shift", ON_SHIFT_CHOICES)

    @abstractmethod
    def _resolve_normalization(self) -> Any:
        """Return the argument `normalize` of `Preprocessor.fit`."""

    @abstractmethod
    def _fit_lesions(self, table: LesionTable, sample_groups: list[list[int]], y: Any) -> None:
        """Fit the remaining attributes. `sample_groups` has the rows of each of a few scans."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Infer the channels of the scans, their intensity scale, and the "auto" parameters.

        Parameters
        ----------
        X : sequence of (scan, mask), or DataFrame or structured array
            A scan is a case in any format that the segmenter accepts. A mask is on its lattice and
            contains one lesion. A table has the fields "image" and "mask"; see `split_lesions`.
        y : array-like of shape (n_samples,), optional
            Only used to reject an X in which a covariate equals the target.
        """
        self._check_parameters()
        table = LesionTable.from_input(X)
        row_groups = table.group_rows_by_scan()
        sample_groups = row_groups[:: -(-len(row_groups) // _MAX_FIT_SCANS)]
        scans = [table.scans[rows[0]] for rows in sample_groups]
        mask = table.masks[0]
        if not isinstance(mask, Lesion):
            mask = open_case_labels(table.scans[0], mask, "the first mask")
        self.protocol_ = Preprocessor.fit(scans, None, self._resolve_normalization(), mask.n_dims)
        cases = [self._open_scan(table, rows[0]) for rows in sample_groups]
        self._background, self._exclude_air = _find_background(table, sample_groups, cases), True
        grids = [images[0].grid for images in cases]
        self._scan_reference = ScanReference.fit(grids, map(self._read_channels, cases))
        self._fit_lesions(table, sample_groups, y)
        # Unlabeled pairs are no training set, so other masks of their scans are no test set.
        is_guarded = y is not None or table.patients
        self._patient_guard = (
            PatientGuard.fit(*table.identify_rows()) if is_guarded else PatientGuard()
        )
        return self

    def _validate_table(self, X: Any) -> LesionTable:
        """Parse the input of `transform`, and reject a test set with training patients."""
        check_is_fitted(self)
        self._check_parameters()
        table = LesionTable.from_input(X)
        if self._patient_guard.patients and not self.allow_training_patients:
            self._patient_guard.check_overlap(*table.identify_rows())
        return table

    def _map_lesions(
        self,
        table: LesionTable,
        function: Callable[[list[Channel], Lesion], Result],
        row_groups: list[list[int]] | None = None,
        *,
        read_channels: bool = True,
        check_scans: bool = True,
    ) -> list[Result]:
        """Return ``function(channels, lesion)`` for each row, or for those in `row_groups`.

        Each scan is read at most once. Without `read_channels`, `channels` is empty. `fit` disables
        `check_scans`, so that `fit_transform` reports each header problem or shift once.
        """

        def process_scan(rows: list[int]) -> list[Result]:
            lesions = self._iter_lesions(table, rows, read_channels, check_scans)
            return [function(*arguments) for arguments in lesions]

        row_groups = row_groups or table.group_rows_by_scan()
        executor = create_io_executor(self.n_jobs, self._open_scan(table, 0)[0])
        results_by_row: dict[int, Result] = {}
        for rows, results in zip(row_groups, executor.map(process_scan, row_groups), strict=True):
            results_by_row.update(zip(rows, results, strict=True))
        return [results_by_row[row] for row in sorted(results_by_row)]

    def _iter_lesions(
        self, table: LesionTable, rows: list[int], read_channels: bool, check_scans: bool
    ) -> Iterator[tuple[list[Channel], Lesion]]:
        """Open the scan that `rows` have in common, and yield its channels with each lesion."""
        scan, images = table.scans[rows[0]], self._open_scan(table, rows[0])
        channels = self._read_channels(images) if read_channels else []
        if check_scans:
            emit_orientation_warnings(images)
            arguments = self.protocol_, images[0].grid, channels, format_case_name(scan, rows[0])
            report_shifts(self._scan_reference.describe_shifts(*arguments), self.on_shift)
        for row in rows:
            lesion, name = table.masks[row], format_case_name(scan, row)
            if not isinstance(lesion, Lesion):
                lesion = Lesion.from_mask(lesion, images[0], name, self._background)
            elif not images[0].grid.matches(lesion.grid):
                raise ValueError(f"The mask of {name} in X has a different grid than its scan.")
            if not all(np.isfinite(c.voxels[lesion.box][lesion.mask]).any() for c in channels):
                raise ValueError(f"A channel of {name} has no finite value inside the lesion mask.")
            yield channels, lesion

    def _open_scan(self, table: LesionTable, row: int) -> list[Image]:
        scan = table.scans[row]
        return self.protocol_.validate_case(scan, format_case_name(scan, row))

    def _read_channels(self, images: list[Image]) -> list[Channel]:
        reference = images[0]
        arrays = (reference.grid.resample_from(i.read_intensities(), i.grid) for i in images)
        volumes = [volume for array in arrays for volume in np.moveaxis(array, 3, 0)]
        return [
            Channel.from_voxels(volume, scaling is not None, self._exclude_air)
            for volume, scaling in zip(volumes, self.protocol_.scalings, strict=True)
        ]


def round_significant(value: float) -> float:
    """Round to two significant digits, so that a fitted value is no measurement of one patient."""
    return float(f"{value:.2g}")


def _find_background(
    table: LesionTable, row_groups: list[list[int]], cases: list[list[Image]]
) -> int:
    """Return the background of the first mask that has several values, or else 0."""
    for (row, *_), (scan, *_) in zip(row_groups, cases, strict=True):
        if not isinstance(mask := table.masks[row], Lesion):
            name = format_case_name(table.scans[row], row)
            if len(values := count_values(read_mask(mask, scan, name))) > 1:
                return find_background(values)
    return 0
