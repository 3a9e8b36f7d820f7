"""Images of any depth, channels and container become the bytes that a model sees."""

import io
import struct
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from minigrad.detection import Detector, UserError, read_image
from minigrad.detection.data import decoding

from ..backends.test_backends import python
from .folders import HEIGHT, WIDTH, pixels
from .test_commands import MODELS

RGB = pixels(0).copy()
RGB[0, :4], RGB[1, :4] = 0, 255  # So that these are each channel's percentiles.
GREY = RGB[:, :, 0]
PLANES = np.moveaxis(RGB, 2, 0)


def with_depth(values, low, high, dtype):
    scaled = low + values / 255 * (high - low)
    return (scaled if np.dtype(dtype).kind == "f" else scaled.round()).astype(dtype)


def test_the_scale_runs_between_two_percentiles():
    values = np.random.default_rng(0).permutation(10_001).reshape(73, 137)
    expected = np.rint((values.clip(10, 9990) - 10) / 9980 * 255)
    assert abs(read_image(values)[:, :, 1] - expected).max() <= 1
    assert (read_image(values)[:, :, 1] != expected).mean() < 0.02


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("hot", [4096, 65535])
def test_a_hot_pixel_does_not_darken_the_rest(name, hot, tmp_path):
    values = with_depth(GREY, 100, 1120, np.uint16)
    values[1, 0] = hot
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.png", imagecodecs.imwrite),
        ("a.jp2", lambda file, values: file.write_bytes(imagecodecs.jpeg2k_encode(values, level=0))),
        ("a.tif", lambda file, values: tifffile.imwrite(file, values, photometric="rgb", compression="lzw")),
        ("tiff.png", lambda file, values: tifffile.imwrite(file, values, photometric="rgb", bigtiff=True)),
    ],
)
@pytest.mark.parametrize("alpha", [[], [np.full(GREY.shape, 65535, np.uint16)]], ids=["rgb", "rgba"])
def test_deep_colour_keeps_its_hues(name, write, alpha, tmp_path):
    dim_blue = RGB // np.uint8([1, 1, 4])
    write(tmp_path / name, np.dstack([with_depth(dim_blue, 0, 4000, np.uint16), *alpha]))
    np.testing.assert_array_equal(read_image(tmp_path / name), dim_blue)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", -0.03, 1.03),
        ("f8", 1e-9, 2e-9),
        ("f2", 0, 255),
        (">i2", -2000, 3000),
        ("u4", 0, 4e9),
        ("i1", -128, 127),
    ],
)
@pytest.mark.parametrize("source", [GREY, RGB], ids=["grey", "rgb"])
def test_any_dtype_as_a_file_or_an_array(dtype, low, high, source, tmp_path):
    values = with_depth(source, low, high, dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb" if source is RGB else "minisblack")
    before = values.copy()
    for image in (tmp_path / "a.tif", str(tmp_path / "a.tif"), values):
        np.testing.assert_array_equal(read_image(image), np.broadcast_to(np.atleast_3d(source), RGB.shape))
    np.testing.assert_array_equal(values, before)


def test_flat_and_missing_values():
    values = np.float32(GREY)
    values[0, 0], values[0, 1], values[1, 0] = np.nan, -np.inf, np.inf
    np.testing.assert_array_equal(read_image(values)[:, :, 0], GREY)
    assert not read_image(np.full((4, 4), 7.5)).any() and not read_image(np.full((4, 4), np.nan)).any()
    spot = np.pad([[900]], 50)
    np.testing.assert_array_equal(read_image(spot)[:, :, 0], 255 * (spot > 0))


def one_by_one(file, planes):
    for plane in planes:
        tifffile.imwrite(file, plane, append=True)


def with_pillow(file, planes):
    first, *rest = map(Image.fromarray, planes)
    first.save(file, save_all=True, append_images=rest)


def with_a_thumbnail(file, planes):
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(planes, photometric="minisblack")
        tiff.write(RGB[:5, :5], subfiletype=1)


WRITERS = {
    "pages": lambda file, planes: tifffile.imwrite(file, planes, photometric="minisblack"),
    "ImageJ": lambda file, planes: tifffile.imwrite(file, planes, imagej=True, metadata={"axes": "CYX"}),
    "OME": lambda file, planes: tifffile.imwrite(
        file, planes[None], ome=True, photometric="minisblack", metadata={"axes": "ZCYX"}
    ),
    "planes": lambda file, planes: tifffile.imwrite(
        file, planes, photometric="rgb" if len(planes) in (3, 4) else "minisblack", planarconfig="separate"
    ),
    "channels last": lambda file, planes: tifffile.imwrite(file, np.dstack(planes), photometric="minisblack"),
    "one by one": one_by_one,
    "Pillow": with_pillow,
    "with a thumbnail": with_a_thumbnail,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_channels_are_scaled_apart_and_can_be_chosen(writer, tmp_path):
    red, green, blue = PLANES
    planes = np.stack(
        [with_depth(p, 50, top, np.uint16) for p, top in zip([*PLANES, ~red], (60_000, 560, 9000, 305))]
    )
    for count in (2, 3, 4):
        WRITERS[writer](tmp_path / f"{count}.tif", planes[:count])
    np.testing.assert_array_equal(read_image(tmp_path / "3.tif"), RGB)
    np.testing.assert_array_equal(read_image(tmp_path / "2.tif"), np.dstack([red, green, 0 * red]))
    np.testing.assert_array_equal(read_image(tmp_path / "2.tif", channels=[2]), np.dstack([green] * 3))
    np.testing.assert_array_equal(
        read_image(tmp_path / "4.tif", channels=[4, 3, 1]), np.dstack([~red, blue, red])
    )
    with pytest.raises(UserError, match=r"4\.tif must have at most 3 channels or pages, got 4.*--channels"):
        read_image(tmp_path / "4.tif")
    with pytest.raises(UserError, match=r"2\.tif must have channel 3, but has 2"):
        read_image(tmp_path / "2.tif", channels=[3])


@pytest.mark.parametrize(
    ("axes", "shape", "text"),
    [("ZYX", (3,), "3 slices"), ("TYX", (2,), "2 time points"), ("ZCYX", (5, 2), "5 slices by 2 channels")],
)
def test_a_stack_gets_a_message(axes, shape, text, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(GREY, (*shape, 1, 1)), imagej=True, metadata={"axes": axes})
    with pytest.raises(UserError, match=rf"a\.tif must be one plane, got a stack of {text}\."):
        read_image(tmp_path / "a.tif", channels=[1])


@pytest.mark.parametrize(
    ("name", "frames", "pattern"),
    [
        ("a.tif", [RGB, ~RGB], "a stack of 2 pages by 3"),
        ("a.tif", [GREY, GREY[:7, :9]], "differ in size"),
        ("a.gif", [GREY, ~GREY], "an animation of 2"),
    ],
)
def test_other_files_of_several_pictures(name, frames, pattern, tmp_path):
    with_pillow(tmp_path / name, frames)
    with pytest.raises(UserError, match=pattern):
        read_image(tmp_path / name)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_a_tiff_of_bytes_is_what_pillow_shows(mode, tmp_path):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", compression="tiff_lzw")
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), image.convert("RGB"))
        np.testing.assert_array_equal(read_image(image), image.convert("RGB"))


@pytest.mark.parametrize("writer", ["pages", "ImageJ", "OME", "Pillow"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.8])
def test_a_tiff_that_is_cut_short(writer, kept, tmp_path):
    file = tmp_path / "a.tif"
    WRITERS[writer](file, np.tile(PLANES, (1, 4, 4)))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(UserError, match=r"a\.tif cannot be read"):
        read_image(file)


@pytest.mark.parametrize(
    ("pages", "side", "pattern"), [(1, 20_000, "250,000,000 pixels"), (9, 15_000, "1,000,000,000 values")]
)
def test_a_tiff_beyond_the_limits_is_refused_unread(pages, side, pattern, tmp_path):
    file = tmp_path / "a.tif"
    tifffile.imwrite(
        file,
        np.zeros((pages, 16, 16), np.uint16),
        photometric="minisblack",
        metadata=None,
        compression="zlib",
    )
    content = file.read_bytes()
    for tag in (256, 257, 278):
        content = content.replace(struct.pack("<HHII", tag, 4, 1, 16), struct.pack("<HHII", tag, 4, 1, side))
    file.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"must have at most {pattern}"):
            read_image(file, channels=[1])
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_an_old_model_keeps_its_rule(tmp_path):
    old, values = Detector.load(MODELS / "format2.npz"), with_depth(RGB, 0, 4000, np.uint16)
    imagecodecs.imwrite(tmp_path / "rgb.png", values)
    with Image.open(tmp_path / "rgb.png") as image:
        np.testing.assert_array_equal(old.read_image(tmp_path / "rgb.png"), image)
    with_pillow(tmp_path / "pages.tif", np.moveaxis(values, 2, 0))
    first = np.rint(values[:, :, :1] * (255 / 4095))
    np.testing.assert_array_equal(old.read_image(tmp_path / "pages.tif"), np.dstack([first] * 3))
    with pytest.warns(UserWarning, match="trained on first pages"):
        old.predict(tmp_path / "pages.tif")


@pytest.mark.parametrize(
    ("image", "pattern"),
    [
        (PLANES, rf"got \(3, {HEIGHT}, {WIDTH}\). Put the channels last"),
        (RGB[None], "one image at a time"),
        (RGB[:0], "must have a pixel"),
        (RGB.astype(complex), "real numbers, got an array of complex128"),
        (None, "got NoneType"),
        ("nowhere.png", "nowhere.png cannot be read: No such file"),
        (np.broadcast_to(0, (20_000, 20_000)), "at most 250,000,000 pixels"),
    ],
)
def test_what_is_no_image(image, pattern):
    with pytest.raises(UserError, match=pattern):
        read_image(image)


def test_reading_changes_no_setting_of_the_process():
    code = """
        import logging, warnings
        import imagecodecs, numpy, tifffile, minigrad.detection
        from PIL import Image

        def settings():
            return Image.MAX_IMAGE_PIXELS, warnings.filters[:], logging.getLogger("tifffile").handlers[:]

        before = settings()
        minigrad.detection.read_image(numpy.zeros((2, 2)))
        print(settings() == before)
    """
    assert python(code).strip() == "True"


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "jp2", "bmp", "ppm", "gif"])
def test_an_image_beyond_pillows_limit_is_read_and_that_limit_stays(suffix, tmp_path, monkeypatch):
    Image.fromarray(RGB).save(file := tmp_path / f"a.{suffix}")
    with Image.open(file) as image:
        expected = np.asarray(image.convert("RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    np.testing.assert_array_equal(read_image(file), expected)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(file)


def test_pillows_limit_holds_for_other_formats(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.webp")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(UserError, match=r"a\.webp is too large for Pillow in this format\. Save it as PNG"):
        read_image(tmp_path / "a.webp")


def test_a_phones_jpeg_is_its_first_frame(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.fromarray(~RGB)])
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), image)


def test_the_depth_is_known_without_pillows_plan_for_decoding(tmp_path):
    values = with_depth(RGB, 0, 4000, np.uint16)
    imagecodecs.imwrite(tmp_path / "a.png", values)
    tifffile.imwrite(tmp_path / "a.tif", values)
    header = f"P6 # 1 2 3\n{WIDTH} {HEIGHT} 4000\n".encode()
    (tmp_path / "a.ppm").write_bytes(header + values.astype(">u2").tobytes())
    for file in tmp_path.iterdir():
        with Image.open(file) as image, Image.open(io.BytesIO(file.read_bytes())) as unnamed:
            image.load()  # That empties `tile`.
            assert decoding.from_pillow(image).truncated and decoding.from_pillow(unnamed).truncated
