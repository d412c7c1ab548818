"""A uniform interface to all supported image inputs. Voxels are loaded lazily."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, Literal, Self

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from voxgrove._imaging.geometry.canonical_grid import CanonicalGrid, ReferenceAxes, check_affine
from voxgrove._imaging.io.dicom.reader import load_dicom
from voxgrove._imaging.io.lazy_array import LazyArray, create_stack_image
from voxgrove._imaging.io.raster import Raster
from voxgrove._imaging.io.readers import RASTER_SUFFIX, load_file, read_voxels
from voxgrove._imaging.io.source_grid import StackImage, restore_source_grid
from voxgrove._imaging.preprocessing.foreground_mask import suppress_background_ringing
from voxgrove._imaging.volume import Volume, convert_meta_tensor, is_meta_tensor
from voxgrove._utils.executors import ThreadExecutor, resolve_n_jobs
from voxgrove._utils.limits import MAX_CHANNELS, MAX_VALUES, MAX_VOXELS

# "raster" is a 2D file such as a PNG. "array" and "raster" inputs have no affine.
InputType = Literal["array", "raster", "volume", "nibabel"]

_MAX_SINGLE_THREAD_VOXELS = 500_000
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # keyed by the NIfTI unit codes for meters and microns


def get_file_path(item: Any) -> str | None:
    """Return the file path of an image input, or None if it has none."""
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    return item.get_filename() if isinstance(item, SpatialImage) else None


@dataclass(frozen=True, eq=False)
class Image:
    """An image whose header has been read and validated.

    Attributes
    ----------
    name : str
        Identifies the image in error messages and warnings.
    data : ndarray or nibabel array proxy
        The voxels in storage order. The first `n_dims` axes, 2 or 3, are spatial.
    affine : ndarray of shape (4, 4) or None
        Maps stored voxel indices to world coordinates in mm.
    source : nibabel image or None
        The underlying image, if `input_type` is "nibabel".
    reference_axes : ReferenceAxes or None
        The canonical orientation, if it is not RAS+.
    alternative_data : ndarray or None
        For a raster file with samples that may be alpha: `data` with them if it lacks them, and
        otherwise without them.
    """

    name: str
    data: Any
    affine: NDArray[np.float64] | None
    source: SpatialImage | None
    n_dims: int
    path: str | None
    reference_axes: ReferenceAxes | None = None
    alternative_data: NDArray | None = None

    @classmethod
    def open(cls, item: Any, name: str, n_dims: int | None = None, as_labels: bool = False) -> Self:
        """Open a path, nibabel image, `Volume`, ``MetaTensor`` or array, and validate its header.

        If `n_dims` is None, up to three leading axes are spatial, as in a label map. A raster
        file then has its own number of spatial axes.
        """
        path = get_file_path(item)
        if path and path not in name:
            name = f"{name} ({path})"
        if isinstance(item, str | os.PathLike):
            with _wrap_read_errors(name):
                item = load_file(Path(item).expanduser(), as_labels, n_dims)
        elif is_meta_tensor(item):
            item = convert_meta_tensor(item)

        alternative_data = None
        if isinstance(item, Raster):
            n_dims = item.n_dims if n_dims is None else n_dims
            item, alternative_data = _unpack_raster(item, name, n_dims, as_labels)

        data: Any
        source, affine = None, None
        if isinstance(item, SpatialImage):
            source = restore_source_grid(_ignore_zero_sform(item))
            data, affine = source.dataobj, check_affine(_get_affine_in_mm(source), name)
        elif isinstance(item, Volume):
            data, affine = item.array, item.affine
        elif isinstance(item, LazyArray):
            data = item
        elif hasattr(item, "__array__"):
            data = np.asarray(item)
        else:
            expected = "a path, a nibabel image, a Volume or an array"
            raise TypeError(f"{name} must be {expected}; got {type(item).__name__}.")

        dtype = _get_dtype(data)
        if dtype.kind not in "biuf" and not dtype.names:  # NIfTI RGB is a structured dtype
            raise TypeError(f"{name} must contain real numbers; got dtype {dtype}.")
        n_dims = n_dims or (2 if len(data.shape) <= 2 else 3)
        n_channel_axes = sum(length > 1 for length in data.shape[n_dims:])
        if len(data.shape) < n_dims or n_channel_axes > 1 or min(data.shape) < 1:
            raise ValueError(
                f"{name} has shape {data.shape}; expected {n_dims} spatial axes followed by at "
                "most one channel axis. The number of spatial axes is that of the label maps, or "
                "else n_dims. To pass a single case as X, wrap it in a list: [case]."
            )
        image = cls(name, data, affine, source, n_dims, path, alternative_data=alternative_data)
        check_size(image.shape, image.n_channels, name)
        return image

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape, in storage order."""
        return tuple(map(int, self.data.shape[: self.n_dims]))

    @property
    def n_channels(self) -> int:
        """The number of values per voxel."""
        return prod(map(int, self.data.shape[self.n_dims :])) * (len(_get_dtype(self.data)) or 1)

    @property
    def input_type(self) -> InputType:
        """The type of the input from which the image was opened."""
        if self.affine is None:
            is_raster = self.n_dims == 2 and RASTER_SUFFIX.search(self.path or "")
            return "raster" if is_raster else "array"
        return "volume" if self.source is None else "nibabel"

    @cached_property
    def grid(self) -> CanonicalGrid:
        """The voxel grid in canonical orientation."""
        return CanonicalGrid.from_affine(self.shape, self.affine, self.reference_axes)

    @property
    def orientation_warning(self) -> str | None:
        """A warning message if the header's orientation is missing or ambiguous."""
        header = getattr(self.source, "header", None)
        if not isinstance(header, nib.AnalyzeHeader):
            return None
        codes = [header.get(key, 0) for key in ("qform_code", "sform_code")]
        if not any(codes) and self.n_dims == 3:
            default = "".join(nib.aff2axcodes(self.affine))
            return f"The header of {self.name} has no orientation; nibabel assumes {default}."
        # The tolerance covers the low precision of quaternions for rotations near 180 degrees.
        if all(codes) and not np.allclose(header.get_qform(), header.get_sform(), atol=0.01):  # type: ignore[attr-defined]
            return f"The qform and sform of {self.name} differ; the sform is used."
        return None

    def match_channel_count(self, n_channels: int) -> Self:
        """Keep or drop the samples that may be alpha, if that gives `n_channels` channels."""
        if self.alternative_data is None:
            return self
        other = replace(self, data=self.alternative_data, alternative_data=self.data)
        return other if other.n_channels == n_channels else self

    def release_headers(self) -> Self:
        """Drop the DICOM headers, up to 100 kB per slice. Reading the voxels parses them again."""
        if not (isinstance(self.source, StackImage) and self.path):
            return self
        read = partial(_read_dicom_voxels, Path(self.path).expanduser())
        data: Any = LazyArray(self.data.shape, self.data.dtype, read)
        source = StackImage(data, self.source.affine)
        source.header.slice_coordinates = self.source.header.slice_coordinates
        return replace(self, data=data, source=source)

    def read(self) -> NDArray:
        """Return the voxels as a read-only array (x, y, z, n_channels) in storage order.

        The dtype is one that numba supports. Voxels in memory are copied only to convert it.
        """
        with _wrap_read_errors(self.name):
            voxels = read_voxels(self.data)
        if voxels.dtype.names:
            voxels = structured_to_unstructured(voxels)
        dtype = {"?": np.uint8, "e": np.float32, "g": np.float64}.get(voxels.dtype.char)
        voxels = voxels.astype(dtype or voxels.dtype.newbyteorder("="), copy=False)
        voxels = voxels.reshape(*(*self.shape, 1)[:3], self.n_channels).view()
        voxels.flags.writeable = False
        return voxels

    def read_intensities(self) -> NDArray:
        """Return the voxels (x, y, z, n_channels) in canonical orientation, without ringing."""
        return suppress_background_ringing(self.grid.orient(self.read()))


def create_io_executor(n_jobs: int | None, example: Image) -> ThreadExecutor:
    """Create an executor for images like `example`. Small ones are GIL-bound and get one thread."""
    n_threads = resolve_n_jobs(n_jobs)
    return ThreadExecutor(n_threads if prod(example.shape) > _MAX_SINGLE_THREAD_VOXELS else 1)


def check_size(shape: Sequence[int], n_channels: int, name: str, hint: str = "") -> None:
    """Raise ValueError if an image exceeds a size limit, before any memory is allocated."""
    n_voxels = prod(map(int, shape))
    if n_voxels > MAX_VOXELS or n_voxels * n_channels > MAX_VALUES or n_channels > MAX_CHANNELS:
        raise ValueError(
            f"{name} has {' x '.join(map(str, shape))} voxels and {n_channels} channel(s) on the "
            f"last axis. The limits are {MAX_VOXELS:,} voxels, {MAX_CHANNELS} channels and "
            f"{MAX_VALUES:,} values in total.{hint}"
        )


def _unpack_raster(
    raster: Raster, name: str, n_dims: int, as_labels: bool
) -> tuple[Any, NDArray | None]:
    """Return the voxels, as a nibabel image if they have a spacing, and `alternative_data`."""
    shape = raster.samples.shape
    if n_dims != raster.n_dims:
        raise ValueError(
            f"{name} is a {raster.n_dims}D image of shape {shape}; expected {n_dims} spatial axes. "
            "The number of spatial axes is that of the label maps, or else n_dims."
        )
    check_size(shape[:n_dims], prod(shape[n_dims:]), name)
    with _wrap_read_errors(name):
        voxels, alternative = raster.select_channels(as_labels)
    return create_stack_image(voxels, raster.spacing) if raster.spacing else voxels, alternative


def _read_dicom_voxels(path: Path) -> NDArray:
    return np.asarray(load_dicom(path, as_labels=False).dataobj)


def _ignore_zero_sform(image: SpatialImage) -> SpatialImage:
    """Fall back to the qform, as viewers do, if sform_code is set but the sform is all zeros."""
    header = image.header
    if not (isinstance(header, nib.Nifti1Header) and header["qform_code"] and header["sform_code"]):
        return image
    if header.get_sform()[:3, :3].any():
        return image
    header = header.copy()
    header["sform_code"] = 0
    return type(image)(image.dataobj, header.get_qform(), header)


def _get_dtype(data: Any) -> Any:
    return getattr(data, "dtype", np.dtype(float))  # the MINC array proxy has no dtype


def _get_affine_in_mm(image: SpatialImage) -> NDArray[np.float64]:
    affine = image.header.get_best_affine() if image.affine is None else image.affine
    if not isinstance(image.header, nib.Nifti1Header):
        return affine
    mm_per_unit = _MM_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return np.diag([mm_per_unit] * 3 + [1]) @ affine


@contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    """Add the image's `name` to read errors. Errors from gzip, for example, omit the file."""
    try:
        yield
    except FileNotFoundError as error:
        is_sidecar = error.filename and os.path.basename(error.filename) not in name
        prefix = f"{error.filename}, a part of " if is_sidecar else ""
        raise FileNotFoundError(f"Cannot find {prefix}{name}.") from error
    except ImportError as error:
        raise ImportError(f"Cannot read {name}: {error}") from error
    except MemoryError:
        raise
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # each reader raises different exception types
        # ITK reports the cause on the last line.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        hint = "The file may be truncated, corrupt or not an image."
        raise ValueError(f"Cannot read {name}: {cause.rstrip('.')}. {hint}") from error
