"""Lenient parser for delimited text (CSV, TSV) from spreadsheets, pandas or a text editor."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from refinecap.datasets.image_ids import is_image_name
from refinecap.datasets.problems import ProblemKind
from refinecap.datasets.readers.annotations import (
    MALFORMED,
    SKIPPED_LINE,
    Annotations,
    NotCaptionsError,
)
from refinecap.datasets.readers.columns import (
    ColumnIndices,
    ColumnNames,
    detect_columns,
    is_caption_column,
    is_image_column,
    normalize_column_name,
    read_rows,
)

_SEPARATORS = "\t|;,"
_SAMPLE_ROW_COUNT = 100
_MAX_LINES_PER_ROW = 1000
_NUMBERED_CAPTION = re.compile(r"\s*(\d+)\s+(\S.*)")

_UNQUOTED_SEPARATOR = ProblemKind(
    "unquoted captions that contain the separator", "Each is read to the end of its line."
)
_UNCLOSED_QUOTE = ProblemKind("unclosed quotes", "Each is kept as part of its caption.")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    """Trailing empty cells are removed."""


class _Layout(NamedTuple):
    """A candidate separator and header. The lowest in sort order is used.

    Candidates are ranked because title and comment lines can also parse as a header.
    """

    penalty: int
    line: int
    name_length: int
    separator: str
    header: list[str]
    start_index: int
    """Index of the first data line."""


def read_table(path: Path, lines: Sequence[str], names: ColumnNames) -> Annotations:
    layouts = [
        layout for candidate in _SEPARATORS for layout in _detect_layouts(lines, candidate, names)
    ]
    if not layouts:
        raise NotCaptionsError(
            f"{path} has no image and caption columns. A table needs a header such as "
            "`image,caption`, separated by commas, semicolons, tabs or pipes; set "
            "data.image_column and data.caption_columns for other column names."
        )
    *_, separator, header, start_index = min(layouts)
    annotations = Annotations("table", [path])
    sample_rows = [
        row.cells for row in islice(_parse_rows(lines, separator, start_index), _SAMPLE_ROW_COUNT)
    ]
    if not header:
        column_count = min(len(cells) for cells in sample_rows if len(cells) > 1)
        header = [f"column {index + 1}" for index in range(column_count)]
    columns = detect_columns(annotations, header, sample_rows, names)
    rows = (
        (row.line, dict(enumerate(cells)))
        for row in _parse_rows(lines, separator, start_index)
        if row.cells != header  # concatenated files repeat the header
        and (
            cells := _align_cells(annotations, row, lines[row.line - 1], separator, header, columns)
        )
    )
    read_rows(annotations, columns, rows)
    return annotations


def _detect_layouts(lines: Sequence[str], separator: str, names: ColumnNames) -> Iterator[_Layout]:
    previous_row = _Row(0, [])
    for row in islice(_parse_rows(lines, separator, 0), _SAMPLE_ROW_COUNT):
        if len(row.cells) < 2:
            continue
        if files := [cell for cell in map(str.strip, row.cells) if is_image_name(cell)]:
            start_index = previous_row.line or row.line - 1
            yield _Layout(
                1, row.line, min(map(len, files)), separator, previous_row.cells, start_index
            )
            return
        if any(is_image_column(cell, names) for cell in row.cells):
            penalty = 0 if any(map(is_caption_column, row.cells)) else 2
            yield _Layout(penalty, row.line, 0, separator, row.cells, row.line)
        previous_row = row


def _parse_rows(lines: Sequence[str], separator: str, start_index: int) -> Iterator[_Row]:
    index = start_index
    while index < len(lines):
        line = lines[index]
        quoted = _parse_quoted_row(lines, index, separator) if '"' in line else None
        cells, line_count = quoted or (line.split(separator), 1)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield _Row(index + 1, cells)
        index += line_count


def _parse_quoted_row(
    lines: Sequence[str], index: int, separator: str
) -> tuple[list[str], int] | None:
    """Return the row's cells and line count, or None if its quotes are literal characters."""

    def iter_continuation_lines() -> Iterator[str]:
        for line in (
            lines[i] for i in range(index + 1, min(index + _MAX_LINES_PER_ROW, len(lines)))
        ):
            cells = line.partition('"')[0].split(separator)
            if len(cells) > 1 and any(is_image_name(cell.strip()) for cell in cells):
                return  # a new row starts here; an unclosed quote must not consume it
            yield line + "\n"

    reader = csv.reader(
        chain([lines[index].rstrip(" ") + "\n"], iter_continuation_lines()),
        delimiter=separator,
        strict=True,
        skipinitialspace=separator != "|",  # in Flickr30k, quotes after "| " are literal
    )
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return _parse_padded_row(lines[index], separator)


def _parse_padded_row(line: str, separator: str) -> tuple[list[str], int] | None:
    """Parse a row with spaces after closing quotes, which `csv.reader(strict=True)` rejects."""
    cell = rf' *+"(?:[^"]|"")*+" *+|[^"{separator}]*+'
    if not re.fullmatch(rf"(?:{cell})(?:[{separator}](?:{cell}))*+", line) or separator == "|":
        return None
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True)), 1
    except csv.Error:
        return None


def _align_cells(
    annotations: Annotations,
    row: _Row,
    line: str,
    separator: str,
    header: list[str],
    columns: ColumnIndices,
) -> list[str] | None:
    """Return the cells aligned to `header`, or report the row and return None."""
    cells, last_index = row.cells, len(header) - 1
    if line.count('"') % 2 and any(cell.startswith('"') and cell in line for cell in cells):
        annotations.report_problem(_UNCLOSED_QUOTE, row.line)
    if len(cells) == last_index and normalize_column_name(header[-2]) == "commentnumber":
        # One row of Flickr30k is missing its second separator.
        parts = _NUMBERED_CAPTION.fullmatch(cells[-1])
        return [*cells[:-1], *parts.groups()] if parts else cells
    if len(cells) == 1 and last_index and not is_image_name(cells[0].strip()):
        if line.startswith(("#", "```")):
            annotations.report_problem(SKIPPED_LINE, row.line, line)
            return None
        is_id_only = separator in line and columns.image == 0 and len(cells[0].split()) == 1
        if not is_id_only:
            annotations.report_problem(
                MALFORMED, row.line, f"expected {len(header)} cells, got 1: {line}"
            )
            return None
    if len(cells) <= len(header):
        return cells
    # Rejoin only if a space follows each separator; otherwise the extra cell may be a caption.
    if columns.captions == [last_index] and all(
        cell[:1] == " " for cell in cells[last_index + 1 :]
    ):
        annotations.report_problem(_UNQUOTED_SEPARATOR, row.line, cells[columns.image])
        return [*cells[:last_index], separator.join(cells[last_index:])]
    detail = (
        f"expected {len(header)} cells, got {len(cells)}; put a caption that contains "
        f"{separator!r} in double quotes, and give every column a name"
    )
    annotations.report_problem(MALFORMED, row.line, detail)
    return None
