"""
Segment gliomas
===============

Fit a segmenter on six scans, evaluate it on three others, and plot the scale of each prediction.
"""

# %%
# Real cases can be paths to NIfTI files; ``load_brats`` and ``load_dataset`` list them.

from voxgrove import metrics, plotting
from voxgrove.datasets import make_gliomas
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy

data = make_gliomas(9, random_state=0)
model = SARFSegmenter(random_state=0)
model.fit(data.images[:6], data.labels[:6])

# %%
# The report has one row per test case and region.

predictions = model.predict(data.images[6:])
report = metrics.evaluate_segmentation(data.labels[6:], predictions, data.regions)
report[["case", "region", "dice", "hd95", "true_volume", "predicted_volume"]].round(2)

# %%
# The prediction is shown in color, and the ground truth in white.

scan = data.images[6]
axes = plotting.plot_overlay(
    scan, predictions[0], data.labels[6], channel=3, label_names=data.label_names
)

# %%
# Most of the brain is classified in coarse supervoxels, and the tumor boundary per voxel.

hierarchy = SupervoxelHierarchy(compactness=2, random_state=0).fit(scan)  # the phantom is noisy
axes = plotting.plot_hierarchy(scan, hierarchy, channel=3)
axes = plotting.plot_scale_map(scan, model.predict_scale([scan])[0], channel=3)
