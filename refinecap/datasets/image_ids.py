"""Normalisation and indexing of image ids and file names, shared by every id matcher.

Annotations, imported features and result files each apply their own precedence rules to these
keys. This module imports only the standard library, so any stage can depend on it.
"""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".heic", ".heif", ".hif", ".webp"}
)
_SUFFIX_TUPLE = tuple(IMAGE_SUFFIXES)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIX_TUPLE)


def normalize_separators(path: str) -> str:
    return path.replace("\\", "/")


def normalize_name(name: str) -> str:
    """Return `name` as a normalised POSIX path, without BOMs or surrounding whitespace."""
    return posixpath.normpath(normalize_separators(name.replace("\ufeff", "").strip()))


def fold_case(name: str) -> str:
    """Return a case-insensitive key in NFC, because macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name.casefold())


def get_basename(path: str) -> str:
    """Return the last component of `path`, which must use forward slashes."""
    return path.rpartition("/")[2]


def strip_image_suffix(name: str) -> str:
    """Remove the suffix only if it is in IMAGE_SUFFIXES, because ids may contain dots."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def group_by_key[T](items: Iterable[T], get_key: Callable[[T], str]) -> dict[str, list[T]]:
    """Map each key to its items, in input order."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def index_unique_keys(keys: Sequence[str]) -> dict[str, int]:
    """Map each key to its index. Duplicate keys are ambiguous, so they are omitted."""
    key_counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
