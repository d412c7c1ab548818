"""Datasets, cross-validation and confidence intervals for the deep forest benchmarks."""

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import Bunch

from tests.benchmarks.common import get_data_path
from voxgrove.datasets import load_medmnist

BACKBONE = "facebook/dinov2-small"
AIR_HU = -1000


def load_medmnist_split(name, split="train"):
    data = load_medmnist(get_data_path(f"medmnist/{name}.npz"), split)
    return Bunch(**data, groups=None)


def load_lidc():
    """Crop as in the paper: masked, 64 x 64 pixels of 80 x 80 mm, at the largest cross-section."""
    directory = get_data_path("lidc")
    table = pd.read_excel(directory / "nodules.xlsx")
    table["file"] = table.patient_id + "_R_" + table.nodule_id.astype(str) + ".nii.gz"
    table = table[[(directory / "image" / file).exists() for file in table.file]]
    crops = [
        extract_crop(directory / "image" / file, directory / "nodule_mask" / file)
        for file in table.file
    ]
    return Bunch(
        images=np.array(crops),
        labels=table.Diagnosis_value.to_numpy(),
        ratings=table.Malignancy_value.to_numpy(),
        diameters=table.diameter_mm.to_numpy(),
        groups=pd.factorize(table.patient_id)[0],
    )


def extract_crop(scan_path, mask_path):
    scan, mask = nib.load(scan_path), np.asarray(nib.load(mask_path).dataobj) > 0
    slice_index = mask.sum(axis=(0, 1)).argmax()
    section = np.asarray(scan.dataobj)[..., slice_index].clip(AIR_HU, -AIR_HU).astype(np.float32)
    zoom_factors = 80 / 64 / np.array(scan.header.get_zooms()[:2])
    corner = ndimage.center_of_mass(mask[..., slice_index]) - 31.5 * zoom_factors
    masked = np.where(mask[..., slice_index], section, AIR_HU)
    return ndimage.affine_transform(masked, zoom_factors, corner, (64, 64), order=1, cval=AIR_HU)


def load_crops(name):
    return load_lidc() if name == "lidc" else load_medmnist_split(name)


def get_groups(data):
    return np.arange(len(data.labels)) if data.groups is None else data.groups


def make_folds(data, n_folds=5):
    splitter = StratifiedGroupKFold(n_folds, shuffle=True, random_state=0)
    return list(splitter.split(data.images, data.labels, get_groups(data)))


def predict_out_of_fold(fit_predict, data):
    """Concatenate `fit_predict(train, test)` over the folds, along its last axis of samples."""
    folds = make_folds(data)
    pooled = np.concatenate([fit_predict(train, test) for train, test in folds], axis=-1)
    return pooled[..., np.argsort(np.concatenate([test for _, test in folds]))]


def fit_rows(forest, data, rows=slice(None), targets="labels"):
    groups = None if data.groups is None else data.groups[rows]
    return forest.fit(data.images[rows], data[targets][rows], groups=groups)


def compute_brier_score(labels, probabilities):
    return np.mean((labels - probabilities) ** 2)


METRICS = {"AUC": roc_auc_score, "Brier": compute_brier_score}


def format_score(metric, y_true, groups, predictions, reference=None, digits=3):
    """Format a score, minus that of `reference` if given, with a 95% group bootstrap interval."""

    def compute_score(rows):
        reference_score = 0 if reference is None else metric(y_true[rows], reference[rows])
        return metric(y_true[rows], predictions[rows]) - reference_score

    rng, n_groups = np.random.default_rng(0), groups.max() + 1
    indices = np.arange(len(y_true))
    group_counts = (rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups)) for _ in range(1000))
    low, high = np.quantile(
        [compute_score(indices.repeat(counts[groups])) for counts in group_counts], [0.025, 0.975]
    )
    return f"{compute_score(indices):.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def print_scores(name, data, predictions, reference=None):
    digits, groups = 3 if reference is None else 4, get_groups(data)
    scores = (
        f"{label} {format_score(metric, data.labels, groups, predictions, reference, digits)}"
        for label, metric in METRICS.items()
    )
    print(f"  {name}: {', '.join(scores)}", flush=True)
