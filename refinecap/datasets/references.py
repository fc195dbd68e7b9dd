"""Load reference captions for scoring from any dataset format, without the image files."""

from pathlib import Path

from refinecap.console import log_message
from refinecap.datasets.readers.annotations import AnnotationEntry, assign_ids, check_caption_counts
from refinecap.datasets.readers.columns import ColumnNames
from refinecap.datasets.readers.discovery import read_annotations


def read_references(path: Path) -> list[AnnotationEntry]:
    """Return one entry per image, in file order. An entry's `captions` may be empty."""
    annotations = read_annotations(path, ColumnNames())
    merged: dict[tuple[object, ...], AnnotationEntry] = {}
    for entry in annotations.entries:
        first = merged.setdefault((entry.id, entry.file, entry.split, entry.source), entry)
        if first is not entry:
            first.captions += entry.captions
    entries = list(merged.values())
    check_caption_counts(entries, annotations.problems)
    assign_ids(entries, annotations.problems)
    annotations.problems.raise_if_fatal()
    if annotations.problems.items:
        log_message(annotations.problems.format_report(max_examples=3))
    return entries
