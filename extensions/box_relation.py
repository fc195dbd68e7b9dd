"""Box-relation attention (Herdade et al., 2019): relative geometry biases the encoder's attention.

dvc exp run -S model.encoder=box_relation
"""

import torch
from torch import Tensor, nn

from refinecap.model.transformer import EncoderLayer
from refinecap.params import ModelParams

_EPSILON = 1e-3


class Encoder(nn.Module):
    requires_boxes = True
    frequencies: Tensor

    def __init__(self, config: ModelParams, frequency_count: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.head_count = config.heads
        frequencies = 100 / 1000 ** (torch.arange(1, frequency_count + 1) / frequency_count)
        self.register_buffer("frequencies", frequencies)
        # One projection gives the weights of every layer's heads.
        self.geometry = nn.Linear(8 * frequency_count, config.encoder_layers * config.heads)

    def embed_relations(self, boxes: Tensor) -> Tensor:
        """Return sinusoids of each pair's log offset and log size ratio, (B, M, M, features)."""
        centers = (boxes[..., :2] + boxes[..., 2:]) / 2
        sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=_EPSILON)
        offsets = (centers[:, :, None] - centers[:, None]).abs() / sizes[:, :, None]
        ratios = sizes[:, None] / sizes[:, :, None]
        relations = torch.cat([offsets.clamp(min=_EPSILON), ratios], dim=3).log()
        angles = (relations[..., None] * self.frequencies).flatten(3)
        return torch.cat([angles.sin(), angles.cos()], dim=3)

    def forward(self, region_features: Tensor, boxes: Tensor, region_mask: Tensor) -> Tensor:
        with torch.autocast(boxes.device.type, enabled=False):  # log is sensitive near 0
            weights = self.geometry(self.embed_relations(boxes)).permute(0, 3, 1, 2)
        # Adding log(weight) to the scores multiplies the attention by the weight.
        biases = weights.clamp(min=1e-6).log().split(self.head_count, dim=1)
        for layer, bias in zip(self.layers, biases, strict=False):
            region_features = layer(region_features, region_mask, bias)
        return region_features
