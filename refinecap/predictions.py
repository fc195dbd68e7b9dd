"""A model's captions with their concepts and logit biases. Loading does not import PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from refinecap.datasets.manifest import ImageId
from refinecap.formats import Array, Format, format_rerun_hint
from refinecap.text.vocabulary import Vocabulary

PREDICTIONS_FORMAT = Format("predictions", 1, format_rerun_hint("decode"))
# The stored keys of the array fields, in field order. The file format fixes their spelling.
_ARRAY_KEYS = ("tokens", "cut", "bonuses", "confidences", "regions")


@dataclass(frozen=True)
class Predictions:
    ids: list[ImageId]
    vocabulary: Vocabulary
    tokens: Array
    """(images, max_length): word ids, then END unless the caption was truncated, then PAD."""
    truncated: Array
    """(images,): True if the caption reached `max_length` without END."""
    logit_biases: Array
    """(images, max_length): the logit bias that the head added to each generated token."""
    confidences: Array
    """(images, concepts), in `vocabulary.concepts` order. Has 0 columns without refinement."""
    regions: Array
    """(images, concepts): the index of each concept's highest-scoring region."""

    def save(self, path: Path) -> None:
        values = self.tokens, self.truncated, self.logit_biases, self.confidences, self.regions
        arrays = dict(zip(_ARRAY_KEYS, values, strict=True))
        header = {"ids": self.ids, "vocabulary": self.vocabulary.to_dict()}
        PREDICTIONS_FORMAT.write_arrays(path, arrays, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, header = PREDICTIONS_FORMAT.read_arrays(path)
        vocabulary = Vocabulary.from_dict(header["vocabulary"])
        return cls(header["ids"], vocabulary, *(arrays[key] for key in _ARRAY_KEYS))
