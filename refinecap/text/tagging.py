"""Word tokenization and part-of-speech tagging with spaCy."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from refinecap.console import log_message, track_progress
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.metrics.names import Tokenizer
from refinecap.metrics.tokenizers.language import ENGLISH, UNKNOWN_LANGUAGE, detect_language
from refinecap.metrics.tokenizers.scripts import NON_LATIN_LETTER
from refinecap.metrics.tokenizers.selection import detect_tokenizer, tokenize_caption
from refinecap.text.words import (
    align_with_scorer,
    is_ptb_word,
    join_tokens,
    normalize_caption,
    split_ptb_words,
)

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.pipeline import Tok2Vec
    from spacy.tokens import Doc

_BLANK_PREFIX = "blank:"
_PIPELINE_NAME_PATTERN = re.compile(
    r"([a-z]{2,3})_(?:core|dep|ent|sent)_(?:web|news|wiki|ud)_[a-z]+"
)
_SEGMENTER_LANGUAGES = ("ja", "ko", "th", "vi", "zh")
"""Languages whose spaCy tokenizer is a word segmenter; most require another package."""
_RULE_BASED_CONFIG = {"nlp": {"tokenizer": {"@tokenizers": "spacy.Tokenizer.v1"}}}
_MAX_CHUNK_LENGTH = 64
"""spaCy strips a chunk's punctuation one character at a time, in quadratic time."""
_LONG_CHUNK_PATTERN = re.compile(rf"\S{{{_MAX_CHUNK_LENGTH}}}(?=\S)")
_CJK_PUNCTUATION_PATTERN = re.compile("[\u3001-\u303f\u30fb\uff01-\uff65]")
_EXCLUDED_COMPONENTS = ("parser", "senter", "ner", "lemmatizer", "trainable_lemmatizer")
_CONTENT_TAGS = ("NOUN", "VERB", "ADJ")


def require_pipeline(name: str) -> None:
    """Raise `UserError` if pipeline `name` is missing. Avoids the multi-second spaCy import."""
    if (
        name.startswith(_BLANK_PREFIX)
        or _is_pipeline_package(name)
        or (resolve_project_path(name) / "config.cfg").exists()
    ):
        return
    if match := _PIPELINE_NAME_PATTERN.fullmatch(name):
        conda_hint = " or `python -m refinecap.project.conda_packages`" * (name == "en_core_web_sm")
        raise UserError(
            f"text.pipeline is {name}, which is not installed. Install it with "
            f"`python -m spacy download {name}`{conda_hint}. Or set text.pipeline to "
            f"blank:{match[1]}, which needs no model."
        )
    raise UserError(
        f"text.pipeline is {name!r}, which is neither an installed spaCy pipeline nor a "
        "pipeline directory. Set a full name such as de_core_news_sm, installed with `python -m "
        "spacy download de_core_news_sm`, or a language code such as blank:de."
    )


def select_pipeline(pipeline: str, captions: Sequence[str]) -> str:
    """Return `pipeline`, or a blank pipeline if exactly one of it and `captions` is English.

    Other pairs are not checked, because stop lists confuse closely related languages.
    """
    pipeline_language, language = _get_pipeline_language(pipeline), detect_language(captions)
    if pipeline_language in (None, UNKNOWN_LANGUAGE) or language is None:
        return pipeline
    if (pipeline_language == ENGLISH) == (language == ENGLISH):
        return pipeline
    return _BLANK_PREFIX + language


def split_words(
    captions: Iterable[str], pipeline: str, tokenizer: Tokenizer | None = None
) -> list[list[str]]:
    """Tokenize each caption into the words used for training.

    If `tokenizer` is None, `captions` are all the references, and select it and the pipeline.
    """
    if tokenizer is None:
        captions = list(captions)
        pipeline, tokenizer = select_pipeline(pipeline, captions), detect_tokenizer(captions)
    tokenize_chunk = _ChunkWordCache(_load_tokenizer_pipeline(pipeline), tokenizer).__getitem__
    return [
        [word for chunk in caption.split() for word in tokenize_chunk(chunk)]
        for caption in captions
    ]


def count_content_words(
    captions: Iterable[str], pipeline: str, tokenizer: Tokenizer = "ptb-normalized"
) -> Counter[str]:
    """Count each word's NOUN, VERB and ADJ tags. Tagging keeps case and punctuation."""
    nlp = _load_pipeline(pipeline)
    caption_counts = Counter(map(normalize_caption, captions))
    if not any(_is_tagger(nlp, name) for name in nlp.pipe_names):
        log_message(
            f"{pipeline} has no tagger, so the concepts are the most frequent words outside its "
            "language's stop list, regardless of part of speech."
        )
        stop_words = nlp.Defaults.stop_words
        return Counter(
            word
            for words in split_words(caption_counts.elements(), pipeline, tokenizer)
            for word in words
            if word not in stop_words and any(map(str.isalpha, word))
        )
    _use_numpy_blas(nlp)
    counts: Counter[str] = Counter()
    texts = (_LONG_CHUNK_PATTERN.sub(r"\g<0> ", caption) for caption in caption_counts)
    docs = track_progress(
        nlp.pipe(texts, batch_size=128), "Tagging", "captions", len(caption_counts)
    )
    for doc, caption_count in zip(docs, caption_counts.values(), strict=True):
        for word, last_index in _iter_words(doc):  # a compound has its last token's tag
            if doc[last_index].pos_ in _CONTENT_TAGS:
                parts = tokenize_caption(word, tokenizer) if _is_other_script(word) else [word]
                for part in parts:
                    counts[part] += caption_count
    return counts


class _ChunkWordCache(dict[str, list[str]]):
    """Caches the words of each whitespace-delimited chunk; chunks recur across captions."""

    def __init__(self, nlp: Language, tokenizer: Tokenizer) -> None:
        self._spacy_tokenizer, self._scorer_tokenizer = nlp.tokenizer, tokenizer

    def __missing__(self, chunk: str) -> list[str]:
        self[chunk] = self._split_chunk(normalize_caption(chunk))
        return self[chunk]

    def _split_chunk(self, text: str) -> list[str]:
        if _is_other_script(text):
            # The scorer's own tokens, so that the reward equals the score.
            tokens = tokenize_caption(text, self._scorer_tokenizer)
            return [
                token
                for token in tokens
                if is_ptb_word(token) or _CJK_PUNCTUATION_PATTERN.fullmatch(token)
            ]
        if len(text) > _MAX_CHUNK_LENGTH:
            return split_ptb_words(text)
        # spaCy's tokenizer exceptions omit upper-case forms such as "DON'T".
        doc = self._spacy_tokenizer(text.lower() if text.isupper() else text)
        return align_with_scorer(text, [word for word, _ in _iter_words(doc)])


def _is_other_script(text: str) -> bool:
    """Return True if `text` has a non-Latin letter or CJK punctuation."""
    return not text.isascii() and bool(
        NON_LATIN_LETTER.search(text) or _CJK_PUNCTUATION_PATTERN.search(text)
    )


def _iter_words(doc: Doc) -> Iterable[tuple[str, int]]:
    return join_tokens((token.text, bool(token.whitespace_)) for token in doc)


def _is_tagger(nlp: Language, component: str) -> bool:
    return not {"token.tag", "token.pos"}.isdisjoint(nlp.get_pipe_meta(component).assigns)


def _use_numpy_blas(nlp: Language) -> None:
    """Matrix multiplication dominates tagging, and NumPy's BLAS is faster than spaCy's BLIS."""
    from thinc.api import NumpyOps

    if "tok2vec" in nlp.pipe_names:
        ops = NumpyOps(use_blis=False)
        for layer in cast("Tok2Vec", nlp.get_pipe("tok2vec")).model.walk():
            layer.ops = ops


def _is_pipeline_package(name: str) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return bool(spec and spec.origin and Path(spec.origin).with_name("meta.json").exists())


def _get_pipeline_language(pipeline: str) -> str | None:
    """Return the language code in the name `pipeline`; None for a custom name or directory."""
    if pipeline.startswith(_BLANK_PREFIX):
        return pipeline.removeprefix(_BLANK_PREFIX)
    match = _PIPELINE_NAME_PATTERN.fullmatch(pipeline)
    return match[1] if match else None


def _load_tokenizer_pipeline(pipeline: str) -> Language:
    language = _get_pipeline_language(pipeline)
    return _load_pipeline(_BLANK_PREFIX + language if language else pipeline)


@cache
def _load_pipeline(pipeline: str) -> Language:
    require_pipeline(pipeline)
    import spacy

    is_loadable_by_name = pipeline.startswith(_BLANK_PREFIX) or _is_pipeline_package(pipeline)
    source = pipeline if is_loadable_by_name else resolve_project_path(pipeline)
    language = _get_pipeline_language(pipeline)
    try:
        if pipeline.startswith(_BLANK_PREFIX) and language in _SEGMENTER_LANGUAGES:
            return spacy.blank(language, config=_RULE_BASED_CONFIG)
        return spacy.load(source, exclude=_EXCLUDED_COMPONENTS)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"spaCy cannot load text.pipeline {pipeline}: {error}") from error
