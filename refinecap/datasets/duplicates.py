"""Group near-duplicate images by their perceptual hashes, in O(n log n) time."""

import base64
from collections.abc import Sequence
from random import Random

import numpy as np

from refinecap.datasets.perceptual_hashes import COLOR_BYTES, PERCEPTUAL_PREFIX, PHASH_BYTES
from refinecap.formats import Array

# Resized and recompressed photos differ from their originals by up to 30 bits and 7 colour levels.
# The closest distinct photos of Flickr8k differ by 66 bits and 51 levels.
_MAX_HAMMING_DISTANCE = 32
_MAX_COLOR_DIFFERENCE = 16
_SORT_COUNT = 48
_SORT_KEY_BITS = 32
_WINDOW_SIZE = 4


def group_duplicates(hashes: Sequence[str]) -> list[int]:
    """Return a group label per hash. Equal hashes and near-duplicates share a label."""
    unique_hashes = sorted(set(hashes))
    parents = list(range(len(unique_hashes)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    indices = [i for i, text in enumerate(unique_hashes) if text.startswith(PERCEPTUAL_PREFIX)]
    data = b"".join(base64.b64decode(unique_hashes[i][len(PERCEPTUAL_PREFIX) :]) for i in indices)
    rows = np.frombuffer(data, np.uint8).reshape(len(indices), PHASH_BYTES + COLOR_BYTES)
    for first, second in _find_similar_pairs(rows[:, :PHASH_BYTES], rows[:, PHASH_BYTES:]):
        parents[find_root(indices[first])] = find_root(indices[second])
    label_by_hash = {text: find_root(index) for index, text in enumerate(unique_hashes)}
    return [label_by_hash[text] for text in hashes]


def _find_similar_pairs(phashes: Array, colors: Array) -> set[tuple[int, int]]:
    """Sort by many random subsets of the bits, and compare only neighbours in each order.

    Similar hashes share a long key prefix in some order with high probability (locality-sensitive
    hashing). Unlike hash buckets, a fixed window stays linear when many images are alike.
    """
    bit_planes = np.unpackbits(phashes, axis=1).T.copy()
    words = phashes.copy().view(np.uint64).T.copy()
    rng = Random(0)
    pairs: set[tuple[int, int]] = set()
    for _ in range(_SORT_COUNT):
        keys = np.zeros(len(phashes), np.uint64)
        for bit_index in rng.sample(range(len(bit_planes)), _SORT_KEY_BITS):
            keys = keys << 1 | bit_planes[bit_index]
        # The index breaks ties, so that the order does not depend on NumPy's sorting algorithm.
        order = np.argsort(keys << 32 | np.arange(len(keys), dtype=np.uint64))
        sorted_words = words.take(order, axis=1)
        for offset in range(1, _WINDOW_SIZE + 1):
            bit_counts = np.bitwise_count(sorted_words[:, offset:] ^ sorted_words[:, :-offset])
            matches = np.flatnonzero(bit_counts.sum(0, np.uint16) <= _MAX_HAMMING_DISTANCE)
            first, second = order[matches], order[matches + offset]
            differences = np.abs(colors[first].astype(np.int16) - colors[second]).max(axis=1)
            is_similar = differences <= _MAX_COLOR_DIFFERENCE
            pairs.update(zip(first[is_similar].tolist(), second[is_similar].tolist(), strict=True))
    return pairs
