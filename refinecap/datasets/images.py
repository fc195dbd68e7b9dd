"""Image decoding: apply EXIF orientation, convert to sRGB, and composite alpha over white."""

import io
import math
import os
import threading
import warnings
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, UnidentifiedImageError

from refinecap.datasets.image_ids import IMAGE_SUFFIXES
from refinecap.datasets.image_metadata import open_without_metadata, read_transpose_method
from refinecap.datasets.intensities import (
    IntensityRange,
    estimate_intensity_range,
    iterate_strip_boxes,
    load_scaled_colors,
    read_intensity_range,
    scale_to_uint8,
)
from refinecap.errors import UserError

MAX_PIXELS = 160_000_000
_MAX_CONCURRENT_PIXELS = 30_000_000
_LARGE_IMAGE_LOCK = threading.Lock()
"""Images over `_MAX_CONCURRENT_PIXELS` are decoded one at a time, to bound peak memory."""

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]

# Pillow warns above 89 million pixels, which some cameras exceed. MAX_PIXELS applies instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Warnings about corrupt EXIF name no file, and do not affect the pixels.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


def load_image(source: ImageSource, draft_side: float | None = None) -> Image.Image:
    """Decode a file, a PIL image, or an array of height x width (x channels), into RGB.

    With `draft_side`, a JPEG or HEIC file may be decoded faster, at a reduced scale whose longer
    side is at least that many pixels.
    """
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    name = "the image" if isinstance(source, Image.Image) else os.fspath(source)
    try:
        if isinstance(source, Image.Image):
            return _decode_image(source, is_shared=True)
        return _decode_file(Path(source), draft_side)
    except Image.DecompressionBombError as error:
        raise UserError(
            f"Cannot read {name}: it has over {MAX_PIXELS:,} pixels. Downscale it."
        ) from error
    except MemoryError as error:
        raise UserError(f"Cannot read {name}: out of memory. Downscale it.") from error
    except UnidentifiedImageError as error:
        raise UserError(
            f"Cannot read {name}: unrecognized image format. Save it as JPEG or PNG."
        ) from error
    except Exception as error:  # Pillow's plugins raise many undocumented types on corrupt data
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {name}: {cause}. Replace it with a valid copy.") from error


def _decode_file(path: Path, draft_side: float | None) -> Image.Image:
    formats = _list_allowed_formats()
    with path.open("rb") as file:
        try:
            return _decode_image(Image.open(file, formats=formats), draft_side)
        except Image.DecompressionBombError, MemoryError:
            raise
        except Exception:  # the cause may be corrupt or oversized metadata
            pass
    return _decode_image(open_without_metadata(path.read_bytes(), formats), draft_side)


@cache
def _list_allowed_formats() -> list[str]:
    """Restrict Pillow's decoders: its EPS plugin would run Ghostscript on the file."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    format_by_suffix = Image.registered_extensions()
    return sorted(
        {format_by_suffix[suffix] for suffix in IMAGE_SUFFIXES if suffix in format_by_suffix}
    )


def _convert_array(array: NDArray[Any]) -> Image.Image:
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if has_valid_shape and array.size:
        if array.dtype == np.uint16:
            array = scale_to_uint8(array, estimate_intensity_range(array))
        elif array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
            array = (array * 255.0).round().astype(np.uint8)
        if array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
            pixels = array.astype(np.uint8)
            return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    raise UserError(
        f"Cannot read a {array.dtype} array of shape {array.shape} as an image. Pass height x "
        "width x 3 (RGB), as integers from 0 to 255 or floats from 0 to 1."
    )


def _decode_image(
    image: Image.Image, draft_side: float | None = None, is_shared: bool = False
) -> Image.Image:
    """Return `image` upright and in sRGB. If `is_shared`, `image` itself is left unchanged."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    if draft_side:
        scale = draft_side / max(image.size)
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    is_large = image.width * image.height > _MAX_CONCURRENT_PIXELS
    with _LARGE_IMAGE_LOCK if is_large else nullcontext():
        if not is_shared:
            load_scaled_colors(image)
        image.load()  # before reading the orientation, which the TIFF plugin applies itself
        transpose_method = read_transpose_method(image)
        converted = _convert_to_rgb(image)
        if not is_shared:
            image.close()  # frees its pixels before transposing allocates more
        if transpose_method is not None:
            converted = converted.transpose(transpose_method)
    converted.info = {}  # prevents a second load_image call from reapplying the ICC profile
    return converted


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    profile = _read_non_srgb_profile(image)
    if image.mode == "RGB" and not (profile or image.has_transparency_data):
        return image.copy()  # detached from the file, its decoder and its cached EXIF
    intensity_range = read_intensity_range(image)
    converted = Image.new("RGB", image.size, "white")
    for box in iterate_strip_boxes(image):
        colors, alpha = _convert_strip(image.crop(box), intensity_range, profile)
        converted.paste(colors, box, alpha)
    return converted


def _convert_strip(
    strip: Image.Image,
    intensity_range: IntensityRange | None,
    profile: ImageCms.ImageCmsProfile | None,
) -> tuple[Image.Image, Image.Image | None]:
    """Return the sRGB pixels and the alpha channel, if any."""
    if intensity_range:  # convert() would clip to white
        strip = Image.fromarray(scale_to_uint8(np.asarray(strip), intensity_range))
    alpha = None
    if strip.has_transparency_data:
        strip = strip.convert("RGBA")
        alpha = strip.getchannel("A")
    if strip.mode not in ("RGB", "L", "CMYK"):
        strip = strip.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # ignore a profile of another colour space
            srgb = ImageCms.createProfile("sRGB")
            strip = ImageCms.profileToProfile(strip, profile, srgb, outputMode="RGB") or strip
    return strip.convert("RGB"), alpha


def _read_non_srgb_profile(image: Image.Image) -> ImageCms.ImageCmsProfile | None:
    if data := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError, TypeError):  # ignore a corrupt ICC profile
            profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
            return None if "sRGB" in ImageCms.getProfileDescription(profile) else profile
    return None
