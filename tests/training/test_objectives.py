import copy
from functools import partial

import numpy as np
import pytest
import torch

from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.params import ScstParams
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, PAD, UNKNOWN
from refinecap.training.batches import CaptionDataset, shard_batches
from refinecap.training.objectives import CrossEntropyObjective, TagObjective
from refinecap.training.rewards import RewardScorer
from refinecap.training.scst import SelfCriticalObjective
from refinecap.training.trainer import Schedule, Trainer
from tests import toys


def flatten_gradients(network):
    return torch.cat([w.grad.flatten() for w in network.parameters() if w.grad is not None])


def build_scst_objective(network, dataset, execution, settings):
    scorer = RewardScorer(settings, dataset.corpus, network.vocabulary, dataset.training_rows, [])
    return SelfCriticalObjective(network, dataset, execution, settings, scorer)


def compute_cider_rewards(dataset, rows, tokens):
    scorer = RewardScorer(
        ScstParams(), dataset.corpus, dataset.vocabulary, dataset.training_rows, []
    )
    return torch.from_numpy(scorer.score_samples(rows, tokens.numpy())["CIDEr-D"]).float()


def compute_step_gradients(
    build_objective, network, inputs, rows, execution, *settings, batch_size=None
):
    """Return the objective's metrics and flat gradient for one batch, without dropout."""
    network = copy.deepcopy(network).to(execution.device)
    dataset = CaptionDataset(inputs.corpus, network.vocabulary, network.sizes.max_length)
    trainer = Trainer(build_objective(network, dataset, execution, *settings), Schedule(1, 1))
    network.eval()
    loader = FeatureLoader(inputs.store, execution, 0)
    (batch,) = shard_batches([rows], [0], batch_size or len(rows), loader, execution)
    metrics = torch.stack(list(trainer.compute_gradients(batch).values()))
    return metrics.cpu(), flatten_gradients(network).cpu()


def test_targets_truncate_without_eos_and_map_oov_to_unknown():
    references = [[["w0", "rare"], ["w1"] * 3], [["w2"] * 5]]
    dataset = CaptionDataset(
        Corpus.from_words([0, 1], ["train"] * 2, references), toys.build_vocabulary(), 3
    )
    expected = [[[4, UNKNOWN, END], [5, 5, 5]], [[6, 6, 6], [PAD] * 3]]
    assert dataset.get_targets(np.array([0, 1])).tolist() == expected


def test_seed_rotates_captions_above_per_image_limit():
    references = [[[f"w{index}"] for index in range(120)], [["w0"]]]
    corpus = Corpus.from_words([0, 1], ["train"] * 2, references)
    dataset = CaptionDataset(corpus, toys.build_vocabulary(120), 3)
    targets = torch.stack([dataset.get_targets(np.array([0, 1]), seed) for seed in (0, 50, 100)])
    assert targets.shape == (3, 2, 50, 3)
    assert len(targets[:, 0, :, 0].unique()) == 120
    assert (targets[:, 1] != PAD).sum() == 3 * 2


@pytest.mark.parametrize("baseline", ["leave_one_out", "greedy", "batch_mean"])
def test_policy_gradient_matches_exact_expected_reward_gradient(baseline, tmp_path):
    inputs, network = (
        toys.build_inputs(tmp_path, word_count=5),
        toys.build_network(word_count=3, max_length=3),
    )
    dataset = CaptionDataset(inputs.corpus, network.vocabulary, 3)
    captions, row = toys.enumerate_captions(network), 1
    padded = torch.tensor([[*caption, PAD][:3] for caption in captions])
    features = torch.tensor(inputs.store.features[row, : inputs.store.counts[row]])
    probabilities = torch.stack(
        [toys.compute_reference_score(network, features, c) for c in captions]
    ).exp()
    assert probabilities.sum().item() == pytest.approx(1)
    expected = (
        probabilities * compute_cider_rewards(dataset, np.array([row]), padded[None])[0]
    ).sum()
    (-expected).backward()
    exact_gradient = flatten_gradients(network)

    settings = ScstParams(baseline=baseline, samples=5)
    metrics, estimate = compute_step_gradients(
        build_scst_objective, network, inputs, np.full(8000, row), toys.DYNAMIC, settings
    )
    assert metrics[0].item() == pytest.approx(expected.item(), rel=0.03)
    assert (estimate - exact_gradient).norm() < 0.05 * exact_gradient.norm()


@pytest.mark.parametrize("baseline", ["leave_one_out", "greedy", "batch_mean"])
def test_baselines_match_their_definitions(baseline, tmp_path):
    inputs, network = toys.build_inputs(tmp_path), toys.build_network()
    dataset, rows = CaptionDataset(inputs.corpus, network.vocabulary, 6), np.array([0, 1])
    objective = build_scst_objective(network, dataset, toys.DYNAMIC, ScstParams(baseline=baseline))
    (batch,) = shard_batches(
        [rows], [0], 2, FeatureLoader(inputs.store, toys.DYNAMIC, 0), toys.DYNAMIC
    )
    rewards = torch.tensor([[1.0, 2, 6], [0, 3, 0]])
    actual = objective._compute_baselines(
        rewards, torch.full((2, 1), 1 / 6), batch, network.encode_images(batch.regions)
    )
    greedy = torch.zeros(2, 1, 6, dtype=torch.long)
    for image, caption in enumerate(greedy[:, 0]):
        features = batch.regions.features[image, : inputs.store.counts[image]]
        for step in range(6):
            if END not in caption:
                prefix = caption[: step + 1].tolist()
                caption[step] = toys.compute_reference_log_probs(network, features, prefix, True)[
                    -1
                ].argmax()
    expected = {
        "leave_one_out": torch.tensor([[4, 3.5, 1.5], [1.5, 0, 1.5]]),
        "greedy": compute_cider_rewards(dataset, rows, greedy).expand(2, 3),
        "batch_mean": torch.full((2, 3), 2.0),
    }
    torch.testing.assert_close(actual, expected[baseline])


OBJECTIVES = {
    "tags": (TagObjective,),
    "xe": (CrossEntropyObjective,),
    "scst": (build_scst_objective, ScstParams(baseline="batch_mean")),
}


@pytest.mark.parametrize("head", ["paper", "evidence"])
@pytest.mark.parametrize("phase", OBJECTIVES)
def test_static_dynamic_and_reference_gradients_match(phase, head, tmp_path):
    build_objective, *settings = OBJECTIVES[phase]
    inputs, network = toys.build_inputs(tmp_path), toys.build_network(head)
    rows = inputs.corpus.get_split_rows("train")[:7]
    dynamic_result = compute_step_gradients(
        build_objective, network, inputs, rows, toys.DYNAMIC, *settings
    )
    static_result = compute_step_gradients(
        build_objective, network, inputs, rows, toys.STATIC, *settings, batch_size=10
    )
    reference_result = compute_step_gradients(
        build_objective, network, inputs, rows, toys.REFERENCE, *settings
    )
    torch.testing.assert_close(static_result, dynamic_result, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(reference_result, dynamic_result, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("phase", ["xe", "scst"])
def test_compiled_objective_has_no_graph_break_and_matches_eager(phase, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    build_objective, *settings = OBJECTIVES[phase]
    inputs, network = toys.build_inputs(tmp_path), toys.build_network("paper")
    rows = inputs.corpus.get_split_rows("train")
    compiled = Execution(toys.CPU, static_shapes=True, compile_backend="eager")
    torch.testing.assert_close(
        compute_step_gradients(build_objective, network, inputs, rows, compiled, *settings),
        compute_step_gradients(build_objective, network, inputs, rows, toys.DYNAMIC, *settings),
        atol=1e-5,
        rtol=1e-4,
    )


def test_learning_rate_follows_warmup_and_decay():
    cosine, inverse_sqrt = Schedule(2.0, 30, 10, "cosine"), Schedule(2.0, 99, 10, "inverse_sqrt")
    assert [cosine.get_learning_rate(step) for step in (0, 9, 10, 20)] == pytest.approx(
        [0.2, 2, 2, 1]
    )
    assert [inverse_sqrt.get_learning_rate(step) for step in (4, 9, 39)] == pytest.approx([1, 2, 1])
