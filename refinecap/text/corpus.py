"""All reference captions as lexicon indices, untruncated, in flat arrays with offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from refinecap.datasets.manifest import ImageId, Split
from refinecap.formats import Array, Format, format_rerun_hint
from refinecap.text.vocabulary import Vocabulary

CORPUS_FORMAT = Format("corpus", 1, format_rerun_hint("vocab"))
_ARRAY_FIELDS = ("words", "caption_starts", "image_starts")


@dataclass(frozen=True)
class Corpus:
    ids: list[ImageId]
    """All image ids, in manifest order."""
    splits: list[Split]
    lexicon: tuple[str, ...]
    """The distinct words of all splits, with no frequency threshold."""
    words: Array
    """(words,): indices into `lexicon`, with all captions concatenated."""
    caption_starts: Array
    """(captions + 1,): each caption's offset in `words`."""
    image_starts: Array
    """(images + 1,): each image's offset in `caption_starts`. An image may have no captions."""

    @classmethod
    def from_words(
        cls,
        ids: Sequence[ImageId],
        splits: Sequence[Split],
        references: Sequence[Sequence[Sequence[str]]],
    ) -> Self:
        """Build a corpus from `references[image][caption][word]`. Empty captions are dropped."""
        captions = [caption for image in references for caption in image if caption]
        lexicon = tuple(sorted(set(chain.from_iterable(captions))))
        index_by_word = {word: index for index, word in enumerate(lexicon)}
        words = np.fromiter(map(index_by_word.__getitem__, chain.from_iterable(captions)), np.int32)
        caption_starts = np.cumsum([0, *map(len, captions)], dtype=np.int64)
        caption_counts = (sum(map(bool, image)) for image in references)
        image_starts = np.cumsum([0, *caption_counts], dtype=np.int64)
        return cls(list(ids), list(splits), lexicon, words, caption_starts, image_starts)

    def get_split_rows(self, split: str) -> Array:
        return np.flatnonzero([image_split == split for image_split in self.splits])

    def encode(self, vocabulary: Vocabulary) -> Array:
        """Map `words` to token ids. Each unknown word gets a distinct id >= `len(vocabulary)`."""
        ids = np.array([vocabulary.token_to_id.get(word, -1) for word in self.lexicon], np.int32)
        is_unknown = ids < 0
        ids[is_unknown] = len(vocabulary) + np.arange(is_unknown.sum())
        return ids[self.words]

    def gather_words(self, rows: Array) -> tuple[Array, Array]:
        """Return the words of the images at `rows`, and each word's image as an index of `rows`."""
        image_offsets = self.caption_starts[self.image_starts]
        source_offsets, lengths = image_offsets[:-1][rows], np.diff(image_offsets)[rows]
        batch_indices = np.repeat(np.arange(len(lengths)), lengths)
        shifts = source_offsets - (np.cumsum(lengths) - lengths)
        return self.words[np.arange(len(batch_indices)) + shifts[batch_indices]], batch_indices

    def compute_concept_labels(self, vocabulary: Vocabulary, rows: Array) -> Array:
        """Return a (rows, concepts) mask: True if any reference contains the concept's word."""
        column_by_concept = {concept: column for column, concept in enumerate(vocabulary.concepts)}
        words, batch_indices = self.gather_words(np.asarray(rows, dtype=np.int64))
        lexicon_columns = [column_by_concept.get(word, -1) for word in self.lexicon]
        columns = np.array(lexicon_columns, np.int32)[words]
        labels = np.zeros((len(rows), len(column_by_concept)), dtype=bool)
        labels[batch_indices[columns >= 0], columns[columns >= 0]] = True
        return labels

    def save(self, path: Path) -> None:
        header = {"ids": self.ids, "splits": self.splits, "lexicon": self.lexicon}
        CORPUS_FORMAT.write_arrays(
            path, {name: getattr(self, name) for name in _ARRAY_FIELDS}, header
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, header = CORPUS_FORMAT.read_arrays(path)
        return cls(header["ids"], header["splits"], tuple(header["lexicon"]), **arrays)
