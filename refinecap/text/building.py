"""Build the corpus from the manifest's captions, and the vocabularies from its training split."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from refinecap.console import log_message
from refinecap.datasets.manifest import CaptionedImage
from refinecap.errors import UserError
from refinecap.metrics.names import Tokenizer
from refinecap.text.corpus import Corpus
from refinecap.text.tagging import count_content_words, split_words
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary


def build_corpus(images: Sequence[CaptionedImage], pipeline: str, tokenizer: Tokenizer) -> Corpus:
    texts = (text for image in images for text in image.captions)
    captions = iter(split_words(texts, pipeline, tokenizer))
    references = [list(islice(captions, len(image.captions))) for image in images]
    empty_caption_image_ids = [
        image.id
        for image, image_references in zip(images, references, strict=True)
        for words in image_references
        if not words
    ]
    if empty_caption_image_ids:
        log_message(
            f"Captions with no words, excluded from training: {len(empty_caption_image_ids):,} "
            f"(first: image id {empty_caption_image_ids[0]})."
        )
    ids, splits = [image.id for image in images], [image.split for image in images]
    return Corpus.from_words(ids, splits, references)


def build_vocabulary(
    images: Sequence[CaptionedImage],
    corpus: Corpus,
    pipeline: str,
    tokenizer: Tokenizer,
    min_count: int,
    max_concepts: int,
) -> Vocabulary:
    """Select the words with a training count of at least `min_count`.

    The concepts are the `max_concepts` most frequent content words among them.
    """
    training_words, _ = corpus.gather_words(corpus.get_split_rows("train"))
    lexicon_counts = np.bincount(training_words, minlength=len(corpus.lexicon)).tolist()
    word_counts = {
        word: count
        for word, count in zip(corpus.lexicon, lexicon_counts, strict=True)
        if count >= min_count
    }
    if not len(training_words):
        raise UserError("The training captions contain no words. Check data.root in params.yaml.")
    if not word_counts:
        raise UserError(
            f"No word occurs text.min_count = {min_count} times in the training captions; the "
            f"maximum count is {max(lexicon_counts)}. Lower text.min_count, or add captions."
        )
    captions = [text for image in images if image.split == "train" for text in image.captions]
    content_counts = count_content_words(captions, pipeline, tokenizer)
    concept_counts = {word: count for word, count in content_counts.items() if word in word_counts}
    if not concept_counts:
        raise UserError(
            f"No noun, verb or adjective occurs text.min_count = {min_count} times in the "
            "training captions, so there are no concepts. Lower text.min_count, add captions, "
            f"or check that text.pipeline ({pipeline}) matches their language."
        )
    return Vocabulary(
        SPECIAL_TOKENS + _sort_by_frequency(word_counts),
        _sort_by_frequency(concept_counts)[:max_concepts],
        unspaced=tokenizer == "char",
    )


def _sort_by_frequency(counts: Mapping[str, int]) -> tuple[str, ...]:
    return tuple(sorted(counts, key=lambda word: (-counts[word], word)))
