"""General operations, in plain PyTorch. The engine has a faster form of each.

The parity check compares the two forms before training, so an edit here is never ignored.
"""

import threading
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

dispatch_state = threading.local()
"""While the engine runs a model, `backend` is a module with a function for each operation."""


def overridable[Function: Callable[..., Any]](reference: Function) -> Function:
    name = reference.__name__

    @wraps(reference)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        backend: ModuleType | None = getattr(dispatch_state, "backend", None)
        return (reference if backend is None else getattr(backend, name))(*arguments, **keywords)

    return cast(Function, dispatch)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Promote half precision to float32; float64 is unchanged."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@overridable
def attend(
    queries: Tensor, key_values: Tensor, mask: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """Multi-head attention: (B, T, D) queries over (B, S, 2 * D) keys and values, concatenated.

    `mask` is (B, S) or (B, T, S), True where attention is allowed. `bias`, of shape
    (B, heads, T, S), is added to the scores. Returns (B, T, D).
    """
    q, k, v = (
        x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (queries, *key_values.chunk(2, 2))
    )
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~mask.reshape(len(mask), 1, -1, mask.shape[-1]), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


@overridable
def add_and_normalize(
    residual: Tensor, update: Tensor, norm: nn.LayerNorm, dropout: float
) -> Tensor:
    return norm(residual + functional.dropout(update, dropout))


@overridable
def compute_additive_scores(queries: Tensor, keys: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """Bahdanau scores (B, T, S) of (B, T, D) queries and (B, S, D) keys; 0 outside `mask`."""
    return (torch.tanh(queries[:, :, None] + keys[:, None]) * weight).sum(-1) * mask[:, None]


@overridable
def pool_log_mean_exp(scores: Tensor, mask: Tensor) -> Tensor:
    """Pool (B, S, K) scores over the positions in the (B, S) `mask`, to (B, K)."""
    scores = upcast_to_float32(scores).masked_fill(~mask[..., None], -torch.inf)
    return scores.logsumexp(1) - mask.sum(1, keepdim=True).to(scores.dtype).log()


@overridable
def apply_sigmoid_gate(gate_logits: Tensor, values: Tensor) -> Tensor:
    """Gate each sequence's (B, K) values at every position, by (B, T, K) logits."""
    return torch.sigmoid(upcast_to_float32(gate_logits)) * values[:, None]
