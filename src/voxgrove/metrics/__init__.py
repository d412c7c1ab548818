"""Metrics for segmentations and for predicted risks."""

from voxgrove.metrics._overlap import dice_score, make_dice_scorer
from voxgrove.metrics._report import (
    evaluate_segmentation,
    format_intervals,
    summarize_report,
    write_report,
)
from voxgrove.metrics._surface_distance import hausdorff95
from voxgrove.metrics._survival import concordance_index

__all__ = [
    "concordance_index",
    "dice_score",
    "evaluate_segmentation",
    "format_intervals",
    "hausdorff95",
    "make_dice_scorer",
    "summarize_report",
    "write_report",
]
