"""Spatially Adaptive Random Forests: segmentation, coarse to fine over nested supervoxels."""

from voxgrove.sarf._segmenter import SARFSegmenter
from voxgrove.sarf._supervoxels.estimator import SupervoxelHierarchy

__all__ = ["SARFSegmenter", "SupervoxelHierarchy"]
