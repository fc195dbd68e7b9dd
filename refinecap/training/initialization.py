"""Initial weights for XE: random, or from a pretrained model with an extended vocabulary."""

from pathlib import Path

import numpy as np
import torch

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.metrics.statistics.ngrams import get_segment_ids
from refinecap.model.network import ModelDimensions, RefineCap
from refinecap.model.refinement import EvidenceHead
from refinecap.model.storage import Model
from refinecap.params import Params
from refinecap.regions.store import FeatureStore
from refinecap.text.corpus import Corpus
from refinecap.text.length import MAX_LENGTH_LIMIT, select_max_length
from refinecap.text.vocabulary import Vocabulary

_ARCHITECTURE_KEYS = ("width", "heads", "feedforward", "encoder_layers", "decoder_layers")
_MAX_STATISTICS_IMAGES = 2000


def initialize_network(
    params: Params,
    vocabulary: Vocabulary,
    corpus: Corpus,
    store: FeatureStore,
    start: Model | None = None,
) -> RefineCap:
    pretrained = None if start is None else start.network
    if pretrained is not None:
        # PaperHead maps each concept index to a region index, so its concept list is fixed.
        keep_concepts = params.model.head == "paper" and _has_same_head(pretrained, params)
        vocabulary = pretrained.vocabulary.merge_entries(vocabulary, keep_concepts=keep_concepts)
        added_count = len(vocabulary) - len(pretrained.vocabulary)
        log_message(f"Fine-tuning {params.xe.start_from}, with {added_count:,} new words.")
    _, max_regions, feature_width = store.features.shape
    torch.manual_seed(params.seed)
    sizes = ModelDimensions(max_regions, feature_width, _select_max_length(params, corpus))
    network = RefineCap(params.model, sizes, vocabulary)
    for module in network.modules():  # an extension may wrap the head
        if isinstance(module, EvidenceHead):
            labels = corpus.compute_concept_labels(vocabulary, corpus.get_split_rows("train"))
            frequencies = (labels.sum(0) + 0.5) / (len(labels) + 1)
            module.prior.copy_(torch.from_numpy(frequencies).logit())
    if pretrained is None:
        _fit_feature_normalization(network, store, corpus)
    else:
        _load_pretrained_weights(network, pretrained, _has_same_head(pretrained, params))
    return network


def _select_max_length(params: Params, corpus: Corpus) -> int:
    is_training = np.isin(get_segment_ids(corpus.image_starts), corpus.get_split_rows("train"))
    lengths = np.diff(corpus.caption_starts)[is_training]
    max_length = select_max_length(params.text.max_words, lengths)
    if (truncated_share := np.mean(lengths > max_length)) > 0.5:
        raise UserError(
            f"{truncated_share:.0%} of the training captions exceed {max_length} words, so the "
            f"model would not learn to finish one. Set text.max_words to null, or shorten them; "
            f"the limit is {MAX_LENGTH_LIMIT}."
        )
    return max_length


def _has_same_head(pretrained: RefineCap, params: Params) -> bool:
    settings = pretrained.settings
    return params.model.refine and settings.refine and settings.head == params.model.head


def load_pretrained_model(params: Params, store: FeatureStore) -> Model | None:
    path = params.xe.start_from
    if path is None:
        return None
    model = Model.load(resolve_project_path(path), Path())
    model.require_extractor(store.extractor, path)
    settings, sizes = model.network.settings, model.network.sizes
    required_changes = [
        f"model.{key} to {getattr(settings, key)}"
        for key in _ARCHITECTURE_KEYS
        if getattr(settings, key) != getattr(params.model, key)
    ]
    if sizes.max_regions != store.features.shape[1]:
        required_changes.append(f"extract.regions to {sizes.max_regions}")
    if required_changes:
        raise UserError(f"To start from {path}, set {', '.join(required_changes)}.")
    if sizes.feature_width != store.features.shape[2]:
        raise UserError(
            f"{path} expects a feature width of {sizes.feature_width}, but {store.path} has "
            f"{store.features.shape[2]}. Use the extractor that it was trained with."
        )
    return model


def _load_pretrained_weights(network: RefineCap, pretrained: RefineCap, include_head: bool) -> None:
    """Copy each pretrained tensor into the leading rows; word and concept ids are preserved."""
    state_dict, loaded_names = network.state_dict(), set()
    growths = {
        (len(pretrained.vocabulary), len(network.vocabulary)),
        (len(pretrained.concept_ids), len(network.concept_ids)),
    }
    for name, tensor in pretrained.state_dict().items():
        if name.startswith("head.") and not include_head:
            continue
        target = state_dict.get(name)
        if target is not None and _fits_into(tensor, target, growths):
            target[tuple(map(slice, tensor.shape))] = tensor
            loaded_names.add(name)
    if new_names := [name for name in state_dict if name not in loaded_names]:
        log_message(f"{len(new_names)} tensors start untrained: {', '.join(new_names)}.")
    # Initialize new output rows to the mean of the pretrained rows; random rows would give new
    # tokens inflated logits.
    pretrained_size = len(pretrained.vocabulary)
    for name in ("output.weight", "output.bias"):
        state_dict[name][pretrained_size:] = state_dict[name][:pretrained_size].mean(0)


def _fits_into(source: torch.Tensor, target: torch.Tensor, growths: set[tuple[int, int]]) -> bool:
    return source.ndim == target.ndim and all(
        sizes[0] == sizes[1] or sizes in growths
        for sizes in zip(source.shape, target.shape, strict=True)
    )


def _fit_feature_normalization(network: RefineCap, store: FeatureStore, corpus: Corpus) -> None:
    """Estimate `feature_mean` and `feature_scale` from a strided sample of the training images."""
    rows = corpus.get_split_rows("train")
    region_count, sums, sum_of_squares = 0, np.zeros(store.features.shape[2]), 0.0
    buffer = np.empty((1, *store.features.shape[1:]), np.float16)
    for row in rows[:: 1 + len(rows) // _MAX_STATISTICS_IMAGES]:
        store.read_batch(row[None], buffer)
        features = buffer[0, : store.counts[row]].astype(np.float64)
        region_count, sums = region_count + len(features), sums + features.sum(0)
        sum_of_squares += np.square(features).sum()
    mean = sums / region_count
    variance = (sum_of_squares / region_count - np.square(mean).sum()) / len(mean)
    network.feature_mean.copy_(torch.from_numpy(mean))
    network.feature_scale.fill_(variance**-0.5 if variance > 1e-12 else 1.0)
