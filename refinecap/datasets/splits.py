"""Generate the splits that a dataset does not define, and validate all three."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from refinecap.datasets.manifest import SPLITS, Split
from refinecap.datasets.problems import ProblemKind, Problems
from refinecap.datasets.readers.annotations import AnnotationEntry
from refinecap.params import DataParams

_MIN_SPLIT_SIZE = 2
"""CIDEr-D computes IDF over a split's images, so a split of one image always scores 0."""

_SPLIT_LEAKAGE = ProblemKind(
    "duplicate images across predefined splits",
    "They are kept, but this leakage inflates the scores; remove one of each pair.",
)
_PRETRAINING_LEAKAGE = ProblemKind(
    "val or test images that xe.start_from was trained on",
    "They are kept, but this leakage inflates the scores; move them to train.",
)
_TOO_FEW_NEW_IMAGES = ProblemKind(
    "too few images that xe.start_from was not trained on",
    f"val and test each need at least {_MIN_SPLIT_SIZE}. Add images, or set xe.start_from to null.",
    is_fatal=True,
)
_DUPLICATE_IMAGE = ProblemKind("duplicate images within a split", "They are kept.")
_SPLIT_TOO_SMALL = ProblemKind(
    "too few images",
    f"Each split needs at least {_MIN_SPLIT_SIZE} distinct captioned images; CIDEr-D is always 0 "
    "on one.",
    is_fatal=True,
)


def find_missing_splits(entries: Sequence[AnnotationEntry]) -> list[Split]:
    defined_splits = {entry.split for entry in entries}
    return [split for split in SPLITS if split not in defined_splits]


def assign_splits(
    entries: Sequence[AnnotationEntry],
    content_keys: Mapping[AnnotationEntry, str],
    data: DataParams,
    pretrained_keys: Set[str] = frozenset(),
) -> list[Split]:
    """Set `split` on every entry, and return the splits that had to be generated.

    Entries with equal content keys stay together. A predefined split is subdivided only if there
    is no other source of images for the missing splits. No generated val or test split has an
    image in `pretrained_keys`.
    """
    missing_splits = find_missing_splits(entries)
    if "train" in missing_splits and all(entry.split for entry in entries):
        # No training images, for example when data.root is only the val file of a larger dataset.
        split_to_divide: Split = "test" if "val" in missing_splits else "val"
        for entry in entries:
            entry.split = None if entry.split == split_to_divide else entry.split
        missing_splits = find_missing_splits(entries)
    held_out = {content_keys[e]: e.split for e in entries if e.split in ("val", "test")}
    candidates = {content_keys[entry] for entry in entries} - held_out.keys()
    min_train_size = max(_MIN_SPLIT_SIZE - len(candidates & pretrained_keys), 0)
    sampled = _sample_held_out_splits(
        candidates - pretrained_keys, missing_splits, data, min_train_size
    )
    for entry in entries:
        if entry.split is None:
            entry.split = held_out.get(content_keys[entry], "train")
        if entry.split == "train":
            entry.split = sampled.get(content_keys[entry], "train")
    return missing_splits


def _sample_held_out_splits(
    content_keys: set[str], missing_splits: Sequence[Split], data: DataParams, min_train_size: int
) -> dict[str, Split]:
    """Assign the lowest hashes to test and the highest to val.

    Using opposite ends keeps each split unchanged when the other's share changes.
    """
    if not {"val", "test"} & set(missing_splits):
        return {}
    hashes = {key: _hash_to_unit_interval(key, data.seed) for key in content_keys}
    sorted_keys = sorted(content_keys, key=lambda key: (hashes[key], key))
    test_size = val_size = 0
    if "test" in missing_splits:
        test_size = max(_MIN_SPLIT_SIZE, sum(h < data.test_share for h in hashes.values()))
    if "val" in missing_splits:
        val_size = max(_MIN_SPLIT_SIZE, sum(h >= 1 - data.val_share for h in hashes.values()))
    while (
        len(content_keys) - test_size - val_size < min_train_size
        and max(test_size, val_size) > _MIN_SPLIT_SIZE
    ):
        if test_size > val_size:
            test_size -= 1
        else:
            val_size -= 1
    sampled: dict[str, Split] = dict.fromkeys(sorted_keys[:test_size], "test")
    return sampled | dict.fromkeys(sorted_keys[::-1][:val_size], "val")


def _hash_to_unit_interval(content_key: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {content_key}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def check_splits(
    entries: Sequence[AnnotationEntry],
    content_keys: Mapping[AnnotationEntry, str],
    root: Path,
    problems: Problems,
    pretrained_keys: Set[str],
) -> None:
    first_by_key: dict[str, AnnotationEntry] = {}
    for entry in entries:
        first = first_by_key.setdefault(content_keys[entry], entry)
        if first is not entry:
            detail = f"{entry.file} ({entry.split}) duplicates {first.file} ({first.split})"
            kind = _DUPLICATE_IMAGE if first.split == entry.split else _SPLIT_LEAKAGE
            problems.add(kind, entry.source, entry.location, detail)
        if entry.split != "train" and content_keys[entry] in pretrained_keys:
            detail = f"{entry.file} ({entry.split})"
            problems.add(_PRETRAINING_LEAKAGE, entry.source, entry.location, detail)
    split_sizes = Counter(entry.split for entry in entries)
    captioned_keys = defaultdict(set)
    for entry in entries:
        if entry.captions:
            captioned_keys[entry.split].add(content_keys[entry])
    for split in SPLITS:
        captioned_count = len(captioned_keys[split])
        is_decode_only = split == "test" and split_sizes[split] and not captioned_count
        if captioned_count < _MIN_SPLIT_SIZE and not is_decode_only:
            kind = _TOO_FEW_NEW_IMAGES if pretrained_keys and split != "train" else _SPLIT_TOO_SMALL
            problems.add(kind, root, detail=f"{split} has {captioned_count}")
