import nibabel as nib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgb

from voxgrove import Volume, plotting
from voxgrove.plotting._axes import COLORS
from voxgrove.sarf import SupervoxelHierarchy


def render_axes(ax):
    """Return the RGB pixels within the axes, with rows from top to bottom."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    left, bottom, right, top = ax.get_window_extent().extents.round().astype(int)
    return pixels[bottom:top, left:right][::-1]


@pytest.fixture(scope="module")
def case():
    """Return a scan with thick slices, and a 12 mm cube in its right-anterior-superior corner."""
    scan, labels = np.random.default_rng(0).random((40, 60, 12)), np.zeros((40, 60, 12), np.uint8)
    labels[24:36, 42:54, 8:11] = 1
    return [nib.Nifti1Image(array, np.diag([1, 1, 4, 1])) for array in (scan, labels)]


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_plot_overlay_preserves_orientation_and_aspect_ratio(case, orientation):
    axes = plotting.plot_overlay(case[0].as_reoriented(orientation), case[1])
    for ax, direction_labels in zip(axes, ("PA", "LR", "LR"), strict=True):
        pixels = render_axes(ax)
        rows, columns = np.nonzero(np.ptp(pixels, axis=2) > 0.3)
        assert rows.mean() < 0.3 * len(pixels)
        assert columns.mean() > 0.7 * pixels.shape[1]
        assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=2)
        assert "".join(text.get_text() for text in ax.texts[:2]) == direction_labels


def test_plot_overlay_with_label_names_fixes_colors_and_escapes_mathtext(case):
    labels = Volume(4 * np.asarray(case[1].dataobj), affine=case[1].affine)
    ax = pyplot.subplot()
    names = {0: "background", 2: "absent", 4: r"_$\undefined$"}
    axes = plotting.plot_overlay(case[0], labels, case[1], label_names=names, planes="axial", ax=ax)
    assert axes.tolist() == [ax]
    assert to_rgb(ax.get_legend().get_patches()[0].get_facecolor()) == to_rgb(COLORS[1])
    corners = np.concatenate(ax.collections[0].get_segments())
    assert [*corners.min(axis=0), *corners.max(axis=0)] == [24, 42, 36, 54]
    render_axes(ax)


def test_overlay_functions_draw_expected_slices(case):
    scan, cube = case[0], np.asarray(case[1].dataobj, dtype=np.float32)
    hierarchy = SupervoxelHierarchy(compactness=5, random_state=0).fit(scan)
    axes = plotting.plot_hierarchy(scan, hierarchy, [3, 5])
    n_fine_segments, n_coarse_segments = (len(ax.collections[0].get_segments()) for ax in axes)
    assert n_fine_segments > 2 * n_coarse_segments > 0
    for plot, values in (plotting.plot_scale_map, 3 - 2 * cube), (plotting.plot_uncertainty, cube):
        displayed = plot(scan, values)[2].images[1].get_array()
        np.testing.assert_array_equal(displayed, values[..., 9].T)
    assert len(plotting.plot_overlay(scan.slicer[..., 9:10].get_fdata()[..., 0], cube[..., 9])) == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"truth": Volume(np.zeros((40, 60, 12)))}, "offset"),
        ({"channel": 1}, "channel must"),
        ({"position": (0, 0, 99)}, "position must"),
        ({"planes": "oblique"}, "planes must"),
        ({"ax": []}, "must be 3"),
    ],
)
def test_plot_overlay_rejects_invalid_parameters(case, parameters, message):
    with pytest.raises(ValueError, match=message):
        plotting.plot_overlay(*case, **parameters)


def test_plot_overlay_treats_lowest_label_as_background(case):
    scan, labels = (np.asarray(image.dataobj) for image in case)
    zero_based, one_based = (
        plotting.plot_overlay(scan, labels + offset, planes="axial")[0] for offset in (0, 1)
    )
    for expected, actual in zip(zero_based.images, one_based.images, strict=True):
        assert np.array_equal(actual.get_array(), expected.get_array())
    assert [text.get_text() for text in one_based.get_legend().texts] == ["2"]
