"""The jobs of `sweep.py`, one per table row.

Each ``setup_*`` function takes a size, and returns ``(call,)`` or ``(call, baseline_name,
baseline_call)``.
"""

import json
import pickle
import shutil
from functools import cache, partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from matplotlib import pyplot
from monai import metrics as monai
from nilearn.plotting import plot_roi
from scipy import ndimage, stats
from skimage import measure, segmentation
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sksurv.metrics import concordance_index_censored

import voxgrove
from tests.benchmarks.common import N_JOBS
from tests.benchmarks.deepforest.baselines import BaggedEnsemble, fit_network, make_network
from tests.benchmarks.segmentation.baselines import make_voxel_forest
from tests.benchmarks.segmentation.scoring import score_with_monai
from voxgrove import Volume, datasets, lesions, metrics, model_selection, plotting
from voxgrove.deepforest import (
    DeepRandomForestClassifier,
    DeepRandomForestRegressor,
    DeepRandomSurvivalForest,
)
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy

JOBS = []
VOXEL_COUNTS = 40_000, 1_000_000, 10_000_000
DEFAULT_N_VOXELS = 400_000  # used when another dimension is varied
CASE_COUNTS = 2, 10, 100
SAMPLE_COUNTS = 100, 1_000, 10_000

make_segmenter = partial(SARFSegmenter, n_jobs=N_JOBS, random_state=0)
make_forest_baseline = partial(make_voxel_forest, N_JOBS)


def register_job(title, sizes, **options):
    def register(setup):
        JOBS.append((title, sizes, partial(setup, **options)))
        return setup

    return register


# Segmentation


@cache
def make_scans(n_voxels):
    """Return four phantoms of about `n_voxels`, whose extent in mm is constant."""
    shape = np.rint(np.array([0.95, 1.2, 0.877]) * n_voxels ** (1 / 3)).astype(int).tolist()
    return datasets.make_gliomas(4, shape, 170 / shape[1], random_state=71)


def make_dataset(voxels=DEFAULT_N_VOXELS, cases=4, channels=4, classes=4):
    """Return images as lists of channels, and labels. Extra classes are slabs of the edema."""
    data, rng, X, y = make_scans(voxels), np.random.default_rng(0), [], []
    for image, labels in zip(data.images, data.labels, strict=True):
        arrays = [image.array[..., 3 - c % 4] for c in range(channels)]
        arrays[4:] = [p * rng.normal(1, 0.05, p.shape).astype(p.dtype) for p in arrays[4:]]
        X.append([Volume(np.ascontiguousarray(array), affine=image.affine) for array in arrays])
        values = labels.array.clip(0, 1) if classes == 2 else labels.array.copy()
        if classes > 4:
            values[values == 2] = np.linspace(5, classes + 1.99, np.sum(values == 2))
        y.append(Volume(values, affine=image.affine))
    return [X[i % 4] for i in range(cases)], [y[i % 4] for i in range(cases)]


@cache
def get_fitted_segmenter(trees=30, **sizes):
    return make_segmenter(trees).fit(*make_dataset(**sizes))


@cache
def write_brats_dataset(n_cases):
    """Write `n_cases` distinct cases in the BraTS layout, and return their paths."""
    for i, (image, labels) in enumerate(zip(*make_dataset(cases=n_cases), strict=True)):
        (case := Path(f"brats{n_cases}/case{i}")).mkdir(parents=True)
        arrays = [np.int16(v.array * ((2000 + i) / v.array.max())) for v in image]
        for tag, array in zip(
            ("flair", "t2", "t1ce", "t1", "seg"), (*arrays, labels.array), strict=True
        ):
            nib.save(nib.Nifti1Image(array, labels.affine), case / f"case{i}_{tag}.nii.gz")
    return datasets.load_brats(f"brats{n_cases}")


@cache
def get_saved_segmenter():
    data = write_brats_dataset(2)
    model = make_segmenter().fit(data.images, data.labels)
    voxgrove.save(model, "model")
    return model


@register_job("`SARFSegmenter.fit`: trees", (3, 30, 300), dimension="trees")
@register_job("`SARFSegmenter.fit`: classes", (2, 4, 40), dimension="classes")
@register_job("`SARFSegmenter.fit`: channels", (1, 3, 30), dimension="channels")
@register_job("`SARFSegmenter.fit`: cases", CASE_COUNTS, dimension="cases")
@register_job("`SARFSegmenter.fit`: voxels", VOXEL_COUNTS, dimension="voxels")
def setup_fit(size, dimension):
    sizes = {dimension: size}
    model, data = make_segmenter(sizes.pop("trees", 30)), make_dataset(**sizes)
    return partial(model.fit, *data), "voxel forest", partial(make_forest_baseline().fit, *data)


@register_job(
    "`predict_uncertainty`: voxels", VOXEL_COUNTS, dimension="voxels", method="predict_uncertainty"
)
@register_job("`predict_scale`: voxels", VOXEL_COUNTS, dimension="voxels", method="predict_scale")
@register_job("`predict_proba`: voxels", VOXEL_COUNTS, dimension="voxels", method="predict_proba")
@register_job("`predict`: trees", (3, 30, 300), dimension="trees")
@register_job("`predict`: classes", (2, 4, 40), dimension="classes")
@register_job("`predict`: channels", (1, 3, 30), dimension="channels")
@register_job("`predict`: voxels", VOXEL_COUNTS, dimension="voxels")
def setup_predict(size, dimension, method="predict"):
    X, y = make_dataset(**{} if dimension == "trees" else {dimension: size})
    call = partial(getattr(get_fitted_segmenter(**{dimension: size}), method), X[:1])
    if method != "predict":
        return (call,)
    return call, "voxel forest", partial(make_forest_baseline().fit(X, y).predict, X[:1])


@register_job("`predict_to_folder`: cases", CASE_COUNTS)
def setup_predict_to_folder(n):
    model, data = get_saved_segmenter(), write_brats_dataset(n)
    return (partial(model.predict_to_folder, data.images, f"out{n}", overwrite=True),)


@register_job("`score`, `make_dice_scorer`: cases", CASE_COUNTS)
def setup_score(n):
    model, data = get_saved_segmenter(), write_brats_dataset(n)
    return (partial(model.score, data.images, data.labels),)


@register_job("`SupervoxelHierarchy.fit`: voxels", VOXEL_COUNTS)
def setup_hierarchy(n):
    image = make_scans(n).images[0]
    slic = partial(segmentation.slic, image.array, n // 64, 0.1, enforce_connectivity=False)
    return partial(SupervoxelHierarchy(n_jobs=N_JOBS).fit, image), "one level of `slic`", slic


@register_job(
    "`save` and `load` a segmenter: trees",
    (3, 30, 300),
    factory=lambda n: get_fitted_segmenter(trees=n),
)
@register_job(
    "`save` and `load` a deep forest: trees", (1, 3, 30), factory=lambda n: get_fitted_forest(n)
)
def setup_save_load(n, factory):
    model, path = factory(n), Path("stored")
    return (
        lambda: (voxgrove.save(model, path), voxgrove.load(path)),
        "pickle",
        lambda: (path.write_bytes(pickle.dumps(model)), pickle.loads(path.read_bytes())),
    )


# Datasets and metrics


@register_job("`load_dataset`: cases", (20, 200, 2_000), loader=datasets.load_dataset)
@register_job("`load_case_folders`: cases", (20, 200, 2_000), loader=datasets.load_case_folders)
@register_job("`load_decathlon`: cases", (20, 200, 2_000), loader=datasets.load_decathlon)
@register_job("`load_brats`: cases", (20, 200, 2_000), loader=datasets.load_brats)
def setup_loader(n, loader):
    shutil.rmtree("listed", ignore_errors=True)
    names = [f"c{{0}}/c{{0}}_{tag}" for tag in ("t1", "t1ce", "t2", "flair", "seg")]
    if loader is datasets.load_decathlon:
        names = ["labelsTr/c{0}", *(f"imagesTr/c{{0}}_000{c}" for c in range(4))]
    for path in (Path("listed", f"{name.format(i)}.nii.gz") for i in range(n) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if loader is datasets.load_decathlon:
        description = {"channel_names": dict(enumerate("abcd")), "labels": {"tumor": 1}}
        Path("listed/dataset.json").write_text(json.dumps(description))
    return (partial(loader, "listed"),)


@register_job("`load_medmnist`: images", SAMPLE_COUNTS)
def setup_load_medmnist(n):
    np.savez_compressed(
        "m.npz", train_images=np.uint8(99 * make_crops(n).images), train_labels=np.ones(n)
    )
    return (partial(datasets.load_medmnist, "m.npz"),)


@register_job("`make_gliomas`: cases", (1, 3, 30), factory=datasets.make_gliomas)
@register_job("`make_lesions`: crops", SAMPLE_COUNTS, factory=datasets.make_lesions)
def setup_phantoms(n, factory):
    return (partial(factory, n),)


@register_job("`audit`: cases", CASE_COUNTS)
def setup_audit(n):
    data = write_brats_dataset(n)
    files = [*(path for case in data.images for path in case), *data.labels]
    return (
        partial(datasets.audit, data.images, data.labels),
        "value ranges with nibabel",
        lambda: [np.ptp(nib.load(path).get_fdata()) for path in files],
    )


@register_job("`evaluate_segmentation`: voxels", VOXEL_COUNTS, metric=None, baseline=None)
@register_job(
    "`hausdorff95`: voxels",
    VOXEL_COUNTS,
    metric=metrics.hausdorff95,
    baseline=partial(monai.compute_hausdorff_distance, percentile=95),
)
@register_job(
    "`dice_score`: voxels", VOXEL_COUNTS, metric=metrics.dice_score, baseline=monai.compute_dice
)
def setup_metric(n, metric, baseline):
    y_true = make_scans(n).labels[0].array
    y_pred = np.roll(y_true, 2, axis=1)
    if metric is None:
        call = partial(metrics.evaluate_segmentation, [y_true], [y_pred], "brats")
        return call, "MONAI", partial(score_with_monai, y_true, y_pred)
    return (
        partial(metric, y_true, y_pred),
        "MONAI",
        lambda: baseline(*(torch.tensor(m > 0)[None, None] for m in (y_pred, y_true))),
    )


@register_job("`summarize_report`, `format_intervals`, `write_report`: cases", (10, 100, 1_000))
def setup_summary(n):
    maps = np.random.default_rng(0).integers(3, size=(2, n, 4, 4, 4))
    report = metrics.evaluate_segmentation(*maps)
    return (
        lambda: metrics.write_report(
            metrics.format_intervals(metrics.summarize_report(report)), "table.csv"
        ),
    )


@register_job("`concordance_index`: samples", SAMPLE_COUNTS)
def setup_concordance(n):
    event, time, risk = np.random.default_rng(0).random((3, n))
    call = partial(metrics.concordance_index, np.rec.fromarrays([event > 0.3, time]), risk)
    return call, "scikit-survival", partial(concordance_index_censored, event > 0.3, time, risk)


# Lesions and model selection


def iter_region_properties(data, *properties):
    for case, mask in zip(data.images, data.labels, strict=True):
        components = measure.label(nib.load(mask).get_fdata() > 0)
        image = nib.load(case[3]).get_fdata()
        yield image, measure.regionprops_table(components, image, properties)


@register_job("`split_lesions`: cases", CASE_COUNTS)
def setup_split_lesions(n):
    data = write_brats_dataset(n)
    return (
        partial(lesions.split_lesions, data.images, data.labels, labels=[1, 2, 4]),
        "`regionprops`",
        lambda: [
            measure.regionprops(measure.label(nib.load(m).get_fdata() > 0)) for m in data.labels
        ],
    )


@register_job("`LesionFeatures`: cases", CASE_COUNTS, transformer=lesions.LesionFeatures())
@register_job("`LesionCropper`: cases", CASE_COUNTS, transformer=lesions.LesionCropper())
def setup_lesion_transformer(n, transformer):
    data = write_brats_dataset(n)
    X = lesions.split_lesions([case[3] for case in data.images], data.labels, labels=[1, 2, 4])
    call = partial(transformer.fit_transform, X)
    if isinstance(transformer, lesions.LesionFeatures):
        properties = "area", "feret_diameter_max", "intensity_mean"
        return (
            call,
            "three `regionprops` features",
            lambda: [table for _, table in iter_region_properties(data, *properties)],
        )
    return (
        call,
        "`ndimage.zoom`",
        lambda: [
            ndimage.zoom(i[..., 30], 2, order=1) for i, _ in iter_region_properties(data, "bbox")
        ],
    )


def make_tabular_data(n):
    y = np.arange(n) // 2 % 2
    return np.random.default_rng(0).normal(y[:, None] / 3, 1, (n, 8)), y, np.arange(n) // 2


@register_job("`RepeatedStratifiedGroupKFold`: samples", SAMPLE_COUNTS)
def setup_splitter(n):
    data, splitter = make_tabular_data(n), model_selection.RepeatedStratifiedGroupKFold()
    repeats = [StratifiedGroupKFold(10, shuffle=True, random_state=i) for i in range(10)]
    return (
        lambda: [*splitter.split(*data)],
        "`StratifiedGroupKFold`",
        lambda: [[*r.split(*data)] for r in repeats],
    )


def run_comparison(n):
    return model_selection.compare(
        {"a": LogisticRegression(), "b": LogisticRegression(C=0.01)}, *make_tabular_data(n), cv=5
    )


@register_job("`compare`: samples", SAMPLE_COUNTS)
def setup_compare(n):
    def compare_with_sklearn():
        X, y, groups = make_tabular_data(n)
        for model in LogisticRegression(), LogisticRegression(C=0.01):
            scores = cross_val_predict(
                model, X, y, groups=groups, cv=StratifiedGroupKFold(5), method="decision_function"
            )
            stats.bootstrap(
                (y, scores), roc_auc_score, paired=True, n_resamples=1000, method="percentile"
            )

    return partial(run_comparison, n), "scikit-learn and SciPy, AUC only", compare_with_sklearn


# Deep forests


@cache
def make_crops(n, size=32):
    return datasets.make_lesions(n, size, random_state=71)


def make_deep_forest(cls=DeepRandomForestClassifier, trees=3):
    return cls(trees, n_jobs=N_JOBS, device="cpu", random_state=0)


@cache
def get_fitted_forest(trees=6):
    return make_deep_forest(trees=trees).fit(make_crops(300).images, make_crops(300).labels)


@register_job(
    "`DeepRandomSurvivalForest.fit`: crops", (30, 300, 3_000), cls=DeepRandomSurvivalForest
)
@register_job(
    "`DeepRandomForestRegressor.fit`: crops", (30, 300, 3_000), cls=DeepRandomForestRegressor
)
@register_job(
    "`DeepRandomForestClassifier.fit`: crops", (30, 300, 3_000), cls=DeepRandomForestClassifier
)
def setup_deep_fit(n, cls):
    X, y = make_crops(n).images, make_crops(n).labels
    if cls is DeepRandomForestClassifier:
        baseline = BaggedEnsemble(fit_network, 6, N_JOBS)
        return (
            partial(make_deep_forest(cls, 6).fit, X, y),
            "six bagged ConvNets",
            partial(baseline.fit, X, y),
        )
    times = np.random.default_rng(0).exponential(1 + y)
    y = np.rec.fromarrays([times < 3, times]) if cls is DeepRandomSurvivalForest else times
    return (partial(make_deep_forest(cls, 6).fit, X, y),)


@register_job("`DeepRandomForestClassifier.fit`: pixels", (256, 1_600, 16_000))
def setup_deep_fit_by_pixels(n):
    data = make_crops(300, round(n**0.5))
    return (partial(make_deep_forest(trees=6).fit, data.images, data.labels),)


@register_job("`DeepRandomForestClassifier.fit`: trees", (3, 6, 60))
def setup_deep_fit_by_trees(n):
    return (partial(make_deep_forest(trees=n).fit, make_crops(300).images, make_crops(300).labels),)


@register_job("`saliency`: crops", (1, 3, 30), method="saliency")
@register_job("`decision_path`, `apply`: crops", (1, 1_000, 10_000), method="decision_path")
@register_job(
    "`predict_spread`, `predict_trees`: crops", (1, 1_000, 10_000), method="predict_spread"
)
@register_job("Deep `predict_proba`, `predict`: crops", (1, 1_000, 10_000), method="predict_proba")
def setup_deep_predict(n, method):
    X = make_crops(300).images[np.arange(n) % 300]
    if method != "predict_proba":
        return (partial(getattr(get_fitted_forest(), method), X),)
    baseline = BaggedEnsemble(None, 6, N_JOBS)  # untrained networks take as long as trained ones
    baseline.mean, baseline.std = 0, 1
    baseline.members = [(make_network().eval().requires_grad_(False),) for _ in range(6)]
    return (
        partial(get_fitted_forest().predict_proba, X),
        "six bagged ConvNets",
        partial(baseline.predict_proba, X),
    )


# Plotting, including saving the figure


def make_plot_call(plot, *arguments):
    def call():
        plot(*arguments)
        pyplot.savefig("figure.png")
        pyplot.close("all")

    return call


@register_job("`plot_uncertainty`: voxels", VOXEL_COUNTS, plot=plotting.plot_uncertainty)
@register_job("`plot_scale_map`: voxels", VOXEL_COUNTS, plot=plotting.plot_scale_map)
@register_job("`plot_hierarchy`: voxels", VOXEL_COUNTS, plot=plotting.plot_hierarchy)
@register_job("`plot_overlay`: voxels", VOXEL_COUNTS, plot=plotting.plot_overlay)
def setup_scan_plot(n, plot):
    image, labels = make_scans(n).images[0], make_scans(n).labels[0]
    if plot is plotting.plot_hierarchy:
        return (make_plot_call(plot, image, SupervoxelHierarchy().fit(image)),)
    if plot is not plotting.plot_overlay:
        return (make_plot_call(plot, image, labels.array / np.float32(2)),)
    pair = (nib.Nifti1Image(array, image.affine) for array in (labels.array, image.array[..., 0]))
    return make_plot_call(plot, image, labels), "nilearn", make_plot_call(plot_roi, *pair)


@register_job("`plot_saliency`: crops", SAMPLE_COUNTS, plot=plotting.plot_saliency)
@register_job("`plot_deep_tree`: crops", SAMPLE_COUNTS, plot=plotting.plot_deep_tree)
def setup_forest_plot(n, plot):
    return (make_plot_call(plot, get_fitted_forest(), make_crops(n).images),)


@register_job("`plot_calibration`: samples", SAMPLE_COUNTS, plot=plotting.plot_calibration)
@register_job("`plot_roc`: samples", SAMPLE_COUNTS, plot=plotting.plot_roc)
@register_job("`plot_comparison`: samples", SAMPLE_COUNTS, plot=plotting.plot_comparison)
def setup_comparison_plot(n, plot):
    return (make_plot_call(plot, run_comparison(n)),)


# Commands, each in a new process


@register_job("`voxgrove evaluate`: cases", CASE_COUNTS, command="evaluate out{0} brats{0}")
@register_job(
    "`voxgrove predict`: cases", CASE_COUNTS, command="predict model brats{0} -o out{0} --overwrite"
)
@register_job(
    "`voxgrove fit --method sarf`: cases",
    CASE_COUNTS,
    command="fit brats{0} --method sarf -o fitted --overwrite",
)
@register_job("`voxgrove audit`: cases", CASE_COUNTS, command="audit brats{0}")
def setup_command(n, command):
    if not Path(f"out{n}").exists():
        get_saved_segmenter().predict_to_folder(write_brats_dataset(n).images, f"out{n}")
    return (command.format(n).split(),)
