"""Select the tokenizer that fits a set of references, and apply it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from refinecap.datasets.markers import strip_sequence_markers
from refinecap.metrics.names import Tokenizer
from refinecap.metrics.tokenizers import ptb, scripts
from refinecap.metrics.tokenizers.language import (
    ENGLISH,
    MIN_CAPTION_SHARE,
    compute_min_caption_count,
    detect_language,
    is_non_latin,
    sample_captions,
)

_CJK_PATTERN = re.compile(f"[{scripts.CJK_RANGES}]")
_MAX_MEAN_WORD_LENGTH = 3
"""In CJK characters. Words average under 2, and clauses well over 3."""


def detect_tokenizer(references: Iterable[str]) -> Tokenizer:
    """Return the default tokenizer for `references`, which should include every split."""
    captions = list(references)
    non_ascii = sorted(caption for caption in captions if not caption.isascii())
    if not non_ascii or len(non_ascii) < MIN_CAPTION_SHARE * len(captions):
        return "ptb-normalized"
    sample = sample_captions(non_ascii)
    min_count = compute_min_caption_count(len(captions)) * len(sample) / len(non_ascii)
    non_latin = list(filter(is_non_latin, sample))
    if len(non_latin) < min_count:
        is_english = detect_language(sorted(captions)) in (ENGLISH, None)
        return "ptb-normalized" if is_english else "unicode"
    unspaced_script = list(filter(scripts.UNSPACED_SCRIPT.search, non_latin))
    if len(unspaced_script) >= min_count and not _is_segmented(unspaced_script):
        return "char"
    # Published scores on segmented Chinese and Japanese are pycocoevalcap's.
    other_script_count = sum(not _CJK_PATTERN.search(caption) for caption in non_latin)
    return "ptb-normalized" if other_script_count < min_count else "unicode"


def tokenize_caption(caption: str, tokenizer: Tokenizer) -> list[str]:
    if tokenizer == "ptb":
        return ptb.tokenize(caption)
    text = unicodedata.normalize("NFC", strip_sequence_markers(caption))
    if tokenizer == "ptb-normalized":
        return ptb.tokenize(text)
    return scripts.tokenize(text, split_characters=tokenizer == "char")


def tokenize_captions(captions: Sequence[str], tokenizer: Tokenizer) -> list[list[str]]:
    """Tokenize each caption. Under "ptb", as in pycocoevalcap, the next caption is lookahead."""
    if tokenizer == "ptb":
        return list(map(ptb.tokenize, captions, [*captions[1:], ""], strict=False))
    return [tokenize_caption(caption, tokenizer) for caption in captions]


def _is_segmented(captions: Sequence[str]) -> bool:
    """Return True if spaces separate the words of `captions`, and not just clauses or numbers."""
    if 2 * sum(len(caption.split()) > 1 for caption in captions) <= len(captions):
        return False
    chunks = list(filter(scripts.UNSPACED_SCRIPT.search, " ".join(captions).split()))
    letters = "".join(filter(str.isalpha, scripts.UNSPACED_SCRIPT.findall("".join(chunks))))
    # Words in Thai and related scripts have about twice as many letters.
    length = (len(letters) + len(_CJK_PATTERN.findall(letters))) / 2
    return length <= _MAX_MEAN_WORD_LENGTH * len(chunks)
