"""RefineCap (Chai, Jin and Xing): an encoder, a decoder, and a head that biases concepts' logits.

Shapes: B images, M regions, C captions per image, T tokens, D width, K concepts, V vocabulary.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from refinecap.errors import UserError
from refinecap.extensions import Extension
from refinecap.model.operations import upcast_to_float32
from refinecap.model.refinement import EvidenceHead, HeadState, PaperHead, compute_concept_losses
from refinecap.model.transformer import Decoder, Encoder, Linear
from refinecap.params import ModelParams
from refinecap.text.vocabulary import PAD, Vocabulary

# Per concept, so that with few concepts the concept loss does not dominate the caption loss.
_LOSS_WEIGHT_PER_CONCEPT = 0.04

Losses = dict[str, Tensor]
"""Auxiliary losses by name, each (B,)."""


@dataclass(frozen=True)
class ModelDimensions:
    """Dimensions that come from the data instead of the `model` section of params.yaml."""

    max_regions: int
    feature_width: int
    max_length: int


class RegionBatch(NamedTuple):
    features: Tensor  # (B, M, feature_width): float32, in the store's order
    boxes: Tensor  # (B, M, 4): left, top, right and bottom, as fractions of the image
    mask: Tensor  # (B, M): False at padding


class DecoderContext(NamedTuple):
    """What the decoder and the head read of the images. Every tensor is batch-first."""

    memory: Any  # (B, M, D), or what the decoder's `project_memory` makes of it
    memory_mask: Tensor
    head_state: HeadState
    losses: Losses


def merge_losses(losses: Losses, added: Losses) -> Losses:
    return losses | {name: losses.get(name, 0) + loss for name, loss in added.items()}


class RefineCap(nn.Module):
    feature_mean: Tensor
    feature_scale: Tensor
    concept_ids: Tensor

    def __init__(
        self,
        settings: ModelParams,
        sizes: ModelDimensions,
        vocabulary: Vocabulary,
        project_directory: Path | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.sizes, self.vocabulary = settings, sizes, vocabulary
        self.extensions = {
            role: Extension.find(f"model.{role}", name, project_directory)
            for role, name in settings.extension_names.items()
        }
        self.extension_digests = {
            role: extension.compute_digest() for role, extension in self.extensions.items()
        }
        self.register_buffer("feature_mean", torch.zeros(sizes.feature_width))
        self.register_buffer("feature_scale", torch.ones(()))
        self.project = Linear(sizes.feature_width, settings.width)
        self.encoder = self._build_module("encoder", Encoder)
        self.decoder = self._build_module("decoder", Decoder, len(vocabulary))
        self.output = Linear(settings.width, len(vocabulary))

        # Initialize the head last, so a seed gives the same shared weights with and without it.
        concept_ids = torch.tensor(vocabulary.concept_ids[: None if settings.refine else 0])
        self.register_buffer("concept_ids", concept_ids, persistent=False)
        self.head, self.concept_loss_weight = None, 0.0
        if settings.refine:
            built_in = PaperHead if settings.head == "paper" else EvidenceHead
            self.head = self._build_module("head", built_in, len(concept_ids))
            default_weight = _LOSS_WEIGHT_PER_CONCEPT * len(concept_ids)
            self.concept_loss_weight = getattr(self.head, "concept_loss_weight", default_weight)

    def _build_module(self, role: str, constructor: Callable[..., Any], *arguments: int) -> Any:
        if role in self.extensions:
            constructor = self.extensions[role].load_attribute(role.capitalize())
        options = getattr(self.settings, f"{role}_options")
        signature = inspect.signature(constructor)
        dimensions = {k: v for k, v in asdict(self.sizes).items() if k in signature.parameters}
        try:
            signature.bind(self.settings, *arguments, **dimensions, **options)
        except TypeError as error:
            raise UserError(
                f"Cannot construct model.{role} {getattr(self.settings, role)} with "
                f"model.{role}_options {options}: {error}. Correct the options or the constructor."
            ) from error
        return constructor(self.settings, *arguments, **dimensions, **options)

    def unwrap_output(self, role: str, output: Any, shape: tuple[int, ...]) -> tuple[Any, Losses]:
        """Split a module's `output` or `(output, {name: loss})`, and verify the shapes."""
        output, losses = output if isinstance(output, tuple) else (output, {})
        tensor = output.get("concept_logits") if isinstance(output, Mapping) else output
        checks = [("its output", tensor, shape)]
        checks += [(f"its loss {name!r}", loss, shape[:1]) for name, loss in losses.items()]
        for subject, value, expected in checks:
            actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            if actual != expected:
                raise UserError(
                    f"model.{role} {getattr(self.settings, role)}: {subject} is {actual}, but must "
                    f"be a tensor of shape {expected}. docs/extending.md has the interfaces."
                )
        return output, losses

    def require_boxes(self, has_boxes: bool, source: object) -> None:
        if not has_boxes and any(getattr(x, "requires_boxes", False) for x in self.modules()):
            raise UserError(
                f"The model sets `requires_boxes`, but {source} has no boxes or no image sizes. "
                "Use features that have both, or a model that does not need them."
            )

    def encode_regions(self, regions: RegionBatch) -> tuple[Tensor, Losses]:
        """Return the encoder's output F, (B, M, D)."""
        # Share one channel-dropout mask across an image's regions; with independent masks a
        # dropped channel survives in other regions.
        scale = self.feature_scale.expand(len(regions.features), 1, self.sizes.feature_width)
        scale = functional.dropout(scale, self.settings.feature_dropout, self.training)
        projected = self.project((regions.features - self.feature_mean) * scale)
        projected = functional.dropout(projected, self.settings.dropout, self.training)
        output = self.encoder(projected, regions.boxes, regions.mask)
        return self.unwrap_output("encoder", output, tuple(projected.shape))

    def build_context(self, memory: Tensor, losses: Losses, regions: RegionBatch) -> DecoderContext:
        state: HeadState = {}
        if self.head is not None:
            output = self.head.encode(memory, regions.mask, regions.features)
            state, added = self.unwrap_output("head", output, (len(memory), len(self.concept_ids)))
            losses = merge_losses(losses, added)
            if not isinstance(state, Mapping):
                raise UserError("Head.encode must return a dict with (B, K) `concept_logits`.")
        if hasattr(self.decoder, "project_memory"):
            memory = self.decoder.project_memory(memory)
        return DecoderContext(memory, regions.mask, state, losses)

    def encode_images(self, regions: RegionBatch) -> DecoderContext:
        return self.build_context(*self.encode_regions(regions), regions)

    def decode_tokens(self, context: DecoderContext, input_ids: Tensor) -> tuple[Tensor, Losses]:
        """Return the hidden states (B, C, T, D) of `input_ids` (B, C, T)."""
        shape = input_ids.shape[:2]
        repeat = partial(torch.repeat_interleave, repeats=shape[1], dim=0)
        memory, memory_mask = tree_map_only(Tensor, repeat, (context.memory, context.memory_mask))
        output = self.decoder(input_ids.flatten(0, 1), memory, memory_mask)
        output_shape = len(memory_mask), input_ids.shape[2], self.settings.width
        hidden_states, losses = self.unwrap_output("decoder", output, output_shape)
        # Images with fewer captions are padded with empty ones, which have no loss.
        is_caption = (input_ids[..., 1:2] != PAD).all(2)
        weights = is_caption / is_caption.sum(1, keepdim=True).clamp(min=1)
        losses = {name: (x.unflatten(0, shape) * weights).sum(1) for name, x in losses.items()}
        return hidden_states.unflatten(0, shape), merge_losses(context.losses, losses)

    def compute_logit_bias(
        self, context: DecoderContext, hidden_states: Tensor
    ) -> tuple[Tensor, Losses]:
        """Return the head's output o_t, (B, N, K), for any N hidden states per image."""
        if self.head is None:
            return upcast_to_float32(hidden_states[..., :0]).detach(), context.losses
        output = self.head(hidden_states, context.head_state)
        shape = *hidden_states.shape[:2], len(self.concept_ids)
        logit_bias, losses = self.unwrap_output("head", output, shape)
        return logit_bias, merge_losses(context.losses, losses)

    def compute_logits(
        self, context: DecoderContext, hidden_states: Tensor
    ) -> tuple[Tensor, Losses]:
        """Equation 6: add the logit bias to the concepts' logits. Returns (B, N, V)."""
        logits = upcast_to_float32(self.output(hidden_states))
        logit_bias, losses = self.compute_logit_bias(context, hidden_states)
        return logits.index_add(2, self.concept_ids, logit_bias.to(logits.dtype)), losses

    def forward(self, context: DecoderContext, input_ids: Tensor) -> tuple[Tensor, Losses]:
        """Return the next-token logits (B, C, T, V): the reference for the engine's fast paths."""
        hidden_states, losses = self.decode_tokens(context, input_ids)
        context = context._replace(losses=losses)
        logits, losses = self.compute_logits(context, hidden_states.flatten(1, 2))
        return logits.unflatten(1, input_ids.shape[1:]), losses

    def add_concept_loss(self, context: DecoderContext, labels: Tensor | None) -> DecoderContext:
        """Add the weighted loss against the (B, K) concept `labels`, if there are any."""
        if labels is None:
            return context
        loss = self.concept_loss_weight * compute_concept_losses(context.head_state, labels)
        return context._replace(losses=merge_losses(context.losses, {"concepts": loss}))

    def explain_concepts(self, memory: Tensor, context: DecoderContext) -> tuple[Tensor, Tensor]:
        """Return each concept's confidence and top region (-1 if unknown), both (B, K)."""
        if self.head is not None and hasattr(self.head, "explain"):
            confidences, indices = self.head.explain(
                memory, context.memory_mask, context.head_state
            )
            return confidences.float(), indices.long()
        logits = context.head_state.get("concept_logits", memory[:, 0, :0])
        return logits.float().sigmoid(), torch.full_like(logits, -1, dtype=torch.long)

    def disable_dropout(self) -> None:
        """Like `eval`, but differentiable: cuDNN has no backward pass for an RNN in eval mode."""
        for module in self.eval().modules():
            if isinstance(module, nn.RNNBase):
                module.train().dropout = 0.0
