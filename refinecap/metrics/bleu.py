"""BLEU-1 to 4 (Papineni et al., 2002), with pycocoevalcap's closest reference length."""

import numpy as np

from refinecap.metrics.statistics.ngrams import MAX_ORDER, Floats, NgramOverlap, get_segment_ids

# pycocoevalcap's smoothing constants. They determine the score when an order has no match.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


def compute_bleu_statistics(overlap: NgramOverlap) -> Floats:
    """Return (candidates, 9): clipped matches per order, n-grams per order, reference length."""
    lengths = overlap.candidates.lengths
    match_counts = []
    for matches in overlap.matches_by_order:
        max_reference_counts = np.zeros_like(matches.ngrams.counts)
        np.maximum.at(max_reference_counts, matches.entry_indices, matches.reference_counts)
        clipped_counts = np.minimum(max_reference_counts, matches.ngrams.counts)
        candidate_indices = get_segment_ids(matches.ngrams.starts)
        match_counts.append(np.bincount(candidate_indices, clipped_counts, len(lengths)))
    ngram_counts = [np.maximum(lengths - offset, 0) for offset in range(MAX_ORDER)]
    reference_lengths = _find_closest_reference_lengths(overlap)
    return np.column_stack([*match_counts, *ngram_counts, reference_lengths]).astype(np.float64)


def compute_bleu(statistics: Floats, order: int) -> Floats:
    """Compute BLEU-`order` from per-caption or summed `statistics` of shape (..., 9)."""
    match_counts = statistics[..., :order]
    ngram_counts = statistics[..., MAX_ORDER : MAX_ORDER + order]
    precisions = (match_counts + _NUMERATOR_EPSILON) / (ngram_counts + _DENOMINATOR_EPSILON)
    mean_precision = np.prod(precisions, axis=-1) ** (1 / order)
    length, reference_length = ngram_counts[..., 0], statistics[..., -1]
    length_ratio = (length + _NUMERATOR_EPSILON) / (reference_length + _DENOMINATOR_EPSILON)
    return mean_precision * np.exp(np.minimum(1 - 1 / length_ratio, 0))


def compute_unsmoothed_bleu(statistics: Floats, order: int) -> Floats:
    """Like `compute_bleu`, but exactly 0 if no n-gram of length `order` matches."""
    return np.where(statistics[..., order - 1] > 0, compute_bleu(statistics, order), 0.0)


def _find_closest_reference_lengths(overlap: NgramOverlap) -> Floats:
    """Return the reference length closest to each candidate's; ties go to the shorter one."""
    lengths = overlap.references.lengths[overlap.pair_references]
    distances = np.abs(lengths - overlap.candidates.lengths[overlap.pair_candidates])
    radix = lengths.max() + 1
    return np.minimum.reduceat(distances * radix + lengths, overlap.pair_starts[:-1]) % radix
