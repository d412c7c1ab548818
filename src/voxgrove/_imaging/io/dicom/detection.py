"""Recognition of DICOM files, without the optional DICOM libraries."""

import re
from collections.abc import Iterator
from pathlib import Path

# A file without a preamble starts with a tag of group 0002 or 0008, in either byte order. Its SOP
# class, a UID with the root of the standard, follows within a few elements.
_DATASET_START = re.compile(rb"(?:[\x02\x08]\0.\0|\0\x08\0.).*1\.2\.840\.10008\.", re.S)


def is_dicom(path: Path) -> bool:
    """Return True if `path` is a DICOM file. Such files often have no suffix."""
    with path.open("rb") as file:
        start = file.read(512)
    has_signature = start[128:132] == b"DICM" or bool(_DATASET_START.match(start))
    return has_signature or path.suffix.lower() == ".dcm"


def iter_dicom_files(directory: Path) -> Iterator[Path]:
    """Yield the DICOM files directly in `directory`, other than hidden files and the DICOMDIR."""
    for path in directory.iterdir():
        is_excluded = path.name.startswith(".") or path.name.upper() == "DICOMDIR"
        if not is_excluded and path.is_file() and is_dicom(path):
            yield path


def is_dicom_directory(directory: Path) -> bool:
    """Return True if `directory` directly contains a DICOM file."""
    return any(iter_dicom_files(directory))
