"""The study of Katzmann et al. on LIDC's lung nodules: python lidc_study.py DATA OUTPUT

Reduced for two cores: small networks in the trees, 32 pixels, and one repeat of five folds. The
paper uses network="resnet", 64 pixels, and ten repeats of ten folds, which is compare's default."""

import sys
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline

from voxgrove import lesions, metrics, model_selection, plotting
from voxgrove.deepforest import DeepRandomForestClassifier

data_directory, output_directory = map(Path, sys.argv[1:])
nodules = pd.read_excel(data_directory / "nodules.xlsx")
files = nodules.patient_id + "_R_" + nodules.nodule_id.astype(str) + ".nii.gz"
nodules = nodules.assign(file=files)[[(data_directory / "image" / file).exists() for file in files]]
X = [
    (data_directory / "image" / file, data_directory / "nodule_mask" / file)
    for file in nodules.file
]
make_forest = partial(DeepRandomForestClassifier.published, network="auto")
make_tree = partial(make_forest, n_estimators=1, bootstrap=False)
make_cropper = partial(lesions.LesionCropper, 32, extent=80)
models = {
    "RECIST": make_pipeline(lesions.LesionFeatures("recist"), RandomForestClassifier(1000)),
    "radiomics": make_pipeline(lesions.LesionFeatures("aerts"), RandomForestClassifier(1000)),
    "ConvNet": make_pipeline(make_cropper(), make_tree(network="convnet", max_depth=0)),
    "ResNet": make_pipeline(make_cropper(), make_tree(network="resnet", max_depth=0)),
    "deep tree": make_pipeline(make_cropper(), make_tree()),
    "bagged networks": make_pipeline(make_cropper(), make_forest(max_depth=0)),
    "deep forest": make_pipeline(make_cropper(), make_forest()),
}
y, patients = nodules.Diagnosis_value, nodules.patient_id
result = model_selection.compare(models, X, y, patients, cv=5, memory=output_directory / "folds")
print(result, result.differences.query("second == 'deep forest' and metric == 'auc'"), sep="\n")
metrics.write_report(result.table, output_directory / "table.csv")
for plot in plotting.plot_comparison, plotting.plot_roc, plotting.plot_calibration:
    plot(result).figure.savefig(
        output_directory / f"{plot.__name__.removeprefix('plot_')}.png", dpi=150
    )
