"""Small synthetic cases, and every public entry point that reads an image."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from matplotlib import pyplot

from voxgrove import Volume, plotting
from voxgrove._imaging import Preprocessor
from voxgrove.datasets import audit, make_gliomas
from voxgrove.lesions import LesionCropper, LesionFeatures, split_lesions
from voxgrove.metrics import evaluate_segmentation
from voxgrove.sarf import SARFSegmenter, SupervoxelHierarchy


@pytest.fixture
def affine():
    return np.array([[1.0, 0, 0, -7], [0, 1.5, 0, 11], [0, 0, 2.5, 3], [0, 0, 0, 1]])


@pytest.fixture
def brain():
    """An off-center ellipsoid in a volume with three different edge lengths."""
    x, y, z = np.ogrid[:17, :14, :11]
    return ((x - 7) / 5.5) ** 2 + ((y - 7) / 4.5) ** 2 + ((z - 4) / 3.5) ** 2 < 1


@pytest.fixture
def voxels(brain):
    values = np.random.default_rng(0).integers(100, 900, (*brain.shape, 2))
    return (values * brain[..., None]).astype(np.int16)


@pytest.fixture
def labels(brain):
    labels = np.zeros(brain.shape, dtype=np.uint8)
    labels[4:8, 5:9, 3:5] = 1
    labels[8:10, 6:8, 3:6] = 4
    return labels


@pytest.fixture
def preprocess():
    """Return a function that fits a Preprocessor on one case and loads that case."""

    def fit_and_load(case, n_dims=3, normalize="auto"):
        return Preprocessor.fit([case], None, normalize, n_dims).load_case(case, "the case")

    return fit_and_load


@pytest.fixture(scope="session")
def phantom():
    """An int16 phantom with an offset origin, its labels, and a segmenter fitted on other cases."""
    data = make_gliomas(5, (26, 31, 22), spacing=(4.5, 4, 5), random_state=1)
    affine = data.images[0].affine + np.pad([[13.0], [-21], [8]], [(0, 1), (3, 0)])
    images = [np.rint(i.array * (3000 / i.array.max())).astype(np.int16) for i in data.images]
    model = SARFSegmenter(4, n_jobs=1, random_state=0)
    model.fit(
        [Volume(image, affine=affine) for image in images[1:]], [m.array for m in data.labels[1:]]
    )
    image, labels = (
        nib.Nifti1Image(images[0], affine),
        nib.Nifti1Image(data.labels[0].array, affine),
    )
    return SimpleNamespace(image=image, labels=labels, model=model)


@pytest.fixture(scope="session")
def entry_points(phantom):
    """Functions of a case and its labels, whose results are independent of storage order."""

    def to_canonical_vector(image):
        image = nib.as_closest_canonical(image)
        mm_per_unit = 1000 if image.header.get_xyzt_units()[0] == "meter" else 1
        return np.r_[np.ravel(image.dataobj), mm_per_unit * image.affine[:3].ravel()]

    def get_lesions(case, labels):
        return split_lesions([case], [labels], labels=[1, 2, 4])

    def render_overlay(case, labels):
        axes = plotting.plot_overlay(case, labels, channel=3)
        pyplot.close("all")
        return np.concatenate([i.get_array().ravel() for ax in axes for i in ax.images])

    def fit(case, labels):
        model = SARFSegmenter(2, stages=[(2, 1)], n_jobs=1, random_state=0).fit([case], [labels])
        return to_canonical_vector(model.predict([phantom.image])[0])

    def score(_, labels):
        shifted = nib.Nifti1Image(np.roll(phantom.labels.dataobj, 1, 2), phantom.labels.affine)
        return evaluate_segmentation([labels], [shifted], "brats").select_dtypes("number")

    return {
        "fit": fit,
        "predict": lambda case, _: to_canonical_vector(phantom.model.predict([case])[0]),
        "hierarchy": lambda *pair: SupervoxelHierarchy(random_state=0).fit(*pair).histograms(3),
        "crops": lambda *pair: LesionCropper(12, mode="2.5d").fit_transform(get_lesions(*pair)),
        "features": lambda *pair: LesionFeatures().fit_transform(get_lesions(*pair)),
        "scores": score,
        "audit": lambda case, labels: audit([case], [labels]).select_dtypes("number"),
        "overlay": render_overlay,
    }


@pytest.fixture
def write_segmentation(tmp_path):
    """Return a function that writes voxels (x, y, z[, layers]) as 3D Slicer does."""

    def write_file(name, voxels, segments, affine=None, fields=(), encoding="utf-8"):
        """A segment is (name, label value, layer), or only (name,) as in old files."""
        matrix = np.diag([-1, -1, 1]) @ (np.eye(4) if affine is None else affine)[:3]
        *directions, origin = ("({},{},{})".format(*column) for column in matrix.T)
        is_layered = voxels.ndim == 4
        voxels = np.moveaxis(voxels, 3, 0) if is_layered else voxels
        lines = [
            f"NRRD0004\ntype: uchar\ndimension: {voxels.ndim}\nspace: left-posterior-superior",
            f"sizes: {' '.join(map(str, voxels.shape))}\nencoding: raw\nspace origin: {origin}",
            f"space directions: {'none ' * is_layered}{' '.join(directions)}",
            f"kinds: {'list ' * is_layered}domain domain domain",
            *fields,
        ]
        for index, segment in enumerate(segments):
            entries = zip(("Name", "LabelValue", "Layer"), segment, strict=False)
            lines += [f"Segment{index}_{key}:={value}" for key, value in entries]
        path, content = tmp_path / name, voxels.astype(np.uint8).tobytes("F")
        if path.suffix == ".nhdr":
            path.with_suffix(".raw").write_bytes(content)
            lines, content = [*lines, f"data file: {path.stem}.raw"], b""
        path.write_bytes("\n".join(lines).encode(encoding) + b"\n\n" + content)
        return path

    return write_file
