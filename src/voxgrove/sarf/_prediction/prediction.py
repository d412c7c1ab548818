"""A fitted model, and its outputs on the original grid of each case."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from voxgrove._cache.disk_cache import Cache
from voxgrove._imaging import PreprocessedImage, Preprocessor, get_label_dtype
from voxgrove._imaging.io.embedded_segments import embed_segment_values
from voxgrove._imaging.preprocessing.input_shift import TrainingRange
from voxgrove._utils.shift import report_shifts
from voxgrove._utils.validation import OnShift
from voxgrove.sarf._atlas.priors import Atlas
from voxgrove.sarf._cascade.model import Cascade
from voxgrove.sarf._data.case_loader import LoadedCase, LoaderConfig
from voxgrove.sarf._prediction.decision_rule import DecisionRule
from voxgrove.sarf._prediction.probability_map import ProbabilityMap


@dataclass(frozen=True)
class SegmentationModel:
    """The fitted state that prediction needs. See the attributes of `SARFSegmenter`."""

    preprocessor: Preprocessor
    atlas: Atlas | None
    classes: NDArray[np.int64]
    cascades: list[Cascade]
    decision_rule: DecisionRule
    training_range: TrainingRange | None
    segment_values: dict[str, int] | None

    def predict(
        self, source: Any, name: str, cache: Cache, n_threads: int, on_shift: OnShift
    ) -> "Prediction":
        """Load and segment a case."""
        case = LoadedCase(
            source, name, LoaderConfig(self.preprocessor, self.atlas, cache), n_threads
        )
        if on_shift != "ignore":
            self._check_image(case.image, on_shift)
        if case.is_empty:
            proba_map = ProbabilityMap.create_background(case.image.mask.shape, len(self.classes))
        else:
            proba_map = self._predict_proba(case, n_threads)
        return Prediction(self, case.image, proba_map)

    def serialize_extension(self) -> list[Any]:
        """Return, as plain data, the state of a subclass that affects its predictions."""
        return []

    def _check_image(self, image: PreprocessedImage, on_shift: OnShift) -> None:
        """Raise ValueError, or warn, if `image` is unlike the training cases."""
        names, is_masked = self.preprocessor.channel_names, self.preprocessor.normalizes_within_mask
        if self.training_range:
            shifts = list(self.training_range.describe_shifts(image, names, is_masked))
        else:  # a file of format version 1 stores only whether a constant background is expected
            is_unmasked = image.box_mask.sum() == np.prod(image.grid.source_grid.shape)
            shifts = ["It has no constant background."] if is_masked and is_unmasked else []
            on_shift = "warn"
        if shifts:
            hint = 'To segment it anyway, set on_shift="warn" (--on-shift).'
            report_shifts([f"{image.name} is unlike the training cases.", *shifts], on_shift, hint)

    def _predict_proba(self, case: LoadedCase, n_threads: int) -> ProbabilityMap:
        maps = (cascade.predict(case, self.classes, n_threads) for cascade in self.cascades)
        return ProbabilityMap.average_maps(maps, len(self.cascades))


@dataclass(frozen=True)
class Prediction:
    """A model's probabilities for one image. Each method computes one type of output."""

    model: SegmentationModel
    image: PreprocessedImage
    proba_map: ProbabilityMap

    def compute_labels(self) -> Any:
        """Return the label value of each voxel, with the segment names of the model, if any."""
        return embed_segment_values(self._compute_label_values(), self.model.segment_values)

    def _compute_label_values(self) -> Any:
        image, proba_map, rule = self.image, self.proba_map, self.model.decision_rule
        values = self.model.classes.astype(get_label_dtype(*self.model.classes[[0, -1]].tolist()))
        y_pred = rule.predict_classes(proba_map)
        if not image.is_resampled:
            return image.resample_to_original(values.take(y_pred), values[0])
        scores = proba_map.proba * rule.class_weights
        is_removed = (y_pred == 0) & (scores.argmax(axis=1) > 0)[proba_map.rows]
        rows = np.where(is_removed, 0, proba_map.rows)
        return image.resample_argmax_to_original((s[rows] for s in scores.T), values, values[0])

    def compute_probabilities(self) -> Any:
        """Return the probabilities, with the classes on the last axis."""
        proba = self.proba_map.proba
        return self.image.resample_to_original(proba.take(self.proba_map.rows, axis=0), proba[0])

    def compute_scales(self) -> Any:
        """Return the scale at which each voxel was classified."""
        return self.image.resample_to_original(self.proba_map.scale[self.proba_map.rows], 0)

    def compute_uncertainty(self) -> Any:
        """Return the entropy of each voxel, normalized to [0, 1]."""
        proba = self.proba_map.proba
        entropy = entr(proba).sum(axis=1) / np.float32(np.log(proba.shape[1]))
        return self.image.resample_to_original(entropy.clip(0, 1)[self.proba_map.rows], 0)
