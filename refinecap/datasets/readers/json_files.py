"""JSON annotation readers: COCO, Karpathy, the RefineCap manifest, and record lists."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refinecap.datasets.manifest import CAPTIONS_FORMAT, ImageId
from refinecap.datasets.problems import ProblemKind
from refinecap.datasets.readers.annotations import (
    MALFORMED,
    AnnotationEntry,
    Annotations,
    NotCaptionsError,
    build_encoding_error,
    read_bytes,
    read_lines,
)
from refinecap.datasets.readers.columns import ColumnNames, detect_columns, read_rows
from refinecap.errors import UserError

MANIFEST_FORMAT_NAME = "RefineCap manifest"
RESULTS_FORMAT_NAME = "COCO results"

_FLAGGED_CAPTION = ProblemKind(
    "captions marked is_rejected or is_precanned", "They are excluded, as in the VizWiz API."
)
_UNKNOWN_IMAGE_ID = ProblemKind(
    "captions with an unknown image_id",
    'Add each image under "images", or remove its captions.',
    is_fatal=True,
)


def read_json(path: Path, names: ColumnNames) -> Annotations:
    try:
        content = json.loads(read_bytes(path), object_hook=_drop_tokens)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno > 1 and error.colno == 1:
            return read_json_lines(path, names)  # `datasets` and pandas save JSON lines as .json
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: invalid JSON "
            f"({error.msg}). Correct the file, or download it again if it is truncated."
        ) from error
    except UnicodeDecodeError as error:
        raise build_encoding_error(path, error) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}. Correct the file.") from error
    if isinstance(content, list):
        annotations = Annotations("JSON records", [path])
        return _read_records(annotations, list(_iter_objects(annotations, content, "")), names)
    if isinstance(content, dict):
        images = _get_list(content, "images")
        if content.get("format") == f"refinecap-{CAPTIONS_FORMAT.name}":
            CAPTIONS_FORMAT.validate_header(path, content)
            return _read_manifest(Annotations(MANIFEST_FORMAT_NAME, [path]), images)
        if _has_item_with_key(images, "sentences"):
            return _read_karpathy(Annotations("Karpathy JSON", [path]), images)
        records = _get_list(content, "annotations")
        if _has_item_with_key(records, "caption") or (
            not records and _has_item_with_key(images, "file_name")
        ):
            return _read_coco(Annotations("COCO JSON", [path]), images, records)
    raise NotCaptionsError(
        f'{path} contains no captions: it has neither "annotations" with a "caption" (COCO) nor '
        '"images" with "sentences" (Karpathy).'
    )


def read_json_lines(path: Path, names: ColumnNames) -> Annotations:
    annotations = Annotations("JSON lines", [path])
    records: list[tuple[int | str, dict[str, Any]]] = []
    for line_number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        if isinstance(record, dict):
            records.append((line_number, record))
        else:
            annotations.report_problem(
                MALFORMED, line_number, "expected one valid JSON object on this line"
            )
    if not records:
        raise UserError(f"{path} has no line that is a JSON object. Write one object per line.")
    return _read_records(annotations, records, names)


def _read_records(
    annotations: Annotations, records: list[tuple[int | str, dict[str, Any]]], names: ColumnNames
) -> Annotations:
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if sorted(header) == ["caption", "image_id"]:
        annotations.format = RESULTS_FORMAT_NAME
    sample_rows = [[record.get(key) for key in header] for _, record in records[:100]]
    columns = detect_columns(annotations, header, sample_rows, names)
    used_keys = {index: header[index] for index in columns.used_indices}
    rows = (
        (location, {i: record.get(key) for i, key in used_keys.items()})
        for location, record in records
    )
    read_rows(annotations, columns, rows)
    return annotations


def _read_coco(annotations: Annotations, images: list[Any], records: list[Any]) -> Annotations:
    entries_by_id: dict[str, AnnotationEntry] = {}
    for location, image in _iter_objects(annotations, images, "images"):
        image_id = _parse_id(image.get("id"))
        name = image.get("file_name") or image.get("filename") or str(image_id)
        if image_id == "" or not isinstance(name, str):
            annotations.report_problem(
                MALFORMED, location, 'an image needs an "id" and a "file_name"'
            )
            continue
        entry = annotations.add_image(name, location, image.get("split"), image_id)
        first = entries_by_id.setdefault(str(image_id), entry)
        if first is not entry:
            annotations.entries.pop()
            if (first.file, first.split) != (entry.file, entry.split):
                annotations.report_problem(
                    MALFORMED, location, f"id {image_id} is already used by {first.file}"
                )
    for location, record in _iter_objects(annotations, records, "annotations"):
        image_id = _parse_id(record.get("image_id"))
        if image_id == "" or "caption" not in record:
            annotations.report_problem(
                MALFORMED, location, 'an annotation needs an "image_id" and a "caption"'
            )
            continue
        key = str(image_id)
        if not images and key not in entries_by_id:  # reference files often omit "images"
            entries_by_id[key] = annotations.add_image(key, location, None, image_id)
        if key not in entries_by_id:
            annotations.report_problem(_UNKNOWN_IMAGE_ID, location, f"image_id {image_id}")
        elif record.get("is_rejected") or record.get("is_precanned"):
            annotations.report_problem(_FLAGGED_CAPTION, location, entries_by_id[key].file)
        else:
            annotations.add_caption(entries_by_id[key], record["caption"], location)
    return annotations


def _read_karpathy(annotations: Annotations, images: list[Any]) -> Annotations:
    for location, image in _iter_objects(annotations, images, "images"):
        name, directory = image.get("filename"), image.get("filepath") or ""
        sentences = image.get("sentences", [])
        if not (name and isinstance(name, str) and isinstance(sentences, list)):
            annotations.report_problem(
                MALFORMED, location, 'an image needs a "filename" and a list of "sentences"'
            )
            continue
        # `imgid` is only a row number, so the id falls back to the file name without `cocoid`.
        image_id = _parse_id(image.get("cocoid"))
        path = f"{directory}/{name}" if directory else name
        entry = annotations.add_image(path, location, image.get("split"), image_id)
        for sentence in sentences:
            annotations.add_caption(entry, _get_sentence_text(sentence), location)
    return annotations


def _read_manifest(annotations: Annotations, images: list[Any]) -> Annotations:
    for location, image in _iter_objects(annotations, images, "images"):
        image_id, captions = _parse_id(image.get("id")), image.get("captions")
        if image_id == "" or not isinstance(captions, list):
            raise CAPTIONS_FORMAT.build_corruption_error(
                annotations.sources[0], f"{location} is missing its id or captions"
            )
        entry = annotations.add_image(str(image_id), location, image.get("split"), image_id)
        for caption in captions:
            annotations.add_caption(entry, caption, location)
    return annotations


def _get_sentence_text(sentence: Any) -> object:
    if not isinstance(sentence, dict):
        return sentence
    tokens = sentence.get("tokens")
    return " ".join(map(str, tokens)) if isinstance(tokens, list) else sentence.get("raw", sentence)


def _drop_tokens(item: dict[str, Any]) -> dict[str, Any]:
    """Discard Karpathy's "tokens" when "raw" is present; they would dominate memory use."""
    if "raw" in item:
        item.pop("tokens", None)
    return item


def _parse_id(value: object) -> ImageId:
    if isinstance(value, float) and value.is_integer():  # pandas upcasts int columns with NaN
        return int(value)
    return value if isinstance(value, int | str) and not isinstance(value, bool) else ""


def _get_list(content: dict[str, Any], key: str) -> list[Any]:
    items = content.get(key)
    return items if isinstance(items, list) else []


def _has_item_with_key(items: list[Any], key: str) -> bool:
    return any(isinstance(item, dict) and key in item for item in items)


def _iter_objects(
    annotations: Annotations, items: list[Any], name: str
) -> Iterator[tuple[int | str, dict[str, Any]]]:
    for index, item in enumerate(items):
        if isinstance(item, dict):
            yield f"{name}[{index}]", item
        else:
            annotations.report_problem(MALFORMED, f"{name}[{index}]", "expected a JSON object")
