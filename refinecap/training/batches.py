"""Training batches, in which each image comes with all its captions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.formats import Array
from refinecap.metrics.statistics.ngrams import get_segment_ids
from refinecap.model.network import RegionBatch
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, UNKNOWN, Vocabulary

MAX_CAPTIONS_PER_IMAGE = 50
"""Per step, since an image's attention mask is quadratic in its caption count."""


class Batch(NamedTuple):
    """One rank's shard of a global batch."""

    global_rows: Array  # the corpus rows of the global batch
    local_indices: Array  # (images,): this shard, as indices into `global_rows`
    sample_mask: Array  # (images,): False for duplicates that pad the shard to its shape
    regions: RegionBatch
    seed: int  # identical on all ranks

    @property
    def local_rows(self) -> Array:
        return self.global_rows[self.local_indices]


class CaptionDataset:
    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, max_length: int) -> None:
        self.corpus, self.vocabulary = corpus, vocabulary
        self._caption_counts = np.diff(corpus.image_starts)
        rows = corpus.get_split_rows("train")
        self.training_rows = rows[self._caption_counts[rows] > 0]

        # The extra last row is all PAD; it pads images that have fewer captions.
        lengths = np.diff(corpus.caption_starts)
        self._targets = np.zeros((len(lengths) + 1, max_length), np.int32)
        word_ids = corpus.encode(vocabulary)
        caption_indices = get_segment_ids(corpus.caption_starts)
        positions = np.arange(len(word_ids)) - corpus.caption_starts[caption_indices]
        in_range = positions < max_length
        token_ids = np.where(word_ids < len(vocabulary), word_ids, UNKNOWN)
        self._targets[caption_indices[in_range], positions[in_range]] = token_ids[in_range]
        untruncated = np.flatnonzero(lengths < max_length)  # a truncated caption gets no END
        self._targets[untruncated, lengths[untruncated]] = END
        self._packed_labels = np.zeros((0, 0), np.uint8)

    def get_targets(self, rows: Array, seed: int = 0) -> Tensor:
        """Return target tokens (images, captions, max_length).

        For an image above `MAX_CAPTIONS_PER_IMAGE`, `seed` is the offset of a cyclic window.
        """
        counts = self._caption_counts[rows, None]
        indices = np.arange(np.clip(counts.max(), 1, MAX_CAPTIONS_PER_IMAGE))
        rotated_indices = (indices + seed) % counts.clip(1)
        offsets = np.where(counts > MAX_CAPTIONS_PER_IMAGE, rotated_indices, indices)
        caption_indices = self.corpus.image_starts[rows, None] + offsets
        caption_indices[indices >= counts] = -1
        return torch.from_numpy(self._targets[caption_indices]).long()

    def get_concept_labels(self, rows: Array) -> Tensor:
        """Return (images, concepts): 1 where the concept occurs in the image's references."""
        if not len(self._packed_labels):
            all_rows = np.arange(len(self._caption_counts))
            labels = self.corpus.compute_concept_labels(self.vocabulary, all_rows)
            self._packed_labels = np.packbits(labels, 1)
        count = len(self.vocabulary.concepts)
        return torch.from_numpy(np.unpackbits(self._packed_labels[rows], axis=1, count=count))

    def count_epoch_steps(self, batch_size: int, min_steps: int) -> int:
        """An epoch is the fewest complete passes over the training rows that reach `min_steps`."""
        steps_per_pass = -(-len(self.training_rows) // batch_size)
        return steps_per_pass * -(-min_steps // steps_per_pass)

    def sample_epoch_batches(self, batch_size: int, min_steps: int, seed: list[int]) -> list[Array]:
        """Return one epoch's shuffled batches of corpus rows."""
        rng = np.random.default_rng(seed)
        batches: list[Array] = []
        while len(batches) < min_steps:
            rows = rng.permutation(self.training_rows)
            batches += np.split(rows, range(batch_size, len(rows), batch_size))
        return batches


def shard_batches(
    batches: list[Array],
    seeds: list[int],
    batch_size: int,
    loader: FeatureLoader,
    execution: Execution,
) -> Iterator[Batch]:
    """Yield this rank's shard of each batch. An empty shard is padded to one masked image."""
    world_size, rank = execution.hardware.world_size, execution.hardware.rank
    shards, local_rows = [], []
    for global_rows in batches:
        indices = np.array_split(np.arange(len(global_rows)), world_size)[rank]
        size = -(-batch_size // world_size) if execution.static_shapes else max(1, len(indices))
        local_indices = np.resize(indices, size)
        shards.append((global_rows, local_indices, np.arange(size) < len(indices)))
        local_rows.append(global_rows[local_indices])
    for shard, regions, seed in zip(shards, loader.load_batches(local_rows), seeds, strict=True):
        yield Batch(*shard, regions, seed)
