"""Read result files (candidate captions), and match them to references by image id."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from refinecap.console import log_message
from refinecap.datasets.image_ids import get_basename, index_unique_keys, normalize_name
from refinecap.datasets.manifest import ImageId
from refinecap.datasets.readers.annotations import (
    MAX_CAPTION_CHARACTERS,
    SPLIT_ALIASES,
    build_encoding_error,
    normalize_caption,
    read_bytes,
    read_lines,
)
from refinecap.datasets.references import read_references
from refinecap.errors import UserError

_ID_KEYS = ("image_id", "image", "file_name", "filename", "id")
_JSON_LINES_PREFIX = re.compile(rb"[^[{]{0,10}\{[^\n]*\}\s*\n\{")  # pandas saves these as .json
_FORMAT_HINT = 'Write a list of {"image_id": ..., "caption": "..."}, the COCO results format.'


class ReferenceImage(Protocol):
    """An image with reference captions, from an annotation file or the manifest."""

    @property
    def id(self) -> ImageId: ...
    @property
    def split(self) -> str | None: ...
    @property
    def captions(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Results:
    source: str
    """Label used in error messages."""
    captions: list[tuple[str, str]]
    """(image id as str, caption) pairs, in file order."""


@dataclass(frozen=True)
class MatchedResults:
    """Parallel lists over the images that have references, in reference order."""

    ids: list[ImageId]
    references: list[Sequence[str]]
    captions: list[str]


def read_results(path: Path) -> Results:
    """Read COCO results, other JSON, or any table of images and captions."""
    if path.suffix.lower() == ".json":
        data = read_bytes(path)
        if not _JSON_LINES_PREFIX.match(data):
            return parse_results(str(path), data)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _build_results(str(path), list(_iter_json_lines(path)))
    images = read_references(path)
    return Results(str(path), [(str(i.id), text) for i in images for text in i.captions or [""]])


def parse_results(source: str, data: bytes) -> Results:
    try:
        content = json.loads(data)
    except UnicodeDecodeError as error:
        raise build_encoding_error(source, error) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON: {error}. {_FORMAT_HINT}") from error
    if isinstance(content, dict):
        if "caption" in content:
            content = [content]
        elif "annotations" in content:
            content = content["annotations"]
        else:  # an id-to-caption mapping; parse it as pairs to preserve duplicate ids
            pairs = json.loads(data, object_pairs_hook=tuple)
            content = [{"image_id": name, "caption": caption} for name, caption in pairs]
    return _build_results(source, content)


def _iter_json_lines(path: Path) -> Iterator[Any]:
    for line_number, line in enumerate(read_lines(path), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line_number}: invalid JSON. Write one "
                '{"image_id": ..., "caption": "..."} per line.'
            ) from error


def _build_results(source: str, records: object) -> Results:
    if not isinstance(records, list) or not records:
        raise UserError(f"{source} contains no captions. {_FORMAT_HINT}")
    return Results(source, list(_iter_caption_pairs(source, records)))


def _iter_caption_pairs(source: str, records: list[Any]) -> Iterator[tuple[str, str]]:
    for entry_number, record in enumerate(records, 1):
        fields = {k.strip().lower(): v for k, v in record.items()} if type(record) is dict else {}
        name = next((fields[key] for key in _ID_KEYS if key in fields), None)
        if isinstance(name, float) and name.is_integer():
            name = int(name)
        if type(name) not in (int, str):
            raise UserError(f"{source}, entry {entry_number}: missing image id. {_FORMAT_HINT}")
        caption = fields.get("caption")
        # pycocoevalcap's input format wraps each caption in a single-element list.
        for text in caption if isinstance(caption, list) and caption else [caption]:
            if not isinstance(text, str):
                raise UserError(
                    f"{source}, entry {entry_number}: image {name} has no caption. {_FORMAT_HINT}"
                )
            if len(text) > MAX_CAPTION_CHARACTERS:
                raise UserError(
                    f"{source}, entry {entry_number}: the caption of {name} has {len(text):,} "
                    f"characters. Shorten it to {MAX_CAPTION_CHARACTERS:,} or fewer."
                )
            yield str(name).strip(), normalize_caption(text)


def match_results(
    results: Results, images: Sequence[ReferenceImage], split: str | None = None
) -> MatchedResults:
    """Match `results` one-to-one to the images of `split`, which is inferred if None."""
    rows = _resolve_rows(results, images)
    caption_counts = Counter(rows)
    expected_rows, scope = _select_expected_rows(images, set(caption_counts), split)
    missing = [
        images[row].id
        for row in expected_rows
        if row not in caption_counts and images[row].captions
    ]
    expected_set = set(expected_rows)
    names_by_row = dict(zip(rows, (name for name, _ in results.captions), strict=True))
    problems: dict[str, Sequence[object]] = {
        "missing (no caption)": missing,
        f"extra (not in {scope})": [
            name for row, name in names_by_row.items() if row not in expected_set
        ],
        "duplicate (more than one caption)": [
            names_by_row[row] for row in caption_counts if caption_counts[row] > 1
        ],
    }
    if any(problems.values()):
        lines = [f"  {len(v):,} {kind}: {_format_examples(v)}" for kind, v in problems.items() if v]
        raise UserError(
            f"{results.source} needs exactly one caption for each image of {scope}, which has "
            f"{len(expected_rows):,}:\n" + "\n".join(lines) + "\nCorrect the captions, or pass "
            "the references (and --split) that they were generated for. A run's generated splits "
            "are in its data/manifest/captions.json."
        )
    scored_rows = [row for row in expected_rows if images[row].captions]
    if not scored_rows:
        raise UserError(f"{results.source} cannot be scored: no image of {scope} has a reference.")
    if excluded_count := len(caption_counts) - len(scored_rows):
        log_message(f"Images with no reference, excluded from the scores: {excluded_count:,}.")
    captions_by_row = dict(zip(rows, (caption for _, caption in results.captions), strict=True))
    return MatchedResults(
        [images[row].id for row in scored_rows],
        [images[row].captions for row in scored_rows],
        [captions_by_row[row] for row in scored_rows],
    )


def _resolve_rows(results: Results, images: Sequence[ReferenceImage]) -> list[int | str]:
    """Return each caption's index in `images`, by id, else by file; or its name if unmatched."""
    rows_by_key = {str(image.id): row for row, image in enumerate(images)}
    names = [name for name, _ in results.captions]
    if all(name in rows_by_key for name in names):
        return [rows_by_key[name] for name in names]
    files = [getattr(image, "file", str(image.id)) for image in images]
    for aliases in (files, list(map(get_basename, files))):
        rows_by_key = index_unique_keys(aliases) | rows_by_key
    lookup_keys = (
        (name, normalize_name(name), get_basename(normalize_name(name))) for name in names
    )
    return [
        next((rows_by_key[key] for key in keys if key in rows_by_key), keys[0])
        for keys in lookup_keys
    ]


def _select_expected_rows(
    images: Sequence[ReferenceImage], result_rows: set[int | str], split: str | None
) -> tuple[list[int], str]:
    """Return the indices of the images to score, and a label for error messages."""
    splits: dict[str | None, list[int]] = {}
    for row, image in enumerate(images):
        splits.setdefault(image.split, []).append(row)
    if split is not None:
        name = SPLIT_ALIASES.get(split.strip().lower(), split)
        if name not in splits:
            available = ", ".join(filter(None, splits)) or "none"
            raise UserError(
                f"The references have no {split} split (their splits: {available}). "
                "Change --split, or omit it."
            )
        return splits[name], f"the references' {name} split"
    candidates = [(list(range(len(images))), "the references")]
    candidates += [(rows, f"the references' {name} split") for name, rows in splits.items() if name]

    def count_mismatches(candidate: tuple[list[int], str]) -> int:
        required = {row for row in candidate[0] if images[row].captions}
        return len(result_rows.difference(candidate[0])) + len(required - result_rows)

    return min(candidates, key=count_mismatches)


def _format_examples(names: Sequence[object]) -> str:
    return ", ".join(str(name)[:80] for name in names[:3]) + (", ..." if len(names) > 3 else "")
