"""
Grid search grouped by patient
==============================

Tune the crop extent and the tree depth of a pipeline, with folds that do not split a patient.
"""

# %%
# Each patient has two scans, and each scan one tumor. The target is whether the tumor is large.

import numpy as np
import pandas as pd
import sklearn
from matplotlib import pyplot
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import Pipeline

from voxgrove.datasets import make_gliomas
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.lesions import LesionCropper, LesionFeatures, split_lesions

data = make_gliomas(36, shape=(32, 38, 28), spacing=4, random_state=0)
lesions = split_lesions(
    data.images, data.labels, np.arange(36) // 2, labels=[1, 2, 4], min_volume=1
)
volumes = LesionFeatures("volume").fit_transform(lesions)[:, 0]
y = volumes > np.median(volumes)

# %%
# scikit-learn passes ``groups`` to the forest only with metadata routing, and on request. Also pass
# a group splitter: a plain ``cv=3`` would split patients.

with sklearn.config_context(enable_metadata_routing=True):
    forest = DeepRandomForestClassifier(2, n_steps=30, random_state=0).set_fit_request(groups=True)
    search = GridSearchCV(
        Pipeline([("crop", LesionCropper(16)), ("forest", forest)]),
        {"crop__extent": [15, 80], "forest__max_depth": [0, 2]},
        scoring="roc_auc",
        cv=StratifiedGroupKFold(3),
    ).fit(lesions, y, groups=lesions.patient)
search

# %%
# The best score is optimistically biased by the selection. For a publishable score, pass the search
# to ``compare``, which runs nested cross-validation.

scores = pd.DataFrame(search.cv_results_)
scores.pivot(
    index="param_crop__extent", columns="param_forest__max_depth", values="mean_test_score"
).round(2)

# %%

crops = search.best_estimator_["crop"].transform(lesions[:6])
_, axes = pyplot.subplots(1, 6, figsize=(8, 1.7), layout="constrained")
for ax, crop, is_large in zip(axes, crops, y, strict=False):
    ax.imshow(crop[..., 3], cmap="gray")
    ax.set(title="large" if is_large else "small", xticks=[], yticks=[])
