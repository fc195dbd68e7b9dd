"""Scale integer and float samples to 8 bits. Files rarely declare the range that they use."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_MAX_SAMPLE_SIDE = 512
_STRIP_PIXELS = 2**20
_OUTLIER_PERCENT = 0.1
_WHITE_IS_ZERO = 0
_SWAPPED_RAW_MODES = {
    "RGB;16L": "RGB;16B",
    "RGB;16B": "RGB;16L",
    "RGB;16N": "RGB;16B" if sys.byteorder == "little" else "RGB;16L",
}

IntensityRange = tuple[float, float]
"""The sample values of black and of white."""


def read_intensity_range(image: Image.Image) -> IntensityRange | None:
    """Return the range of a single-channel image of over 8 bits, and None for any other."""
    if not image.mode.startswith(("I", "F")):
        return None
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        return 0, 2**12 - 1
    black, white = estimate_intensity_range(_subsample_pixels(image))
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return (white, black) if is_inverted else (black, white)


def estimate_intensity_range(samples: NDArray[Any]) -> IntensityRange:
    """Return the smallest standard range that fits `samples` closely, or else their own range."""
    finite_samples = samples[np.isfinite(samples)].astype(np.float64)
    if not finite_samples.size:
        return 0, 1
    # Percentiles exclude hot pixels and specular highlights, which would darken all the others.
    low, high = np.percentile(
        finite_samples, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method="nearest"
    ).tolist()
    if low >= 0:
        return 0, next((w for w in _WHITE_LEVELS if w / 5 <= high <= w), high or 1)
    return low, high if high > low else 0


def scale_to_uint8(samples: NDArray[Any], intensity_range: IntensityRange) -> NDArray[np.uint8]:
    black, white = intensity_range
    fractions = np.nan_to_num((samples.astype(np.float64) - black) / (white - black)).clip(0, 1)
    return (fractions * 255).round().astype(np.uint8)


def load_scaled_colors(image: Image.Image) -> None:
    """Load a 16-bit RGB file that uses only its low bits, such as a 12-bit camera's, at full range.

    Pillow keeps each sample's high byte. Decoding in the opposite byte order gives the low byte.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return
    file, swapped_tiles = image.fp, []
    for tile in image.tile:
        raw_mode, *options = (tile.args,) if isinstance(tile.args, str) else tile.args or ("",)
        if raw_mode not in _SWAPPED_RAW_MODES:
            return
        swapped_tiles.append(tile._replace(args=(_SWAPPED_RAW_MODES[raw_mode], *options)))
    high_samples = _subsample_pixels(image).astype(np.uint16) << 8
    if file is None or estimate_intensity_range(high_samples)[1] == _WHITE_LEVELS[-1]:
        return
    low_bytes = Image.open(file, formats=[image.format])
    low_bytes.tile = swapped_tiles
    low_bytes.load()
    intensity_range = estimate_intensity_range(high_samples | _subsample_pixels(low_bytes))
    for box in iterate_strip_boxes(image):
        samples = np.asarray(image.crop(box), np.uint16) << 8 | np.asarray(low_bytes.crop(box))
        image.paste(Image.fromarray(scale_to_uint8(samples, intensity_range)), box)


def iterate_strip_boxes(image: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Yield horizontal strips, so that a conversion's temporary copies stay small."""
    strip_height = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, strip_height):
        yield 0, top, image.width, min(top + strip_height, image.height)


def _subsample_pixels(image: Image.Image) -> NDArray[Any]:
    size = min(image.width, _MAX_SAMPLE_SIDE), min(image.height, _MAX_SAMPLE_SIDE)
    return np.asarray(image.resize(size, Image.Resampling.NEAREST))
