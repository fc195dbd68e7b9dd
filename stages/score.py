"""Score both models' captions against the raw references, and write the diagnostics."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, product

import click
import numpy as np

from refinecap.console import Command, log_message, track_progress
from refinecap.datasets.external_inputs import list_input_files
from refinecap.datasets.manifest import CaptionedImage, read_captions
from refinecap.files import write_text
from refinecap.metrics.diagnostics.captions import (
    compute_caption_diagnostics,
    find_training_duplicates,
)
from refinecap.metrics.diagnostics.chair import InstanceAnnotations
from refinecap.metrics.diagnostics.concepts import compute_precision_recall
from refinecap.metrics.evaluation import (
    build_signature,
    compute_reference_checksum,
    evaluate_systems,
)
from refinecap.metrics.inputs.results import Results, match_results, read_results
from refinecap.metrics.names import NATIVE_METRICS, Tokenizer
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tables import format_table
from refinecap.metrics.tokenizers.selection import detect_tokenizer, tokenize_captions
from refinecap.params import ScoreParams, load_params
from refinecap.predictions import Predictions
from refinecap.text.corpus import Corpus
from stages import paths

ModelSplit = tuple[str, str]
"""(model name, split name)"""
MetricValues = dict[str, float]


@click.command(cls=Command)
def main() -> None:
    """Write one metric file per model and split, and one diagnostics file."""
    params = load_params().score
    instance_paths = list_input_files("score.instances", params.instances, pattern="*.json")
    instances = InstanceAnnotations(instance_paths) if instance_paths else None
    images = read_captions(paths.REFERENCES)
    keys = product(paths.MODELS, paths.SCORED_SPLITS)
    results = {key: read_results(paths.get_captions_path(*key)) for key in keys}
    tokenizer = detect_tokenizer(text for image in images for text in image.captions)
    scores = _compute_scores(results, images, params, tokenizer)
    diagnostics = _compute_diagnostics(results, images, instances, tokenizer)
    for key in results:
        write_text(paths.get_scores_path(*key), _format_json(scores.get(key, {})))
    rounded = {"_".join(key): _round_values(values) for key, values in diagnostics.items()}
    write_text(paths.DIAGNOSTICS, _format_json(rounded))


def _compute_scores(
    results: Mapping[ModelSplit, Results],
    images: Sequence[CaptionedImage],
    params: ScoreParams,
    tokenizer: Tokenizer,
) -> dict[ModelSplit, dict[str, float | str]]:
    """Return the content of each metric file."""
    scorers: dict[str, Scorer] = {}
    systems: dict[ModelSplit, tuple[Scorer, list[str]]] = {}
    for split in paths.SCORED_SPLITS:
        if not any(image.captions for image in images if image.split == split):
            log_message(f"The {split} split has no references, so its metric files are empty.")
            continue
        matched = {
            model: match_results(results[model, split], images, split) for model in paths.MODELS
        }
        scorers[split] = Scorer(matched[paths.MODELS[0]].references, tokenizer)
        systems |= {(model, split): (scorers[split], matched[model].captions) for model in matched}
    metrics = [*NATIVE_METRICS, *["METEOR"] * params.meteor, *["SPICE"] * params.spice]
    system_scores = evaluate_systems(list(systems.values()), metrics)
    corpus_scores = {key: scores.corpus for key, scores in zip(systems, system_scores, strict=True)}
    if system_scores:
        metric_names = list(system_scores[0].corpus)
        rows = [
            [" ".join(key), *(f"{value:.4f}" for value in scores.values())]
            for key, scores in corpus_scores.items()
        ]
        log_message(format_table(["", *metric_names], rows))
        for split, scorer in scorers.items():
            log_message(f"{split}: {build_signature(scorer, metric_names)}")
    # `dvc metrics diff` lists these two keys when the runs were scored on different references.
    return {
        (model, split): {
            **_round_values(scores),
            "images": len(scorers[split].reference_tokens),
            "references": f"crc32:{compute_reference_checksum(scorers[split])}",
        }
        for (model, split), scores in corpus_scores.items()
    }


def _compute_diagnostics(
    results: Mapping[ModelSplit, Results],
    images: Sequence[CaptionedImage],
    instances: InstanceAnnotations | None,
    tokenizer: Tokenizer,
) -> dict[ModelSplit, MetricValues]:
    tokens = {
        key: tokenize_captions([text for _, text in results[key].captions], tokenizer)
        for key in results
    }
    train_captions = [text for image in images if image.split == "train" for text in image.captions]
    training_duplicates = find_training_duplicates(
        chain(*tokens.values()),
        track_progress(train_captions, "finding duplicates", "captions"),
        tokenizer,
    )
    corpus = Corpus.load(paths.CORPUS)
    image_by_id = {str(image.id): image for image in images}
    diagnostics = {}
    for key, captions in tokens.items():
        predictions = Predictions.load(paths.get_predictions_path(*key))
        values = {"cut": float(predictions.truncated.mean())}
        values |= compute_caption_diagnostics(captions, training_duplicates)
        values |= _compute_concept_metrics(predictions, corpus)
        if instances is not None:
            image_ids = [image_id for image_id, _ in results[key].captions]
            references = [
                tokenize_captions(image_by_id[image_id].captions, tokenizer)
                for image_id in image_ids
            ]
            chair = instances.compute_chair(image_ids, captions, references)
            if not chair:
                log_message(
                    f"Skipping CHAIR of {' '.join(key)}: no caption of an annotated image mentions "
                    "a category of score.instances."
                )
            values |= chair
            if unannotated_count := sum(image_id not in instances for image_id in image_ids):
                log_message(
                    f"CHAIR of {' '.join(key)} excludes {unannotated_count:,} images that are not "
                    "in score.instances."
                )
        diagnostics[key] = values
    return diagnostics


def _compute_concept_metrics(predictions: Predictions, corpus: Corpus) -> MetricValues:
    row_by_id = {str(image_id): row for row, image_id in enumerate(corpus.ids)}
    rows = np.array([row_by_id[str(image_id)] for image_id in predictions.ids])
    has_references = np.diff(corpus.image_starts)[rows] > 0
    confidences = predictions.confidences[has_references]
    if not confidences.size:
        return {}
    labels = corpus.compute_concept_labels(predictions.vocabulary, rows[has_references])
    precision, recall = compute_precision_recall(confidences, labels, top_k=10)
    return {"concept_precision_at_10": precision, "concept_recall_at_10": recall}


def _round_values(values: MetricValues) -> MetricValues:
    return {name: round(value, 5) for name, value in values.items()}


def _format_json(content: Mapping[str, object]) -> str:
    return json.dumps(content, indent=2) + "\n"


if __name__ == "__main__":
    main()
