"""ROUGE-L (Lin, 2004). As in pycocoevalcap, precision and recall are maxima over references."""

from collections.abc import Sequence

import numpy as np

from refinecap.metrics.statistics.ngrams import Floats, Ints, get_segment_ids

_BETA = 1.2


def compute_rouge_l(
    candidates: Sequence[Sequence[str]], references: Sequence[Sequence[str]], image_starts: Ints
) -> Floats:
    """Score candidate i against `references[image_starts[i]:image_starts[i + 1]]`."""
    lcs_lengths: list[int] = []
    offsets = image_starts.tolist()
    for candidate, start, end in zip(candidates, offsets[:-1], offsets[1:], strict=True):
        lcs_lengths += _compute_lcs_lengths(candidate, references[start:end])
    candidate_lengths = np.array([len(candidate) for candidate in candidates])
    pair_precisions = np.array(lcs_lengths) / candidate_lengths[get_segment_ids(image_starts)]
    precision = np.maximum.reduceat(pair_precisions, offsets[:-1])
    pair_recalls = np.array(lcs_lengths) / np.array([len(reference) for reference in references])
    recall = np.maximum.reduceat(pair_recalls, offsets[:-1])
    denominator = recall + _BETA**2 * precision
    return (1 + _BETA**2) * precision * recall / np.where(denominator, denominator, 1)


def _compute_lcs_lengths(
    candidate: Sequence[str], references: Sequence[Sequence[str]]
) -> list[int]:
    """Return the length of the longest common subsequence of `candidate` and each reference.

    Bit-parallel dynamic programming: `row_bits` encodes one row of the table, with a zero bit at
    each candidate index where the row's value increases by 1.
    """
    position_masks: dict[str, int] = {}
    for index, word in enumerate(candidate):
        position_masks[word] = position_masks.get(word, 0) | 1 << index
    full_mask = (1 << len(candidate)) - 1
    lengths = []
    for reference in references:
        row_bits = full_mask
        for mask in filter(None, map(position_masks.get, reference)):
            match_bits = row_bits & mask
            row_bits = (row_bits + match_bits) | (row_bits - match_bits)
        lengths.append(len(candidate) - (row_bits & full_mask).bit_count())
    return lengths
