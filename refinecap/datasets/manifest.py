"""The manifest: parallel image and caption files, so caption edits do not invalidate extract."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from refinecap.formats import Format, format_rerun_hint

ImageId = int | str
"""The id from the annotations, else the file name. Ids remain unique when converted to str."""
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

_RECOVERY_HINT = format_rerun_hint("prepare")
IMAGES_FORMAT = Format("images", 1, _RECOVERY_HINT)
CAPTIONS_FORMAT = Format("captions", 1, _RECOVERY_HINT)


@dataclass(frozen=True, slots=True)
class ImageFile:
    id: ImageId
    file: str
    """POSIX path relative to the image directory."""
    digest: str | None
    """SHA-256 of the file; None when features are imported."""


@dataclass(frozen=True, slots=True)
class ImageManifest:
    images: Sequence[ImageFile]
    is_demo: bool


@dataclass(frozen=True, slots=True)
class CaptionedImage:
    id: ImageId
    split: Split
    captions: tuple[str, ...]
    """Raw text with normalised whitespace. May be empty only in the test split."""


def write_images(path: Path, image_list: ImageManifest) -> None:
    rows = [{"id": i.id, "file": i.file, "digest": i.digest} for i in image_list.images]
    IMAGES_FORMAT.write_json(path, {"is_demo": image_list.is_demo, "images": rows})


def read_images(path: Path) -> ImageManifest:
    content = IMAGES_FORMAT.read_json(path)
    return ImageManifest([ImageFile(**row) for row in content["images"]], content["is_demo"])


def write_captions(path: Path, images: Sequence[CaptionedImage]) -> None:
    rows = [{"id": i.id, "split": i.split, "captions": i.captions} for i in images]
    CAPTIONS_FORMAT.write_json(path, {"images": rows})


def read_captions(path: Path) -> list[CaptionedImage]:
    rows = CAPTIONS_FORMAT.read_json(path)["images"]
    return [CaptionedImage(row["id"], row["split"], tuple(row["captions"])) for row in rows]
