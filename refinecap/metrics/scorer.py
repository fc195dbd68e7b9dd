"""BLEU, ROUGE-L and CIDEr-D on raw captions, without Java."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple, cast

import numpy as np

from refinecap.metrics.bleu import compute_bleu, compute_bleu_statistics, compute_unsmoothed_bleu
from refinecap.metrics.cider import compute_cider_d_from_overlap
from refinecap.metrics.names import BLEU_ORDERS, NATIVE_METRICS, TOKENIZER_CHOICES, Tokenizer
from refinecap.metrics.rouge import compute_rouge_l
from refinecap.metrics.statistics.ngrams import (
    NgramOverlap,
    References,
    Sentences,
    compute_offsets,
)
from refinecap.metrics.statistics.scores import Scores, SufficientStatistics
from refinecap.metrics.tokenizers.language import detect_language
from refinecap.metrics.tokenizers.selection import detect_tokenizer, tokenize_captions

Tokens = list[str]


class Segment(NamedTuple):
    """Input of the Java metrics: a caption and its references, as space-joined tokens."""

    caption: str
    references: list[str]


class Scorer:
    """Tokenizes the references and counts their n-grams once, to score any number of systems."""

    def __init__(self, references: Sequence[Sequence[str]], tokenizer: str = "auto") -> None:
        """`tokenizer` is one of `TOKENIZER_CHOICES`; "auto" selects it from `references`."""
        if not references or not all(references):
            raise ValueError("`references` needs at least 1 image and 1 reference per image.")
        if tokenizer not in TOKENIZER_CHOICES:
            raise ValueError(f"`tokenizer` must be one of {TOKENIZER_CHOICES}; got {tokenizer!r}.")
        self._reference_texts = list(chain.from_iterable(references))
        self.tokenizer = (
            detect_tokenizer(self._reference_texts)
            if tokenizer == "auto"
            else cast(Tokenizer, tokenizer)
        )
        self._flat_references = self.tokenize(self._reference_texts)
        tokens = iter(self._flat_references)
        self.reference_tokens = [list(islice(tokens, len(texts))) for texts in references]
        self._image_starts = compute_offsets([len(texts) for texts in references])
        self._word_ids: dict[str, int] = {}
        sentences = _encode_captions(self._flat_references, self._word_ids)
        self._references = References(sentences, self._image_starts)

    @cached_property
    def language(self) -> str | None:
        """The language of the references, as `detect_language` returns it."""
        return detect_language(self._reference_texts)

    def score(self, captions: Sequence[str], metrics: Collection[str] = NATIVE_METRICS) -> Scores:
        """Score one raw caption per image, in the order of the references."""
        return self.score_tokens(self.tokenize(captions), metrics)

    def tokenize(self, captions: Sequence[str]) -> list[Tokens]:
        return tokenize_captions(captions, self.tokenizer)

    def score_tokens(self, captions: Sequence[Tokens], metrics: Collection[str]) -> Scores:
        image_count = len(self.reference_tokens)
        if len(captions) != image_count:
            raise ValueError(f"Got {len(captions)} captions for {image_count} images.")
        if not set(metrics) <= set(NATIVE_METRICS):
            raise ValueError(f"`metrics` must be a subset of {NATIVE_METRICS}; got {metrics}.")
        statistics = {}
        if "BLEU" in metrics or "CIDEr-D" in metrics:
            candidates = _encode_captions(captions, dict(self._word_ids))
            overlap = NgramOverlap(self._references, candidates, np.arange(len(captions)))
        if "BLEU" in metrics:
            rows = compute_bleu_statistics(overlap)
            for order, name in enumerate(BLEU_ORDERS, 1):
                statistics[name] = SufficientStatistics(
                    rows,
                    partial(compute_bleu, order=order),
                    partial(compute_unsmoothed_bleu, order=order),
                )
        if "ROUGE-L" in metrics:
            # pycocoevalcap's ROUGE-L treats an empty caption as one empty token.
            rouge_scores = compute_rouge_l(
                [tokens or [""] for tokens in captions],
                [tokens or [""] for tokens in self._flat_references],
                self._image_starts,
            )
            statistics["ROUGE-L"] = SufficientStatistics.from_image_scores(rouge_scores)
        if "CIDEr-D" in metrics:
            cider_scores = compute_cider_d_from_overlap(overlap)
            statistics["CIDEr-D"] = SufficientStatistics.from_image_scores(cider_scores)
        return Scores(statistics)

    def build_segments(self, captions: Sequence[Tokens]) -> list[Segment]:
        return [
            Segment(" ".join(caption), [" ".join(reference) for reference in references])
            for caption, references in zip(captions, self.reference_tokens, strict=True)
        ]


def _encode_captions(captions: Sequence[Tokens], word_ids: dict[str, int]) -> Sentences:
    """Encode `captions` as word ids, adding unseen words to `word_ids` in place."""
    words = list(chain.from_iterable(captions))
    unique_words = dict.fromkeys(words)
    if any(word.split() != [word] for word in unique_words):
        # "2 1/2" is one token in ROUGE-L, but pycocoevalcap's BLEU and CIDEr-D split it.
        return _encode_captions([" ".join(tokens).split() for tokens in captions], word_ids)
    for word in unique_words:
        word_ids.setdefault(word, len(word_ids))
    flat_ids = np.fromiter(map(word_ids.__getitem__, words), np.int64, len(words))
    return Sentences(flat_ids, compute_offsets([len(tokens) for tokens in captions]))
