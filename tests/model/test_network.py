import copy

import pytest
import torch

from refinecap.engine.forward import compute_caption_logits
from refinecap.engine.packing import PackedCaptions
from refinecap.model.network import ModelDimensions, RefineCap
from refinecap.model.refinement import compute_concept_losses
from refinecap.params import ModelParams
from refinecap.text.vocabulary import PAD
from tests import toys

REGION_COUNTS = [3, 1, 2, 1, 1, 2, 3, 1]


def build_random_tokens(network, image_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = image_count, 3, network.sizes.max_length
    tokens = torch.randint(2, len(network.vocabulary), shape, generator=generator)
    lengths = torch.randint(0, shape[2] + 1, (*shape[:2], 1), generator=generator)
    return tokens * (torch.arange(shape[2]) < lengths)


def compute_log_likelihood(network, regions, tokens, execution):
    captions = PackedCaptions.from_tokens(tokens, execution.rounding)
    with execution.activate():
        context = network.encode_images(regions)
        logits, _ = compute_caption_logits(network, context, captions, execution.optimize)
        log_probs = logits.gather_log_probs(captions.targets)
    return (log_probs * (captions.targets != PAD)).sum()


@pytest.mark.parametrize(
    "execution", [toys.DYNAMIC, toys.STATIC, toys.REFERENCE], ids=["packed", "static", "reference"]
)
@pytest.mark.parametrize("head", toys.HEADS)
def test_log_likelihood_and_gradients_match_reference(head, execution):
    network = toys.build_network(head)
    reference = copy.deepcopy(network).double()
    regions, tokens = (
        toys.build_regions(network, REGION_COUNTS, execution),
        build_random_tokens(network, 8),
    )
    actual = compute_log_likelihood(network, regions, tokens, execution)

    expected = 0
    for features, count, captions in zip(regions.features, REGION_COUNTS, tokens, strict=True):
        for caption in filter(None, map(toys.strip_padding, captions)):
            log_probs = toys.compute_reference_log_probs(reference, features[:count], caption)
            expected += log_probs[range(len(caption)), caption].sum()

    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    actual.backward()
    expected.backward()
    for (name, weight), reference_weight in zip(
        network.named_parameters(), reference.parameters(), strict=True
    ):
        torch.testing.assert_close(
            weight.grad, reference_weight.grad.float(), atol=2e-4, rtol=1e-4, msg=name
        )


@pytest.mark.parametrize("head", toys.HEADS)
def test_padding_does_not_affect_log_likelihood(head):
    network = toys.build_network(head)
    regions, tokens = (
        toys.build_regions(network, REGION_COUNTS, toys.STATIC),
        build_random_tokens(network, 8),
    )
    perturbed_regions = regions._replace(features=regions.features + 99 * ~regions.mask[..., None])
    padded_tokens = torch.cat([torch.zeros_like(tokens), tokens], dim=1)
    torch.testing.assert_close(
        compute_log_likelihood(network, perturbed_regions, padded_tokens, toys.STATIC),
        compute_log_likelihood(network, regions, tokens, toys.STATIC),
    )


def test_padded_region_concepts_have_zero_confidence_and_tag_loss():
    network = toys.build_network("paper")  # 7 concepts over 3 regions: 3, 3 and 1
    state = network.encode_images(toys.build_regions(network, [2])).head_state
    confidences = state["v_hat"][0]
    assert (confidences > 0).tolist() == [True] * 6 + [False]
    expected = -confidences[:6].log().mean()
    torch.testing.assert_close(compute_concept_losses(state, torch.ones(1, 7))[0], expected)


@pytest.mark.parametrize(("head", "is_order_dependent"), [("paper", True), ("evidence", False)])
def test_only_paper_head_depends_on_region_order(head, is_order_dependent):
    network = toys.build_network(head)
    regions, tokens = toys.build_regions(network, [3] * 4), build_random_tokens(network, 4)
    reversed_regions = regions._replace(features=regions.features.flip(1))
    before, after = (
        compute_log_likelihood(network, r, tokens, toys.DYNAMIC)
        for r in (regions, reversed_regions)
    )
    assert torch.isclose(before, after, rtol=1e-6) != is_order_dependent


def test_seed_gives_same_shared_weights_with_and_without_head():
    def build_state_dict(**head_settings):
        torch.manual_seed(3)
        settings = ModelParams(**toys.ARCHITECTURE, **head_settings)
        return RefineCap(settings, ModelDimensions(3, 10, 6), toys.build_vocabulary()).state_dict()

    reference = build_state_dict(refine=False)
    for head in ("paper", "evidence"):
        shared = {k: v for k, v in build_state_dict(head=head).items() if not k.startswith("head.")}
        torch.testing.assert_close(shared, reference, atol=0, rtol=0)


def test_feature_dropout_mask_is_shared_across_regions():
    network, captured_inputs = toys.build_network(), []
    network.settings = network.settings.model_copy(update={"feature_dropout": 0.5})
    network.project.register_forward_pre_hook(lambda _, inputs: captured_inputs.append(inputs[0]))
    regions = toys.build_regions(network, [3] * 40)
    network.encode_regions(regions), network.train().encode_regions(regions)
    dropout_scales = (captured_inputs[1] / captured_inputs[0]).view(40, 3, -1).round()
    assert dropout_scales.unique().tolist() == [0, 2]
    assert torch.equal(dropout_scales, dropout_scales[:, :1].expand_as(dropout_scales))
    assert not torch.equal(dropout_scales[0], dropout_scales[1])


def test_concept_loss_weight_is_proportional_to_concept_count():
    assert [toys.build_network("evidence", count).concept_loss_weight for count in (5, 2)] == [
        0.2,
        0.08,
    ]
