"""The built-in encoder and decoder: post-norm Transformers (Vaswani et al., 2017)."""

from typing import Protocol

import torch
from torch import Tensor, nn

from refinecap.model.operations import add_and_normalize, attend
from refinecap.params import ModelParams
from refinecap.text.length import MAX_LENGTH_LIMIT


class KVCache(Protocol):
    def append(self, layer_index: int, key_values: Tensor) -> Tensor:
        """Store the new tokens' (..., 2 * width) keys and values, and return all tokens' so far."""


class Linear(nn.Linear):
    """Starts with a zero bias. For decoding, the engine stores its weights in the matmul dtype."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def build_sinusoidal_encoding(max_length: int, width: int) -> Tensor:
    angles = torch.arange(max_length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class _Sublayer(nn.Module):
    def __init__(self, inner_width: int, config: ModelParams) -> None:
        super().__init__()
        self.output = Linear(inner_width, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = config.dropout

    def apply_output_block(self, residual: Tensor, inner_states: Tensor) -> Tensor:
        """Apply the output projection, dropout, residual connection and layer norm."""
        update = self.output(inner_states)
        return add_and_normalize(residual, update, self.norm, self.dropout * self.training)


class Attention(_Sublayer):
    def __init__(self, config: ModelParams) -> None:
        super().__init__(config.width, config)
        self.query = Linear(config.width, config.width)
        self.key_value = Linear(config.width, 2 * config.width)
        self.head_count = config.heads

    def forward(
        self, hidden_states: Tensor, key_values: Tensor, mask: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """`key_values` is `self.key_value(source)`, which callers can cache or extend."""
        attended = attend(self.query(hidden_states), key_values, mask, self.head_count, bias)
        return self.apply_output_block(hidden_states, attended)


class FeedForward(_Sublayer):
    def __init__(self, config: ModelParams) -> None:
        super().__init__(config.feedforward, config)
        self.expand = Linear(config.width, config.feedforward)

    def forward(self, hidden_states: Tensor) -> Tensor:
        # In place on 2 dimensions: on 3, the output is a view, and autograd would copy it.
        inner_states = self.expand(hidden_states.flatten(0, -2)).relu_()
        return self.apply_output_block(
            hidden_states, inner_states.view(*hidden_states.shape[:-1], -1)
        )


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelParams) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(self, hidden_states: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        key_values = self.attention.key_value(hidden_states)
        return self.feedforward(self.attention(hidden_states, key_values, mask, bias))


class Encoder(nn.Module):
    def __init__(self, config: ModelParams) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))

    def forward(self, region_features: Tensor, boxes: Tensor, region_mask: Tensor) -> Tensor:
        for layer in self.layers:
            region_features = layer(region_features, region_mask)
        return region_features


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelParams, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.attention = Attention(config)
        self.cross_attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        memory: tuple[Tensor, ...],
        memory_mask: Tensor,
        cache: KVCache | None,
    ) -> Tensor:
        key_values = self.attention.key_value(hidden_states)
        if cache is not None:
            key_values = cache.append(self.layer_index, key_values)
        hidden_states = self.attention(hidden_states, key_values, attention_mask)
        hidden_states = self.cross_attention(hidden_states, memory[self.layer_index], memory_mask)
        return self.feedforward(hidden_states)


class Decoder(nn.Module):
    supports_kv_cache = True
    """Tokens interact only through `attention_mask`, and positions come from `position_ids`."""
    supports_packing = True
    """Layers work on (..., width), and only `attend` and `cache` see the masks."""

    positional_encoding: Tensor

    def __init__(self, config: ModelParams, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        encoding = build_sinusoidal_encoding(MAX_LENGTH_LIMIT, config.width)
        self.register_buffer("positional_encoding", encoding, persistent=False)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(config.decoder_layers))

    def project_memory(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's keys and values. Runs once per image; `forward` gets the result."""
        return tuple(
            layer.get_submodule("cross_attention.key_value")(memory) for layer in self.layers
        )

    def forward(
        self,
        input_ids: Tensor,
        memory: tuple[Tensor, ...],
        memory_mask: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        if position_ids is None or attention_mask is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
            attention_mask = (position_ids[:, None] >= position_ids).expand(len(input_ids), -1, -1)
        embedded = self.embedding(input_ids) * self.embedding.embedding_dim**0.5
        hidden_states = self.dropout(embedded + self.positional_encoding[position_ids])
        for layer in self.layers:
            hidden_states = layer(hidden_states, attention_mask, memory, memory_mask, cache)
        return hidden_states
