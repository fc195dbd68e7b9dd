"""N-gram counts of word-id sequences in flat arrays, shared by BLEU, CIDEr-D and the SCST reward.

An n-gram's key is `prefix * radix + last_word_id`, where `prefix` is the index of its first n - 1
words in the sorted keys of order n - 1 (0 for unigrams). Keys are therefore collision-free, and
looking up an n-gram takes n binary searches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]

MAX_ORDER = 4


def compute_offsets(lengths: Sequence[int] | Ints) -> Ints:
    """Return the start offset of each consecutive segment, followed by the total length."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def get_segment_ids(offsets: Ints) -> Ints:
    """Return the segment index of each element, given the result of `compute_offsets`."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(starts[i], starts[i] + lengths[i])` over all i."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


@dataclass(frozen=True)
class Sentences:
    word_ids: Ints
    """The non-negative word ids of all sentences, concatenated."""
    starts: Ints
    """(sentences + 1,): sentence s is `word_ids[starts[s]:starts[s + 1]]`."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def radix(self) -> int:
        """The maximum word id plus 1."""
        return int(self.word_ids.max(initial=0)) + 1


@dataclass(frozen=True)
class NgramCounts:
    """A sentence-by-n-gram count matrix for one order, in CSR layout; entries are its nonzeros."""

    keys: Ints
    """(n-grams,) int64, sorted. N-gram indices refer to this array."""
    starts: Ints
    """(sentences + 1,): sentence s has entries `starts[s]:starts[s + 1]`."""
    ngram_indices: Ints
    """(entries,) int32: n-gram index, ascending within a sentence."""
    counts: Ints
    """(entries,) int32: occurrences of the n-gram in the sentence."""

    @cached_property
    def entry_keys(self) -> Ints:
        """(entries,), sorted: `sentence_index * len(keys) + ngram_index`."""
        return get_segment_ids(self.starts) * len(self.keys) + self.ngram_indices


def count_ngrams(sentences: Sentences) -> Iterator[NgramCounts]:
    """Yield the n-gram counts of orders 1 to `MAX_ORDER`."""
    sentence_indices = get_segment_ids(sentences.starts)
    positions = np.arange(len(sentence_indices))  # start of each n-gram of the current order
    ngram_indices = np.zeros(len(positions), np.int64)
    for offset in range(MAX_ORDER):
        in_bounds = positions + offset < sentences.starts[sentence_indices + 1]
        positions, sentence_indices = positions[in_bounds], sentence_indices[in_bounds]
        keys = ngram_indices[in_bounds] * sentences.radix + sentences.word_ids[positions + offset]
        keys, ngram_indices = np.unique(keys, return_inverse=True)
        entry_keys, counts = np.unique(
            sentence_indices * len(keys) + ngram_indices, return_counts=True
        )
        entry_sentences, entry_ngrams = np.divmod(entry_keys, len(keys))
        starts = compute_offsets(np.bincount(entry_sentences, minlength=len(sentences)))
        yield NgramCounts(keys, starts, entry_ngrams.astype(np.int32), counts.astype(np.int32))


class References:
    """Precomputed reference statistics for BLEU and CIDEr-D. Each image has at least 1 reference.

    `image_starts`  (images + 1,): image i has references `image_starts[i]:image_starts[i + 1]`
    `lengths`       (references,): word counts
    `radix`         word ids >= `radix` occur in no reference
    `orders[n-1]`   the `NgramCounts` of order n
    `idf[n-1]`      (n-grams,): ln(image count) - ln(document frequency); TF-IDF is count * idf
    `unseen_idf`    the IDF of an n-gram that occurs in no reference
    `norms`         (4, references): the L2 norm of each reference's TF-IDF vector
    """

    def __init__(self, sentences: Sentences, image_starts: Ints) -> None:
        self.image_starts = np.asarray(image_starts, np.int64)
        if len(self.image_starts) < 2 or np.diff(self.image_starts).min() < 1:
            raise ValueError("`image_starts` needs at least 1 image and 1 reference per image.")
        self.lengths = sentences.lengths
        self.radix = sentences.radix
        self.unseen_idf = float(np.log(len(self.image_starts) - 1))
        self.ngrams_by_order = list(count_ngrams(sentences))
        self.idf = [self._compute_idf(ngrams) for ngrams in self.ngrams_by_order]
        self.norms = np.stack(
            list(map(compute_tfidf_norms, self.ngrams_by_order, self.idf, strict=False))
        )

    def _compute_idf(self, ngrams: NgramCounts) -> Floats:
        ngram_count = len(ngrams.keys)
        image_indices = get_segment_ids(ngrams.starts[self.image_starts])
        image_ngram_keys = np.sort(image_indices * ngram_count + ngrams.ngram_indices)
        unique_keys = image_ngram_keys[np.diff(image_ngram_keys, prepend=-1) != 0]
        document_frequencies = np.bincount(unique_keys % ngram_count, minlength=ngram_count)
        return self.unseen_idf - np.log(document_frequencies)


def compute_tfidf_norms(ngrams: NgramCounts, idf: Floats) -> Floats:
    squared_weights = (ngrams.counts * idf[ngrams.ngram_indices]) ** 2
    sentence_count = len(ngrams.starts) - 1
    return np.sqrt(np.bincount(get_segment_ids(ngrams.starts), squared_weights, sentence_count))


@dataclass(frozen=True)
class NgramMatches:
    """The n-grams of one order that occur in both a candidate and one of its references."""

    ngrams: NgramCounts
    """All candidate n-grams, including the unmatched ones."""
    idf: Floats
    """(n-grams,): the IDF of each key in `ngrams`."""
    entry_indices: Ints
    """(matches,), sorted: index of the entry in `ngrams`."""
    pair_indices: Ints
    """(matches,): index of the (candidate, reference) pair."""
    reference_counts: Ints
    """(matches,): occurrences of the n-gram in that reference."""


class NgramOverlap:
    """N-gram matches of each candidate with each reference of its image.

    `image_indices` maps candidates to images and may contain duplicates.
    """

    def __init__(self, references: References, candidates: Sentences, image_indices: Ints) -> None:
        self.references = references
        self.candidates = candidates
        self.pair_counts = np.diff(references.image_starts)[image_indices]
        self.pair_starts = compute_offsets(self.pair_counts)
        self.pair_candidates = get_segment_ids(self.pair_starts)
        self.pair_references = concatenate_ranges(
            references.image_starts[image_indices], self.pair_counts
        )
        self.matches_by_order = list(self._match_ngrams())

    def _match_ngrams(self) -> Iterator[NgramMatches]:
        references = self.references
        # Maps a candidate n-gram index to a reference n-gram index, or to -1 if it is unseen.
        index_map = np.zeros(1, np.int64)
        for ngrams, reference_ngrams, reference_idf in zip(
            count_ngrams(self.candidates), references.ngrams_by_order, references.idf, strict=True
        ):
            prefixes, word_ids = np.divmod(ngrams.keys, self.candidates.radix)
            keys = index_map[prefixes] * references.radix + word_ids  # < 0 for an unseen prefix
            index_map = _find_key_indices(
                reference_ngrams.keys, np.where(word_ids < references.radix, keys, -1)
            )
            idf = np.full(len(index_map), references.unseen_idf)
            idf[index_map >= 0] = reference_idf[index_map[index_map >= 0]]

            entry_indices = np.flatnonzero(index_map[ngrams.ngram_indices] >= 0)
            candidate_indices = get_segment_ids(ngrams.starts)[entry_indices]
            pair_counts = self.pair_counts[candidate_indices]
            pair_indices = concatenate_ranges(self.pair_starts[candidate_indices], pair_counts)
            entry_indices = np.repeat(entry_indices, pair_counts)
            query_keys = (
                self.pair_references[pair_indices] * len(reference_ngrams.keys)
                + index_map[ngrams.ngram_indices[entry_indices]]
            )
            reference_entries = _find_key_indices(reference_ngrams.entry_keys, query_keys)
            is_match = reference_entries >= 0
            reference_counts = reference_ngrams.counts[reference_entries[is_match]]
            yield NgramMatches(
                ngrams, idf, entry_indices[is_match], pair_indices[is_match], reference_counts
            )


def _find_key_indices(sorted_keys: Ints, query_keys: Ints) -> Ints:
    """Return the index of each query key in `sorted_keys`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(len(query_keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, query_keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == query_keys, indices, -1)
