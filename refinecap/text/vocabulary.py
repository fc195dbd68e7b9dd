"""A model's output vocabulary, and the subset of its words that are concepts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np

from refinecap.errors import UserError
from refinecap.formats import Array, Format, format_rerun_hint
from refinecap.metrics.tokenizers.scripts import UNSPACED_SCRIPT as UNSPACED_SCRIPT

PAD, START, END, UNKNOWN = 0, 1, 2, 3
SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unk>")
VOCABULARY_FORMAT = Format("vocabulary", 1, format_rerun_hint("vocab"))

CLITICS = frozenset(("'s", "n't", "'m", "'re", "'ve", "'ll", "'d"))
"""Separate tokens, as in the PTB tokenizer, that are detokenized without a leading space."""


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]
    """The special tokens, then words by descending training count."""
    concepts: tuple[str, ...]
    unspaced: bool = False
    """True if the training captions have no spaces between `UNSPACED_SCRIPT` words."""

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def token_to_id(self) -> dict[str, int]:
        return {word: token_id for token_id, word in enumerate(self.words)}

    @property
    def concept_ids(self) -> Array:
        return np.array([self.token_to_id[concept] for concept in self.concepts], dtype=np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        """Detokenize `ids` up to the first END or PAD token."""
        return "".join(self.decode_pieces(ids))

    def decode_pieces(self, ids: Iterable[int]) -> list[str]:
        """Return one string per token, with its leading space; `decode` concatenates them."""
        word_ids = takewhile(lambda token: token not in (END, PAD), ids)
        return add_leading_spaces([self.words[token] for token in word_ids], self.unspaced)

    def merge_entries(self, other: Vocabulary, keep_concepts: bool) -> Self:
        """Append the new entries of `other`. Existing ids are preserved for pretrained weights."""
        new_concepts = () if keep_concepts else other.concepts
        return replace(
            self,
            words=tuple(dict.fromkeys(self.words + other.words)),
            concepts=tuple(dict.fromkeys(self.concepts + new_concepts)),
            unspaced=other.unspaced,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "words": list(self.words),
            "concepts": list(self.concepts),
            "unspaced": self.unspaced,
        }

    @classmethod
    def from_dict(cls, content: Any) -> Self:
        if validation_error := _find_validation_error(content):
            raise UserError(f"The stored vocabulary is corrupt: {validation_error}.")
        words, concepts = tuple(content["words"]), tuple(content["concepts"])
        return cls(words, concepts, content.get("unspaced", False))

    def save(self, path: Path) -> None:
        VOCABULARY_FORMAT.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: Path) -> Self:
        content = VOCABULARY_FORMAT.read_json(path)
        if validation_error := _find_validation_error(content):
            raise VOCABULARY_FORMAT.build_corruption_error(path, validation_error)
        return cls.from_dict(content)


def add_leading_spaces(words: Sequence[str], unspaced_scripts: bool = False) -> list[str]:
    """Prefix each word with a space, unless it attaches to the previous word."""
    pieces = list(words[:1])
    for left, right in pairwise(words):
        is_attached = (
            right in CLITICS
            or (left[-1] == "'" and left[0] != "'")  # l'homme, but not rock 'n' roll
            or (unspaced_scripts and UNSPACED_SCRIPT.search(left[-1] + right[0]))
        )
        pieces.append(right if is_attached else " " + right)
    return pieces


def _find_validation_error(content: Any) -> str | None:
    if not isinstance(content, Mapping):
        return f"expected a JSON object, got {type(content).__name__}"
    for key in ("words", "concepts"):
        entries = content.get(key)
        if not isinstance(entries, list) or not all(
            entry and isinstance(entry, str) for entry in entries
        ):
            return f"`{key}` is not a list of non-empty strings"
        if len(set(entries)) < len(entries):
            return f"`{key}` contains a duplicate"
    if tuple(content["words"][: len(SPECIAL_TOKENS)]) != SPECIAL_TOKENS:
        return f"`words` does not start with the special tokens {SPECIAL_TOKENS}"
    if not set(content["concepts"]) <= set(content["words"][len(SPECIAL_TOKENS) :]):
        return "`concepts` contains a special token or a word that is not in `words`"
    if not isinstance(content.get("unspaced", False), bool):
        return "`unspaced` is not a boolean"
    return None
