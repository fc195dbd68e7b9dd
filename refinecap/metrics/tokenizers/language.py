"""Identify the language of captions from their script, WordNet and spaCy's stop lists."""

import importlib.util
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from refinecap.metrics.tokenizers import scripts
from refinecap.metrics.tokenizers.english_words import is_english_word

ENGLISH, UNKNOWN_LANGUAGE = "en", "xx"
MIN_CAPTION_SHARE = 0.1
"""A script counts if this fraction of the captions is written in it."""

_MAX_SAMPLE_SIZE = 2000
_MIN_STOP_WORD_SHARE = 0.15
_ENGLISH_MARGIN = 1.25
_MIN_ENGLISH_SHARE = 0.5
_MAX_UNKNOWN_LANGUAGE_ENGLISH_SHARE = 0.3
_MIN_UNKNOWN_LANGUAGE_WORD_COUNT = 10
_MIN_WORDS_PER_SENTENCE = 3
_ENGLISH_WORD_PATTERN = re.compile(r"\b(?:the|with|and)\b", re.IGNORECASE)
_LATIN_LETTER_PATTERN = re.compile("[A-Za-z]")
_LONG_WORD_PATTERN = re.compile(r"(?<![\w#@])[^\W\d_]{3,}")
"""Three or more letters, except in hashtags and user names. Shorter words fit any language."""
_GREEK_SYMBOL_PATTERN = re.compile("(?<![\u0370-\u03ff])[\u0370-\u03ff]{1,2}(?![\u0370-\u03ff])")
_ENGLISH_PHRASE_PATTERN = re.compile(
    r"\b(?:(?:an?|the|with|and|of|on|in|that) [a-z]{2}|(?:says|reads|saying|reading)\b)",
    re.IGNORECASE | re.ASCII,
)
# Stop lists cannot identify text without spaces. Japanese precedes Chinese: it also uses Han.
_SCRIPT_PATTERNS = {
    "ja": re.compile("[\u3041-\u30fa]"),
    "zh": re.compile(f"[{scripts.CJK_RANGES}]"),
    "th": re.compile("[\u0e00-\u0e7f]"),
    "ko": re.compile("[\uac00-\ud7a3]"),
}


def detect_language(captions: Iterable[str]) -> str | None:
    """Return a spaCy language code, `UNKNOWN_LANGUAGE` if only English is ruled out, or None.

    None means probably English, without its usual function words, as in lists of tags.
    """
    sample = sample_captions(list(captions))
    non_latin = list(filter(is_non_latin, sample))
    if non_latin and len(non_latin) >= compute_min_caption_count(len(sample)):
        for language, pattern in _SCRIPT_PATTERNS.items():
            if 2 * _count_matches(pattern, non_latin) > len(non_latin):
                return language
        return _match_stop_lists(_count_words(non_latin), min_share=0.02) or UNKNOWN_LANGUAGE
    if 4 * _count_matches(_ENGLISH_WORD_PATTERN, sample) > len(sample):
        return ENGLISH
    return _detect_latin_language(sample)


def compute_min_caption_count(caption_count: int) -> float:
    """Return the number of captions that a script needs. One outlier is never enough."""
    return max(MIN_CAPTION_SHARE * caption_count, min(2, caption_count / 2))


def is_non_latin(caption: str) -> bool:
    """Return True if over a third of the letters are not Latin.

    Greek symbols, as in units, do not count, nor does text quoted in an English sentence.
    """
    if caption.isascii() or (caption[0].isascii() and _ENGLISH_PHRASE_PATTERN.search(caption)):
        return False
    non_latin_count = len(scripts.NON_LATIN_LETTER.findall(_GREEK_SYMBOL_PATTERN.sub("", caption)))
    return 2 * non_latin_count > len(_LATIN_LETTER_PATTERN.findall(caption))


def sample_captions(captions: Sequence[str]) -> Sequence[str]:
    # An odd stride avoids reading one language only from references that alternate between two.
    return captions[:: (len(captions) // _MAX_SAMPLE_SIZE) | 1]


def _detect_latin_language(captions: Sequence[str]) -> str | None:
    """Return None for English. Stop lists alone are not evidence: they contain English words."""
    words = [word for caption in captions for word in _list_common_words(caption)]
    english_count = sum(count for word, count in Counter(words).items() if _is_english(word))
    word_counts = _count_words(captions)
    language = _match_stop_lists(word_counts, _MIN_STOP_WORD_SHARE)
    if language and _has_foreign_function_words(word_counts, language, len(captions)):
        return language
    if english_count >= _MIN_ENGLISH_SHARE * len(words):
        return None
    if language:
        return language
    # Languages with few function words, such as Finnish, or without a stop list, such as Swahili.
    accented_counts = [count for word, count in word_counts.items() if not word.isascii()]
    is_accented = len(accented_counts) >= 3 and sum(accented_counts) >= 0.1 * word_counts.total()
    has_foreign_sentences = (
        english_count < _MAX_UNKNOWN_LANGUAGE_ENGLISH_SHARE * len(words)
        and len(set(words)) >= _MIN_UNKNOWN_LANGUAGE_WORD_COUNT
        and len(words) >= _MIN_WORDS_PER_SENTENCE * len(captions)
    )
    return UNKNOWN_LANGUAGE if is_accented or has_foreign_sentences else None


def _has_foreign_function_words(
    word_counts: Counter[str], language: str, caption_count: int
) -> bool:
    """Identify a language, such as French, that shares many nouns and adjectives with English."""
    stop_lists = _load_stop_lists()
    foreign_count = sum(
        word_counts[word]
        for word in stop_lists[language] & word_counts.keys()
        if len(word) > 1 and not _is_english(word)
    )
    english_count = sum(word_counts[word] for word in stop_lists[ENGLISH])
    # A foreign name, such as "Rio de Janeiro", usually has at most one function word.
    return foreign_count > max(1.25 * caption_count, 0.2 * word_counts.total(), 4 * english_count)


def _is_english(word: str) -> bool:
    return word in _load_stop_lists()[ENGLISH] or is_english_word(word)


def _list_common_words(caption: str) -> list[str]:
    """Return the lowercase Latin-script words; capitalized words may be names in any language."""
    text = unicodedata.normalize("NFC", caption.lower() if caption.isupper() else caption)
    words = _LONG_WORD_PATTERN.findall(scripts.NON_LATIN_LETTER.sub(" ", text))
    return [word for word in words if word.islower()]


def _count_matches(pattern: re.Pattern[str], captions: Sequence[str]) -> int:
    return sum(pattern.search(caption) is not None for caption in captions)


def _count_words(captions: Sequence[str]) -> Counter[str]:
    words = (word for caption in captions for word in scripts.tokenize(caption))
    return Counter(word for word in words if word[0].isalpha())


def _match_stop_lists(word_counts: Counter[str], min_share: float) -> str | None:
    """Return the language whose stop list covers the most words, unless that is English.

    The list must cover over `min_share` of the words.
    """
    coverage: dict[str, float] = {}
    for language, stop_words in _load_stop_lists().items():
        counts = [word_counts[word] for word in stop_words & word_counts.keys()]
        if language == ENGLISH:
            # Other lists contain English words, such as "a", "man" and "dog"; require a margin.
            coverage[language] = _ENGLISH_MARGIN * sum(counts)
        elif len(counts) >= 3:
            coverage[language] = sum(counts)
    best_language = max(coverage, key=coverage.__getitem__)
    is_sufficient = coverage[best_language] > min_share * word_counts.total()
    return best_language if is_sufficient and best_language != ENGLISH else None


@cache
def _load_stop_lists() -> dict[str, frozenset[str]]:
    """Load each `spacy.lang.*.stop_words` by its path, because importing spaCy takes seconds."""
    spacy_spec = importlib.util.find_spec("spacy")
    assert spacy_spec and spacy_spec.origin
    stop_lists = {}
    for path in sorted(Path(spacy_spec.origin).parent.glob("lang/*/stop_words.py")):
        spec = importlib.util.spec_from_file_location("stop_words", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        stop_lists[path.parent.name] = frozenset(module.STOP_WORDS)
    return stop_lists
