"""Small test networks and datasets, and an unoptimized reference implementation of the model."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import build_region_batch
from refinecap.hardware import Hardware
from refinecap.model.network import ModelDimensions, RefineCap, RegionBatch
from refinecap.model.refinement import PaperHead
from refinecap.params import ModelParams, Params
from refinecap.regions import store
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, PAD, SPECIAL_TOKENS, START, UNKNOWN, Vocabulary
from refinecap.training.context import TrainingInputs

CPU = Hardware(torch.device("cpu"), torch.float32)
DYNAMIC, STATIC = Execution(CPU), Execution(CPU, static_shapes=True)
REFERENCE = Execution(CPU, optimize=False)
HEADS = ("none", "paper", "evidence")
ARCHITECTURE = {
    "width": 16,
    "heads": 2,
    "feedforward": 24,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "feature_dropout": 0,
}


def build_vocabulary(word_count: int = 12, concept_count: int = 7) -> Vocabulary:
    words = tuple(f"w{index}" for index in range(word_count))
    return Vocabulary(SPECIAL_TOKENS + words, words[::-1][:concept_count])


def build_network(
    head: str = "paper",
    word_count: int = 12,
    max_length: int = 6,
    max_regions: int = 3,
    seed: int = 0,
    **settings,
) -> RefineCap:
    """Perturb every weight, so that omitting any of them changes the output."""
    torch.manual_seed(seed)
    head_settings = {"refine": False} if head == "none" else {"head": head}
    vocabulary = build_vocabulary(word_count, min(7, word_count))
    network = RefineCap(
        ModelParams(**ARCHITECTURE | head_settings | settings),
        ModelDimensions(max_regions, 10, max_length),
        vocabulary,
    )
    for weight in network.state_dict().values():
        weight += 0.2 * torch.randn(weight.shape)
    return network.eval()


def build_regions(
    network: RefineCap, region_counts: list[int], execution: Execution = DYNAMIC, seed: int = 0
) -> RegionBatch:
    shape = len(region_counts), network.sizes.max_regions, network.sizes.feature_width
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(shape, generator=generator)
    corners = torch.rand(*shape[:2], 2, 2, generator=generator).sort(2).values
    boxes = corners.flatten(2).numpy()
    return build_region_batch(features, boxes, np.array(region_counts), execution.device)


def build_params(**sections: dict) -> Params:
    defaults = {
        "text": {"max_words": 8},
        "model": ARCHITECTURE,
        "xe": {"epochs": 2, "batch": 8, "lr": 0.01, "warmup": 2, "weight_decay": 0},
        "scst": {"epochs": 2, "batch": 8, "lr": 0.001, "averaging": 0},
        "validation": {"beam": 2, "length_penalty": 0, "min_steps": 1},
        "runtime": {"device": "cpu", "precision": "fp32"},
    }
    return Params.model_validate(
        {k: defaults.get(k, {}) | sections.get(k, {}) for k in defaults | sections}
    )


def build_inputs(
    directory: Path, image_count: int = 30, word_count: int = 12, extractor: str = "toy"
) -> TrainingInputs:
    """Build images whose regions each encode one word, with 1 to 4 captions of those words."""
    generator = np.random.default_rng(0)
    word_features = generator.normal(size=(word_count, 10))
    references, regions = [], []
    for _ in range(image_count):
        word_indices = np.sort(
            generator.choice(range(2, word_count), generator.integers(1, 4), replace=False)
        )
        regions.append(
            store.Regions(
                word_features[word_indices].astype(np.half),
                np.array([[5 * i, i, 5 * i + 9, 2 * i + 9] for i in word_indices], np.float32),
                size=(99, 50),
            )
        )
        rare_suffixes = [[], [], [], ["rare"]]
        references.append(
            [
                [
                    "w0",
                    *(f"w{word}" for word in word_indices),
                    *rare_suffixes[generator.integers(4)],
                    "w1",
                ]
                for _ in range(generator.integers(1, 5))
            ]
        )
    ids = [f"{index}.png" for index in range(image_count)]
    path = directory / f"{extractor}.h5"
    store.write_store(path, ids, regions, 3, {"source": extractor})
    splits = ["val" if index % 3 == 2 else "train" for index in range(image_count)]
    texts = [[" ".join(caption) for caption in image] for image in references]
    return TrainingInputs(
        store.FeatureStore(path), Corpus.from_words(ids, splits, references), texts
    )


def compute_reference_states(
    network: RefineCap, features: Tensor, inputs: list[int]
) -> tuple[Tensor, Tensor]:
    """Return F and all h_t for one unpadded image and caption, using torch.nn's layers."""
    settings, dtype = network.settings, network.feature_mean.dtype
    shape = settings.width, settings.heads, settings.feedforward, 0.0
    functional_call = torch.func.functional_call

    def map_to_torch_parameters(layer, attentions) -> dict[str, Tensor]:
        blocks = [*attentions.values(), layer.feedforward]
        modules = {f"norm{index}": block.norm for index, block in enumerate(blocks, 1)}
        modules |= {"linear1": layer.feedforward.expand, "linear2": layer.feedforward.output}
        modules |= {f"{name}.out_proj": block.output for name, block in attentions.items()}
        parameters = {f"{n}.{k}": w for n, m in modules.items() for k, w in m.named_parameters()}
        for name, block in attentions.items():
            projections = [block.query, block.key_value]
            for suffix in ("weight", "bias"):
                parameters[f"{name}.in_proj_{suffix}"] = torch.cat(
                    [getattr(p, suffix) for p in projections]
                )
        return parameters

    f = network.project((features.to(dtype) - network.feature_mean) * network.feature_scale)
    for layer in network.encoder.layers:
        f = functional_call(
            torch.nn.TransformerEncoderLayer(*shape),
            map_to_torch_parameters(layer, {"self_attn": layer.attention}),
            f,
        )
    width = settings.width
    positions = [
        [
            (math.cos if d % 2 else math.sin)(t / 10_000 ** (d // 2 * 2 / width))
            for d in range(width)
        ]
        for t in range(len(inputs))
    ]
    h = network.decoder.embedding.weight[inputs] * math.sqrt(width) + torch.tensor(
        positions, dtype=dtype
    )
    causal_mask = torch.ones(len(inputs), len(inputs), dtype=torch.bool).triu(1)
    for layer in network.decoder.layers:
        weights = map_to_torch_parameters(
            layer, {"self_attn": layer.attention, "multihead_attn": layer.cross_attention}
        )
        h = functional_call(torch.nn.TransformerDecoderLayer(*shape), weights, (h, f, causal_mask))
    return f, h


def compute_reference_biases(network: RefineCap, f: Tensor, h_t: Tensor) -> list[Tensor]:
    """Return the logit bias o_t, computed element by element as in docs/method.md."""
    head, concept_indices = network.head, range(len(network.concept_ids))
    if head is None:
        return []
    if not isinstance(head, PaperHead):
        e = [
            torch.stack([(f_m @ head.evidence.weight[k]).exp() for f_m in f]).mean().log()
            for k in concept_indices
        ]
        down, up = head.gate
        gate_hidden = down.weight @ h_t
        return [
            torch.sigmoid(gate_hidden @ up.weight[k] + up.bias[k]) * e[k] for k in concept_indices
        ]
    v_hat = [torch.sigmoid(f_m @ column) for f_m in f for column in head.w0.weight]  # (1), (2)
    v_hat += [torch.zeros(())] * len(concept_indices)
    c = [head.u @ torch.tanh(head.w1.weight @ h_t + head.w2.weight @ f_m) for f_m in f]  # (3)
    g = [
        torch.sigmoid(sum(head.w3.weight[k, m] * c[m] for m in range(len(f))))
        for k in concept_indices
    ]
    return [g[k] * v_hat[k] for k in concept_indices]  # (4), (5)


def compute_reference_log_probs(
    network: RefineCap, features: Tensor, caption: list[int], suppress_special_tokens: bool = False
) -> Tensor:
    """Return (tokens, vocabulary): the log-probabilities at each position of `caption`."""
    f, h = compute_reference_states(network, features, [START, *caption[:-1]])
    rows = []
    for t, h_t in enumerate(h):
        z = list(network.output(h_t))
        for k, logit_bias in enumerate(compute_reference_biases(network, f, h_t)):
            j = network.vocabulary.words.index(network.vocabulary.concepts[k])
            z[j] = z[j] + logit_bias  # (6)
        if suppress_special_tokens:
            for token_id in (PAD, START, UNKNOWN, *([END] if t == 0 else [])):
                z[token_id] = torch.tensor(-math.inf)
        rows.append(torch.stack(z).log_softmax(0))
    return torch.stack(rows)


def compute_reference_score(network: RefineCap, features: Tensor, caption: list[int]) -> Tensor:
    """Return the log-probability of `caption`, with special tokens suppressed."""
    return compute_reference_log_probs(network, features, caption, True)[
        range(len(caption)), caption
    ].sum()


def enumerate_captions(network: RefineCap) -> list[list[int]]:
    """Return every possible output: captions ending in END, and those truncated at `max_length`."""
    results, prefixes = [], [[]]
    for step in range(network.sizes.max_length):
        results += [[*caption, END] for caption in prefixes if step]
        words = range(len(SPECIAL_TOKENS), len(network.vocabulary))
        prefixes = [[*caption, word] for caption in prefixes for word in words]
    return results + prefixes


def strip_padding(tokens: Tensor) -> list[int]:
    return [token for token in tokens.tolist() if token != PAD]
