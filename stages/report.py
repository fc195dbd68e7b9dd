"""The report stage: one HTML page with the scores, the curves and a gallery of the test images."""

import json
from pathlib import Path
from typing import Any

import click

from refinecap.console import Command, log_message
from refinecap.datasets.image_directory import get_image_directory
from refinecap.datasets.leakage import read_leakage
from refinecap.datasets.manifest import read_captions, read_images
from refinecap.errors import UserError
from refinecap.formats import format_rerun_hint
from refinecap.metrics.tokenizers.selection import detect_tokenizer
from refinecap.params import load_params
from refinecap.predictions import Predictions
from refinecap.report.curves import build_calibration_chart, build_training_charts, read_curves
from refinecap.report.gallery import Gallery, System
from refinecap.report.images import find_images
from refinecap.report.run import write_report
from refinecap.text.corpus import Corpus
from stages import paths


@click.command(cls=Command)
def main() -> None:
    """Write the run's report."""
    params = load_params()
    all_images = read_captions(paths.REFERENCES)
    tokenizer = detect_tokenizer(text for image in all_images for text in image.captions)
    images = [image for image in all_images if image.split == "test"]
    ids, references = [image.id for image in images], [image.captions for image in images]
    test_predictions = _load_predictions("test")
    xe_system, scst_system = (
        System(
            model.upper(),
            _read_test_captions(model, ids),
            test_predictions[model],
            show_concepts=model == "scst",
        )
        for model in paths.MODELS
    )
    image_list, image_directory = read_images(paths.IMAGES), get_image_directory(params.data)
    gallery_images = find_images(ids, image_list, image_directory, paths.FEATURES)

    charts = build_training_charts(
        read_curves([paths.get_curve_path(model) for model in paths.MODELS])
    )
    split, predictions = (
        ("test", test_predictions) if any(references) else ("validation", _load_predictions("val"))
    )
    if calibration_chart := build_calibration_chart(split, Corpus.load(paths.CORPUS), predictions):
        charts.append(calibration_chart)

    scores = {
        f"{model}_{split}": _read_json(paths.get_scores_path(model, split), "score")
        for model in paths.MODELS
        for split in paths.SCORED_SPLITS
    }
    gallery = Gallery(ids, references, (xe_system, scst_system), gallery_images, tokenizer)
    diagnostics = _read_json(paths.DIAGNOSTICS, "score")
    leakage_warnings = read_leakage(paths.LEAKAGE).format_warnings()
    write_report(
        paths.REPORT, gallery, scores, diagnostics, charts, params.runtime.workers, leakage_warnings
    )
    log_message(f"Open {paths.REPORT} in a browser.")


def _load_predictions(split: str) -> dict[str, Predictions]:
    return {
        model: Predictions.load(paths.get_predictions_path(model, split)) for model in paths.MODELS
    }


def _read_test_captions(model: str, ids: list[int | str]) -> list[str]:
    path = paths.get_captions_path(model, "test")
    caption_by_id = {
        str(record["image_id"]): record["caption"] for record in _read_json(path, "decode")
    }
    if missing_ids := [image_id for image_id in ids if str(image_id) not in caption_by_id]:
        raise UserError(
            f"{path} has no caption for image id {missing_ids[0]}. {format_rerun_hint('decode')}"
        )
    return [caption_by_id[str(image_id)] for image_id in ids]


def _read_json(path: Path, stage: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(
            f"Cannot parse {path} as JSON: {error}. {format_rerun_hint(stage)}"
        ) from error


if __name__ == "__main__":
    main()
