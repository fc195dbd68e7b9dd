"""The baseline for training and decoding: transformers' BART, without a concept head."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BartConfig, BartForConditionalGeneration, logging
from transformers.modeling_outputs import BaseModelOutput

from benchmarks.workload import (
    BATCH_SIZE,
    BEAM_WIDTH,
    CAPTIONS_PER_IMAGE,
    LEARNING_RATE,
    MAX_LENGTH,
    Job,
    Workload,
    fit_eos_logit,
    tune_eos_bias,
)
from refinecap.decoding.batching import select_batch_size
from refinecap.engine.execution import Execution
from refinecap.text.vocabulary import END, PAD, START
from refinecap.training.batches import CaptionDataset

_IGNORE_INDEX = -100


class Bart(nn.Module):
    """Encodes each image once for all its captions, from features preloaded to the device."""

    def __init__(self, workload: Workload, attention: str) -> None:
        super().__init__()
        logging.set_verbosity_error()
        torch.manual_seed(0)
        architecture = workload.params.model
        settings: dict[str, Any] = {
            "vocab_size": len(workload.vocabulary),
            "d_model": architecture.width,
            "max_position_embeddings": 64,
            "activation_function": "relu",
            "tie_word_embeddings": False,
            "pad_token_id": PAD,
            "bos_token_id": START,
            "decoder_start_token_id": START,
            "eos_token_id": END,
            "forced_eos_token_id": None,
            "attn_implementation": attention,
        }
        for stack, layers in (
            ("encoder", architecture.encoder_layers),
            ("decoder", architecture.decoder_layers),
        ):
            settings[f"{stack}_layers"] = layers
            settings[f"{stack}_attention_heads"] = architecture.heads
            settings[f"{stack}_ffn_dim"] = architecture.feedforward
        self.model: Any = BartForConditionalGeneration(BartConfig(**settings))
        self.project = nn.Linear(workload.region_shape[1], architecture.width)
        features, words = workload.generate_probe_inputs()
        fit_eos_logit(
            self.model.lm_head, lambda: self.eval()(self.encode_regions(features), words[:, 0])
        )
        self.to(workload.hardware.device)
        self.features = torch.tensor(workload.store.features).to(
            workload.hardware.device, workload.hardware.dtype
        )
        self.autocast = torch.autocast(
            workload.hardware.device.type, torch.bfloat16, workload.hardware.dtype == torch.bfloat16
        )
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE, (0.9, 0.98), fused=True)

    def encode_regions(self, features: Tensor) -> Tensor:
        return self.model.get_encoder()(inputs_embeds=self.project(features)).last_hidden_state

    def forward(self, encoded: Tensor, targets: Tensor) -> Any:
        repeated_states = encoded.repeat_interleave(len(targets) // len(encoded), dim=0)
        labels = targets.masked_fill(targets == PAD, _IGNORE_INDEX)
        return self.model(encoder_outputs=(repeated_states,), labels=labels, use_cache=False)

    def generate(self, encoded: Tensor, **options: Any) -> Tensor:
        outputs = BaseModelOutput(last_hidden_state=encoded)
        tokens = self.model.generate(encoder_outputs=outputs, max_new_tokens=MAX_LENGTH, **options)
        tokens = tokens[:, 1:]
        return tokens.masked_fill((tokens == END).cumsum(1) - (tokens == END).long() > 0, PAD)

    def update_weights(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _split_training_rows(workload: Workload) -> list[Any]:
    return np.split(workload.corpus.get_split_rows("train"), workload.image_counts[0] // BATCH_SIZE)


def build_xe_job(workload: Workload, attention: str) -> Job:
    bart = Bart(workload, attention).train()
    dataset = CaptionDataset(workload.corpus, workload.vocabulary, MAX_LENGTH)
    batches = []
    for rows in _split_training_rows(workload):
        targets = dataset.get_targets(rows).flatten(0, 1)
        batches.append((rows, targets[:, targets.any(0)].to(workload.hardware.device)))

    def run_iteration() -> None:
        for rows, targets in batches:
            with bart.autocast:
                encoded = bart.encode_regions(bart.features[rows[0] : rows[-1] + 1])
                loss = bart(encoded, targets).loss
            bart.update_weights(loss)

    return Job(run_iteration, len(batches))


def build_scst_job(workload: Workload, attention: str) -> Job:
    from benchmarks.scorers import build_sacreeos_reward

    bart, batches = Bart(workload, attention).eval(), _split_training_rows(workload)
    compute_rewards = build_sacreeos_reward(workload)
    words = workload.vocabulary.words

    def run_iteration() -> float:
        lengths = []
        for rows in batches:
            # Use separate autocast blocks: weight casts cached under no_grad get no gradient.
            with bart.autocast:
                encoded = bart.encode_regions(bart.features[rows[0] : rows[-1] + 1])
            with bart.autocast:
                options = {
                    "do_sample": True,
                    "top_k": 0,
                    "num_return_sequences": CAPTIONS_PER_IMAGE,
                }
                tokens = bart.generate(encoded.detach(), **options)
            samples = [[words[token] for token in row if token != PAD] for row in tokens.tolist()]
            lengths += list(map(len, samples))
            rewards = torch.tensor(compute_rewards(rows, samples), device=tokens.device)
            rewards = rewards.view(-1, CAPTIONS_PER_IMAGE)
            baselines = (rewards.sum(1, keepdim=True) - rewards) / (CAPTIONS_PER_IMAGE - 1)
            advantages = rewards - baselines
            with bart.autocast:
                inputs = bart.model.prepare_decoder_input_ids_from_labels(tokens)
                repeated_states = encoded.repeat_interleave(CAPTIONS_PER_IMAGE, dim=0)
                output = bart.model(
                    encoder_outputs=(repeated_states,), decoder_input_ids=inputs, use_cache=False
                )
                losses = nn.functional.cross_entropy(
                    output.logits.flatten(0, 1),
                    tokens.flatten(),
                    ignore_index=PAD,
                    reduction="none",
                )
            bart.update_weights(
                (losses.view_as(tokens).sum(1) * advantages.flatten().float()).mean()
            )
        return float(np.mean(lengths))

    return Job(run_iteration, len(batches))


def build_beam_job(workload: Workload, attention: str) -> Job:
    bart = Bart(workload, attention).eval().to(workload.hardware.dtype)
    features = bart.features[workload.image_counts[0] :]
    batch_size = select_batch_size(Execution.from_hardware(workload.hardware), BEAM_WIDTH, None)

    @torch.inference_mode()
    def run_iteration(features: Tensor = features) -> float:
        options = {"num_beams": BEAM_WIDTH, "length_penalty": 0.0, "early_stopping": True}
        outputs = (
            bart.generate(bart.encode_regions(batch), **options)
            for batch in features.split(batch_size)
        )
        return sum(int((tokens != PAD).sum()) for tokens in outputs) / len(features)

    tune_eos_bias(bart.model.final_logits_bias[0], lambda: run_iteration(features[:BATCH_SIZE]))
    return Job(run_iteration, len(features))
