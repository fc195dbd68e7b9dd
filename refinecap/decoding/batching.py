"""Batched decoding of stored images, sharded so that exactly one process decodes each image."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from refinecap.console import track_progress
from refinecap.datasets.manifest import ImageId
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.engine.forward import decode_captions
from refinecap.engine.packing import PackedCaptions
from refinecap.errors import UserError
from refinecap.formats import Array
from refinecap.model.network import RegionBatch
from refinecap.predictions import Predictions
from refinecap.regions.store import FeatureStore
from refinecap.text.vocabulary import END

_BEAMS_PER_BATCH = {"cpu": 1000, "cuda": 2500}


def require_same_images(store: FeatureStore, image_ids: Sequence[ImageId]) -> None:
    for index, (stored, expected) in enumerate(zip_longest(store.ids, map(str, image_ids))):
        if stored != expected:
            raise UserError(
                f"Image ids in {store.path} ({len(store.ids):,}) differ from the corpus "
                f"({len(image_ids):,}); first mismatch at index {index}. Run `dvc repro`."
            )


def select_batch_size(execution: Execution, beam_width: int, requested_size: int | None) -> int:
    return requested_size or max(1, _BEAMS_PER_BATCH[execution.device.type] // max(5, beam_width))


def map_batches(
    function: Callable[[Array, RegionBatch], Sequence[Tensor]],
    rows: Array,
    loader: FeatureLoader,
    execution: Execution,
    batch_size: int,
    label: str,
) -> list[Array]:
    """Apply `function` to each batch. Every rank gets its outputs concatenated in `rows` order."""
    hardware = execution.hardware
    shard = np.array_split(rows, hardware.world_size)[hardware.rank]
    batch_size = max(1, min(batch_size, len(shard)))
    batches = [shard[start : start + batch_size] for start in range(0, len(shard), batch_size)]
    padded_batches = batches
    if execution.static_shapes:
        padded_batches = [np.resize(batch, batch_size) for batch in batches]
    local_results = []
    with track_progress(None, label, "images", len(shard)) as progress_bar:
        progress_bar.leave = False
        for batch, padded_batch, regions in zip(
            batches, padded_batches, loader.load_batches(padded_batches), strict=True
        ):
            outputs = function(padded_batch, regions)
            local_results.append([output[: len(batch)].cpu().numpy() for output in outputs])
            progress_bar.update(len(batch))
    results = [result for gathered in hardware.all_gather(local_results) for result in gathered]
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


def predict_captions(
    generator: CaptionGenerator,
    strategy: BeamSearch,
    image_ids: Sequence[ImageId],
    rows: Array,
    loader: FeatureLoader,
    batch_size: int,
    label: str,
) -> Predictions:
    """Return the best caption for each of `rows`, with its concepts and per-token logit biases."""
    network, execution = generator.networks[0], generator.execution

    def predict_batch(_rows: Array, regions: RegionBatch) -> Sequence[Tensor]:
        contexts, concepts = generator.encode_with_concepts(regions)
        tokens = generator.generate(contexts, strategy)[0][:, :1]
        logit_biases = torch.zeros(tokens.shape, device=tokens.device)
        if network.head is not None:
            captions = PackedCaptions.from_tokens(tokens, execution.rounding)
            with torch.no_grad(), execution.activate():
                states, _ = decode_captions(network, contexts[0], captions, execution.optimize)
                biases, _ = network.compute_logit_bias(contexts[0], captions.packing.unpack(states))
            concept_biases = captions.packing.pack(biases)
            is_target = network.concept_ids == captions.targets[:, None]
            target_biases = (concept_biases * is_target).sum(1)
            logit_biases.view(-1)[captions.flat_indices] = target_biases.float()
        top_regions = concepts.top_regions.short()
        return tokens[:, 0].int(), logit_biases[:, 0], concepts.confidences, top_regions

    tokens, *concept_arrays = map_batches(predict_batch, rows, loader, execution, batch_size, label)
    truncated = ~(tokens == END).any(1)
    selected_ids = [image_ids[row] for row in rows]
    return Predictions(selected_ids, network.vocabulary, tokens, truncated, *concept_arrays)
