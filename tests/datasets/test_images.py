import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from refinecap.datasets import images
from refinecap.datasets.images import load_image
from refinecap.errors import UserError

ORANGE = (240, 130, 20)


def make_solid_image(mode, color):
    return Image.new(mode, (24, 16), color)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected_color"),
    [
        ("grey.jpg", make_solid_image("L", 90), {}, (90, 90, 90)),
        ("grey-alpha.png", make_solid_image("LA", (0, 0)), {}, (255, 255, 255)),
        ("cmyk.jpg", make_solid_image("RGB", ORANGE).convert("CMYK"), {}, ORANGE),
        ("semi-transparent.png", make_solid_image("RGBA", (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("palette.gif", make_solid_image("RGB", ORANGE).quantize(), {}, ORANGE),
        (
            "transparent.png",
            make_solid_image("RGB", ORANGE).quantize(),
            {"transparency": 0},
            (255, 255, 255),
        ),
        ("16-bit.png", make_solid_image("I;16", 32896), {}, (128, 128, 128)),
        ("photo.avif", make_solid_image("RGB", ORANGE), {}, ORANGE),
        ("float.tif", make_solid_image("F", 0.5), {}, (128, 128, 128)),
        ("1-bit.png", make_solid_image("1", 1), {}, (255, 255, 255)),
        ("profile.png", make_solid_image("RGB", ORANGE), {"icc_profile": b"corrupt"}, ORANGE),
        (
            "misnamed.jpg",
            make_solid_image("RGB", ORANGE),
            {"format": "WEBP", "lossless": True},
            ORANGE,
        ),
    ],
)
def test_every_mode_converts_to_expected_rgb(tmp_path, name, image, options, expected_color):
    image.save(tmp_path / name, **options)
    loaded = load_image(tmp_path / name)
    assert (loaded.mode, loaded.size) == ("RGB", (24, 16))
    np.testing.assert_allclose(loaded.getpixel((5, 5)), expected_color, atol=2)


def test_icc_profile_is_applied_once(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    make_solid_image("RGB", ORANGE).save(tmp_path / "a.png", icc_profile=swapped)
    reloaded = load_image(load_image(tmp_path / "a.png"))
    np.testing.assert_allclose(reloaded.getpixel((0, 0)), ORANGE[::-1], atol=2)


def test_exif_orientation_is_applied_once(tmp_path):
    image, exif = make_solid_image("RGB", "black"), Image.Exif()
    image.paste("white", (0, 0, 8, 16))
    exif[0x0112] = 6  # EXIF orientation 6: rotate 90 degrees clockwise
    image.save(tmp_path / "a.jpg", exif=exif)
    upright = load_image(load_image(tmp_path / "a.jpg"))
    assert upright.size == (16, 24)
    assert upright.getpixel((8, 2))[0] > 240 and upright.getpixel((8, 20))[0] < 15


def test_array_dtypes_convert_to_same_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    for array in (pixels, pixels.astype(int), pixels / 255, pixels.astype(np.uint16) * 257):
        assert np.array_equal(load_image(array), pixels)
    for array in (pixels.transpose(2, 0, 1), pixels - 100.0, pixels[:0]):
        with pytest.raises(UserError, match="height x width x 3"):
            load_image(array)


def test_load_error_reports_file_and_cause(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "large.jpg")
    (tmp_path / "partial.jpg").write_bytes((tmp_path / "large.jpg").read_bytes()[:1000])
    (tmp_path / "html.jpg").write_text("<html>404</html>")
    for name, cause in [
        ("partial", "truncated"),
        ("html", "unrecognized image format"),
        ("missing", "No such file"),
    ]:
        with pytest.raises(UserError, match=f"{name}.jpg.*{cause}"):
            load_image(tmp_path / f"{name}.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(UserError, match=r"large\.jpg: it has over 4,000 pixels"):
        load_image(tmp_path / "large.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "AVIF"])
def test_corrupt_file_loads_or_raises_user_error(tmp_path, monkeypatch, image_format):
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    original, exif, rng = io.BytesIO(), Image.Exif(), random.Random(0)
    exif[0x0112] = 6
    make_solid_image("RGB", ORANGE).save(original, image_format, exif=exif)
    for _ in range(150):
        data = bytearray(original.getvalue())
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        (tmp_path / "corrupt").write_bytes(data)
        try:
            assert load_image(tmp_path / "corrupt").mode == "RGB"
        except UserError as error:
            assert "corrupt" in str(error)


RAMP = np.tile(np.linspace(0, 1, 256), (8, 1))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, 2**bit_count - 1) for bit_count in (8, 10, 12, 14, 16)),
        *(("float32", 0, white) for white in (0.001, 1, 1.3, 255, 4095, 65535, 1e6)),
        ("float32", -1, 1),
        ("int32", -1024, 3071),
        ("int32", 0, 2**31 - 1),
    ],
)
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_high_bit_depth_tiff_spans_black_to_white(tmp_path, dtype, black, white, compression):
    samples = (black + RAMP * (white - black)).astype(dtype)
    Image.fromarray(samples).save(tmp_path / "a.tif", compression=compression)
    np.testing.assert_allclose(
        np.asarray(load_image(tmp_path / "a.tif"))[..., 0], RAMP * 255, atol=1
    )


def test_float_outliers_do_not_set_the_range():
    samples = RAMP.astype(np.float32)
    samples[0, :4] = np.nan, np.inf, 5000, -3e38
    pixels = np.asarray(load_image(Image.fromarray(samples)))
    np.testing.assert_allclose(pixels[1:, :, 0], RAMP[1:] * 255, atol=1)


def encode_tiff_directory(tags):
    """Encode (tag, type, count, value) tuples as a little-endian TIFF header and directory."""
    entries = b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def write_tiff_row(path, width, channel_count, bit_count, data):
    values = {256: width, 257: 1, 258: bit_count, 262: min(channel_count, 2), 277: channel_count}
    values |= {279: len(data), 273: 8 + 2 + 12 * (len(values) + 2) + 4}
    path.write_bytes(encode_tiff_directory([(t, 3, 1, v) for t, v in values.items()]) + data)
    return path


def test_packed_12_bit_tiff_uses_its_declared_range(tmp_path):
    path = write_tiff_row(tmp_path / "a.tif", 2, 1, 12, bytes.fromhex("000300"))
    assert np.asarray(load_image(path))[0, :, 0].tolist() == [0, round(0x300 / 4095 * 255)]


@pytest.mark.parametrize("bit_count", [10, 12, 16])
def test_color_tiff_with_16_bit_samples_spans_black_to_white(tmp_path, bit_count):
    expected = np.stack([RAMP[:1], RAMP[:1] / 2, 1 - RAMP[:1]], axis=-1)
    data = (expected * (2**bit_count - 1)).round().astype("<u2").tobytes()
    path = write_tiff_row(tmp_path / "a.tif", 256, 3, 16, data)
    np.testing.assert_allclose(load_image(path), expected * 255, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_orientation_matches_pillow(tmp_path, orientation, suffix):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8))
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = ImageOps.exif_transpose(image)
    assert np.array_equal(load_image(load_image(tmp_path / f"a.{suffix}")), expected)


def test_heic_is_decoded_upright(tmp_path):
    image = Image.new("RGB", (96, 64), ORANGE)
    image.getexif()[0x0112] = 6
    pillow_heif.register_heif_opener()
    image.save(tmp_path / "a.heic", quality=90, exif=image.getexif().tobytes())
    loaded = load_image(tmp_path / "a.heic")
    assert loaded.size == (64, 96)
    np.testing.assert_allclose(loaded.getpixel((5, 5)), ORANGE, atol=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_mistyped_exif_tag_keeps_pixels_and_orientation(tmp_path, image_format):
    # Make, XResolution, ResolutionUnit and the pointer to the Exif directory.
    for tag in (0x010F, 0x011A, 0x0128, 0x8769):
        for field_type in range(1, 14):
            for count in (0, 1, 2):
                exif = encode_tiff_directory([(0x0112, 3, 1, 6), (tag, field_type, count, 8)])
                image = make_solid_image("RGB", ORANGE)
                image.save(tmp_path / "a", image_format, exif=b"Exif\0\0" + exif)
                assert load_image(tmp_path / "a").size == (16, 24)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_image_with_corrupt_exif_loads(tmp_path, image_format):
    original, exif, rng = io.BytesIO(), Image.Exif(), random.Random(0)
    exif.update({0x010F: "Camera", 0x011A: 72.0, 0x0112: 1, 0x0128: 2})
    make_solid_image("RGB", ORANGE).save(original, image_format, exif=exif)
    start = original.getvalue().index(b"MM\0*")
    for _ in range(100):
        data = bytearray(original.getvalue())
        data[start + rng.randrange(48)] = rng.choice([0, 1, 2, 5, 7, 255])
        (tmp_path / "a").write_bytes(data)
        np.testing.assert_allclose(load_image(tmp_path / "a").getpixel((5, 5)), ORANGE, atol=4)


def test_png_with_large_xmp_loads(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 300_000, zip=True)
    make_solid_image("RGB", ORANGE).save(tmp_path / "a.png", pnginfo=metadata)
    assert load_image(tmp_path / "a.png").getpixel((5, 5)) == ORANGE


def write_black_png(path, width, height, color_type, bytes_per_pixel):
    """Encode row by row, so that the test process never holds the image."""
    compressor, row = zlib.compressobj(1), bytes(1 + width * bytes_per_pixel)
    data = b"".join(compressor.compress(row) for _ in range(height)) + compressor.flush()
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        header = struct.pack(">IIBBBBB", width, height, 8, color_type, 0, 0, 0)
        for chunk in ((b"IHDR", header), (b"IDAT", data), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, *chunk)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mmap only on Linux")
def test_largest_transparent_png_loads_under_memory_cap(tmp_path):
    write_black_png(tmp_path / "a.png", 16_000, 10_000, color_type=6, bytes_per_pixel=4)
    script = (
        "import resource, sys\n"
        "from refinecap.datasets.images import load_image\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (1_600_000_000, 1_600_000_000))\n"
        "assert load_image(sys.argv[1]).getpixel((15_999, 9_999)) == (255, 255, 255)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], check=True, timeout=120)
