"""Training objectives. The per-rank losses sum to the loss of the global batch."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from refinecap.engine.execution import Execution
from refinecap.engine.forward import compute_caption_logits
from refinecap.engine.packing import PackedCaptions, copy_to_device
from refinecap.model.network import DecoderContext, Losses, RefineCap, RegionBatch
from refinecap.model.refinement import compute_concept_losses
from refinecap.text.vocabulary import PAD
from refinecap.training.batches import Batch, CaptionDataset

Metrics = dict[str, Tensor]
"""Detached scalars, each a column of the training curve."""


class Objective(nn.Module):
    """`forward` returns a batch's loss and its `Metrics`."""

    phase: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]] = ("loss",)
    """The metrics that every model has. Auxiliary losses and rewards add their own."""
    uses_dropout: ClassVar[bool] = True

    def __init__(self, network: RefineCap, dataset: CaptionDataset, execution: Execution) -> None:
        super().__init__()
        self.network, self.dataset, self.execution = network, dataset, execution

    def compute_image_weights(self, batch: Batch) -> Tensor:
        """Return (images,): each image's weight in a mean over the global batch."""
        weights = torch.from_numpy(batch.sample_mask / len(batch.global_rows))
        return copy_to_device(weights.float(), self.execution.device)

    def get_concept_labels(self, batch: Batch) -> Tensor | None:
        """Return None if the head has no concept loss."""
        if not self.network.concept_loss_weight:
            return None
        labels = self.dataset.get_concept_labels(batch.local_rows)
        return copy_to_device(labels, self.execution.device)

    def compute_weighted_loss(
        self,
        context: DecoderContext,
        captions: PackedCaptions,
        token_weights: Tensor,
        labels: Tensor | None,
        image_weights: Tensor,
        suppress_special_tokens: bool,
    ) -> tuple[Tensor, Metrics]:
        """Return the weighted negative log-likelihood plus the auxiliary losses, and each term."""
        context = self.network.add_concept_loss(context, labels)
        logits, losses = compute_caption_logits(
            self.network, context, captions, self.execution.optimize, suppress_special_tokens
        )
        loss = -(logits.gather_log_probs(captions.targets) * token_weights).sum()
        return _add_auxiliary_losses(loss, losses, image_weights)


def _add_auxiliary_losses(
    loss: Tensor, losses: Losses, image_weights: Tensor
) -> tuple[Tensor, Metrics]:
    metrics = {"loss": loss.detach()}
    for name, image_losses in losses.items():
        term = (image_losses * image_weights).sum()
        loss, metrics[f"loss/{name}"] = loss + term, term.detach()
    return loss, metrics


class TagObjective(Objective):
    phase = "tags"

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        context = self.network.encode_images(batch.regions)
        labels = self.dataset.get_concept_labels(batch.local_rows)
        losses = compute_concept_losses(
            context.head_state, copy_to_device(labels, self.execution.device)
        )
        image_weights = self.compute_image_weights(batch)
        return _add_auxiliary_losses((losses * image_weights).sum(), context.losses, image_weights)


class CrossEntropyObjective(Objective):
    phase = "xe"

    def __init__(self, network: RefineCap, dataset: CaptionDataset, execution: Execution) -> None:
        super().__init__(network, dataset, execution)
        self._compute_loss = execution.compile_function(self._compute_loss_eager, training=True)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        device = self.execution.device
        global_targets = self.dataset.get_targets(batch.global_rows, batch.seed)
        sample_mask = torch.from_numpy(batch.sample_mask)[:, None, None]
        local_targets = global_targets[batch.local_indices] * sample_mask
        captions = PackedCaptions.from_tokens(local_targets, self.execution.rounding)
        token_weights = (captions.targets != PAD).float() / int((global_targets != PAD).sum())
        return self._compute_loss(
            batch.regions,
            captions.to(device),
            copy_to_device(token_weights, device),
            self.get_concept_labels(batch),
            self.compute_image_weights(batch),
        )

    def _compute_loss_eager(
        self,
        regions: RegionBatch,
        captions: PackedCaptions,
        token_weights: Tensor,
        labels: Tensor | None,
        image_weights: Tensor,
    ) -> tuple[Tensor, Metrics]:
        context = self.network.encode_images(regions)
        return self.compute_weighted_loss(
            context, captions, token_weights, labels, image_weights, False
        )
