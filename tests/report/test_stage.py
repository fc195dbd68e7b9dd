import base64
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from pycocoevalcap.cider.cider import Cider

from refinecap.datasets.demo.cache import SCENE_SIZE
from refinecap.datasets.leakage import Leakage, write_leakage
from refinecap.metrics.tokenizers.ptb import tokenize
from refinecap.predictions import Predictions
from stages import paths
from stages.report import main
from tests.report.html_page import ParsedPage, evaluate_in_browser
from tests.report.synthetic_run import SCST_CURVE, XE_CURVE, write_run_outputs

HTML_MARKUP = "</script><script>document.body.remove()</script> <!-- <img src=x> {{ 7 * 7 }} & \"'"


def run_report_stage():
    result = CliRunner().invoke(main, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return ParsedPage(paths.REPORT)


def test_cards_match_predictions_by_image_id(scenes):
    images, _, boxes = scenes
    write_run_outputs(*scenes)
    page = run_report_stage()
    predictions = Predictions.load(paths.get_predictions_path("scst", "test"))
    rows = [row for row, image in enumerate(images) if image.split == "test"]
    assert [card["id"] for card in page.cards] == [str(images[row].id) for row in rows]
    for card, thumbnail, row in zip(page.cards, page.thumbnails, rows, strict=True):
        prediction_row, output = predictions.ids.index(images[row].id), card["outputs"][1]
        assert card["references"] == list(images[row].captions)
        assert "".join(output["words"]) == images[row].captions[0].lower().rstrip(" .")
        word_count = len(output["words"])
        assert output["logit_biases"] == pytest.approx(
            predictions.logit_biases[prediction_row, :word_count], abs=0.0051
        )
        top_concept = predictions.confidences[prediction_row].argmax()
        word, confidence, _, region = output["concepts"][0]
        assert word == predictions.vocabulary.concepts[top_concept]
        assert confidence == pytest.approx(
            predictions.confidences[prediction_row, top_concept], abs=0.0051
        )
        normalized_boxes = (
            np.frombuffer(base64.b64decode(card["boxes"]), np.uint8).reshape(-1, 4) / 255
        )
        expected = boxes[row][predictions.regions[prediction_row, top_concept]]
        assert normalized_boxes[region] * (SCENE_SIZE * 2) == pytest.approx(expected, abs=0.5)
        assert Image.open(io.BytesIO(base64.b64decode(thumbnail))).size == SCENE_SIZE


def test_card_scores_equal_pycocoevalcap(scenes):
    write_run_outputs(*scenes)
    cards = run_report_stage().cards
    references = {
        card["id"]: [" ".join(tokenize(text)) for text in card["references"]] for card in cards
    }
    for system_index in (0, 1):
        outputs = {card["id"]: card["outputs"][system_index] for card in cards}
        candidates = {
            image_id: [" ".join(tokenize("".join(output["words"])))]
            for image_id, output in outputs.items()
        }
        _, expected = Cider().compute_score(references, candidates)
        assert [output["score"] for output in outputs.values()] == pytest.approx(expected, abs=6e-4)


def test_report_renders_scores_diagnostics_and_curves(scenes):
    write_run_outputs(*scenes)
    text = run_report_stage().text
    assert "CIDEr-D 0.780 1.030 0.790 1.040" in text
    assert "CIDEr-D 1.040 +0.250 against XE" in text
    assert "words used 1,234" in text
    assert "METEOR" not in text
    for point in ("XE, epoch 4: 0.700", "SCST, epoch 4: 0.900", "Baseline, epoch 4: 0.540"):
        assert point in text
    assert "Concept calibration (test)" in text


def test_stage_is_deterministic_without_pytorch_or_external_links(scenes):
    write_run_outputs(*scenes)
    page, first_html = run_report_stage(), paths.REPORT.read_bytes()
    program = (
        "import sys; from stages.report import main; main(standalone_mode=False);"
        "sys.exit(bool({'torch', 'spacy'} & set(sys.modules)))"
    )
    environment = {"PYTHONPATH": str(Path(paths.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert paths.REPORT.read_bytes() == first_html
    assert str(Path.cwd()).encode() not in first_html
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith(("#", "data:")) for link in links)


def test_report_omits_concepts_without_refinement(scenes):
    write_run_outputs(*scenes, refine=False)
    page = run_report_stage()
    assert all(
        set(output) == {"words", "score"} for card in page.cards for output in card["outputs"]
    )
    assert "calibration" not in page.text
    assert "refinement" not in page.text


def test_report_falls_back_to_validation_without_test_references(scenes):
    images, files, boxes = scenes
    images = [replace(image, captions=()) if image.split == "test" else image for image in images]
    write_run_outputs(images, files, boxes)
    page = run_report_stage()
    assert not any("score" in output for card in page.cards for output in card["outputs"])
    assert "CIDEr-D 1.030 +0.250" in page.text
    assert "Concept calibration (validation)" in page.text
    assert "Best first" not in page.text


def test_report_renders_without_image_files_or_boxes(scenes):
    images, files, boxes = scenes
    write_run_outputs(images, files, [image_boxes * 0 for image_boxes in boxes])
    shutil.rmtree(".scratch")
    page = run_report_stage()
    assert page.thumbnails == [None] * 4
    assert not any("boxes" in card for card in page.cards)
    regions = {concept[3] for card in page.cards for concept in card["outputs"][1]["concepts"]}
    assert regions == {None}


@pytest.mark.parametrize("line_count", [1, 2])
def test_report_accepts_curves_with_zero_or_one_row(scenes, line_count):
    write_run_outputs(*scenes)
    for name, curve in (("xe", XE_CURVE), ("scst", SCST_CURVE)):
        paths.get_curve_path(name).write_text("\n".join(curve.splitlines()[:line_count]) + "\n")
    text = run_report_stage().text
    assert ("SCST, epoch 3: 0.800" in text) == (line_count == 2)
    assert "SCST reward" not in text


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (paths.get_curve_path("xe"), "<<<<<<< HEAD\n" + XE_CURVE),
        (paths.DIAGNOSTICS, "{"),
        (paths.get_captions_path("xe", "test"), "[]"),
    ],
)
def test_corrupt_input_error_includes_path(scenes, path, content):
    write_run_outputs(*scenes)
    path.write_text(content)
    result = CliRunner().invoke(main, catch_exceptions=False)
    assert result.exit_code == 1
    assert str(path) in result.stderr
    assert not paths.REPORT.exists()


def test_browser_escapes_markup_and_applies_sort_search_and_highlight(scenes):
    images, files, boxes = scenes
    images[-1] = replace(images[-1], id=HTML_MARKUP, captions=(HTML_MARKUP, "A lone Zébra"))
    files[-1] = replace(files[-1], id=HTML_MARKUP)
    write_run_outputs(images, files, boxes)
    page = run_report_stage()
    assert len(page.scripts) == 3
    assert page.cards[-1]["references"][0] == HTML_MARKUP
    dom_state = evaluate_in_browser(
        paths.REPORT,
        """
        const getTexts = (selector) =>
          [...document.querySelectorAll(selector)].map((element) => element.textContent);
        const setControl = (id, value, event) => {
          getElement(id).value = value;
          getElement(id).dispatchEvent(new Event(event));
          return getTexts(".image-id");
        };
        const descending = setControl("order", "score-descending", "change");
        const ascending = setControl("order", "score-ascending", "change");
        const searchResults = setControl("search", "ZÉBRA lone", "input");
        document.querySelector(".concept").click();
        return {descending, ascending, searchResults,
                references: getTexts(".references p"), captions: getTexts(".caption"),
                highlightX: +document.querySelector(".highlight").getAttribute("x"),
                scriptCount: document.scripts.length};
        """,
    )
    sorted_cards = sorted(page.cards, key=lambda card: card["outputs"][1]["score"])
    expected_order = [f"Image {card['id']}" for card in sorted_cards]
    assert dom_state["ascending"] == dom_state["descending"][::-1] == expected_order
    assert dom_state["searchResults"] == [f"Image {HTML_MARKUP}"]
    assert dom_state["references"][0] == HTML_MARKUP
    results = json.loads(paths.get_captions_path("scst", "test").read_text())
    assert dom_state["captions"][1] == results[0]["caption"]
    assert dom_state["scriptCount"] == 4  # 3 page scripts and the injected test script
    region = page.cards[-1]["outputs"][1]["concepts"][0][3]
    assert dom_state["highlightX"] == pytest.approx(boxes[-1][region][0], abs=0.5)


def test_missing_stored_size_falls_back_to_image_file_size(scenes):
    write_run_outputs(*scenes)
    expected_cards = run_report_stage().cards
    write_run_outputs(*scenes, size=(0, 0))
    assert run_report_stage().cards == expected_cards


def test_leakage_is_counted_beside_the_scores(scenes):
    write_run_outputs(*scenes)
    assert "Leakage" not in run_report_stage().text
    write_leakage(paths.LEAKAGE, Leakage({"val": 0, "test": 3}, {"val": 2, "test": 0}))
    text = run_report_stage().text
    assert "test images with a duplicate in train or val: 3." in text
    assert "val images that xe.start_from was trained on: 2." in text


def test_concept_with_unknown_region_has_no_box(scenes):
    write_run_outputs(*scenes)
    path = paths.get_predictions_path("scst", "test")
    predictions = Predictions.load(path)
    replace(predictions, regions=np.full_like(predictions.regions, -1)).save(path)
    cards = run_report_stage().cards
    assert {concept[-1] for card in cards for concept in card["outputs"][1]["concepts"]} == {None}
