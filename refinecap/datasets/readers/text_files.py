"""Plain-text readers: Flickr8k's token file, split lists, and per-image sidecar files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from refinecap.datasets.image_ids import (
    fold_case,
    get_basename,
    is_image_name,
    normalize_name,
    strip_image_suffix,
)
from refinecap.datasets.readers.annotations import (
    MALFORMED,
    SKIPPED_LINE,
    SPLIT_ALIASES,
    AnnotationEntry,
    Annotations,
    read_lines,
)
from refinecap.errors import UserError

TOKEN_FORMAT_NAME = "Flickr token file"
SPLIT_LIST_PATTERN = re.compile(r"(train|dev|val|test)_?images\.txt$", re.IGNORECASE)
# Re-saving the file from a spreadsheet may change the separator, and add quotes and columns.
_TOKEN_LINE = re.compile(r'"?([^\t]+?)#\d+"?(?:([\s,;|])(.*))?', re.DOTALL)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_SAMPLE_LINE_COUNT = 20


def is_token_file(lines: Iterable[str]) -> bool:
    for index, line in enumerate(filter(str.strip, lines)):
        match = _TOKEN_LINE.fullmatch(line.strip())
        if match and is_image_name(match[1]) and not re.search(r"[,;|]", match[1]):
            return True
        if index == _SAMPLE_LINE_COUNT:
            break
    return False


def read_token_file(path: Path, lines: Sequence[str]) -> Annotations:
    annotations = Annotations(TOKEN_FORMAT_NAME, [path])
    entries: dict[str, AnnotationEntry] = {}
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        match = _TOKEN_LINE.fullmatch(line)
        if match and "\t" in (match[3] or "").strip():
            annotations.report_problem(
                MALFORMED, line_number, "a token file has two columns; remove the second tab"
            )
        elif match:
            if match[1] not in entries:
                entries[match[1]] = annotations.add_image(match[1], line_number)
            annotations.add_caption(
                entries[match[1]], _unquote_caption(match[2], match[3]), line_number
            )
        elif not line.strip(",;|"):
            continue
        elif line.startswith("#") or (not entries and not is_image_name(line.split()[0])):
            annotations.report_problem(SKIPPED_LINE, line_number, line)
        else:
            annotations.report_problem(
                MALFORMED, line_number, f"expected `name.jpg#0<TAB>caption`, got: {line}"
            )
    return annotations


def _unquote_caption(separator: str | None, text: str | None) -> str:
    """Remove CSV quoting. Flickr8k's literal quotes are padded with spaces, and are preserved."""
    text = (text or "").rstrip(separator).strip()
    quoted = _QUOTED_CELL.fullmatch(text)
    if quoted and ('""' in quoted[1] or quoted[1] == quoted[1].strip()):
        return quoted[1].replace('""', '"')
    return text


def apply_split_lists(annotations: Annotations, paths: Iterable[Path]) -> None:
    """Assign splits from image lists such as Flickr_8k.trainImages.txt or train.txt."""
    entries_by_name: dict[str, list[AnnotationEntry]] = {}
    for entry in annotations.entries:
        file = fold_case(entry.file)
        for key in {
            file,
            strip_image_suffix(file),
            get_basename(file),
            strip_image_suffix(get_basename(file)),
        }:
            entries_by_name.setdefault(key, []).append(entry)
    for path in paths:
        annotations.sources.append(path)
        match = SPLIT_LIST_PATTERN.search(path.name)
        split = SPLIT_ALIASES[(match[1] if match else path.stem).lower()]
        for line_number, line in enumerate(map(str.strip, read_lines(path)), start=1):
            name = normalize_name(line.strip('",;'))
            key = (
                fold_case(name)
                if fold_case(name) in entries_by_name
                else fold_case(get_basename(name))
            )
            if key in entries_by_name and entries_by_name[key][0].split in (None, split):
                for entry in entries_by_name[key]:
                    entry.split = split
            elif key in entries_by_name or is_image_name(name):
                # The image has no captions or is in two lists; later validation reports both.
                annotations.entries.append(AnnotationEntry(name, path, line_number, split))
            elif line:
                annotations.problems.add(SKIPPED_LINE, path, line_number, line)


def read_sidecar_files(root: Path, pairs: Iterable[tuple[str, str]]) -> Annotations:
    """`pairs` contains (image path, caption file path) tuples, relative to `root`."""
    annotations = Annotations("sidecar files", [root])
    for image, caption_file in pairs:
        sidecar = Annotations(
            annotations.format, [root / caption_file], annotations.entries, annotations.problems
        )
        entry = sidecar.add_image(image, "")
        try:
            lines = read_lines(root / caption_file)
        except UserError as error:
            sidecar.report_problem(
                MALFORMED, detail=str(error).removeprefix(str(root / caption_file)).lstrip(", ")
            )
            continue
        for line_number, line in enumerate(lines, start=1):
            if line.strip():
                sidecar.add_caption(entry, line, line_number)
    return annotations
