"""Output types, size limits and text normalisation shared by all annotation readers."""

import gc
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from refinecap.datasets.image_ids import get_basename, normalize_name
from refinecap.datasets.manifest import ImageId, Split
from refinecap.datasets.problems import ProblemKind, Problems
from refinecap.errors import UserError

MAX_FILE_BYTES = 2 * 10**9
MAX_CAPTION_CHARACTERS = 10_000
MAX_CAPTIONS_PER_IMAGE = 1000

EVALUATION_ALIASES = ("eval", "evaluation")
"""They mean test, as in Hugging Face's `datasets`, unless the path names another split."""
SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", *EVALUATION_ALIASES), "test"),
}
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f\ufeff]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

MALFORMED = ProblemKind("malformed entries", "Correct or remove each.", is_fatal=True)
SKIPPED_LINE = ProblemKind("lines with no image name", "They are skipped as titles or comments.")
_UNKNOWN_SPLIT = ProblemKind(
    "unknown splits", "Use train, val or test, or leave it empty.", is_fatal=True
)
_EMPTY_CAPTION = ProblemKind("empty captions", "They are excluded.")
_CAPTION_TOO_LONG = ProblemKind(
    "captions over the length limit",
    f"Shorten each to {MAX_CAPTION_CHARACTERS:,} characters or fewer.",
    is_fatal=True,
)
_TOO_MANY_CAPTIONS = ProblemKind(
    "images with too many captions", f"Keep at most {MAX_CAPTIONS_PER_IMAGE:,} each.", is_fatal=True
)


class NotCaptionsError(UserError):
    """The file is not an annotation file. Directory discovery skips it."""


@dataclass(slots=True, eq=False)
class AnnotationEntry:
    """One image record of an annotation file."""

    file: str
    """The annotated path, normalised to forward slashes."""
    source: Path
    location: int | str
    split: Split | None = None
    id: ImageId = ""
    """Empty until `assign_ids` if the annotations define no id."""
    captions: list[str] = field(default_factory=list)


@dataclass
class Annotations:
    format: str
    sources: list[Path]
    """During parsing, only the current file."""
    entries: list[AnnotationEntry] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)

    def report_problem(self, kind: ProblemKind, location: int | str = "", detail: str = "") -> None:
        self.problems.add(kind, self.sources[0], location, detail)

    def add_image(
        self, name: str, location: int | str, split: object = None, image_id: ImageId = ""
    ) -> AnnotationEntry:
        if _LONE_SURROGATE.search(f"{name}{image_id}") or "\0" in name:
            self.report_problem(
                MALFORMED, location, f"the name {name!a} contains a NUL or a lone surrogate"
            )
        split_name = "" if split is None else str(split).strip().lower()
        if split_name and split_name not in SPLIT_ALIASES:
            self.report_problem(_UNKNOWN_SPLIT, location, repr(split))
        entry = AnnotationEntry(
            normalize_name(name), self.sources[0], location, SPLIT_ALIASES.get(split_name), image_id
        )
        self.entries.append(entry)
        return entry

    def add_caption(self, entry: AnnotationEntry, text: object, location: int | str) -> None:
        if not isinstance(text, str) and text is not None:
            self.report_problem(
                MALFORMED, location, f"a caption of {entry.file} is missing or not a string"
            )
            return
        text = text or ""
        if len(text) > MAX_CAPTION_CHARACTERS:
            self.report_problem(
                _CAPTION_TOO_LONG,
                location,
                f"{entry.file} has a caption of {len(text):,} characters",
            )
            return
        if not text.isprintable() and _LONE_SURROGATE.search(text):
            self.report_problem(
                MALFORMED, location, f"a caption of {entry.file} contains a lone surrogate"
            )
        if caption := normalize_caption(text):
            entry.captions.append(caption)
        else:
            self.report_problem(_EMPTY_CAPTION, location, entry.file)


def normalize_caption(text: str) -> str:
    return " ".join((text if text.isprintable() else _CONTROL_CHARACTERS.sub(" ", text)).split())


def read_bytes(path: Path) -> bytes:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is {size / 1e9:.1f} GB, and the limit for an annotation file is "
            f"{MAX_FILE_BYTES / 1e9:.0f} GB. Use a subset of it."
        )
    return path.read_bytes()


def read_lines(path: Path) -> list[str]:
    """Decode UTF-8 lines. Split only on CR and LF; `str.splitlines` also splits on U+2028."""
    lines: list[str] = []
    try:
        for line in read_bytes(path).removeprefix(b"\xef\xbb\xbf").splitlines():
            lines.append(line.decode())
    except UnicodeDecodeError as error:
        raise build_encoding_error(path, error, len(lines)) from error
    return lines


def build_encoding_error(
    source: object, error: UnicodeDecodeError, line_offset: int = 0
) -> UserError:
    line = line_offset + error.object.count(b"\n", 0, error.start) + 1
    return UserError(
        f"{source}, line {line}: invalid UTF-8. Save the file as UTF-8 (in a spreadsheet, "
        '"CSV UTF-8"; in Python, with encoding="utf-8").'
    )


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector, which would rescan millions of acyclic objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check_caption_counts(entries: Iterable[AnnotationEntry], problems: Problems) -> None:
    for entry in entries:
        if len(entry.captions) > MAX_CAPTIONS_PER_IMAGE:
            detail = f"{entry.file} has {len(entry.captions):,}"
            problems.add(_TOO_MANY_CAPTIONS, entry.source, entry.location, detail)


_FALLBACK_ID_BUILDERS: tuple[Callable[[AnnotationEntry], str], ...] = (
    lambda entry: get_basename(entry.file),
    lambda entry: entry.file,
    lambda entry: f"{entry.split or entry.source.parent.name}/{entry.file}",
    lambda entry: f"{entry.source.parent.name}/{entry.file}",
)
_DUPLICATE_ID = ProblemKind(
    "ids shared by multiple images", "Their file names are used as ids instead."
)


def assign_ids(entries: Sequence[AnnotationEntry], problems: Problems) -> None:
    """Make ids unique: use the annotated id, else the file name, else a longer path."""
    for entry in entries:
        if entry.id == "":
            entry.id = get_basename(entry.file)
    for attempt, build_id in enumerate(_FALLBACK_ID_BUILDERS):
        id_counts = Counter(str(entry.id) for entry in entries)
        if len(id_counts) == len(entries):
            return
        for entry in entries:
            if id_counts[str(entry.id)] > 1:
                if attempt == 0 and entry.id != build_id(entry):
                    problems.add(_DUPLICATE_ID, entry.source, entry.location, f"id {entry.id}")
                entry.id = build_id(entry)
    id_counts = Counter(str(entry.id) for entry in entries)
    for entry in entries:
        if id_counts[str(entry.id)] > 1:
            problems.add(MALFORMED, entry.source, entry.location, f"{entry.file} is listed twice")
