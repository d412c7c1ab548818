"""Reading the headers and the stored pixels of DICOM files, through pydicom."""

from collections.abc import Iterator
from math import inf
from pathlib import Path

import imagecodecs
from numpy.typing import NDArray
from pydicom import FileDataset, dcmread, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import convert_color_space, iter_pixels, pixel_array
from pydicom.pixels.utils import get_expected_length, pixel_dtype

from voxgrove._utils.limits import MAX_VALUES

_PIXEL_TAGS = 0x7FE00008, 0x7FE00009, 0x7FE00010  # float, double and integer pixel data
_DECODING_TAGS = [*range(0x00280002, 0x00280012), *range(0x00280100, 0x00280104), *_PIXEL_TAGS]
_MAX_LOADED_BYTES = 4096  # pydicom reads a larger element only when it is accessed
_TRANSFER_SYNTAXES = {  # by (is_implicit_vr, is_little_endian), for files without meta information
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
# For these, pydicom's plugins are GPL, or fail to import beside a directory named dl (GDCM).
_IMAGECODECS_DECODERS = {
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    uid.JPEGExtended12Bit: "jpeg8_decode",
    **dict.fromkeys((uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL), "jpeg2k_decode"),
}


def read_header(path: Path) -> FileDataset | None:
    """Return the header of an image, or None for another object, such as a report or a plan."""
    header = dcmread(path, defer_size=_MAX_LOADED_BYTES, force=True)
    if any(tag in header for tag in _PIXEL_TAGS):
        if not (header.get("Rows") and header.get("Columns")):
            raise ValueError(f"{path.name} has pixel data, but no Rows or Columns")
        header.filename = str(path)
        return header
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if not sop_class or "Image Storage" in sop_class.name or "SegmentationType" in header:
        raise ValueError(f"{path.name} has no pixel data. The file may be truncated or corrupt")
    return None


def count_frames(header: FileDataset) -> int:
    """Return the number of frames, after checking that the file is large enough to store them."""
    n_frames, path = int(header.get("NumberOfFrames") or 1), Path(str(header.filename))
    if not 0 < n_frames <= path.stat().st_size:
        raise ValueError(f"{path.name} is too small for its NumberOfFrames of {n_frames}")
    return n_frames


def has_excess_pixels(header: FileDataset) -> bool:
    """Return True unless the pixel data is known to end after NumberOfFrames frames."""
    element = header.get_item("PixelData", keep_deferred=True)
    return getattr(element, "length", inf) > get_expected_length(header) + 1  # 1 byte of padding


def iter_stored_frames(header: FileDataset) -> Iterator[NDArray]:
    """Decode the frames of a file, each of shape (rows, columns[, 3]). YBR is converted to RGB."""
    path = Path(str(header.filename))
    # A separate dataset is read, so that `header` does not retain the pixel data.
    dataset = dcmread(path, force=True, specific_tags=_DECODING_TAGS)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit_vr, is_little_endian = map(bool, dataset.original_encoding)
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[is_implicit_vr, is_little_endian]
    n_frames, n_pixels = count_frames(header), dataset.Rows * dataset.Columns
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        is_lossy_color = syntax == uid.JPEGExtended12Bit and dataset.SamplesPerPixel > 1
        if syntax in _IMAGECODECS_DECODERS and not is_lossy_color:
            frames = generate_frames(dataset.PixelData, number_of_frames=n_frames)
            for _, encoded in zip(range(n_frames), frames, strict=True):
                yield _decode_frame(encoded, dataset)
        # pydicom's iterator requires that each frame of 1-bit pixels starts at a byte boundary.
        elif dataset.BitsAllocated == 1 and n_pixels % 8 and n_frames * n_pixels <= MAX_VALUES:
            yield from pixel_array(dataset).reshape(n_frames, dataset.Rows, dataset.Columns)
        else:
            yield from iter_pixels(dataset, indices=range(n_frames))
    except (AttributeError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot decode {path.name} ({syntax.name}): {cause}") from error


def _decode_frame(encoded: bytes, dataset: FileDataset) -> NDArray:
    decode = getattr(imagecodecs, _IMAGECODECS_DECODERS[dataset.file_meta.TransferSyntaxUID])
    shape = (dataset.Rows, dataset.Columns, 3)[: 2 + (dataset.SamplesPerPixel > 1)]
    # JPEG stores the bits of signed values as unsigned ones, so the sign must be extended.
    pixels = decode(encoded).reshape(shape).astype(pixel_dtype(dataset))
    n_unused_bits = dataset.BitsAllocated - dataset.BitsStored
    pixels = pixels << n_unused_bits >> n_unused_bits
    if dataset.PhotometricInterpretation == "YBR_FULL":
        return convert_color_space(pixels, "YBR_FULL", "RGB")
    return pixels
