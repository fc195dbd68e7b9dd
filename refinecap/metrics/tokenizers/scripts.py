"""Tokenization for any script: whole words, or characters in scripts written without spaces."""

import re
import unicodedata
from functools import cache, lru_cache

from refinecap.metrics.tokenizers import ptb

CJK_RANGES = (
    "\u3005-\u3007\u3040-\u30ff\uff66-\uff9f"  # kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
)
UNSPACED_SCRIPT = re.compile(
    f"[{CJK_RANGES}\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]"  # Thai, Lao, Tibetan, Myanmar, Khmer
)
NON_LATIN_LETTER = re.compile(r"[^\W\d\x00-\u036f\u1e00-\u1eff\u2070-\u218f\ufb00-\ufb06]")

_WORD_SYMBOLS = "&%#@"
"""Characters in Unicode's punctuation categories that represent words."""
_INFIXES = "-\u2010\u2011'\u2019/_\u05f3\u05f4\u200c\u200d"
_NUMBER_SEPARATORS = ".,:\u066b\u066c"
_BRACKET_TOKEN_PATTERN = re.compile("-[lr][rsc]b-")
# Soft hyphen, direction marks and variation selectors: invisible, and not word boundaries.
_IGNORED_PATTERN = re.compile("[\xad\u061c\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f]")
# Matches the output of `_get_character_class`.
_TOKEN_PATTERN = re.compile(r"Um*|S|[Ld](?:[Ldm]|-(?=[Ld])|(?<=d),(?=d))*")


def tokenize(caption: str, split_characters: bool = False) -> list[str]:
    """Return lowercase words without punctuation. Latin-script words follow the PTB rules.

    With `split_characters`, each `UNSPACED_SCRIPT` letter is a token, with its combining marks.
    """
    return [
        token for chunk in caption.split() for token in _tokenize_chunk(chunk, split_characters)
    ]


@lru_cache(maxsize=2**16)
def _tokenize_chunk(chunk: str, split_characters: bool) -> tuple[str, ...]:
    text = _IGNORED_PATTERN.sub("", chunk)
    if not NON_LATIN_LETTER.search(text):
        return tuple(filter(_is_word, ptb.tokenize(text, next_caption="A ")))
    classes = "".join(_get_character_class(character, split_characters) for character in text)
    return tuple(
        text[match.start() : match.end()].lower().replace("\u2019", "'")
        for match in _TOKEN_PATTERN.finditer(classes)
    )


def _is_word(token: str) -> bool:
    return not _BRACKET_TOKEN_PATTERN.fullmatch(token) and any(
        _get_character_class(character, False) in "LdS" for character in token
    )


@cache
def _get_character_class(character: str, split_characters: bool) -> str:
    """Return L (letter), U (unspaced letter), d (digit), m (mark), S (symbol), -, "," or " "."""
    category = unicodedata.category(character)
    if category == "Nd":
        return "d"
    if category[0] in "LN":
        return "U" if split_characters and UNSPACED_SCRIPT.match(character) else "L"
    if category[0] == "M":
        return "m"
    if character in _INFIXES:
        return "-"
    if character in _NUMBER_SEPARATORS:
        return ","
    return "S" if category == "Sc" or character in _WORD_SYMBOLS + "+=\xb0" else " "
