"""Read an image's orientation, and bypass metadata that Pillow cannot parse."""

import io
import re
from contextlib import suppress

from PIL import ExifTags, Image

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_RETAINED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"IDAT", b"IEND")
_PNG_CHUNK_OVERHEAD = 12
_MAX_EXIF_BYTES = 2**16
_EXIF_TYPE = re.compile(rb"(\xff\xe1..|infe.{8})Exif", re.DOTALL)
"""The type of a JPEG APP1 segment or an AVIF item. Decoders skip types that they do not know."""
_EXIF_START = re.compile(rb"(?:Exif\0\0|eXIf)(?=II\*\0|MM\0\*)")


def read_transpose_method(image: Image.Image) -> Image.Transpose | None:
    """Return the method that makes `image` upright. An invalid orientation tag is ignored.

    `ImageOps.exif_transpose` also serialises every other tag, and fails if any is mistyped.
    """
    with suppress(Exception):  # Pillow's EXIF parser raises many undocumented types
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif()[ExifTags.Base.Orientation])
    return None


def open_without_metadata(data: bytes, formats: list[str]) -> Image.Image:
    """Open an encoded image without the metadata that Pillow's plugins parse while decoding."""
    is_png = data.startswith(_PNG_SIGNATURE)
    stripped = _strip_png_metadata(data) if is_png else _EXIF_TYPE.sub(rb"\1Skip", data)
    image = Image.open(io.BytesIO(stripped), formats=formats)
    # Restore EXIF for its orientation, which AVIF and HEIC store elsewhere.
    if image.format in ("JPEG", "MPO", "PNG") and (match := _EXIF_START.search(data)):
        image.info["exif"] = data[match.end() : match.end() + _MAX_EXIF_BYTES]
    return image


def _strip_png_metadata(data: bytes) -> bytes:
    chunks, offset = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while offset < len(data):
        end = offset + int.from_bytes(data[offset : offset + 4]) + _PNG_CHUNK_OVERHEAD
        if data[offset + 4 : offset + 8] in _PNG_RETAINED_CHUNKS:
            chunks.append(data[offset:end])
        offset = end
    return b"".join(chunks)
