"""Synthetic data with COCO's dimensions, and untrained models fitted to its caption lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from refinecap.hardware import Hardware
from refinecap.params import ModelParams, Params
from refinecap.regions.store import FeatureStore, Regions, write_store
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, SPECIAL_TOKENS, Vocabulary

SizePreset = Literal["paper", "small"]
BATCH_SIZE, CAPTIONS_PER_IMAGE, MAX_LENGTH, BEAM_WIDTH = 50, 5, 20, 5
LEARNING_RATE = 1e-9  # negligible, so that caption lengths stay constant across timed steps
_MEAN_CAPTION_WORDS = 10.5


@dataclass(frozen=True)
class Job:
    run_iteration: Callable[[], float | None]
    """Runs one iteration. Returns the mean length of the generated captions, or None."""
    unit_count: int


@dataclass(frozen=True)
class Workload:
    size: SizePreset
    hardware: Hardware
    directory: Path
    image_counts_override: tuple[int, int] | None = None
    """Training and validation image counts that replace the defaults."""
    head: str = "paper"
    encoder: str = "transformer"

    @property
    def image_counts(self) -> tuple[int, int]:
        if self.image_counts_override:
            return self.image_counts_override
        if self.hardware.device.type == "cuda":
            return 100 * BATCH_SIZE, 2000
        return (2 * BATCH_SIZE, 200) if self.size == "paper" else (10 * BATCH_SIZE, 1000)

    @property
    def region_shape(self) -> tuple[int, int]:
        return (50, 2048) if self.size == "paper" else (30, 384)

    @cached_property
    def params(self) -> Params:
        paper_architecture = {
            "width": 512,
            "heads": 8,
            "feedforward": 2048,
            "encoder_layers": 3,
            "decoder_layers": 3,
        }
        architecture = paper_architecture if self.size == "paper" else {}
        training_params = {"epochs": 10_000, "lr": LEARNING_RATE}  # enables torch.compile on GPU
        model = ModelParams.model_validate(
            {"head": self.head, "encoder": self.encoder, "feature_dropout": 0, **architecture}
        )
        return Params.model_validate(
            {
                "text": {"max_words": MAX_LENGTH},
                "model": model,
                "xe": training_params | {"weight_decay": 0},
                "scst": training_params | {"averaging": 0},
                "validation": {"beam": BEAM_WIDTH, "length_penalty": 0, "min_steps": 1},
            }
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = 10_201 if self.size == "paper" else 2_500
        letters = str.maketrans("0123456789", "abdefiklou")
        words = tuple(
            f"z{index:03}".translate(letters) for index in range(size - len(SPECIAL_TOKENS))
        )
        return Vocabulary(SPECIAL_TOKENS + words, words[20:1020])

    def generate_sentences(self, count: int, seed: int) -> list[list[str]]:
        """Sample Zipf-distributed words. Lengths are at least 8, with a geometric tail."""
        generator = np.random.default_rng(seed)
        words = np.array(self.vocabulary.words[len(SPECIAL_TOKENS) :])
        zipf_weights = np.arange(1, len(words) + 1) ** -1.2
        lengths = 7 + generator.geometric(1 / (_MEAN_CAPTION_WORDS - 7), count)
        sampled_words = generator.choice(words, lengths.sum(), p=zipf_weights / zipf_weights.sum())
        return [chunk.tolist() for chunk in np.split(sampled_words, lengths.cumsum()[:-1])]

    @cached_property
    def references(self) -> list[list[list[str]]]:
        captions = self.generate_sentences(sum(self.image_counts) * CAPTIONS_PER_IMAGE, seed=0)
        return [
            captions[start : start + CAPTIONS_PER_IMAGE]
            for start in range(0, len(captions), CAPTIONS_PER_IMAGE)
        ]

    @cached_property
    def texts(self) -> list[list[str]]:
        return [[" ".join(caption) for caption in image] for image in self.references]

    def generate_scoring_texts(self) -> tuple[list[str], list[list[str]]]:
        """Return one caption per image, and its references capitalized and with a period."""
        captions = [" ".join(words) for words in self.generate_sentences(len(self.texts), seed=1)]
        return captions, [[f"{text.capitalize()}." for text in image] for image in self.texts]

    @cached_property
    def corpus(self) -> Corpus:
        train_count, val_count = self.image_counts
        splits = ["train" if row < train_count else "val" for row in range(train_count + val_count)]
        return Corpus.from_words(range(train_count + val_count), splits, self.references)  # type: ignore[arg-type]

    @cached_property
    def store(self) -> FeatureStore:
        image_count = sum(self.image_counts)
        path = self.directory / f"{self.size}-{image_count}.h5"
        if not path.exists():
            max_regions, width = self.region_shape
            rng = np.random.default_rng(0)
            pool = rng.standard_normal((101, max_regions, width)).astype(np.half)
            boxes = np.sort(rng.uniform(0, 640, (max_regions, 2, 2)), 1).reshape(-1, 4)
            regions = (
                Regions(features, boxes, size=(640, 640))
                for features in islice(cycle(pool), image_count)
            )
            write_store(path, range(image_count), regions, max_regions, {"source": "generated"})
        return FeatureStore(path)

    def generate_probe_inputs(self) -> tuple[Tensor, Tensor]:
        """Return random features and tokens (images, 1, MAX_LENGTH) for `fit_eos_logit`."""
        generator = torch.Generator().manual_seed(0)
        shape = 80, 1, MAX_LENGTH
        words = torch.randint(len(SPECIAL_TOKENS), len(self.vocabulary), shape, generator=generator)
        return torch.randn(shape[0], *self.region_shape, generator=generator), words


@torch.no_grad()
def fit_eos_logit(output: nn.Linear, forward: Callable[[], object]) -> None:
    """Give an untrained `output` layer a trained model's logit scale and caption length.

    `forward` runs the model on `Workload.generate_probe_inputs`. Ridge regression then fits the
    END logit to increase with position.
    """
    captured_inputs: list[Tensor] = []
    with output.register_forward_pre_hook(lambda _, inputs: captured_inputs.append(inputs[0])):
        forward()
    hidden = captured_inputs[0].flatten(0, -2)
    output.weight *= 5 / (hidden @ output.weight.T).std(1).mean()
    positions = torch.arange(len(hidden)) % MAX_LENGTH
    target_logits = (hidden @ output.weight.T).logsumexp(1) + 3 * (
        positions - _MEAN_CAPTION_WORDS - 0.5
    )
    regularized_gram = hidden.T @ hidden + torch.eye(hidden.shape[1])
    output.weight[END] = torch.linalg.solve(regularized_gram, hidden.T @ target_logits)


def tune_eos_bias(bias: Tensor, measure_mean_length: Callable[[], float]) -> None:
    """Adjust `bias[END]` until the mean beam search output has COCO's caption length."""
    for _ in range(4):
        shift = 2 * (measure_mean_length() - _MEAN_CAPTION_WORDS - 1)
        bias.data[END] += shift
