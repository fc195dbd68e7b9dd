"""The built-in concept heads. Each predicts concepts from the regions, and gates them per token."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from refinecap.model.operations import (
    apply_sigmoid_gate,
    compute_additive_scores,
    pool_log_mean_exp,
    upcast_to_float32,
)
from refinecap.model.transformer import Linear
from refinecap.params import ModelParams

HeadState = dict[str, Tensor]
"""Batch-first tensors: `concept_logits` (B, K), optionally `concept_mask`, and a head's own."""

_GATE_RANK = 16  # low rank, since the gate predicts only the next token's word class


def compute_concept_losses(state: HeadState, labels: Tensor) -> Tensor:
    """Return the (B,) mean binary cross-entropy against the concept `labels`."""
    logits = upcast_to_float32(state["concept_logits"])
    losses = functional.binary_cross_entropy_with_logits(
        logits, labels.to(logits.dtype), reduction="none"
    )
    if (mask := state.get("concept_mask")) is None:
        return losses.mean(1)
    return (losses * mask).sum(1) / mask.sum(1)


class PaperHead(nn.Module):
    """Equations 1 to 5 as published: concept k depends only on region k // (K / M)."""

    concept_loss_weight = 0.0

    def __init__(self, config: ModelParams, concept_count: int, max_regions: int) -> None:
        super().__init__()
        width, self.concept_count = config.width, concept_count
        self.w0 = Linear(width, -(-concept_count // max_regions), bias=False)
        self.w1 = Linear(width, width, bias=False)
        self.w2 = Linear(width, width, bias=False)
        self.u = nn.Parameter(torch.randn(width) * width**-0.5)
        self.w3 = Linear(max_regions, concept_count, bias=False)

    def encode(self, memory: Tensor, memory_mask: Tensor, raw_features: Tensor) -> HeadState:
        v = upcast_to_float32(self.w0(memory)).flatten(1)[:, : self.concept_count]  # (1)
        concept_mask = memory_mask[:, self._get_region_indices()]
        return {
            "concept_logits": v,
            "concept_mask": concept_mask,  # False where the concept's region is padding
            "v_hat": torch.sigmoid(v) * concept_mask,  # (2)
            "keys": self.w2(memory),
            "key_mask": memory_mask,
        }

    def forward(self, hidden_states: Tensor, state: HeadState) -> Tensor:
        queries = self.w1(hidden_states)
        c = compute_additive_scores(queries, state["keys"], state["key_mask"], self.u)  # (3)
        return apply_sigmoid_gate(self.w3(c), state["v_hat"])  # (4), (5)

    def explain(
        self, memory: Tensor, memory_mask: Tensor, state: HeadState
    ) -> tuple[Tensor, Tensor]:
        """Return each concept's confidence and the index of its region, both (B, K)."""
        return state["v_hat"], self._get_region_indices().expand(len(memory), -1)

    def _get_region_indices(self) -> Tensor:
        return torch.arange(self.concept_count, device=self.u.device) // self.w0.out_features


class EvidenceHead(nn.Module):
    """Pools each concept over all regions, in any order. The logit bias is the signed evidence."""

    prior: Tensor
    """Each concept's log-odds in the training split."""
    calibration: Tensor
    """Platt slope and intercept, fitted on validation data. Affects confidences, not captions."""

    def __init__(self, config: ModelParams, concept_count: int) -> None:
        super().__init__()
        self.evidence = Linear(config.width, concept_count, bias=False)
        self.gate = nn.Sequential(
            Linear(config.width, _GATE_RANK, bias=False),
            Linear(_GATE_RANK, concept_count),
        )
        self.register_buffer("prior", torch.zeros(concept_count))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def encode(self, memory: Tensor, memory_mask: Tensor, raw_features: Tensor) -> HeadState:
        evidence = pool_log_mean_exp(self.evidence(memory), memory_mask)
        return {"concept_logits": evidence + self.prior, "evidence": evidence}

    def forward(self, hidden_states: Tensor, state: HeadState) -> Tensor:
        return apply_sigmoid_gate(self.gate(hidden_states), state["evidence"])

    def explain(
        self, memory: Tensor, memory_mask: Tensor, state: HeadState
    ) -> tuple[Tensor, Tensor]:
        """Return each concept's confidence and the index of its top region, both (B, K)."""
        slope, intercept = self.calibration
        scores = self.evidence(memory).masked_fill(~memory_mask[..., None], -torch.inf)
        return torch.sigmoid(slope * state["concept_logits"] + intercept), scores.max(1).indices
