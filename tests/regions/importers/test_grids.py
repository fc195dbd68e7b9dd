from pathlib import Path

import h5py
import numpy as np
import pytest

from refinecap.errors import UserError
from tests.regions.importers.test_importer import IMAGES, import_features

GRID = np.random.default_rng(0).random((14, 14, 64), np.float32)


def write_npz(features, boxes=None):
    for directory in ["f_att"] if boxes is None else ["f_att", "f_box"]:
        Path(directory).mkdir()
    for image in IMAGES:
        np.savez(f"f_att/{image.id}", feat=features)
        if boxes is not None:
            np.save(f"f_box/{image.id}", boxes)
    return "f_att"


def write_hdf5(features):
    with h5py.File("f.h5", "w") as file:
        file.update({f"{image.id}_features": features for image in IMAGES})
    return "f.h5"


@pytest.mark.parametrize("write_features", [write_npz, write_hdf5])
@pytest.mark.parametrize("features", [GRID, GRID.transpose(2, 0, 1)], ids=["hwc", "chw"])
def test_grid_is_pooled_over_the_whole_image(write_features, features):
    store = import_features(write_features(features), max_regions=50)
    expected = GRID.reshape(7, 2, 7, 2, 64).mean((1, 3)).reshape(49, 64)
    assert store.counts.tolist() == [49] * 3
    np.testing.assert_allclose(store.features[0, :49], expected, atol=1e-3)
    assert store.extractor["pooled_grid"] == [7, 7]


@pytest.mark.parametrize("shape", [(14, 14, 64), (196, 64)])
def test_grid_that_fits_is_unchanged(shape):
    store = import_features(write_npz(GRID.reshape(shape)), max_regions=196)
    assert np.array_equal(store.features[0], GRID.reshape(196, 64).astype(np.float16))
    assert "pooled_grid" not in store.extractor


@pytest.mark.parametrize(
    ("shape", "has_boxes"), [((196, 64), False), ((1, 196, 64), False), ((196, 64), True)]
)
def test_flattened_grid_is_not_truncated(shape, has_boxes):
    boxes = np.array([[x, y, x + 1, y + 1] for y in range(14) for x in range(14)])
    file = write_npz(GRID.reshape(shape), boxes if has_boxes else None)
    with pytest.raises(UserError, match=r"Set extract\.regions to 196"):
        import_features(file, max_regions=50)


def test_36_detections_without_boxes_are_truncated():
    store = import_features(write_npz(GRID.reshape(196, 64)[:36]), max_regions=20)
    assert store.counts.tolist() == [20] * 3
