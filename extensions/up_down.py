"""The Up-Down decoder (Anderson et al., 2018): an attention LSTM, then a language LSTM.

dvc exp run -S model.decoder=up_down
"""

import torch
from torch import Tensor, nn

from refinecap.model.operations import compute_additive_scores
from refinecap.params import ModelParams


class Decoder(nn.Module):
    def __init__(self, config: ModelParams, vocabulary_size: int) -> None:
        super().__init__()
        width = config.width
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.attention_lstm = nn.LSTMCell(3 * width, width)
        self.language_lstm = nn.LSTMCell(2 * width, width)
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.score_weight = nn.Parameter(torch.randn(width) * width**-0.5)
        self.dropout = nn.Dropout(config.dropout)

    def project_memory(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Optional: runs once per image, and `forward` gets its result as `memory`."""
        return memory, self.key(memory)

    def forward(
        self, input_ids: Tensor, memory: tuple[Tensor, Tensor], memory_mask: Tensor
    ) -> Tensor:
        regions, keys = memory
        mean_region = (regions * memory_mask[..., None]).sum(1) / memory_mask.sum(1, keepdim=True)
        attention_state = language_state = None
        output, outputs = torch.zeros_like(mean_region), []
        for word in self.dropout(self.embedding(input_ids)).unbind(1):
            inputs = torch.cat([output, mean_region, word], dim=1)
            attention_state = self.attention_lstm(inputs, attention_state)
            query = self.query(attention_state[0])[:, None]
            scores = compute_additive_scores(query, keys, memory_mask, self.score_weight)
            weights = scores.masked_fill(~memory_mask[:, None], -torch.inf).softmax(2)
            inputs = torch.cat([(weights @ regions)[:, 0], attention_state[0]], dim=1)
            language_state = self.language_lstm(inputs, language_state)
            output = language_state[0]
            outputs.append(output)
        return self.dropout(torch.stack(outputs, dim=1))
