"""Import precomputed features (`extract.source: file`), one image at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refinecap.console import log_message
from refinecap.datasets.manifest import ImageFile
from refinecap.errors import UserError
from refinecap.regions.importers.feature_files import (
    READ_ERRORS,
    FeatureEntry,
    create_npz_entry,
    iterate_hdf5_entries,
)
from refinecap.regions.importers.feature_tsv import iterate_tsv_entries
from refinecap.regions.importers.grids import convert_grid, is_flattened_grid
from refinecap.regions.importers.matching import match_feature_entries
from refinecap.regions.store import Regions, is_finite

_GRID_SAMPLE_COUNT = 16


class FeatureImporter:
    def __init__(
        self, files: Sequence[Path], images: Sequence[ImageFile], max_regions: int
    ) -> None:
        """Index `files` and match all `images`, so that a missing entry fails before any write."""
        source = str(files[0] if len(files) == 1 else files[0].parent)
        all_entries = [entry for path in files for entry in _iterate_entries(path)]
        if not all_entries:
            raise UserError(
                f"{source} has only .npy files. Set extract.file to the _att directory of .npz "
                "files."
            )
        self.entries = [
            _deduplicate_entries([all_entries[index] for index in indices], max_regions)
            for indices in match_feature_entries(
                images, [entry.name for entry in all_entries], source
            )
        ]
        self._max_regions = max_regions
        first_regions, self._schema = _read_entry(self.entries[0], max_regions)
        samples = (
            _read_entry(entry, max_regions)[0] for entry in self.entries[:_GRID_SAMPLE_COUNT]
        )
        if (count := len(first_regions.features)) > max_regions and is_flattened_grid(samples):
            raise UserError(
                f"{self.entries[0].location} is a flattened grid of {count} cells, and its first "
                f"{max_regions} cover only the top of the image. Set extract.regions to {count}, "
                "or save arrays of shape (height, width, channels), which are pooled."
            )
        self.identity: dict[str, Any] = {"source": "file", **self._schema, "regions": max_regions}

    def read_regions(self, rows: Sequence[int]) -> Iterator[Regions | UserError]:
        has_warned = False
        for row in rows:
            try:
                regions = self._read_sorted_regions(self.entries[row])
            except UserError as error:
                yield error
                continue
            if len(regions.features) > self._max_regions and not has_warned:
                has_warned = True
                log_message(
                    f"\nSome images have more regions than extract.regions, so only the first "
                    f"{self._max_regions} in {self._schema['order']} order are kept."
                )
            yield _select_regions(regions, slice(self._max_regions))

    def _read_sorted_regions(self, entry: FeatureEntry) -> Regions:
        regions, schema = _read_entry(entry, self._max_regions)
        if schema != self._schema:
            raise UserError(
                f"{entry.location} has {_format_schema(schema)}, but {self.entries[0].location} "
                f"has {_format_schema(self._schema)}. Import features of one layout and width."
            )
        if regions.confidences is None:
            return regions
        return _select_regions(regions, np.argsort(-regions.confidences, kind="stable"))


def _iterate_entries(path: Path) -> Iterator[FeatureEntry]:
    suffix = path.suffix.lower()
    if suffix in (".h5", ".hdf5"):
        yield from iterate_hdf5_entries(path)
    elif suffix == ".npz":
        yield create_npz_entry(path)
    elif suffix in (".zip", ".gz", ".tar", ".tgz"):
        raise UserError(f"{path} is an archive. Extract it, and set extract.file to the result.")
    elif suffix != ".npy":  # a .npy file contains boxes, and is read with its .npz file
        yield from iterate_tsv_entries(path)


def _deduplicate_entries(entries: list[FeatureEntry], max_regions: int) -> FeatureEntry:
    """Return an image's first entry. Overlapping shards may repeat it with equal features."""
    first, *duplicates = entries
    for duplicate in duplicates:
        expected, actual = (_read_entry(entry, max_regions)[0] for entry in (first, duplicate))
        if not np.array_equal(expected.features, actual.features):
            raise UserError(
                f"{first.name} has different features at {first.location} and at "
                f"{duplicate.location}. Remove one of them."
            )
    return first


def _read_entry(entry: FeatureEntry, max_regions: int) -> tuple[Regions, dict[str, Any]]:
    """Return validated regions, with float16 features and clipped boxes, and their schema."""
    try:
        regions, pooled_shape = convert_grid(entry.read_regions(), max_regions)
        if regions.features.ndim != 2 or not regions.features.size:
            raise ValueError(f"its features have shape {regions.features.shape}")
        region_count = len(regions.features)
        optional_arrays = (regions.confidences, regions.classes)
        if regions.boxes.shape != (region_count, 4) or any(
            array is not None and array.shape != (region_count,) for array in optional_arrays
        ):
            raise ValueError(
                f"the shape of its boxes or scores does not match {region_count} regions"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            features = regions.features.astype(np.float16)
        if not is_finite(features) or not all(
            array is None or np.isfinite(array).all() for array in (regions.boxes, *optional_arrays)
        ):
            raise ValueError("it contains NaN or exceeds the float16 range (65,504)")
    except READ_ERRORS as error:
        raise UserError(
            f"Cannot read {entry.name} at {entry.location}: {error}. Replace the corrupt file."
        ) from error
    boxes = regions.boxes.clip(0, regions.size * 2 if all(regions.size) else None)
    order = "file" if regions.confidences is None else "confidence"
    schema = {"layout": entry.layout, "width": features.shape[1], "order": order}
    if pooled_shape:
        schema["pooled_grid"] = pooled_shape
    return replace(regions, features=features, boxes=boxes), schema


def _select_regions(regions: Regions, indices: Any) -> Regions:
    confidences, classes = (
        None if array is None else array[indices]
        for array in (regions.confidences, regions.classes)
    )
    return Regions(
        regions.features[indices], regions.boxes[indices], confidences, classes, regions.size
    )


def _format_schema(schema: dict[str, Any]) -> str:
    preposition = "with" if schema["order"] == "confidence" else "without"
    text = f"{schema['layout']} features of width {schema['width']} {preposition} confidences"
    return f"{text}, pooled to {schema['pooled_grid']}" if "pooled_grid" in schema else text
