"""The study of Geremia et al. on a BraTS directory: python brats_study.py DATA OUTPUT

Runs five-fold cross-validation by patient, and plots the case with the median Dice."""

import sys
from pathlib import Path

from voxgrove import datasets, metrics, plotting
from voxgrove.model_selection import RepeatedStratifiedGroupKFold
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy

data, output_directory = datasets.load_brats(sys.argv[1]), Path(sys.argv[2])
folds = RepeatedStratifiedGroupKFold(5, 1, random_state=0).split(data.images, groups=data.groups)
for train, test in folds:
    model = SARFSegmenter(random_state=0)  # SARFSegmenter.published() has the paper's settings
    model.fit(*([field[i] for i in train] for field in (data.images, data.labels, data.groups)))
    model.predict_to_folder(
        [data.images[i] for i in test], output_directory, scales=True, uncertainty=True
    )

files = [f"{name}.nii.gz" for name in data.names]
predictions = [output_directory / file for file in files]
report = metrics.evaluate_segmentation(data.labels, predictions, data.regions, names=data.names)
summary = metrics.summarize_report(report, data.groups)
print(metrics.format_intervals(summary).to_string())
metrics.write_report(report, output_directory / "cases.csv")
metrics.write_report(summary, output_directory / "table.csv")

index = report.groupby("case").dice.mean().argsort().iloc[len(files) // 2]
scan, labels, file = data.images[index], data.labels[index], files[index]
hierarchy = SupervoxelHierarchy(random_state=0).fit(scan)
overlay_options = {"channel": "flair", "label_names": data.label_names}
figures = {
    "overlay": plotting.plot_overlay(scan, output_directory / file, labels, **overlay_options),
    "hierarchy": plotting.plot_hierarchy(scan, hierarchy, channel="flair"),
    "scales": plotting.plot_scale_map(scan, output_directory / "scales" / file, channel="flair"),
    "uncertainty": plotting.plot_uncertainty(scan, output_directory / "uncertainty" / file),
}
for name, axes in figures.items():
    axes[0].figure.savefig(output_directory / f"{name}.png", dpi=150)
