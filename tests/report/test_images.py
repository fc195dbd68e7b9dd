import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from refinecap.report import page
from refinecap.report.gallery import MAX_CARDS, Gallery, System
from refinecap.report.images import GalleryImage, encode_thumbnails


def test_extrapolated_page_size_at_max_cards_is_within_limit(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
    noise.resize((640, 480)).save(tmp_path / "noise.jpg")
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", page.MAX_PAGE_BYTES // 100)

    def measure_page_bytes(card_count):
        caption = "a man in a red shirt rides a brown horse along the beach"
        system = System("a", [caption] * card_count)
        image = GalleryImage(tmp_path / "noise.jpg", (640, 480), rng.random((50, 4)) * 480)
        gallery = Gallery(
            range(card_count), [[caption] * 5] * card_count, (system, system), [image] * card_count
        )
        page.write_page(
            tmp_path / "page.html", "comparison.html", gallery, differences={}, notes=()
        )
        return (tmp_path / "page.html").stat().st_size

    overhead_bytes = measure_page_bytes(0)
    gallery_bytes = measure_page_bytes(MAX_CARDS // 100) - overhead_bytes
    assert 10e6 < overhead_bytes + 100 * gallery_bytes < 15e6


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_thumbnail_applies_exif_orientation(tmp_path, suffix):
    image, exif = Image.new("RGB", (2000, 1000), "blue"), Image.Exif()
    image.paste("red", (0, 0, 1000, 1000))
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise: left maps to top
    image.save(tmp_path / f"image.{suffix}", exif=exif)
    [encoded] = encode_thumbnails([tmp_path / f"image.{suffix}"], 10**6, workers=0)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert thumbnail.size == (240, 480)
    assert thumbnail.getpixel((120, 20)) == pytest.approx((255, 0, 0), abs=10)


def test_unreadable_image_is_logged_and_preserves_other_thumbnails(tmp_path, capsys):
    Image.new("RGB", (99, 99)).save(tmp_path / "valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:-100])
    files = [tmp_path / "truncated.jpg", None, tmp_path / "valid.jpg", tmp_path / "missing.jpg"]
    thumbnails = encode_thumbnails(files, 10**6, 2)
    assert [bool(thumbnail) for thumbnail in thumbnails] == [False, False, True, False]
    assert f"without a thumbnail: 2 (first: {files[0]})" in capsys.readouterr().err
