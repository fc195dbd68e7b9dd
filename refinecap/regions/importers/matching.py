"""Match the entries of a feature file to the manifest's images."""

import re
from collections.abc import Callable, Sequence

from refinecap.datasets.image_ids import (
    get_basename,
    group_by_key,
    index_unique_keys,
    normalize_separators,
    strip_image_suffix,
)
from refinecap.datasets.manifest import ImageFile
from refinecap.errors import UserError

_NUMERIC_ID = re.compile(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)(?:\.0)?")


def _to_basename_key(name: str) -> str:
    return get_basename(normalize_separators(name))


def _to_stem_key(name: str) -> str:
    return strip_image_suffix(_to_basename_key(name).casefold())


def _to_numeric_key(name: str) -> str:
    """Map 42, 000000000042.jpg and COCO_val2014_000000000042 to "42"."""
    stem = _to_stem_key(name)
    match = _NUMERIC_ID.fullmatch(stem)
    return match[1] if match else stem


def match_feature_entries(
    images: Sequence[ImageFile], names: Sequence[str], source: str
) -> list[list[int]]:
    """Return, for each image, the indices of its entries in `names`.

    A single rule must match every image. With a per-image fallback, an image with no entry could
    match another image's entry when ids and file names are both numeric.
    """
    ids, files = [str(image.id) for image in images], [image.file for image in images]
    exact_rules: list[tuple[list[str], Callable[[str], str]]] = [
        (ids, normalize_separators),
        (files, normalize_separators),
        (files, _to_basename_key),
        (files, _to_stem_key),
    ]
    best_partial: list[list[int]] = [[] for _ in images]
    for rules in (exact_rules, [(ids, _to_numeric_key), (files, _to_numeric_key)]):
        rule_matches = [_match_names(image_names, names, to_key) for image_names, to_key in rules]
        if complete := [matches for matches in rule_matches if all(matches)]:
            for image, *candidates in zip(images, *complete, strict=True):
                if not set.intersection(*map(set, candidates)):
                    raise UserError(
                        f"The entry names in {source} match both the image ids and the file names, "
                        f"which disagree: image {image.id} is {image.file}. Name the entries by "
                        "file name, with the suffix."
                    )
            return complete[0]
        best_partial = max(
            [best_partial, *rule_matches], key=lambda matches: sum(map(bool, matches))
        )
    missing = [image for image, indices in zip(images, best_partial, strict=True) if not indices]
    examples = ", ".join(
        image.file if str(image.id) == image.file else f"{image.id} ({image.file})"
        for image in missing[:5]
    )
    raise UserError(
        f"{source} has no features for {len(missing):,} of {len(images):,} images, such as "
        f"{examples}. Its {len(names):,} entries have names like {names[0]!r}. Add the missing "
        "shards (extract.file may be a directory), or remove those images from the dataset."
    )


def _match_names(
    image_names: list[str], entry_names: Sequence[str], to_key: Callable[[str], str]
) -> list[list[int]]:
    """Return each image's entry indices; empty if its key is unmatched or not unique."""
    entry_indices = group_by_key(range(len(entry_names)), lambda index: to_key(entry_names[index]))
    image_keys = [to_key(name) for name in image_names]
    unique_keys = index_unique_keys(image_keys)
    return [entry_indices.get(key, []) if key in unique_keys else [] for key in image_keys]
