"""Python implementation of pycocoevalcap's PTB tokenizer and punctuation filter."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from refinecap.metrics.tokenizers.character_classes import map_to_character_classes
from refinecap.metrics.tokenizers.ptb_rules import RULES, SIMPLE_WORD, Normalizer

# pycocoevalcap also lists bracket tokens such as "-LRB-", but they never match lowercased text.
_PUNCTUATION = frozenset(["", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
# The Java tokenizer looks ahead into the next caption, and drops the period of "letter B." if that
# starts with a capitalized word such as "A" or "The".
_CAPITALIZED_LOOKAHEAD, _LOWERCASE_LOOKAHEAD = "A ", "a "
# Bounds the match length of every rule, so that tokenization takes linear time on any input.
_MAX_TOKEN_LENGTH = 1000

_LINE_BREAK_PATTERN = re.compile("[\n\r\v\f\x85\u2028\u2029]")
# Detects captions in which a rule may match across a space; these bypass the per-word cache.
_MULTIWORD_TOKEN_PATTERN = re.compile(r"[\d).<](?: +[^ ]|(?<=<))")
_WHITESPACE_PATTERN = re.compile(" [ \t\xa0\u2000-\u200a\u3000]*")
# Python lowercases these to final sigma (U+03C2); Java treats them as word-internal (U+03C3).
_MEDIAL_SIGMA_PATTERN = re.compile(r"\u03a3(?=(?:[-_\u2010\u2011]|\d+)[^\W\d_])")
_SIMPLE_WORD_PATTERN = re.compile(SIMPLE_WORD, re.ASCII)


def tokenize(caption: str, next_caption: str | None = None) -> list[str]:
    """Return lowercase tokens without punctuation. "2 1/2" is one token, with a no-break space.

    If `next_caption` is None, it is assumed to be lowercase if all of `caption` is.
    """
    stripped = caption.rstrip()
    if stripped.endswith("."):
        if next_caption is not None:
            return list(_scan_tokens(caption, next_caption and f"{next_caption}\n"))
        if not stripped[-3:-2].isalpha() and caption.islower():
            return list(_scan_tokens(caption, _LOWERCASE_LOOKAHEAD))
    if not caption.isprintable() or _MULTIWORD_TOKEN_PATTERN.search(caption):
        return list(_scan_tokens(caption))
    tokens: list[str] = []
    for word in caption.split(" "):
        tokens += _scan_tokens_cached(word)
    return tokens


@lru_cache(maxsize=2**17)
def _scan_tokens_cached(word: str) -> tuple[str, ...]:
    return tuple(_scan_tokens(word))


def _scan_tokens(text: str, lookahead: str = _CAPITALIZED_LOOKAHEAD) -> Iterator[str]:
    text = _LINE_BREAK_PATTERN.sub(" ", text)
    class_text = map_to_character_classes(f"{text}\n{lookahead}")
    position, stripped_length = 0, len(text.rstrip())
    while position < len(text):
        if whitespace_match := _WHITESPACE_PATTERN.match(text, position):
            position = whitespace_match.end()
        elif word_match := _SIMPLE_WORD_PATTERN.match(class_text, position):
            yield word_match[1].lower()
            position = word_match.end()
        else:
            end, normalizer = _find_longest_match(class_text, position)
            token = normalizer(text[position:end]) if normalizer else ""
            token = _MEDIAL_SIGMA_PATTERN.sub("\u03c3", token).lower()
            if token not in _PUNCTUATION:
                # A URL token may end in non-ASCII whitespace; strip it at the end of `text`.
                yield token if end < stripped_length else token.rstrip()
            position = end


def _find_longest_match(class_text: str, start: int) -> tuple[int, Normalizer | None]:
    """Return the end index and normalizer of the token at `start`.

    An unsupported character matches no rule, and gives `(start + 1, None)`.
    """
    match_end, token_end, best_normalizer = start, start + 1, None
    for pattern, normalizer in _compile_rules():
        match = pattern.match(class_text, start, start + _MAX_TOKEN_LENGTH)
        if match and match.end() > match_end:
            match_end, token_end = match.end(), match.end(pattern.groups)
            best_normalizer = normalizer
    return token_end, best_normalizer


@cache
def _compile_rules() -> list[tuple[re.Pattern[str], Normalizer]]:
    return [(re.compile(pattern, re.ASCII), normalizer) for pattern, normalizer in RULES]
