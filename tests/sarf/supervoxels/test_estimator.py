import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import segmentation
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score

from voxgrove import Volume
from voxgrove.sarf import SupervoxelHierarchy


def fit_hierarchy(image, labels=None, **parameters):
    return SupervoxelHierarchy(**{"n_jobs": 1, "random_state": 0} | parameters).fit(image, labels)


def make_noise(shape, spacing=1):
    return Volume(np.random.default_rng(0).normal(100, 10, shape), spacing)


def compute_box_shapes(label_map):
    """Return the shape of each supervoxel's bounding box, in voxels."""
    boxes = ndimage.find_objects(label_map + 1)
    return np.array([[s.stop - s.start for s in box] for box in boxes])


@pytest.fixture(scope="module")
def hierarchy(blobs):
    return fit_hierarchy(blobs[0][0], blobs[1][0])


def test_label_map_is_union_of_finer_supervoxels(hierarchy, blobs):
    foreground = blobs[0][0].array.any(axis=3)
    assert len(hierarchy.sizes(1)) == foreground.sum()
    assert len(hierarchy.sizes(hierarchy.n_scales_)) == 1
    for scale in range(1, hierarchy.n_scales_):
        fine, coarse = hierarchy.label_map(scale), hierarchy.label_map(scale + 1)
        assert_array_equal(fine == -1, ~foreground)
        assert_array_equal(hierarchy.parents(scale)[fine[foreground]], coarse[foreground])


def test_sizes_and_histograms_match_voxel_counts(hierarchy, blobs):
    labels = blobs[1][0].array
    assert hierarchy.classes_.tolist() == [0, 3, 300]
    for scale in range(1, hierarchy.n_scales_):
        indices, sizes = hierarchy.label_map(scale), hierarchy.sizes(scale)
        counts = [
            np.bincount(indices[(indices >= 0) & (labels == v)], None, len(sizes))
            for v in (0, 3, 300)
        ]
        assert_array_equal(hierarchy.histograms(scale).T, counts)
        assert_array_equal(sizes, np.sum(counts, axis=0))
        assert sizes.min() > 0
        sums = [np.bincount(hierarchy.parents(scale), column) for column in counts]
        assert_array_equal(hierarchy.histograms(scale + 1).T, sums)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_hierarchy_points_are_voxel_means(context, get_element_voxels, scale):
    for element, point in enumerate(context.hierarchy.points[scale]):
        voxels = get_element_voxels(scale, element)
        expected = np.c_[np.transpose(voxels), context.case.image.intensities[voxels]].mean(axis=0)
        assert_allclose(point, expected, atol=1e-4)


def test_fit_depends_on_seed_and_not_on_labels(hierarchy, blobs):
    indices = hierarchy.label_map(3)
    assert_array_equal(fit_hierarchy(blobs[0][0]).label_map(3), indices)
    other = fit_hierarchy(blobs[0][0], random_state=1).label_map(3)
    assert adjusted_rand_score(indices[indices >= 0], other[indices >= 0]) < 0.5


def test_fit_does_not_depend_on_n_jobs():
    image = make_noise((61, 52, 43))  # enough voxels for several batches
    assert_array_equal(
        fit_hierarchy(image, n_jobs=3).label_map(3), fit_hierarchy(image).label_map(3)
    )


def test_fit_merges_thick_axis_only_if_width_exceeds_spacing():
    hierarchy = fit_hierarchy(make_noise((21, 9, 26), spacing=(1, 5, 1)))
    assert [hierarchy.widths_[scale] for scale in (2, 3, 4)] == [2, 4, 8]
    depths = [compute_box_shapes(hierarchy.label_map(scale))[:, 1].max() for scale in (2, 3, 4)]
    assert depths[0] == depths[1] == 1 < depths[2]


@pytest.mark.parametrize(
    ("shape", "n_scales", "expected"),
    [
        ((40, 9, 7), 7, [1, 2, 4, 8, 16, np.inf]),
        ((7, 6, 5), 7, [1, 2, np.inf]),
        ((40, 9, 7), 3, [1, 2]),
    ],
)
def test_widths_double_up_to_image_extent(shape, n_scales, expected):
    hierarchy = fit_hierarchy(make_noise(shape, spacing=0.5), n_scales=n_scales)
    assert hierarchy.widths_ == dict(enumerate(expected, 2))
    assert hierarchy.n_scales_ == len(expected) + 1


@pytest.mark.parametrize(("scale", "box_shape"), [(2, [2, 1, 2]), (3, [4, 2, 4]), (4, [8, 4, 8])])
def test_fit_with_infinite_compactness_gives_cubes_in_mm(scale, box_shape):
    hierarchy = fit_hierarchy(make_noise((35, 18, 33), spacing=(1, 2, 1)), compactness=np.inf)
    indices = hierarchy.label_map(scale)
    boxes = compute_box_shapes(indices)
    assert_array_equal(boxes.prod(axis=1), hierarchy.sizes(scale))
    inner = np.unique(indices[12:-12, 6:-6, 12:-12])  # the others are truncated
    assert np.unique(boxes[inner], axis=0).tolist() == [box_shape]


def test_fit_follows_edges_as_well_as_skimage():
    rng = np.random.default_rng(0)
    mask = ndimage.gaussian_filter(rng.normal(size=(40, 34, 28)), 3) > 0
    image = rng.normal(mask, 0.15)

    def compute_error(indices):
        counts = [np.bincount(indices.ravel(), class_mask.ravel()) for class_mask in (mask, ~mask)]
        return np.minimum(*counts).sum() / mask.size

    actual = fit_hierarchy(image).label_map(3)
    cubes = fit_hierarchy(image, compactness=np.inf).label_map(3)
    reference = segmentation.slic(image, actual.max() + 1, compactness=0.3, channel_axis=None)
    assert compute_error(actual) < compute_error(cubes) / 5
    assert compute_error(actual) < compute_error(reference) + 0.01


def test_fit_on_2d_color_image_gives_superpixels():
    image = np.random.default_rng(0).integers(1, 255, (30, 21, 3), dtype=np.uint8)
    hierarchy = fit_hierarchy(image, n_dims=2)
    assert hierarchy.label_map(3).shape == (30, 21)
    assert 8 < hierarchy.sizes(3).mean() < 20  # about 4 x 4 pixels


def test_label_map_is_on_original_grid(hierarchy, blobs):
    orientation = [[2, -1], [0, 1], [1, -1]]
    image = nib.Nifti1Image(blobs[0][0].array, blobs[0][0].affine).as_reoriented(orientation)
    indices = fit_hierarchy(image).label_map(3)
    assert_allclose(indices.affine, image.affine)
    assert_array_equal(indices.dataobj, nib.apply_orientation(hierarchy.label_map(3), orientation))


def test_fit_on_constant_image_gives_no_supervoxels():
    with pytest.warns(UserWarning, match="is a constant image"):
        hierarchy = fit_hierarchy(np.zeros((7, 6, 5)))
    assert len(hierarchy.sizes(2)) == 0
    assert_array_equal(hierarchy.label_map(2), np.full((7, 6, 5), -1))


@pytest.mark.parametrize(
    ("name", "value"), [("n_scales", 1), ("n_scales", 8), ("compactness", 0), ("n_dims", 4)]
)
def test_fit_rejects_invalid_parameters(blobs, name, value):
    with pytest.raises(ValueError, match=name):
        fit_hierarchy(blobs[0][0], **{name: value})


@pytest.mark.parametrize("method", ["label_map", "sizes", "parents", "histograms"])
def test_methods_reject_unfitted_estimator_and_invalid_scale(hierarchy, method):
    with pytest.raises(NotFittedError):
        getattr(SupervoxelHierarchy(), method)(2)
    for scale in 0, hierarchy.n_scales_ + (method != "parents"):
        with pytest.raises(ValueError, match="scale"):
            getattr(hierarchy, method)(scale)


def test_histograms_without_labels_raises(blobs):
    with pytest.raises(ValueError, match="requires a label map"):
        fit_hierarchy(blobs[0][0]).histograms(2)
