"""Column detection and row parsing, for tables and for JSON records."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from refinecap.datasets.image_ids import is_image_name
from refinecap.datasets.manifest import ImageId
from refinecap.datasets.problems import ProblemKind
from refinecap.datasets.readers.annotations import (
    MALFORMED,
    SPLIT_ALIASES,
    AnnotationEntry,
    Annotations,
    NotCaptionsError,
)
from refinecap.errors import UserError

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)s?(file)?(name|path)?|file(name|path)?|path")
_ID_COLUMN = re.compile(r"(image|img|photo|coco)id")
_CAPTION_COLUMN = re.compile(
    r"(caption|text|description|sentence|reference|comment|raw|alttext)s?\d*"
)
_SPLIT_COLUMN = re.compile(r"split|set|subset|partition")
_STRING_LITERAL = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_LIST_ITEMS = rf"\s*+(?:(?:{_STRING_LITERAL}|None|nan|null)\s*+,?\s*+)*+"
_LIST_REPR = re.compile(rf"\[{_LIST_ITEMS}\]|\({_STRING_LITERAL},{_LIST_ITEMS}\)", re.DOTALL)
_NULL_VALUES = frozenset({"NA", "N/A", "#N/A", "NaN", "nan", "None", "NULL", "null"})
"""Null markers written by R, spreadsheets, pandas and databases."""

_INFERRED_CAPTION_COLUMN = ProblemKind(
    "captions read from the only free-text column", "Set data.caption_columns to override."
)
_IGNORED_TEXT_COLUMN = ProblemKind(
    "ignored free-text columns", "List any caption columns in data.caption_columns."
)
_MULTIPLE_IDS = ProblemKind(
    "images with more than one id", "Each is treated as one image, with its file name as id."
)


class ColumnNames(NamedTuple):
    """data.image_column and data.caption_columns."""

    image: str | None = None
    captions: Sequence[str] | None = None


class ColumnIndices(NamedTuple):
    image: int
    captions: list[int]
    split: int | None
    id: int | None

    @property
    def used_indices(self) -> list[int]:
        return [i for i in (self.image, *self.captions, self.split, self.id) if i is not None]


def normalize_column_name(name: str) -> str:
    """Case-fold `name`, and remove its whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_image_column(name: str, names: ColumnNames) -> bool:
    if names.image:
        return normalize_column_name(name) == normalize_column_name(names.image)
    key = normalize_column_name(name)
    return bool(_IMAGE_COLUMN.fullmatch(key) or _ID_COLUMN.fullmatch(key))


def is_caption_column(name: str) -> bool:
    return bool(_CAPTION_COLUMN.fullmatch(normalize_column_name(name)))


def detect_columns(
    annotations: Annotations,
    header: Sequence[str],
    sample_rows: Sequence[Sequence[Any]],
    names: ColumnNames,
) -> ColumnIndices:
    """Select columns by `names`, else by `header`, else by the values in `sample_rows`."""
    path, keys = annotations.sources[0], [normalize_column_name(name) for name in header]
    values = [
        [row[i] for row in sample_rows if i < len(row) and row[i]] for i in range(len(header))
    ]

    def find_by_pattern(pattern: re.Pattern[str]) -> list[int]:
        return [index for index, key in enumerate(keys) if pattern.fullmatch(key)]

    def build_detection_error(role: str, parameter: str, candidates: Sequence[int]) -> UserError:
        candidate_names = ", ".join(
            repr(header[i]) for i in (candidates or range(len(header)))[:30]
        )
        return (UserError if candidates else NotCaptionsError)(
            f"{path}: cannot determine the {role} column among {candidate_names or 'none'}. "
            f"Set data.{parameter}."
        )

    def find_by_name(name: str, parameter: str) -> list[int]:
        if normalize_column_name(name) not in keys:
            raise NotCaptionsError(
                f"{path} has no column {name!r}, set in data.{parameter}. Its columns are "
                f"{', '.join(map(repr, header[:30]))}."
            )
        return [index for index, key in enumerate(keys) if key == normalize_column_name(name)]

    id_columns, split_named_columns = find_by_pattern(_ID_COLUMN), find_by_pattern(_SPLIT_COLUMN)
    if names.image:
        image_columns = find_by_name(names.image, "image_column")
    else:
        file_columns = [
            index for index, cells in enumerate(values) if _matches_majority(cells, _is_image_cell)
        ]
        image_named_columns = find_by_pattern(_IMAGE_COLUMN)
        image_columns = (
            sorted({*file_columns} & {*image_named_columns})
            or file_columns
            or image_named_columns
            or id_columns
        )
        if len(image_columns) > 1 and _are_equivalent_columns(image_columns, values):
            image_columns = [max(image_columns, key=lambda index: len(values[index][0]))]
    if len(image_columns) != 1:
        raise build_detection_error("image", "image_column", image_columns)

    remaining_columns = set(range(len(header))) - {
        *image_columns,
        *id_columns,
        *split_named_columns,
    }
    text_columns = sorted(
        index for index in remaining_columns if _matches_majority(values[index], _is_text_cell)
    )
    if names.captions:
        captions = [i for name in names.captions for i in find_by_name(name, "caption_columns")]
    else:
        captions = [
            index for index in find_by_pattern(_CAPTION_COLUMN) if index in remaining_columns
        ]
        name_prefixes = {re.sub(r"s?\d*$", "", keys[index]) for index in captions}
        if name_prefixes == {"caption", "comment"}:
            captions = [index for index in captions if keys[index].startswith("caption")]
        elif len(name_prefixes) > 1:
            raise build_detection_error("caption", "caption_columns", captions)
        if not captions:
            if len(text_columns) != 1:
                raise build_detection_error("caption", "caption_columns", text_columns)
            captions = text_columns
            annotations.report_problem(_INFERRED_CAPTION_COLUMN, detail=header[text_columns[0]])
        for index in sorted(set(text_columns) - set(captions)):
            annotations.report_problem(
                _IGNORED_TEXT_COLUMN, detail=header[index] or f"column {index + 1}"
            )
    # Check the values too: a column named "set" may be unrelated, and the header may be absent.
    split_valued_columns = [
        i
        for i, cells in enumerate(values)
        if _matches_majority(cells, _is_split_cell) and i != image_columns[0]
    ]
    split = [i for i in split_named_columns if keys[i] == "split"] or [
        i for i in split_valued_columns if i not in captions
    ]
    return ColumnIndices(
        image_columns[0],
        list(dict.fromkeys(captions)),
        _get_first_index(split),
        _get_first_index(id_columns),
    )


def read_rows(
    annotations: Annotations,
    columns: ColumnIndices,
    rows: Iterable[tuple[int | str, Mapping[int, Any]]],
) -> None:
    """Add `rows` to `annotations`, merging the rows of one image into one entry."""
    entries: dict[tuple[str, str], AnnotationEntry] = {}
    ids_by_entry: dict[AnnotationEntry, set[ImageId]] = defaultdict(set)
    for location, row in rows:
        name = row.get(columns.image)
        name = str(name) if type(name) is int else name
        if not isinstance(name, str) or not name.strip():
            annotations.report_problem(
                MALFORMED, location, "missing image name; repeat it on each row"
            )
            continue
        split = None if columns.split is None else row.get(columns.split)
        image_id = "" if columns.id is None else _parse_id_cell(row.get(columns.id))
        key = (name, str(split))
        if key not in entries:
            entries[key] = annotations.add_image(name, location, split)
        if image_id != "":
            ids_by_entry[entries[key]].add(image_id)
        texts = [text for index in columns.captions for text in _parse_caption_cell(row.get(index))]
        for text in texts or [""]:
            annotations.add_caption(entries[key], text, location)
    for entry, entry_ids in ids_by_entry.items():
        if len(entry_ids) == 1:
            entry.id = entry_ids.pop()
        else:  # the ids are row numbers; using them would separate one image's captions
            annotations.report_problem(_MULTIPLE_IDS, entry.location, entry.file)


def _parse_caption_cell(cell: Any) -> list[Any]:
    """Return the captions in `cell`. pandas serialises a list, tuple or array as its repr."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [] if cell is None or cell != cell else [cell]
    cell = cell.strip()
    if cell in _NULL_VALUES:
        return [""]
    if not (cell.startswith(("[", "(")) and _LIST_REPR.fullmatch(cell)):
        return [cell] if cell else []
    try:
        return list(json.loads(cell))
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(text) for text in re.findall(_STRING_LITERAL, cell, re.DOTALL)]
    except ValueError, SyntaxError:
        return [cell]


def _parse_id_cell(cell: Any) -> ImageId:
    text = "" if cell is None else str(cell).strip()
    if re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", text):
        return int(text.removesuffix(".0"))
    return "" if is_image_name(text) or text in _NULL_VALUES or not text.isprintable() else text


def _matches_majority(cells: Sequence[Any], predicate: Callable[[Any], bool]) -> bool:
    return 2 * sum(map(predicate, cells)) > len(cells)


def _is_image_cell(cell: Any) -> bool:
    return isinstance(cell, str) and is_image_name(cell.strip())


def _is_split_cell(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in SPLIT_ALIASES


def _is_text_cell(cell: Any) -> bool:
    text = cell[0] if isinstance(cell, list) else cell
    if not isinstance(text, str) or _is_image_cell(text) or not any(map(str.isalpha, text)):
        return False
    # Scripts from U+0E00 (Thai) upwards may have no spaces between words.
    return len(text.split()) > 1 or max(text) >= "\u0e00"


def _are_equivalent_columns(columns: Sequence[int], values: Sequence[Sequence[Any]]) -> bool:
    """Return True if all `columns` list the same images, for example by name and by path."""
    names = {tuple(re.split(r"[/\\]", str(cell))[-1] for cell in values[i]) for i in columns}
    return len(names) == 1 and all(
        _matches_majority(values[index], _is_image_cell) for index in columns
    )


def _get_first_index(indices: Sequence[int]) -> int | None:
    return indices[0] if indices else None
