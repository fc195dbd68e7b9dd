"""The decoder's forward pass in the fastest layout that it supports.

| The decoder declares | An image's captions are     | Generation             |
| nothing              | separate padded sequences   | recomputes the prefix  |
| `supports_kv_cache`  | one sequence, with a mask   | appends to a KV cache  |
| `supports_packing`   | the same, with padding gone | the same               |
"""

from typing import NamedTuple

import torch
from torch import Tensor

from refinecap.engine.logits import Logits
from refinecap.engine.packing import PackedCaptions, PackedMask, Packing
from refinecap.errors import UserError
from refinecap.model.network import DecoderContext, Losses, RefineCap


class KVCache(NamedTuple):
    """Keys and values of earlier steps, shared by an image's beams or samples."""

    buffers: list[Tensor]  # per layer, (images, max_length * beams, 2 * width)
    cache_position: Tensor | slice  # (beams,): the indices that the current step writes
    length: int
    packing: Packing

    def append(self, layer_index: int, key_values: Tensor) -> Tensor:
        buffer, is_packed = self.buffers[layer_index], key_values.ndim == 2
        padded = self.packing.unpack(key_values) if is_packed else key_values
        buffer[:, self.cache_position] = padded.to(buffer.dtype)
        # `attend` ignores entries past a packed mask, and a slice would cost its kernel a copy.
        return buffer if is_packed else buffer[:, : self.length]


def uses_kv_cache(network: RefineCap, optimize: bool) -> bool:
    return optimize and getattr(network.decoder, "supports_kv_cache", False)


def compute_caption_logits(
    network: RefineCap,
    context: DecoderContext,
    captions: PackedCaptions,
    optimize: bool,
    suppress_special_tokens: bool = False,
) -> tuple[Logits, Losses]:
    """Return the teacher-forced logits of each target, and the losses, including `context`'s.

    `suppress_special_tokens` masks PAD, START and UNKNOWN, and END at position 0.
    """
    hidden_states, losses = decode_captions(network, context, captions, optimize)
    levels = get_suppression_levels(captions.positions) * int(suppress_special_tokens)
    context = context._replace(losses=losses)
    return compute_row_logits(network, context, hidden_states, captions.packing, levels, optimize)


def decode_captions(
    network: RefineCap, context: DecoderContext, captions: PackedCaptions, optimize: bool
) -> tuple[Tensor, Losses]:
    """Return the teacher-forced hidden state of each target, (rows, width)."""
    if uses_kv_cache(network, optimize):
        input_ids = captions.input_ids.flatten()[captions.flat_indices]
        mask = captions.build_attention_mask()
        return decode_rows(network, context, input_ids, captions.positions, captions.packing, mask)
    hidden_states, losses = network.decode_tokens(context, captions.input_ids)
    return hidden_states.flatten(0, 2).index_select(0, captions.flat_indices), losses


def get_suppression_levels(positions: Tensor) -> Tensor:
    return 1 + (positions == 0)


def decode_rows(
    network: RefineCap,
    context: DecoderContext,
    input_ids: Tensor,
    position_ids: Tensor,
    packing: Packing,
    attention_mask: Tensor,
    cache: KVCache | None = None,
) -> tuple[Tensor, Losses]:
    """Run a decoder with `supports_kv_cache` on packed (rows,) tokens. Returns (rows, width)."""
    is_packed = getattr(network.decoder, "supports_packing", False)
    masks: tuple[Tensor | PackedMask, ...] = context.memory_mask, attention_mask
    if is_packed:
        masks = PackedMask(context.memory_mask, packing), PackedMask(attention_mask, packing)
    else:
        input_ids, position_ids = packing.unpack(input_ids), packing.unpack(position_ids)
    output = network.decoder(
        input_ids,
        context.memory,
        masks[0],
        position_ids=position_ids,
        attention_mask=masks[1],
        cache=cache,
    )
    if isinstance(output, tuple):
        raise UserError(
            f"model.decoder {network.settings.decoder} returns a loss, but with "
            "`supports_kv_cache` its sequences are not single captions. Drop one of the two."
        )
    return output if is_packed else packing.pack(output), context.losses


def compute_row_logits(
    network: RefineCap,
    context: DecoderContext,
    hidden_states: Tensor,
    packing: Packing,
    suppression_levels: Tensor,
    optimize: bool,
) -> tuple[Logits, Losses]:
    padded_states = packing.unpack(hidden_states)
    if optimize:
        token_logits, biased_ids = network.output(hidden_states), network.concept_ids
        logit_bias, losses = network.compute_logit_bias(context, padded_states)
    else:
        logits, losses = network.compute_logits(context, padded_states)
        token_logits, biased_ids = packing.pack(logits), network.concept_ids[:0]
        logit_bias = torch.empty_like(logits[..., :0])
    return Logits(token_logits, logit_bias, biased_ids, packing, suppression_levels), losses
