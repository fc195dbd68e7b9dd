"""Per-image gallery cards, built as compact JSON objects that `templates/gallery.js` renders."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refinecap.datasets.manifest import ImageId
from refinecap.metrics.names import Tokenizer
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tokenizers.selection import tokenize_captions
from refinecap.predictions import Predictions
from refinecap.report.images import GalleryImage
from refinecap.text.vocabulary import UNSPACED_SCRIPT

MAX_CARDS = 5000
_TOP_CONCEPT_COUNT = 6
_MAX_BOXES = 50
"""A box at this index or higher is included only if it is a displayed concept's top region."""

Card = dict[str, Any]
SystemOutput = dict[str, Any]


@dataclass(frozen=True)
class System:
    name: str
    captions: Sequence[str]
    """One caption per image, in the order of `Gallery.ids`."""
    predictions: Predictions | None = None
    """The source of logit biases and concepts. Rows are matched by image id, in any order."""
    show_concepts: bool = True


@dataclass(frozen=True)
class Gallery:
    ids: Sequence[ImageId]
    references: Sequence[Sequence[str]]
    """The reference captions per image; an image's sequence may be empty."""
    systems: tuple[System, System]
    images: Sequence[GalleryImage] | None = None
    tokenizer: Tokenizer = "ptb-normalized"
    """The tokenizer of the scores that the page shows."""

    @property
    def displayed_indices(self) -> list[int]:
        """All image indices, or `MAX_CARDS` evenly spaced ones if there are more."""
        card_count = min(len(self.ids), MAX_CARDS)
        return [card_index * len(self.ids) // card_count for card_index in range(card_count)]

    def build_cards(self) -> list[Card]:
        system_scores = self._compute_cider_scores()
        system_rows = [_index_prediction_rows(system) for system in self.systems]
        cards = []
        for index in self.displayed_indices:
            image_id, references = str(self.ids[index]), self.references[index]
            outputs = []
            for system, row_by_id, score_by_index in zip(
                self.systems, system_rows, system_scores, strict=True
            ):
                row = row_by_id.get(image_id)
                output = _build_system_output(
                    system, system.captions[index], row, references, self.tokenizer
                )
                if index in score_by_index:
                    output["score"] = round(score_by_index[index], 3)
                outputs.append(output)
            card: Card = {"id": image_id, "references": list(references), "outputs": outputs}
            _add_boxes(card, self.images[index] if self.images else GalleryImage())
            cards.append(card)
        return cards

    def _compute_cider_scores(self) -> list[dict[int, float]]:
        indices = [index for index, references in enumerate(self.references) if references]
        if len(indices) < 2:  # CIDEr-D's IDF weights need at least two images
            return [{} for _ in self.systems]
        scorer = Scorer([self.references[index] for index in indices], self.tokenizer)
        scores = []
        for system in self.systems:
            result = scorer.score([system.captions[index] for index in indices], ["CIDEr-D"])
            scores.append(dict(zip(indices, result.per_image["CIDEr-D"].tolist(), strict=True)))
        return scores


def _index_prediction_rows(system: System) -> dict[str, int]:
    ids = system.predictions.ids if system.predictions else []
    return {str(image_id): row for row, image_id in enumerate(ids)}


def _build_system_output(
    system: System, caption: str, row: int | None, references: Sequence[str], tokenizer: Tokenizer
) -> SystemOutput:
    output: SystemOutput = {"words": [caption]}
    predictions = system.predictions
    if predictions is None or row is None:
        return output
    words = predictions.vocabulary.decode_pieces(predictions.tokens[row].tolist())
    if "".join(words) != caption:  # `predictions` belongs to a different caption
        return output
    if predictions.truncated[row]:
        output["truncated"] = True
    if predictions.confidences.shape[1]:
        logit_biases = predictions.logit_biases[row, : len(words)].tolist()
        output.update(words=words, logit_biases=[round(bias, 2) or 0 for bias in logit_biases])
        if system.show_concepts:
            output["concepts"] = _select_top_concepts(predictions, row, references, tokenizer)
    return output


def _select_top_concepts(
    predictions: Predictions, row: int, references: Sequence[str], tokenizer: Tokenizer
) -> list[Any]:
    """Return [word, confidence, in_reference, region index] for each top concept."""
    confidences = predictions.confidences[row]
    reference_words = {word for words in tokenize_captions(references, tokenizer) for word in words}
    concepts = []
    for column in np.argsort(-confidences, kind="stable")[:_TOP_CONCEPT_COUNT]:
        word = predictions.vocabulary.concepts[column]
        in_reference = word in reference_words or (
            UNSPACED_SCRIPT.search(word) is not None and any(word in text for text in references)
        )
        region = int(predictions.regions[row, column])
        concepts.append([word, round(float(confidences[column]), 2), int(in_reference), region])
    return concepts


def _add_boxes(card: Card, image: GalleryImage) -> None:
    """Add normalised boxes, quantised to uint8, and remap concepts' region indices to them."""
    concepts = [concept for output in card["outputs"] for concept in output.get("concepts", ())]
    box_index_by_region: dict[int, int] = {}
    if image.boxes is not None and image.size:
        concept_regions = {concept[-1] for concept in concepts}
        regions = [
            region
            for region in range(len(image.boxes))
            if region < _MAX_BOXES or region in concept_regions
        ]
        box_index_by_region = {region: index for index, region in enumerate(regions)}
        normalized_boxes = image.boxes[regions] / np.tile(image.size, 2)
        box_bytes = np.rint(normalized_boxes.clip(0, 1) * 255).astype(np.uint8).tobytes()
        card.update(size=image.size, boxes=base64.b64encode(box_bytes).decode())
    for concept in concepts:
        concept[-1] = box_index_by_region.get(concept[-1])
