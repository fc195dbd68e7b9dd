"""The feature store: an HDF5 file with one row per image. docs/regions.md specifies its layout.

Every dataset is contiguous, so rows are read and written at their byte offsets. A per-row checksum
distinguishes a completed row from a corrupt, partially written or empty one.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike

from refinecap.errors import UserError
from refinecap.files import replace_atomically
from refinecap.formats import Array, Format, format_rerun_hint

STORE_FORMAT = Format("features", 1, format_rerun_hint("extract"))
_MAX_BYTES_VERIFIED_ON_OPEN = 2**28


@dataclass(frozen=True)
class Regions:
    """The regions of one image, in descending priority."""

    features: Array
    """float16, of shape (region_count, feature_width)."""
    boxes: Array
    """Shape (region_count, 4): left, top, right and bottom, in pixels of the original image."""
    confidences: Array | None = None
    classes: Array | None = None
    size: tuple[int, int] = (0, 0)
    """(width, height) of the original image; 0 if unknown."""


def normalize_boxes(boxes: Array, sizes: ArrayLike) -> Array:
    """Divide pixel `boxes` (..., regions, 4) by the images' (width, height) `sizes` (..., 2).

    Returns float32 in [0, 1]. An all-zero box (padding or unknown), and every box of an image of
    unknown size, becomes (0, 0, 1, 1).
    """
    scales = np.tile(np.asarray(sizes, np.float32), 2)[..., None, :]
    is_known = boxes.any(-1, keepdims=True) & scales.all(-1, keepdims=True)
    fractions = (boxes.astype(np.float32) / scales.clip(min=1)).clip(0, 1)
    return np.where(is_known, fractions, np.array([0, 0, 1, 1], np.float32))


def _build_schema(max_regions: int, feature_width: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return each dataset's dtype and row shape, in write order."""
    return {
        "counts": ("<i4", ()),
        "sizes": ("<i4", (2,)),
        "digests": ("S64", ()),
        "boxes": ("<f4", (max_regions, 4)),
        "confidences": ("<f4", (max_regions,)),
        "classes": ("<i4", (max_regions,)),
        "features": ("<f2", (max_regions, feature_width)),
        "checksums": ("<u4", ()),
    }


def compute_store_bytes(image_count: int, max_regions: int, feature_width: int) -> int:
    columns = _build_schema(max_regions, feature_width).values()
    row_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in columns)
    return image_count * row_bytes


class FeatureStore:
    """A read-only store.

    `read_batch` and `read_normalized_boxes` verify each row on first use. With `verify_rows`,
    opening also verifies every row of a store below 256 MB, and evenly spaced rows of a larger one.
    """

    def __init__(self, path: Path, verify_rows: bool = True) -> None:
        self.path = path = Path(path)
        self._columns: dict[str, np.memmap[Any, Any]] = {}
        try:
            with h5py.File(path, "r", locking=False) as file:
                self._read_layout(file)
        except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            cause = error if path.exists() else "it is missing"
            raise STORE_FORMAT.build_corruption_error(path, cause) from error
        self.features = self._columns["features"]
        self.offset: int = self.features.offset
        self.counts = np.array(self._columns["counts"], np.int64)
        self.sizes = np.array(self._columns["sizes"])
        self.boxes: Array = self._columns["boxes"]
        self.confidences: Array = self._columns["confidences"]
        self.classes: Array = self._columns["classes"]
        self.digests: Array = self._columns["digests"]
        # Needs no lock: a race between threads only verifies a row twice.
        self._is_verified = np.zeros(len(self), bool)
        if verify_rows:
            self.verify(row_stride=1 + self.features.nbytes // _MAX_BYTES_VERIFIED_ON_OPEN)

    def _read_layout(self, file: h5py.File) -> None:
        attributes = {key: np.asarray(value).tolist() for key, value in file.attrs.items()}
        header = {
            key: value.decode() if isinstance(value, bytes) else value
            for key, value in attributes.items()
        }
        STORE_FORMAT.validate_header(self.path, header)
        self.extractor: dict[str, Any] = json.loads(header["extractor"])
        self.ids: list[str] = file["ids"].asstr()[:].tolist()
        if header["checksum"] != _compute_header_checksum(self.ids, self.extractor):
            raise ValueError("checksum mismatch in `ids` or `extractor`")
        _, max_regions, feature_width = file["features"].shape
        for name, (dtype, row_shape) in _build_schema(max_regions, feature_width).items():
            dataset, shape = file[name], (len(self.ids), *row_shape)
            offset = dataset.id.get_offset()
            if offset is None or dataset.shape != shape or dataset.dtype != dtype:
                raise ValueError(f"{name} is not a contiguous {dtype} dataset of shape {shape}")
            self._columns[name] = np.memmap(self.path, dtype, "r", offset, shape)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def has_boxes(self) -> bool:
        """Whether every image has a size and boxes. Some imported layouts omit them."""
        return bool(self.sizes.all() and self.boxes.any(axis=(1, 2)).all())

    def list_digests(self) -> list[str]:
        return [digest.decode(errors="replace") for digest in self.digests.tolist()]

    def verify(self, row_stride: int = 1) -> None:
        self._verify_rows(np.arange(0, len(self), row_stride))

    def read_batch(self, rows: Array, out: Array) -> None:
        """Read the padded features of `rows` into `out`. Thread-safe.

        `out` is C-contiguous float16, of shape (len(rows), max_regions, feature_width). Uses
        `preadv` instead of the memory map, whose pages would count toward the process's RSS.
        """
        expected_shape = (len(rows), *self.features.shape[1:])
        if out.shape != expected_shape or out.dtype != np.float16:
            raise ValueError(f"out is {out.dtype} {out.shape}, expected float16 {expected_shape}")
        with self.path.open("rb", buffering=0) as file:
            for row, buffer in zip(rows.tolist(), out, strict=True):
                is_verified = self._is_verified[row]
                offset = self.offset + row * buffer.nbytes
                if os.preadv(file.fileno(), [buffer.data], offset) < buffer.nbytes:
                    cause = f"it is truncated at or before row {row}"
                    raise STORE_FORMAT.build_corruption_error(self.path, cause)
                if not is_verified:
                    self._record_verification(row, self._read_row(file.fileno(), row, buffer))

    def read_normalized_boxes(self, rows: Array) -> Array:
        """Return `normalize_boxes` of `rows`: float32 (len(rows), max_regions, 4). Thread-safe."""
        self._verify_rows(rows[~self._is_verified[rows]])
        return normalize_boxes(np.asarray(self.boxes)[rows], self.sizes[rows])

    def read_rows(self, rows: Iterable[int]) -> Iterator[Regions | None]:
        """Yield each row's regions, or None if the row is empty or fails its checksum."""
        with self.path.open("rb", buffering=0) as file:
            for row in rows:
                yield self._read_row(file.fileno(), row)

    def _verify_rows(self, rows: Array) -> None:
        if len(rows):
            for row, regions in zip(rows.tolist(), self.read_rows(rows.tolist()), strict=True):
                self._record_verification(row, regions)

    def _record_verification(self, row: int, regions: Regions | None) -> None:
        if regions is None:
            cause = f"checksum mismatch in row {row} (image {self.ids[row]})"
            raise STORE_FORMAT.build_corruption_error(self.path, cause)
        self._is_verified[row] = True

    def _read_row(
        self, file_descriptor: int, row: int, features: Array | None = None
    ) -> Regions | None:
        """`features` is the row's padded features, if the caller has already read them."""
        fields = {}
        for name, column in self._columns.items():
            if name == "features" and features is not None:
                fields[name] = features
                continue
            row_bytes = column.nbytes // len(self)
            data = os.pread(file_descriptor, row_bytes, column.offset + row * row_bytes)
            if len(data) < row_bytes:
                return None
            fields[name] = np.frombuffer(data, column.dtype).reshape(column.shape[1:])
        count, checksum = int(fields["counts"]), fields.pop("checksums")
        if not count or checksum != _compute_row_checksum(fields.values()):
            return None
        width, height = fields["sizes"].tolist()
        features, boxes, confidences, classes = (
            fields[name][:count] for name in ("features", "boxes", "confidences", "classes")
        )
        return Regions(features, boxes, confidences, classes, (width, height))


class RowWriter:
    """Writes rows in any order. Several processes may write disjoint rows concurrently."""

    def __init__(self, store: FeatureStore, file_descriptor: int) -> None:
        self.store, self._file_descriptor = store, file_descriptor

    def write_row(self, row: int, regions: Regions, digest: str = "") -> None:
        columns, count = self.store._columns, len(regions.features)
        _, max_regions, feature_width = self.store.features.shape
        if not 1 <= count <= max_regions or regions.features.shape != (count, feature_width):
            raise ValueError(
                f"expected features of shape (1 to {max_regions}, {feature_width}), "
                f"got {regions.features.shape}"
            )
        fields = {
            name: np.zeros(column.shape[1:], column.dtype) for name, column in columns.items()
        }
        fields["counts"][...] = count
        fields["sizes"][:] = regions.size
        fields["digests"][...] = digest
        fields["boxes"][:count] = regions.boxes
        fields["confidences"][:count] = 0 if regions.confidences is None else regions.confidences
        fields["classes"][:count] = -1 if regions.classes is None else regions.classes
        fields["features"][:count] = regions.features
        if not is_finite(fields["features"]):
            raise UserError(
                f"The features of image {self.store.ids[row]} contain NaN or exceed the float16 "
                "range (65,504). Check the weights or the feature file that produced them."
            )
        fields["checksums"][...] = _compute_row_checksum(list(fields.values())[:-1])
        for name, field in fields.items():
            data, offset = field.tobytes(), columns[name].offset + row * field.nbytes
            while data:  # on a full disk, a short write precedes ENOSPC
                bytes_written = os.pwrite(self._file_descriptor, data, offset)
                data, offset = data[bytes_written:], offset + bytes_written


def is_finite(features: Array) -> bool:
    """Test the exponent bits of a float16 array; `np.isfinite` would convert each element first."""
    return bool((features.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)


@contextmanager
def open_row_writer(path: Path) -> Iterator[RowWriter]:
    store = FeatureStore(path, verify_rows=False)
    with path.open("r+b", buffering=0) as file:
        yield RowWriter(store, file.fileno())
        os.fsync(file.fileno())


def create_store(
    path: Path,
    ids: Sequence[object],
    max_regions: int,
    feature_width: int,
    extractor: Mapping[str, Any],
) -> None:
    """Create a store as a sparse file: a row uses no disk space until it is written."""
    string_ids = [str(image_id) for image_id in ids]
    encoded_ids = np.array([image_id.encode() for image_id in string_ids])
    header = {
        "extractor": json.dumps(extractor, sort_keys=True),
        "checksum": _compute_header_checksum(string_ids, extractor),
    }
    # With a Python file object, h5py reports a full disk as an ordinary OSError.
    with path.open("w+b") as raw_file, h5py.File(raw_file, "w") as file:
        for key, value in STORE_FORMAT.build_header(header).items():
            file.attrs[key] = np.bytes_(value) if isinstance(value, str) else value
        id_dtype = h5py.string_dtype("utf-8", encoded_ids.itemsize)
        file.create_dataset("ids", data=encoded_ids.astype(id_dtype), track_times=False)
        for name, (dtype, row_shape) in _build_schema(max_regions, feature_width).items():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            shape = (len(string_ids), *row_shape)
            file.create_dataset(
                name, shape, dtype, dcpl=properties, fill_time="never", track_times=False
            )


def write_store(
    path: Path,
    ids: Sequence[object],
    regions: Iterable[Regions],
    max_regions: int,
    extractor: Mapping[str, Any],
) -> None:
    """Write a complete store atomically, streaming one item of `regions` per id."""
    iterator = iter(regions)
    first_regions = next(iterator)
    with replace_atomically(path) as temporary_path:
        create_store(temporary_path, ids, max_regions, first_regions.features.shape[1], extractor)
        with open_row_writer(temporary_path) as writer:
            all_regions = chain([first_regions], iterator)
            for row, image_regions in zip(range(len(ids)), all_regions, strict=True):
                writer.write_row(row, image_regions)


def _compute_header_checksum(ids: Sequence[str], extractor: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([ids, extractor], sort_keys=True).encode())


def _compute_row_checksum(fields: Iterable[Array]) -> int:
    checksum = 0
    for field in fields:
        checksum = zlib.crc32(field.data, checksum)
    return checksum
