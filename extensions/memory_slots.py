"""Memory-augmented attention (Cornia et al., 2020): learned keys and values join the regions'.

dvc exp run -S model.encoder=memory_slots -S +model.encoder_options.slot_count=20
"""

import torch
from torch import Tensor, nn

from refinecap.model.transformer import Attention, FeedForward
from refinecap.params import ModelParams


class MemoryLayer(nn.Module):
    def __init__(self, config: ModelParams, slot_count: int) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)
        self.slots = nn.Parameter(torch.randn(slot_count, 2 * config.width) * config.width**-0.5)

    def forward(self, hidden_states: Tensor, region_mask: Tensor) -> Tensor:
        slots = self.slots.expand(len(hidden_states), -1, -1)
        key_values = torch.cat([self.attention.key_value(hidden_states), slots], dim=1)
        mask = torch.cat([region_mask, region_mask.new_ones(slots.shape[:2])], dim=1)
        return self.feedforward(self.attention(hidden_states, key_values, mask))


class Encoder(nn.Module):
    def __init__(self, config: ModelParams, slot_count: int = 40) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            MemoryLayer(config, slot_count) for _ in range(config.encoder_layers)
        )

    def forward(self, region_features: Tensor, boxes: Tensor, region_mask: Tensor) -> Tensor:
        for layer in self.layers:
            region_features = layer(region_features, region_mask)
        return region_features
