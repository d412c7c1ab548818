"""Cross-validation grouped by patient, and comparison of estimators with confidence intervals."""

from voxgrove.model_selection._compare import Comparison, compare
from voxgrove.model_selection._split import RepeatedStratifiedGroupKFold

__all__ = ["Comparison", "RepeatedStratifiedGroupKFold", "compare"]
