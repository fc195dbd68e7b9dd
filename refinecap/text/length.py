"""The maximum caption length, for `text.max_words: null`."""

from collections.abc import Sequence

import numpy as np

from refinecap.formats import Array

MAX_LENGTH_LIMIT = 200
_MIN_MAX_LENGTH = 20
_COVERED_PERCENTILE = 98


def select_max_length(max_words: int | None, word_counts: Array | Sequence[int]) -> int:
    """Return `max_words`, or else a length that fits 98% of the training captions and END."""
    if max_words is not None:
        return max_words
    length = int(np.percentile(word_counts, _COVERED_PERCENTILE, method="higher")) + 1
    return min(max(length, _MIN_MAX_LENGTH), MAX_LENGTH_LIMIT)
