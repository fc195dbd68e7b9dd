"""Merge spaCy tokens into words: lowercased, without punctuation, and with compounds unsplit.

spaCy splits "t-shirt" into three tokens, while the scorer's PTB tokenizer keeps one. Tokens with no
whitespace between them are therefore merged, except at punctuation, a clitic or an unspaced script.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from refinecap.metrics.tokenizers.ptb import tokenize
from refinecap.text.vocabulary import CLITICS, UNSPACED_SCRIPT, add_leading_spaces

_INFIXES = frozenset("-\u2010\u2011/.:_'")
"""Punctuation that is kept inside a word when it occurs between two word tokens."""
_WORD_SYMBOLS = frozenset("&%#@")
"""Characters in Unicode's punctuation categories that represent words and are scored."""
_NON_WORD_PATTERN = re.compile(r"-[lr][rsc]b-|[<>\s]")
"""Matches the PTB tokenizer's bracket tokens (such as -lrb-) and markup tokens."""


def normalize_caption(caption: str) -> str:
    """Apply NFC, replace U+2019 with the ASCII apostrophe, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", caption).replace("\u2019", "'").split())


def join_tokens(tokens: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, int]]:
    """Merge (text, has_trailing_space) tokens, and yield (word, index of its last token)."""
    word, last_index, infix = "", 0, ""
    for index, (text, is_word_end) in enumerate(tokens):
        if _is_word_token(text):
            if word and _is_word_boundary(word, text):
                yield _normalize_word(word, elided=not infix), last_index
                word = infix = ""
            word, last_index, infix = word + infix + text, index, ""
        elif word and not infix and text in _INFIXES:
            infix = text
        else:
            is_word_end = True
        if is_word_end and word:
            yield _normalize_word(word), last_index
            word = infix = ""
    if word:
        yield _normalize_word(word), last_index


def align_with_scorer(chunk: str, spacy_words: list[str]) -> list[str]:
    """Return `spacy_words`, or the PTB words of `chunk` if only those survive a round trip.

    `chunk` is whitespace-delimited. The round trip is detokenization, then PTB tokenization. The
    two tokenizers differ on word-attached punctuation, as in "Ave.", "t.v." and "'n'".
    """
    if chunk.isalnum() or not chunk.isascii():
        return spacy_words
    ptb_words = split_ptb_words(chunk)
    use_ptb_words = _retokenize_words(spacy_words) != ptb_words == _retokenize_words(ptb_words)
    return ptb_words if use_ptb_words else spacy_words


def _retokenize_words(words: list[str]) -> list[str]:
    return split_ptb_words("".join(add_leading_spaces(words)))


def split_ptb_words(text: str) -> list[str]:
    # Append a sentinel word: the PTB tokenizer special-cases a caption's final token.
    tokens = tokenize(f"{text} and")[:-1]
    return list(filter(is_ptb_word, tokens))


def is_ptb_word(token: str) -> bool:
    return _is_word_token(token) and not _NON_WORD_PATTERN.search(token)


def _is_word_boundary(prefix: str, token: str) -> bool:
    return (
        token.lower() in CLITICS
        or prefix[-1] == "'"
        or UNSPACED_SCRIPT.search(prefix[-1] + token[0]) is not None
    )


@lru_cache(maxsize=1 << 16)
def _is_word_token(text: str) -> bool:
    return any(
        character.isalnum()
        or character in _WORD_SYMBOLS
        or character in "+="
        or unicodedata.category(character) in ("Mn", "Mc", "Sc", "So")
        for character in text
    )


def _normalize_word(word: str, elided: bool = False) -> str:
    """Lowercase `word` and strip outer punctuation, except as in "st.", "'s", "l'", ".5", "-5"."""
    word = unicodedata.normalize("NFC", word.lower())
    if word.isalnum() or word in CLITICS:
        return word
    word_indices = [index for index, character in enumerate(word) if _is_word_token(character)]
    start, stop = word_indices[0], word_indices[-1] + 1
    if start and word[start - 1] in ".-'" and word[start].isdigit():
        start -= 1
    if word[stop:] == "." or (elided and word[stop:] == "'"):
        stop += 1
    return word[start:stop]
