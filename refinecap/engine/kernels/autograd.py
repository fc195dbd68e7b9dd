"""The kernels' forward and backward passes, as autograd functions."""

from typing import Any

import torch
from torch import Tensor

from refinecap.engine.kernels.constants import NORM_CHUNK_COUNT
from refinecap.engine.kernels.launch import run_kernel


class ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        dropout: float,
    ) -> Tensor:
        ctx.dropout_and_seed = dropout, int(torch.randint(2**31, ())) if dropout else 0
        output, normalized = update.new_empty(update.shape), update.new_empty(update.shape)
        inverse_stds = torch.empty(len(update))
        inputs = residual, update, weight, bias, epsilon
        run_kernel("norm.forward", *inputs, *ctx.dropout_and_seed, output, normalized, inverse_stds)
        ctx.save_for_backward(normalized, inverse_stds, weight)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        normalized, inverse_stds, weight = ctx.saved_tensors
        d_residual, d_update = torch.empty_like(normalized), torch.empty_like(normalized)
        d_weight, d_bias = torch.zeros(2, NORM_CHUNK_COUNT, len(weight))
        inputs = d_output, normalized, inverse_stds, weight, *ctx.dropout_and_seed
        run_kernel("norm.backward", *inputs, d_residual, d_update, d_weight, d_bias)
        return d_residual, d_update, d_weight.sum(0), d_bias.sum(0), None, None


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = inputs[0].new_empty(inputs[0].shape)
        run_kernel("attention.forward", *inputs, output)
        ctx.save_for_backward(*inputs[:-1])
        ctx.head_tuple = inputs[-1]
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        d_inputs = [tensor.new_empty(tensor.shape) for tensor in ctx.saved_tensors[:2]]
        run_kernel("attention.backward", *ctx.saved_tensors, ctx.head_tuple, d_output, *d_inputs)
        return *d_inputs, None, None, None


class AdditiveScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        queries, keys, _mask, _weight = inputs
        output = torch.zeros(*queries.shape[:2], keys.shape[1])
        run_kernel("additive.forward", *inputs, output)
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, _mask, weight = ctx.saved_tensors
        d_queries, d_keys = torch.zeros(queries.shape), torch.zeros(keys.shape)
        d_weight = torch.zeros(len(keys), len(weight))
        run_kernel("additive.backward", d_output, *ctx.saved_tensors, d_queries, d_keys, d_weight)
        return d_queries, d_keys, None, d_weight.sum(0)


class LogMeanExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, mask: Tensor) -> Tensor:
        output = torch.empty(len(scores), scores.shape[2])
        run_kernel("pooling.forward", scores, mask, output)
        ctx.save_for_backward(scores, mask, output)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        d_scores = ctx.saved_tensors[0].new_zeros(ctx.saved_tensors[0].shape)
        run_kernel("pooling.backward", *ctx.saved_tensors, d_output, d_scores)
        return d_scores, None


class SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_logits: Tensor, values: Tensor) -> Tensor:
        output = torch.empty(gate_logits.shape)
        run_kernel("gating.forward", gate_logits, values, output)
        ctx.save_for_backward(gate_logits, values)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, ...]:
        gate_logits, values = ctx.saved_tensors
        d_inputs = gate_logits.new_empty(gate_logits.shape), torch.zeros(values.shape)
        run_kernel("gating.backward", gate_logits, values, d_output, *d_inputs)
        return d_inputs


class TargetLogProbs(torch.autograd.Function):
    """Takes the fields of `Logits.get_kernel_inputs`, then the targets."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        output, log_normalizers = torch.empty(len(inputs[0])), torch.empty(len(inputs[0]))
        run_kernel("softmax.gather_log_probs", *inputs, output, log_normalizers)
        ctx.save_for_backward(*inputs, log_normalizers)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        token_logits, logit_bias, *_ = ctx.saved_tensors
        d_inputs = token_logits.new_empty(token_logits.shape), torch.zeros(logit_bias.shape)
        run_kernel("softmax.gather_log_probs_backward", *ctx.saved_tensors, d_output, *d_inputs)
        return *d_inputs, None, None, None, None
