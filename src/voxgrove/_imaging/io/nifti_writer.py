"""Creation of NIfTI outputs with the geometry of an input image, for nibabel and ITK alike."""

from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxgrove._imaging.geometry.shear import Shear
from voxgrove._imaging.io.source_grid import SourceGrid, get_slice_coordinates

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_ITK_SHEAR_TOLERANCE = 1e-5  # ITK rejects an sform whose axes have a cosine of about 1e-4


class _ItkCompatibleImage(nib.Nifti1Image):
    """A result on a grid that ITK cannot read, which is converted when it is saved.

    A sheared image is saved on an orthogonal grid, padded with ``extra["fill"]``. A 2D image gets
    a third axis, without which ITK assumes an axial plane.
    """

    def to_file_map(self, file_map: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        array, header = np.asarray(self.dataobj), self.header.copy()
        array, affine = np.atleast_3d(array), self.affine
        shear = Shear.from_affine(array.shape[:3], affine)
        if not shear.is_negligible:
            array, affine = (
                shear.remove_shear(array, self.extra.get("fill", 0)),
                shear.padded_affine,
            )
            header.set_qform(affine, int(header["sform_code"]) or "scanner")
            header.set_sform(affine, int(header["qform_code"]))
        nib.Nifti1Image(array, affine, header).to_file_map(
            file_map or self.file_map, dtype, **kwargs
        )


def create_nifti_like(
    array: NDArray,
    header: nib.spatialimages.SpatialHeader,
    affine: NDArray | None,
    n_dims: int = 3,
    fill: ArrayLike = 0,
) -> nib.Nifti1Image:
    """Wrap `array` as a NIfTI image with the geometry of another image's `header` and `affine`.

    No other field is copied: text can identify a patient, and a scale factor would alter values.

    Parameters
    ----------
    array : ndarray of shape (x, y[, z][, k])
    header : nibabel header
    affine : ndarray of shape (4, 4) or None
        In the units of `header`.
    n_dims : {2, 3}
        The number of spatial axes of `array`.
    fill : scalar or array-like of shape (k,)
        The value outside the scan, in the file of a sheared image.
    """
    # ITK does not read NIfTI-2.
    image_class = nib.Nifti2Image if max(array.shape) >= 2**15 else nib.Nifti1Image
    new_header = image_class.header_class()
    new_header.set_data_shape(array.shape)
    new_header.set_data_dtype(array.dtype)
    is_nifti = isinstance(header, nib.Nifti1Header)
    if affine is None:
        affine = header.get_best_affine() if is_nifti else np.eye(4)
    shear = Shear.from_affine((*array.shape[:n_dims], 1)[:3], affine)
    if isinstance(header, nib.Nifti1Header):
        for field in _GEOMETRY_FIELDS:
            new_header[field] = header[field]
        new_header["pixdim"][:4] = header["pixdim"][:4]  # the qform's handedness and voxel sizes
        new_header["xyzt_units"] = header["xyzt_units"] % 8  # spatial unit only
    else:
        new_header.set_xyzt_units("mm")
        new_header.set_sform(affine, "scanner")
    # Some viewers use only the qform, and ITK uses it for an sform with any shear.
    is_orthogonal = np.allclose(shear.matrix, np.eye(3), rtol=0, atol=_ITK_SHEAR_TOLERANCE)
    if not (new_header["qform_code"] or (is_nifti and is_orthogonal)):
        new_header.set_qform(shear.orthogonal_affine, "scanner" if shear.is_negligible else 0)

    coordinates = get_slice_coordinates(header)
    if n_dims == 3 and (coordinates is not None or not shear.is_negligible):
        new_header.extensions.append(
            SourceGrid(shear.shape, affine, coordinates).create_extension()
        )
    is_oblique_2d = array.ndim == 2 and np.abs(affine[2, :2]).max() > 0
    needs_conversion = is_oblique_2d or (n_dims == 3 and not shear.is_negligible)
    if needs_conversion and image_class is nib.Nifti1Image:
        return _ItkCompatibleImage(array, affine, new_header, {"fill": fill})
    # nibabel preserves the qform and sform if `affine` equals the affine of the header.
    return image_class(array, affine, new_header)
