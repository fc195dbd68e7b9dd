"""Decoding strategies, which extend hypotheses by one token: beam search and sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import torch
from torch import Tensor

from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.engine.logits import Logits, sample_tokens, select_top_k
from refinecap.engine.packing import Packing
from refinecap.text.vocabulary import END, PAD

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""Maps (rows, max_length) tokens so far, padded with 0, and (rows, vocabulary) log-probabilities
to new ones. Beam pruning assumes that none is above 0."""


class Hypotheses(NamedTuple):
    """The beams or samples of each image."""

    tokens: Tensor  # (images, width, max_length): words, END unless truncated, then PAD
    log_probs: Tensor  # (images, width): below MASKED_LOGIT / 2 for an unused beam
    active: Tensor  # (images, width): True while the hypothesis is being extended
    cache_mask: Tensor  # (images, width, max_length * width): the KV cache entries of its prefix

    def append_tokens(self, position: Tensor, next_tokens: Tensor, log_probs: Tensor) -> Hypotheses:
        positions = torch.arange(self.tokens.shape[2], device=next_tokens.device)
        tokens = torch.where(positions == position, next_tokens[..., None], self.tokens)
        active = (next_tokens != END) & (next_tokens != PAD) & (log_probs > MASKED_LOGIT / 2)
        return Hypotheses(tokens, log_probs, active, self.cache_mask)


@dataclass(frozen=True)
class BeamSearch:
    """Finished hypotheses stay in the beam, so `width=1` is greedy decoding."""

    width: int
    length_penalty: float = 0.0
    """Hypotheses rank by log_prob / length**length_penalty, where the length includes END."""
    n_best: int = 1
    """The search stops once the top `n_best` hypotheses cannot change."""
    no_repeat_ngram_size: int = 0
    """N-grams of this size occur at most once. 0 disables the constraint."""
    logits_processor: LogitsProcessor | None = None

    def extend_hypotheses(
        self,
        state: Hypotheses,
        logits: Sequence[Logits],
        packing: Packing,
        position: Tensor,
        uniforms: Tensor,
    ) -> Hypotheses:
        k = min(self.width, logits[0].token_logits.shape[1])
        if len(logits) == 1 and not (self.no_repeat_ngram_size or self.logits_processor):
            top_k = logits[0].select_top_k(k)
        else:
            log_probs = _compute_constrained_log_probs(self, logits, state, packing, position)
            top_k = select_top_k(log_probs, k)
        token_log_probs, next_tokens = map(packing.unpack, top_k)  # (images, width, k)

        # A finished hypothesis contributes exactly one candidate: itself.
        active, finished = state.active[..., None], (state.tokens == END).any(2)
        is_retained = finished[..., None] & (torch.arange(k, device=finished.device) == 0)
        inactive_log_probs = torch.where(is_retained, 0.0, MASKED_LOGIT)
        token_log_probs = torch.where(active, token_log_probs, inactive_log_probs)
        next_tokens = torch.where(active, next_tokens, PAD)
        log_probs = state.log_probs[..., None] + token_log_probs
        lengths = ((state.tokens != PAD).sum(2) + state.active).clamp(min=1)
        scores = log_probs / lengths[..., None] ** self.length_penalty
        scores, top_indices = scores.flatten(1).topk(self.width, dim=1)

        image_indices = torch.arange(len(top_indices), device=top_indices.device)[:, None]
        parents = Hypotheses(*(tensor[image_indices, top_indices // k] for tensor in state))
        extended = parents.append_tokens(
            position,
            next_tokens.flatten(1)[image_indices, top_indices],
            log_probs.flatten(1)[image_indices, top_indices],
        )

        # Log-probabilities never increase, so this is an upper bound on a beam's final score.
        upper_bounds = extended.log_probs / extended.tokens.shape[2] ** self.length_penalty
        finished = (extended.tokens == END).any(2)
        better_counts = (finished[:, None] & (scores[:, None] > upper_bounds[..., None])).sum(2)
        return extended._replace(active=extended.active & (better_counts < self.n_best))


@dataclass(frozen=True)
class Sampling:
    width: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    no_repeat_ngram_size: int = 0
    logits_processor: LogitsProcessor | None = None

    def extend_hypotheses(
        self,
        state: Hypotheses,
        logits: Sequence[Logits],
        packing: Packing,
        position: Tensor,
        uniforms: Tensor,
    ) -> Hypotheses:
        step_uniforms = packing.pack(uniforms.index_select(2, position[None])[..., 0])
        is_filtered = self.temperature != 1 or self.top_k or self.top_p < 1
        if len(logits) == 1 and not (
            is_filtered or self.no_repeat_ngram_size or self.logits_processor
        ):
            token_log_probs, next_tokens = logits[0].sample_tokens(step_uniforms)
        else:
            log_probs = _compute_constrained_log_probs(self, logits, state, packing, position)
            _, next_tokens = sample_tokens(self._filter_logits(log_probs), step_uniforms)
            token_log_probs = log_probs.gather(1, next_tokens[:, None])[:, 0]
        next_tokens = torch.where(state.active, packing.unpack(next_tokens), PAD)
        token_log_probs = torch.where(state.active, packing.unpack(token_log_probs), 0)
        return state.append_tokens(position, next_tokens, state.log_probs + token_log_probs)

    def _filter_logits(self, log_probs: Tensor) -> Tensor:
        """Apply `temperature`, `top_k` and `top_p` in that order, and renormalize."""
        sorted_log_probs, token_ids = log_probs.sort(dim=1, descending=True)
        is_masked = sorted_log_probs < MASKED_LOGIT / 2
        if self.top_k:
            is_masked |= torch.arange(token_ids.shape[1], device=token_ids.device) >= self.top_k
        logits = (sorted_log_probs - sorted_log_probs[:, :1]) / self.temperature
        logits = logits.masked_fill(is_masked, MASKED_LOGIT)
        if self.top_p < 1:
            probs = logits.softmax(1)
            logits = logits.masked_fill(probs.cumsum(1) - probs >= self.top_p, MASKED_LOGIT)
        return log_probs.scatter(1, token_ids, logits.log_softmax(1))


DecodingStrategy = BeamSearch | Sampling


def _compute_constrained_log_probs(
    strategy: DecodingStrategy,
    logits: Sequence[Logits],
    state: Hypotheses,
    packing: Packing,
    position: Tensor,
) -> Tensor:
    """Return (rows, vocabulary): the log of the mean probability, under the constraints."""
    log_probs = torch.stack([x.compute_log_probs() for x in logits]).logsumexp(0) - log(len(logits))
    tokens, ngram_size = packing.pack(state.tokens), strategy.no_repeat_ngram_size
    if strategy.logits_processor is not None:
        log_probs = strategy.logits_processor(tokens, log_probs).clamp(min=MASKED_LOGIT)
    if not 0 < ngram_size <= tokens.shape[1]:
        return log_probs
    ngrams = tokens.unfold(1, ngram_size, 1)  # (rows, start positions, ngram_size)
    current_ngram = ngrams.index_select(1, (position - ngram_size + 1).clamp(min=0)[None])
    # An incomplete n-gram ends in PAD, which is already masked.
    has_same_prefix = (ngrams[..., :-1] == current_ngram[..., :-1]).all(2)
    return log_probs.scatter(1, torch.where(has_same_prefix, ngrams[..., -1], PAD), MASKED_LOGIT)
