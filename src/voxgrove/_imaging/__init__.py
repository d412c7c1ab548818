"""Image loading, validation and preprocessing for all estimators, metrics and plots.

A *case* is the input for one subject: a single image, or one image per channel. A `Preprocessor` is
fitted to the training cases and converts each case to a `PreprocessedImage`: normalized intensities
on a cropped and resampled *working grid*, with the inverse transform to the original grid.
"""

from voxgrove._imaging.case import NamedCase, as_cases, format_case_name, to_object_array
from voxgrove._imaging.case_names import check_case_order, resolve_case_names
from voxgrove._imaging.geometry.bounding_box import compute_bounding_box
from voxgrove._imaging.label_map import count_values, get_label_dtype
from voxgrove._imaging.label_pair import LabelPair, read_label_pair
from voxgrove._imaging.preprocessing.preprocessed_image import PreprocessedImage
from voxgrove._imaging.preprocessing.preprocessor import Preprocessor
from voxgrove._imaging.segments import get_segment_values, match_segments, select_segments
from voxgrove._imaging.volume import Volume

__all__ = [
    "LabelPair",
    "NamedCase",
    "PreprocessedImage",
    "Preprocessor",
    "Volume",
    "as_cases",
    "check_case_order",
    "compute_bounding_box",
    "count_values",
    "format_case_name",
    "get_label_dtype",
    "get_segment_values",
    "match_segments",
    "read_label_pair",
    "resolve_case_names",
    "select_segments",
    "to_object_array",
]
