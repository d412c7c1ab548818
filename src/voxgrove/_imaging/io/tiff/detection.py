"""Recognition of TIFF files and of their sidecar files, without importing tifffile."""

import re
from pathlib import Path

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # TIFF and BigTIFF, in both byte orders


def is_tiff(path: Path) -> bool:
    """Return True if the content of `path` is TIFF, regardless of its suffix."""
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def find_spacing_file(path: Path) -> Path | None:
    """Return nnU-Net's ``a.json`` for ``a.tif`` or ``a_0000.tif``, if it has a "spacing" key."""
    for stem in path.stem, re.sub(r"_\d{4}$", "", path.stem):
        candidate = path.with_name(f"{stem}.json")
        if candidate.is_file() and b'"spacing"' in candidate.read_bytes():
            return candidate
    return None
