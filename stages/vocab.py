"""The vocab stage: build the word and concept vocabularies, and the tokenized corpus."""

import click

from refinecap.console import Command, log_message
from refinecap.datasets.manifest import read_captions
from refinecap.metrics.tokenizers.selection import detect_tokenizer
from refinecap.params import load_params
from refinecap.text.building import build_corpus, build_vocabulary
from refinecap.text.tagging import require_pipeline, select_pipeline
from refinecap.text.vocabulary import SPECIAL_TOKENS
from stages import paths


@click.command(cls=Command)
def main() -> None:
    """Build the vocabularies from the training captions."""
    text_params = load_params().text
    require_pipeline(text_params.pipeline)
    images = read_captions(paths.REFERENCES)
    captions = [text for image in images for text in image.captions]
    pipeline, tokenizer = (
        select_pipeline(text_params.pipeline, captions),
        detect_tokenizer(captions),
    )
    if pipeline != text_params.pipeline:
        log_message(
            f"The captions are not in the language of text.pipeline ({text_params.pipeline}), so "
            f"{pipeline} is used. To select concepts by part of speech, set text.pipeline to a "
            "trained spaCy pipeline for their language."
        )
    corpus = build_corpus(images, pipeline, tokenizer)
    vocabulary = build_vocabulary(
        images, corpus, pipeline, tokenizer, text_params.min_count, text_params.concepts
    )
    corpus.save(paths.CORPUS)
    vocabulary.save(paths.VOCABULARY)
    log_message(
        f"Kept {len(vocabulary) - len(SPECIAL_TOKENS):,} of {len(corpus.lexicon):,} words, "
        f"{len(vocabulary.concepts):,} of them as concepts."
    )


if __name__ == "__main__":
    main()
