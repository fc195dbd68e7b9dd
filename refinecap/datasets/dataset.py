"""Load `data.root` into a list of images, each with a file, an id, a split and captions."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from refinecap.datasets.demo.generation import ensure_demo_dataset
from refinecap.datasets.fingerprints import UNRECORDED, Fingerprint
from refinecap.datasets.image_directory import get_image_directory
from refinecap.datasets.image_ids import get_basename
from refinecap.datasets.image_resolver import ImageResolver, is_contained_path
from refinecap.datasets.leakage import (
    Leakage,
    count_leakage,
    match_images,
    read_pretrained_fingerprints,
)
from refinecap.datasets.manifest import SPLITS, CaptionedImage, ImageFile, Split
from refinecap.datasets.markers import strip_sequence_markers
from refinecap.datasets.perceptual_hashes import compute_cached_perceptual_hashes, format_exact_hash
from refinecap.datasets.problems import ProblemKind, Problems
from refinecap.datasets.readers.annotations import (
    AnnotationEntry,
    assign_ids,
    check_caption_counts,
    disable_gc,
)
from refinecap.datasets.readers.columns import ColumnNames
from refinecap.datasets.readers.discovery import (
    assign_splits_from_directories,
    find_sibling_split_files,
    read_annotations,
)
from refinecap.datasets.splits import assign_splits, check_splits, find_missing_splits
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.params import DataParams

_MAX_MISSING_FRACTION = 0.01

HashFunction = Callable[[Sequence[Path], Sequence[str]], list[str]]
"""Maps image paths and their digests to perceptual hashes, with "" for an unreadable file."""

_UNCAPTIONED = ProblemKind("images with no captions", "They are excluded.")
_UNCAPTIONED_TEST = ProblemKind("test images with no captions", "They are decoded but not scored.")
_UNANNOTATED = ProblemKind("image files not in the annotations", "They are excluded.")
_NO_SPLIT = ProblemKind("images in none of the dataset's three splits", "They are excluded.")
_SIBLING_SPLIT_FILES = ProblemKind(
    "annotation files of other splits in the same directory",
    "To read them too, set data.root to that directory.",
)
_MISSING_EXCLUDED = ProblemKind("missing images", "They are excluded.")
_MISSING_FATAL = ProblemKind(
    "missing images",
    "Restore them, remove their entries, or set data.images to their directory. Only imported "
    "features (extract.source: file) need no images.",
    is_fatal=True,
)
_SPLIT_CONFLICT = ProblemKind(
    "images listed in two splits", "Assign each image to one split.", is_fatal=True
)


@dataclass(frozen=True)
class Dataset:
    format: str
    sources: list[Path]
    image_directory: Path
    images: list[ImageFile]
    captions: list[CaptionedImage]
    """Parallel to `images`."""
    source_locations: list[tuple[Path, int | str]]
    """Annotation file and location of each image's first occurrence."""
    existing_files: set[str]
    duplicate_count: int
    """Number of images whose content duplicates an earlier image."""
    generated_splits: list[Split]
    """Splits that the annotations do not define."""
    problems: Problems
    training_fingerprints: list[Fingerprint]
    leakage: Leakage

    def count_by_split(self) -> tuple[Counter[str], Counter[str]]:
        """Return the image counts and the caption counts."""
        image_counts: Counter[str] = Counter()
        caption_counts: Counter[str] = Counter()
        for image in self.captions:
            image_counts[image.split] += 1
            caption_counts[image.split] += len(image.captions)
        return image_counts, caption_counts

    def format_summary(self) -> str:
        image_counts, caption_counts = self.count_by_split()
        generated = self.generated_splits
        lines = [f"Format: {self.format}"]
        lines += [f"Read: {source}" for source in self.sources[:10]]
        lines.append(f"Found {len(self.images):,} images and {caption_counts.total():,} captions:")
        for split in SPLITS:
            origin = "assigned by a seeded hash" if split in generated else "from the dataset"
            if split == "train" and split in generated:
                origin = "remaining images"
            elif split == "train" and generated:
                origin += f", excluding images moved to {' and '.join(generated)}"
            counts = f"{image_counts[split]:>9,} images {caption_counts[split]:>10,} captions"
            lines.append(f"  {split:<5} {counts}  ({origin})")
        lines += [f"Leakage: {warning}" for warning in self.leakage.format_warnings()]
        return "\n".join(lines)


def read_dataset(
    data: DataParams,
    compute_digests: Callable[[Sequence[Path]], list[str]],
    needs_images: bool = True,
    compute_perceptual_hashes: HashFunction = compute_cached_perceptual_hashes,
    start_from: str | None = None,
) -> Dataset:
    """Load the dataset. Problems are collected in `Dataset.problems`, for the caller to raise."""
    pretrained = read_pretrained_fingerprints(start_from)
    root = ensure_demo_dataset(data) if data.root is None else resolve_project_path(data.root)
    image_directory = get_image_directory(data)
    if not root.exists():
        raise UserError(f"data.root is {data.root}, but no directory or file exists at {root}.")
    if data.root is not None and data.images and not image_directory.is_dir():
        raise UserError(
            f"data.images is {data.images}, but no directory exists at {image_directory}."
        )
    with disable_gc():
        annotations = read_annotations(root, ColumnNames(data.image_column, data.caption_columns))
        problems = annotations.problems
        resolver = ImageResolver(image_directory, annotations.entries, problems)
        files = {entry: resolver.resolve_entry(entry) for entry in annotations.entries}
        assign_splits_from_directories(files)
        for path in find_sibling_split_files(root) if root.is_file() else ():
            problems.add(_SIBLING_SPLIT_FILES, path)
        annotated_files = set(filter(None, files.values()))
        for file in resolver.list_unannotated_images(annotated_files, recursive=root.is_dir()):
            problems.add(_UNANNOTATED, image_directory / file)
        entries = _merge_entries(files, problems)
        for entry in entries:
            entry.captions = list(filter(None, map(strip_sequence_markers, entry.captions)))
        check_caption_counts(entries, problems)
        assign_ids(entries, problems)
        entries = _drop_unusable_entries(entries, problems)
        if needs_images:
            missing = [e for e in entries if not files[e] and e not in resolver.rejected_entries]
            entries = _drop_missing_images(entries, missing, problems)
        paths = {entry: files[entry] or _sanitize_path(entry.file) for entry in entries}
        entries.sort(key=lambda entry: (paths[entry], str(entry.id)))
        existing_files = {paths[entry] for entry in entries if files[entry]}

        to_hash = sorted(existing_files) if needs_images or find_missing_splits(entries) else []
        image_paths = [image_directory / file for file in to_hash]
        file_digests = compute_digests(image_paths)
        digests = dict(zip(to_hash, file_digests, strict=True))
        hashes = {file: digest and format_exact_hash(digest) for file, digest in digests.items()}
        if data.root is not None and to_hash:  # the demo's scenes have no near-duplicates
            perceptual_hashes = compute_perceptual_hashes(image_paths, file_digests)
            hashes.update(row for row in zip(to_hash, perceptual_hashes, strict=True) if row[1])
        fingerprints = {
            e: Fingerprint.build(e.id, get_basename(e.file), hashes.get(paths[e], ""))
            for e in entries
        }
        file_keys = {e: digests.get(paths[e]) or files[e] or str(e.id) for e in entries}
        content_keys, pretrained_keys = match_images(fingerprints, file_keys, pretrained)
        generated_splits = assign_splits(entries, content_keys, data, pretrained_keys)
        check_splits(entries, content_keys, root, problems, pretrained_keys)
        if not needs_images:
            digests = {}  # the manifest must not depend on whether the image files exist
        return Dataset(
            annotations.format,
            annotations.sources,
            image_directory,
            [ImageFile(e.id, paths[e], digests.get(paths[e])) for e in entries],
            [CaptionedImage(e.id, cast(Split, e.split), tuple(e.captions)) for e in entries],
            [(entry.source, entry.location) for entry in entries],
            existing_files,
            len(entries) - len(set(content_keys.values())),
            generated_splits,
            problems,
            [fingerprints[entry] for entry in entries if entry.split == "train"],
            count_leakage(content_keys, None if UNRECORDED in pretrained else pretrained_keys),
        )


def _merge_entries(
    files: dict[AnnotationEntry, str | None], problems: Problems
) -> list[AnnotationEntry]:
    """Merge entries that have the same id and resolve to the same file."""
    merged: dict[tuple[object, ...], AnnotationEntry] = {}
    directories = {source: source.parent for source in {entry.source for entry in files}}
    for entry, file in files.items():
        file_key = file or (entry.file, directories[entry.source])
        first = merged.setdefault((str(entry.id), file_key), entry)
        if first is entry:
            continue
        if first.split and entry.split and first.split != entry.split:
            detail = f"{entry.file} is in {first.split} and in {entry.split}"
            problems.add(_SPLIT_CONFLICT, entry.source, entry.location, detail)
        first.file = min(first.file, entry.file)  # independent of row order
        first.split = first.split or entry.split
        first.captions += entry.captions
    return list(merged.values())


def _drop_unusable_entries(
    entries: Sequence[AnnotationEntry], problems: Problems
) -> list[AnnotationEntry]:
    """Report and drop entries that are usable for neither training nor decoding."""
    can_train = any(e.captions and e.split != "test" for e in entries)
    usable = []
    for entry in entries:
        is_decoded = entry.split == "test" and can_train
        if entry.captions or is_decoded:
            usable.append(entry)
        if not entry.captions:
            kind = _UNCAPTIONED_TEST if is_decoded else _UNCAPTIONED
            problems.add(kind, entry.source, entry.location, entry.file)
    if find_missing_splits(usable):
        return usable
    for entry in usable:
        if entry.split is None:
            problems.add(_NO_SPLIT, entry.source, entry.location, entry.file)
    return [entry for entry in usable if entry.split]


def _drop_missing_images(
    entries: list[AnnotationEntry], missing: Sequence[AnnotationEntry], problems: Problems
) -> list[AnnotationEntry]:
    """Drop `missing` entries if they are at most _MAX_MISSING_FRACTION of `entries`.

    A missing image of a predefined val or test split is always fatal: it would change the scores.
    """
    is_within_limit = len(missing) <= _MAX_MISSING_FRACTION * len(entries)
    dropped = {entry for entry in missing if is_within_limit and entry.split in (None, "train")}
    for entry in missing:
        kind = _MISSING_EXCLUDED if entry in dropped else _MISSING_FATAL
        problems.add(kind, entry.source, entry.location, entry.file)
    return [entry for entry in entries if entry not in dropped]


def _sanitize_path(file: str) -> str:
    """Return a manifest path for an unresolved image that cannot escape the image directory."""
    return file if is_contained_path(file) else get_basename(file).replace("..", "_") or "_"
