"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), as pycocoevalcap computes it."""

import numpy as np

from refinecap.metrics.statistics.ngrams import (
    MAX_ORDER,
    Floats,
    Ints,
    NgramOverlap,
    References,
    Sentences,
    compute_tfidf_norms,
)

LENGTH_SIGMA = 6.0
SCALE = 10.0


def compute_cider_d(references: References, candidates: Sentences, image_indices: Ints) -> Floats:
    """Score candidate i against the references of image `image_indices[i]`."""
    return compute_cider_d_from_overlap(NgramOverlap(references, candidates, image_indices))


def compute_cider_d_from_overlap(overlap: NgramOverlap) -> Floats:
    candidates, references = overlap.candidates, overlap.references
    candidate_indices, reference_indices = overlap.pair_candidates, overlap.pair_references
    similarity = np.zeros(len(candidate_indices))
    for matches, reference_norms in zip(overlap.matches_by_order, references.norms, strict=True):
        candidate_counts = matches.ngrams.counts[matches.entry_indices]
        clipped_counts = np.minimum(candidate_counts, matches.reference_counts)
        idf = matches.idf[matches.ngrams.ngram_indices[matches.entry_indices]]
        products = idf**2 * clipped_counts * matches.reference_counts
        candidate_norms = compute_tfidf_norms(matches.ngrams, matches.idf)
        norms = candidate_norms[candidate_indices] * reference_norms[reference_indices]
        dot_products = np.bincount(matches.pair_indices, products, len(norms))
        similarity += dot_products / np.where(norms, norms, 1)
    length_deltas = candidates.lengths[candidate_indices] - references.lengths[reference_indices]
    similarity *= np.exp(-(length_deltas**2) / (2 * LENGTH_SIGMA**2))
    similarity_sums = np.bincount(candidate_indices, similarity, len(candidates))
    return SCALE * similarity_sums / (MAX_ORDER * overlap.pair_counts)
