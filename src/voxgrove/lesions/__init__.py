"""Transformers from scans and lesion masks to crops or features, with one sample per lesion."""

from voxgrove.lesions._connected_components import split_lesions
from voxgrove.lesions._cropper import LesionCropper
from voxgrove.lesions._features import LesionFeatures

__all__ = ["LesionCropper", "LesionFeatures", "split_lesions"]
