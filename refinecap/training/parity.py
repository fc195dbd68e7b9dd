"""A check before training: the model is causal and per-image, and the engine computes it."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import Sampling
from refinecap.engine.execution import Execution, disable_attention_fast_path
from refinecap.engine.forward import compute_caption_logits
from refinecap.engine.packing import FINE_ROUNDING, PackedCaptions
from refinecap.errors import UserError
from refinecap.model.network import Losses, RefineCap, RegionBatch
from refinecap.text.vocabulary import END, PAD, SPECIAL_TOKENS, START, UNKNOWN

PARITY_IMAGE_COUNT = 3
_CAPTION_COUNT = 2
_WEIGHT_NOISE = 0.02
_SAME_SHAPE_TOLERANCE = 1e-4
# Relative errors. bfloat16 keeps 8 bits, so its pass catches only a kernel's gross mismatch.
_TOLERANCES = {torch.float32: 5e-3, torch.bfloat16: 0.3}
# Errors of opposite sign cancel in a caption's sum, so float32 needs a tighter limit there.
_GENERATION_TOLERANCES = _TOLERANCES | {torch.float32: 3e-4}
_ENGINE_HINT = (
    "The engine assumes that a head treats each token alone and returns losses only from "
    "`encode`, that a decoder keeps what "
    "`supports_kv_cache` and `supports_packing` promise, and that `model/operations.py` and "
    "equation 6 are unchanged. Drop such a flag, or set runtime.optimize=false."
)


def check_parity(network: RefineCap, regions: RegionBatch, execution: Execution) -> None:
    """Raise `UserError` on the first mismatch."""
    generator = torch.Generator().manual_seed(0)
    network, regions = copy.deepcopy(network), _pad_last_region(regions)
    network.disable_dropout()
    if network.extensions:
        disable_attention_fast_path()
    # cuDNN computes float32 in TF32, whose error exceeds the tolerances.
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch.no_grad():
            # A zero-initialized gate would hide the path that it closes.
            for weight in network.parameters():
                noise = torch.randn(weight.shape, generator=generator).to(weight)
                weight.add_(noise, alpha=_WEIGHT_NOISE)
            _check_reference(network, regions, generator)
        _check_engine(network, regions, execution, generator)
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _check_engine(
    network: RefineCap, regions: RegionBatch, execution: Execution, generator: torch.Generator
) -> None:
    targets = _generate_tokens(network, regions, _CAPTION_COUNT, generator)
    lengths = torch.randint(targets.shape[2], (*targets.shape[:2], 1), generator=generator)
    targets *= (torch.arange(targets.shape[2]) <= lengths + 1).to(targets.device)
    expected = _compute_reference_outputs(network, regions, targets)
    # Neither compiled nor graphed, which would take minutes for one more shape.
    executions = [replace(execution, compile_backend=None, use_cuda_graphs=False)]
    if execution.hardware.dtype != torch.float32:
        hardware = replace(execution.hardware, dtype=torch.float32)
        executions.insert(0, replace(executions[0], hardware=hardware, use_kernels=False))
    for candidate in executions:
        dtype = candidate.hardware.dtype
        actual = _compute_engine_outputs(network, regions, targets, candidate)
        for name, (value, floor) in expected.items():
            # A sound model can have gradients that are ill-conditioned in bfloat16.
            if dtype == torch.float32 or not name.startswith("gradients"):
                subject, tolerance = f"the engine's {name}", _TOLERANCES[dtype]
                _require_close(subject, actual[name][0], value, tolerance, _ENGINE_HINT, floor)
        _check_generation(network, regions, candidate, generator)


def _generate_tokens(
    network: RefineCap, regions: RegionBatch, caption_count: int, generator: torch.Generator
) -> Tensor:
    shape = len(regions.mask), caption_count, network.sizes.max_length
    tokens = torch.randint(UNKNOWN, len(network.vocabulary), shape, generator=generator)
    return tokens.to(regions.mask.device)


def _pad_last_region(regions: RegionBatch) -> RegionBatch:
    """Make the first image end in padding, since grid features have none."""
    features, boxes, mask = (tensor.clone() for tensor in regions)
    if mask.shape[1] > 1:
        features[0, -1], boxes[0, -1], mask[0, -1] = 0, boxes.new_tensor([0, 0, 1, 1]), False
    return RegionBatch(features, boxes, mask)


def _check_reference(network: RefineCap, regions: RegionBatch, generator: torch.Generator) -> None:
    input_ids, other_ids = (_generate_tokens(network, regions, 1, generator) for _ in range(2))

    def compute_outputs(regions: RegionBatch) -> dict[str, Tensor]:
        memory, losses = network.encode_regions(regions)
        context = network.build_context(memory, losses, regions)
        logits, losses = network(context, input_ids[: len(memory)])
        outputs = {"logits": logits, "confidences": network.explain_concepts(memory, context)[0]}
        return outputs | {f"losses {name!r}": loss for name, loss in losses.items()}

    noise = torch.randn(regions.features.shape, generator=generator).to(regions.features)
    features = torch.where(regions.mask[..., None], regions.features, noise / network.feature_scale)
    expected = compute_outputs(regions)
    for variant, condition, tolerance, hint in (
        (
            regions,
            "of a repeated call",
            _SAME_SHAPE_TOLERANCE,
            "Outside training mode, the model must be finite and deterministic.",
        ),
        (
            regions._replace(features=features),
            "with other values in the padding",
            _SAME_SHAPE_TOLERANCE,
            "The model reads padding regions. Apply `region_mask` or `memory_mask`.",
        ),
        (
            RegionBatch(*(tensor[:1] for tensor in regions)),
            "of an image alone",
            _TOLERANCES[torch.float32],
            "The model mixes the images of a batch. Check each reduction over dimension 0.",
        ),
    ):
        for name, actual in compute_outputs(variant).items():
            subject = f"the {name} {condition}"
            _require_close(subject, actual, expected[name][: len(actual)], tolerance, hint)
    # In training mode too, where batch normalization can carry later tokens to earlier ones.
    for candidate in (network, copy.deepcopy(network).train()):
        _check_causality(candidate, regions, input_ids, other_ids)


def _check_causality(
    network: RefineCap, regions: RegionBatch, input_ids: Tensor, other_ids: Tensor
) -> None:
    def compute_logits(input_ids: Tensor) -> Tensor:
        with torch.random.fork_rng([input_ids.device] if input_ids.is_cuda else []):
            torch.manual_seed(0)  # the same dropout masks in each call
            return network(context, input_ids)[0]

    context = network.encode_images(regions)
    expected = compute_logits(input_ids)
    hint = "The model is not causal: the decoder or head lets a token see later ones. Mask them."
    for split, suffix in (
        (1, other_ids),
        ((input_ids.shape[2] + 1) // 2, torch.full_like(other_ids, PAD)),
    ):
        actual = compute_logits(torch.cat([input_ids[..., :split], suffix[..., split:]], dim=2))
        subject = f"the logits before position {split}, after changing later tokens,"
        _require_close(
            subject, actual[:, :, :split], expected[:, :, :split], _SAME_SHAPE_TOLERANCE, hint
        )


Outputs = dict[str, tuple[Tensor, Tensor]]
"""Each compared value, and the norm below which its error counts as absolute."""


def _compute_log_probs(
    network: RefineCap, regions: RegionBatch, targets: Tensor, suppress_special_tokens: bool
) -> tuple[Tensor, Losses]:
    """Return the reference's (images, captions, length) log-probabilities, 0 at padding."""
    input_ids = torch.nn.functional.pad(targets[..., :-1], (1, 0), value=START)
    logits, losses = network(network.encode_images(regions), input_ids)
    if suppress_special_tokens:
        logits[..., [token for token in range(len(SPECIAL_TOKENS)) if token != END]] = -torch.inf
        logits[:, :, 0, END] = -torch.inf
    log_probs = logits.log_softmax(3).gather(3, targets[..., None])[..., 0]
    return log_probs.masked_fill(targets == PAD, 0), losses


def _compute_reference_outputs(
    network: RefineCap, regions: RegionBatch, targets: Tensor
) -> Outputs:
    log_probs, losses = _compute_log_probs(network, regions, targets, False)
    return _collect_outputs(network, log_probs[targets != PAD], losses)


def _compute_engine_outputs(
    network: RefineCap, regions: RegionBatch, targets: Tensor, execution: Execution
) -> Outputs:
    captions = PackedCaptions.from_tokens(targets, FINE_ROUNDING)  # small enough to need packing
    with execution.activate():
        logits, losses = compute_caption_logits(
            network, network.encode_images(regions), captions, execution.optimize
        )
        log_probs = logits.gather_log_probs(captions.targets)
    return _collect_outputs(network, log_probs[captions.targets != PAD], losses)


def _collect_outputs(network: RefineCap, log_probs: Tensor, losses: Losses) -> Outputs:
    weights = {name: x for name, x in network.named_parameters() if x.requires_grad}
    loss = -log_probs.mean() + sum(value.mean() for value in losses.values())
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    # Some gradients, such as a key bias's, are 0 but for rounding.
    gradient_floor = 0.05 * torch.stack([gradient.norm() for gradient in gradients]).norm()
    loss_floor = log_probs.new_ones(())
    return (
        {"log-probabilities": (log_probs.detach(), loss_floor)}
        | {f"losses {name!r}": (value.detach(), loss_floor) for name, value in losses.items()}
        | {
            f"gradients of {name}": (x, gradient_floor)
            for name, x in zip(weights, gradients, strict=True)
        }
    )


@torch.no_grad()
def _check_generation(
    network: RefineCap, regions: RegionBatch, execution: Execution, generator: torch.Generator
) -> None:
    caption_generator = CaptionGenerator([network], execution)
    shape = len(regions.mask), _CAPTION_COUNT, network.sizes.max_length
    uniforms = torch.rand(shape, generator=generator).to(execution.device)
    contexts = caption_generator.encode_images(regions)
    tokens, actual = caption_generator.generate(contexts, Sampling(_CAPTION_COUNT), uniforms)
    expected = _compute_log_probs(network, regions, tokens, True)[0].sum(2)
    tolerance = _GENERATION_TOLERANCES[execution.hardware.dtype]
    subject = "the log-probabilities of step-by-step decoding"
    _require_close(subject, actual, expected, tolerance, _ENGINE_HINT)


def _require_close(
    subject: str,
    actual: Tensor,
    expected: Tensor,
    tolerance: float,
    hint: str,
    floor: Tensor | float = 1.0,
) -> None:
    error = (actual.float() - expected).norm() / expected.norm().clamp(min=floor).clamp(min=1e-12)
    if not error <= tolerance:
        raise UserError(
            f"Parity check failed: {subject} differ from the reference by a relative error of "
            f"{error:.2g} (limit {tolerance:.2g}). {hint}"
        )
