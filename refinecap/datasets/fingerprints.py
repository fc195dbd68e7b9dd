"""Fingerprints: strings that identify a model's training images in any later dataset."""

import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from refinecap.formats import Format, format_rerun_hint

FINGERPRINTS_FORMAT = Format("fingerprints", 1, format_rerun_hint("prepare"))

_MAX_CONTENT_COUNT = 500_000
"""safetensors limits a header to 100 MB. A fingerprint takes 132 bytes, or 23 without content."""
_FINGERPRINT_PATTERN = re.compile(r"([0-9a-f]{16}):(p[A-Za-z0-9+/]{107}=|x[0-9a-f]{16}|)")


class Fingerprint(NamedTuple):
    name: str
    """A digest of the id and the file name, which a shared model file must not reveal."""
    content: str
    """The perceptual hash; empty if the image file was not read."""

    @classmethod
    def build(cls, image_id: int | str, file_name: str, content: str) -> Fingerprint:
        name = f"{image_id}/{file_name}".encode(errors="replace")
        return cls(hashlib.sha256(name).hexdigest()[:16], content)

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        if match := _FINGERPRINT_PATTERN.fullmatch(text):
            return cls(match[1], match[2])
        raise ValueError(f"invalid image fingerprint {text[:40]!r}")


UNRECORDED = Fingerprint("0" * 16, "")
"""Stands for the training images of a version 1 model, which did not record them."""


def _format_fingerprints(fingerprints: Collection[Fingerprint]) -> list[str]:
    has_content = len(fingerprints) <= _MAX_CONTENT_COUNT
    return sorted({f"{name}:{content if has_content else ''}" for name, content in fingerprints})


def merge_fingerprints(own: Sequence[str], inherited: Sequence[str]) -> list[str]:
    """Return the training images of a fine-tuned model, given those of its starting model."""
    fingerprints = set(map(Fingerprint.parse, [*own, *inherited]))
    return _format_fingerprints(fingerprints if inherited else fingerprints | {UNRECORDED})


def write_training_fingerprints(path: Path, fingerprints: Sequence[Fingerprint]) -> None:
    FINGERPRINTS_FORMAT.write_json(path, {"training_images": _format_fingerprints(fingerprints)})


def read_training_fingerprints(path: Path) -> list[str]:
    """Return the sorted fingerprints of the train split, from the output of `prepare`."""
    return list(FINGERPRINTS_FORMAT.read_json(path)["training_images"])
