"""
Inspect a deep forest
=====================

Classify lesions as malignant or benign, and plot a tree and a saliency map.
"""

# %%
# Crops from one patient are correlated, so the train/test split is by patient, and ``groups`` makes
# the bootstrap resample patients. The default is 30 trees and more training steps.

from sklearn.metrics import roc_auc_score

from voxgrove import plotting
from voxgrove.datasets import make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier

crops = make_lesions(450, random_state=0)
X, y, train = crops.images, crops.labels, crops.groups < 100
forest = DeepRandomForestClassifier(6, max_depth=2, n_steps=120, random_state=0)
forest.fit(X[train], y[train], groups=crops.groups[train])

# %%

probabilities = forest.predict_proba(X[~train])[:, 1]
print(f"AUC on unseen patients: {roc_auc_score(y[~train], probabilities):.3f}")

# %%
# Each node has a network, and splits on one of its features.

ax = plotting.plot_deep_tree(forest, X[~train], y[~train], tree=forest.n_networks_.argmax())

# %%
# Red marks the regions that contribute most to a prediction of malignancy.

ax = plotting.plot_saliency(forest, X[~train], abs(probabilities - 0.9).argmin())
