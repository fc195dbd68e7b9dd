"""The next-token distribution of packed rows, with the logit bias fused into the softmax."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from refinecap.engine.kernels.autograd import TargetLogProbs
from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.engine.kernels.launch import has_kernel, run_kernel
from refinecap.engine.packing import Packing
from refinecap.model.operations import upcast_to_float32
from refinecap.text.vocabulary import END, SPECIAL_TOKENS


class Logits(NamedTuple):
    """Token logits, and a bias that is yet to be added to some of them."""

    token_logits: Tensor  # (rows, vocabulary)
    logit_bias: Tensor  # (images, columns, K): padded, as the head returns it
    biased_ids: Tensor  # (K,): distinct token ids
    packing: Packing
    # (rows,): 0 masks no token, 1 masks PAD, START and UNKNOWN, 2 also masks END (position 0)
    suppression_levels: Tensor

    def compute_log_probs(self) -> Tensor:
        """Return (rows, vocabulary)."""
        logits = upcast_to_float32(self.token_logits)
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        if len(self.biased_ids):
            bias = self.packing.pack(self.logit_bias)
            logits = logits + _ScatterColumns.apply(bias, self.biased_ids, token_ids)
        is_special = token_ids < len(SPECIAL_TOKENS)
        is_suppressed = is_special & (self.suppression_levels[:, None] > (token_ids == END))
        return torch.log_softmax(logits.masked_fill(is_suppressed, MASKED_LOGIT), dim=1)

    def gather_log_probs(self, targets: Tensor) -> Tensor:
        """Return the log-probability of each of the (rows,) `targets`."""
        if has_kernel(self.token_logits):
            return TargetLogProbs.apply(*self.get_kernel_inputs(), targets)
        return self.compute_log_probs().gather(1, targets[:, None])[:, 0]

    def select_top_k(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and ids of the `k` most probable tokens, each (rows, k)."""
        if not has_kernel(self.token_logits):
            return select_top_k(self.compute_log_probs(), k)
        log_probs = torch.empty(len(self.token_logits), k)
        token_ids = torch.empty(log_probs.shape, dtype=torch.long)
        run_kernel("softmax.select_top_k", *self.get_kernel_inputs(), log_probs, token_ids)
        return log_probs, token_ids

    def sample_tokens(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Sample by inverse CDF at the (rows,) `uniforms`. Returns log-probabilities and ids."""
        if not has_kernel(self.token_logits):
            return sample_tokens(self.compute_log_probs(), uniforms)
        log_probs, token_ids = torch.empty_like(uniforms), torch.empty_like(self.suppression_levels)
        run_kernel(
            "softmax.sample_tokens", *self.get_kernel_inputs(), uniforms, log_probs, token_ids
        )
        return log_probs, token_ids

    def get_kernel_inputs(self) -> tuple[Tensor, ...]:
        """The kernels index the padded bias by row, which saves packing it."""
        expected_shape = *self.packing.mask.shape, len(self.biased_ids)
        if self.logit_bias.shape != expected_shape:
            raise ValueError(f"The logit bias is {self.logit_bias.shape}, not {expected_shape}")
        bias, bias_rows = self.logit_bias.flatten(0, 1).float(), self.packing.pack_indices
        if bias_rows is None:
            bias_rows = torch.arange(len(bias))
        return self.token_logits, bias, bias_rows, self.biased_ids, self.suppression_levels


class _ScatterColumns(torch.autograd.Function):
    """A scatter as a gather both ways: it fuses into the softmax, and needs no atomic adds."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, target_columns: Tensor, all_columns: Tensor) -> Tensor:
        ctx.save_for_backward(target_columns)
        source_columns = torch.full_like(all_columns, -1).index_copy(
            0, target_columns, all_columns[: len(target_columns)]
        )
        return torch.where(source_columns >= 0, source[:, source_columns.clamp(min=0)], 0)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return d_output.index_select(1, ctx.saved_tensors[0]), None, None


def select_top_k(log_probs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, token_ids = log_probs.topk(k, dim=1)
    return values, token_ids


def sample_tokens(log_probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    cdf = log_probs.exp().cumsum(1)
    is_above = cdf > uniforms[:, None] * cdf[:, -1:]
    # A parallel cumsum can increase by a rounding error at a masked token, so exclude those.
    token_ids = (is_above & (log_probs > MASKED_LOGIT / 2)).to(torch.uint8).argmax(1)
    token_ids = torch.where(token_ids == 0, log_probs.argmax(1), token_ids)
    return log_probs.gather(1, token_ids[:, None])[:, 0], token_ids
