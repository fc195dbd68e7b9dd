"""Find a dataset's annotation files, detect their format, and dispatch to a reader."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from refinecap.datasets.file_listing import list_files
from refinecap.datasets.image_ids import fold_case, get_basename, is_image_name, strip_image_suffix
from refinecap.datasets.manifest import Split
from refinecap.datasets.problems import ProblemKind, Problems
from refinecap.datasets.readers.annotations import (
    EVALUATION_ALIASES,
    MAX_CAPTION_CHARACTERS,
    SPLIT_ALIASES,
    AnnotationEntry,
    Annotations,
    NotCaptionsError,
    read_lines,
)
from refinecap.datasets.readers.columns import ColumnNames
from refinecap.datasets.readers.json_files import (
    MANIFEST_FORMAT_NAME,
    RESULTS_FORMAT_NAME,
    read_json,
    read_json_lines,
)
from refinecap.datasets.readers.tables import read_table
from refinecap.datasets.readers.text_files import (
    SPLIT_LIST_PATTERN,
    TOKEN_FORMAT_NAME,
    apply_split_lists,
    is_token_file,
    read_sidecar_files,
    read_token_file,
)
from refinecap.errors import UserError

_ANNOTATION_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".token")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".zip", ".gz", ".tar")
_KAGGLE_FILE_NAME = "captions.txt"
_AUXILIARY_FILES = re.compile(
    r"(instances|person_keypoints|stuff|panoptic)_|image_info_(test-dev|unlabeled)"
    r"|readme|licen[cs]e|flickr8k\.lemma|(expert|crowdflower)annotations",
    re.IGNORECASE,
)
"""Non-caption files distributed with COCO and Flickr8k. Never opened, since some are large."""
_SUPPORTED_FORMATS = "COCO or Karpathy JSON, a CSV or TSV table, JSON lines, or a Flickr token file"

_NO_CAPTIONS = ProblemKind("files with no captions", "They are skipped.")
_DUPLICATE_FILE = ProblemKind("duplicate annotation files", "They are skipped.")


def read_annotations(root: Path, names: ColumnNames) -> Annotations:
    if root.is_dir():
        annotations = _read_directory(root, names)
    elif root.is_file():
        annotations = _read_file(root, root.name, names)
        is_flickr8k = (
            annotations.format == TOKEN_FORMAT_NAME or root.name.lower() == _KAGGLE_FILE_NAME
        )
        if is_flickr8k and not any(entry.split for entry in annotations.entries):
            siblings = sorted(root.parent.iterdir())
            apply_split_lists(
                annotations, (path for path in siblings if SPLIT_LIST_PATTERN.search(path.name))
            )
    else:
        raise UserError(f"No directory or annotation file exists at {root}.")
    if not any(entry.captions for entry in annotations.entries):
        annotations.problems.raise_if_fatal()
        raise UserError(f"{root} contains no captions.")
    assign_splits_from_directories({entry: entry.file for entry in annotations.entries})
    return annotations


def assign_splits_from_directories(files: Mapping[AnnotationEntry, str | None]) -> None:
    """If no entry has a split, infer splits from directory names such as train/."""
    if not any(entry.split for entry in files):
        for entry, file in files.items():
            entry.split = _infer_split_from_directories(file or "")


def find_sibling_split_files(path: Path) -> list[Path]:
    """Return the siblings of `path` whose names differ from it only in the split name."""

    def strip_split_words(name: str) -> list[str]:
        return [word for word in _tokenize_name(name) if word not in SPLIT_ALIASES]

    split = _infer_split_from_path(path.name)
    siblings = sorted(path.parent.glob(f"*{path.suffix}")) if split else []
    matches = (
        other for other in siblings if strip_split_words(other.name) == strip_split_words(path.name)
    )
    return [other for other in matches if _infer_split_from_path(other.name) not in (split, None)]


def _read_file(path: Path, relative_path: str, names: ColumnNames) -> Annotations:
    """`relative_path` is relative to the dataset root, and is used to infer the split."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"Extract or export {path} first. Expected {_SUPPORTED_FORMATS}.")
    if is_image_name(path.name):
        raise UserError(f"{path} is a single image. Pass its directory, or {_SUPPORTED_FORMATS}.")
    if suffix == ".json":
        annotations = read_json(path, names)
    elif suffix in (".jsonl", ".ndjson"):
        annotations = read_json_lines(path, names)
    else:
        lines = read_lines(path)
        annotations = (
            read_token_file(path, lines) if is_token_file(lines) else read_table(path, lines, names)
        )
    if not any(entry.split for entry in annotations.entries):
        split = _infer_split_from_path(relative_path)
        for entry in annotations.entries:
            entry.split = split
    return annotations


def _read_directory(root: Path, names: ColumnNames) -> Annotations:
    files = list_files(root)
    images = [file for file in files if is_image_name(file)]
    annotation_files = {
        fold_case(file): file for file in files if file.lower().endswith(_ANNOTATION_SUFFIXES)
    }
    sidecar_pairs = []
    sidecars: set[str] = set()
    for image in images:
        keys = [fold_case(f"{name}.txt") for name in (image, strip_image_suffix(image))]
        sidecar_pairs += [
            (image, annotation_files[key]) for key in keys if key in annotation_files
        ][:1]
        sidecars.update((*keys, fold_case(f"{strip_image_suffix(image)}.json")))

    skipped, errors = Problems(), []
    split_lists = [root / file for file in files if SPLIT_LIST_PATTERN.search(file)]
    parts: dict[str, list[Annotations]] = defaultdict(list)
    candidates = [read_sidecar_files(root, sidecar_pairs)] if sidecar_pairs else []
    for file in files:
        path, name = root / file, get_basename(file)
        if fold_case(file) not in annotation_files or fold_case(file) in sidecars:
            continue
        if (
            _AUXILIARY_FILES.match(name)
            or SPLIT_LIST_PATTERN.search(name)
            or _is_feature_file(path)
        ):
            continue
        try:
            annotations = _read_file(path, file, names)
        except UserError as error:
            if path.stem.lower() in SPLIT_ALIASES and path.suffix.lower() == ".txt":
                if isinstance(error, NotCaptionsError):
                    split_lists.append(path)
                else:
                    errors.append(str(error))
            elif isinstance(error, NotCaptionsError) or _is_unrelated_text_file(path):
                skipped.add(
                    _NO_CAPTIONS, path, detail=str(error).removeprefix(str(path)).lstrip(":, ")
                )
            else:
                errors.append(str(error))
            continue
        splits = {entry.split for entry in annotations.entries}
        if annotations.format in (MANIFEST_FORMAT_NAME, RESULTS_FORMAT_NAME) or not (
            splits or annotations.problems.has_fatal
        ):
            skipped.add(_NO_CAPTIONS, path)
        elif name.lower().startswith("metadata.") and name != file:
            parts[str(path.parent)].append(annotations)
        elif splits == {split := _infer_split_from_path(file)} and split:
            # eval.csv and test.csv are two parts of test, and not two versions of it.
            is_evaluation = not set(_tokenize_name(file)).isdisjoint(EVALUATION_ALIASES)
            parts[f"{split} evaluation" if is_evaluation else split].append(annotations)
        else:
            candidates.append(annotations)
    if errors:
        raise UserError(
            "\n".join(errors[:20]) + "\nIf that file is not part of the dataset, set data.root "
            "to the annotation file itself."
        )
    if parts:
        candidates.append(
            _concatenate_annotations(
                [_select_annotations(duplicates) for duplicates in parts.values()]
            )
        )
    candidates = list(filter(_has_captions, candidates))
    if not candidates:
        for path in split_lists:
            skipped.add(_NO_CAPTIONS, path, detail="has no columns, so it can only be a split list")
        for file in files:
            if file.lower().endswith(_UNSUPPORTED_SUFFIXES):
                skipped.add(_NO_CAPTIONS, root / file, detail="extract it, or export it as CSV")
        reasons = "".join(f"\n  {problem}" for problem in skipped.items[:10])
        raise UserError(
            f"Found {len(images):,} images and no captions in {root}. Expected "
            f"{_SUPPORTED_FORMATS}, or a sidecar text file per image.{reasons}"
        )
    annotations = _select_annotations(candidates)
    if not any(entry.split for entry in annotations.entries):
        apply_split_lists(annotations, split_lists)
    else:
        for path in split_lists:
            skipped.add(_NO_CAPTIONS, path, detail="the annotations already define splits")
    annotations.problems.items += skipped.items
    return annotations


def _is_feature_file(path: Path) -> bool:
    """Detect a region-feature TSV by cell length in its first 128 KiB; it can be gigabytes."""
    if path.suffix.lower() != ".tsv":
        return False
    with path.open("rb") as file:
        head = file.read(2**17)
    return any(len(cell) > MAX_CAPTION_CHARACTERS for cell in head.split()) and b" " not in head


def _is_unrelated_text_file(path: Path) -> bool:
    """Return True for a .txt file with no image name, whose parse errors can be ignored."""
    if path.suffix.lower() != ".txt":
        return False
    with path.open("rb") as file:
        words = re.findall(rb"\.\w+", file.read(2**16).replace(b"\0", b""))
    return not any(is_image_name(word.decode()) for word in words)


def _has_captions(annotations: Annotations) -> bool:
    """Return True if `annotations` has a caption or a fatal parse error."""
    return annotations.problems.has_fatal or any(entry.captions for entry in annotations.entries)


def _select_annotations(candidates: Sequence[Annotations]) -> Annotations:
    """Return the preferred candidate. Raise UserError if another conflicts with it."""
    candidates = list(filter(_has_captions, candidates)) or candidates
    selected = max(
        candidates, key=lambda c: (c.format == TOKEN_FORMAT_NAME, any(e.split for e in c.entries))
    )
    for other in candidates:
        if other is selected:
            continue
        is_kaggle_duplicate = (
            selected.format == TOKEN_FORMAT_NAME
            and other.sources[0].name.lower() == _KAGGLE_FILE_NAME
        )
        if not is_kaggle_duplicate and (
            difference := _describe_difference(selected.entries, other.entries)
        ):
            raise UserError(
                f"{_describe_source(selected)} and {_describe_source(other)} contain "
                f"conflicting annotations: {difference}. Set data.root to the intended file, or to "
                "a directory with only the intended files, and set data.images if the images are "
                "not under it."
            )
        selected.problems.add(_DUPLICATE_FILE, other.sources[0])
    return selected


def _describe_difference(
    first: Sequence[AnnotationEntry], second: Sequence[AnnotationEntry]
) -> str | None:
    def collect_captions(entries: Sequence[AnnotationEntry]) -> set[tuple[str, str]]:
        return {(get_basename(e.file), caption) for e in entries for caption in e.captions}

    def collect_splits(entries: Sequence[AnnotationEntry]) -> set[tuple[str, str]]:
        return {(get_basename(entry.file), entry.split) for entry in entries if entry.split}

    if mismatches := collect_captions(first) ^ collect_captions(second):
        return f"{min(mismatches)[0]} does not have the same captions in both"
    first_splits, second_splits = collect_splits(first), collect_splits(second)
    if first_splits and second_splits and (mismatches := first_splits ^ second_splits):
        return f"{min(mismatches)[0]} is not in the same split in both"
    return None


def _describe_source(annotations: Annotations) -> str:
    first = annotations.sources[0]
    return f"the sidecar files in {first}" if first.is_dir() else str(first)


def _concatenate_annotations(parts: Sequence[Annotations]) -> Annotations:
    return Annotations(
        " and ".join(dict.fromkeys(part.format for part in parts)),
        [source for part in parts for source in part.sources],
        [entry for part in parts for entry in part.entries],
        Problems([problem for part in parts for problem in part.problems.items]),
    )


def _infer_split_from_path(file: str) -> Split | None:
    """Handle names like captions_val2017.json, trainCaptions.csv or validation/metadata.jsonl."""
    name = get_basename(file)
    words = _tokenize_name(name)
    if name.lower().startswith("metadata.") and not _infer_split_from_directories(file):
        words = _tokenize_name(file)  # Hugging Face also accepts directories such as eval_set/
    words = [word for word in words if word in SPLIT_ALIASES]
    splits = {SPLIT_ALIASES[word] for word in words if word not in EVALUATION_ALIASES}
    if len(splits) == 1:
        return splits.pop()
    return _infer_split_from_directories(file) or ("test" if words and not splits else None)


def _tokenize_name(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _infer_split_from_directories(file: str) -> Split | None:
    if file.startswith(("/", "../")) or file[1:3] == ":/":
        return None  # directories outside the dataset do not define splits
    directories = [name for name in file.lower().split("/")[:-1] if name in SPLIT_ALIASES]
    directory = min(directories, key=EVALUATION_ALIASES.__contains__, default=None)
    return SPLIT_ALIASES[directory] if directory else None
