"""The autoregressive generation loop, for any decoding strategy and one model or an ensemble."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from refinecap.decoding.strategies import BeamSearch, DecodingStrategy, Hypotheses
from refinecap.engine.execution import Execution, disable_attention_fast_path
from refinecap.engine.forward import (
    KVCache,
    compute_row_logits,
    decode_rows,
    get_suppression_levels,
    uses_kv_cache,
)
from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.engine.packing import Packing
from refinecap.model.network import DecoderContext, RefineCap, RegionBatch
from refinecap.model.transformer import Linear
from refinecap.text.vocabulary import START

# Removing finished images copies the KV caches, so defer it until at most this fraction is active.
_COMPACTION_THRESHOLD = 0.6

CacheBuffers = list[list[Tensor]]
"""The KV cache tensors, indexed by network and then by layer."""


class ConceptPredictions(NamedTuple):
    confidences: Tensor  # (images, concepts)
    top_regions: Tensor  # (images, concepts): the index of each concept's top region, or -1


class CaptionGenerator:
    """Decodes with inference copies of the networks: eval mode, with weights cast only once."""

    def __init__(self, networks: Sequence[RefineCap], execution: Execution) -> None:
        self.execution = execution
        self._source_networks = networks
        self.networks = [self._copy_for_inference(network) for network in networks]
        self._encode_images = execution.compile_function(self._encode_images_eager)
        self._decode_step = execution.compile_function(self._decode_step_eager)
        has_extensions = any(network.extensions for network in networks)
        if has_extensions:
            disable_attention_fast_path()
        self._replay_static = execution.wrap_cuda_graph(self._generate_static, has_extensions)

    def _copy_for_inference(self, network: RefineCap) -> RefineCap:
        replica = copy.deepcopy(network).to(self.execution.device).eval().requires_grad_(False)
        if self.execution.hardware.dtype == torch.bfloat16:
            for layer in replica.modules():
                if isinstance(layer, Linear):
                    layer.bfloat16()
        return replica

    @torch.no_grad()
    def sync_weights(self) -> None:
        """Copy the source networks' parameters and buffers in place, as CUDA graphs require."""
        for replica, network in zip(self.networks, self._source_networks, strict=True):
            pairs = list(zip(_list_tensors(replica), _list_tensors(network), strict=True))
            # On CUDA, _foreach_copy_ assumes that all targets have the first target's dtype.
            for dtype in {target.dtype for target, _ in pairs}:
                targets, sources = zip(*(p for p in pairs if p[0].dtype == dtype), strict=True)
                torch._foreach_copy_(targets, sources)

    @torch.no_grad()
    def encode_images(self, regions: RegionBatch) -> list[DecoderContext]:
        with self.execution.activate():
            return self._encode_images(regions)

    @torch.no_grad()
    def encode_with_concepts(
        self, regions: RegionBatch
    ) -> tuple[list[DecoderContext], ConceptPredictions]:
        """Like `encode_images`, plus the first network's concepts from the same encoder pass."""
        network, *other_networks = self.networks
        with self.execution.activate():
            memory, losses = network.encode_regions(regions)
            context = network.build_context(memory, losses, regions)
            concepts = ConceptPredictions(*network.explain_concepts(memory, context))
            return [context, *(other.encode_images(regions) for other in other_networks)], concepts

    @torch.no_grad()
    def generate(
        self,
        contexts: list[DecoderContext],
        strategy: DecodingStrategy,
        uniforms: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return tokens (images, width, max_length) and log-probabilities (images, width).

        Beams are sorted best first. `Sampling` requires `uniforms` in the shape of the tokens.
        """
        if uniforms is None:
            region_mask = contexts[0].memory_mask
            uniforms = region_mask.new_zeros(len(region_mask), 0).float()
        with self.execution.activate():
            contexts = tree_map_only(Tensor, Tensor.detach, contexts)
            if not self.execution.static_shapes:
                return self._generate_dynamic(contexts, uniforms, strategy)
            # A graph would replay a processor's first call, whatever its state has become.
            generate = self._generate_static if strategy.logits_processor else self._replay_static
            return generate(contexts, uniforms, strategy)

    def _generate_static(
        self, contexts: list[DecoderContext], uniforms: Tensor, strategy: DecodingStrategy
    ) -> tuple[Tensor, Tensor]:
        state, caches = self._initialize_state(contexts, strategy)
        for position in torch.arange(state.tokens.shape[2], device=uniforms.device):
            arguments = state, contexts, caches, uniforms, strategy, Packing(state.active.clone())
            state = self._decode_step(*arguments, position.clone(), state.cache_mask.shape[2])
        return state.tokens, state.log_probs

    def _generate_dynamic(
        self, contexts: list[DecoderContext], uniforms: Tensor, strategy: DecodingStrategy
    ) -> tuple[Tensor, Tensor]:
        """Finished hypotheses skip the linear layers, and finished images leave the batch."""
        state, caches = self._initialize_state(contexts, strategy)
        tokens, log_probs = state.tokens.clone(), state.log_probs.clone()
        image_indices = torch.arange(len(tokens), device=tokens.device)
        for step, position in enumerate(torch.arange(tokens.shape[2], device=tokens.device)):
            cache_length = (step + 1) * strategy.width
            packing = Packing.from_mask(state.active, self.execution.rounding.rows)
            arguments = state, contexts, caches, uniforms, strategy, packing
            state = self._decode_step(*arguments, position, cache_length)
            tokens[image_indices], log_probs[image_indices] = state.tokens, state.log_probs
            active_indices = state.active.any(1).nonzero()[:, 0]
            if not len(active_indices):
                break
            if len(active_indices) <= _COMPACTION_THRESHOLD * len(image_indices):
                select_active = partial(torch.index_select, dim=0, index=active_indices)
                state, contexts, caches, uniforms, image_indices = tree_map_only(
                    Tensor, select_active, (state, contexts, caches, uniforms, image_indices)
                )
        return tokens, log_probs

    def _initialize_state(
        self, contexts: list[DecoderContext], strategy: DecodingStrategy
    ) -> tuple[Hypotheses, CacheBuffers]:
        region_mask, max_length = contexts[0].memory_mask, self.networks[0].sizes.max_length
        shape, cache_size = (len(region_mask), strategy.width), max_length * strategy.width
        active = region_mask.new_ones(shape)
        if isinstance(strategy, BeamSearch):  # beams start identical, so expand only the first
            active[:, 1:] = False
        state = Hypotheses(
            region_mask.new_zeros(*shape, max_length, dtype=torch.long),
            (~active).float() * MASKED_LOGIT,
            active,
            region_mask.new_zeros(*shape, cache_size),
        )
        # With static shapes, attention also reads unwritten cache entries, so zero them.
        allocate = Tensor.new_zeros if self.execution.static_shapes else Tensor.new_empty
        caches = []
        for network in self.networks:
            settings = network.settings
            cache_shape = len(active), cache_size, 2 * settings.width
            layer_count = settings.decoder_layers * uses_kv_cache(network, self.execution.optimize)
            caches.append(
                [allocate(network.output.weight, cache_shape) for _ in range(layer_count)]
            )
        return state, caches

    def _encode_images_eager(self, regions: RegionBatch) -> list[DecoderContext]:
        return [network.encode_images(regions) for network in self.networks]

    def _decode_step_eager(
        self,
        state: Hypotheses,
        contexts: list[DecoderContext],
        caches: CacheBuffers,
        uniforms: Tensor,
        strategy: DecodingStrategy,
        packing: Packing,
        position: Tensor,
        cache_length: int,
    ) -> Hypotheses:
        """Decode one token. Beams reorder their `cache_mask`, never the KV cache itself."""
        device, width = position.device, strategy.width
        write_indices = position * width + torch.arange(width, device=device)
        cache_indices = torch.arange(state.cache_mask.shape[2], device=device)
        write_mask = cache_indices == write_indices[:, None]
        state = state._replace(cache_mask=state.cache_mask | write_mask)
        input_ids = nn.functional.pad(state.tokens[..., :-1], (1, 0), value=START)
        positions = position.expand(len(packing.pack(state.active)))
        is_static, optimize = self.execution.static_shapes, self.execution.optimize
        cache_position = write_indices if is_static else slice(cache_length - width, cache_length)
        logits, levels = [], get_suppression_levels(positions)
        for network, context, buffers in zip(self.networks, contexts, caches, strict=True):
            if buffers:
                tokens = packing.pack(input_ids.index_select(2, position[None])[..., 0])
                cache = KVCache(buffers, cache_position, cache_length, packing)
                mask = state.cache_mask[..., :cache_length]
                states, _ = decode_rows(network, context, tokens, positions, packing, mask, cache)
            else:
                states, _ = network.decode_tokens(context, input_ids[..., : cache_length // width])
                states = packing.pack(states.index_select(2, position[None])[:, :, 0])
            logits.append(
                compute_row_logits(network, context, states, packing, levels, optimize)[0]
            )
        return strategy.extend_hypotheses(state, logits, packing, position, uniforms)


def _list_tensors(network: RefineCap) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]
