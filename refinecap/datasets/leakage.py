"""Match images with each other and with a pretrained model's, and count the leaks that remain."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors

from refinecap.datasets.duplicates import group_duplicates
from refinecap.datasets.fingerprints import UNRECORDED, Fingerprint
from refinecap.datasets.readers.annotations import AnnotationEntry
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.formats import Format, format_rerun_hint

LEAKAGE_FORMAT = Format("leakage", 1, format_rerun_hint("prepare"))

_EARLIER_SPLITS = {"val": {"train"}, "test": {"train", "val"}}


@dataclass(frozen=True)
class Leakage:
    """Image counts by split, for val and test."""

    duplicates: dict[str, int]
    """Images with a duplicate in train or, for test, in val."""
    pretrained: dict[str, int] | None
    """Training images of `xe.start_from`; None if that model file does not list them."""

    def format_warnings(self) -> list[str]:
        warnings = [
            f"{split} images with a duplicate in {' or '.join(sorted(_EARLIER_SPLITS[split]))}: "
            f"{count:,}. They inflate the {split} scores; `refinecap check DATA` lists them."
            for split, count in self.duplicates.items()
            if count
        ]
        warnings += [
            f"{split} images that xe.start_from was trained on: {count:,}. They inflate the "
            f"{split} scores; `refinecap check DATA --params params.yaml` lists them."
            for split, count in (self.pretrained or {}).items()
            if count
        ]
        if self.pretrained is None:
            warnings.append(
                "xe.start_from does not list its training images, so any of them in val or test "
                "inflate the scores uncounted. Retrain that model to record them."
            )
        return warnings


def write_leakage(path: Path, leakage: Leakage) -> None:
    LEAKAGE_FORMAT.write_json(path, asdict(leakage))


def read_leakage(path: Path) -> Leakage:
    content = LEAKAGE_FORMAT.read_json(path)
    return Leakage(content["duplicates"], content["pretrained"])


def read_pretrained_fingerprints(start_from: str | None) -> list[Fingerprint]:
    """Read the header of the model file `start_from`."""
    if start_from is None:
        return []
    path = resolve_project_path(start_from)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            texts = json.loads(file.metadata()["refinecap"]).get("training_images")
        return list(map(Fingerprint.parse, texts)) if texts else [UNRECORDED]
    except (OSError, ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {path} as a model file: {error}. Set xe.start_from to a RefineCap model, "
            "such as another project's data/models/xe.safetensors."
        ) from error


def match_images(
    fingerprints: Mapping[AnnotationEntry, Fingerprint],
    file_keys: Mapping[AnnotationEntry, str],
    pretrained: Sequence[Fingerprint],
) -> tuple[dict[AnnotationEntry, str], set[str]]:
    """Return each entry's content key, and the content keys that match `pretrained`.

    A group's content key is the lowest of its `file_keys`, so a unique image keeps its own.
    """
    hashes = [fingerprints[entry].content or f"key {key}" for entry, key in file_keys.items()]
    labels = group_duplicates(hashes + [other.content for other in pretrained if other.content])
    label_by_entry = dict(zip(file_keys, labels, strict=False))
    key_by_label: dict[int, str] = {}
    for entry, label in label_by_entry.items():
        key_by_label[label] = min(file_keys[entry], key_by_label.get(label, file_keys[entry]))
    pretrained_labels = set(labels[len(hashes) :])
    # Unrelated datasets can share names, so compare them only if a side has no image file.
    all_names = {other.name for other in pretrained}
    names_without_content = {other.name for other in pretrained if not other.content}
    for entry, (name, content) in fingerprints.items():
        if name in (names_without_content if content else all_names):
            pretrained_labels.add(label_by_entry[entry])
    return (
        {entry: key_by_label[label] for entry, label in label_by_entry.items()},
        {key for label, key in key_by_label.items() if label in pretrained_labels},
    )


def count_leakage(
    content_keys: Mapping[AnnotationEntry, str], pretrained_keys: Set[str] | None
) -> Leakage:
    splits_by_key = defaultdict(set)
    for entry, key in content_keys.items():
        splits_by_key[key].add(entry.split)
    duplicates, pretrained = dict.fromkeys(_EARLIER_SPLITS, 0), dict.fromkeys(_EARLIER_SPLITS, 0)
    for entry, key in content_keys.items():
        if entry.split in _EARLIER_SPLITS:
            duplicates[entry.split] += bool(splits_by_key[key] & _EARLIER_SPLITS[entry.split])
            pretrained[entry.split] += key in (pretrained_keys or ())
    return Leakage(duplicates, None if pretrained_keys is None else pretrained)
