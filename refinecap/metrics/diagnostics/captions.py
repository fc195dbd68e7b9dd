"""Caption statistics that the metrics do not measure: endings, length, diversity and novelty."""

from collections.abc import Iterable, Sequence, Set
from itertools import chain

from refinecap.metrics.names import Tokenizer
from refinecap.metrics.scorer import Tokens
from refinecap.metrics.tokenizers.selection import tokenize_caption

# English function words that usually indicate an incomplete caption when they are the last token.
# This is a heuristic: "with a hat on" is a false positive.
_BAD_ENDINGS = frozenset(
    "a an the its their and or is are at for from in of on to with".split()  # noqa: SIM905
)


def find_training_duplicates(
    captions: Iterable[Tokens],
    training_captions: Iterable[str],
    tokenizer: Tokenizer = "ptb-normalized",
) -> set[tuple[str, ...]]:
    """Return the `captions` that equal one of the raw `training_captions` after tokenization."""
    training_tokens = (tuple(tokenize_caption(text, tokenizer)) for text in training_captions)
    return set(map(tuple, captions)).intersection(training_tokens)


def compute_caption_diagnostics(
    captions: Sequence[Tokens], training_duplicates: Set[tuple[str, ...]]
) -> dict[str, float]:
    """Return fractions of `captions`, except `length` (a mean) and `words_used` (a count)."""
    caption_count = len(captions)
    bad_ending_count = sum(tokens[-1] in _BAD_ENDINGS for tokens in captions if tokens)
    return {
        "bad_endings": bad_ending_count / caption_count,
        "length": sum(map(len, captions)) / caption_count,
        "words_used": len(set(chain.from_iterable(captions))),
        "distinct": len(set(map(tuple, captions))) / caption_count,
        "copied": sum(tuple(tokens) in training_duplicates for tokens in captions) / caption_count,
    }
