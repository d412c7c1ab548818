"""DICOM files and series as nibabel images."""

from pathlib import Path

from nibabel.spatialimages import SpatialImage

from voxgrove._utils.validation import require_extra


def load_dicom(path: Path, as_labels: bool) -> SpatialImage:
    """Open a file, or a directory with one series, and read only its headers.

    Returns
    -------
    nibabel image of shape (columns, rows, slices[, channels])
        Its header is a `StackHeader`, without patient data. For a SEG, ``extra["segment_names"]``
        is a dict of names by label value.
    """
    require_extra("pydicom", "dicom", "DICOM")
    from voxgrove._imaging.io.dicom.segmentation_reader import load_segmentation
    from voxgrove._imaging.io.dicom.selection import is_segmentation, select_frames
    from voxgrove._imaging.io.dicom.series import load_series

    frames = select_frames(path, as_labels)
    if is_segmentation(frames[0].header):
        return load_segmentation(frames)
    return load_series(frames, as_labels)
