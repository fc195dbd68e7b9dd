"""Region batches from the feature store: preloaded to the GPU if they fit, otherwise streamed."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from refinecap.console import track_progress
from refinecap.engine.execution import Execution
from refinecap.engine.packing import copy_to_device
from refinecap.formats import Array
from refinecap.model.network import RegionBatch
from refinecap.parallel import map_in_threads
from refinecap.regions.store import FeatureStore

_PRELOAD_CHUNK_BYTES = 2**28


def build_region_batch(
    features: Tensor, boxes: Array, region_counts: Array, device: torch.device
) -> RegionBatch:
    """Batch padded `features` (images, max_regions, feature_width) and normalized `boxes`."""
    mask = np.arange(features.shape[1]) < region_counts[:, None]
    return RegionBatch(
        copy_to_device(features, device).float(),
        copy_to_device(torch.from_numpy(boxes), device),
        copy_to_device(torch.from_numpy(mask), device),
    )


class FeatureLoader:
    def __init__(self, store: FeatureStore, execution: Execution, worker_count: int) -> None:
        self.store, self._execution, self._worker_count = store, execution, worker_count
        self._device_features: Tensor | None = None

    def preload_to_device(self) -> None:
        """Copy all features to the GPU if they need at most half of its free memory."""
        device, features = self._execution.device, self.store.features
        if device.type != "cuda" or 2 * features.nbytes > torch.cuda.mem_get_info(device)[0]:
            return
        device_features = torch.empty(features.shape, dtype=torch.float16, device=device)
        chunk_count = min(len(features), 1 + features.nbytes // _PRELOAD_CHUNK_BYTES)
        chunk_rows = np.array_split(np.arange(len(features)), chunk_count)
        chunks = track_progress(self._prefetch_rows(chunk_rows), "loading", "chunks", chunk_count)
        for rows, chunk in zip(chunk_rows, chunks, strict=True):
            device_features[rows[0] : rows[-1] + 1] = chunk
        self._device_features = device_features

    def load_batches(self, batch_rows: list[Array]) -> Iterator[RegionBatch]:
        """Yield one `RegionBatch` for each array of store rows in `batch_rows`, in order."""
        if self._device_features is None:
            batches = self._prefetch_rows(batch_rows)
        else:
            device_features = self._device_features
            batches = (
                device_features[copy_to_device(torch.from_numpy(rows), device_features.device)]
                for rows in batch_rows
            )
        for rows, features in zip(batch_rows, batches, strict=True):
            boxes, counts = self.store.read_normalized_boxes(rows), self.store.counts[rows]
            yield build_region_batch(features, boxes, counts, self._execution.device)

    def read_rows(self, rows: Array) -> Tensor:
        features = self.store.features
        pinned = self._execution.device.type == "cuda"
        with torch.cuda.device(self._execution.device if pinned else -1):
            batch = torch.empty(len(rows), *features.shape[1:], dtype=torch.half, pin_memory=pinned)
        self.store.read_batch(rows, batch.numpy())
        return batch

    def _prefetch_rows(self, batch_rows: Iterable[Array]) -> Iterator[Tensor]:
        return map_in_threads(self.read_rows, batch_rows, self._worker_count, self._worker_count)
