import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from refinecap.errors import UserError
from refinecap.regions.store import FeatureStore, Regions, normalize_boxes, write_store

IDS = [7, "café.jpg", "x"]
STORE_PATH = Path("features.h5")


def create_regions(count):
    features = np.arange(count * 4, dtype=np.float16).reshape(count, 4) + 1
    return Regions(features, features * 2, features[:, 0] / 16, np.arange(count), (640, 480))


def write_test_store(path=STORE_PATH):
    write_store(path, IDS, map(create_regions, (2, 3, 1)), 3, {"source": "test"})
    return path


def assert_store_contents(store):
    assert store.ids == ["7", "café.jpg", "x"]
    assert store.counts.tolist() == [2, 3, 1]
    assert store.sizes.tolist() == [[640, 480]] * 3
    assert store.extractor == {"source": "test"}
    for row, count in enumerate(store.counts):
        assert np.array_equal(store.features[row, :count], create_regions(count).features)
        assert np.array_equal(store.boxes[row, :count], create_regions(count).boxes)
        assert not store.features[row, count:].any()


def test_h5py_memmap_and_byte_offset_reads_match():
    store = FeatureStore(write_test_store())
    assert_store_contents(store)
    with h5py.File(STORE_PATH) as file:
        for name in ("counts", "boxes", "features", "confidences", "classes"):
            assert np.array_equal(file[name], getattr(store, name))
    raw_features = np.fromfile(STORE_PATH, np.float16, store.features.size, offset=store.offset)
    assert np.array_equal(raw_features, store.features.ravel())
    assert STORE_PATH.read_bytes() == write_test_store(Path("second.h5")).read_bytes()


def test_v1_store_is_readable():
    assert_store_contents(FeatureStore(Path(__file__).parents[1] / "samples" / "features-v1.h5"))


def test_newer_version_wrong_format_and_missing_file_are_rejected():
    with h5py.File(write_test_store(), "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(UserError, match="version 2"):
        FeatureStore(STORE_PATH)
    h5py.File(STORE_PATH, "w").close()
    with pytest.raises(UserError, match="another kind of file"):
        FeatureStore(STORE_PATH)
    with pytest.raises(UserError, match=r"absent\.h5.*missing"):
        FeatureStore(Path("absent.h5"))


def test_corruption_is_detected_or_leaves_contents_unchanged():
    original_bytes, generator = write_test_store().read_bytes(), random.Random(0)
    for trial in range(300):
        offset, path = generator.randrange(len(original_bytes)), Path(f"corrupt-{trial}.h5")
        corrupt_suffix = (
            bytes([original_bytes[offset] ^ 1 << generator.randrange(8)])
            + original_bytes[offset + 1 :]
        )
        path.write_bytes(original_bytes[:offset] + (corrupt_suffix if trial % 10 else b""))
        try:
            assert_store_contents(FeatureStore(path))
        except UserError as error:
            assert path.name in str(error)


def test_failed_write_leaves_no_file():
    infinite_regions = Regions(np.full((1, 4), np.inf, np.float16), np.zeros((1, 4)))
    with pytest.raises(UserError, match="image b contain NaN"):
        write_store(STORE_PATH, "ab", [create_regions(1), infinite_regions], 3, {})
    assert not list(Path().iterdir())


def read_batch(store, rows):
    batch = np.full((len(rows), 3, 4), np.nan, np.float16)
    store.read_batch(np.array(rows), batch)
    return batch


def test_concurrent_batch_reads_match_h5py():
    store = FeatureStore(write_test_store(), verify_rows=False)
    batch_rows = np.random.default_rng(0).integers(3, size=(50, 4))
    with ThreadPoolExecutor(4) as pool, h5py.File(STORE_PATH) as file:
        batches = list(pool.map(lambda rows: read_batch(store, rows), batch_rows))
        assert np.array_equal(batches, file["features"][:][batch_rows])


@pytest.mark.parametrize("dataset", ["features", "boxes", "counts", "sizes"])
def test_corrupt_row_is_rejected_on_every_read(dataset):
    with h5py.File(write_test_store(), "r+") as file:
        file[dataset][1] += 1
    store = FeatureStore(STORE_PATH, verify_rows=False)
    read_batch(store, [0, 2])
    for _ in range(2):
        with pytest.raises(UserError, match=r"checksum mismatch in row 1 \(image café"):
            read_batch(store, [0, 1])
        with pytest.raises(UserError, match="checksum mismatch in row 1"):
            store.read_normalized_boxes(np.array([1]))


def test_truncation_after_opening_is_rejected():
    store = FeatureStore(write_test_store())
    os.truncate(STORE_PATH, store.offset + 30)
    with pytest.raises(UserError, match="truncated at or before row 1"):
        read_batch(store, [0, 1])


def test_normalized_boxes_are_image_fractions_or_the_whole_image():
    features, boxes = np.ones((1, 4), np.float16), np.array([[50, 10, 100, 120]])
    regions = [
        Regions(features, boxes, size=(200, 100)),
        Regions(features, boxes),
        Regions(features, 0 * boxes, size=(200, 100)),
    ]
    write_store(STORE_PATH, "abc", regions, 2, {})
    store, whole_image = FeatureStore(STORE_PATH), [0, 0, 1, 1]
    actual = store.read_normalized_boxes(np.arange(3))
    assert actual.dtype == np.float32
    assert np.allclose(actual, [[[0.25, 0.1, 0.5, 1], whole_image], *[[whole_image] * 2] * 2])
    assert np.array_equal(normalize_boxes(boxes, (200, 100)), actual[0, :1])
    assert not store.has_boxes
    assert FeatureStore(write_test_store(Path("boxes.h5"))).has_boxes
