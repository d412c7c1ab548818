"""Writers of small DICOM files with minimal headers."""

from itertools import count

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid


def create_dataset(attributes):
    """Convert a dict by keyword, whose sequences are lists of such dicts. None omits a keyword."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        if value is not None:
            is_sequence = "Sequence" in keyword
            setattr(dataset, keyword, list(map(create_dataset, value)) if is_sequence else value)
    return dataset


@pytest.fixture
def pixels():
    """Five slices of 4 rows and 6 columns, with distinct values."""
    return np.arange(120, dtype=np.uint16).reshape(5, 4, 6)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes pixels ([frames,] rows, columns[, 3]) as an axial CT image."""
    numbers = count(1)

    def write(name, pixels, z=0, **attributes):
        number, is_color = next(numbers), attributes.get("SamplesPerPixel") == 3
        *frames, rows, columns = pixels.shape[:-1] if is_color else pixels.shape
        n_bits = 1 if pixels.dtype == bool else 8 * pixels.itemsize
        data = np.packbits(pixels, bitorder="little") if n_bits == 1 else pixels
        defaults = {
            "SOPClassUID": uid.EnhancedCTImageStorage if frames else uid.CTImageStorage,
            "SOPInstanceUID": f"2.25.{number}",
            "StudyInstanceUID": "2.25.1000",
            "SeriesInstanceUID": "2.25.2000",
            "PatientName": "Doe^Jane",
            "Modality": "CT",
            "InstanceNumber": number,
            "ImagePositionPatient": None if z is None else [10, 20, z],
            "ImageOrientationPatient": None if z is None else [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [1.5, 0.5],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "NumberOfFrames": frames[0] if frames else None,
            "Rows": rows,
            "Columns": columns,
            "BitsAllocated": n_bits,
            "BitsStored": n_bits,
            "HighBit": n_bits - 1,
            "PixelRepresentation": int(pixels.dtype.kind == "i"),
            "PixelData": data.tobytes(),
        }
        dataset = create_dataset(defaults | attributes)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        return path

    return write


@pytest.fixture
def write_series(write_file):
    """Return a function that writes one file per slice, with names that are out of order."""

    def write(pixels, positions, **attributes):
        for index, (plane, z) in enumerate(zip(pixels, positions, strict=True)):
            path = write_file(f"series/IM{index * 7 % 23}", plane, z, **attributes)
        return path.parent

    return write


@pytest.fixture
def write_enhanced(write_file):
    """Return a function that writes a multi-frame file, with further `groups` for each frame."""

    def write(pixels, positions, groups=None, name="frames.dcm", **attributes):
        orientation = attributes.pop("ImageOrientationPatient", [1, 0, 0, 0, 1, 0])
        measures = {"PixelSpacing": [1.5, 0.5], **attributes.pop("measures", {})}
        shared = {
            "PlaneOrientationSequence": [{"ImageOrientationPatient": orientation}],
            "PixelMeasuresSequence": [measures],
        }
        per_frame = [
            {"PlanePositionSequence": [{"ImagePositionPatient": [10, 20, z]}], **group}
            for z, group in zip(positions, groups or [{}] * len(pixels), strict=True)
        ]
        attributes["SharedFunctionalGroupsSequence"] = [shared]
        attributes["PerFrameFunctionalGroupsSequence"] = per_frame
        return write_file(name, pixels, None, PixelSpacing=None, **attributes)

    return write


@pytest.fixture
def write_segmentation(write_enhanced):
    """Return a function that writes a SEG with the segments "liver" and "tumor"."""

    def write(pixels, positions, numbers, segmentation_type="BINARY", **attributes):
        groups = [
            {"SegmentIdentificationSequence": [{"ReferencedSegmentNumber": n}]} for n in numbers
        ]
        names = {1: "liver", 2: "tumor"}
        return write_enhanced(
            pixels,
            positions,
            groups,
            SOPClassUID=uid.SegmentationStorage,
            SeriesInstanceUID="2.25.3000",
            Modality="SEG",
            SegmentationType=segmentation_type,
            SegmentSequence=[{"SegmentNumber": n, "SegmentLabel": s} for n, s in names.items()],
            **attributes,
        )

    return write
