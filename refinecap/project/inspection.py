"""Checks that `refinecap check` adds to loading: word statistics and image decoding."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from refinecap.console import escape_control_characters, track_progress
from refinecap.datasets.dataset import Dataset, read_dataset
from refinecap.datasets.manifest import SPLITS
from refinecap.datasets.perceptual_hashes import compute_perceptual_hash
from refinecap.datasets.problems import ProblemKind
from refinecap.datasets.readers.annotations import disable_gc
from refinecap.digests import hash_file
from refinecap.errors import UserError
from refinecap.metrics.tokenizers.selection import detect_tokenizer
from refinecap.parallel import map_in_threads
from refinecap.params import DataParams, TextParams
from refinecap.text.length import MAX_LENGTH_LIMIT, select_max_length
from refinecap.text.tagging import select_pipeline, split_words

_THREAD_COUNT = 8
_MAX_EXAMPLES = 20
_MAX_TRUNCATED_FRACTION = 0.1

_UNREADABLE_IMAGE = ProblemKind(
    "unreadable images", "Replace them, or remove their entries.", is_fatal=True
)
_DUPLICATE_CAPTION = ProblemKind("duplicate captions of one image", "They are kept.")
_NO_WORDS = ProblemKind("captions with no words", "They are excluded from training.")
_TRUNCATED_CAPTIONS = ProblemKind(
    "many truncated captions",
    "The model cannot learn or write their ends, which lowers the scores. Set text.max_words to "
    f"null, or shorten captions of over {MAX_LENGTH_LIMIT} words.",
)
_EMPTY_VOCABULARY = ProblemKind(
    "empty vocabulary", "Lower text.min_count, or add captions.", is_fatal=True
)


def inspect_dataset(
    data: DataParams, text: TextParams, needs_images: bool, start_from: str | None = None
) -> tuple[Dataset, dict[str, Any]]:
    """Return the dataset with all its problems, and its JSON-serialisable statistics."""
    decoding_errors: dict[Path, str] = {}

    def compute_hash(path: Path) -> str:
        try:
            return compute_perceptual_hash(path)
        except UserError as error:
            decoding_errors[path] = str(error).removeprefix(f"Cannot read {path}: ")
            return ""

    def compute_hashes(paths: Sequence[Path], _digests: Sequence[str]) -> list[str]:
        return _map_files(compute_hash, paths, "decoding")

    dataset = read_dataset(data, _compute_digests, needs_images, compute_hashes, start_from)
    if needs_images:
        for path, error in sorted(decoding_errors.items()):
            dataset.problems.add(_UNREADABLE_IMAGE, path, detail=error)
    duplicate_caption_count = 0
    for image, location in zip(dataset.captions, dataset.source_locations, strict=True):
        if len(set(image.captions)) < len(image.captions):
            for caption in (Counter(image.captions) - Counter(set(image.captions))).elements():
                dataset.problems.add(_DUPLICATE_CAPTION, *location, f"{image.id}: {caption}")
                duplicate_caption_count += 1
    with disable_gc():
        word_statistics = _compute_word_statistics(dataset, text)
    image_counts, caption_counts = dataset.count_by_split()
    return dataset, {
        "format": dataset.format,
        "files": list(map(str, dataset.sources)),
        "images": image_counts.total(),
        "captions": caption_counts.total(),
        "splits": {split: image_counts[split] for split in SPLITS},
        "captions_by_split": {split: caption_counts[split] for split in SPLITS},
        "made_splits": dataset.generated_splits,
        **word_statistics,
        "duplicates": {"images": dataset.duplicate_count, "captions": duplicate_caption_count},
        "leakage": asdict(dataset.leakage),
        "usable": not dataset.problems.has_fatal,
        "problems": [problem.to_dict() for problem in dataset.problems.items],
    }


def format_inspection(dataset: Dataset, statistics: dict[str, Any], text: TextParams) -> str:
    lengths, unknown, truncated = statistics["lengths"], statistics["unknown"], statistics["cut"]
    duplicates = statistics["duplicates"]
    lines = [
        dataset.format_summary(),
        f"Words per caption: {lengths['min']} to {lengths['max']}, mean {lengths['mean']:.1f}, "
        f"99th percentile {lengths['p99']} (spaCy pipeline {statistics['pipeline']})",
        f"Vocabulary: {statistics['vocabulary']:,} words (text.min_count {text.min_count})",
        f"Unknown: {unknown['words']:.2%} of words, in {unknown['captions']:.2%} of captions",
        f"Truncated: {truncated['words']:.2%} of words, in {truncated['captions']:.2%} of captions "
        f"(text.max_words {statistics['max_words']}{'' if text.max_words else ', from the data'})",
        f"Duplicates: {duplicates['images']:,} images, {duplicates['captions']:,} captions",
        dataset.problems.format_report(_MAX_EXAMPLES) or "No problems.",
    ]
    return escape_control_characters("\n".join(lines))


def _compute_word_statistics(dataset: Dataset, text: TextParams) -> dict[str, Any]:
    rows = [row for row, image in enumerate(dataset.captions) for _ in image.captions]
    texts = [caption for image in dataset.captions for caption in image.captions]
    pipeline = select_pipeline(text.pipeline, texts)
    captions = split_words(texts, pipeline, detect_tokenizer(texts))
    train_mask = (dataset.captions[row].split == "train" for row in rows)
    train_captions = list(filter(None, compress(captions, train_mask)))
    word_counts = Counter(chain.from_iterable(train_captions))
    vocabulary = {word for word, count in word_counts.items() if count >= text.min_count}
    if not vocabulary:
        detail = f"text.min_count is {text.min_count}"
        dataset.problems.add(_EMPTY_VOCABULARY, dataset.sources[0], detail=detail)
    lengths = np.array([len(words) for words in captions] or [0])
    for row in (row for row, words in zip(rows, captions, strict=True) if not words):
        image_id = str(dataset.captions[row].id)
        dataset.problems.add(_NO_WORDS, *dataset.source_locations[row], image_id)
    captions_with_unknown = [words for words in captions if not vocabulary.issuperset(words)]
    unknown_count = sum(word not in vocabulary for words in captions_with_unknown for word in words)
    max_words = select_max_length(text.max_words, list(map(len, train_captions)) or [0])
    truncated_counts = np.maximum(lengths - max_words, 0)
    truncated_fraction = float((truncated_counts > 0).mean())
    if truncated_fraction > _MAX_TRUNCATED_FRACTION:
        detail = f"{truncated_fraction:.0%} of captions have over {max_words} words"
        dataset.problems.add(_TRUNCATED_CAPTIONS, dataset.sources[0], detail=detail)
    total_words = max(int(lengths.sum()), 1)
    return {
        "pipeline": pipeline,
        "lengths": {
            "min": int(lengths.min()),
            "mean": float(lengths.mean()),
            "p99": int(np.percentile(lengths, 99, method="higher")),
            "max": int(lengths.max()),
        },
        "vocabulary": len(vocabulary),
        "unknown": {
            "words": unknown_count / total_words,
            "captions": len(captions_with_unknown) / len(lengths),
        },
        "max_words": max_words,
        "cut": {
            "words": int(truncated_counts.sum()) / total_words,
            "captions": truncated_fraction,
        },
    }


def _compute_digests(paths: Sequence[Path]) -> list[str]:
    """Bypass the digest cache, because `refinecap check` must not write any file."""

    def compute_digest(path: Path) -> str:
        try:
            return hash_file(path)
        except OSError:
            return ""  # decoding reports the cause

    return _map_files(compute_digest, paths, "hashing")


def _map_files(function: Callable[[Path], str], paths: Sequence[Path], label: str) -> list[str]:
    if not paths:
        return []
    results = map_in_threads(function, paths, _THREAD_COUNT)
    return list(track_progress(results, label, "images", len(paths)))
