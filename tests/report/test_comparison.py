import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from refinecap.datasets.image_directory import get_image_directory
from refinecap.datasets.manifest import read_captions, read_images
from refinecap.params import load_params
from refinecap.predictions import Predictions
from refinecap.report import comparison_gallery
from refinecap.report.comparison import write_comparison
from refinecap.report.gallery import MAX_CARDS, Gallery, System
from refinecap.report.images import find_images
from stages import paths
from tests.report.html_page import ParsedPage, evaluate_in_browser
from tests.report.synthetic_run import write_run_outputs

DIFFERENCES = {"CIDEr-D": {"a": 0.5, "b": 0.75, "low": -0.01, "high": 0.5, "p": 0.062}}


def test_comparison_renders_without_predictions_or_images(tmp_path):
    system_name = '"><script>a</script>.json'
    ids = range(60)
    references = [[f"a dog number {image_id}"] for image_id in ids]
    systems = (
        System(system_name, ["a dog"] * 60),
        System("b.json", [captions[0] for captions in references]),
    )
    path = tmp_path / "page.html"
    write_comparison(
        path, Gallery(ids, references, systems), DIFFERENCES, [f"{system_name} is no worse."]
    )
    page = ParsedPage(path)
    assert len(page.scripts) == 3
    assert f"{system_name} is no worse." in page.text
    assert "CIDEr-D 0.500 0.750 +0.250 \N{MINUS SIGN}0.010 to +0.500 0.062" in page.text
    script = """
        while (!getElement("show-more").hidden) getElement("show-more").click();
        return [getElement("cards").children.length, document.querySelector(".label").textContent];
    """
    assert evaluate_in_browser(path, script) == [60, f"{system_name}CIDEr-D 0.00"]


def test_concepts_are_omitted_when_caption_differs_from_predictions(scenes, tmp_path):
    write_run_outputs(*scenes)
    results = json.loads(paths.get_captions_path("scst", "test").read_text())
    ids, captions = zip(*((row["image_id"], row["caption"]) for row in results), strict=True)
    predictions = Predictions.load(paths.get_predictions_path("scst", "test"))
    systems = (
        System("stale", ["another caption"] * 4, predictions),
        System("fresh", captions, predictions),
    )
    image_directory = get_image_directory(load_params().data)
    images = find_images(ids, read_images(paths.IMAGES), image_directory, paths.FEATURES)
    gallery = Gallery(ids, [[caption] for caption in captions], systems, images)
    write_comparison(tmp_path / "page.html", gallery, DIFFERENCES)
    page = ParsedPage(tmp_path / "page.html")
    assert all(page.thumbnails)
    for card in page.cards:
        assert ["concepts" in output for output in card["outputs"]] == [False, True]


def test_split_above_max_cards_is_subsampled_with_notice(tmp_path):
    image_count = 2 * MAX_CARDS
    system = System("a", ["a dog"] * image_count)
    gallery = Gallery(range(image_count), [()] * image_count, (system, system))
    write_comparison(tmp_path / "page.html", gallery, {})
    page = ParsedPage(tmp_path / "page.html")
    expected_ids = [str(image_id) for image_id in range(0, image_count, 2)]
    assert [card["id"] for card in page.cards] == expected_ids
    assert "5,000 of the 10,000 images" in page.text


@pytest.mark.parametrize(
    ("lock_text", "has_boxes"),
    [
        ("stages: {extract: {outs: [{path: data/features.h5, md5: abc}]}}", True),
        ("stages: {}", False),
        ("stages: {", False),
        ("", False),
    ],
)
def test_boxes_require_a_readable_features_hash(scenes, lock_text, has_boxes):
    write_run_outputs(*scenes)
    Path("dvc.yaml").touch()
    Path(".dvc").mkdir(exist_ok=True)
    Path("dvc.lock").write_text(lock_text)
    image = read_captions(paths.REFERENCES)[0]
    results = SimpleNamespace(ids=[image.id], references=[image.captions])
    run = SimpleNamespace(revision=None)
    [gallery_image] = comparison_gallery._find_workspace_images(results, (run, run))
    assert (gallery_image.boxes is not None) == has_boxes
