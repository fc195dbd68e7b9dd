"""SCST rewards: the metrics' own code on token ids, and the user's functions on text."""

import inspect
from collections.abc import Sequence

import numpy as np

from refinecap.errors import UserError
from refinecap.extensions import Extension
from refinecap.formats import Array
from refinecap.metrics.bleu import compute_bleu, compute_bleu_statistics
from refinecap.metrics.cider import compute_cider_d_from_overlap
from refinecap.metrics.rouge import compute_rouge_l
from refinecap.metrics.statistics.ngrams import (
    NgramOverlap,
    References,
    Sentences,
    compute_offsets,
    concatenate_ranges,
)
from refinecap.params import ScstParams
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, PAD, Vocabulary


class RewardScorer:
    """References are untruncated, and their out-of-vocabulary words have ids no sample contains."""

    def __init__(
        self,
        settings: ScstParams,
        corpus: Corpus,
        vocabulary: Vocabulary,
        rows: Array,
        reference_texts: Sequence[Sequence[str]],
    ) -> None:
        """`rows` are the training images, from which CIDEr-D takes its document frequencies."""
        self._settings, self._vocabulary = settings, vocabulary
        self._image_ids, self._reference_texts = corpus.ids, reference_texts
        self._functions = {
            name: Extension.find("scst.rewards", name).load_attribute("compute_rewards")
            for name in settings.extension_names
        }
        caption_counts = np.diff(corpus.image_starts)[rows]
        caption_indices = concatenate_ranges(corpus.image_starts[rows], caption_counts)
        lengths = np.diff(corpus.caption_starts)[caption_indices]
        word_ids = corpus.encode(vocabulary)[
            concatenate_ranges(corpus.caption_starts[caption_indices], lengths)
        ]
        if settings.reward_end_token:
            word_ids, lengths = np.insert(word_ids, np.cumsum(lengths), END), lengths + 1
        self._word_ids, self._caption_starts = word_ids, compute_offsets(lengths)
        sentences = Sentences(word_ids, self._caption_starts)
        self._references = References(sentences, compute_offsets(caption_counts))
        self._row_to_image_index = np.full(len(corpus.ids), -1)
        self._row_to_image_index[rows] = np.arange(len(rows))

    def score_samples(self, rows: Array, tokens: Array) -> dict[str, Array]:
        """Return each reward, (images, samples), of right-padded (images, samples, length) ids."""
        rows, padded = rows.repeat(tokens.shape[1]), tokens.reshape(-1, tokens.shape[2])
        is_scored = (padded != PAD) & ((padded != END) | self._settings.reward_end_token)
        samples = Sentences(padded[is_scored], compute_offsets(is_scored.sum(1)))
        overlap = NgramOverlap(self._references, samples, self._row_to_image_index[rows])
        scores = {}
        for name in self._settings.rewards:
            if name == "CIDEr-D":
                scores[name] = compute_cider_d_from_overlap(overlap)
            elif name == "ROUGE-L":
                scores[name] = self._compute_rouge_l(padded, is_scored, overlap)
            elif name in self._functions:
                scores[name] = self._call_extension(name, rows, padded)
            else:
                order = int(name.removeprefix("BLEU-"))
                scores[name] = compute_bleu(compute_bleu_statistics(overlap), order)
        return {name: values.reshape(tokens.shape[:2]) for name, values in scores.items()}

    def _compute_rouge_l(self, padded: Array, is_scored: Array, overlap: NgramOverlap) -> Array:
        starts = self._caption_starts
        references = [
            self._word_ids[starts[i] : starts[i + 1]].tolist() for i in overlap.pair_references
        ]
        samples = [ids[mask].tolist() for ids, mask in zip(padded, is_scored, strict=True)]
        return compute_rouge_l(samples, references, overlap.pair_starts)

    def _call_extension(self, name: str, rows: Array, padded: Array) -> Array:
        function, keywords = self._functions[name], {}
        if "image_ids" in inspect.signature(function).parameters:
            keywords["image_ids"] = [self._image_ids[row] for row in rows]
        captions = list(map(self._vocabulary.decode, padded.tolist()))
        references = [list(self._reference_texts[row]) for row in rows]
        result = function(captions, references, **keywords)
        try:
            values = np.array([float(value) for value in result])
        except (TypeError, ValueError) as error:
            raise UserError(
                f"compute_rewards in extensions/{name}.py must return a number per caption: {error}"
            ) from error
        if len(values) != len(captions):
            raise UserError(
                f"compute_rewards in extensions/{name}.py returned {len(values)} values for "
                f"{len(captions)} captions. Return one per caption."
            )
        for caption, value in zip(captions, values, strict=True):
            if not np.isfinite(value):
                raise UserError(
                    f"compute_rewards in extensions/{name}.py returned {value} for {caption!r}. "
                    "Return a finite number."
                )
        return values
