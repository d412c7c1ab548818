"""
Compare models with confidence intervals
========================================

Compare a deep forest with a classical baseline, on the same folds.
"""

# %%
# ``compare`` groups both the folds and the bootstrap resamples by patient. With scans and masks,
# put ``LesionFeatures`` or ``LesionCropper`` first in each pipeline.

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from voxgrove import plotting
from voxgrove.datasets import make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.model_selection import compare


def compute_intensity_features(crops):
    return np.column_stack([f(crops, axis=(1, 2)) for f in (np.mean, np.std, np.max)])


crops = make_lesions(300, random_state=0)
models = {
    "intensities": make_pipeline(
        FunctionTransformer(compute_intensity_features), StandardScaler(), LogisticRegression()
    ),
    "deep forest": DeepRandomForestClassifier(3, n_steps=100),  # reduced for speed
}
result = compare(models, crops.images, crops.labels, crops.groups, cv=3)
result.summary()

# %%
# Differences are paired, so they can be significant even if two intervals overlap.

result.differences.round(3)

# %%

ax = plotting.plot_comparison(result)
ax = plotting.plot_roc(result)
