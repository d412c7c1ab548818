"""`DeepForestSegmenter`: U-Nets that learn features for the cascade of `voxgrove.sarf`."""

from voxgrove.deepforest._segmentation.segmenter import DeepForestSegmenter

__all__ = ["DeepForestSegmenter"]
