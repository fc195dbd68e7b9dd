from collections import Counter

import pytest
import torch

from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch, Sampling
from refinecap.engine.execution import Execution
from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.hardware import Hardware
from refinecap.model.network import RegionBatch
from refinecap.text.vocabulary import END, PAD, START, UNKNOWN
from tests import toys

parametrize_execution = pytest.mark.parametrize(
    "execution", [toys.DYNAMIC, toys.STATIC, toys.REFERENCE], ids=["dynamic", "static", "reference"]
)
REGION_COUNTS = [3, 1, 2, 3, 3, 2, 1, 2, 3, 3, 1, 2]


@pytest.fixture(autouse=True)
def _no_grad_mode():
    with torch.no_grad():
        yield


def generate_captions(networks, regions, strategy, execution=toys.DYNAMIC):
    generator = CaptionGenerator(networks, execution)
    shape = len(regions.features), strategy.width, networks[0].sizes.max_length
    uniforms = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return generator.generate(generator.encode_images(regions), strategy, uniforms)


def increase_eos_bias(network, increment=1.5):
    network.output.bias[END] += increment
    return network


@parametrize_execution
@pytest.mark.parametrize("head", toys.HEADS)
@pytest.mark.parametrize(
    "strategy", [BeamSearch(3, n_best=3), Sampling(3)], ids=["beam", "sampling"]
)
def test_cached_decoding_matches_full_forward_pass(head, strategy, execution):
    network = increase_eos_bias(toys.build_network(head), 2.5)
    regions = toys.build_regions(network, REGION_COUNTS, execution)
    tokens, log_probs = generate_captions([network], regions, strategy, execution)
    assert len({len(toys.strip_padding(caption)) for caption in tokens.flatten(0, 1)}) > 1
    for image in (0, 1, 5, 11):
        features = regions.features[image, : REGION_COUNTS[image]]
        for caption, log_prob in zip(tokens[image], log_probs[image], strict=True):
            expected = toys.compute_reference_score(network, features, toys.strip_padding(caption))
            assert log_prob.item() == pytest.approx(expected.item(), abs=1e-4)


@parametrize_execution
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_wide_beam_matches_exhaustive_search(penalty, execution):
    network = toys.build_network(word_count=3, max_length=3)
    regions = toys.build_regions(network, [3, 2], execution)
    tokens, _ = generate_captions([network], regions, BeamSearch(50, penalty, n_best=4), execution)
    for image, count in enumerate([3, 2]):
        features = regions.features[image, :count]
        ranked = sorted(
            toys.enumerate_captions(network),
            key=lambda caption: (
                -toys.compute_reference_score(network, features, caption) / len(caption) ** penalty
            ),
        )
        assert [toys.strip_padding(caption) for caption in tokens[image, :4]] == ranked[:4]


def run_reference_beam_search(network, features, width, penalty):
    beams = [([], 0.0)]
    for _ in range(network.sizes.max_length):
        candidates = [beam for beam in beams if END in beam[0]]
        for caption, score in (beam for beam in beams if END not in beam[0]):
            token_log_probs = toys.compute_reference_log_probs(
                network, features, [*caption, END], True
            )[-1].tolist()
            candidates += [
                ([*caption, word], score + log_prob)
                for word, log_prob in enumerate(token_log_probs)
            ]
        beams = sorted(candidates, key=lambda beam: -beam[1] / len(beam[0]) ** penalty)[:width]
    return beams[0][0]


@pytest.mark.parametrize(("width", "penalty"), [(1, 0.0), (1, 1.0), (3, 0.0), (3, 0.7)])
def test_pruned_beam_search_matches_reference(width, penalty):
    network = increase_eos_bias(toys.build_network("none", seed=width), 0.7)
    regions = toys.build_regions(network, REGION_COUNTS)
    tokens, _ = generate_captions([network], regions, BeamSearch(width, penalty))
    for features, count, actual in zip(regions.features, REGION_COUNTS, tokens[:, 0], strict=True):
        assert toys.strip_padding(actual) == run_reference_beam_search(
            network, features[:count], width, penalty
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_caption_is_independent_of_batch(dtype):
    execution = Execution(Hardware(torch.device("cpu"), dtype))
    network = increase_eos_bias(toys.build_network())
    regions = toys.build_regions(network, REGION_COUNTS)
    batched_tokens, _ = generate_captions([network], regions, BeamSearch(3), execution)
    for image in range(len(REGION_COUNTS)):
        single_image = RegionBatch(*(tensor[image, None] for tensor in regions))
        assert torch.equal(
            generate_captions([network], single_image, BeamSearch(3), execution)[0][0, 0],
            batched_tokens[image, 0],
        )


def test_decoding_disables_dropout_and_preserves_training_mode():
    network = toys.build_network().train()
    regions = toys.build_regions(network, REGION_COUNTS)
    first, second = (generate_captions([network], regions, BeamSearch(2)) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert network.training


def test_truncated_caption_is_top_unfinished_beam():
    network = increase_eos_bias(toys.build_network(max_length=3), -30)
    tokens, log_probs = generate_captions(
        [network], toys.build_regions(network, REGION_COUNTS), BeamSearch(3)
    )
    assert (tokens > UNKNOWN).all()
    assert torch.equal(log_probs[:, 0], log_probs.amax(1))


@pytest.mark.parametrize("strategy", [BeamSearch(20), Sampling(20), Sampling(20, temperature=50.0)])
def test_special_tokens_and_empty_captions_are_suppressed(strategy):
    network = toys.build_network(word_count=3)
    network.output.bias[[PAD, START, UNKNOWN, END]] += torch.tensor([50, 50, 50, 3])
    tokens, log_probs = generate_captions(
        [network], toys.build_regions(network, REGION_COUNTS), strategy
    )
    for caption in tokens[log_probs > MASKED_LOGIT / 2]:
        words = toys.strip_padding(caption)
        assert caption[: len(words)].tolist() == words
        assert min(words[:-1]) > UNKNOWN and words[-1] not in (START, UNKNOWN)


@pytest.mark.parametrize("ngram_size", [1, 2, 3])
@pytest.mark.parametrize("strategy_class", [BeamSearch, Sampling])
def test_no_repeat_ngram_size_blocks_repeated_ngrams(strategy_class, ngram_size):
    network = increase_eos_bias(toys.build_network(word_count=3, max_length=12), -10)
    regions = toys.build_regions(network, REGION_COUNTS)

    def count_max_repeats(strategy):
        captions = map(toys.strip_padding, generate_captions([network], regions, strategy)[0][:, 0])
        ngram_iterators = (
            zip(*(c[start:] for start in range(ngram_size)), strict=False) for c in captions
        )
        return max(max(Counter(ngrams).values()) for ngrams in ngram_iterators)

    assert count_max_repeats(strategy_class(3)) > 1
    assert count_max_repeats(strategy_class(3, no_repeat_ngram_size=ngram_size)) == 1


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.9}]
)
def test_samples_follow_filtered_distribution(options):
    network = toys.build_network(max_length=1)
    regions = toys.build_regions(network, [3])
    expected = toys.compute_reference_log_probs(network, regions.features[0], [END], True)[0]
    expected = (expected / options.get("temperature", 1)).softmax(0)
    order = expected.argsort(descending=True)
    expected[order[options.get("top_k", 99) :]] = 0
    last_nucleus_index = int(
        (expected[order].cumsum(0) / expected.sum() < options.get("top_p", 2)).sum()
    )
    expected[order[last_nucleus_index + 1 :]] = 0

    generator = CaptionGenerator([network], toys.DYNAMIC)
    uniforms = ((torch.arange(500) + 0.5) / 500).view(1, 500, 1)
    tokens, _ = generator.generate(
        generator.encode_images(regions), Sampling(500, **options), uniforms
    )
    frequencies = torch.bincount(tokens.flatten(), minlength=len(expected)) / 500
    torch.testing.assert_close(frequencies, expected / expected.sum(), atol=0.0021, rtol=0)


@parametrize_execution
@pytest.mark.parametrize("strategy_class", [BeamSearch, Sampling])
def test_logits_processor_constrains_tokens(strategy_class, execution):
    def force_second_token(tokens, log_probs):
        is_second = (tokens != PAD).sum(1, keepdim=True) == 1
        return log_probs.masked_fill(is_second & (torch.arange(16) != 9), -torch.inf)

    network = toys.build_network()
    strategy = strategy_class(2, logits_processor=force_second_token)
    regions = toys.build_regions(network, REGION_COUNTS)
    assert (generate_captions([network], regions, strategy, execution)[0][:, 0, 1] == 9).all()


def test_ensemble_averages_probabilities():
    networks = [toys.build_network(head, seed=seed) for seed, head in enumerate(toys.HEADS)]
    regions = toys.build_regions(networks[0], [3])
    tokens, log_probs = generate_captions(networks, regions, BeamSearch(2))
    caption = toys.strip_padding(tokens[0, 0])
    mean = (
        sum(
            toys.compute_reference_log_probs(n, regions.features[0], caption, True).exp()
            for n in networks
        )
        / 3
    )
    expected = mean[range(len(caption)), caption].log().sum()
    assert log_probs[0, 0].item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("head", ["none", "evidence"])
def test_region_permutation_preserves_captions(head):
    network = toys.build_network(head, max_regions=9)
    generator = CaptionGenerator([network], toys.DYNAMIC)
    regions, order = (
        toys.build_regions(network, [8] * 20),
        torch.tensor([3, 7, 0, 5, 2, 6, 1, 4, 8]),
    )
    contexts, concepts = generator.encode_with_concepts(regions)
    shuffled_contexts, shuffled_concepts = generator.encode_with_concepts(
        regions._replace(features=regions.features[:, order])
    )
    results = [
        generator.generate(context, BeamSearch(3)) for context in (contexts, shuffled_contexts)
    ]
    torch.testing.assert_close(*results)
    assert torch.equal(order[shuffled_concepts.top_regions], concepts.top_regions)


def test_sync_weights_copies_buffers_and_each_dtype_separately(monkeypatch):
    network = toys.build_network("evidence")
    generator = CaptionGenerator(
        [network], Execution(Hardware(torch.device("cpu"), torch.bfloat16))
    )
    network.load_state_dict(toys.build_network("evidence", seed=1).state_dict())
    foreach_copy = torch._foreach_copy_

    def copy_single_dtype(targets, sources):
        assert len({target.dtype for target in targets}) == 1
        foreach_copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", copy_single_dtype)
    generator.sync_weights()
    for replica_weight, source_weight in zip(
        generator.networks[0].state_dict().values(), network.state_dict().values(), strict=True
    ):
        assert torch.equal(replica_weight, source_weight.to(replica_weight.dtype))


@pytest.mark.parametrize("head", toys.HEADS)
def test_bfloat16_beams_match_float32_except_near_ties(head):
    network = increase_eos_bias(toys.build_network(head), 1)
    regions = toys.build_regions(network, [3] * 40)
    bfloat16_execution = Execution(Hardware(torch.device("cpu"), torch.bfloat16))
    bfloat16_tokens, _ = generate_captions([network], regions, BeamSearch(5), bfloat16_execution)
    float32_tokens, scores = generate_captions([network], regions, BeamSearch(5))
    differing = (bfloat16_tokens[:, 0] != float32_tokens[:, 0]).any(1).nonzero()[:, 0]
    assert len(differing) <= 8
    for image in differing:
        score = toys.compute_reference_score(
            network, regions.features[image], toys.strip_padding(bfloat16_tokens[image, 0])
        )
        assert score > scores[image, 0] - 0.2
