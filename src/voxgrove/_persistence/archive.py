"""Reading and writing plain data as a zip archive of a JSON manifest and .npy arrays."""

import io
import json
import math
import os
import zipfile
from importlib.metadata import version
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from voxgrove._persistence.migrations import get_format_version, migrate_model
from voxgrove._utils.limits import MAX_MANIFEST_BYTES, MAX_MODEL_BYTES
from voxgrove._utils.records import ModelFileError, check_condition

_MANIFEST = "manifest.json"
_MAX_COMPRESSION_RATIO = 200  # a higher ratio indicates a zip bomb


def write_archive(file: BinaryIO, model: Any) -> None:
    """Write plain data. In the manifest, ``{"$array": member}`` references an array."""
    with zipfile.ZipFile(file, "w") as archive:

        def encode_value(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                name = f"arrays/{len(archive.filelist)}.npy"
                # ZipInfo has a constant timestamp, which makes the file reproducible.
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    array = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
                    npy.write_array(member, array, (1, 0), allow_pickle=False)
                return {"$array": name}
            if isinstance(value, float) and not math.isfinite(value):
                return {"$float": str(value)}  # JSON cannot represent NaN or infinity
            if isinstance(value, dict):  # escape a leading "$" in a user's key
                keys = (f"${key}" if key.startswith("$") else key for key in value)
                return dict(zip(keys, map(encode_value, value.values()), strict=True))
            return list(map(encode_value, value)) if isinstance(value, list) else value

        manifest = {
            "format": "voxgrove",
            "format_version": get_format_version(),
            "written_by": version("voxgrove"),
            "model": encode_value(model),
        }
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))
        _check_size(archive, file.tell())


def read_archive(file: BinaryIO) -> Any:
    """Read the plain data that `write_archive` wrote. The zip checksums cover all of it."""
    if file.read(2) != b"PK":
        raise ModelFileError("it is not a voxgrove model file; expected a file from voxgrove.save")
    with zipfile.ZipFile(file) as archive:
        if _MANIFEST not in archive.namelist():
            raise ModelFileError(f"it has no {_MANIFEST}: corrupt, or not a voxgrove model file")
        _check_size(archive, os.fstat(file.fileno()).st_size)
        manifest = json.loads(_read_member(archive, _MANIFEST))
        check_condition(manifest["format"] == "voxgrove", "format", "must be 'voxgrove'")
        format_version = manifest["format_version"]
        if format_version > get_format_version():
            raise ModelFileError(
                f"it has format version {format_version}, from a newer voxgrove; expected at most "
                f"{get_format_version()}. Upgrade voxgrove"
            )
        if type(format_version) is not int or format_version < 1:
            raise ValueError(f"format_version is {format_version!r}; expected an integer >= 1")
        unread_members = set(archive.namelist())

        def decode_value(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(decode_value, value)) if isinstance(value, list) else value
            if "$array" in value:
                unread_members.remove(value["$array"])  # repeats would bypass the size limit
                return _parse_array(_read_member(archive, value["$array"]))
            if "$float" in value:
                return float(value["$float"])
            return {key.removeprefix("$"): decode_value(item) for key, item in value.items()}

        return migrate_model(decode_value(manifest["model"]), format_version)


def _check_size(archive: zipfile.ZipFile, file_size: int) -> None:
    limit = min(MAX_MODEL_BYTES, max(2**24, _MAX_COMPRESSION_RATIO * file_size))
    if (size := sum(member.file_size for member in archive.filelist)) > limit:
        raise ModelFileError(f"its uncompressed size of {size:,} bytes exceeds the limit {limit:,}")
    if (size := archive.getinfo(_MANIFEST).file_size) > MAX_MANIFEST_BYTES:
        raise ModelFileError(f"its manifest of {size:,} bytes exceeds {MAX_MANIFEST_BYTES:,} bytes")


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{name} has compression {member.compress_type}; expected stored or deflated"
        )
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)  # bounded by the declared size


def _parse_array(content: bytes) -> NDArray[Any]:
    """Parse a .npy file. Unlike `numpy.load`, never allocate the size that the header declares."""
    stream = io.BytesIO(content)
    check_condition(npy.read_magic(stream) == (1, 0), "an array", "must have .npy version 1.0")
    shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
    check_condition(dtype.kind in "biuf", "an array", f"has the non-numeric dtype {dtype}")
    values = np.frombuffer(content, dtype, offset=stream.tell())
    array = values.reshape(shape, order="F" if is_fortran else "C")
    return np.array(array, dtype.newbyteorder("="), order="C")  # writable and aligned
