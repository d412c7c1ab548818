"""Masks and results of tilted and unequally spaced series are located in those series."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxgrove._imaging.image import Image
from voxgrove._imaging.io.nifti_writer import create_nifti_like
from voxgrove._imaging.label_grid import locate_in_scan
from voxgrove._imaging.label_map import open_labels, read_values
from voxgrove.metrics import dice_score

TILTED, AXIAL = [1, 0, 0, 0, 0.8, 0.6], [1, 0, 0, 0, 1, 0]
GEOMETRIES = {  # positions, orientation, and the nearest stored slice for each slice of the grid
    "regular": ([0, 2, 4, 6, 8], AXIAL, [0, 1, 2, 3, 4]),
    "tilted": ([0, 2, 4, 6, 8], TILTED, [0, 1, 2, 3, 4]),
    "unequal": ([0, 2, 4, 10, 16], AXIAL, [0, 1, 2, 2, 3, 3, 3, 4, 4]),
    "both": ([0, 4, 8, 15, 22], TILTED, [0, 1, 2, 2, 3, 3, 4]),
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_masks_match_scan_and_saved_result(
    geometry, pixels, write_series, write_segmentation, tmp_path
):
    positions, orientation, nearest = GEOMETRIES[geometry]
    scan = Image.open(write_series(pixels, positions, ImageOrientationPatient=orientation), "scan")
    stored = np.zeros((6, 4, 5), np.uint8)
    stored[1:3, 2, 1], stored[4, :3, 3] = 1, 1
    expected = stored[..., nearest]
    frames, frame_positions = stored.T[1::2] > 0, positions[1::2]
    masks = [
        stored,
        write_segmentation(frames, frame_positions, [1, 1], ImageOrientationPatient=orientation),
    ]
    if geometry != "regular":  # as from ITK's series reader, which assumes a regular grid
        affine = scan.affine.copy()
        affine[:3, 2] = np.cross(*affine[:3, :2].T) / 0.75 * positions[-1] / 4
        masks.append(nib.Nifti1Image(stored, affine).as_reoriented([[2, 1], [0, -1], [1, -1]]))
    create_nifti_like(expected, scan.source.header, scan.affine).to_filename(
        result := tmp_path / "result.nii.gz"
    )
    for mask in *masks, result:
        labels = open_labels(mask, "mask")
        actual = locate_in_scan(labels, scan).orient(read_values(labels))
        assert_array_equal(actual, scan.grid.orient(expected))
        assert dice_score(mask, result) == dice_score(result, mask) == 1


def test_mask_on_corrected_grid_is_located_unless_offset(pixels, write_series):
    scan = Image.open(write_series(pixels, range(0, 25, 5), ImageOrientationPatient=TILTED), "scan")
    # Each slice is offset by 3 mm, or 2 rows, and by 4 mm along the normal.
    corrected, affine = np.zeros((6, 12, 5), np.uint8), scan.affine.copy()
    corrected[2, 7, 3], affine[:3, 2] = 1, [0, 2.4, 3.2]
    labels = open_labels(nib.Nifti1Image(corrected, affine), "mask")
    actual = locate_in_scan(labels, scan).orient(read_values(labels))
    assert scan.grid.orient(scan.read())[actual > 0].tolist() == [[pixels[3, 1, 2]]]
    affine[2, 3] += 2
    with pytest.raises(ValueError, match="expected the same grid"):
        locate_in_scan(open_labels(nib.Nifti1Image(corrected, affine), "mask"), scan)


def test_segmentation_without_position_is_paired_by_index(pixels, write_file):
    scan = Image.open(write_file("radiograph", pixels[0], None), "scan", 2)
    attributes = {"SegmentationType": "BINARY", "SegmentSequence": [{"SegmentNumber": 1}]}
    path = write_file("seg", pixels[0] == 8, None, PixelSpacing=None, **attributes)
    labels = open_labels(path, "mask", 2)
    actual = locate_in_scan(labels, scan).orient(read_values(labels))
    assert scan.grid.orient(scan.read())[actual > 0].tolist() == [[8]]
