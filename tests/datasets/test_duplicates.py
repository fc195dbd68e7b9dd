import base64

import numpy as np
import pytest
from PIL import Image, ImageDraw

from refinecap.datasets import perceptual_hashes
from refinecap.datasets.demo.scenes import COLORS, POLYGONS, make_scene
from refinecap.datasets.duplicates import group_duplicates
from refinecap.datasets.perceptual_hashes import (
    compute_cached_perceptual_hashes,
    compute_perceptual_hash,
)
from tests.datasets.samples import make_photo


def count_groups(tmp_path, images):
    hashes = []
    for image in images:
        image.save(tmp_path / "image.bmp")
        hashes.append(compute_perceptual_hash(tmp_path / "image.bmp"))
    return len(set(group_duplicates(hashes)))


def test_search_finds_planted_pairs_among_many_hashes():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2, (20_000, 256), np.uint8)
    copies = bits[:400].copy()
    flip_counts = [24, 34] * 200  # on either side of the threshold
    for row, flip_count in zip(copies, flip_counts, strict=True):
        row[rng.choice(256, flip_count, replace=False)] ^= 1
    rows = np.packbits(np.concatenate([bits, copies]), axis=1)
    labels = group_duplicates(["p" + base64.b64encode(bytes(r) + bytes(48)).decode() for r in rows])
    assert np.equal(labels[:400], labels[-400:]).tolist() == [True, False] * 200
    assert len(set(labels)) == 20_200


def test_demo_scenes_stay_apart(tmp_path):
    assert count_groups(tmp_path, (make_scene(0, n).image for n in range(200))) == 200


def test_flat_images_match_only_identical_pixels(tmp_path):
    images = [Image.new("L", (64, 64), level) for level in (0, 1, 2, 254, 255, 255)]
    assert count_groups(tmp_path, images) == 5


@pytest.mark.parametrize("radius", [4, 15, 25, 35, 60])
def test_shapes_on_a_blank_background_stay_apart(tmp_path, radius):
    images = []
    for shape in POLYGONS.keys() - {"ring"}:
        for color in ("red", "blue", "black"):
            images.append(Image.new("RGB", (256, 256), "white"))
            points = [(128 + x * radius, 128 + y * radius) for x, y in POLYGONS[shape]]
            ImageDraw.Draw(images[-1]).polygon(points, fill=COLORS[color])
    assert count_groups(tmp_path, images) == len(images)


def test_cache_is_keyed_by_digest_and_survives_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    make_photo(0).save(tmp_path / "a.png")
    (tmp_path / ".scratch").mkdir()
    (tmp_path / ".scratch/perceptual_hashes.sqlite").write_text("corrupt" * 100)
    for _ in range(2):
        expected = compute_cached_perceptual_hashes([tmp_path / "a.png"], ["digest"])
    monkeypatch.setattr(perceptual_hashes, "compute_perceptual_hash", None)
    assert compute_cached_perceptual_hashes([tmp_path / "renamed.png"], ["digest"]) == expected
