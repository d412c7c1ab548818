import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from voxgrove._cache.hashing import compute_hash
from voxgrove._imaging.image import Image
from voxgrove._imaging.preprocessing.preprocessor import Preprocessor
from voxgrove.metrics import dice_score

RNG = np.random.default_rng(0)
COLORS = RNG.integers(0, 256, (10, 14, 3), np.uint8)
GRAY = COLORS[..., 0]
STACK = RNG.integers(0, 256, (5, 10, 14), np.uint8)  # (z, y, x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read_array(path, **options):
    image = Image.open(path, "the file", **options)
    array = np.asarray(image.data)
    assert (array.shape, array.dtype) == (image.data.shape, image.data.dtype)
    return array


def read_with_pillow(path):
    with PIL.Image.open(path) as file:
        return np.asarray(PIL.ImageOps.exif_transpose(file).convert("RGB"))


def overwrite_tags(path, **values):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in values.items():
            tiff.pages[0].tags[name].overwrite(value)


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i2", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_every_dtype_keeps_its_values(dtype, path):
    values = np.array([[0, 1, 2], [100, 4, 5 if "u" in dtype else -5]], dtype)
    tifffile.imwrite(path, values)
    assert_array_equal(read_array(path), values)
    assert Image.open(path, "a").input_type == "raster"


@pytest.mark.parametrize(
    ("n_bits", "black_is_zero", "white_is_zero"),
    [
        (1, [0, 1], [1, 0]),
        (4, [0, 17], [255, 238]),
        (8, [0, 1], [255, 254]),
        (12, [0, 1], [4095, 4094]),
    ],
)
def test_images_are_photometric_and_masks_are_stored(n_bits, black_is_zero, white_is_zero, path):
    stored = np.array([[0, 1]] * 3, {1: bool, 12: np.uint16}.get(n_bits, np.uint8))
    for photometric, expected in ("minisblack", black_is_zero), ("miniswhite", white_is_zero):
        tifffile.imwrite(path, stored, photometric=photometric, bitspersample=n_bits)
        assert_array_equal(read_array(path), [expected] * 3)
        assert_array_equal(read_array(path, as_labels=True), stored)


def test_palette_gives_colors_for_images_and_indices_for_masks(path):
    palette = RNG.integers(0, 256, (3, 256), np.uint16)
    tifffile.imwrite(path, GRAY, colormap=palette * 257)
    assert_array_equal(read_array(path), palette.T[GRAY])
    assert_array_equal(read_array(path, as_labels=True), GRAY)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("1", name) for name in ("tiff_ccitt", "group3", "group4")),
        *(("RGB", name) for name in ("packbits", "tiff_lzw", "tiff_adobe_deflate", "jpeg")),
        *((mode, name) for mode in ("YCbCr", "CMYK") for name in ("tiff_lzw", "jpeg")),
    ],
)
def test_compressions_and_color_spaces_agree_with_pillow(mode, compression, path):
    PIL.Image.fromarray(COLORS).convert(mode).save(path, compression=compression)
    expected = read_with_pillow(path)
    assert_array_equal(read_array(path), expected[..., 0] > 0 if mode == "1" else expected)


def test_compression_that_only_libtiff_decodes(path):
    stored = GRAY % 16
    tifffile.imwrite(path, stored | 0xC0, metadata=None)  # ThunderScan's code for a literal value
    overwrite_tags(path, Compression=32809, BitsPerSample=4)
    assert_array_equal(read_array(path, as_labels=True), stored)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_applies_to_images_and_masks(orientation, path):
    for mode in "CMYK", "RGB", "L":
        PIL.Image.fromarray(COLORS).convert(mode).save(
            path, tiffinfo={274: orientation}, compression="tiff_lzw"
        )
        expected = read_with_pillow(path)
        assert_array_equal(read_array(path), expected[..., 0] if mode == "L" else expected)
    assert_array_equal(read_array(path, as_labels=True), expected[..., 0])


@pytest.mark.parametrize(
    ("n_channels", "is_first", "options"),
    [
        (3, True, {"photometric": "rgb", "planarconfig": "separate"}),
        (4, False, {"photometric": "rgb"}),
        (2, False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (5, False, {}),
        (5, True, {}),
        (5, True, {"imagej": True}),
        (2, True, {"ome": True}),
    ],
)
def test_all_channels_of_a_2d_image_are_read(n_channels, is_first, options, path):
    expected = RNG.integers(0, 4000, (10, 14, n_channels), np.uint16)
    tifffile.imwrite(path, np.moveaxis(expected, 2, 0) if is_first else expected, **options)
    assert_array_equal(read_array(path, n_dims=2), expected)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_fourth_sample_is_dropped_only_if_it_is_alpha(suffix, tmp_path):
    cutout = np.pad(np.full((8, 12), 255, np.uint8), 1)
    cutout[0] = 128
    opaque, transparent, measured = (tmp_path / f"{name}{suffix}" for name in "abc")
    for path, fourth in (opaque, cutout | 255), (transparent, cutout), (measured, STACK[0]):
        PIL.Image.fromarray(np.dstack([COLORS, fourth])).save(path)
    assert_array_equal(read_array(opaque), COLORS)
    assert_array_equal(read_array(transparent), COLORS)
    assert_array_equal(read_array(measured), np.dstack([COLORS, STACK[0]]))

    # The training cases agree on one channel count, which then applies to every case.
    for cases, expected in ([opaque, measured], 4), ([opaque], 3), ([measured, COLORS], 3):
        preprocessor = Preprocessor.fit(cases, None, n_dims=2)
        for path in opaque, measured:
            assert preprocessor.validate_case(path, "a")[0].read().shape == (10, 14, 1, expected)


def test_premultiplied_alpha_is_divided_out(path):
    samples = np.full((2, 5, 4), 255, np.uint8)
    samples[0, 0] = 10, 20, 30, 51
    tifffile.imwrite(path, samples, photometric="rgb", extrasamples=["assocalpha"])
    assert read_array(path)[0, 0].tolist() == [50, 100, 150]


def test_mask_in_the_alpha_channel_is_rejected(path):
    tifffile.imwrite(path, np.dstack([COLORS * 0, GRAY]), photometric="rgb")
    with pytest.raises(ValueError, match="only the alpha channel varies"):
        read_array(path, as_labels=True)


@pytest.mark.parametrize("metadata", [None, {}])
def test_thumbnails_and_pyramid_levels_are_ignored(metadata, path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(COLORS[:8, :9], subfiletype=1, metadata=metadata)
        writer.write(GRAY, metadata=metadata)
        writer.write(GRAY[::2, ::2], metadata=metadata)
    assert_array_equal(read_array(path), GRAY)


@pytest.mark.parametrize("metadata", [None, {}])
def test_appended_pages_are_a_stack_without_geometry(metadata, path):
    for plane in STACK:
        tifffile.imwrite(path, plane, append="force", metadata=metadata, resolution=(72, 72))
    assert_array_equal(read_array(path), STACK.T)
    assert Image.open(path, "a").input_type == "array"


def test_three_slices_that_tifffile_stores_as_colors(path):
    tifffile.imwrite(path, STACK[:3], photometric="rgb", planarconfig="separate")
    assert_array_equal(read_array(path, n_dims=3), STACK[:3].T)
    assert_array_equal(read_array(path, as_labels=True), STACK[:3].T)
    tifffile.imwrite(path, [GRAY] * 3, photometric="rgb", planarconfig="separate")
    assert_array_equal(read_array(path, as_labels=True), GRAY)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"unit": "mm", "spacing": 3}, [0.5, 0.25, 3]),
        ({"unit": "\\u00B5m"}, [5e-4, 2.5e-4, 1e-3]),
        ({"unit": "nm", "zunit": "microns", "spacing": -2}, [5e-7, 2.5e-7, 2e-3]),
    ],
)
def test_imagej_hyperstack(metadata, expected, path):
    stack = np.stack([STACK, ~STACK], axis=1)
    tifffile.imwrite(
        path, stack, imagej=True, resolution=(2, 4), metadata={"axes": "ZCYX", **metadata}
    )
    assert_array_equal(read_array(path), stack.transpose(3, 2, 0, 1))
    assert_allclose(Image.open(path, "a").affine, np.diag([*expected, 1]) * [-1, -1, 1, 1])


def test_imagej_stack_is_calibrated_and_not_colored(path):
    metadata = {"axes": "ZYX", "cf": 0, "c0": -1000, "c1": 2}
    palette = np.arange(768, dtype=np.uint16).reshape(3, 256) * 80
    tifffile.imwrite(path, STACK, imagej=True, colormap=palette, metadata=metadata)
    assert_array_equal(read_array(path), STACK.T * 2.0 - 1000)
    assert_array_equal(read_array(path, as_labels=True), STACK.T)


def test_ome_stack(path):
    sizes = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 3}
    stack, metadata = np.stack([STACK, ~STACK]), {"axes": "CZYX", "PhysicalSizeZUnit": "mm"}
    tifffile.imwrite(path, stack, ome=True, metadata=metadata | sizes)
    assert_array_equal(read_array(path), stack.T)
    assert_allclose(Image.open(path, "a").grid.spacing, [0.5, 0.25, 3])

    tifffile.imwrite(path, stack, ome=True, metadata=metadata | {"PhysicalSizeX": 2})
    with pytest.warns(UserWarning, match="lacks a voxel size"):
        assert Image.open(path, "a").affine is None


def test_ome_metadata_that_lists_other_planes(path):
    description = tifffile.OmeXml()
    description.addimage("uint8", STACK.shape, (5, 1, 1, 10, 14, 1), axes="ZYX")
    options = {"description": description.tostring(), "metadata": None}
    tifffile.imwrite(path, GRAY, **options)
    assert_array_equal(read_array(path), GRAY)
    tifffile.imwrite(path, STACK[:2], **options)
    with pytest.raises(ValueError, match="lacks some of the planes"):
        read_array(path)


def test_orientation_of_a_stack_also_exchanges_its_spacing(path):
    options = {"resolution": (2, 4), "metadata": {"axes": "ZYX", "unit": "mm"}}
    tifffile.imwrite(path, STACK, imagej=True, extratags=[(274, "H", 1, 6)], **options)
    assert_array_equal(read_array(path), np.rot90(STACK, -1, axes=(1, 2)).T)
    assert_allclose(Image.open(path, "a").grid.spacing, [0.25, 0.5, 1])


@pytest.mark.parametrize("name", ["a.tif", "a_0001.tiff"])
def test_nnunet_spacing_file(name, tmp_path):
    path, spacing_file = tmp_path / name, tmp_path / "a.json"
    tifffile.imwrite(path, STACK[:4], photometric="rgb", planarconfig="separate")
    spacing_file.write_text(json.dumps({"spacing": [3, 0.25, 0.5]}))
    assert_array_equal(read_array(path), STACK[:4].T)
    assert_allclose(Image.open(path, "a").grid.spacing, [0.5, 0.25, 3])

    original_hash = compute_hash(path)
    spacing_file.write_text(json.dumps({"spacing": [3, 0.25]}))
    assert compute_hash(path) != original_hash
    with pytest.raises(ValueError, match=r"a\.json must be JSON with .* 3 positive numbers"):
        read_array(path)


def test_mask_stack_without_metadata_takes_the_grid_of_its_image(path, tmp_path):
    mask, plain = np.uint8(STACK > 200), tmp_path / "a_mask.tif"
    tifffile.imwrite(path, mask, imagej=True, metadata={"axes": "ZYX", "unit": "um", "spacing": 3})
    tifffile.imwrite(plain, mask)
    assert dice_score(path, plain) == dice_score(plain, path) == 1
    assert_allclose(Preprocessor.fit([path], [plain]).spacing, [1e-3, 1e-3, 3e-3])


@pytest.mark.parametrize(
    ("shape", "options", "n_dims", "message"),
    [
        ((2, 5, 6, 7), {}, None, "axes QQYX"),
        ((2, 5, 2, 6, 7), {"imagej": True}, None, "axes TZCYX"),
        ((5, 6, 7), {"imagej": True}, 3, "pages are channels"),
        ((6, 7, 3), {}, 3, "is a 2D image"),
        ((5, 6, 7), {"ome": True, "metadata": {"axes": "ZYX"}}, 2, "is a 3D image"),
        ((5, 6, 7), {"imagej": True, "metadata": {"axes": "ZYX", "unit": "ell"}}, 3, "'ell'"),
    ],
)
def test_ambiguous_stacks_are_rejected(shape, options, n_dims, message, path):
    tifffile.imwrite(path, np.zeros(shape, np.uint8), **options)
    with pytest.raises(ValueError, match=message):
        read_array(path, n_dims=n_dims)


def test_several_images_are_rejected(path):
    for array in GRAY, GRAY[1:]:
        tifffile.imwrite(path, array, append=True)
    with pytest.raises(ValueError, match="contains 2 images"):
        read_array(path)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (GRAY, {}),
        (GRAY, {"compression": "lzw"}),
        (STACK, {"metadata": None}),
        (STACK, {"metadata": None, "compression": "zlib"}),
        (GRAY, {"compression": "jpeg"}),
        (STACK, {"imagej": True, "truncate": True}),
    ],
)
def test_truncated_file_is_rejected(array, options, path):
    tifffile.imwrite(path, array, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=r"Cannot read .*a\.tif"):
        Image.open(path, "a").read()


def test_size_is_checked_before_decoding(path):
    tifffile.imwrite(path, np.dstack([COLORS, GRAY]), photometric="rgb", metadata=None)
    overwrite_tags(path, ImageWidth=60000, ImageLength=60000, RowsPerStrip=60000)
    with pytest.raises(ValueError, match="60000 x 60000 voxels"):
        Image.open(path, "a")


def test_format_is_detected_from_the_content(path, tmp_path):
    PIL.Image.fromarray(GRAY).save(path, format="png")
    tifffile.imwrite(tmp_path / "b.png", GRAY.astype(np.int64))
    assert_array_equal(read_array(path), read_array(tmp_path / "b.png"))
