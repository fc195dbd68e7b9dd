"""Reader for the bottom-up and LXMERT TSV layouts: one line per image, with base64 arrays."""

import binascii
import codecs
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from refinecap.console import track_progress
from refinecap.errors import UserError
from refinecap.formats import Array
from refinecap.regions.importers.feature_files import FeatureEntry
from refinecap.regions.store import Regions

MAX_LINE_BYTES = 2**26

_REGION_COLUMNS = ("count", "boxes", "features")
_BOTTOM_UP_COLUMNS = ("name", "width", "height", *_REGION_COLUMNS)
_LXMERT_COLUMNS = ("name", "height", "width", "classes", "confidences", "", "", *_REGION_COLUMNS)
_COLUMNS_BY_FIELD_COUNT = {6: _BOTTOM_UP_COLUMNS, 10: _LXMERT_COLUMNS}
_HEADER_ALIASES = {
    "name": (b"image_id", b"img_id"),
    "width": (b"image_w", b"img_w"),
    "height": (b"image_h", b"img_h"),
    "classes": (b"objects_id",),
    "confidences": (b"objects_conf",),
    "count": (b"num_boxes",),
    "boxes": (b"boxes",),
    "features": (b"features",),
}
_BASE64_PATTERN = re.compile(rb"[A-Za-z0-9+/]{20}")


def iterate_tsv_entries(path: Path) -> Iterator[FeatureEntry]:
    header: Sequence[str] | None = None
    offset, has_entries = 0, False
    progress_bar = track_progress(None, f"indexing {path.name}", "MB", path.stat().st_size // 10**6)
    with path.open("rb", buffering=2**20) as file, progress_bar:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
            location = f"{path}, line {line_number}"
            if len(line) == MAX_LINE_BYTES:
                raise UserError(
                    f"{location} is longer than {MAX_LINE_BYTES >> 20} MB. Check that the file is "
                    "a TSV."
                )
            fields = _split_fields(line)
            columns = header or _COLUMNS_BY_FIELD_COUNT.get(len(fields), ())
            if len(line) < 1000 and (parsed_header := _parse_header(fields)):
                header = parsed_header
            elif not _BASE64_PATTERN.search(line):
                pass  # a title or a blank line; matching reports any image that has no row
            elif len(fields) != len(columns):
                raise UserError(
                    f"{location} has {len(fields)} tab-separated columns, expected 6 (bottom-up) "
                    "or 10 (LXMERT). If the file is truncated, download it again."
                )
            else:
                name = fields[columns.index("name")].decode(errors="replace")
                layout = "lxmert" if "confidences" in columns else "bottom-up"
                read_regions = partial(_read_tsv_regions, path, offset, len(line), columns)
                yield FeatureEntry(name, layout, location, read_regions)
                has_entries = True
            offset += len(line)
            progress_bar.update(offset // 10**6 - progress_bar.n)
    if not has_entries:
        raise UserError(
            f"{path} has no UTF-8 row in the bottom-up or LXMERT layout. Download it again."
        )


def _split_fields(line: bytes) -> list[bytes]:
    line = line.removeprefix(codecs.BOM_UTF8).rstrip()
    delimiter = next((byte for byte in (b"\t", b";", b",", b"|") if byte in line), b"\t")
    return [field.strip(b' "') for field in line.rstrip(delimiter).split(delimiter)]


def _parse_header(fields: list[bytes]) -> list[str] | None:
    """Return the canonical column names if `fields` is a header row, else None."""
    column_by_alias = {
        alias: column for column, aliases in _HEADER_ALIASES.items() for alias in aliases
    }
    columns = [column_by_alias.get(field.lower(), "") for field in fields]
    return columns if set(_BOTTOM_UP_COLUMNS) <= set(columns) else None


def _read_tsv_regions(path: Path, offset: int, length: int, columns: Sequence[str]) -> Regions:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        row = dict(zip(columns, _split_fields(file.read(length)), strict=True))
    count, width, height = (
        _parse_positive_integer(row, column) for column in ("count", "width", "height")
    )
    return Regions(
        _decode_array(row, "features", "<f4", count),
        _decode_array(row, "boxes", "<f4", count),
        _decode_array(row, "confidences", "<f4", count).ravel() if "confidences" in row else None,
        _decode_array(row, "classes", "<i8", count).ravel() if "classes" in row else None,
        (width, height),
    )


def _parse_positive_integer(row: dict[str, bytes], column: str) -> int:
    if not (match := re.fullmatch(rb"0*([1-9]\d{0,8})(\.0+)?", row[column])):
        text = row[column][:20].decode(errors="replace")
        raise ValueError(f"column {column} is {text!r}, expected a positive integer")
    return int(match[1])


def _decode_array(row: dict[str, bytes], column: str, dtype: str, box_count: int) -> Array:
    encoded = row[column]
    if encoded.startswith(b"b'"):  # Python 3's csv module writes the repr of a bytes object
        encoded = encoded[2:-1]
    try:
        data = binascii.a2b_base64(encoded, strict_mode=True)
        return np.frombuffer(data, dtype).reshape(box_count, -1)
    except ValueError as error:
        raise ValueError(f"column {column} is not a base64 array for {box_count} boxes") from error
