"""`voxgrove demo`: both forests on phantoms, each compared with the best single threshold."""

import gzip
import io
import itertools
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score, roc_curve

from voxgrove._imaging import Volume
from voxgrove.datasets import make_gliomas, make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.metrics import dice_score
from voxgrove.plotting import plot_overlay, plot_scale_map
from voxgrove.sarf import SARFSegmenter

_FILE_DESCRIPTIONS = {
    "demo.png": "a figure of the results",
    "scan.nii.gz": "a test image with four channels",
    "segmentation.nii.gz": "its predicted label map, to overlay in any viewer",
}
_REGIONS = {"whole tumor": [1, 2, 4], "core": [1, 4], "enhancing": [4]}
_LABEL_NAMES = {1: "necrosis", 2: "oedema", 4: "enhancing"}
_METHOD_COLORS = {"forest": "#14806a", "best threshold": "#8a8f98"}

# Problem sizes. Two thirds of the images, and of the patients with crops, are used for training.
_N_IMAGES, _IMAGE_SHAPE = 12, (64, 76, 56)
_N_CROPS, _N_DEEP_TREES, _N_STEPS = 450, 4, 200


class _SegmentationResult(NamedTuple):
    """One test image, with its true labels and the segmenter's predictions."""

    image: Volume
    y_true: NDArray[np.uint8]
    y_pred: NDArray[np.uint8]
    scale_map: NDArray[np.float32]


class _ClassificationResult(NamedTuple):
    """The test crops, with their true classes and the scores of each method."""

    crops: NDArray[np.float32]
    y_true: NDArray[np.intp]
    scores: dict[str, NDArray[np.floating]]


def run_demo(arguments: Namespace) -> None:
    """Train both forests, print their test scores, and write the results to new files."""
    directory = arguments.output
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"--output {directory} is not a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"--output {directory} is not writable. Choose another directory.")
    segmentation, classification = _run_segmentation(), _run_classification()
    contents = (
        _render_figure(segmentation, classification),
        _encode_nifti(segmentation.image.array, segmentation.image.affine),
        _encode_nifti(segmentation.y_pred, segmentation.image.affine),
    )
    if any(os.path.lexists(directory / name) for name in _FILE_DESCRIPTIONS):
        directory = _create_run_directory(directory)
    print(f"Wrote to {directory}:")
    for (name, description), content in zip(_FILE_DESCRIPTIONS.items(), contents, strict=True):
        with (directory / name).open("xb") as file:  # exclusive creation never replaces a file
            file.write(content)
        print(f"  {name:<22}{description}")


def _create_run_directory(parent: Path) -> Path:
    """Create the first of ``run-2``, ``run-3``, ... that does not exist in `parent`."""
    candidates = (parent / f"run-{number}" for number in itertools.count(2))
    directory = next(path for path in candidates if not os.path.lexists(path))
    directory.mkdir()
    return directory


def _run_segmentation() -> _SegmentationResult:
    """Fit and score the segmenter; return the result for the test image with the median score."""
    n_train = 2 * _N_IMAGES // 3
    _print_heading("Segmenting synthetic gliomas", n_train, _N_IMAGES - n_train)
    gliomas = make_gliomas(_N_IMAGES, _IMAGE_SHAPE, random_state=0)
    model = SARFSegmenter(random_state=0).fit(gliomas.images[:n_train], gliomas.labels[:n_train])
    images, y_true = gliomas.images[n_train:], gliomas.labels[n_train:]
    y_pred = model.predict(images)
    pairs = list(zip(y_true, y_pred, strict=True))
    dice = np.array([[dice_score(*pair, region) for pair in pairs] for region in _REGIONS.values()])
    rows = {
        name: [scores.mean(), _compute_threshold_dice(images, y_true, region)]
        for (name, region), scores in zip(_REGIONS.items(), dice, strict=True)
    }
    _print_table("Dice", rows)
    index = np.argsort(dice.mean(axis=0))[len(images) // 2]
    scale_map = model.predict_scale([images[index]])[0]
    return _SegmentationResult(images[index], y_true[index].array, y_pred[index], scale_map)


def _compute_threshold_dice(images: list[Volume], y_true: list[Volume], region: list[int]) -> float:
    """Return the mean Dice of the best threshold per image, selected using its true labels."""
    best_dice = np.zeros(len(images))
    for i, (image, labels) in enumerate(zip(images, y_true, strict=True)):
        brain_mask = image.array.any(axis=3)
        is_region = np.isin(labels.array[brain_mask], region)
        denominators = is_region.sum() + np.arange(1, len(is_region) + 1)
        for ascending in image.array[brain_mask].argsort(axis=0).T:
            for order in ascending, ascending[::-1]:
                dice = 2 * is_region[order].cumsum() / denominators
                best_dice[i] = max(best_dice[i], dice.max())
    return float(best_dice.mean())


def _run_classification() -> _ClassificationResult:
    """Fit and score the deep forest."""
    lesions = make_lesions(_N_CROPS, random_state=0)
    train = lesions.groups < 2 * (lesions.groups.max() + 1) // 3
    _print_heading("Classifying synthetic lesions by malignancy", train.sum(), (~train).sum())
    model = DeepRandomForestClassifier(_N_DEEP_TREES, n_steps=_N_STEPS, random_state=0)
    model.fit(lesions.images[train], lesions.labels[train], groups=lesions.groups[train])
    crops, y_true = lesions.images[~train], lesions.labels[~train]
    # As for segmentation, the baseline uses the test labels: it selects the best statistic.
    statistics = [reduce(crops, axis=(1, 2)) for reduce in (np.mean, np.std, np.min, np.max)]
    candidates = (sign * values for values in statistics for sign in (1, -1))
    baseline = max(candidates, key=lambda values: roc_auc_score(y_true, values))
    scores = {"forest": model.predict_proba(crops)[:, 1], "best threshold": baseline}
    _print_table("AUC", {"malignancy": [roc_auc_score(y_true, s) for s in scores.values()]})
    return _ClassificationResult(crops, y_true, scores)


def _print_heading(task: str, n_train: int, n_test: int) -> None:
    print(f"{task}: {n_train} training images, {n_test} from held-out patients.", flush=True)


def _print_table(metric: str, rows: dict[str, list[float]]) -> None:
    print(f"\n  {metric:<14}{'forest':>8}{'best threshold':>17}")
    for name, (forest_score, threshold_score) in rows.items():
        print(f"  {name:<14}{forest_score:>8.2f}{threshold_score:>17.2f}")
    print(flush=True)


def _encode_nifti(array: NDArray, affine: NDArray[np.float64]) -> bytes:
    image = nib.Nifti1Image(array, affine)
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _render_figure(segmentation: _SegmentationResult, lesions: _ClassificationResult) -> bytes:
    figure = Figure(figsize=(12, 7.4), layout="constrained")  # no pyplot, so no display is needed
    rows = figure.add_gridspec(2, height_ratios=(1.1, 1))
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    top.suptitle("SARFSegmenter on an unseen synthetic glioma", weight="bold")
    _draw_segmentation(top, segmentation)
    bottom.suptitle("DeepRandomForestClassifier on unseen synthetic lesions", weight="bold")
    _draw_classification(bottom, lesions)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _draw_segmentation(figure: SubFigure, result: _SegmentationResult) -> None:
    """Draw the axial slice through the centroid of the tumor core."""
    image, axes = result.image, figure.subplots(1, 5)
    centroid = np.argwhere(np.isin(result.y_true, _REGIONS["core"])).mean(axis=0)
    view: dict[str, Any] = {"planes": "axial", "position": apply_affine(image.affine, centroid)}
    overlays = (1, None), (3, None), (3, result.y_true), (3, result.y_pred)
    for ax, (channel, labels) in zip(axes[:4], overlays, strict=True):
        plot_overlay(image, labels, channel=channel, label_names=_LABEL_NAMES, ax=ax, **view)
    plot_scale_map(image, result.scale_map, channel=3, ax=axes[4], **view)
    titles = "T1 with contrast", "FLAIR", "Truth", "Prediction", "Scale of the decision"
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, size="medium")
    handles = axes[2].get_legend().legend_handles
    for ax in filter(Axes.get_legend, axes):
        ax.get_legend().remove()
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)


def _draw_classification(figure: SubFigure, result: _ClassificationResult) -> None:
    """Draw crops of each class by ascending predicted probability, and the ROC curves."""
    n_columns, probabilities = 6, result.scores["forest"]
    columns = figure.add_gridspec(1, 2, width_ratios=(2.7, 1))
    crop_figure, roc_figure = figure.add_subfigure(columns[0]), figure.add_subfigure(columns[1])
    for label, row in enumerate(crop_figure.subplots(2, n_columns)):
        indices = np.flatnonzero(result.y_true == label)
        indices = indices[np.argsort(probabilities[indices])]
        ranks = (2 * np.arange(n_columns) + 1) * len(indices) // (2 * n_columns)
        for ax, index in zip(row, indices[ranks], strict=True):
            ax.imshow(result.crops[index], cmap="gray", interpolation="bicubic")
            ax.set(xticks=[], yticks=[])
            ax.set_xlabel(f"P(malignant) {probabilities[index]:.2f}", size="small")
        row[0].set_ylabel("malignant" if label else "benign")

    ax = roc_figure.subplots()
    for name, scores in result.scores.items():
        legend = f"{name}, AUC {roc_auc_score(result.y_true, scores):.2f}"
        curve = roc_curve(result.y_true, scores)[:2]
        ax.plot(*curve, color=_METHOD_COLORS[name], linewidth=2, label=legend)
    ax.set(xlabel="1 - specificity", ylabel="sensitivity", aspect="equal")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False, fontsize="small")
